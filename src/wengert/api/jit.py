"""Compiling a function to native code, and looking at the program that is compiled."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar, cast

import numpy as np

from wengert.api.calling import ArgNums, wraps
from wengert.api.tracing import Trace, is_traced, signature
from wengert.core import dtypes, tree
from wengert.core.program import Program
from wengert.core.shapes import as_ints
from wengert.core.values import Value
from wengert.tensors.cell import Cell
from wengert.tensors.frames import Frame, here
from wengert.tensors.number import as_cell
from wengert.tensors.tensor import Tensor

P = ParamSpec("P")
T = TypeVar("T")


def jit(f: Callable[P, T], static_argnums: ArgNums = ()) -> Callable[P, T]:
    """`f`, traced once for each signature and compiled to native code.

    Tensors, NumPy arrays and Python numbers among the arguments are inputs, and so are the tensors that `f` closes
    over. The signature is their shapes and dtypes, and the values of all other arguments and those in `static_argnums`.

    >>> f = wg.jit(lambda x: (x * x).sum())
    >>> f(wg.arange(4.0))
    Tensor(14., dtype=float32)
    """
    fixed = as_ints(static_argnums, "jit", "static_argnums")
    traces: dict[Hashable, list[Trace]] = {}

    @wraps(f, "jit")
    def compiled(*args: object, **kwargs: object) -> object:
        frame = here.frame
        static: dict[int, object] = {}
        if fixed:
            args, static = _without_static(args, fixed, "jit")
        if frame.mode.staging:
            return _inline(f, args, kwargs, static)
        leaves: list[object] = []
        key: list[object] = [
            frame.mode,
            tree.fingerprint(args, leaves),
            tree.fingerprint(kwargs, leaves) if kwargs else None,
        ]
        if static:
            key.append(tree.exact(tuple(static.items())))
        cells, values, borrowed = _inputs(frame, leaves, key)
        try:
            known = traces.setdefault(tuple(key), [])
        except TypeError:
            raise _unhashable(args, kwargs, static) from None
        for trace in known:
            if reached := trace.reach(frame, cells, values):
                break
        else:
            trace = Trace("jit", f, args, kwargs, static)
            reached = trace.reach(frame, cells, values)
            assert reached is not None
            known.append(trace)
        return trace.run(frame, *reached, borrowed)

    return cast("Callable[P, T]", compiled)


def _without_static(
    args: tuple[object, ...], fixed: tuple[int, ...], caller: str
) -> tuple[tuple[object, ...], dict[int, object]]:
    static = {n % len(args): args[n] for n in fixed if -len(args) <= n < len(args)}
    for position, arg in static.items():
        if isinstance(arg, Tensor):
            raise TypeError(f"{caller}: argument {position} is a tensor, so it cannot be in static_argnums")
    return tuple(None if n in static else arg for n, arg in enumerate(args)), static


def _inline(
    f: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object], static: dict[int, object]
) -> object:
    """Inside another trace, `f` just adds its ops to that."""
    leaves, structure = tree.flatten((args, kwargs))
    if any(isinstance(leaf, np.ndarray) for leaf in leaves):
        leaves = [as_cell(leaf, "jit") if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        args, kwargs = cast("tuple[tuple[object, ...], dict[str, object]]", tree.unflatten(structure, leaves))
    return f(*[static.get(n, arg) for n, arg in enumerate(args)], **kwargs)


def _inputs(frame: Frame, leaves: list[object], key: list[object]) -> tuple[list[Cell], list[Value], list[int]]:
    """The traced leaves as cells and values, and which of those are the user's arrays. Adds every leaf to `key`."""
    cells: list[Cell] = []
    values, borrowed = [], []
    cell: Cell
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            cell = leaf if leaf._home is frame.home else frame.local(leaf)
        elif not is_traced(leaf):
            key.append(tree.exact(leaf))
            continue
        else:
            key.append(type(leaf))
            if type(leaf) is np.ndarray and leaf.dtype in dtypes.ALL:  # compiled code only reads it, so skip the copy
                borrowed.append(len(cells))
                cell = Tensor._new(leaf, frame.home)
            else:
                cell = as_cell(leaf, "jit")
        value = cell._value if cell._home is frame.direct else frame.peek(cell)
        key.append(signature(frame, cell, value))
        cells.append(cell)
        values.append(value)
    return cells, values, borrowed


def _unhashable(args: tuple[object, ...], kwargs: dict[str, object], static: dict[int, object]) -> TypeError:
    named = {f"argument {n}": arg for n, arg in static.items()}
    for name, arg in [*enumerate(args), *kwargs.items()]:
        leaves, structure = tree.flatten(arg)
        paths = zip(structure.paths(), leaves, strict=True)
        named |= {f"argument {name}{path}": leaf for path, leaf in paths if not is_traced(leaf)}
    for name, leaf in named.items():
        try:
            hash(leaf)
        except TypeError:
            return TypeError(
                f"jit: {name} is static, so it must be hashable, but is a {type(leaf).__name__}; "
                "pass a tuple or a frozen dataclass, or make its class a tree with wg.tree.register"
            )
    return TypeError("jit: a static field of a tree among the arguments is not hashable; make it a tuple")


def make_program(f: Callable[..., object], static_argnums: ArgNums = ()) -> Callable[..., Program]:
    """The function that traces `f` as `jit` would, and returns the program without running it.

    The program's inputs are the arguments and then the captured tensors. Its outputs are the results and then the new
    values of tensors that were written.

    >>> wg.make_program(wg.grad(lambda x: wg.sin(x).sum()))(wg.ones(3))
    program(a: f32[3]):
      b: f32[3] = cos(a)
      c: f32[3] = broadcast(1.0)
      d: f32[3] = multiply(c, b)
      return d
    """
    fixed = as_ints(static_argnums, "make_program", "static_argnums")

    @wraps(f, "make_program")
    def program(*args: object, **kwargs: object) -> Program:
        args, static = _without_static(args, fixed, "make_program")
        return Trace("make_program", f, args, kwargs, static).listing()

    return program
