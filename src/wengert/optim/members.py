"""The tensors in what a user passes as parameters, and which gradient belongs to which."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, ValuesView
from typing import NamedTuple

from wengert.core import tree
from wengert.core.dtypes import is_inexact
from wengert.nn.layout import Role, Walk, dotted
from wengert.nn.module import Module, Parameters, living
from wengert.tensors.frames import here
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable

Pair = tuple[object, object]  # a gradient and its variable


class Member(NamedTuple):
    name: str
    tensor: Tensor
    learns: bool


def identity(x: Tensor) -> int:
    """The same for a tensor and for its stand-in inside a transform."""
    return id(here.frame.local(x))


def as_tree(parameters: object) -> object:
    return list(parameters) if isinstance(parameters, Iterator | ValuesView) else parameters


def _is_whole(x: object) -> bool:
    return isinstance(x, Module | Parameters)


def members_of(parameters: object, caller: str, so_far: bool = False) -> list[Member]:
    """Each tensor once. With `so_far`, unbuilt layers are passed over."""
    leaves, structure = tree.flatten(as_tree(parameters), _is_whole)
    found: dict[int, Member] = {}
    for path, leaf in zip(structure.paths(), leaves, strict=True):
        if isinstance(leaf, Module | Parameters):
            walk = Walk(leaf if isinstance(leaf, Module) else leaf.module)
            walk = walk if so_far else walk.built()
            for place, x, role in zip(walk.paths, walk.leaves, walk.roles, strict=True):
                if isinstance(x, Tensor) and role is not Role.CONSTANT:
                    found.setdefault(id(x), Member(path + dotted(place), x, role is Role.PARAMETER))
        elif not isinstance(leaf, Tensor) or not (is_inexact(leaf.dtype) or isinstance(leaf, Variable)):
            kind = leaf.dtype if isinstance(leaf, Tensor) else type(leaf).__name__
            raise TypeError(f"{caller}: params{path} must be a tensor of floats or a module, not {kind}")
        else:
            found.setdefault(id(leaf), Member(path or "[0]", leaf, not isinstance(leaf, Variable) or leaf.trainable))
    return list(found.values())


def paired(gradients: object, parameters: object, members: Sequence[Member]) -> list[Pair]:
    """A module of gradients finds its model by itself. Any other tree must be laid out like `parameters`."""
    leaves, structure = tree.flatten(as_tree(gradients), lambda x: x is None or isinstance(x, Module))
    if leaves and all(isinstance(leaf, Module) for leaf in leaves):
        given = tree.flatten(parameters, _is_whole)[0]
        known = [x.module if isinstance(x, Parameters) else x for x in given if _is_whole(x)]
        own = {id(x.tensor) for x in members}
        pairs: list[Pair] = []
        for module in leaves:
            pairs += _by_model(Walk(module), known, own)
        return pairs
    variables, expected = tree.flatten(parameters, lambda x: x is None)
    leaves, structure = tree.flatten(tree.unflatten(structure, leaves), lambda x: x is None)
    if structure.paths() != expected.paths():
        raise ValueError(f"step: the gradients must be laid out like the parameters, {expected}, not as {structure}")
    return [(g, x) for g, x in zip(leaves, variables, strict=True) if x is not None]


def _by_model(gradients: Walk, known: list[Module], own: set[int]) -> list[Pair]:
    """The model is the next of the `known` ones that fits, or else one that holds the parameters as a part."""
    kind = type(gradients.modules[0][1])

    def pairs_with(model: Module) -> list[Pair]:
        if type(model) is not kind or (walk := Walk(model)).paths != gradients.paths:
            return []
        return [(g, x) for g, x in zip(gradients.leaves, walk.leaves, strict=True) if id(x) in own]

    for n, model in enumerate(known):
        if pairs := pairs_with(model):
            del known[n]
            return pairs
    options = {tuple(id(x) for _, x in pairs): pairs for pairs in map(pairs_with, list(living.values())) if pairs}
    if len(options) != 1:
        raise ValueError(
            f"step: {'several' if options else 'no'} {kind.__name__} with the structure of these gradients "
            f"hold{'' if options else 's'} parameters of this optimizer; pair them up with apply_gradients"
        )
    return options.popitem()[1]
