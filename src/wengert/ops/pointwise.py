"""`Elementwise`, the class that derives an op's jvp, vjp and batching rules from its partial derivatives.

This file also has the elementwise ops that those rules need themselves: `where`, `cast`, and the parts of complex
numbers. All other elementwise ops are declared in `elementwise.py` and `special/`.

The *mask* of a cotangent is true for the elements that `where` or an index has selected. The other elements stay zero
even if their partial derivative is NaN or infinite.
"""

from __future__ import annotations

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
from wengert.core.eager_kernels import MIN_KERNEL_SIZE, eager_kernels, is_large_array
from wengert.core.ir import scalar
from wengert.core.ir.scalar import Expr
from wengert.core.ir.scalar_evaluation import as_numpy_function
from wengert.core.op import RESULT, Op, bind, no_fp_warnings
from wengert.core.shapes import Shape, broadcast_shapes
from wengert.core.sizes.numbers import (
    Symbolic,
    derive,
    from_symbol,
    is_bounded,
    open_scopes,
    provably_equal,
    resolve,
    substitute,
)
from wengert.core.sizes.polynomials import Formula, Polynomial, as_factor
from wengert.core.values import ELEMENTWISE, NUMPY_TYPES, ArrayType, Tracer, Value
from wengert.ops.broadcasting import broadcast, unbroadcast
from wengert.ops.cast_expressions import cast_expression
from wengert.ops.linear import full_mask, zeros_like
from wengert.ops.shaping import pad_batch
from wengert.ops.size_values import SizeValue

# Sets of dtype kinds, in NumPy's letters, for the `input_kinds` argument of `Elementwise`. If an op takes floats but
# not integers, its public function converts integers to the default float dtype.
BOOLS = "b"
INTEGERS = "iu"
BITS = "biu"
FLOATS = "f"
INEXACT = "fc"
REALS = "iuf"
NUMBERS = "iufc"
ORDERED = "biuf"
ALL = "biufc"

P = ParamSpec("P")
_SLOW_IN_NUMPY = ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "logaddexp")
# The position among the saved values that each parameter name of a derivative rule stands for.
_PARAMETER_POSITIONS = {"x": 0, "y": 1, "out": RESULT}


