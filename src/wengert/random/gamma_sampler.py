"""The gamma distribution, sampled by the rejection method of Marsaglia and Tsang (2000).

The method draws a normal `x`, and proposes the sample `d * v**3`, where `d = a - 1/3` and `v = 1 + x / sqrt(9 * d)`.
The code uses the paper's names for these. The derivative does not go through the rejection loop: it comes from implicit
reparameterization, which holds the sample's quantile fixed.
"""

from __future__ import annotations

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
from wengert.ops.special.gamma import polygamma
from wengert.random.compiled_draws import compiled_if_large
from wengert.random.distributions import dtype_for, sample_shape, standard_normal, unit_uniform
from wengert.random.keys import as_key, split_unchecked
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.tensor import Tensor, wrap

# Nodes and weights of a double-exponential quadrature rule for integrals from 0 to infinity.
_STEP = 1 / 16
_GRID = np.arange(-64, 40) * _STEP
_NODES = np.exp(math.pi / 2 * np.sinh(_GRID))
_WEIGHTS = _STEP * math.pi / 2 * np.cosh(_GRID) * _NODES


def _sample_derivative(concentration: Value, sample: Value) -> Value:
    """Return the derivative of a gamma sample `z` with respect to the shape parameter `a`, at a fixed quantile.

    The derivative is the integral of `(log(t) - digamma(a)) * density(t) / density(z)` from `z` to infinity, or
    equally minus that integral from 0 to `z`. We integrate away from the bulk of the distribution, and substitute
    `t = z * exp(direction * u)`. The quadrature is written with ordinary ops, so higher derivatives work too.
    """
    a, z = (reshape(cast(x, float64), (*x.shape, 1)) for x in (concentration, sample))
    direction = where(z > ops.maximum(a, 1), np.ones(()), -1)
    # The nodes are scaled to the distance in `u` over which the integrand decays.
    width = ops.stop_gradient(1 / (abs(a - z) + ops.minimum(a, ops.sqrt(a))))
    width = where(a < 1, where(direction > 0, width, 1 / ops.stop_gradient(a)), width)
    u = width * _NODES
    exponent = direction * a * u - z * ops.expm1(direction * u)
    integrand = (direction * (ops.log(z) - polygamma(0)(a)) + u) * ops.exp(exponent)
    integrand = where(exponent < -700, 0, integrand)  # Drop the nodes at which `exp` is about to underflow float64.
    integral = Sum((sample.ndim,))(z * width * _WEIGHTS * integrand)
    return where(ops.equal(sample, 0), 0, cast(integral, sample.dtype))


# An op that returns the sample `y` unchanged, and gives it a derivative with respect to the shape parameter `x`.
_reparameterize = Elementwise(
    "gamma_sample",
    lambda x, y: y,
    lambda g, x, out: g * _sample_derivative(x, out),
    None,
    input_kinds=FLOATS,
    expression=lambda x, y: y,
)


def _rejection_step(carry: list[Value]) -> list[Value]:
    """Propose one more candidate for each element that has not accepted one yet, and return the next carry.

    The keys are split as in JAX's two nested loops, so that the samples match. `outer_key` serves one acceptance test,
    and `inner_key` advances until `v` is positive, which is when a candidate can be tested.
    """
    _, is_pending, outer_key, inner_key, v_cubed, d = map(wrap, carry)
    inner_key, normal_key = unstack(split_unchecked(inner_key, (2,)), -2)
    next_outer_key, _, uniform_key = unstack(split_unchecked(outer_key, (3,)), -2)
    x = standard_normal(normal_key, (), d.dtype)
    u = unit_uniform(uniform_key, (), d.dtype)
    v = 1 + x * (1 / 3 / ew.sqrt(d))
    candidate = v * v * v
    fails_squeeze_test = u >= 1 - 0.0331 * x**4  # the paper's cheap bound, below which the exact test always passes
    fails_exact_test = ew.log(u) >= 0.5 * x * x + d * (1 - candidate + ew.log(candidate))
    is_rejected = (v <= 0) | (fails_squeeze_test & fails_exact_test)

    was_tested = (v > 0)[..., None]
    inner_key = ew.where(was_tested, split_unchecked(next_outer_key, (3,))[..., 1, :], inner_key)
    outer_key = ew.where(was_tested, next_outer_key, outer_key)
    v_cubed = ew.where(is_pending, candidate, v_cubed)
    is_pending = is_pending & is_rejected
    return [to_value(item, "gamma") for item in (is_pending.any(), is_pending, outer_key, inner_key, v_cubed)]


@compiled_if_large
def _gamma(key: Tensor, shape: Shape, dtype: DType, a: Tensor) -> Tensor:
    """Run the rejection loop with a separate key for each element, and attach the derivative to the samples."""
    a = broadcast_to(a, shape)
    alpha = ew.where(a >= 0, a.detach(), math.nan)
    # The method needs `alpha >= 1`. If it is smaller, sample with `alpha + 1`, and multiply by `boost` below.
    d = ew.where(alpha >= 1, alpha, alpha + 1) - 1 / 3
    outer_key, boost_key = unstack(split_unchecked(split_unchecked(key, shape), (2,)), -2)
    inner_key = split_unchecked(outer_key, (3,))[..., 1, :]
    is_pending = ew.isfinite(d)
    v_cubed = broadcast_to(wrap(np.ones((), d.dtype)), shape)
    carry = (is_pending.any(), is_pending, outer_key, inner_key, v_cubed, d)
    v_cubed = wrap(run_loop(_rejection_step, [to_value(item, "gamma") for item in carry])[-1])
    boost = ew.where(alpha >= 1, 1, (1 - unit_uniform(boost_key, (), d.dtype)) ** (1 / alpha))
    sample = to_value(d * v_cubed * boost, "gamma")
    return wrap(_reparameterize(to_value(a, "gamma"), sample)).astype(dtype)


def gamma(key: ArrayLike, a: ArrayLike, shape: Ints | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Sample the gamma distribution with shape parameter `a` and scale 1.

    The result is differentiable with respect to `a`, by implicit reparameterization. So averaging the gradient over
    samples estimates the gradient of an expectation without bias.

    Args:
        key: A key from `key`, `split` or `next_key`.
        a: The shape parameter, which PyTorch calls the concentration. A negative `a` gives NaN.
        shape: The shape of the result, by default that of `a`.
        dtype: A floating-point dtype, by default the default float dtype.

    >>> wg.random.gamma(wg.random.key(0), wg.tensor([0.5, 2.0]), (3, 2)).shape
    (3, 2)
    """
    dtype = dtype_for(dtype, "gamma")
    alpha = wrap(to_value(a, "gamma", compute_dtype(dtype)))
    return _gamma(as_key(key, "gamma"), sample_shape(shape, "gamma", alpha), dtype, alpha)
