"""`.backward()`, `gradients`, hooks, and the gradients of elements that were not selected."""

import gc
import math
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.derivatives import numerical_gradient
from tests.support.heavy import heavy_case
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit
from tests.support.processes import run_python


def leaf(data):
    return wg.tensor(data, requires_grad=True)


class TestBackward:
    def test_shared_subexpressions_add_up(self):
        def f(x):
            h = wg.tanh(x)
            return (h * h + h[::-1] * x).sum()

        x = leaf(normal(5))
        f(x).backward()
        assert_close(x.grad, numerical_gradient(lambda x: f(wg.asarray(x)), normal(5)))

    def test_any_one_element_tensor_needs_no_cotangent(self):
        x = leaf([[3.0]])
        (x * x).backward()
        x.backward()
        assert_close(x.grad, [[7]])

    def test_a_gradient_has_the_dtype_of_its_variable(self):
        x = leaf([1.0])
        (x * np.float64(2)).backward(np.ones(1, "int8"))
        assert_same(x.grad, np.float32([2]))

    def test_gradients_that_share_an_array_are_written_separately(self):
        a, b = leaf([1.0, 1.0]), leaf([1.0, 1.0])
        (a + b).backward(wg.ones(2))
        a.grad[0] = 9
        assert_close(b.grad, [1, 1])

    def test_a_pass_frees_values_and_a_failed_one_changes_nothing(self):
        x = leaf(np.ones(3))
        h = wg.exp(x)
        kept = weakref.ref(h.numpy().base)
        y = h.sum()
        del h
        assert kept() is not None
        y.backward()
        assert kept() is None
        with pytest.raises(RuntimeError, match=r"exp.*retain_graph"):
            (y + x.sum()).backward()
        assert_close(x.grad, [math.e] * 3)

    def test_history_keeps_only_the_residuals_that_rules_need(self):
        h = leaf(np.ones(3)) + 1
        unneeded = weakref.ref(h.numpy().base)
        y = h * 2
        del h
        assert unneeded() is None
        assert y.grad_fn is not None

    def test_no_cycle_keeps_a_leaf_alive(self):
        gc.disable()
        try:
            x = leaf([1.0])
            (x[:] ** 2).backward(create_graph=True)
            alive = weakref.ref(x)
            del x
            assert alive() is None
        finally:
            gc.enable()

    def test_create_graph_gives_grad_a_history(self):
        x = leaf(2.0)
        (x**3).backward(create_graph=True)
        first, x.grad = x.grad, None
        first.backward()
        assert_close([first, x.grad], [12, 12])
        assert not x.grad.requires_grad

    def test_a_frozen_leaf_gets_no_gradient(self):
        x = leaf(2.0)
        y = x * x
        x.requires_grad = False
        y.backward()
        assert x.grad is None

    def test_a_step_function_has_history_and_a_zero_gradient(self):
        x = leaf([1.5])
        wg.floor(x).backward()
        assert_close(x.grad, [0])

    @pytest.mark.parametrize("decorator", [wg.no_grad, wg.no_grad()])
    def test_no_grad_decorates(self, decorator):
        assert not decorator(lambda x: x * 2)(leaf(1.0)).requires_grad

    def test_retain_grad_follows_a_write(self):
        h = leaf([1.0, 2.0]) * 1
        h.retain_grad()
        h *= 3
        (h * h).sum().backward()
        assert_close(h.grad, [6, 12])

    def test_threads_lose_no_gradient(self):
        w = leaf(np.ones(50_000))
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: w.sum().backward(), range(600)))
        assert float(w.grad[0]) == 600

    def test_slices_in_a_loop_do_not_pile_up_their_gradients(self):
        w, h = leaf(np.ones((200, 200))), wg.ones(200, wg.float64)
        for _ in range(100):
            h = h @ w[:200] / 200
        tracemalloc.start()
        h.sum().backward()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 12 * w.numpy().nbytes
        assert_close(w.grad, np.full((200, 200), 0.5))

    # The smaller depth exceeds Python's recursion limit. The larger one would also overflow the C stack.
    @pytest.mark.parametrize("depth", [3000, heavy_case(100_000)])
    def test_a_deep_graph_needs_no_recursion(self, depth):
        source = f"""
            import wengert as wg
            x = y = wg.tensor(1.0, requires_grad=True)
            for _ in range({depth}):
                y = y * 1.0 + x
            print(int(wg.gradients(y, x)[0]))
            del y"""
        assert run_python(source) == str(depth + 1)


