"""Divides the arguments of a jitted call into static ones and inputs, and computes the call's cache key.

A *cell* is a tensor, seen as a mutable holder of an immutable array, its *value*. Cells are read through the current
*frame*, the scope of the running transform. A cell's `_tag` tells which frame the cell belongs to.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from wengert.core import dtypes, tree
from wengert.core.exact_comparison import exact
from wengert.core.shapes import as_ints
from wengert.core.values import Value
from wengert.interpreters.recording import GradTracer
from wengert.tensors.cell import Cell
from wengert.tensors.frames import Frame, process_state
from wengert.tensors.number import as_tensor_or_number
from wengert.tensors.numpy_tensor import class_for_argument
from wengert.tensors.python_number import fits_64_bits
from wengert.tensors.tensor import Tensor
from wengert.transforms.calling import ArgNums
from wengert.utils.arguments import as_list

ArgNames = str | Sequence[str]


def is_traced(leaf: object) -> bool:
    """Return whether a leaf of the arguments becomes an input. A bool is static, because code often branches on it."""
    return isinstance(leaf, Tensor | np.ndarray | np.generic) or (type(leaf) is not bool and fits_64_bits(leaf))


class CallArguments(NamedTuple):
    """The arguments of one call. `args` and `kwargs` hold None in place of the arguments that are in `static`."""

    args: tuple[object, ...]
    kwargs: dict[str, object]
    static: Mapping[int | str, object]  # By position or by name.

    def pass_to(self, f: Callable[..., object]) -> object:
        args = [self.static.get(position, x) for position, x in enumerate(self.args)]
        return f(*args, **{name: self.static.get(name, x) for name, x in self.kwargs.items()})

    def untraced(self) -> dict[str, object]:
        """Return the static arguments and the leaves that are not traced, by the names that messages give them."""
        untraced = {f"argument {key}": x for key, x in self.static.items()}
        for key, arg in [*enumerate(self.args), *self.kwargs.items()]:
            leaves, structure = tree.flatten(arg)
            for path, leaf in zip(structure.paths(), leaves, strict=True):
                if not is_traced(leaf):
                    untraced[f"argument {key}{path}"] = leaf
        return untraced

    def with_lazy_layers_as_static(self) -> CallArguments:
        """Make static each argument that cannot be flattened, because a layer in it has yet to create its weights."""
        static = dict(self.static)

        def unless_lazy(key: int | str, arg: object) -> object:
            try:
                tree.flatten(arg)
            except tree.UnbuiltError:
                if not isinstance(arg, Hashable):
                    raise
                static[key] = arg
                return None
            return arg

        args = tuple(unless_lazy(position, arg) for position, arg in enumerate(self.args))
        return CallArguments(args, {name: unless_lazy(name, arg) for name, arg in self.kwargs.items()}, static)


class StaticParameters:
    """The parameters that `static_argnums` and `static_argnames` name. Each is static by position and by keyword."""

    def __init__(self, f: Callable[..., object], argnums: ArgNums, argnames: ArgNames, caller: str) -> None:
        self.caller = caller
        self.positions = set(as_ints(argnums, caller, "static_argnums"))
        self.names = {argnames} if isinstance(argnames, str) else set(as_list(argnames, caller, "static_argnames", str))
        try:
            parameters = list(inspect.signature(f).parameters.values()) if self.positions or self.names else []
        except ValueError:  # Some built-in functions have no signature.
            return
        unknown = self.names - {x.name for x in parameters}
        if unknown and all(x.kind is not x.VAR_KEYWORD for x in parameters):
            raise ValueError(f"{caller}: static_argnames has {sorted(unknown)}, which the function does not take")
        beyond = [position for position in self.positions if not -len(parameters) <= position < len(parameters)]
        if beyond and all(x.kind is not x.VAR_POSITIONAL for x in parameters):
            raise ValueError(f"{caller}: static_argnums has {beyond}, but there are {len(parameters)} parameters")
        for position, x in enumerate(parameters):
            if x.kind is x.POSITIONAL_OR_KEYWORD and (position in self.positions or x.name in self.names):
                self.positions.add(position)
                self.names.add(x.name)

    def split(self, args: tuple[object, ...], kwargs: dict[str, object]) -> CallArguments:
        if not (self.positions or self.names):
            return CallArguments(args, kwargs, {})
        count = len(args)
        static: dict[int | str, object] = {n % count: args[n] for n in self.positions if -count <= n < count}
        static |= {name: x for name, x in kwargs.items() if name in self.names}
        for key, arg in static.items():
            if isinstance(arg, Tensor):
                raise TypeError(f"{self.caller}: argument {key} is a tensor, so it cannot be in static_argnums")
        args = tuple(None if position in static else arg for position, arg in enumerate(args))
        return CallArguments(args, {name: None if name in static else x for name, x in kwargs.items()}, static)


class Inputs(NamedTuple):
    """Inputs of a program, as cells and as the values of those cells."""

    cells: list[Cell]
    values: list[Value]
    numpy_arguments: Mapping[int, np.ndarray]  # By position, the inputs that the caller passed as NumPy arrays.


def cell_signature(frame: Frame, cell: Cell, value: Value) -> tuple[Hashable, ...]:
    """Return everything that a trace may assume about a cell: its shape, its dtype, and its role in autograd."""
    promotion_rules: object = type(cell) if cell._follows_numpy else cell._weak_dtype
    if type(value) is not GradTracer or value.level is not frame.recorder:
        return value.shape, value.dtype, promotion_rules
    is_only_watched = frame.recorder.node_of(cell._value) is None  # Only a gradient tape makes it differentiable.
    hooks = tuple(value.node.metadata.hooks) if value.node.metadata else ()
    return value.shape, value.dtype, promotion_rules, frame.is_leaf(cell), is_only_watched, hooks


def family_of(frame: Frame, arguments: CallArguments) -> Hashable:
    """Return the signature of a call without the sizes of its arguments' axes."""
    return flatten_call(frame, arguments, lambda *args: (args[-1].ndim, cell_signature(*args)[1:]))[0]