class Elementwise(Op):
    """An elementwise op, whose arguments broadcast. A Python number takes the dtype of the other argument.

    Args:
        name: The public name. It is also the scalar opcode, unless `expression` is given.
        function: Computes the op on NumPy arrays. If it is None, `expression` is evaluated with NumPy instead.
        partials: For each argument, a rule that returns `g` times the partial derivative, or None if there is no
            derivative. A rule's parameters after `g` must be named `x`, `y` (the arguments) or `out` (the result).
            Only the values that are named are saved for the backward pass.
        input_kinds: The dtype kinds that the op accepts, such as `FLOATS`.
        result_dtype: The dtype of the result, if it differs from the dtype of the arguments.
        expression: Builds the op's scalar expression, for the compiler.
        on_complex: Computes the op on complex values with other ops, if its own rules do not hold for complex values.
    """

    uses_mask = True

    def __init__(
        self,
        name: str,
        function: Callable[..., np.ndarray] | None,
        *partials: Callable[..., Value] | None,
        input_kinds: str = INEXACT,
        result_dtype: DType | None = None,
        expression: Callable[..., Expr] | None = None,
        on_complex: Callable[..., Value] | None = None,
    ) -> None:
        self._name = name
        self.partials = partials
        self.input_kinds = input_kinds
        self.result_dtype = result_dtype
        self.on_complex = on_complex
        self.expression = expression or partial(scalar.call, name)
        self.function = function or as_numpy_function(self.expression)
        # A compiled kernel pays off on smaller arrays if NumPy needs several passes, or does not vectorize the op.
        is_fast_in_numpy = isinstance(function, np.ufunc) and name not in _SLOW_IN_NUMPY
        self.min_kernel_size = MIN_KERNEL_SIZE if is_fast_in_numpy else MIN_KERNEL_SIZE // 4
        # The dtypes that need no conversion before the op, and so may take the fast path of eager code.
        self.fast_path_dtypes = frozenset(
            dtype for dtype in dtypes.ALL if dtype.kind in input_kinds and not is_half(dtype)
        )
        self._reads = {index: _positions_read_by(rule) for index, rule in enumerate(partials) if rule}
        # The number of arguments if each has a rule in `partials`, and otherwise 0. The recorder has a quicker path
        # for an op that is differentiable in all its arguments.
        self.differentiable_arity = len(partials) if type(self) is Elementwise and all(partials) else 0
        # The positions of the values that the rules read, indexed by whether `x` and whether `y` is differentiated.
        x_reads, y_reads = (frozenset(self._reads.get(index, ())) for index in range(2))
        self.saved_positions_by_needs_grad = ((frozenset[int](), y_reads), (x_reads, x_reads | y_reads))
        # The fast path of `vjp`: each rule that reads at most one value, with that value's position.
        self._simple_rules: list[tuple[Callable[..., Value], int | None] | None] = [None] * len(partials)
        for index, rule in enumerate(partials):
            if rule and self.differentiable_arity and len(reads := self._reads[index]) <= 1:
                self._simple_rules[index] = (rule, reads[0] if reads else None)
        ELEMENTWISE.setdefault(name, self)

    @property
    def name(self) -> str:
        return self._name

    def __call__(self, *args: Value | Scalar) -> Value:
        if len(args) == 1 and type(x := args[0]) is np.ndarray:
            result = self.evaluate_if_small(x, None)
            if result is not None:
                return result
        return bind(self, _numbers_to_arrays(args))

    def evaluate_if_small(self, x: Value, y: Value | None) -> np.ndarray | None:
        """The fast path of eager code: call NumPy directly, if `bind` would do nothing more than that.

        Return None if an argument is not a NumPy array, if the arrays are large enough for a kernel, or if a debug hook
        wants to see the op. `y` is None for an op with one argument.
        """
        if type(x) not in NUMPY_TYPES or active_hooks:
            return None
        if y is None:
            return no_fp_warnings().run(self.function, x) if x.size < self.min_kernel_size else None
        if type(y) not in NUMPY_TYPES or x.size + y.size >= self.min_kernel_size:
            return None
        try:
            return no_fp_warnings().run(self.function, x, y)
        except ValueError:  # The shapes do not broadcast, for which `bind` has a better message.
            return None

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        for x in args:
            if x.size >= self.min_kernel_size and (result := eager_kernels().pointwise(self, self, args)) is not None:
                return result
        return self.function(*args)

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(broadcast_shapes(self.name, *[x.shape for x in args]), self.result_dtype or args[-1].dtype)

    def vjp_reads(self, index: int) -> tuple[int, ...] | None:
        return self._reads.get(index)

    def times_partial(self, index: int, g: Value, values: Sequence[Value]) -> Value:
        """Return `g` times the partial derivative for argument `index`. `values` holds the arguments and the result."""
        rule = self.partials[index]
        assert rule is not None
        reads = self._reads[index]
        return rule(g, values[reads[0]]) if len(reads) == 1 else rule(g, *map(values.__getitem__, reads))

    def times_adjoint(self, index: int, g: Value, values: Sequence[Value]) -> Value:
        """Like `times_partial`, but for a cotangent `g`, which is multiplied by the conjugate of the derivative."""
        rule, reads = self.partials[index], self._reads[index]
        assert rule is not None
        if not reads:
            return rule(g)
        if g.dtype.kind == "c":
            return conj(self.times_partial(index, conj(g), values))
        return rule(g, values[reads[0]]) if len(reads) == 1 else self.times_partial(index, g, values)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        values = [*args, result]
        first, *rest = [self.times_partial(i, t, values) for i, t in enumerate(tangents) if t is not None]
        return broadcast(sum(rest, first), result.shape)

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        if is_large_array(g) and (fused := self._fused_adjoint(index, saved, g)) is not None:
            g = fused
        elif (simple_rule := self._simple_rules[index]) is not None and g.dtype.kind != "c":
            rule, position = simple_rule
            g = rule(g) if position is None else rule(g, saved[position])
        else:
            g = self.times_adjoint(index, g, saved)
        # In a trace with symbols, `==` would add a guard.
        return g if not open_scopes and g.shape == shape else unbroadcast(g, shape)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        value = self._fused_adjoint(index, saved, g.value, g.mask) if is_large_array(g.value) else None
        if value is None:
            value = self._masked_adjoint(index, saved, g.value, g.mask)
        return unbroadcast_masked(MaskedCotangent(value, g.mask), shape)

    def _masked_adjoint(self, index: int, saved: Sequence[Value], g: Value, mask: Value | None = None) -> Value:
        """Return `times_adjoint`, with zeros outside `mask` even where the derivative is NaN or infinite."""
        value = self.times_adjoint(index, g, saved)
        # A rule that reads no values has a constant, finite derivative, so the zeros in `g` stay zero.
        return where(mask, value, 0) if mask is not None and self._reads[index] else value

    def _fused_adjoint(self, index: int, saved: Sequence[Value], *g_and_mask: Value) -> Value | None:
        """Compute `_masked_adjoint` in one compiled kernel. Return None if an operand is a tracer or is unsupported."""
        reads, saved_count = self._reads[index], len(saved)
        arrays = [x for x in (*[saved[n] for n in reads], *g_and_mask) if not isinstance(x, Tracer)]
        if len(arrays) < len(reads) + len(g_and_mask):
            return None

        def rule(*args: Value) -> Value:
            traced_saved = [args[0]] * saved_count  # The positions that the rule does not read keep this placeholder.
            for position, arg in zip(reads, args, strict=False):
                traced_saved[position] = arg
            return self._masked_adjoint(index, traced_saved, *args[len(reads) :])

        return eager_kernels().pointwise((self, index, len(g_and_mask)), rule, arrays)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        ndim = max(x.ndim - is_batch for x, is_batch in zip(args, batched, strict=True))
        return self(*[pad_batch(x, ndim) if is_batch else x for x, is_batch in zip(args, batched, strict=True)])


