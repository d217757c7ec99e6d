"""Dense layers, embeddings, dropout, and the modules that only arrange others."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from wengert import random
from wengert.arrays.elementwise import where
from wengert.arrays.indexing import integers
from wengert.arrays.precision import rounded_once
from wengert.core.dtypes import DTypeLike, as_dtype, compute_dtype
from wengert.core.shapes import as_positive_int, checked_shape
from wengert.core.tree import Tree
from wengert.core.world import job
from wengert.nn import initializers
from wengert.nn.initializers import Initializer
from wengert.nn.layer import Activation, Layer, Spec, Weighted, checked_activation, checked_initializer
from wengert.nn.layout import title
from wengert.nn.module import Module
from wengert.ops.gathering import checked, gather
from wengert.tensors.operands import ArrayLike, default_float, to_value
from wengert.tensors.promotion import as_inexact, as_tensor_like
from wengert.tensors.scalar_arguments import is_plain_zero, known, real
from wengert.tensors.scopes import device_guard
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.transforms.control import cond


@rounded_once
def dense(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Tensor:
    """`x @ weight + bias`."""
    y = as_tensor(x, "dense") @ weight
    return y if bias is None else y + bias


class Dense(Weighted):
    """From `(..., features)` to `activation(x @ weight + bias)` of shape `(..., units)`.

    `weight` is `(features, units)` and starts Glorot-uniform. `bias` starts at 0.

    >>> wg.nn.Dense(5, wg.nn.relu)(wg.ones((2, 3))).shape
    (2, 5)
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        units: int,
        activation: Activation = None,
        *,
        bias: bool = True,
        weight_init: Initializer | None = None,
        input_size: int | None = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.units, self.activation = as_positive_int(units, "Dense", "units"), checked_activation(activation, "Dense")
        self._will_start(bias, weight_init)
        super().__init__(input_size, name, dtype)

    def _specs(self, size: int) -> dict[str, Spec | None]:
        bias = Spec((self.units,), initializers.zeros) if self._has_bias else None
        return {"weight": Spec((size, self.units), self._weight_init), "bias": bias}

    def _settings(self) -> str:
        return str(self.units)

    def forward(self, x: ArrayLike) -> Tensor:
        y = dense(self._sized(x, "...", "features"), self.weight, self.bias)
        return y if self.activation is None else self.activation(y)


def _among(indices: ArrayLike, count: int, caller: str) -> Tensor:
    message = caller.replace("{", "{{").replace("}", "}}") + f": index {{}} is out of range; use 0 to {count - 1}"
    return wrap(checked(integers(indices, caller, "indices"), 0, count - 1, IndexError, message))


def one_hot(indices: ArrayLike, num_classes: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """A new last axis of `num_classes` zeros, with a 1 at each index.

    >>> wg.nn.one_hot(wg.tensor([2, 0]), 3).tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    count = as_positive_int(num_classes, "one_hot", "num_classes")
    hits = _among(indices, count, "one_hot")[..., None] == np.arange(*checked_shape((count,), "one_hot"))
    return hits.astype(default_float() if dtype is None else as_dtype(dtype, "one_hot"))


def embedding(indices: ArrayLike, weight: ArrayLike) -> Tensor:
    """The rows of `weight` at `indices`, none of which may be negative."""
    return _rows(as_tensor(weight, "embedding"), indices, "embedding")


def _rows(table: Tensor, indices: ArrayLike, caller: str) -> Tensor:
    return wrap(gather(to_value(table, caller), [to_value(_among(indices, len(table), caller), caller)]))


class Embedding(Weighted):
    """From integers below `count` to vectors of `size`. `weight` is `(count, size)` and starts standard normal."""

    weight: Tensor

    def __init__(
        self,
        count: int,
        size: int,
        *,
        weight_init: Initializer | None = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.size, self._weight_init = (
            as_positive_int(size, "Embedding", "size"),
            checked_initializer(weight_init, initializers.normal(1.0), self._caller),
        )
        super().__init__(as_positive_int(count, "Embedding", "count"), name, dtype)

    def _specs(self, size: int) -> dict[str, Spec | None]:
        return {"weight": Spec((size, self.size), self._weight_init)}

    def _settings(self) -> str:
        return f"{self.input_size}, {self.size}"

    def forward(self, indices: ArrayLike) -> Tensor:
        if job.world.size > 1:
            self._note_call()
        return _rows(self.weight, indices, title(self))


def checked_rate(rate: float, caller: str) -> float:
    return real(rate, caller, "the rate, which is the share that is dropped,", 0, 1)


def dropout(x: ArrayLike, rate: float = 0.5, *, training: bool = True, key: ArrayLike | None = None) -> Tensor:
    """`x` with each element set to 0 with probability `rate`, and the others scaled to keep the mean.

    Without a `key` it draws from the random stream.
    """
    x = as_inexact(x, "dropout")
    if is_plain_zero(checked_rate(rate, "dropout")) or not training:
        return x
    with device_guard(x):
        is_kept = random.bernoulli(_key_for(rate) if key is None else key, 1 - rate, x.shape)
    scaled = x / as_tensor_like(x, 1 - rate + (rate == 1), "dropout", compute_dtype(x.dtype))
    return where(is_kept, scaled if scaled.dtype == x.dtype else scaled.astype(x.dtype), 0)


def _key_for(rate: float) -> Tensor:
    """A rate of 0 leaves the stream alone, also when `jit` has made a tensor of it."""
    if (draws := known(rate > 0)) is None:
        return cond(rate > 0, random.next_key, lambda: random.key(0))
    return random.next_key() if draws else random.key(0)


class Dropout(Layer):
    """While training, drops each element with probability `rate`."""

    def __init__(self, rate: float = 0.5, *, name: str | None = None, dtype: DTypeLike | None = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self.rate = checked_rate(rate, "Dropout")

    def _settings(self) -> str:
        return str(self.rate)

    def forward(self, x: ArrayLike) -> Tensor:
        return dropout(self._input(x, "..."), self.rate, training=self.training)


class Flatten(Layer):
    """From `(batch, ...)` to `(batch, features)`."""

    def forward(self, x: ArrayLike) -> Tensor:
        x = self._input(x, "...", "batch")
        return x.reshape(len(x), math.prod(x.shape[1:]))


class Sequential(Module):
    """Applies modules or functions in turn. Indexing gives one of them, and slicing a `Sequential` that shares them."""

    def __init__(self, *layers: Callable[[Tree], Tree], name: str | None = None) -> None:
        super().__init__(name=name)
        for n, layer in enumerate(layers):
            if not callable(layer) or isinstance(layer, type):
                raise TypeError(
                    f"Sequential: layer {n} must be a module or a function, not {layer!r:.60}; "
                    "pass instances, as separate arguments"
                )
        self.layers = list(layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Callable[[Tree], Tree]]:
        return iter(self.layers)

    def __getitem__(self, index: int | slice) -> Tree:
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def forward(self, x: Tree) -> Tree:
        for layer in self.layers:
            x = layer(x)
        return x
