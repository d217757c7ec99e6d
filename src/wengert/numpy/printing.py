"""Formats arrays as NumPy does, and sets NumPy's options for printing and for floating-point errors.

The print options are NumPy's own, and tensors obey them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias, cast

import numpy as np
from numpy import get_printoptions, geterr, printoptions, set_printoptions

from wengert.numpy.arguments import NO_VALUE
from wengert.numpy.creation import parse_array
from wengert.tensors.operands import ArrayLike
from wengert.tensors.reading import is_traced
from wengert.tensors.tensor import Tensor
from wengert.utils.source_info import warn

__all__ = [
    "array2string", "array_repr", "array_str", "errstate", "format_float_positional", "format_float_scientific",
    "get_printoptions", "geterr", "printoptions", "set_printoptions", "seterr",
]  # fmt: skip

ErrorAction: TypeAlias = Literal["ignore", "warn", "raise", "call", "print", "log"] | None
Trim: TypeAlias = Literal["k", ".", "0", "-"]  # What to do with trailing zeros and the decimal point.


def _format(f: Callable[..., str], x: ArrayLike, *args: object, **options: object) -> str:
    """Call one of NumPy's formatting functions on the values of `x`. A traced array is described instead."""
    if isinstance(x, np.ndarray):
        return f(x, *args, **options)
    array = parse_array(x, f.__name__)
    return repr(array) if is_traced(array) else f(array.numpy(), *args, **options)


def array_repr(
    arr: ArrayLike, max_line_width: int | None = None, precision: int | None = None, suppress_small: bool | None = None
) -> str:
    """Return the `repr` of a `numpy.ndarray` with the values of `arr`."""
    return _format(np.array_repr, arr, max_line_width, precision, suppress_small)


def array_str(
    a: ArrayLike, max_line_width: int | None = None, precision: int | None = None, suppress_small: bool | None = None
) -> str:
    """Return the values as text, in the way that `print` shows them."""
    return _format(np.array_str, a, max_line_width, precision, suppress_small)


def array2string(
    a: ArrayLike,
    max_line_width: int | None = None,
    precision: int | None = None,
    suppress_small: bool | None = None,
    separator: str = " ",
    prefix: str = "",
    *,
    formatter: Mapping[str, Callable[..., str]] | None = None,
    threshold: int | None = None,
    edgeitems: int | None = None,
    sign: Literal["-", "+", " "] | None = None,
    floatmode: Literal["fixed", "unique", "maxprec", "maxprec_equal"] | None = None,
    suffix: str = "",
    legacy: str | Literal[False] | None = None,
) -> str:
    """Return the values as text. An option that is None comes from the print options."""
    return _format(
        np.array2string,
        *(a, max_line_width, precision, suppress_small, separator, prefix),
        formatter=formatter,
        threshold=threshold,
        edgeitems=edgeitems,
        sign=sign,
        floatmode=floatmode,
        suffix=suffix,
        legacy=legacy,
    )


def _format_float(f: Callable[..., str], x: ArrayLike, *options: object) -> str:
    """Call `f` on `x` as a NumPy scalar, whose dtype decides how many digits identify the number."""
    return f(x.numpy()[()] if isinstance(x, Tensor) else x, *options)


def format_float_positional(
    x: ArrayLike,
    precision: int | None = None,
    unique: bool = True,
    fractional: bool = True,
    trim: Trim = "k",
    sign: bool = False,
    pad_left: int | None = None,
    pad_right: int | None = None,
    min_digits: int | None = None,
) -> str:
    """Return a number as text without an exponent."""
    options = precision, unique, fractional, trim, sign, pad_left, pad_right, min_digits
    return _format_float(np.format_float_positional, x, *options)


def format_float_scientific(
    x: ArrayLike,
    precision: int | None = None,
    unique: bool = True,
    trim: Trim = "k",
    sign: bool = False,
    pad_left: int | None = None,
    exp_digits: int | None = None,
    min_digits: int | None = None,
) -> str:
    """Return a number as text with an exponent."""
    options = precision, unique, trim, sign, pad_left, exp_digits, min_digits
    return _format_float(np.format_float_scientific, x, *options)


def _warn_if_errors_are_handled(caller: str, *actions: ErrorAction) -> None:
    """Warn if an action other than "ignore" or "warn" is set. Do not raise: NumPy's own arrays may need the setting."""
    if action := next((x for x in actions if x in ("raise", "call", "print", "log")), None):
        warn(
            f"{caller}: {action!r} applies only to NumPy's own arrays, and tensors give NaN and inf silently; "
            "test the result with isfinite, or use wg.debug.detect_nans()",
            RuntimeWarning,
        )


def seterr(
    all: ErrorAction = None,
    divide: ErrorAction = None,
    over: ErrorAction = None,
    under: ErrorAction = None,
    invalid: ErrorAction = None,
) -> Mapping[str, object]:
    """Set how NumPy's own arrays treat floating-point errors, and return the old settings. Tensors ignore them all."""
    _warn_if_errors_are_handled("seterr", all, divide, over, under, invalid)
    return np.seterr(all, divide, over, under, invalid)


def errstate(
    *,
    call: object = NO_VALUE,
    all: ErrorAction = None,
    divide: ErrorAction = None,
    over: ErrorAction = None,
    under: ErrorAction = None,
    invalid: ErrorAction = None,
) -> np.errstate:
    """Return a context manager or decorator that applies the settings of `seterr` for a while."""
    _warn_if_errors_are_handled("errstate", all, divide, over, under, invalid)
    handler = {} if call is NO_VALUE else {"call": call}
    create = cast("Callable[..., np.errstate]", np.errstate)
    return create(all=all, divide=divide, over=over, under=under, invalid=invalid, **handler)