def _positions_read_by(rule: Callable[..., Value]) -> tuple[int, ...]:
    """Return the positions of the saved values that a derivative rule names in its parameters after `g`."""
    code = rule.__code__
    return tuple(_PARAMETER_POSITIONS[name] for name in code.co_varnames[1 : code.co_argcount])


def _numbers_to_arrays(args: Sequence[Value | Scalar]) -> list[Value]:
    """Convert the Python numbers among one or two `args` to the other argument's dtype, or else to float64."""
    dtype = getattr(args[0], "dtype", None) or getattr(args[-1], "dtype", float64)
    return [scalar_value(x, dtype) if isinstance(x, int | float | complex) else x for x in args]


def scalar_value(number: Scalar, dtype: DType) -> Value:
    """Return a Python number, which may be symbolic, as a value without axes. Do not write to the result."""
    if not isinstance(number, Symbolic) or not isinstance(number := resolve(number), Symbolic):
        return constant(number, dtype)
    if isinstance(number, int):
        return cast(SizeValue(number)(), dtype)
    if is_bounded(number):
        return cast(_computed_float(number.polynomial), dtype)
    # Compiled code receives symbolic numbers only as integers, so a symbolic float is passed as its bit pattern.
    return cast(_from_bits(SizeValue(derive(_bits, typing.cast("float", number)))()), dtype)


_FLOAT_OPERATORS = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "pow"}


def _computed_float(polynomial: Polynomial) -> Value:
    """Return a float that depends on a size that the body of a loop computes.

    Python does not run between the steps of a compiled loop, so ops evaluate the float's formula.
    """
    formula = as_factor(polynomial)
    assert isinstance(formula, Formula)
    if (name := _FLOAT_OPERATORS.get(formula.function.__name__)) is None:
        raise TypeError(f"{formula.function.__name__} needs a size that differs between the steps of a loop")
    # Substituting nothing gives the `Size` or the `SymbolicFloat` that the polynomial stands for.
    args = [substitute(Symbolic(x), from_symbol) if isinstance(x, tuple) else x for x in formula.args]
    return ELEMENTWISE[name](*[scalar_value(typing.cast("float", x), float64) for x in args])


def _bits(number: float) -> int:
    return int(np.float64(number).view(dtypes.int64))


_from_bits = Elementwise(
    "from_bits", None, input_kinds=INTEGERS, result_dtype=float64, expression=lambda x: x.bitcast(float64)
)


def mask_cotangent(g: Value, mask: Value) -> MaskedCotangent:
    """Return `g` as a masked cotangent. Its elements outside `mask`, which may be NaN, are replaced with zeros."""
    return MaskedCotangent(where(mask, g, 0), mask)


def unbroadcast_masked(g: MaskedCotangent, shape: Shape) -> MaskedCotangent:
    if provably_equal(g.value.shape, shape):
        return g
    return MaskedCotangent(unbroadcast(g.value, shape), unbroadcast(full_mask(g), shape))


class Where(Elementwise):
    """`where(condition, x, y)`. Its cotangents are masked, so that an unselected NaN cannot reach any gradient."""

    def __init__(self) -> None:
        super().__init__("where", np.where, input_kinds=ALL, expression=scalar.select)
        self._reads = {1: (0,), 2: (0,)}  # The rules for `x` and for `y` read only the condition.

    def __call__(self, *args: Value | Scalar) -> Value:
        return bind(self, _numbers_to_arrays(args[:1]) + _numbers_to_arrays(args[1:]))

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        return broadcast(self(args[0], *[0 if t is None else t for t in tangents[1:]]), result.shape)

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        is_selected = saved[0] if index == 1 else ~saved[0]
        return unbroadcast_masked(MaskedCotangent(self(is_selected, g, 0), is_selected), shape)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        is_selected = (saved[0] if index == 1 else ~saved[0]) & g.mask
        return unbroadcast_masked(MaskedCotangent(self(is_selected, g.value, 0), is_selected), shape)


where = Where()


