"""Versions of Python's builtins, and of `math`'s functions, that take traced values and give Python's results."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import cast

from wengert.core.dtypes import DType, float64, int64
from wengert.core.sizes.numbers import pin
from wengert.core.values import Value
from wengert.interpreters.recording import detached
from wengert.ops import elementwise as ew, pointwise
from wengert.ops.gathering import raise_if_any
from wengert.ops.pointwise import make_complex
from wengert.ops.special import error_function, gamma
from wengert.tensors import conversion_checks
from wengert.tensors.frames import thread_state
from wengert.tensors.number import TracedIntegerError, TracedNumber, as_traced_number
from wengert.tensors.operands import to_value
from wengert.tensors.python_number import PythonNumber
from wengert.tensors.tensor import Tensor
from wengert.transforms.autograph.attempts import CALLER, can_guard, is_traced, require_python
from wengert.transforms.autograph.branches import Condition, negate, select, truth
from wengert.transforms.autograph.folds import Generated, fold
from wengert.transforms.autograph.steps import as_steps
from wengert.transforms.jit.autograph_state import current_state

Function = Callable[..., object]


def as_python(x: object) -> object:
    """Return a traced number as the Python number that it stands for, with a guard. Return others as they are."""
    return x.item() if isinstance(x, TracedNumber) else pin(x)


def _is_traced_real(x: object) -> bool:
    return isinstance(x, Tensor) and not x.shape and x._value.dtype.kind != "c" and is_traced(x)


def _value(x: object, dtype: DType = float64) -> Value:
    return to_value(x, CALLER, dtype)


# Conversions


def _to_int(x: Tensor, function: Function = int, rounding: Callable[[Value], Value] = ew.trunc) -> object:
    """Return `function(x)` as an int64. If it overflows, `jit` traces again, and Python computes the integer."""
    state = current_state()
    if state.unrolling_reason and can_guard(x):
        return function(x.item())
    state.has_staged = True
    if x._value.dtype.kind in "bi" or (x._value.dtype.kind == "u" and x._value.dtype.itemsize < 8):
        return as_traced_number(x)
    is_float = x._value.dtype.kind != "u"
    whole = rounding(detached(_value(x))) if is_float else _value(x, x._value.dtype)
    message = "int: a traced number is not finite, or needs more than 64 bits"
    raise_if_any(~(ew.abs_(pointwise.cast(whole, float64)) < 2.0**63), TracedIntegerError, message)
    return TracedNumber.of(pointwise.cast(whole, int64))


def _int(*args: object, **options: object) -> object:
    # Users write `int(n)` to get the concrete value of an int argument of a jitted function. So that call returns a
    # Python int and guards its value, which works even inside a staged loop.
    is_traced_form = len(args) == 1 and not options and _is_traced_real(args[0])
    if not is_traced_form or (type(args[0]) is PythonNumber and args[0]._value.dtype == int64):
        return cast("Function", int)(*args, **options)
    return _to_int(cast("Tensor", args[0]))


def _float(x: object = 0.0, /) -> object:
    if not isinstance(x, Tensor) or x.shape or x._value.dtype.kind == "c":
        return cast("Function", float)(x)
    if not is_traced(x):
        conversion_checks.check_outside_transforms(x, "float()")
        return float(x.item())
    # As in eager code, `float` drops the history for `backward`. Inside `grad`, where the eager `float` raises, the
    # traced number keeps its derivative.
    return TracedNumber.of(_value(x) if thread_state.frame.mode.differentiator else detached(_value(x)))


def _complex(*args: object, **options: object) -> object:
    is_real = all(isinstance(x, int | float) or _is_traced_real(x) for x in args)
    if options or len(args) != 2 or not is_real or not any(map(is_traced, args)):
        return cast("Function", complex)(*args, **options)
    return TracedNumber.of(make_complex(*[_value(_float(x)) for x in args]))


def _rounding(function: Function, op: Callable[[Value], Value], x: object, /) -> object:
    return _to_int(cast("Tensor", x), function, op) if _is_traced_real(x) else function(x)


def _round(number: object, ndigits: object = None) -> object:
    """A tensor rounds to a tensor, but a Python float to an int. Only Python rounds exactly to decimal places."""
    if isinstance(number, TracedNumber) and ndigits is None:
        return _rounding(round, ew.round, number)
    return cast("Function", round)(as_python(number), *[as_python(ndigits)] * (ndigits is not None))


def _len(x: Sequence[object], /) -> int:
    return x.shape[0] if isinstance(x, Tensor) and x.shape else len(x)


def _as_text(function: Function, *args: object, **options: object) -> object:
    return function(*map(as_python, args), **options)


def _print(*args: object, **options: object) -> None:
    require_python("it prints; wg.debug.print prints from compiled code")
    _as_text(print, *args, **options)


# Reductions


def _extreme(builtin: Function, is_better: Function, *args: object, **options: object) -> object:
    """Return the first of the best values, as `min` and `max` do. A NaN wins only if it comes first."""

    def better(best: object, x: object) -> object:
        return select(truth(is_better(x, best)), x, best)

    if options or not args:
        return builtin(*args, **options)
    if len(args) == 1 and is_traced(args[0]) and (steps := as_steps(args[0])) is not None and steps.has_next():
        return fold(builtin, Generated(steps.skip(1)), steps.item(0), better)
    values = args if len(args) > 1 else list(cast("Iterable[object]", args[0]))
    return reduce(better, values) if any(map(is_traced, values)) else builtin(values)


def _as_generated(x: object) -> Generated | None:
    if is_traced(x) and (steps := as_steps(x)) is not None:
        return Generated(steps)
    return x if isinstance(x, Generated) else None


def _sum(iterable: Iterable[float], /, start: float = 0) -> object:
    items = _as_generated(iterable)
    return sum(iterable, start) if items is None else fold(sum, items, start, operator.add)


def _any(iterable: Iterable[object], /) -> object:
    if (items := _as_generated(iterable)) is not None:
        return fold(any, items, False, lambda _, x: truth(x), stops_at=truth)
    if type(iterable) in (list, tuple) and all(map(_is_plain_operand, iterable)):
        return reduce(lambda found, x: select(found, True, truth(x)), iterable, cast("Condition", False))
    return any(iterable)


def _all(iterable: Iterable[object], /) -> object:
    if (items := _as_generated(iterable)) is not None:
        return fold(all, items, True, lambda _, x: truth(x), stops_at=negate)
    if type(iterable) in (list, tuple) and all(map(_is_plain_operand, iterable)):
        return reduce(lambda holds, x: select(holds, truth(x), False), iterable, cast("Condition", True))
    return all(iterable)


def _is_plain_operand(x: object) -> bool:
    """Return whether `bool(x)` is safe to evaluate even where Python's short-circuiting would skip `x`."""
    return type(x) in (bool, int, float) or (isinstance(x, Tensor) and not x.shape)


