"""Pairs the gradients that are passed to `Optimizer.step` with the parameters that they belong to.

A plain tree of gradients is paired by position. The gradient with respect to a model is a module of the same class, and
each of its leaves remembers its *origin*, the parameter that it came from (see `nn/machinery/origins.py`). Such a
module is paired by those origins, so the model need not be exactly what the optimizer was given. If no origin is one of
the optimizer's parameters, the gradients go to the optimizer's module of the same structure.

A `Walk` lists the tensors of a module (`leaves`), with the path to each and the origin of each.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from wengert.core import tree
from wengert.nn.machinery import origins
from wengert.nn.machinery.layout import Walk
from wengert.nn.module import Module
from wengert.optim.parameters import as_tree, named_leaves, parameter_id
from wengert.tensors.restorable import state_key
from wengert.tensors.tensor import Tensor

GradientPair = tuple[object, object]  # a gradient and its variable, before either has been checked


def pair_gradients(gradients: object, params: object, tensors: Sequence[Tensor]) -> list[GradientPair]:
    """Return each gradient with its parameter. `tensors` are the parameters that were found in the tree `params`."""
    gradient_leaves = named_leaves(gradients)
    if not any(isinstance(leaf, Module) for leaf in gradient_leaves.values()):
        variables, expected = tree.flatten(params, lambda x: x is None)
        if list(gradient_leaves) != list(map(state_key, expected.path_labels())):
            actual = tree.flatten(as_tree(gradients))[1]
            raise ValueError(f"step: the gradients must be laid out like the parameters, {expected}, not as {actual}")
        return [(g, x) for g, x in zip(gradient_leaves.values(), variables, strict=True) if x is not None]
    parameter_ids = set(map(parameter_id, tensors))
    param_leaves = named_leaves(params)
    pairs: list[GradientPair] = []
    for name, gradient in gradient_leaves.items():
        if isinstance(gradient, Module):
            walk = Walk(gradient)
            by_origin = [pair for pair in _pair_by_origin(walk, param_leaves, tensors) if _is_for(pair, parameter_ids)]
            pairs += by_origin or [
                pair for pair in _pair_by_structure(walk, name, param_leaves) if _is_for(pair, parameter_ids)
            ]
        elif gradient is not None:
            pairs.append((gradient, param_leaves.get(name)))
    return pairs


def _is_for(pair: GradientPair, parameter_ids: set[int]) -> bool:
    """Return whether the pair's variable is one of the optimizer's parameters."""
    return isinstance(pair[1], Tensor) and parameter_id(pair[1]) in parameter_ids


def _pair_by_origin(
    gradients: Walk, param_leaves: Mapping[str, object], tensors: Sequence[Tensor]
) -> list[GradientPair]:
    """Pair each leaf of a module of gradients with the parameter that it came from, or with None if that is unknown."""
    resolved_origins = list(map(origins.resolve, gradients.origins))
    if any(varies_by_call for _, varies_by_call in resolved_origins):
        # The gradients are an argument of a function that `jit` is tracing. Unless they can belong to only one
        # model, the trace must not be reused for the gradients of another model.
        has_one_candidate = len(param_leaves) == len(_modules_like(gradients, param_leaves)) == 1
        if not has_one_candidate:
            origins.specialize_on(tensors)  # makes these parameters part of the cache key of their gradients
    return [(g, x) for g, (x, _) in zip(gradients.leaves, resolved_origins, strict=True)]


def _pair_by_structure(gradients: Walk, name: str, param_leaves: Mapping[str, object]) -> list[GradientPair]:
    """Pair a module of gradients with the module of the same structure and name, or else with the only one like it."""
    candidates = _modules_like(gradients, param_leaves)
    if name not in candidates and len(candidates) != 1:
        raise ValueError(
            f"step: the optimizer has {len(candidates) or 'no'} {_module_class(gradients).__name__} like that of these "
            "gradients; lay them out like its parameters, or pair them up with apply_gradients"
        )
    model = candidates.get(name) or candidates.popitem()[1]
    return list(zip(gradients.leaves, model.leaves, strict=True))


def _modules_like(gradients: Walk, param_leaves: Mapping[str, object]) -> dict[str, Walk]:
    """Return the modules among `param_leaves` that have the class and the leaf paths of the module of gradients."""
    cls = _module_class(gradients)
    walks = {name: Walk(x) for name, x in param_leaves.items() if isinstance(x, Module) and type(x) is cls}
    return {name: walk for name, walk in walks.items() if walk.paths == gradients.paths}


def _module_class(walk: Walk) -> type:
    _, root = walk.modules[0]
    return type(root)