def flatten_call(
    frame: Frame, arguments: CallArguments, describe_cell: Callable[[Frame, Cell, Value], Hashable] = cell_signature
) -> tuple[tuple[object, ...], Inputs]:
    """Return the signature of a call, which is its cache key, and the traced leaves of its arguments."""
    args, kwargs, static = arguments
    leaves: list[object] = []
    # `fingerprint` appends a tree's leaves to `leaves`, and returns a key for its structure. `exact` returns a key that
    # tells apart equal values such as 1, 1.0 and True.
    key: list[object] = [
        frame.mode,
        process_state.default_float,
        tree.fingerprint(args, leaves),
        tree.fingerprint(kwargs, leaves) if kwargs else None,
        exact(tuple(static.items())) if static else None,
    ]
    cells: list[Cell] = []
    values: list[Value] = []
    numpy_arguments = {}
    cell: Cell
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            cell = leaf if leaf._tag is frame.tag else frame.resolve(leaf)
        elif not is_traced(leaf):
            key.append(exact(leaf))
            continue
        else:
            key.append(type(leaf))
            if isinstance(leaf, np.ndarray):
                numpy_arguments[len(cells)] = leaf
            if type(leaf) is np.ndarray and leaf.dtype in dtypes.ALL:
                # Compiled code only reads the array, so it needs no copy.
                cell = class_for_argument(leaf)._new(leaf, frame.tag)
            else:
                cell = as_tensor_or_number(leaf, "jit")
        # A cell with `direct_tag` belongs to this frame, and no tape watches it, so its value can be read directly.
        value = cell._value if cell._tag is frame.direct_tag else frame.read_with_history(cell)
        key.append(describe_cell(frame, cell, value))
        cells.append(cell)
        values.append(value)
    return tuple(key), Inputs(cells, values, numpy_arguments)
