"""Fit a damped pendulum to noisy measurements, by differentiating through its integrator."""

import argparse

from matplotlib.figure import Figure

import wengert as wg

STEP = 0.002  # in seconds
STEPS = 2000
TRUTH, GUESS = (9.8, 0.3), (8.0, 1.0)  # stiffness and damping


@wg.jit
def simulate(parameters):
    """Return the angle at each step of the semi-implicit Euler method, after release from 1 radian."""
    stiffness, damping = parameters

    def advance(state, _):
        angle, speed = state
        speed = speed - STEP * (stiffness * wg.sin(angle) + damping * speed)
        return (angle + STEP * speed, speed), angle

    return wg.scan(advance, (1.0, 0.0), length=STEPS)[1]


@wg.jit
def gauss_newton_step(parameters, measured):
    """Return the parameters after a Gauss-Newton step that is damped by a factor of 0.5."""
    jacobian = wg.jacfwd(simulate)(parameters)
    residuals = measured - simulate(parameters)
    return parameters + 0.5 * wg.linalg.lstsq(jacobian, residuals).solution


def main():
    measured = simulate(wg.tensor(TRUTH)) + 0.05 * wg.random.normal(wg.random.key(0), STEPS)
    parameters = wg.tensor(GUESS)
    for _ in range(25):
        parameters = gauss_newton_step(parameters, measured)

    times = STEP * wg.arange(STEPS)
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(times, measured, ".", color="silver", markersize=2, label="measured")
    axes.plot(times, simulate(wg.tensor(GUESS)), "--", label="first guess")
    axes.plot(times, simulate(parameters), label="fitted")
    axes.set(xlabel="time (s)", ylabel="angle (rad)")
    axes.legend()
    figure.savefig("pendulum.png")
    print("saved pendulum.png")
    print(f"stiffness {parameters[0]:.3f}, damping {parameters[1]:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help='"cpu", "gpu", "tpu" or "xla"')
    with wg.device(parser.parse_args().device):
        main()
