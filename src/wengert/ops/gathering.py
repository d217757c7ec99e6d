"""Ops that take their positions from arrays: gather, scatter, and the range check that makes both safe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import accumulation_dtype, bool_, compute_dtype, int64
from wengert.core.op import Cotangent, MaskedCotangent, Op
from wengert.core.shapes import Shape, broadcast_shapes
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import as_batches, broadcast
from wengert.ops.cotangents import Parts
from wengert.ops.elementwise import minimum
from wengert.ops.linear import filled, full_mask, zeros_like
from wengert.ops.pointwise import cast, where
from wengert.ops.shaping import pad_batch, reshape
from wengert.ops.slicing import concat

_LARGEST = 2**63 - 1
_MANY = 1 << 13


@dataclass(slots=True, unsafe_hash=True)
class Check(Op):
    """Passes on integers from `low` to `high`. For another it raises `error`, with the number in place of `{}`."""

    low: int
    high: int
    error: type[Exception]
    message: str
    can_fail = True

    def describe(self) -> str:
        return f"check[{self.low}..{self.high}]"

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> Value:
        return self(where(is_active, args[0], self.low))

    def verify(self, least: int, greatest: int) -> None:
        if least < self.low or greatest > self.high:
            raise self.error(self.message.format(least if least < self.low else greatest))

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        if x.size:
            self.verify(int(x.min()), int(x.max()))
        return x

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*args)


def checked(x: Value, low: int, high: int | None, error: type[Exception], message: str) -> Value:
    """The integers `x` as int64, once they are known to be in range."""
    if x.dtype.kind == "u" and x.dtype.itemsize == 8:
        x = minimum(x, _LARGEST)  # the cast would make the largest negative
    return Check(low, _LARGEST if high is None else high, error, message)(cast(x, int64))


def refuse(is_wrong: Value, error: type[Exception], message: str) -> Value:
    """Raises if any element is true or not 0. Returns zeros: add them to what must wait for the check."""
    return checked(is_wrong, 0, 0, error, message)


@dataclass(slots=True, unsafe_hash=True)
class Gather(Op):
    """`x[i, j, ...]` for the arguments `x` and `count` indices, which broadcast, are checked, and may be negative."""

    count: int
    uses_mask = True

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        picked: np.ndarray = args[0][args[1:]]
        return picked

    def infer(self, *args: ArrayType) -> ArrayType:
        x, *indices = args
        return ArrayType(broadcast_shapes("index", *[i.shape for i in indices]) + x.shape[self.count :], x.dtype)

    def vjp_reads(self, index: int) -> tuple[int, ...] | None:
        return None if index else tuple(range(1, 1 + self.count))

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        assert tangents[0] is not None
        return self(tangents[0], *args[1:])

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return Picks(shape, saved[1:-1], g)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return Picks(shape, saved[1:-1], g)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        lanes, *indices = _batch_indices(args[1:], batched[1:], args[batched.index(True)].shape[0])
        return gather(args[0], [lanes, *indices] if batched[0] else indices)


@dataclass(slots=True, unsafe_hash=True)
class Scatter(Op):
    """`x[i, j, ...] = parts` for the arguments `x`, `parts` and `count` indices. Of repeated writes the last wins."""

    count: int
    uses_mask = True

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        result = np.array(args[0], order="C")
        self.write(result, args[1], args[2:])
        return result

    def write(self, target: np.ndarray, parts: np.ndarray, indices: Sequence[np.ndarray]) -> None:
        # NumPy walks indices in memory order, which for flat ones is the order that decides who is last.
        flat = tuple(i.ravel() for i in np.broadcast_arrays(*indices))
        target[flat] = parts.reshape(flat[0].shape + target.shape[self.count :])

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def vjp_reads(self, index: int) -> tuple[int, ...] | None:
        return tuple(range(2, 2 + self.count)) if index < 2 else None

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        return self(*[zeros_like(x) if t is None else t for x, t in zip(args[:2], tangents, strict=False)], *args[2:])

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return self.vjp_masked(index, MaskedCotangent(g, filled((), True, bool_)), saved, shape)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        indices, rest = saved[2:-1], g.value.shape[self.count :]
        places = broadcast_shapes("index", *[i.shape for i in indices])
        if index == 0:
            return MaskedCotangent(
                *[self(x, filled(places + rest, 0, x.dtype), *indices) for x in (g.value, full_mask(g))]
            )
        turns = np.arange(math.prod(places), dtype=int64).reshape(places)
        last = gather(self(filled(g.value.shape[: self.count], -1, int64), turns, *indices), indices)
        won = reshape(last <= turns, places + (1,) * len(rest)) & gather(full_mask(g), indices)
        return MaskedCotangent(where(won, gather(g.value, indices), 0), won)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        x, parts = as_batches(args, batched)[:2]
        return type(self)(self.count + 1)(x, parts, *_batch_indices(args[2:], batched[2:], x.shape[0]))


class ScatterAdd(Scatter):
    """`x[i, j, ...] += parts`, where repeated positions add up."""

    __slots__ = ()

    def write(self, target: np.ndarray, parts: np.ndarray, indices: Sequence[np.ndarray]) -> None:
        np.add.at(target, tuple(indices), parts)

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return gather(g, saved[2:-1]) if index else g

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return MaskedCotangent(gather(g.value, saved[2:-1]), gather(full_mask(g), saved[2:-1])) if index else g


class Picks(Parts[Sequence[Value]]):
    """The cotangent of an array that was gathered from. All its parts go into one scatter."""

    def assemble(self, parts: list[Value]) -> Value:
        total: Value = filled(self.shape, 0, parts[0].dtype)
        for count in sorted(set(map(len, self.places))):
            group = [(part, *place) for place, part in zip(self.places, parts, strict=True) if len(place) == count]
            if len(group) > 1:
                flat = [_flattened(*member) for member in group]
                group = [tuple(concat(column, 0) for column in zip(*flat, strict=True))]
            total = scatter_add(total, group[0][0], group[0][1:])
        return total


def _flattened(part: Value, *indices: Value) -> list[Value]:
    places = broadcast_shapes("index", *[i.shape for i in indices])
    size = math.prod(places)
    return [
        reshape(part, (size, *part.shape[len(places) :])),
        *[reshape(broadcast(i, places), (size,)) for i in indices],
    ]


def scatter_add(x: Value, parts: Value, indices: Sequence[Value]) -> Value:
    """In a wider dtype where so many parts might meet in one place that the total would stop growing."""
    is_long = math.prod(broadcast_shapes("index", *[i.shape for i in indices])) > _MANY
    dtype = accumulation_dtype(x.dtype) if is_long else compute_dtype(x.dtype)
    return cast(ScatterAdd(len(indices))(cast(x, dtype), cast(parts, dtype), *indices), x.dtype)


def gather(x: Value, indices: Sequence[Value]) -> Value:
    return Gather(len(indices))(x, *indices)


def _batch_indices(indices: Sequence[Value], batched: Sequence[bool], size: int) -> list[Value]:
    """The number of each lane, then the indices, all broadcasting with the batch first."""
    ndim = max(i.ndim - is_batch for i, is_batch in zip(indices, batched, strict=True))
    padded = [pad_batch(i, ndim) if is_batch else i for i, is_batch in zip(indices, batched, strict=True)]
    return [pad_batch(np.arange(size, dtype=int64), ndim), *padded]