class TestGradients:
    def test_an_unused_input_gives_none_and_no_grad_is_touched(self):
        a, b = leaf(2.0), leaf(3.0)
        da, db = wg.gradients(a * a, [a, b])
        assert (float(da), db, a.grad) == (4, None, None)

    def test_trees_cotangents_and_inner_tensors(self):
        x = leaf([1.0, 2.0])
        h = x * x
        found = wg.gradients([h * 3, h.sum()], {"x": x, "h": h}, [wg.tensor([1.0, 0.0]), None])
        assert_close([found["h"], found["x"]], [[4, 1], [8, 4]])

    def test_only_the_residuals_between_output_and_input_are_freed(self):
        x = leaf(2.0)
        h = wg.exp(x)
        wg.gradients(h * h, h)
        h.backward()
        assert_close(x.grad, math.exp(2))

    @eager_and_jit
    def test_a_gradient_penalty(self, wrap):
        def penalty(w):
            x = wg.watch(normal(3, seed=1))
            (dx,) = wg.gradients(wg.tanh(w @ x).sum(), x, create_graph=True)
            return (dx**2).sum()

        w = leaf(normal(2, 3))
        wrap(penalty)(w).backward()
        assert_close(w.grad, numerical_gradient(penalty, normal(2, 3)))

    def test_second_order_through_a_compiled_call(self):
        x = leaf(0.5)
        (first,) = wg.gradients(wg.jit(lambda x: wg.exp(wg.sum(x * x)))(x), x, create_graph=True)
        assert_close(wg.gradients(first, x)[0], 3 * math.exp(0.25))

    def test_rows_of_a_jacobian_under_vmap(self):
        x = leaf([1.0, 2.0])
        y = x * x
        assert_close(wg.vmap(lambda v: wg.gradients(y, x, v)[0])(wg.eye(2)), [[2, 0], [0, 4]])

    def test_history_from_outside_a_transform_is_not_dropped_silently(self):
        w = leaf(2.0)
        h = w * w
        with pytest.raises(RuntimeError, match="outside"):
            wg.vmap(lambda x: wg.gradients(x * h * w, w))(wg.ones(2))
        with pytest.raises(RuntimeError, match="outside"):
            wg.jit(lambda: (h * w).backward())()


class TestHooks:
    def test_hooks_see_the_total_and_replace_it_in_order(self):
        x, seen = leaf([1.0, 2.0]), []
        h = x * 1
        h.register_hook(lambda g: seen.append(g.tolist()))
        h.register_hook(lambda g: g * 10)
        h.retain_grad()
        handle = x.register_hook(lambda g: g + 1)
        (h.sum() + h[0]).backward(retain_graph=True)
        assert (seen, h.grad.tolist(), x.grad.tolist()) == ([[2, 1]], [20, 10], [21, 11])
        handle.remove()
        assert_close(wg.gradients(h.sum(), x)[0], [10, 10])

    def test_a_hook_inside_grad(self):
        def f(x):
            h = x * 2
            h.register_hook(lambda g: -g)
            return h * h

        assert_close(wg.grad(f)(1.0), -8)

    def test_a_compiled_step_follows_the_hooks_of_its_variables(self):
        w = wg.Variable(1.0)
        step = wg.jit(lambda: (w * 5).backward())
        step()
        w.register_hook(lambda g: wg.clip(g, -1, 1))
        step()
        assert_close(w.grad, 6)

    @pytest.mark.parametrize("wrap", [wg.jit, wg.vmap])
    def test_a_hook_that_could_never_run_is_refused(self, wrap):
        def f(x):
            h = x * 2
            h.register_hook(lambda g: -g)
            return h

        with pytest.raises(RuntimeError, match="register_hook"):
            wrap(f)(leaf([1.0]))


def overwritten(x):
    y = wg.log(x)
    y[0] = 0
    return y.sum()


UNSELECTED = {
    "where": (lambda x: wg.where(x > 0, wg.sqrt(x), 0).sum(), [0, 0.25]),
    "both branches": (lambda x: wg.where(x > 0, wg.log(x), wg.sqrt(4 - x)).sum(), [-0.25, 0.25]),
    "a slice": (lambda x: (x * wg.log(x))[1:].sum(), [0, math.log(4) + 1]),
    "a gather": (lambda x: wg.sqrt(x)[[1, 1]].sum(), [0, 0.5]),
    "a write": (overwritten, [0, 0.25]),
    "reshapes and sums": (lambda x: wg.stack([1 / x, wg.sqrt(x)]).T.sum(1)[1], [0, 3 / 16]),
    "a maximum": (lambda x: wg.sqrt(x).max(), [0, 0.25]),
    "a call inside": (lambda x: wg.where(x > 0, wg.jit(wg.sqrt)(x), 0).sum(), [0, 0.25]),
    "a call outside": (lambda x: wg.jit(lambda y: y[1])(wg.sqrt(x)), [0, 0.25]),
    "a batch": (lambda x: wg.vmap(wg.sqrt)(x)[1], [0, 0.25]),
    "but not a product with a mask": (lambda x: (wg.sqrt(x) * (x > 0)).sum(), [math.nan, 0.25]),
}


@eager_and_jit
@pytest.mark.parametrize("case", UNSELECTED)
def test_unselected_elements_contribute_exactly_zero(wrap, case):
    f, expected = UNSELECTED[case]
    assert_close(wrap(wg.grad(f))(np.array([0.0, 4.0])), expected)


@eager_and_jit
def test_selection_protects_the_second_order_too(wrap):
    assert_close(wrap(wg.hessian(UNSELECTED["where"][0]))(np.array([0.0, 4.0])), [[0, 0], [0, -1 / 32]])


@eager_and_jit
@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (wg.abs, 0.0, 0), (wg.nn.relu, 0.0, 0), (lambda x: x**2, 0.0, 0), (lambda x: x**0, 0.0, 0),
        (lambda p: 0.0**p, 2.0, 0), (lambda x: wg.maximum(x, 1), 1.0, 0.5), (lambda x: wg.clip(x, 0, 1), 1.0, 0),
        (wg.max, [3.0, 1, 3], [0.5, 0, 0.5]), (wg.prod, [2.0, 0, 3], [0, 6, 0]), (wg.std, [2.0, 2], [0, 0]),
        (wg.nn.sigmoid, -1000.0, 0), (lambda z: wg.nn.cross_entropy(z, 1), [1000, 0, -math.inf], [1, -1, 0]),
    ],
)  # fmt: skip
def test_gradients_at_kinks_and_zeros(wrap, f, x, expected):
    assert_close(wrap(wg.grad(f))(np.array(x, float)), expected)
