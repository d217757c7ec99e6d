"""grad, jvp, vjp, Jacobians and vmap, and how all transforms nest."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.derivatives import grad_by_tape, numerical_gradient
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit


def by_gradients(f):
    def derivative(x):
        x = wg.watch(x)
        return wg.gradients(f(x), x, create_graph=True)[0]

    return derivative


DERIVATIVES = {
    "g": wg.grad,
    "f": wg.jacfwd,
    "t": grad_by_tape,
    "b": by_gradients,
}
OTHERS = {"j": wg.jit, "v": lambda f: lambda x: wg.vmap(f)(wg.stack([x, x - 1]))[0]}
# `gradients` does not see through a tape's gradient, which has no history of its own.
ORDERS = [
    order
    for order in map("".join, itertools.product(DERIVATIVES | OTHERS, repeat=3))
    if order.replace("j", "").replace("v", "").find("tb") < 0
]


@pytest.mark.parametrize("order", ORDERS)
def test_every_nesting_with_a_captured_variable(order):
    scale = wg.Variable(np.float64(2))
    f = lambda x: wg.exp(scale * x)
    for letter in order:
        f = (DERIVATIVES | OTHERS)[letter](f)
    with wg.GradientTape() as tape:
        y = f(wg.asarray(np.float64(0.25)))
    n = sum(letter in DERIVATIVES for letter in order)
    assert_close(y, 2**n * math.exp(0.5))
    assert_close(tape.gradient(y, scale), (n * 2 ** (n - 1) + 2**n / 4) * math.exp(0.5))


class Pair(NamedTuple):
    a: object
    b: object


@dataclass
class Layer:
    w: object
    b: object = None


class TestGrad:
    def test_argnums_aux_and_keywords(self):
        def f(a, n, b, *, scale):
            return scale * a * b**n, {"b": b, "note": "text", "n": n}

        (value, aux), grads = wg.value_and_grad(f, (-1, 0), has_aux=True)(2.0, 2, 3.0, scale=10)
        assert_close([value, aux["b"], *grads], [180, 3, 120, 90])
        assert (aux["note"], aux["n"]) == ("text", 2)

    def test_trees_keep_their_classes_and_unused_leaves_get_zeros(self):
        grads = wg.grad(lambda p: (p.a.w**2).sum())(Pair(Layer(wg.ones(2)), [np.ones(3)]))
        assert (type(grads), type(grads.a), grads.a.b) == (Pair, Layer, None)
        assert_same(grads, [np.float32([2, 2]), np.zeros(3)])

    def test_grad_differentiates_only_through_the_argument_itself(self):
        x = wg.Variable(3.0)
        assert_close(wg.grad(lambda a, b: a * b * b * x, (0, 1))(x, x), [27, 54])
        assert x.grad is None

    def test_no_grad_and_detach_inside_make_constants_for_both_modes(self):
        def f(x):
            with wg.no_grad():
                square = x * x
            return square * x * x.detach()

        for g in (f, wg.jit(f)):
            assert_close([wg.grad(g)(2.0), wg.jvp(g, (2.0,), (1.0,))[1]], [8, 8])

    def test_under_no_grad_the_result_has_no_history(self):
        w = wg.Variable(2.0)
        with wg.no_grad():
            g = wg.grad(lambda x: w * x * x)(w)
        assert (float(g), g.requires_grad) == (8, False)

    def test_writes_reach_the_caller_unless_the_function_raises(self):
        x, calls = wg.ones(2), wg.Variable(0.0, trainable=False)

        def f(x, fail):
            calls.assign_add(1)
            x[0] *= 3
            return {}["key"] if fail else x.sum()

        assert_close(wg.grad(f)(x, False), [3, 1])
        with pytest.raises(KeyError):
            wg.grad(f)(x, True)
        assert_close([*x, calls], [3, 1, 1])

    def test_a_variable_made_inside_is_an_ordinary_one_afterwards(self):
        made = []
        wg.grad(lambda x: made.append(wg.Variable(2.0)) or made[0] * x)(1.0)
        (made[0] ** 2).backward()
        assert_close(made[0].grad, 4)

    def test_a_value_that_outlives_grad_keeps_its_outer_history(self):
        w, kept = wg.Variable(3.0), []
        wg.grad(lambda x: kept.append(x * w) or x)(2.0)
        kept[0].backward()
        assert_close(w.grad, 2)

    def test_the_gradient_of_a_python_number_is_weakly_typed_and_keeps_64_bits(self):
        g = wg.grad(lambda x: x * x)(0.1)
        assert (float(g), g.dtype, (g * np.ones(1)).item(), (g * wg.ones(1)).dtype) == (0.2, "float32", 0.2, "float32")

    def test_a_pullback_can_be_called_again_and_compiled(self):
        y, pull, aux = wg.vjp(lambda a, b: ({"y": a * b}, "aux"), 2.0, wg.ones(2), argnums=1, has_aux=True)
        assert_close(y["y"], [2, 2])
        assert aux == "aux"
        for f in (pull, pull, wg.jit(pull)):
            assert_close(f({"y": wg.tensor([1.0, 3.0])}), [[2, 6]])


class TestJacobians:
    @eager_and_jit
    @pytest.mark.parametrize("jacobian", [wg.jacfwd, wg.jacrev])
    def test_trees_in_and_out(self, wrap, jacobian):
        def f(p, s):
            return {"outer": p.a[:, None] * p.b, "sum": s * p.a.sum()}, p.b * 2

        a, b = normal(2), normal(3, seed=1)
        found, aux = wrap(jacobian(f, (0, 1), has_aux=True))(Pair(a, b), np.float64(5))
        expected = {
            "outer": (
                Pair(np.einsum("ik,j->ijk", np.eye(2), b), np.einsum("i,jk->ijk", a, np.eye(3))),
                np.zeros((2, 3)),
            ),
            "sum": (Pair(np.full(2, 5.0), np.zeros(3)), a.sum()),
        }
        assert wg.tree.structure(found) == wg.tree.structure(expected)
        assert_same([found, aux], [expected, b * 2])

    def test_a_hessian_of_a_matrix(self):
        f, x = lambda x: wg.tanh(x @ x).sum(), normal(2, 2)
        rows = [[numerical_gradient(lambda x, i=i, j=j: wg.grad(f)(x)[i, j], x) for j in range(2)] for i in range(2)]
        assert_close(wg.hessian(f)(x), rows)

    def test_jvp_of_integers_and_constants_is_zero(self):
        _, tangents, aux = wg.jvp(lambda x: ((x.argmax(), wg.ones(2)), x), (wg.ones(2),), (wg.ones(2),), has_aux=True)
        assert_same([tangents, aux], [np.int64(0), np.zeros(2, "float32"), np.ones(2, "float32")])


class TestVmap:
    def test_axes_follow_trees_and_keywords_are_mapped(self):
        f = lambda p, s, *, shift: {"y": p["w"] * p["b"] * len(s) + shift, "same": p["b"]}
        w, b, shift = normal(3, 4), normal(3, seed=1), np.arange(4)
        found = wg.vmap(f, ({"w": 1, "b": None}, None), {"y": -1, "same": None})({"w": w, "b": b}, "ab", shift=shift)
        assert_same(found, {"y": w * b[:, None] * 2 + shift, "same": b})

    def test_constant_results_and_empty_batches(self):
        assert_same(wg.vmap(lambda x: (1.5, x.sum()))(wg.ones((0, 3))), [np.zeros(0, "float32")] * 2)

    @eager_and_jit
    @pytest.mark.parametrize("chunk_size", [1, 3, 7, 100])
    def test_chunks_give_the_same_values_and_gradients(self, wrap, chunk_size):
        def run(**options):
            f = wg.vmap(lambda x, w: (wg.sin(x * w), w), (1, None), (1, None), **options)
            return wrap(wg.value_and_grad(lambda x, w: (f(x, w)[0] * np.arange(7)).sum(), (0, 1)))(
                normal(2, 7), normal(2)
            )

        assert_same(run(chunk_size=chunk_size), run())

    def test_chunks_bound_the_size_of_what_is_computed(self):
        f = wg.vmap(lambda x: (x[:, None] * x).sum(), chunk_size=2)
        assert (
            max(var.type.size for line in wg.make_program(f)(wg.ones((6, 10))).equations for var in line.results) == 200
        )

    @pytest.mark.parametrize("chunk_size", [None, 2])
    def test_a_write_to_an_argument_reaches_the_stacked_tensor(self, chunk_size):
        x = wg.ones((2, 3))
        wg.vmap(lambda column, n: column.__setitem__(0, n), (1, 0), chunk_size=chunk_size)(x, wg.arange(3))
        assert_close(x, [[0, 1, 2], [1, 1, 1]])

    def test_a_batched_write_to_a_shared_tensor_is_refused(self):
        total = wg.zeros(())
        with pytest.raises(RuntimeError, match=r"vmap.*share"):
            wg.vmap(total.assign_add)(wg.ones(3))
        with pytest.raises(RuntimeError, match="chunk"):
            wg.vmap(lambda x: x + total.assign_add(1), chunk_size=2)(wg.ones(3))
        assert_close(total, 0)

    @pytest.mark.parametrize("inner", [lambda f: f, wg.jit], ids=["eager", "jit"])
    def test_named_axes(self, inner):
        def sums(x):
            return [
                wg.psum(x, "a"),
                wg.pmean(x, "b"),
                wg.psum(x, ("a", "b")),
                wg.psum(1, "a"),
                wg.psum(x.sum() * 0, "b"),
            ]

        x = normal(4, 2)
        found = wg.vmap(wg.vmap(inner(sums), axis_name="b"), axis_name="a")(x)
        for actual, expected in zip(found, [x.sum(0), x.mean(1)[:, None], x.sum(), 4, 0], strict=True):
            assert_close(actual, np.broadcast_to(expected, x.shape))

    def test_gradients_through_psum_are_those_of_the_sum_over_all_examples(self):
        f, x = lambda x: wg.sin(x * wg.psum(x * x, "i")), normal(4)
        expected = numerical_gradient(lambda x: np.sin(x * (x * x).sum()).sum(), x)
        assert_close(wg.vmap(wg.grad(f), axis_name="i")(x), expected)
        assert_close(wg.grad(lambda x: wg.vmap(f, axis_name="i")(x).sum())(x), expected)
