"""`custom_jvp` and `custom_vjp`. The rules here differ from the true derivative, so a dropped rule is noticed."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit


def value(x, p, label="label"):
    return {"y": wg.sin(x) * p["w"]}


def by_vjp():
    f = wg.custom_vjp(value)
    f.defvjp(
        lambda x, p, label: (f(x, p), (x, p["w"], label)), lambda r, g: (3 * r[0] * g["y"], {"w": 5 * g["y"]}, None)
    )
    return f


def by_jvp():
    f = wg.custom_jvp(value)
    f.defjvp(lambda xs, ts: (f(*xs), {"y": 3 * xs[0] * ts[0] + 5 * ts[1]["w"]}))
    return f


AROUND = {
    "jit(vmap)": lambda f: wg.jit(wg.vmap(f, (0, None))),
    "vmap(jit)": lambda f: wg.vmap(wg.jit(f), (0, None)),
    "vmap": lambda f: wg.vmap(f, (0, None)),
    "scan": lambda f: lambda xs, p: wg.scan(lambda c, x: (c, f(x, p)), 0, xs)[1],
    "remat(vmap)": lambda f: wg.remat(wg.vmap(f, (0, None))),
}


@eager_and_jit
@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("make", [by_vjp, by_jvp])
def test_rules_survive_every_transform(wrap, around, make):
    f, x, w = AROUND[around](make()), normal(4), np.float64(2)
    loss = lambda x, w: f(x, {"w": w})["y"].sum()
    total, (dx, dw) = wrap(wg.value_and_grad(loss, (0, 1)))(wg.asarray(x), wg.asarray(w))
    assert_close([total, dw], [2 * np.sin(x).sum(), 20])
    assert_close(dx, 3 * x)
    assert_close(wrap(wg.jacrev(wg.grad(loss)))(x, wg.asarray(w)), 3 * np.eye(4))
    leaf = wg.tensor(x, requires_grad=True)
    wrap(loss)(leaf, wg.asarray(w)).backward()
    assert_close(leaf.grad, 3 * x)
    if make is by_jvp:
        assert_close(wrap(wg.jacfwd(loss))(x, wg.asarray(w)), 3 * x)


def test_one_function_has_a_rule_for_each_mode():
    f = wg.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))
    with pytest.raises(TypeError, match="defjvp"):
        wg.jvp(f, (1.0,), (1.0,))
    f.defjvp(lambda xs, ts: (xs[0], 3 * ts[0]))
    assert_close([wg.grad(f)(1.0), wg.jvp(f, (1.0,), (1.0,))[1]], [2, 3])


def test_eager_rules_may_use_python_and_numpy():
    f = wg.custom_vjp(lambda x: wg.asarray(np.cbrt(x)))
    f.defvjp(lambda x: (f(x), float(x)), lambda x, g: (g / (3 * np.cbrt(x) ** 2) if x else None,))
    assert_close([wg.grad(f)(np.float64(8)), wg.grad(f)(np.float64(0))], [1 / 12, 0])


def test_rules_see_current_captured_values_and_differentiating_those_raises():
    limit, w = wg.tensor(1.0), wg.Variable(2.0)
    f = wg.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (wg.minimum(g, limit),))
    derivative = wg.grad(wg.jit(lambda x: 9 * f(x)))
    assert_close([derivative(1.0), (limit.assign(4), derivative(1.0))[1]], [1, 4])
    scaled = wg.custom_jvp(lambda x: x * w)
    scaled.defjvp(lambda xs, ts: (xs[0] * w, ts[0]))
    with pytest.raises(TypeError, match="closes over"):
        scaled(wg.Variable(1.0)).backward()


@eager_and_jit
@pytest.mark.parametrize("around", [lambda f: f, wg.vmap])
@pytest.mark.parametrize("mode", ["jvp", "vjp"])
def test_a_captured_variable_raises_only_if_its_gradient_is_asked_for(wrap, around, mode):
    w, x = wg.Variable(2.0), wg.Variable([1.0, 4.0])
    f = wg.custom_jvp(lambda x: x * w)
    if mode == "jvp":
        f.defjvp(lambda xs, ts: (xs[0] * w, 3 * w * ts[0]))
    else:
        f.defvjp(lambda x: (x * w, None), lambda _, g: (3 * w * g,))

    def with_gradients(source):
        return wg.gradients(around(f)(x).sum(), source)[0]

    def with_tape(source):
        with wg.GradientTape() as tape:
            y = around(f)(x).sum()
        return tape.gradient(y, source)

    for gradient in (with_gradients, with_tape):
        assert_close(wrap(gradient)(x), [6, 6])
        with pytest.raises(TypeError, match="closes over"):
            wrap(gradient)(w)


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda _, g: ({"w": g[:1]},), ValueError, r"argument \[0\]\['w'\] has shape \(2,\).*\(1,\)"),
        (lambda _, g: g, TypeError, "tuple of 1"),
        (lambda _, g: ([g],), ValueError, "dict.*list"),
    ],
)
@eager_and_jit
def test_a_wrong_rule_gives_a_clear_error(wrap, backward, error, message):
    f = wg.custom_vjp(lambda p: p["w"])
    f.defvjp(lambda p: (p["w"], None), backward)
    with pytest.raises(error, match=message):
        wg.grad(wrap(lambda p: f(p).sum()))({"w": wg.ones(2)})


@pytest.mark.parametrize("wrap", [lambda f: f, wg.jit, wg.vmap, wg.remat])
def test_a_rule_holds_for_an_argument_that_has_history_of_its_own(wrap):
    f, x = wg.custom_vjp(lambda x: x * x), wg.Variable([2.0])
    f.defvjp(lambda x: (x * x, x), lambda x, g: (5 * x * g,))
    wrap(f)(x).backward()
    assert_close([wg.grad(lambda x: wrap(f)(x).sum())(x), x.grad], [[10], [10]])
    assert_close(wg.jit(wg.hessian(lambda x: f(x).sum()))(x), [[5]])


@pytest.mark.parametrize("wrap", [lambda f: f, wg.grad, wg.jit])
def test_a_change_to_an_argument_is_not_dropped(wrap):
    f = wg.custom_jvp(lambda x, state: state.update(last=x) or x)
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0]))
    with pytest.raises(RuntimeError, match="return the new values"):
        wrap(lambda x: f(x, {"last": None}))(wg.ones(()))
