"""The family of elementwise ops, which state their partial derivatives and get both modes and batching."""

import typing
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import ParamSpec

import numpy as np

from wengert.core import dtypes
from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.debug_hooks import active_hooks
from wengert.core.dtypes import (
    DType,
    Scalar,
    bool_,
    complex_of,
    compute_dtype,
    constant,
    float64,
    is_half,
    is_inexact,
    real_of,
)
from wengert.core.eager_kernels import LARGE, kernels
from wengert.core.ir import scalar
from wengert.core.ir.scalar import Expr
from wengert.core.ir.scalar_evaluation import as_numpy_function
from wengert.core.op import RESULT, Op, bind, no_fp_warnings
from wengert.core.shapes import Shape, broadcast_shapes
from wengert.core.values import ELEMENTWISE, NUMPY_TYPES, ArrayType, Tracer, Value
from wengert.ops.broadcasting import broadcast, unbroadcast
from wengert.ops.cast_expressions import cast_expression
from wengert.ops.linear import full_mask, zeros_like
from wengert.ops.shaping import pad_batch

# The kinds of dtype that an op takes. One that takes floats but no integers turns those into the default float.
FLOATS, INEXACT, REALS, NUMBERS, ORDERED, ALL = "f", "fc", "iuf", "iufc", "biuf", "biufc"
INTEGERS, BITS, BOOLS = "iu", "biu", "b"

P = ParamSpec("P")
_SLOW_IN_NUMPY = ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "logaddexp")
_POSITIONS = {"x": 0, "y": 1, "out": RESULT}


