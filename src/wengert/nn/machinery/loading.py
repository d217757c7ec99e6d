"""Matches the names in a saved state with the Variables of a module, for `state_dict`, loading and checkpoints.

A `Walk` lists a module's tensors and submodules, each under the first path that leads to it. That path gives a tensor
its *canonical name*, such as "body.0.weight". A layer is *unbuilt* until its first call has created its weights. Values
that are loaded into such a layer wait in its `UninitializedParameters`.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

from wengert.nn.machinery.layout import Role, Walk, describe_module
from wengert.tensors.functionalization import Commit
from wengert.tensors.restorable import check_same, prepare_assignment, state_key
from wengert.tensors.tensor import Tensor


class LoadPlan(NamedTuple):
    """A load that has been checked, but has not changed anything yet."""

    commits: list[Commit]  # calling these performs the load, and cannot fail
    given_names: Collection[str]  # the names in the state, with each tied weight under its canonical name
    expected_names: list[str]  # the names that a complete state has


def saved_tensors(walk: Walk) -> dict[str, Tensor]:
    """Return the weights and the state of the module, by name."""
    tensors: dict[str, Tensor] = {}
    for name, x in walk.tensors(Role.PARAMETER, Role.FROZEN, Role.STATE):
        if tensors.setdefault(name, x) is not x:
            _, root = walk.modules[0]
            raise ValueError(f"{describe_module(root)}: two of its Variables have the name {name}; change a dict's key")
    return tensors


def load_targets(walk: Walk) -> dict[str, Tensor | None]:
    """Return the tensor that each name of a complete state is loaded into, or None if its layer is not built yet."""
    not_created = {
        state_key((*path, f".{attribute}")): None
        for path, layer, uninitialized in walk.unbuilt_layers()
        for attribute in uninitialized.names_to_create(layer)
    }
    return saved_tensors(walk) | not_created


def plan_load(walk: Walk, state: Mapping[str, Tensor], caller: str) -> LoadPlan:
    """Raise if a value in `state` does not fit its Variable. Missing and unknown names are left to the caller."""
    targets = load_targets(walk)
    state = _with_canonical_names(state, walk, targets, caller)
    commits = [
        prepare_assignment(x, state[name], name, caller)
        for name, x in targets.items()
        if x is not None and name in state
    ]
    for path, layer, uninitialized in walk.unbuilt_layers():
        names = {attribute: state_key((*path, f".{attribute}")) for attribute in uninitialized.names_to_create(layer)}
        values = {attribute: state[name] for attribute, name in names.items() if name in state}
        commits.append(partial(uninitialized.load, values))
    return LoadPlan(commits, state.keys(), list(targets))


def _with_canonical_names(
    state: Mapping[str, Tensor], walk: Walk, canonical_names: Collection[str], caller: str
) -> dict[str, Tensor]:
    """Return `state` with each tied weight under the name that `state_dict` gives it.

    If `decoder.embedding` is `encoder.embedding`, then "decoder.embedding.weight" becomes "encoder.embedding.weight".
    A state may have both names, provided that their values are equal.
    """
    aliases = {state_key(alias): state_key(first_path) for alias, first_path in walk.aliases if alias != first_path}

    def resolve_aliases(name: str) -> str:
        if name in canonical_names:
            return name
        steps = name.split(".")
        for count in range(1, len(steps) + 1):
            canonical_prefix = aliases.get(".".join(steps[:count]))
            if canonical_prefix is not None:
                return resolve_aliases(".".join([canonical_prefix, *steps[count:]]).lstrip("."))
        return name

    original_names: dict[str, str] = {}  # the name in `state`, by the name in the result
    for name, x in state.items():
        resolved_name = resolve_aliases(name) if aliases and isinstance(name, str) else name
        new_name = resolved_name if resolved_name in canonical_names else name  # an unknown name is reported as given
        earlier_name = original_names.setdefault(new_name, name)
        if earlier_name != name:
            check_same(state[earlier_name], x, f"{caller}: {earlier_name} and {name}")
    return {new_name: state[name] for new_name, name in original_names.items()}
