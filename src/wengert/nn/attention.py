"""Attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from wengert.arrays.creation import arange
from wengert.arrays.elementwise import exp, isfinite, isnan, where
from wengert.arrays.precision import rounded_once
from wengert.arrays.shaping import broadcast_to, moveaxis
from wengert.core.devices import Device
from wengert.core.dtypes import DType, DTypeLike, bool_, is_inexact
from wengert.core.shapes import Shape, as_positive_int, broadcast_shapes, broadcasts_to
from wengert.core.values import Tracer
from wengert.nn import basic, initializers
from wengert.nn.activations import softmax
from wengert.nn.conventions import positionals
from wengert.nn.initializers import Initializer
from wengert.nn.layer import Spec, Weighted
from wengert.nn.module import MisfitError
from wengert.ops.elementwise import reassign
from wengert.ops.gathering import refuse
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.promotion import promote_args
from wengert.tensors.scalar_arguments import known
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.transforms.control import cond

_CALLER = "scaled_dot_product_attention"


def _allowed(mask: Tensor | None, causal: bool, device: Device, queries: int, keys: int) -> Tensor | None:
    """Which pairs may attend, if not all."""
    allowed = None if mask is None else mask != -math.inf if is_inexact(mask.dtype) else mask
    if not causal or queries == 1 <= keys:
        return allowed
    is_past = arange(keys, device=device) <= arange(keys - queries, keys, device=device)[:, None]
    return is_past if allowed is None else allowed & is_past


def _checked_mask(mask: ArrayLike, scores: Shape, dtype: DType) -> Tensor:
    given = as_tensor(mask, _CALLER)
    if given.dtype.kind in "iu":
        raise TypeError(f"{_CALLER}: mask must be bools or floats, not {given.dtype}; pass mask != 0")
    if not broadcasts_to(given.shape, scores):
        raise ValueError(f"{_CALLER}: a mask of shape {given.shape} does not broadcast to {scores}")
    if not is_inexact(given.dtype):
        return given
    zeros, ones = given == 0, given == 1
    message = (
        f"{_CALLER}: a mask of floats is added to the scores, so zeros and ones would hide nothing; "
        "pass mask != 0, or mask - 1 if it is meant to be added"
    )
    refuse(to_value((zeros | ones).all() & zeros.any() & ones.any(), _CALLER), ValueError, message)
    return given.astype(dtype)


def _is_moderate(*arrays: Tensor) -> bool:
    """Whether eager code can see that there is no NaN, no inf, and nothing whose square overflows."""
    if thread_state.frame.mode.is_tracing:
        return False
    return all(known(isfinite((values * values).sum())) for values in map(Tensor.detach, arrays))


def _finite(x: Tensor) -> Tensor:
    return where(isfinite(x), x, 0)


def _differentiated_as(value: Tensor, stand_in: Tensor) -> Tensor:
    """`value`, with the derivative of `stand_in`. Compiled code never computes the stand-in itself."""
    return wrap(reassign(to_value(stand_in, _CALLER), to_value(value.detach(), _CALLER)))


def _masked_softmax(scores: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """The weights, and which of their rows are not NaN."""
    scores, is_active = where(allowed, scores, -math.inf), allowed.any(-1, keepdims=True) if allowed.ndim else allowed
    weights = exp(scores - where(is_active, scores.detach().max(-1, keepdims=True), 0))
    total = where(is_active, weights.sum(-1, keepdims=True), 1)
    return weights / total, isfinite(total)


def _mix_visible(weights: Tensor, v: Tensor, allowed: Callable[[], Tensor | None]) -> Tensor:
    """`weights @ v` without a derivative, where NaN and inf reach only the queries that may see them."""
    weights, v = weights.detach(), v.detach()
    mixed = weights @ v

    def repaired() -> Tensor:
        pairs, clean = allowed(), weights @ _finite(v)
        assert pairs is not None
        counts = broadcast_to(pairs, (*pairs.shape[:-2], *weights.shape[-2:])).astype(v.dtype)
        for infinity in (math.inf, -math.inf):  # a NaN counts as both, whose sum is NaN
            is_seen = counts @ ((v == infinity) | isnan(v)).astype(v.dtype) > 0
            clean = where(is_seen, clean + infinity, clean)
        return clean

    return cond(isfinite(mixed).all(), lambda: mixed, repaired)


@rounded_once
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
    """`softmax(scale * query @ key.mT) @ value`. A query that may attend to nothing gives zeros.

    A key or a value that a query may not see has no part in its result or its gradient, even if it is NaN or inf.

    Args:
        query: `(..., queries, size)`. Heads are one of the leading axes.
        key: `(..., keys, size)`.
        value: `(..., keys, any size)`.
        mask: Broadcasts to `(..., queries, keys)`. Bools say which pairs may attend; floats are added to the scores.
        causal: Attend to no later position. The queries are the last positions of the keys, as with a cache.
        scale: By default `1 / sqrt(size)`.
        dropout: The rate at which attention weights are dropped.
    """
    q, k, v = promote_args(_CALLER, query, key, value, inexact=True)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            f"{_CALLER}: shapes {q.shape}, {k.shape} and {v.shape} do not fit; they must be "
            "(..., queries, size), (..., keys, size) and (..., keys, any size)"
        )
    shape = (*broadcast_shapes(_CALLER, q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-2])
    given = None if mask is None else _checked_mask(mask, shape, q.dtype)
    pairs = partial(_allowed, given, causal, q.device, *shape[-2:])
    q, allowed = q * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale), pairs()
    scores, bias = q @ k.mT, [given] if given is not None and is_inexact(given.dtype) else []
    if not scores.size:
        return scores @ v
    if allowed is None:
        return basic.dropout(softmax(scores), dropout) @ v

    # A weight of 0 does not keep NaN or inf out of a product, so the derivatives are those of finite stand-ins.
    may_differentiate = any(isinstance(to_value(x, _CALLER), Tracer) for x in (scores, v, *bias))
    needs_stand_ins = may_differentiate and not _is_moderate(q, k, v)
    if needs_stand_ins:
        scores = _differentiated_as(scores, _finite(q) @ _finite(k).mT)
    weights, is_sound = _masked_softmax(sum(bias, scores), allowed)
    if not needs_stand_ins:
        weights = basic.dropout(weights, dropout)
        mixed = weights @ v
        return mixed if may_differentiate or _is_moderate(mixed) else _mix_visible(weights, v, pairs)
    weights = basic.dropout(where(allowed & is_sound, weights, 0), dropout)
    mixed, stand_in = where(is_sound, _mix_visible(weights, v, pairs), math.nan), weights @ _finite(v)
    return _differentiated_as(mixed, where(isfinite(mixed), stand_in, stand_in * math.nan))


def _row_by_row(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`dense`, where a row with NaN or inf stays out of the weight's gradient unless its result is used."""
    if _is_moderate(x):
        return basic.dense(x, weight, bias)
    is_finite = isfinite(x).all(-1, keepdims=True)
    y = basic.dense(where(is_finite, x, 0), weight, bias)
    return where(is_finite, y, y * math.nan)