class Elementwise(Op):
    """An op on each element, whose arguments broadcast. Python numbers take the dtype of the other argument.

    Args:
        name: The public name, and the scalar opcode unless `expression` is given.
        function: The op on NumPy arrays, or None to evaluate `expression` there.
        partials: For each argument, `g` times the partial derivative. After `g`, a rule names the values that it
            needs out of the arguments `x` and `y` and the result `out`; history keeps only those.
        takes: The kinds of dtype on which it is defined.
        gives: The result's dtype, if it is not that of the arguments.
        expression: The op on scalar expressions.
        on_complex: The op on complex values in terms of other ops, if its own rules do not serve those.
    """

    uses_mask = True

    def __init__(
        self,
        name: str,
        function: Callable[..., np.ndarray] | None,
        *partials: Callable[..., Value] | None,
        takes: str = INEXACT,
        gives: DType | None = None,
        expression: Callable[..., Expr] | None = None,
        on_complex: Callable[..., Value] | None = None,
    ) -> None:
        self._name, self.partials, self.takes, self.gives, self.on_complex = name, partials, takes, gives, on_complex
        self.expression = expression or partial(scalar.call, name)
        self.function = function or as_numpy_function(self.expression)
        # What NumPy does in several passes, or element by element, repays a kernel sooner.
        self.large = LARGE if isinstance(function, np.ufunc) and name not in _SLOW_IN_NUMPY else LARGE // 4
        self.dtypes = frozenset(d for d in dtypes.ALL if d.kind in takes and not dtypes.is_half(d))  # taken as they are
        self._reads = {index: _values_named_by(rule) for index, rule in enumerate(partials) if rule}
        # The number of arguments if each has a rule in `partials`, and otherwise 0. The recorder has a quicker path
        # for an op that is differentiable in all its arguments.
        self.differentiable_arity = len(partials) if type(self) is Elementwise and all(partials) else 0
        # The positions of the values that the rules read, indexed by whether `x` and whether `y` is differentiated.
        x_reads, y_reads = (frozenset(self._reads.get(index, ())) for index in range(2))
        self.reads_by_tracked = ((frozenset[int](), y_reads), (x_reads, x_reads | y_reads))
        # The rules that read at most one value, with its position. `vjp` calls these without a detour.
        self._short_rules = [
            (rule, next(iter(reads), None)) if rule and self.differentiable_arity and len(reads) <= 1 else None
            for rule, reads in ((rule, self._reads.get(index, ())) for index, rule in enumerate(partials))
        ]
        ELEMENTWISE.setdefault(name, self)

    @property
    def name(self) -> str:
        return self._name

    def __call__(self, *args: Value | Scalar) -> Value:
        if (
            len(args) == 1
            and type(x := args[0]) is np.ndarray
            and (result := self.evaluate_if_small(x, None)) is not None
        ):
            return result
        return bind(self, _typed(args))

    def evaluate_if_small(self, x: Value, y: Value | None) -> np.ndarray | None:
        """The fast path of eager code: call NumPy directly, if that is all that `bind` would come to.

        Return None if an argument is not a NumPy array, if the arrays are large enough for a kernel, or if a debug hook
        wants to see the op. `y` is None for an op with one argument.
        """
        if type(x) not in NUMPY_TYPES or active_hooks:
            return None
        if y is None:
            return no_fp_warnings().run(self.function, x) if x.size < self.large else None
        if type(y) not in NUMPY_TYPES or x.size + y.size >= self.large:
            return None
        try:
            return no_fp_warnings().run(self.function, x, y)
        except ValueError:  # The shapes do not broadcast, for which `bind` has a better message.
            return None

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        for x in args:
            if x.size >= self.large and (result := kernels().pointwise(self, self, args)) is not None:
                return result
        return self.function(*args)

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(broadcast_shapes(self.name, *[x.shape for x in args]), self.gives or args[-1].dtype)

    def vjp_reads(self, index: int) -> tuple[int, ...] | None:
        return self._reads.get(index)

    def times_partial(self, index: int, g: Value, values: Sequence[Value]) -> Value:
        rule = self.partials[index]
        assert rule is not None
        reads = self._reads[index]
        return rule(g, values[reads[0]]) if len(reads) == 1 else rule(g, *map(values.__getitem__, reads))

    def times_adjoint(self, index: int, g: Value, values: Sequence[Value]) -> Value:
        rule, reads = self.partials[index], self._reads[index]
        assert rule is not None
        if not reads:
            return rule(g)
        if g.dtype.kind == "c":
            return conj(self.times_partial(index, conj(g), values))
        return rule(g, values[reads[0]]) if len(reads) == 1 else self.times_partial(index, g, values)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        first, *rest = [self.times_partial(i, t, [*args, result]) for i, t in enumerate(tangents) if t is not None]
        return broadcast(sum(rest, first), result.shape)

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        if g.size >= LARGE and (fused := self._in_one_pass(index, saved, g)) is not None:
            g = fused
        elif (short := self._short_rules[index]) is not None and g.dtype.kind != "c":
            rule, position = short
            g = rule(g) if position is None else rule(g, saved[position])
        else:
            g = self.times_adjoint(index, g, saved)
        return g if g.shape == shape else unbroadcast(g, shape)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        value = self._in_one_pass(index, saved, g.value, g.mask) if g.value.size >= LARGE else None
        if value is None:
            value = self._selected(index, saved, g.value, g.mask)
        return _unbroadcast_masked(MaskedCotangent(value, g.mask), shape)

    def _selected(self, index: int, saved: Sequence[Value], g: Value, mask: Value | None = None) -> Value:
        value = self.times_adjoint(index, g, saved)
        return where(mask, value, 0) if mask is not None and self._reads[index] else value  # else it is finite

    def _in_one_pass(self, index: int, saved: Sequence[Value], *cotangent: Value) -> Value | None:
        """The rule for large arrays, as one kernel."""
        reads, count = self._reads[index], len(saved)
        arrays = [x for x in (*[saved[n] for n in reads], *cotangent) if not isinstance(x, Tracer)]
        if len(arrays) < len(reads) + len(cotangent):
            return None

        def rule(*args: Value) -> Value:
            known = dict(zip([n % count for n in reads], args, strict=False))
            return self._selected(index, [known.get(n, args[0]) for n in range(count)], *args[len(reads) :])

        return kernels().pointwise((self, index, len(cotangent)), rule, arrays)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        ndim = max(x.ndim - is_batch for x, is_batch in zip(args, batched, strict=True))
        return self(*[pad_batch(x, ndim) if is_batch else x for x, is_batch in zip(args, batched, strict=True)])


def _values_named_by(rule: Callable[..., Value]) -> tuple[int, ...]:
    code = rule.__code__
    return tuple(_POSITIONS[name] for name in code.co_varnames[1 : code.co_argcount])


def _typed(args: Sequence[Value | Scalar]) -> list[Value]:
    dtype = getattr(args[0], "dtype", None) or getattr(args[-1], "dtype", float64)
    return [constant(x, dtype) if isinstance(x, int | float | complex) else x for x in args]


def mask_cotangent(g: Value, mask: Value) -> MaskedCotangent:
    """The cotangent `g`, of which only the elements in `mask` count. The others may be NaN."""
    return MaskedCotangent(where(mask, g, 0), mask)


def _unbroadcast_masked(g: MaskedCotangent, shape: Shape) -> MaskedCotangent:
    return (
        g if g.value.shape == shape else MaskedCotangent(unbroadcast(g.value, shape), unbroadcast(full_mask(g), shape))
    )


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
        return _unbroadcast_masked(MaskedCotangent(self(chosen, g, 0), chosen), shape)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        chosen = (saved[0] if index == 1 else ~saved[0]) & g.mask
        return _unbroadcast_masked(MaskedCotangent(self(chosen, g.value, 0), chosen), shape)


where = Where()


