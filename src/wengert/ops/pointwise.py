"""The family of elementwise ops, which state their partial derivatives and get both modes and batching."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from wengert.core import dtypes, scalar
from wengert.core.dtypes import DType, Scalar, bool_, constant, float64
from wengert.core.op import RESULT, Cotangent, Masked, Op, bind
from wengert.core.scalar import Expr
from wengert.core.shapes import Shape, broadcast_shapes
from wengert.core.values import ELEMENTWISE, ArrayType, Value
from wengert.ops.broadcasting import broadcast, unbroadcast
from wengert.ops.linear import full_mask, zeros_like
from wengert.ops.shaping import pad_batch

# The kinds of dtype that an op takes. One that takes only floats turns integers into the default float.
FLOATS, NUMBERS, INTEGERS, BITS, BOOLS, ALL = "f", "iuf", "iu", "biu", "b", "biuf"

_POSITIONS = {"x": 0, "y": 1, "out": RESULT}


class Elementwise(Op):
    """An op on each element, whose arguments broadcast. Python numbers take the dtype of the other argument.

    Args:
        name: The public name, and the scalar opcode unless `expression` is given.
        function: The op on NumPy arrays.
        partials: For each argument, `g` times the partial derivative. After `g`, a rule names the values that it
            needs out of the arguments `x` and `y` and the result `out`; history keeps only those.
        takes: The kinds of dtype on which it is defined.
        gives: The result's dtype, if it is not that of the arguments.
        expression: The op on scalar expressions.
    """

    protects = True

    def __init__(
        self,
        name: str,
        function: Callable[..., np.ndarray],
        *partials: Callable[..., Value] | None,
        takes: str = FLOATS,
        gives: DType | None = None,
        expression: Callable[..., Expr] | None = None,
    ) -> None:
        self._name, self.function, self.partials, self.takes, self.gives = name, function, partials, takes, gives
        self.expression = expression or partial(scalar.call, name)
        self.dtypes = frozenset(dtype for dtype in dtypes.ALL if dtype.kind in takes)  # those that need no preparing
        self._reads = {index: _values_named_by(rule) for index, rule in enumerate(partials) if rule}
        # What history keeps, by the bit set of arguments that have any. Only for an op that is differentiable in all.
        self.saves = [
            frozenset(position for index, read in self._reads.items() if bits >> index & 1 for position in read)
            for bits in range(1 << len(self._reads))
        ]
        ELEMENTWISE.setdefault(name, self)

    @property
    def name(self) -> str:
        return self._name

    def __call__(self, *args: Value | Scalar) -> Value:
        return bind(self, _typed(args))

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return self.function(*args)

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(broadcast_shapes(self.name, *[x.shape for x in args]), self.gives or args[-1].dtype)

    def reads(self, index: int) -> tuple[int, ...] | None:
        return self._reads.get(index)

    def times_partial(self, index: int, g: Value, values: Sequence[Value]) -> Value:
        rule = self.partials[index]
        assert rule is not None
        reads = self._reads[index]
        return rule(g, values[reads[0]]) if len(reads) == 1 else rule(g, *map(values.__getitem__, reads))

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        first, *rest = [self.times_partial(i, t, [*args, result]) for i, t in enumerate(tangents) if t is not None]
        return broadcast(sum(rest, first), result.shape)

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        g = self.times_partial(index, g, saved)
        return g if g.shape == shape else unbroadcast(g, shape)

    def vjp_masked(self, index: int, g: Masked, saved: Sequence[Value], shape: Shape) -> Cotangent:
        value = self.times_partial(index, g.value, saved)
        if self._reads[index]:  # a partial that reads no value is finite
            value = where(g.mask, value, 0)
        return _unbroadcast_masked(Masked(value, g.mask), shape)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        ndim = max(x.ndim - is_batch for x, is_batch in zip(args, batched, strict=True))
        return self(*[pad_batch(x, ndim) if is_batch else x for x, is_batch in zip(args, batched, strict=True)])


def _values_named_by(rule: Callable[..., Value]) -> tuple[int, ...]:
    code = rule.__code__
    return tuple(_POSITIONS[name] for name in code.co_varnames[1 : code.co_argcount])


def _typed(args: Sequence[Value | Scalar]) -> list[Value]:
    dtype = getattr(args[0], "dtype", None) or getattr(args[-1], "dtype", float64)
    return [constant(x, dtype) if isinstance(x, int | float) else x for x in args]


def _unbroadcast_masked(g: Masked, shape: Shape) -> Masked:
    return g if g.value.shape == shape else Masked(unbroadcast(g.value, shape), unbroadcast(full_mask(g), shape))


class Where(Elementwise):
    """Selection. Its cotangents are masked, which keeps what was not selected out of every gradient."""

    def __init__(self) -> None:
        super().__init__("where", np.where, takes=ALL, expression=scalar.select)
        self._reads = {1: (0,), 2: (0,)}

    def __call__(self, *args: Value | Scalar) -> Value:
        return bind(self, _typed(args[:1]) + _typed(args[1:]))

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        return broadcast(self(args[0], *[0 if t is None else t for t in tangents[1:]]), result.shape)

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        chosen = saved[0] if index == 1 else ~saved[0]
        return _unbroadcast_masked(Masked(self(chosen, g, 0), chosen), shape)

    def vjp_masked(self, index: int, g: Masked, saved: Sequence[Value], shape: Shape) -> Cotangent:
        chosen = (saved[0] if index == 1 else ~saved[0]) & g.mask
        return _unbroadcast_masked(Masked(self(chosen, g.value, 0), chosen), shape)


where = Where()


class Cast(Elementwise):
    def __init__(self, source: DType, target: DType) -> None:
        partials = (
            [lambda g: cast(g, target if g.dtype == source else source)] if source.kind == target.kind == "f" else []
        )
        super().__init__(
            "cast", lambda x: x.astype(target), *partials, takes=ALL, gives=target, expression=lambda x: x.cast(target)
        )


_cast_op = cache(Cast)


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else _cast_op(x.dtype, dtype)(x)


def flat(g: Value) -> Value:
    """The partial derivative of a step function."""
    return zeros_like(g)


def predicate(name: str, function: np.ufunc, expression: Callable[..., Expr] | None = None) -> Elementwise:
    return Elementwise(name, function, takes=ALL, gives=bool_, expression=expression)
