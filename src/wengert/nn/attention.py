"""Attention."""

from __future__ import annotations

import math

from wengert.api.creation import arange
from wengert.api.elementwise import exp, where
from wengert.api.precision import rounded_once
from wengert.api.shaping import broadcast_to, moveaxis
from wengert.core.devices import Device
from wengert.core.dtypes import DTypeLike, is_inexact
from wengert.core.shapes import broadcasts_to, positive
from wengert.nn import basic, initializers
from wengert.nn.initializers import Initializer
from wengert.nn.layer import Spec, Weighted
from wengert.nn.module import MisfitError
from wengert.tensors.converting import together
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Tensor, as_tensor

_CALLER = "scaled_dot_product_attention"


def _allowed(mask: Tensor | None, causal: bool, device: Device, queries: int, keys: int) -> Tensor | None:
    """Which pairs may attend, if not all."""
    allowed = None if mask is None else mask != -math.inf if is_inexact(mask.dtype) else mask
    if not causal:
        return allowed
    is_past = arange(keys, device=device) <= arange(keys - queries, keys, device=device)[:, None]
    return is_past if allowed is None else allowed & is_past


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

    Args:
        query: `(..., queries, size)`. Heads are one of the leading axes.
        key: `(..., keys, size)`.
        value: `(..., keys, any size)`.
        mask: Broadcasts to `(..., queries, keys)`. Bools say which pairs may attend; floats are added to the scores.
        causal: Attend to no later position. The queries are the last positions of the keys, as with a cache.
        scale: By default `1 / sqrt(size)`.
        dropout: The rate at which attention weights are dropped.
    """
    q, k, v = together(_CALLER, query, key, value, inexact=True)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            f"{_CALLER}: shapes {q.shape}, {k.shape} and {v.shape} do not fit; they must be "
            "(..., queries, size), (..., keys, size) and (..., keys, any size)"
        )
    scores = q * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale) @ k.mT
    given = None if mask is None else as_tensor(mask, _CALLER)
    if given is not None:
        if given.dtype.kind in "iu":
            raise TypeError(f"{_CALLER}: mask must be bools or floats, not {given.dtype}; pass mask != 0")
        if not broadcasts_to(given.shape, scores.shape):
            raise ValueError(f"{_CALLER}: a mask of shape {given.shape} does not broadcast to {scores.shape}")
        scores = scores + given.astype(scores.dtype) if is_inexact(given.dtype) else scores
    if (allowed := _allowed(given, causal, q.device, *scores.shape[-2:])) is not None:
        scores = where(allowed, scores, -math.inf)
    if not scores.size:
        return scores @ v
    top = scores.detach().max(-1, keepdims=True)
    weights = exp(scores - where(top == -math.inf, 0, top))
    total = weights.sum(-1, keepdims=True)
    return basic.dropout(weights / where(total == 0, 1, total), dropout) @ v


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
        self.heads, self.dropout = positive(heads, caller, "heads"), basic.checked_rate(dropout, caller)
        self.head_size = None if head_size is None else positive(head_size, caller, "head_size")
        self.key_size = input_size if key_size is None else positive(key_size, caller, "key_size")
        self._will_start(bias, weight_init)
        super().__init__(input_size, name, dtype)

    def _refuse(self, size: int) -> str | None:
        is_uneven = self.head_size is None and size % self.heads
        return f"{size} features cannot be shared by {self.heads} heads; give a head_size" if is_uneven else None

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

    def _by_heads(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = basic.dense(x, weight, bias)
        return moveaxis(y.reshape(*y.shape[:-1], self.heads, y.shape[-1] // self.heads), -2, -3)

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
        given = None if mask is None else as_tensor(mask, self._caller)
        if given is not None:
            if not broadcasts_to(given.shape, each_head if given.ndim > q.ndim else pairs):
                raise MisfitError(self, f"got a mask of shape {given.shape}, but wants {pairs} or {each_head}")
            given = given if given.ndim > q.ndim else broadcast_to(given, pairs)[..., None, :, :]
        mixed = scaled_dot_product_attention(
            self._by_heads(q, self.query_weight, self.query_bias),
            self._by_heads(k, self.key_weight, self.key_bias),
            self._by_heads(v, self.value_weight, self.value_bias),
            mask=given,
            causal=causal,
            dropout=self.dropout if self.training else 0.0,
        )
        joined = moveaxis(mixed, -3, -2)
        y = basic.dense(
            joined.reshape(*joined.shape[:-2], len(self.output_weight)), self.output_weight, self.output_bias
        )
        if given is None and pairs[-1] >= (pairs[-2] if causal else 1):
            return y
        allowed = _allowed(given, causal, mixed.device, *pairs[-2:])
        return where(broadcast_to(False if allowed is None else allowed, each_head).any((-3, -1))[..., None], y, 0)
