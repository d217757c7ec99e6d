"""Functions on trees, which JAX calls pytrees.

A tree is a nest of lists, tuples, dicts, named tuples, dataclasses, modules and registered classes. None is a tree
without leaves, and any other object is a leaf.

The fields of a dataclass are its children, except that a field with `metadata={"static": True}` is part of the
structure. An attribute that is not a field, such as one that `__post_init__` sets, is a child if it holds arrays, and
is otherwise part of the structure.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar, cast

from wengert.core.tree import (
    Structure,
    Tree,
    equal_ignoring_extras,
    flatten,
    flatten_like,
    flatten_up_to,
    register,
    unflatten,
    with_common_extras,
)
from wengert.utils.arguments import require_callable
from wengert.utils.habit_hooks import explain_missing_names

__all__ = ["flatten", "leaves", "map", "register", "structure", "unflatten"]

T = TypeVar("T")


def leaves(tree: object, is_leaf: Callable[[object], bool] | None = None) -> list[Tree]:
    """Return the leaves of `tree` as a list. The values of a dict come in the order of its sorted keys.

    If `is_leaf` is given, any subtree for which it returns True counts as one leaf.

    >>> wg.tree.leaves({"b": [1, None], "a": 2})
    [2, 1]
    """
    return flatten(tree, is_leaf)[0]


def structure(tree: object, is_leaf: Callable[[object], bool] | None = None) -> Structure:
    """Return the structure of `tree` without its leaves, to compare with another structure or to pass to `unflatten`.

    If `is_leaf` is given, any subtree for which it returns True counts as one leaf.

    >>> wg.tree.structure({"a": 1, "b": (2, 3)})
    dict('a': *, 'b': tuple(*, *))
    """
    return flatten(tree, is_leaf)[1]


def map(f: Callable[..., object], tree: T, *rest: object, is_leaf: Callable[[object], bool] | None = None) -> T:
    """Apply `f` to each leaf of `tree`, and return the results in a tree of the same structure.

    Args:
        f: A function that takes one leaf from each tree.
        tree: The first tree.
        *rest: More trees with the same structure. If a structure differs, a `ValueError` says where.
        is_leaf: A function that returns True for the subtrees of `tree` that count as one leaf. `f` then gets the
            subtrees of `rest` at the same positions.

    >>> wg.tree.map(lambda a, b: a + b, {"w": 1, "b": (2, 3)}, {"w": 10, "b": (20, 30)})
    {'w': 11, 'b': (22, 33)}
    """
    require_callable(f, "tree.map")
    first_leaves, result_structure = flatten(tree, is_leaf)
    leaf_lists = [first_leaves]
    for position, other in enumerate(rest, 2):
        error_prefix = f"tree.map: tree {position} differs from the first"
        if is_leaf is not None:
            leaf_lists.append(flatten_up_to(result_structure, other, error_prefix))
            continue
        other_leaves, other_structure = flatten(other)
        if other_structure != result_structure:
            if not equal_ignoring_extras(result_structure, other_structure):
                flatten_like(result_structure, other, error_prefix)  # raises an error that says where they differ
            result_structure = with_common_extras(result_structure, other_structure)
        leaf_lists.append(other_leaves)
    return cast("T", unflatten(result_structure, [f(*args) for args in zip(*leaf_lists, strict=True)]))


explain_missing_names(__name__)
