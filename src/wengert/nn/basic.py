"""Dense layers, embeddings, dropout, `Flatten` and `Sequential`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from wengert import random
from wengert.arrays.elementwise import where
from wengert.arrays.nn_primitives import check_in_range, one_hot_mask, take_rows
from wengert.arrays.precision import computes_half_in_float32
from wengert.core.dtypes import DTypeLike, as_dtype, compute_dtype
from wengert.core.shapes import as_positive_int, checked_shape
from wengert.core.tree import Tree
from wengert.core.world import job
from wengert.nn import initializers
from wengert.nn.initializers import Initializer
from wengert.nn.layer import Activation, Layer, LazyLayer, as_activation
from wengert.nn.machinery.layout import describe_module
from wengert.nn.machinery.uninitialized import VariableSpec, VariableSpecs
from wengert.nn.module import Module
from wengert.tensors.operands import ArrayLike, default_float
from wengert.tensors.promotion import as_inexact, as_tensor_like
from wengert.tensors.scalar_arguments import check_real, is_constant_zero, try_bool
from wengert.tensors.scopes import device_guard
from wengert.tensors.tensor import Tensor, as_tensor
from wengert.transforms.control import cond
from wengert.utils.arguments import as_flag
from wengert.utils.habit_hooks import explains_arguments


@computes_half_in_float32
def dense(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Tensor:
    """Return `x @ weight + bias`, of shape `(..., units)`.

    Args:
        x: The input, `(..., features)`.
        weight: `(features, units)`, which is the transpose of PyTorch's weight.
        bias: `(units,)`, or None.

    >>> wg.nn.dense(wg.ones((1, 3)), wg.ones((3, 2)), wg.tensor([0.0, 1.0])).tolist()
    [[3.0, 4.0]]
    """
    y = as_tensor(x, "dense") @ weight
    return y if bias is None else y + bias


class Dense(LazyLayer):
    """A fully connected layer, which maps `(..., features)` to `activation(x @ weight + bias)`, `(..., units)`.

    Args:
        units: The number of output features.
        activation: A function to apply to the result, such as `nn.relu`.
        bias: Whether to add a bias.
        weight_init: The initializer of `weight`. The default is `initializers.glorot_uniform()`.
        input_size: The number of input features. If it is given, the weights are created at once, and otherwise by
            the first call.
        name: A name for error messages and for `print(model)`.
        dtype: The dtype of the weights, to which the input is converted. The default is the default float dtype.

    Attributes:
        weight: `(features, units)`.
        bias: `(units,)`, initially 0. None without a bias.

    >>> wg.nn.Dense(5, wg.nn.relu)(wg.ones((2, 3))).shape
    (2, 5)
    """

    weight: Tensor
    bias: Tensor | None

    @explains_arguments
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
        self.units = as_positive_int(units, "Dense", "units")
        self.activation = as_activation(activation, "Dense")
        self._has_bias = as_flag(bias, self._class_name, "bias")
        super().__init__(input_size, name, dtype, weight_init)

    def _variable_specs(self, input_size: int) -> VariableSpecs:
        return {
            "weight": VariableSpec((input_size, self.units)),
            "bias": VariableSpec((self.units,), initializers.zeros) if self._has_bias else None,
        }

    def _extra_repr(self) -> str:
        return str(self.units)

    def forward(self, x: ArrayLike) -> Tensor:
        """Map `(..., features)` to `(..., units)`."""
        y = dense(self._prepare_input(x, "...", "features"), self.weight, self.bias)
        return y if self.activation is None else self.activation(y)


def _as_indices(indices: ArrayLike, count: int, caller: str) -> Tensor:
    """Return `indices` as a tensor, and raise an IndexError unless all lie from 0 to `count - 1`."""
    escaped_caller = caller.replace("{", "{{").replace("}", "}}")  # a layer's name may contain braces
    message = f"{escaped_caller}: index {{}} is out of range; use 0 to {{}}"
    return check_in_range(indices, count - 1, IndexError, message, caller, details=[count - 1])


@explains_arguments
def one_hot(indices: ArrayLike, num_classes: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """Return an array of shape `(*indices.shape, num_classes)` that is 1 at each index and 0 elsewhere.

    Args:
        indices: Integers from 0 to `num_classes - 1`. Any other index raises an IndexError.
        num_classes: The size of the new last axis.
        dtype: The dtype of the result. The default is the default float dtype.

    >>> wg.nn.one_hot(wg.tensor([2, 0]), 3).tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    count = as_positive_int(num_classes, "one_hot", "num_classes")
    checked_shape((count,), "one_hot")
    is_hot = one_hot_mask(_as_indices(indices, count, "one_hot"), count)
    return is_hot.astype(default_float() if dtype is None else as_dtype(dtype, "one_hot"))


def embedding(indices: ArrayLike, weight: ArrayLike) -> Tensor:
    """Return the rows of `weight` at `indices`, in the shape `(*indices.shape, size)`.

    Args:
        indices: Integers from 0 to `count - 1`. Any other index, even a negative one, raises an IndexError.
        weight: The table of vectors, `(count, size)`.

    >>> wg.nn.embedding([1, 1], wg.tensor([[0.0, 1.0], [2.0, 3.0]])).tolist()
    [[2.0, 3.0], [2.0, 3.0]]
    """
    table = as_tensor(weight, "embedding")
    if not table.ndim:
        raise TypeError("embedding: weight must be a table of shape (count, size), not a scalar")
    return take_rows(table, _as_indices(indices, table.shape[0], "embedding"))


