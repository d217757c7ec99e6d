"""The gamma distribution, by the rejection method of Marsaglia and Tsang (2000)."""

import math

import numpy as np

from wengert.arrays import elementwise as ew
from wengert.arrays.shaping import broadcast_to, unstack
from wengert.core.dtypes import DType, DTypeLike, compute_dtype, float64
from wengert.core.shapes import Ints, Shape
from wengert.core.values import Value
from wengert.interpreters.control.loop import run_loop
from wengert.ops import elementwise as ops
from wengert.ops.broadcasting import Sum
from wengert.ops.pointwise import FLOATS, Elementwise, cast, where
from wengert.ops.shaping import reshape
from wengert.ops.special import polygamma
from wengert.random.distributions import dtype_for, gaussian, shape_for, unit
from wengert.random.keys import as_key, children, compiled_if_large
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.tensor import Tensor, wrap

# Nodes and weights of a double-exponential rule for integrals from 0 to infinity.
_STEP = 1 / 16
_TICKS = np.arange(-64, 40) * _STEP
_NODES = np.exp(math.pi / 2 * np.sinh(_TICKS))
_WEIGHTS = _STEP * math.pi / 2 * np.cosh(_TICKS) * _NODES


def _slope(shape: Value, sample: Value) -> Value:
    """How a sample moves with the shape parameter `a` if its quantile is held fixed.

    That is the integral of `(log t - digamma(a)) * density(t) / density(sample)` from the sample outwards, with a minus
    towards 0. Written as a sum of ops, it has derivatives of its own.
    """
    a, z = (reshape(cast(x, float64), (*x.shape, 1)) for x in (shape, sample))
    side = where(z > ops.maximum(a, 1), np.ones(()), -1)
    width = ops.stop_gradient(1 / (abs(a - z) + ops.minimum(a, ops.sqrt(a))))
    width = where(a < 1, where(side > 0, width, 1 / ops.stop_gradient(a)), width)
    u = width * _NODES
    exponent = side * a * u - z * ops.expm1(side * u)
    terms = where(exponent < -700, 0, (side * (ops.log(z) - polygamma(0)(a)) + u) * ops.exp(exponent))
    return where(ops.equal(sample, 0), 0, cast(Sum((sample.ndim,))(z * width * _WEIGHTS * terms), sample.dtype))


# The sample y, with the derivative that it has by its parameter x.
_reparameterised = Elementwise(
    "gamma_sample", lambda x, y: y, lambda g, x, out: g * _slope(x, out), None, takes=FLOATS, expression=lambda x, y: y
)


def _attempt(carry: list[Value]) -> list[Value]:
    """One more candidate for each element that has none yet.

    The `outer` key serves one test for acceptance; the `inner` one goes on until a candidate is positive.
    """
    _, is_open, outer, inner, cube, d = map(wrap, carry)
    inner, spent = unstack(children(inner, (2,)), -2)
    following, _, for_test = unstack(children(outer, (3,)), -2)
    x, u = gaussian(spent, (), d.dtype), unit(for_test, (), d.dtype)
    v = 1 + x * (1 / 3 / ew.sqrt(d))
    candidate, is_tested = v * v * v, (v > 0)[..., None]
    is_rejected = (v <= 0) | (
        (u >= 1 - 0.0331 * x**4) & (ew.log(u) >= 0.5 * x * x + d * (1 - candidate + ew.log(candidate)))
    )
    inner = ew.where(is_tested, children(following, (3,))[..., 1, :], inner)
    still_open = is_open & is_rejected
    results = (
        still_open.any(),
        still_open,
        ew.where(is_tested, following, outer),
        inner,
        ew.where(is_open, candidate, cube),
    )
    return [to_value(result, "gamma") for result in results]


@compiled_if_large
def _gamma(key: Tensor, shape: Shape, dtype: DType, a: Tensor) -> Tensor:
    a = broadcast_to(a, shape)
    alpha = ew.where(a >= 0, a.detach(), math.nan)
    d = ew.where(alpha >= 1, alpha, alpha + 1) - 1 / 3  # a small parameter borrows the sample of the next larger
    outer, for_boost = unstack(children(children(key, shape), (2,)), -2)
    is_open = ew.isfinite(d)
    carry = (
        is_open.any(),
        is_open,
        outer,
        children(outer, (3,))[..., 1, :],
        broadcast_to(wrap(np.ones((), d.dtype)), shape),
        d,
    )
    cube = wrap(run_loop(_attempt, [to_value(x, "gamma") for x in carry])[-1])
    boost = ew.where(alpha >= 1, 1, (1 - unit(for_boost, (), d.dtype)) ** (1 / alpha))
    return wrap(_reparameterised(to_value(a, "gamma"), to_value(d * cube * boost, "gamma"))).astype(dtype)


def gamma(key: ArrayLike, a: ArrayLike, shape: Ints | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Gamma with shape parameter `a` and scale 1, or NaN for a negative `a`.

    The derivative by `a` is that of the quantile function, so its mean is the derivative of the mean.
    """
    chosen = dtype_for(dtype, "gamma")
    alpha = wrap(to_value(a, "gamma", compute_dtype(chosen)))
    return _gamma(as_key(key, "gamma"), shape_for(shape, "gamma", alpha), chosen, alpha)