class Conversion(Elementwise):
    """An op that is linear over the reals and changes the dtype, so it states the way back to each argument too."""

    def __init__(
        self,
        name: str,
        function: Callable[..., np.ndarray] | None,
        expression: Callable[..., Expr],
        gives: DType,
        *rules: tuple[Callable[[Value], Value], Callable[[Value], Value]],
    ) -> None:
        super().__init__(name, function, *[forth for forth, _ in rules], takes=ALL, gives=gives, expression=expression)
        self.adjoints = [back for _, back in rules]

    def times_adjoint(self, index: int, g: Value, values: Sequence[Value]) -> Value:
        return self.adjoints[index](g)


class Cast(Conversion):
    """A conversion from one dtype to another."""


@cache
def _cast_op(source: DType, target: DType) -> Cast:
    def convert(x: np.ndarray) -> np.ndarray:
        return (x.real if source.kind == "c" and target.kind not in "bc" else x).astype(target)

    rules = [(lambda g: cast(g, target), lambda g: cast(g, source))] * (is_inexact(source) and is_inexact(target))
    is_undefined = is_inexact(source) and target.kind in "iu"  # in NumPy, for a float that does not fit
    return Cast("cast", None if is_undefined else convert, partial(cast_expression, target=target), target, *rules)


def cast(x: Value, dtype: DType) -> Value:
    """`x` in another dtype. From complex to real it takes the real part."""
    return x if x.dtype == dtype else _cast_op(x.dtype, dtype)(x)


def real(z: Value) -> Value:
    return cast(z, real_of(z.dtype))


@cache
def _imag_op(part: DType) -> Conversion:
    rules = (lambda g: imag(g), lambda g: make_complex(zeros_like(g), g))
    return Conversion("imag", lambda z: z.imag, lambda z: Expr("imag", (z,), part), part, rules)


def imag(z: Value) -> Value:
    return _imag_op(real_of(z.dtype))(z) if z.dtype.kind == "c" else zeros_like(z)


@cache
def _join_op(dtype: DType) -> Conversion:
    def evaluate(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        z = np.empty(np.broadcast(x, y).shape, dtype)
        z.real, z.imag = x, y
        return z

    rules = (lambda g: cast(g, dtype), real), (lambda g: make_complex(zeros_like(g), g), imag)
    return Conversion("complex", evaluate, lambda x, y: Expr("complex", (x, y), dtype), dtype, *rules)


def make_complex(x: Value, y: Value) -> Value:
    """The complex numbers with these real and imaginary parts."""
    return _join_op(complex_of(x.dtype))(x, y)


def complex_parts(z: Value) -> list[Value]:
    """The real and imaginary parts, or a real value alone."""
    return [real(z), imag(z)] if z.dtype.kind == "c" else [z]


def map_complex_parts(f: Callable[[Value], Value], z: Value) -> Value:
    """`f` of each part. Complex arithmetic with a real number would turn an infinite part into NaN."""
    return make_complex(f(real(z)), f(imag(z))) if z.dtype.kind == "c" else f(z)


def _conj_expression(z: Expr) -> Expr:
    part = real_of(z.dtype)
    return Expr("complex", (Expr("real", (z,), part), -Expr("imag", (z,), part)), z.dtype)


_conj_op = Elementwise("conj", np.conj, lambda g: conj(g), takes="c", expression=_conj_expression)


def conj(z: Value) -> Value:
    return _conj_op(z) if z.dtype.kind == "c" else z


def widen_half(x: Value) -> Value:
    """Return `x` in float32 if it is in half precision, which is only a storage format, and otherwise unchanged."""
    return cast(x, compute_dtype(x.dtype))


def round_to_half(result: Value, dtype: DType) -> Value:
    """Round a `result` that was computed from widened operands back to their `dtype`. Bools and indices stay."""
    return cast(result, dtype) if result.dtype == compute_dtype(dtype) else result


def in_float32(f: Callable[P, Value]) -> Callable[P, Value]:
    """Make `f` compute in float32 if its first argument is in half precision, and round only its result.

    The other values among its positional arguments are widened too.
    """
    call: Callable[..., Value] = f

    def widened(*args: P.args, **kwargs: P.kwargs) -> Value:
        dtype: DType = getattr(args[0], "dtype", float64)
        if not is_half(dtype):
            return f(*args, **kwargs)
        # A NumPy scalar is a value too, although the type `Value` does not say so.
        wide_args = [widen_half(typing.cast("Value", x)) if isinstance(x, Value | np.generic) else x for x in args]
        return round_to_half(call(*wide_args, **kwargs), dtype)

    return widened


def zero_partial(g: Value) -> Value:
    """The partial derivative of a step function."""
    return zeros_like(g)


def predicate(
    name: str,
    function: np.ufunc,
    expression: Callable[..., Expr] | None = None,
    takes: str = ORDERED,
    on_complex: Callable[..., Value] | None = None,
) -> Elementwise:
    return Elementwise(name, function, takes=takes, gives=bool_, expression=expression, on_complex=on_complex)
