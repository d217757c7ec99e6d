"""`GradientTape`, alone and combined with `.backward()` and the transforms."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.derivatives import grad_by_tape
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit


def test_a_target_is_summed_or_weighted():
    w = wg.Variable([1.0, 2.0])
    with wg.GradientTape(persistent=True) as tape:
        y = w * w
        total = w.sum()
    assert_close(tape.gradient(y, w), [2, 4])
    assert_close(tape.gradient([y, total], w, output_gradients=[wg.tensor([1.0, 10.0]), 100.0]), [102, 140])


def test_watching_changes_no_tensor_and_no_other_tape():
    x = wg.tensor(3.0)
    with wg.GradientTape() as first, wg.GradientTape() as second:
        first.watch(x)
        y = x * x
    assert second.gradient(y, x) is None
    assert_close(first.gradient(y, x), 6)
    assert not x.requires_grad
    assert not (x * x).requires_grad


def test_stop_recording_hides_work_from_one_tape():
    w = wg.Variable(3.0)
    with wg.GradientTape() as outer, wg.GradientTape() as inner:
        with inner.stop_recording():
            hidden = w * w
        y = hidden * w
    assert_close([inner.gradient(y, w), outer.gradient(y, w)], [9, 27])


def test_a_tape_can_be_opened_again():
    w, tape = wg.Variable(2.0), wg.GradientTape()
    with tape:
        h = w * w
    between = h * w
    with tape:
        y = h * between
    assert_close(tape.gradient(y, w), 32)


def test_backward_does_not_free_the_residuals_of_an_unused_tape():
    w = wg.Variable(3.0)
    with wg.GradientTape() as tape:
        y = w * w
    y.backward()
    assert_close([tape.gradient(y, w), w.grad], [6, 6])
    with pytest.raises(RuntimeError, match="freed"):
        y.backward()


def test_a_view_from_before_the_tape_is_live():
    w = wg.Variable([[1.0, 2.0]])
    tied = w.T
    for _ in range(2):
        with wg.GradientTape() as tape:
            y = w @ tied
        assert_close(tape.gradient(y, w), 2 * w)
        w.assign_add(1)


def test_a_view_keeps_its_identity_when_its_base_is_assigned():
    w = wg.Variable([1.0, 2.0])
    view = w[:1]
    view.register_hook(lambda g: 10 * g)
    for value in (1, 2):
        with wg.GradientTape() as tape:
            with tape.stop_recording():
                float(view)
            y = view * view
        w.assign_add(1)
        assert_close(wg.concat(tape.gradient(y, [view, w])), [20 * value, 20 * value, 0])


def test_views_follow_the_watch_on_their_base():
    x = wg.ones(3)
    early = x[:2]
    for _ in range(2):
        with wg.GradientTape() as tape:
            tape.watch(x)
            late = x[1:]
            y = early.sum() + late.sum()
        assert_close(wg.concat(tape.gradient(y, [x, late])), [1, 2, 1, 1, 1])
        assert not late.requires_grad


@eager_and_jit
def test_three_nested_tapes(wrap):
    assert_close(wrap(grad_by_tape(grad_by_tape(grad_by_tape(lambda x: x**4))))(wg.tensor(2.0)), 48)


@eager_and_jit
def test_a_tape_gradient_is_seen_by_tapes_and_transforms_but_not_by_backward(wrap):
    f = wrap(lambda x: grad_by_tape(lambda x: x**3)(x) * x)
    x = wg.tensor(2.0, requires_grad=True)
    f(x).backward()
    assert_close([x.grad, grad_by_tape(f)(x), wg.grad(f)(x), wg.jvp(f, (x,), (1.0,))[1]], [12, 36, 36, 36])


@eager_and_jit
def test_a_tape_inside_vmap_inside_a_tape(wrap):
    w = wg.Variable(2.0)

    def one(x):
        with wg.GradientTape() as inner:
            y = (w * x) ** 3
        return inner.gradient(y, w)

    with wg.GradientTape() as outer:
        each = wrap(wg.vmap(one))(wg.tensor([1.0, 2.0]))
    assert_close(each, [12, 96])
    assert_close(outer.gradient(each, w), 108)


@eager_and_jit
def test_jacobians(wrap):
    a = normal(3, 4)

    def both(x):
        with wg.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = wg.sin(x @ a)
        return tape.jacobian(y, {"x": x, "other": wg.ones(1)}), tape.batch_jacobian(y, x)

    x = normal(2, 3, seed=1)
    full, batch = wrap(both)(wg.asarray(x))
    blocks = np.cos(x @ a)[:, :, None] * a.T
    assert_close(batch, blocks)
    assert_close(full["x"], np.einsum("bij,bc->bicj", blocks, np.eye(2)))
    assert full["other"] is None


def test_a_hessian_is_the_jacobian_of_a_gradient():
    w = wg.Variable([1.0, 2.0])
    with wg.GradientTape() as outer:
        first = grad_by_tape(lambda w: w[0] * w[1] ** 2)(w)
    assert_close(outer.jacobian(first, w), [[0, 4], [4, 2]])


def test_the_gradient_of_a_jacobian():
    w = wg.Variable([1.0, 2.0])
    with wg.GradientTape() as outer:
        with wg.GradientTape() as inner:
            y = w**3
        jacobian = inner.jacobian(y, w)
    assert_close(outer.gradient(jacobian, w), [6, 12])


def test_a_tape_from_outside_jit_is_refused_inside():
    w = wg.Variable(1.0)
    with wg.GradientTape() as tape:
        y = w * w
    with pytest.raises(RuntimeError, match="outside jit"):
        wg.jit(lambda: tape.gradient(y, w))()
    assert_close(tape.gradient(y, w), 2)


def batch_jacobian_of(f, x):
    with wg.GradientTape() as tape:
        tape.watch(x := wg.asarray(x))
        y = f(x)
    return tape.batch_jacobian(y, x)


def one_pair(x):
    y = x.clone()
    y[70, 1] += 0.01 * x[6, 0]
    return y


@eager_and_jit
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
class TestExamplesThatInteract:
    @pytest.mark.parametrize(
        "f", [lambda x: wg.nn.BatchNorm(3)(x), lambda x: x - x.mean(0), lambda x: x[::-1].sum(1), one_pair]
    )
    def test_batch_jacobian_raises_if_batch_elements_interact(self, wrap, dtype, f):
        with pytest.raises(ValueError, match=r"depend on each other.*use jacobian"):
            wrap(lambda x: batch_jacobian_of(f, x))(normal(80, 3, dtype=dtype))

    @pytest.mark.parametrize(
        "f",
        [
            lambda x: wg.exp(x - x.max()) / wg.exp(x - x.max()).sum(1, keepdims=True),
            lambda x: wg.nn.layer_norm(x).sum(1),
            lambda x: wg.sqrt(x[:, 0]),
        ],
    )
    def test_rounding_and_nan_do_not_count_as_interaction(self, wrap, dtype, f):
        x = normal(80, 3, dtype=dtype)
        found = wrap(lambda x: batch_jacobian_of(f, x))(x)
        assert_close(found, wg.vmap(wg.jacrev(lambda row: f(row[None])[0]))(x), 1e-4)
