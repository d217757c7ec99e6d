"""The tensors in what a user passes as parameters, and which gradient belongs to which."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, ValuesView
from typing import NamedTuple

from wengert.core import tree
from wengert.core.dtypes import is_inexact
from wengert.nn import origins
from wengert.nn.layout import Role, Walk
from wengert.nn.module import Module, Parameters
from wengert.tensors.frames import thread_state
from wengert.tensors.restorable import dotted
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable

Pair = tuple[object, object]  # a gradient and its variable


class Member(NamedTuple):
    name: str
    tensor: Tensor
    learns: bool
    is_held: bool = False  # only a function or a helper object holds it


def identity(x: Tensor) -> int:
    """The same for a tensor and for its stand-in inside a transform."""
    return id(thread_state.frame.resolve(x))


def as_tree(parameters: object) -> object:
    return list(parameters) if isinstance(parameters, Iterator | ValuesView) else parameters


def parts_of(data: object) -> dict[str, object]:
    """The modules and the other leaves, by name."""
    leaves, structure = tree.flatten(as_tree(data), lambda x: x is None or isinstance(x, Module | Parameters))
    parts: dict[str, object] = {}
    for name, x in zip(map(dotted, structure.steps()), leaves, strict=True):
        if name in parts:
            raise ValueError(f"two parameters are both named {name!r}; give one of them another key")
        parts[name] = x.module if isinstance(x, Parameters) else x
    return parts


def members_of(parts: Mapping[str, object], caller: str, so_far: bool = False) -> list[Member]:
    """Each tensor once, under a direct name if it has one. With `so_far`, unbuilt layers are passed over."""
    found: dict[int, Member] = {}
    held: dict[int, Member] = {}
    for name, part in parts.items():
        if isinstance(part, Module):
            walk = Walk(part) if so_far else Walk(part).built()
            for n, (path, x, role) in enumerate(zip(walk.paths, walk.leaves, walk.roles, strict=True)):
                if isinstance(x, Tensor) and role is not Role.CONSTANT:
                    member = Member(f"{name}.{dotted(path)}".lstrip("."), x, role is Role.PARAMETER, n >= walk.direct)
                    (held if member.is_held else found).setdefault(id(x), member)
        elif isinstance(part, Variable) or (isinstance(part, Tensor) and is_inexact(part.dtype)):
            found.setdefault(id(part), Member(name or "0", part, not isinstance(part, Variable) or part.trainable))
        elif part is not None:
            kind = part.dtype if isinstance(part, Tensor) else type(part).__name__
            raise TypeError(f"{caller}: parameter {name or 0} must be a tensor of floats or a module, not {kind}")
    for key, member in held.items():
        found.setdefault(key, member)
    return list(found.values())


def paired(gradients: object, parameters: object, members: Sequence[Member]) -> list[Pair]:
    """A module of gradients knows its model, if it came from one. Any other tree must be laid out like `parameters`."""
    given = parts_of(gradients)
    if not any(isinstance(part, Module) for part in given.values()):
        variables, expected = tree.flatten(parameters, lambda x: x is None)
        if list(given) != list(map(dotted, expected.steps())):
            found = tree.flatten(as_tree(gradients))[1]
            raise ValueError(f"step: the gradients must be laid out like the parameters, {expected}, not as {found}")
        return [(g, x) for g, x in zip(given.values(), variables, strict=True) if x is not None]
    own, parts, pairs = {identity(x.tensor) for x in members}, parts_of(parameters), list[Pair]()
    for name, g in given.items():
        if isinstance(g, Module):
            walk = Walk(g)
            known = list(map(origins.resolved, walk.origins))
            if any(varies for _, varies in known) and not _is_only_candidate(walk, parts):
                origins.pin(member.tensor for member in members)
            by_origin = [(leaf, x) for leaf, (x, _) in zip(walk.leaves, known, strict=True) if x is not None]
            pairs += [pair for pair in by_origin if identity(pair[1]) in own] or _by_structure(walk, name, parts, own)
        elif g is not None:
            pairs.append((g, parts.get(name)))
    return pairs


def _like(gradients: Walk, parts: Mapping[str, object]) -> dict[str, Walk]:
    kind = type(gradients.modules[0][1])
    walks = {key: Walk(x) for key, x in parts.items() if isinstance(x, Module) and type(x) is kind}
    return {key: walk for key, walk in walks.items() if walk.paths == gradients.paths}


def _is_only_candidate(gradients: Walk, parts: Mapping[str, object]) -> bool:
    """Whether the gradients go to the same parameters whichever model they came from."""
    return len(parts) == len(_like(gradients, parts)) == 1


def _by_structure(gradients: Walk, name: str, parts: dict[str, object], own: set[int]) -> list[Pair]:
    """The model is the one in the same place among the parameters, or else the only one like it."""
    kind, fitting = type(gradients.modules[0][1]), _like(gradients, parts)
    if name not in fitting and len(fitting) != 1:
        raise ValueError(
            f"step: the optimizer has {len(fitting) or 'no'} {kind.__name__} like that of these gradients; lay them "
            "out like its parameters, or pair them up with apply_gradients"
        )
    model = fitting.get(name) or fitting.popitem()[1]
    pairs = zip(gradients.leaves, model.leaves, strict=True)
    return [(g, x) for g, x in pairs if isinstance(x, Tensor) and identity(x) in own]
