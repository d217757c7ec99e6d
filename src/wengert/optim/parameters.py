"""Finds and names the tensors in what a user passes as `params`: a module, a tensor, or a tree of these."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, ValuesView
from typing import NamedTuple

from wengert.core import tree
from wengert.core.dtypes import is_inexact
from wengert.nn.machinery.layout import Role, Walk
from wengert.nn.module import Module, Parameters
from wengert.tensors.frames import thread_state
from wengert.tensors.restorable import state_key
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable


class NamedParameter(NamedTuple):
    """A tensor found in `params`. Frozen weights and layer state are listed too, with `is_trainable` False."""

    name: str
    tensor: Tensor
    is_trainable: bool
    is_indirect: bool = False  # the module reaches the tensor only through a function or a helper object


def parameter_id(x: Tensor) -> int:
    """Return an id that is the same for a tensor and for its proxy inside the running transform."""
    return id(thread_state.frame.resolve(x))


def as_tree(params: object) -> object:
    """Return `params`, turned into a list if it is an iterator or a dict's values, which are not trees."""
    return list(params) if isinstance(params, Iterator | ValuesView) else params


def named_leaves(data: object) -> dict[str, object]:
    """Return the leaves of a tree by their dotted names. None is a leaf here, and so is a whole module."""
    leaves, structure = tree.flatten(as_tree(data), lambda x: x is None or isinstance(x, Module | Parameters))
    by_name: dict[str, object] = {}
    for name, leaf in zip(map(state_key, structure.path_labels()), leaves, strict=True):
        if name in by_name:
            raise ValueError(f"two parameters are both named {name!r}; give one of them another key")
        by_name[name] = leaf.module if isinstance(leaf, Parameters) else leaf
    return by_name


def find_parameters(leaves: Mapping[str, object], caller: str, skip_unbuilt: bool = False) -> list[NamedParameter]:
    """Return each tensor in the result of `named_leaves` once.

    A name that leads through attributes and containers is preferred to one through a function or a helper object.
    A layer is unbuilt until its first call has created its weights. Such a layer raises unless `skip_unbuilt` is set.
    """
    parameters: dict[int, NamedParameter] = {}
    indirect: dict[int, NamedParameter] = {}
    for name, leaf in leaves.items():
        if isinstance(leaf, Module):
            # A walk lists the module's tensors, the directly held ones first. A tensor's role says whether it is a
            # trainable parameter, a frozen one, state, or a constant.
            walk = Walk(leaf) if skip_unbuilt else Walk(leaf).require_built()
            for n, (path, x, role) in enumerate(zip(walk.paths, walk.leaves, walk.roles, strict=True)):
                if isinstance(x, Tensor) and role is not Role.CONSTANT:
                    is_indirect = n >= walk.direct_leaf_count
                    full_name = f"{name}.{state_key(path)}".lstrip(".")
                    parameter = NamedParameter(full_name, x, role is Role.PARAMETER, is_indirect)
                    (indirect if is_indirect else parameters).setdefault(id(x), parameter)
        elif isinstance(leaf, Variable) or (isinstance(leaf, Tensor) and is_inexact(leaf.dtype)):
            is_trainable = not isinstance(leaf, Variable) or leaf.trainable
            parameters.setdefault(id(leaf), NamedParameter(name or "0", leaf, is_trainable))
        elif leaf is not None:
            kind = leaf.dtype if isinstance(leaf, Tensor) else type(leaf).__name__
            hint = f"; write {caller}(model, lr={leaf})" if isinstance(leaf, float) and not name else ""  # as in Keras
            raise TypeError(f"{caller}: parameter {name or 0} must be a tensor of floats or a module, not {kind}{hint}")
    for key, parameter in indirect.items():
        parameters.setdefault(key, parameter)
    return list(parameters.values())
