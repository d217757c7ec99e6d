"""einops takes tensors, whichever of the two libraries is imported first."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_same
from tests.support.heavy import LazyModule
from tests.support.inputs import normal
from tests.support.processes import run_python

pytestmark = pytest.mark.heavy
einops = LazyModule("einops")

CALLS = [
    lambda x: einops.rearrange(x, "a (b c) -> c a b", c=2),
    lambda x: einops.rearrange([x, x], "n a b -> a (n b)"),
    lambda x: einops.reduce(x, "a (b c) -> c", "max", c=2),
    lambda x: einops.reduce(x, "a b -> b", "mean"),
    lambda x: einops.repeat(x, "a b -> a n b", n=3),
    lambda x: einops.einsum(x, x, "a b, c b -> a c"),
    lambda x: einops.pack([x, x[:, 0]], "a *")[0],
    lambda x: einops.unpack(x, [[2], [4]], "a *")[1],
]


@pytest.mark.parametrize("call", CALLS)
def test_a_call_matches_numpy_eagerly_and_compiled(call):
    x = normal(2, 6)
    assert_same(call(wg.asarray(x)), call(x))
    assert_same(wg.jit(lambda x: call(x))(wg.asarray(x)), call(x))


def test_gradients_flow():
    gradient = wg.grad(lambda x: einops.repeat(x, "a -> a n", n=3).sum())(np.ones(2))
    assert gradient.tolist() == [3, 3]


@pytest.mark.parametrize(
    "imports",
    [
        "import einops, wengert as wg; x = wg.ones((1, 2))",
        "import sys, wengert as wg; x = wg.ones((1, 2)); assert 'einops' not in sys.modules; import einops",
        "import importlib.util, wengert as wg; x = wg.ones((1, 2)); importlib.util.find_spec('einops'); import einops",
    ],
)
def test_the_order_of_imports_does_not_matter(imports):
    assert run_python(f"{imports}; print(einops.rearrange(x, 'a b -> b a').shape)") == "(2, 1)"


def test_one_dynamic_trace_serves_all_sizes():
    def f(x):
        pooled = einops.reduce(x, "(a k) b c -> c (a b)", "max", k=2)
        return einops.repeat(einops.rearrange(pooled, "c d -> d c"), "d c -> d (k c)", k=x.shape[1])

    compiled = wg.jit(f, dynamic=True)
    for shape in [(4, 3, 2), (6, 5, 7)]:
        x = np.random.default_rng(0).normal(size=shape)
        assert_same(compiled(wg.asarray(x)), f(x))
    assert compiled.explain().count("\n  trace ") == 1
