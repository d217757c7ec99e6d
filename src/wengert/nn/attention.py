"""Scaled dot-product attention, and the multi-head layer that is built on it.

Much of this file deals with one problem. A masked position gets an attention weight of 0, but `0 * NaN` is NaN. So a
NaN or inf at a padded position, or in the unused part of a cache, would spread through the matrix products to every
result and gradient. Where such values may occur, the products are differentiated through *surrogates*: the same
products, with each NaN and inf in their operands replaced by 0. Eager code needs no surrogates when it can see that all
values are finite.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import gt

from wengert.arrays.creation import arange
from wengert.arrays.elementwise import exp, isfinite, isnan, where
from wengert.arrays.nn_primitives import is_tracing, may_be_differentiated, raise_if, upper_bound, with_derivative_of
from wengert.arrays.precision import computes_half_in_float32
from wengert.arrays.shaping import broadcast_to, moveaxis
from wengert.core.devices import Device
from wengert.core.dtypes import DType, DTypeLike, bool_, is_inexact
from wengert.core.shapes import Shape, as_positive_int, broadcast_shapes, broadcasts_to
from wengert.core.sizes.numbers import derive, provably_at_most, provably_equal
from wengert.nn import basic, initializers
from wengert.nn.activations import softmax
from wengert.nn.initializers import Initializer
from wengert.nn.layer import LazyLayer
from wengert.nn.machinery.uninitialized import VariableSpec, VariableSpecs
from wengert.nn.module import LayerError
from wengert.nn.positional_arguments import on_positional_args
from wengert.tensors.operands import ArrayLike
from wengert.tensors.promotion import promote_args
from wengert.tensors.scalar_arguments import try_bool
from wengert.tensors.tensor import Tensor, as_tensor
from wengert.transforms.control import cond
from wengert.utils.arguments import as_flag

_CALLER = "scaled_dot_product_attention"


def _allowed_pairs(mask: Tensor | None, causal: bool, device: Device, num_queries: int, num_keys: int) -> Tensor | None:
    """Return bools that say which query may attend to which key, or None if every query may attend to every key."""
    allowed = mask
    if mask is not None and is_inexact(mask.dtype):
        allowed = mask != -math.inf
    # A single query is at the last position, so it may see all keys.
    if not causal or (provably_equal(num_queries, 1) and provably_at_most(1, num_keys)):
        return allowed
    key_positions = arange(num_keys, device=device)
    query_positions = arange(num_keys - num_queries, num_keys, device=device)
    is_not_later = key_positions <= query_positions[:, None]
    return is_not_later if allowed is None else allowed & is_not_later


def _as_mask(mask: ArrayLike, scores_shape: Shape, dtype: DType) -> Tensor:
    """Check the user's mask, and return it as a tensor of bools or of `dtype`."""
    mask = as_tensor(mask, _CALLER)
    if mask.dtype.kind in "iu":
        raise TypeError(f"{_CALLER}: mask must be bools or floats, not {mask.dtype}; pass mask != 0")
    if not broadcasts_to(mask.shape, scores_shape):
        raise ValueError(f"{_CALLER}: a mask of shape {mask.shape} does not broadcast to {scores_shape}")
    if not is_inexact(mask.dtype):
        return mask
    is_zero, is_one = mask == 0, mask == 1
    raise_if(
        (is_zero | is_one).all() & is_zero.any() & is_one.any(),
        f"{_CALLER}: a mask of floats is added to the scores, so zeros and ones would hide nothing; "
        "pass mask != 0, or mask - 1 if it is meant to be added",
    )
    return mask.astype(dtype)


def _are_known_finite(*arrays: Tensor) -> bool:
    """Return whether eager code can see that there is no NaN, no inf, and no element whose square overflows."""
    if is_tracing():
        return False
    return all(try_bool(isfinite((values * values).sum())) for values in map(Tensor.detach, arrays))


def _zero_nonfinite(x: Tensor) -> Tensor:
    return where(isfinite(x), x, 0)