def contains(item: object, container: Sequence[object]) -> object:
    """Return `item in container`."""
    if _is_traced_real(item) and type(container) in (list, tuple) and all(map(_is_plain_operand, container)):
        return _any([x is item or x == item for x in container])
    return item in container


# The module `math`


def _math(function: Function, on_values: Callable[..., Value], arity: int, *args: object) -> object:
    is_numeric = len(args) == arity and all(isinstance(x, int | float) or _is_traced_real(x) for x in args)
    if is_numeric and any(map(is_traced, args)):
        return TracedNumber.of(on_values(*map(_value, args)))
    return function(*args)


_UNARY_MATH = "sqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_MATH_OPS: dict[str, tuple[Callable[..., Value], int]] = {
    **{name: (getattr(ew, name), 1) for name in _UNARY_MATH.split()},
    **{name: (getattr(ew, name), 2) for name in ("atan2", "copysign", "hypot", "pow")},
    "fabs": (ew.abs_, 1),
    "erf": (error_function.erf, 1),
    "erfc": (error_function.erfc, 1),
    "lgamma": (gamma.gammaln, 1),
    "isnan": (lambda x: ew.not_equal(x, x), 1),
    "isinf": (lambda x: ew.equal(ew.abs_(x), math.inf), 1),
    "isfinite": (lambda x: ew.less(ew.abs_(x), math.inf), 1),
}

TRACED_FORMS: dict[object, Function] = {
    bool: lambda x=False, /: truth(x),
    int: _int,
    float: _float,
    complex: _complex,
    round: _round,
    len: _len,
    min: partial(_extreme, min, operator.lt),
    max: partial(_extreme, max, operator.gt),
    sum: _sum,
    any: _any,
    all: _all,
    print: _print,
    **{f: partial(_as_text, f) for f in (str, repr)},
    **{
        getattr(math, name): partial(_rounding, getattr(math, name), getattr(ew, name))
        for name in ("floor", "ceil", "trunc")
    },
    **{getattr(math, name): partial(_math, getattr(math, name), *form) for name, form in _MATH_OPS.items()},
}