class Conversion(Elementwise):
    """An op that is linear over the reals and changes the dtype, such as `cast` or `imag`.

    A cotangent has to be converted in the opposite direction to a tangent, so one rule cannot serve both modes. `rules`
    has a pair of a jvp rule and a vjp rule for each argument.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., np.ndarray] | None,
        expression: Callable[..., Expr],
        result_dtype: DType,
        *rules: tuple[Callable[[Value], Value], Callable[[Value], Value]],
    ) -> None:
        jvp_rules = [jvp_rule for jvp_rule, _ in rules]
        super().__init__(name, function, *jvp_rules, input_kinds=ALL, result_dtype=result_dtype, expression=expression)
        self._vjp_rules = [vjp_rule for _, vjp_rule in rules]

    def times_adjoint(self, index: int, g: Value, values: Sequence[Value]) -> Value:
        return self._vjp_rules[index](g)


class Cast(Conversion):
    """A conversion from one dtype to another."""


@cache
def _cast_op(source: DType, target: DType) -> Cast:
    def convert(x: np.ndarray) -> np.ndarray:
        drops_imaginary_part = source.kind == "c" and target.kind not in "bc"  # `astype` would warn about that.
        return (x.real if drops_imaginary_part else x).astype(target)

    is_differentiable = is_inexact(source) and is_inexact(target)
    rules = [(lambda g: cast(g, target), lambda g: cast(g, source))] if is_differentiable else []
    # NumPy's result is undefined for a float outside the integer's range, so eager code evaluates the expression too.
    function = None if is_inexact(source) and target.kind in "iu" else convert
    return Cast("cast", function, partial(cast_expression, target=target), target, *rules)


def cast(x: Value, dtype: DType) -> Value:
    """Return `x` converted to `dtype`. A conversion from complex to real takes the real part."""
    return x if x.dtype == dtype else _cast_op(x.dtype, dtype)(x)


def real(z: Value) -> Value:
    return cast(z, real_of(z.dtype))


@cache
def _imag_op(part_dtype: DType) -> Conversion:
    rules = (lambda g: imag(g), lambda g: make_complex(zeros_like(g), g))
    return Conversion("imag", lambda z: z.imag, lambda z: Expr("imag", (z,), part_dtype), part_dtype, rules)


def imag(z: Value) -> Value:
    return _imag_op(real_of(z.dtype))(z) if z.dtype.kind == "c" else zeros_like(z)


@cache
def _make_complex_op(dtype: DType) -> Conversion:
    def evaluate(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        z = np.empty(np.broadcast(x, y).shape, dtype)
        z.real, z.imag = x, y
        return z

    rules = (lambda g: cast(g, dtype), real), (lambda g: make_complex(zeros_like(g), g), imag)
    return Conversion("complex", evaluate, lambda x, y: Expr("complex", (x, y), dtype), dtype, *rules)


def make_complex(x: Value, y: Value) -> Value:
    """Return the complex numbers with real part `x` and imaginary part `y`."""
    return _make_complex_op(complex_of(x.dtype))(x, y)


def complex_parts(z: Value) -> list[Value]:
    """Return the real and imaginary parts of `z`, or just `[z]` if it is not complex."""
    return [real(z), imag(z)] if z.dtype.kind == "c" else [z]


def map_complex_parts(f: Callable[[Value], Value], z: Value) -> Value:
    """Apply `f` to the real and imaginary parts of `z` separately.

    Use this to scale by a real number. Complex multiplication or division would turn an infinite part into NaN.
    """
    return make_complex(f(real(z)), f(imag(z))) if z.dtype.kind == "c" else f(z)


def _conj_expression(z: Expr) -> Expr:
    part_dtype = real_of(z.dtype)
    return Expr("complex", (Expr("real", (z,), part_dtype), -Expr("imag", (z,), part_dtype)), z.dtype)


_conj_op = Elementwise("conj", np.conj, lambda g: conj(g), input_kinds="c", expression=_conj_expression)


def conj(z: Value) -> Value:
    return _conj_op(z) if z.dtype.kind == "c" else z


def widen_half(x: Value) -> Value:
    """Return `x` in float32 if it is in half precision, which is only a storage format, and otherwise unchanged."""
    return cast(x, compute_dtype(x.dtype))


def round_to_half(result: Value, dtype: DType) -> Value:
    """Round a `result` that was computed in float32 to the half-precision `dtype`. Bools and integers are unchanged."""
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
    """The derivative rule of a piecewise constant function, such as `floor`."""
    return zeros_like(g)


def predicate(
    name: str,
    function: np.ufunc,
    expression: Callable[..., Expr] | None = None,
    input_kinds: str = ORDERED,
    on_complex: Callable[..., Value] | None = None,
) -> Elementwise:
    """Declare an op with a bool result, which has no derivative. The arguments are those of `Elementwise`."""
    return Elementwise(
        name, function, input_kinds=input_kinds, result_dtype=bool_, expression=expression, on_complex=on_complex
    )
