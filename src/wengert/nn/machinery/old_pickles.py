"""Loads modules that earlier releases pickled. Their pickles use other names for a few attributes and classes."""

from wengert.nn.machinery.layout import LeafMarker, Role
from wengert.utils.old_paths import keep_old_path

keep_old_path("wengert.nn.layout", {"Slot": LeafMarker, "Role": Role})


def with_current_names(attributes: dict[str, object]) -> dict[str, object]:
    """Return a pickled module's attributes under their current names, in the same order.

    A user's module is free to use the old names itself, so an attribute is renamed only if it has the kind of value
    that the library stored under that name.
    """
    new_names: dict[str, str] = {}
    if "_names" in attributes and "_plans" in attributes and attributes["_plans"] is None:  # a built `LazyLayer`
        new_names |= {"_names": "_weight_names", "_plans": "_uninitialized"}
    if _has_old_markers(attributes):
        new_names["_slots"] = "_leaf_markers"
    if attributes.get("_is_enclosing") is True:
        new_names["_is_enclosing"] = "_is_copy_of_outer_model"
    return {new_names.get(name, name): value for name, value in attributes.items()}


def _has_old_markers(attributes: dict[str, object]) -> bool:
    """Return whether `_slots` is the library's dict of `LeafMarker`s, which say which attributes stand for weights.

    A module gets this dict when it is rebuilt from new leaves, as the result of `tree.map` or `grad` is.
    """
    markers = attributes.get("_slots")
    if not isinstance(markers, dict):
        return False
    if not markers:  # only rebuilding a module made an empty `_slots`, and it set these three attributes first
        return list(attributes)[:3] == ["training", "name", "_slots"]
    return all(isinstance(marker, LeafMarker) for marker in markers.values())
