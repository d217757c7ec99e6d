"""Random keys, and the random bits that the samplers derive from them.

A key is a uint32 tensor of shape (2,). As in JAX, bits come from the counter-based Threefry cipher: each element of a
draw is the encryption of that element's flat index under the key.
"""

from __future__ import annotations

import math

from wengert.arrays.indexing import as_index_array
from wengert.arrays.shaping import stack
from wengert.core.dtypes import DType, uint32, uint64
from wengert.core.shapes import Ints, Shape, as_shape
from wengert.core.sizes.numbers import guard_at_most
from wengert.core.values import Value
from wengert.ops.ordering import Iota
from wengert.ops.threefry import threefry
from wengert.random.compiled_draws import compiled_if_frequent
from wengert.tensors.key import KeyTensor
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.placement import place
from wengert.tensors.scopes import no_device_scope
from wengert.tensors.tensor import Tensor, wrap


def as_key(key: ArrayLike, caller: str) -> Tensor:
    """Convert the `key` argument of the public function `caller`, or raise if it is not a single key."""
    tensor = KeyTensor.of(key, caller)
    if tensor.shape != (2,) or tensor.dtype != uint32:
        raise TypeError(
            f"{caller}: the first argument must be one key, not {tensor.dtype} of shape {tensor.shape}; "
            "make one with wg.random.key(seed) or wg.random.next_key(), and use vmap for several"
        )
    return tensor


def _high_and_low_words(x: Tensor) -> list[Tensor]:
    """Split 64-bit integers into their upper and lower 32 bits."""
    return [(x >> 32).astype(uint32), x.astype(uint32)]


def _threefry_operands(key: Tensor, high: Tensor | int, low: Tensor | int) -> list[Value]:
    """Return the four operands of `threefry`: the two words of the key, and the two words of the counter."""
    return [to_value(x, "random", uint32) for x in (key[..., 0], key[..., 1], high, low)]


def cipher_inputs(key: Tensor, shape: Shape) -> list[Value]:
    """Return the operands of `threefry` for a draw of `shape`, with each element's flat index as its counter.

    `key` may be an array of keys, of shape `(*batch, 2)`. The operands then broadcast to `(*batch, *shape)`.
    """
    key = wrap(place(to_value(key, "random")))
    counter = wrap(Iota(shape)(to_value(key, "random")))
    fits_one_word = guard_at_most(math.prod(shape), 2**32)
    high, low = (0, counter.astype(uint32)) if fits_one_word else _high_and_low_words(counter)
    return _threefry_operands(key.reshape(*key.shape[:-1], *[1] * len(shape), 2), high, low)


@compiled_if_frequent
def bits(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Return uniformly random integers of `shape`. `dtype` is uint32 or uint64."""
    return wrap(threefry(dtype)(*cipher_inputs(key, shape)))


@compiled_if_frequent
@no_device_scope()
def split_unchecked(key: Tensor, shape: Shape) -> Tensor:
    """Return new keys as a tensor of shape `(*shape, 2)`. This is `split` without the validation of its arguments."""
    return stack(_high_and_low_words(bits(key, shape, uint64)), -1)


def _as_uint64(number: ArrayLike, caller: str, argument: str) -> Tensor:
    """Convert one integer, which may be traced, to a uint64 scalar. A negative integer wraps around."""
    if isinstance(number, Tensor) or not isinstance(number, int):
        value = as_index_array(number, caller, argument)
    elif -(2**63) <= number < 2**64:
        value = to_value(number % 2**64, caller, uint64)
    else:
        raise OverflowError(f"{caller}: {argument} must fit 64 bits, but is {number}")
    if value.shape:
        raise TypeError(f"{caller}: {argument} must be one integer, not of shape {value.shape}; use vmap for several")
    return wrap(value).astype(uint64)


@no_device_scope()
def key(seed: ArrayLike, /) -> Tensor:
    """Create a random key from an integer seed.

    A key always gives the same numbers. To draw more than once, derive new keys with `split` or `fold_in`.

    Args:
        seed: An integer that fits in 64 bits, or an integer tensor of shape `()`.

    Returns:
        A uint32 tensor of shape `(2,)`.

    >>> key = wg.random.key(42)
    >>> key
    Tensor([ 0, 42], dtype=uint32)
    >>> wg.random.normal(key).item() == wg.random.normal(key).item()
    True
    """
    return KeyTensor.of(stack(_high_and_low_words(_as_uint64(seed, "key", "seed"))), "key")


def split(key: ArrayLike, num: Ints = 2) -> Tensor:
    """Split a key into several new keys, which give independent numbers.

    Args:
        key: The key to split. Do not also draw from it.
        num: The number of new keys, or the shape of an array of keys.

    Returns:
        A uint32 tensor of shape `(num, 2)`, or `(*num, 2)` if `num` is a shape. It can be unpacked into single keys.

    >>> first, second = wg.random.split(wg.random.key(0))
    >>> first
    Tensor([1797259609, 2579123966], dtype=uint32)
    >>> wg.vmap(wg.random.normal)(wg.random.split(second, 5)).shape
    (5,)
    """
    return KeyTensor.of(split_unchecked(as_key(key, "split"), as_shape(num, "split")), "split")


@no_device_scope()
def fold_in(key: ArrayLike, data: ArrayLike) -> Tensor:
    """Derive a new key from a key and an integer, such as the number of a training step.

    Args:
        key: The key to derive from. It can be reused with other values of `data`.
        data: An integer that fits in 64 bits, or an integer tensor of shape `()`. It may be traced.

    Returns:
        A uint32 tensor of shape `(2,)`.

    >>> key = wg.random.key(0)
    >>> [wg.random.fold_in(key, step).tolist() for step in range(2)]
    [[1797259609, 2579123966], [928981903, 3453687069]]
    """
    high, low = _high_and_low_words(_as_uint64(data, "fold_in", "data"))
    hashed = wrap(threefry(uint64)(*_threefry_operands(as_key(key, "fold_in"), high, low)))
    return KeyTensor.of(stack(_high_and_low_words(hashed)), "fold_in")