def _masked_softmax(scores: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """Return the softmax over the allowed keys, and which of its rows are free of NaN. A row without keys is all 0."""
    scores = where(allowed, scores, -math.inf)
    has_keys = allowed.any(-1, keepdims=True) if allowed.ndim else allowed
    weights = exp(scores - where(has_keys, upper_bound(scores, -1), 0))
    total = where(has_keys, weights.sum(-1, keepdims=True), 1)
    return weights / total, isfinite(total)


def _masked_weighted_sum(weights: Tensor, v: Tensor, compute_allowed: Callable[[], Tensor | None]) -> Tensor:
    """Return `weights @ v`, detached, such that a NaN or inf in `v` reaches only the queries that may attend to it.

    The mask comes as a function, so that compiled code stores it in memory only in the rare branch that needs it.
    """
    weights, v = weights.detach(), v.detach()
    output = weights @ v

    def recompute_without_masked_values() -> Tensor:
        allowed = compute_allowed()
        assert allowed is not None
        result = weights @ _zero_nonfinite(v)
        indicators = broadcast_to(allowed, (*allowed.shape[:-2], *weights.shape[-2:])).astype(v.dtype)
        # Add back each infinity that a query may see. A NaN counts as both infinities, whose sum is NaN.
        for infinity in (math.inf, -math.inf):
            sees_infinity = indicators @ ((v == infinity) | isnan(v)).astype(v.dtype) > 0
            result = where(sees_infinity, result + infinity, result)
        return result

    return cond(isfinite(output).all(), lambda: output, recompute_without_masked_values)


@computes_half_in_float32
def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Return `softmax(scale * query @ key.mT) @ value`, of shape `(..., queries, value size)`.

    A masked key or value does not affect a query's result or gradient, even if it is NaN or inf. A query that may
    attend to no key gives zeros.

    Args:
        query: `(..., queries, size)`. Heads, if any, are one of the leading axes.
        key: `(..., keys, size)`.
        value: `(..., keys, value size)`.
        mask: An array that broadcasts to `(..., queries, keys)`. If it holds bools, True lets a query attend to a key.
            If it holds floats, they are added to the scores.
        causal: Whether to keep each query from attending to later positions. If there are fewer queries than keys, the
            queries are the last positions, as when decoding with a cache.
        scale: The factor for the scores. The default is `1 / sqrt(size)`.
        dropout: The probability of dropping each attention weight.

    >>> q = k = wg.zeros((3, 4))
    >>> wg.nn.scaled_dot_product_attention(q, k, wg.tensor([[2.0], [4.0], [6.0]]), causal=True)[:2].tolist()
    [[2.0], [3.0]]
    """
    q, k, v = promote_args(_CALLER, query, key, value, inexact=True)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            f"{_CALLER}: shapes {q.shape}, {k.shape} and {v.shape} do not fit; they must be "
            "(..., queries, size), (..., keys, size) and (..., keys, any size)"
        )
    scores_shape = (*broadcast_shapes(_CALLER, q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-2])
    mask = None if mask is None else _as_mask(mask, scores_shape, q.dtype)
    additive_mask = mask if mask is not None and is_inexact(mask.dtype) else None
    compute_allowed = partial(_allowed_pairs, mask, causal, q.device, *scores_shape[-2:])
    q = q * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    allowed = compute_allowed()
    scores = q @ k.mT
    if provably_equal(scores.size, 0):
        return scores @ v
    if allowed is None:
        return basic.dropout(softmax(scores), dropout) @ v

    needs_derivative = any(x is not None and may_be_differentiated(x) for x in (scores, v, additive_mask))
    needs_surrogates = needs_derivative and not _are_known_finite(q, k, v)
    if needs_surrogates:
        surrogate_scores = _zero_nonfinite(q) @ _zero_nonfinite(k).mT
        scores = with_derivative_of(scores.detach(), surrogate_scores)
    if additive_mask is not None:
        scores = scores + additive_mask
    weights, is_row_finite = _masked_softmax(scores, allowed)
    if not needs_surrogates:
        weights = basic.dropout(weights, dropout)
        output = weights @ v
        if needs_derivative or _are_known_finite(output):
            return output
        return _masked_weighted_sum(weights, v, compute_allowed)

    weights = basic.dropout(where(allowed & is_row_finite, weights, 0), dropout)
    output = where(is_row_finite, _masked_weighted_sum(weights, v, compute_allowed), math.nan)
    surrogate = weights @ _zero_nonfinite(v)
    # If the loss uses an output that really is NaN or inf, then its gradient must be NaN too.
    surrogate = where(isfinite(output), surrogate, surrogate * math.nan)
    return with_derivative_of(output.detach(), surrogate)


def _dense_isolating_nonfinite_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `dense`, but keep a row with NaN or inf out of the weight's gradient unless that row's result is used."""
    if _are_known_finite(x):
        return basic.dense(x, weight, bias)
    is_finite = isfinite(x).all(-1, keepdims=True)
    y = basic.dense(where(is_finite, x, 0), weight, bias)
    return where(is_finite, y, y * math.nan)


@computes_half_in_float32
def _multi_head_attention(
    heads: int,
    inputs: Sequence[Tensor],
    projections: Sequence[tuple[Tensor, Tensor | None]],
    *,
    mask: Tensor | None,
    causal: bool,
    dropout: float,
) -> Tensor:
    """Project the query, the key and the value, attend within each head, and project the result.

    `projections` has a weight and a bias for each of the three `inputs`, and then for the output.
    """
    dense = _dense_isolating_nonfinite_rows if causal or mask is not None else basic.dense
    *input_projections, output_projection = projections
    projected = [dense(x, *projection) for x, projection in zip(inputs, input_projections, strict=True)]
    # From (..., positions, heads * head size) to (..., heads, positions, head size), and afterwards back.
    q, k, v = (moveaxis(y.reshape(*y.shape[:-1], heads, y.shape[-1] // heads), -2, -3) for y in projected)
    attended = moveaxis(scaled_dot_product_attention(q, k, v, mask=mask, causal=causal, dropout=dropout), -3, -2)
    return dense(attended.reshape(*attended.shape[:-2], heads * attended.shape[-1]), *output_projection)


class MultiHeadAttention(LazyLayer):
    """Multi-head attention, with learned projections of the query, the key, the value and the output.

    Args:
        heads: The number of heads.
        head_size: The number of features in each head. The default is the query's features divided by `heads`.
        dropout: The probability of dropping each attention weight in training mode.
        bias: Whether the four projections have biases.
        weight_init: The initializer of the four weights. The default is `initializers.glorot_uniform()`.
        input_size: The number of features of the query. If it is given, the weights are created at once, and otherwise
            by the first call.
        key_size: The number of features of the key and of the value. The default is `input_size` if that is given, and
            otherwise that of the first key.
        name: A name for error messages and for `print(model)`.
        dtype: The dtype of the weights, to which the inputs are converted. The default is the default float dtype.

    Attributes:
        query_weight: `(features, heads * head_size)`.
        key_weight: `(key_size, heads * head_size)`.
        value_weight: `(key_size, heads * head_size)`.
        output_weight: `(heads * head_size, features)`.
        query_bias: One element for each column of `query_weight`, initially 0. The other three biases are alike.

    >>> wg.nn.MultiHeadAttention(heads=2)(wg.ones((1, 5, 8)), causal=True).shape
    (1, 5, 8)
    """

    query_weight: Tensor
    key_weight: Tensor
    value_weight: Tensor
    output_weight: Tensor
    query_bias: Tensor | None
    key_bias: Tensor | None
    value_bias: Tensor | None
    output_bias: Tensor | None
    _positional_args: tuple[object, ...] = ()

    # Two positional arguments may be PyTorch's (embed_dim, num_heads). The hook saves them for `_check_input_size`.
    @on_positional_args(lambda layer, args, kwargs: vars(layer).update(_positional_args=args))
    def __init__(
        self,
        heads: int,
        head_size: int | None = None,
        *,
        dropout: float = 0.0,
        bias: bool = True,
        weight_init: Initializer | None = None,
        input_size: int | None = None,
        key_size: int | None = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        caller = self._class_name
        self.heads = as_positive_int(heads, caller, "heads")
        self.dropout = basic.as_dropout_rate(dropout, caller)
        self.head_size = None if head_size is None else as_positive_int(head_size, caller, "head_size")
        self.key_size = input_size if key_size is None else as_positive_int(key_size, caller, "key_size")
        self._has_bias = as_flag(bias, caller, "bias")
        super().__init__(input_size, name, dtype, weight_init)

    def _check_input_size(self, input_size: int) -> None:
        if self.head_size is None:
            if input_size % self.heads:
                raise LayerError(
                    self, f"{input_size} features cannot be shared by {self.heads} heads; give a head_size"
                )
            return
        could_be_head_count = self.head_size < input_size and input_size % self.head_size == 0
        if could_be_head_count and self._positional_args == (input_size, self.head_size):
            raise LayerError(
                self,
                f"{input_size} heads for {input_size} features looks like PyTorch's (embed_dim, num_heads); write "
                f"MultiHeadAttention(heads={self.head_size}), or pass head_size= by keyword if {input_size} heads are "
                "meant",
            )

    def _create_variables(self, input_size: int, input_device: Device | None = None) -> None:
        super()._create_variables(input_size, input_device)
        vars(self).pop("_positional_args", None)  # how the arguments were passed must not affect the tree's structure

    def _variable_specs(self, input_size: int) -> VariableSpecs:
        width = input_size if self.head_size is None else self.heads * self.head_size
        key_size = self.key_size or input_size
        shapes = {
            "query": (input_size, width),
            "key": (key_size, width),
            "value": (key_size, width),
            "output": (width, input_size),
        }
        specs: VariableSpecs = {}
        for projection, shape in shapes.items():
            specs[f"{projection}_weight"] = VariableSpec(shape)
            specs[f"{projection}_bias"] = VariableSpec(shape[1:], initializers.zeros) if self._has_bias else None
        return specs

    def _extra_repr(self) -> str:
        return str(self.heads)

    def _as_mask_with_heads(self, mask: ArrayLike, shared_shape: Shape, per_head_shape: Shape) -> Tensor:
        """Check that `mask` broadcasts to `shared_shape` or `per_head_shape`, and return it with an axis for heads."""
        mask = as_tensor(mask, self._class_name)
        has_heads = mask.ndim > len(shared_shape)
        if not broadcasts_to(mask.shape, per_head_shape if has_heads else shared_shape):
            raise LayerError(self, f"got a mask of shape {mask.shape}, but wants {shared_shape} or {per_head_shape}")
        num_keys = shared_shape[-1]
        # With two keys or fewer, a mask may well equal PyTorch's causal mask by chance.
        if (
            mask.dtype == bool_
            and provably_equal(mask.shape, (num_keys, num_keys))
            and not provably_at_most(num_keys, 2)
        ):
            positions = arange(num_keys, device=mask.device)
            raise_if(
                (mask == (positions > positions[:, None])).all() & derive(gt, num_keys, 2),
                f"{self._class_name}: this is PyTorch's causal mask, in which True forbids, but here True allows; "
                "pass causal=True or ~mask. To attend only to later positions, pass mask[None]",
            )
        return mask if has_heads else broadcast_to(mask, shared_shape)[..., None, :, :]

    def forward(
        self,
        query: ArrayLike,
        key: ArrayLike | None = None,
        value: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
        causal: bool = False,
    ) -> Tensor:
        """Return the result for each query, in the shape of `query`. A query that may attend to no key gives zeros.

        Args:
            query: `(..., queries, features)`.
            key: `(..., keys, key_size)`. The default is `query`, which gives self-attention.
            value: `(..., keys, key_size)`. The default is `key`.
            mask: An array that broadcasts to `(..., queries, keys)`, or with one more axis to
                `(..., heads, queries, keys)`. True lets a query attend to a key, and floats are added to the scores.
            causal: Whether to keep each query from attending to later positions.
        """
        k = self._as_input(query if key is None else key, "...", "keys", self.key_size or "features")
        v = k if value is None else self._as_input(value, "...", *k.shape[-2:])
        if self.key_size is None:
            self.key_size = k.shape[-1]
        q = self._prepare_input(query, "...", "queries", "features")
        *batch, num_queries, _ = q.shape
        num_keys = k.shape[-2]
        per_head_shape = (*batch, self.heads, num_queries, num_keys)
        mask = None if mask is None else self._as_mask_with_heads(mask, (*batch, num_queries, num_keys), per_head_shape)
        projections = [
            (self.query_weight, self.query_bias),
            (self.key_weight, self.key_bias),
            (self.value_weight, self.value_bias),
            (self.output_weight, self.output_bias),
        ]
        rate = self.dropout if self.training else 0.0
        y = _multi_head_attention(self.heads, (q, k, v), projections, mask=mask, causal=causal, dropout=rate)
        every_query_has_keys = mask is None and provably_at_most(num_queries if causal else 1, num_keys)
        if every_query_has_keys:
            return y
        # A query without keys would otherwise give the output bias.
        allowed = _allowed_pairs(mask, causal, y.device, num_queries, num_keys)
        has_keys = broadcast_to(False if allowed is None else allowed, per_head_shape).any((-3, -1))
        return where(has_keys[..., None], y, 0)
