"""`wg.debug.print`, which prints the values of tensors from inside transforms and compiled code."""

from __future__ import annotations

import builtins
import string
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from wengert.core import tree
from wengert.transforms.callback import callback
from wengert.transforms.reverse import stop_gradient


class _ArrayFormatter(string.Formatter):
    """Formats like `str.format`, but applies a format to each element of an array, and refuses unused arguments."""

    def check_unused_args(self, used: set[int | str], args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        if unused := {*range(len(args)), *kwargs} - used:
            raise ValueError(f"the template has no field for argument {unused.pop()!r}")

    def format_field(self, value: object, format_spec: str) -> str:
        if not isinstance(value, np.ndarray | np.generic):
            return format(value, format_spec)
        if not format_spec:
            return str(value)
        format_element: Callable[[object], str] = lambda x: format(np.asarray(x).item(), format_spec)
        return np.array2string(np.asarray(value), formatter={"all": format_element})


def print(template: str, /, *args: object, **kwargs: object) -> None:
    """Print `template.format(*args, **kwargs)` with the actual values of tensors, under any transform.

    Python's `print` runs only while a function is traced. This function prints on every call of a jitted function, in
    every step of a compiled loop, and for every batch element under `vmap`.

    Args:
        template: A format string. A format such as `{:.2f}` applies to each element of a tensor.
        *args: The values of the positional fields. They may be tensors, trees of tensors, or other objects.
        **kwargs: The values of the named fields.

    >>> wg.jit(lambda x: wg.debug.print("x is {:.1f}", x))(wg.arange(3.0))
    x is [0.0 1.0 2.0]
    """
    if not isinstance(template, str):
        raise TypeError(
            f'debug.print: the first argument is a template such as "x is {{}}", not {type(template).__name__}'
        )
    leaves, structure = tree.flatten(stop_gradient((args, kwargs)))

    def show(*values: object) -> None:
        positional, named = tree.unflatten(structure, values)
        try:
            text = _ArrayFormatter().vformat(template, positional, named)
        except (LookupError, ValueError) as error:
            raise ValueError(f"debug.print: {template!r} does not fit its arguments: {error!r}") from None
        builtins.print(text, flush=True)

    callback(show, None, *leaves)
