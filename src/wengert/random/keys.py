"""Keys, and the bits that they stand for. A key is a uint32 tensor of shape (2,)."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import TypeVar, cast

from wengert.arrays.indexing import as_index_array
from wengert.arrays.shaping import stack
from wengert.core.devices import CPU, device_of
from wengert.core.dtypes import DType, uint32, uint64
from wengert.core.shapes import Ints, Shape, as_shape
from wengert.core.values import Value
from wengert.ops.ordering import Iota
from wengert.ops.threefry import threefry
from wengert.tensors.frames import thread_state
from wengert.tensors.key import KeyTensor
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.placement import common_device, place
from wengert.tensors.scopes import no_device_scope
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.jit.compiled import library_jit

F = TypeVar("F", bound=Callable[..., Tensor])
_LARGE = 1 << 16  # elements, from which a draw repays compiling it
_FREQUENT = 50  # draws of one shape, from which a small one does
_MOST_SHAPES = 1000


def as_key(key: ArrayLike, caller: str) -> Tensor:
    found = KeyTensor.of(key, caller)
    if found.shape != (2,) or found.dtype != uint32:
        raise TypeError(
            f"{caller}: the first argument must be one key, not {found.dtype} of shape {found.shape}; "
            "make one with wg.random.key(seed) or wg.random.next_key(), and use vmap for several"
        )
    return found


def _words(x: Tensor) -> list[Tensor]:
    return [(x >> 32).astype(uint32), x.astype(uint32)]


def _operands(key: Tensor, high: Tensor | int, low: Tensor | int) -> list[Value]:
    return [to_value(x, "random", uint32) for x in (key[..., 0], key[..., 1], high, low)]


def compiled_if_frequent(f: F) -> F:
    """For a function of a key, a shape, and then tensors or dtypes. It must not round, so both ways agree."""
    compiled, calls = library_jit(f, "draw", 1), Counter[Shape]()

    @functools.wraps(f)
    def either(key: Tensor, shape: Shape, *rest: object) -> Tensor:
        frame = thread_state.frame
        is_plain_call = frame.parent is None and frame.device is None and frame.mode.stream is None
        if not is_plain_call or device_of(key._value) is not CPU or key.ndim > 1 or math.prod(shape) >= _LARGE:
            return f(key, shape, *rest)
        if len(calls) > _MOST_SHAPES:
            calls.clear()
        calls[shape] += 1
        return (compiled if calls[shape] > _FREQUENT else f)(key, shape, *rest)

    return cast("F", either)


def cipher_inputs(key: Tensor, shape: Shape) -> list[Value]:
    """The words of the key, and of each element's position. The axes of a stack of keys come first."""
    key = wrap(place(to_value(key, "random")))
    count = wrap(Iota(shape)(to_value(key, "random")))
    high, low = _words(count) if math.prod(shape) > 2**32 else (0, count.astype(uint32))
    return _operands(key.reshape(*key.shape[:-1], *[1] * len(shape), 2), high, low)


@compiled_if_frequent
def bits(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Random uint32 or uint64, each from the key and its own position."""
    return wrap(threefry(dtype)(*cipher_inputs(key, shape)))


@compiled_if_frequent
@no_device_scope()
def children(key: Tensor, shape: Shape) -> Tensor:
    return stack(_words(bits(key, shape, uint64)), -1)


def compiled_if_large(draw: F) -> F:
    """For a function of a key, a shape, a dtype and then tensors."""
    compiled = library_jit(draw, "draw", (1, 2))

    @functools.wraps(draw)
    def either(key: Tensor, shape: Shape, *rest: object) -> Tensor:
        is_elsewhere = common_device("random", (key, *rest)) not in (None, CPU)
        return (compiled if math.prod(shape) >= _LARGE or is_elsewhere else draw)(key, shape, *rest)

    return cast("F", either)


def _as_uint64(number: ArrayLike, caller: str, argument: str) -> Tensor:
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
    """The key for an integer seed. Using a key twice gives the same numbers twice, so `split` it first."""
    return KeyTensor.of(stack(_words(_as_uint64(seed, "key", "seed"))), "key")


def split(key: ArrayLike, num: Ints = 2) -> Tensor:
    """`num` new keys, or an array of them of that shape, which are independent of each other.

    >>> first, second = wg.random.split(wg.random.key(0))
    >>> first
    Tensor([1797259609, 2579123966], dtype=uint32)
    """
    return KeyTensor.of(children(as_key(key, "split"), as_shape(num, "split")), "split")


@no_device_scope()
def fold_in(key: ArrayLike, data: ArrayLike) -> Tensor:
    """A new key from a key and an integer, such as the number of a step."""
    high, low = _words(_as_uint64(data, "fold_in", "data"))
    hashed = wrap(threefry(uint64)(*_operands(as_key(key, "fold_in"), high, low)))
    return KeyTensor.of(stack(_words(hashed)), "fold_in")
