"""An eager step compiles nothing for new shapes, updates in place, and happens entirely or not at all."""

import _thread
import operator
import signal
from functools import partial

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.compilations import compiles_nothing
from tests.support.inputs import normal
from wengert import optim
from wengert.backends.cpu.executable import CPUExecutable
from wengert.optim import updates

FIRST_SHAPES = [(0,), (1,), (5,)]
SHAPES = [(), (2, 0), (1, 1), (2,), (3, 1, 7), (17, 2), (65,), (2, 3, 2, 3), (300, 231)]


def parameters(shapes, dtype=wg.float32):
    """Return parameters whose gradients are transposed arrays."""
    weights = [wg.Variable(normal(*shape), dtype=dtype) for shape in shapes]
    for w in weights:
        w.grad = wg.permute_dims(wg.tensor(normal(*w.shape[::-1], seed=1), dtype=dtype), tuple(range(w.ndim))[::-1])
    return weights


def state_of(weights, optimizer):
    return [x.detach().numpy().tobytes() for x in [*weights, *optimizer.state_dict().values()]]


def test_adam_compiles_nothing_for_new_shapes_or_subsets():
    optim.Adam(parameters(FIRST_SHAPES)).step()
    weights = parameters(SHAPES)
    expected = [w.detach().numpy().astype(np.float64) for w in weights]
    optimizer = optim.Adam(weights, lr=0.1)
    with compiles_nothing():
        for start in range(3):
            optimizer.apply_gradients([(w.grad, w) for w in weights[start:]])
    for n, (w, x) in enumerate(zip(weights, expected, strict=True)):
        g = w.grad.numpy()  # With a constant gradient, the corrected averages are `g` and its square.
        assert_close(w, x - min(n + 1, 3) * 0.1 * g / (abs(g) + 1e-8), 1e-5)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, wg.float32),
        ("AdamW", {"amsgrad": True}, wg.bfloat16),
        ("RMSprop", {"centered": True}, wg.complex64),
        ("Adagrad", {"lr_decay": 0.1}, wg.float64),
    ],
)
def test_an_eager_step_has_the_bits_of_a_jitted_step(name, options, dtype):
    def run(wrap):
        weights = parameters([(), (2, 0), (3, 7)], dtype)
        optimizer = getattr(optim, name)([{"params": weights[:2]}, {"params": weights[2], "lr": 0.3}], **options)
        step = wrap(optimizer.step)
        for _ in range(3):
            step()
        return state_of(weights, optimizer)

    assert run(lambda f: f) == run(wg.jit)


@pytest.mark.heavy
@pytest.mark.parametrize("max_norm", [2.0, 1e6])
def test_clipping_compiles_nothing_for_new_shapes(max_norm):
    optim.clip_grad_norm_(parameters(FIRST_SHAPES), 1.0)
    weights = parameters(SHAPES)
    gradients = [w.grad.numpy() for w in weights]
    norm = np.linalg.norm(np.concatenate([g.ravel() for g in gradients]).astype(np.float64))
    with compiles_nothing():
        assert_close(optim.clip_grad_norm_(weights, max_norm), norm)
    for w, g in zip(weights, gradients, strict=True):
        assert_close(w.grad, g * min(max_norm / norm, 1))


@pytest.mark.heavy
def test_eager_clipping_is_differentiable():
    x = np.array([[3.0], [4.0]])
    gradient = wg.grad(lambda x: optim.clip_by_global_norm([x], 1.0)[0][0].sum())(x)
    assert_close(gradient, 1 / 5 - x * x.sum() / 5**3)


def test_a_step_overwrites_only_the_arrays_that_nothing_else_holds():
    weights = parameters([(4, 3), (200, 100), (2, 5)])
    optimizer = optim.Adam(weights)
    optimizer.step()
    address = lambda w: w._value.value.ctypes.data
    snapshot, addresses = weights[2].detach(), list(map(address, weights))
    old = snapshot.numpy().copy()
    optimizer.step()
    assert [address(w) == a for w, a in zip(weights, addresses, strict=True)] == [True, True, False]
    assert_close(snapshot, old, 0)
    assert (weights[2] != snapshot).all()


def test_a_parameter_may_be_the_gradient_of_another():
    a, b = wg.Variable([1.0, 2.0]), wg.Variable([4.0, 8.0])
    optim.SGD([a, b], lr=1.0, momentum=0.5).step([b, a])
    assert (a.tolist(), b.tolist()) == ([-3, -6], [3, 6])


@pytest.mark.parametrize("moment", ["preparing", "launching", "committing"])
def test_an_interrupted_step_changes_everything_or_nothing(moment, monkeypatch):
    def start():
        weights = parameters([(2, 3), (4,), (5,)])
        optimizer = optim.Adam([{"params": weights[:1]}, {"params": weights[1:]}])
        optimizer.step()
        return weights, optimizer

    reference, (weights, optimizer) = start(), start()
    if moment != "preparing":
        reference[1].step()
    prepare, commit, calls = CPUExecutable.prepare_flat_update, updates._commit, []

    def interrupted_prepare(*args):
        calls.append(1)
        if len(calls) == 3 and moment == "preparing":
            raise KeyboardInterrupt
        outputs, launch = prepare(*args)
        if len(calls) == 2 and moment == "launching":  # Native code signals between the second launch and the third.
            launch = partial(list, map(operator.call, [launch, _thread.interrupt_main]))
        return outputs, launch

    def interrupted_commit(frame, writes):
        monkeypatch.setattr(updates, "_commit", commit)
        commit(frame, writes[:2])
        raise KeyboardInterrupt

    monkeypatch.setattr(CPUExecutable, "prepare_flat_update", interrupted_prepare)
    if moment == "committing":
        monkeypatch.setattr(updates, "_commit", interrupted_commit)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert state_of(weights, optimizer) == state_of(*reference)