@rounded_once
def _by_heads(
    heads: int,
    inputs: Sequence[Tensor],
    projections: Sequence[tuple[Tensor, Tensor | None]],
    *,
    mask: Tensor | None,
    causal: bool,
    dropout: float,
) -> Tensor:
    dense = _row_by_row if causal or mask is not None else basic.dense
    projected = [dense(x, *projection) for x, projection in zip(inputs, projections, strict=False)]
    q, k, v = (moveaxis(y.reshape(*y.shape[:-1], heads, y.shape[-1] // heads), -2, -3) for y in projected)
    joined = moveaxis(scaled_dot_product_attention(q, k, v, mask=mask, causal=causal, dropout=dropout), -3, -2)
    return dense(joined.reshape(*joined.shape[:-2], heads * joined.shape[-1]), *projections[-1])


class MultiHeadAttention(Weighted):
    """`layer(query, key=None, value=None, mask=None, causal=False)`, from `(..., queries, features)` to the same shape.

    `key` is by default the query, and `value` the key. Both have `key_size` features, by default as many as the query.
    Each of the `heads` has `head_size` features, by default its share of the query's. `mask` broadcasts to
    `(..., queries, keys)`, or with one more axis to `(..., heads, queries, keys)`; for it and `causal` see
    `scaled_dot_product_attention`. A query that may attend to nothing gives zeros.
    """

    query_weight: Tensor
    key_weight: Tensor
    value_weight: Tensor
    output_weight: Tensor
    query_bias: Tensor | None
    key_bias: Tensor | None
    value_bias: Tensor | None
    output_bias: Tensor | None
    _positional: tuple[object, ...] = ()

    # Two sizes may be PyTorch's (embed_dim, num_heads), which only the size of the input will tell.
    @positionals(lambda layer, args: vars(layer).update(_positional=args))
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
        caller = self._caller
        self.heads, self.dropout = as_positive_int(heads, caller, "heads"), basic.checked_rate(dropout, caller)
        self.head_size = None if head_size is None else as_positive_int(head_size, caller, "head_size")
        self.key_size = input_size if key_size is None else as_positive_int(key_size, caller, "key_size")
        self._will_start(bias, weight_init)
        super().__init__(input_size, name, dtype)

    def _refuse(self, size: int) -> str | None:
        share = self.head_size or size
        if self._positional == (size, share) and share < size and not size % share:
            return (
                f"{size} heads for {size} features looks like PyTorch's (embed_dim, num_heads); write "
                f"MultiHeadAttention(heads={share}), or pass head_size= by keyword if {size} heads are meant"
            )
        is_uneven = self.head_size is None and size % self.heads
        return f"{size} features cannot be shared by {self.heads} heads; give a head_size" if is_uneven else None

    def _build(self, size: int, where: Device | None = None) -> None:
        super()._build(size, where)
        vars(self).pop("_positional", None)  # how the arguments were passed is no part of the tree's structure

    def _specs(self, size: int) -> dict[str, Spec | None]:
        width, other = size if self.head_size is None else self.heads * self.head_size, self.key_size or size
        shapes = {"query": (size, width), "key": (other, width), "value": (other, width), "output": (width, size)}
        specs: dict[str, Spec | None] = {}
        for part, shape in shapes.items():
            specs[f"{part}_weight"] = Spec(shape, self._weight_init)
            specs[f"{part}_bias"] = Spec(shape[1:], initializers.zeros) if self._has_bias else None
        return specs

    def _settings(self) -> str:
        return str(self.heads)

    def _mask(self, mask: ArrayLike, pairs: Shape, each_head: Shape) -> Tensor:
        """`mask`, checked, with an axis for the heads."""
        given = as_tensor(mask, self._caller)
        has_heads = given.ndim > len(pairs)
        if not broadcasts_to(given.shape, each_head if has_heads else pairs):
            raise MisfitError(self, f"got a mask of shape {given.shape}, but wants {pairs} or {each_head}")
        if given.dtype == bool_ and given.shape == (pairs[-1],) * 2 and len(given) > 2:
            positions = arange(len(given), device=given.device)
            message = (
                f"{self._caller}: this is PyTorch's causal mask, in which True forbids, but here True allows; "
                "pass causal=True or ~mask. To attend only to later positions, pass mask[None]"
            )
            refuse(to_value((given == (positions > positions[:, None])).all(), self._caller), ValueError, message)
        return given if has_heads else broadcast_to(given, pairs)[..., None, :, :]

    def forward(
        self,
        query: ArrayLike,
        key: ArrayLike | None = None,
        value: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
        causal: bool = False,
    ) -> Tensor:
        k = self._input(query if key is None else key, "...", "keys", self.key_size or "features")
        v = k if value is None else self._input(value, "...", *k.shape[-2:])
        if self.key_size is None:
            self.key_size = k.shape[-1]
        q = self._sized(query, "...", "queries", "features")
        pairs = (*q.shape[:-1], k.shape[-2])
        each_head = (*pairs[:-2], self.heads, *pairs[-2:])
        given = None if mask is None else self._mask(mask, pairs, each_head)
        projections = [
            (self.query_weight, self.query_bias),
            (self.key_weight, self.key_bias),
            (self.value_weight, self.value_bias),
            (self.output_weight, self.output_bias),
        ]
        rate = self.dropout if self.training else 0.0
        y = _by_heads(self.heads, (q, k, v), projections, mask=given, causal=causal, dropout=rate)
        if given is None and pairs[-1] >= (pairs[-2] if causal else 1):
            return y
        allowed = _allowed(given, causal, y.device, *pairs[-2:])
        return where(broadcast_to(False if allowed is None else allowed, each_head).any((-3, -1))[..., None], y, 0)