class Embedding(LazyLayer):
    """A table of learned vectors, which maps integers of any shape to `(..., size)`.

    Args:
        count: The number of vectors. The indices must lie from 0 to `count - 1`.
        size: The length of each vector.
        weight_init: The initializer of `weight`. The default is the standard normal, `initializers.normal(1.0)`.
        name: A name for error messages and for `print(model)`.
        dtype: The dtype of `weight`. The default is the default float dtype.

    Attributes:
        weight: `(count, size)`. It is created at once.

    >>> wg.nn.Embedding(1000, 8)(wg.tensor([[5, 7, 5]])).shape
    (1, 3, 8)
    """

    weight: Tensor

    @explains_arguments
    def __init__(
        self,
        count: int,
        size: int,
        *,
        weight_init: Initializer | None = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.size = as_positive_int(size, "Embedding", "size")
        initializer = initializers.normal(1.0) if weight_init is None else weight_init
        super().__init__(as_positive_int(count, "Embedding", "count"), name, dtype, initializer)

    def _variable_specs(self, input_size: int) -> VariableSpecs:
        return {"weight": VariableSpec((input_size, self.size))}

    def _extra_repr(self) -> str:
        return f"{self.input_size}, {self.size}"

    def forward(self, indices: ArrayLike) -> Tensor:
        """Return the vector of each index, in the shape `(*indices.shape, size)`."""
        if job.world.size > 1:
            self._record_call()
        return take_rows(self.weight, _as_indices(indices, len(self.weight), describe_module(self)))


def as_dropout_rate(rate: float, caller: str) -> float:
    """Return `rate`, and raise unless it lies from 0 to 1."""
    return check_real(rate, caller, "the rate, which is the share that is dropped,", 0, 1)


@explains_arguments
def dropout(x: ArrayLike, rate: float = 0.5, *, training: bool = True, key: ArrayLike | None = None) -> Tensor:
    """Set each element of `x` to 0 with probability `rate`, and divide the others by `1 - rate` to keep the mean.

    Args:
        x: An array of any shape.
        rate: The probability of dropping an element, from 0 to 1.
        training: If False, `x` is returned unchanged.
        key: A random key. The default is the next key of the global random stream.

    >>> sorted(set(wg.nn.dropout(wg.ones(100), 0.5, key=wg.random.key(0)).tolist()))
    [0.0, 2.0]
    """
    x = as_inexact(x, "dropout")
    if is_constant_zero(as_dropout_rate(rate, "dropout")) or not training:
        return x
    with device_guard(x):
        is_kept = random.bernoulli(_next_dropout_key(rate) if key is None else key, 1 - rate, x.shape)
    divisor = 1 - rate + (rate == 1)  # never 0; this is not an `if` because `rate` may be traced
    scaled = x / as_tensor_like(x, divisor, "dropout", compute_dtype(x.dtype))
    return where(is_kept, scaled if scaled.dtype == x.dtype else scaled.astype(x.dtype), 0)


def _next_dropout_key(rate: float) -> Tensor:
    """Draw a key from the random stream, unless `rate` is 0.

    Eager code returns early for a rate of 0. A traced rate of 0 must leave the stream in the same state.
    """
    is_positive = try_bool(rate > 0)
    if is_positive is None:
        return cond(rate > 0, random.next_key, lambda: random.key(0))
    return random.next_key() if is_positive else random.key(0)


class Dropout(Layer):
    """A layer that applies `dropout` in training mode, and returns its input unchanged after `eval()`.

    Args:
        rate: The probability of dropping an element, from 0 to 1.
        name: A name for error messages and for `print(model)`.
        dtype: A dtype to convert the input to. By default the input keeps its dtype.

    >>> layer = wg.nn.Dropout(1.0)
    >>> layer(wg.ones(2)).tolist(), layer.eval()(wg.ones(2)).tolist()
    ([0.0, 0.0], [1.0, 1.0])
    """

    @explains_arguments
    def __init__(self, rate: float = 0.5, *, name: str | None = None, dtype: DTypeLike | None = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self.rate = as_dropout_rate(rate, "Dropout")

    def _extra_repr(self) -> str:
        return str(self.rate)

    def forward(self, x: ArrayLike) -> Tensor:
        """Apply dropout to an input of any shape."""
        return dropout(self._as_input(x, "..."), self.rate, training=self.training)


class Flatten(Layer):
    """A layer that merges all axes but the first.

    >>> wg.nn.Flatten()(wg.ones((2, 3, 4))).shape
    (2, 12)
    """

    def forward(self, x: ArrayLike) -> Tensor:
        """Reshape `(batch, ...)` to `(batch, features)`."""
        x = self._as_input(x, "...", "batch")  # this only requires at least one axis
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))


class Sequential(Module):
    """A module that applies layers in turn, passing the result of each to the next.

    `model[i]` is one of the layers, and `model[i:j]` is a `Sequential` that shares those layers and their weights.

    Args:
        *layers: Modules or functions of one argument.
        name: A name for error messages and for `print(model)`.

    >>> model = wg.nn.Sequential(wg.nn.Dense(8), wg.nn.relu, wg.nn.Dense(1))
    >>> model(wg.ones((4, 3))).shape, model[:2](wg.ones((4, 3))).shape
    ((4, 1), (4, 8))
    """

    @explains_arguments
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
        """Return the result of the last layer."""
        for layer in self.layers:
            x = layer(x)
        return x
