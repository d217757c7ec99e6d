"""Functions on trees: nested lists, tuples, dicts, named tuples, dataclasses and registered classes.

None is a tree without leaves, and anything else is a leaf. A dataclass field with `metadata={"static": True}` is
part of the structure, not a leaf. An attribute that is no field, as `__post_init__` may set, is a subtree if it holds
arrays, and otherwise part of the structure.
"""

from collections.abc import Callable
from typing import TypeVar, cast

from wengert.core.tree import Structure, Tree, flatten, flatten_like, in_common, pair_up, register, subtrees, unflatten
from wengert.utils.arguments import require_callable

__all__ = ["flatten", "leaves", "map", "register", "structure", "unflatten"]

T = TypeVar("T")


def leaves(tree: object, is_leaf: Callable[[object], bool] | None = None) -> list[Tree]:
    """The leaves of `tree`, those of a dict in the order of its sorted keys.

    >>> wg.tree.leaves({"b": [1, None], "a": 2})
    [2, 1]
    """
    return flatten(tree, is_leaf)[0]


def structure(tree: object, is_leaf: Callable[[object], bool] | None = None) -> Structure:
    """`tree` without its leaves, to compare with another's or to pass to `unflatten`."""
    return flatten(tree, is_leaf)[1]


def map(f: Callable[..., object], tree: T, *rest: object, is_leaf: Callable[[object], bool] | None = None) -> T:
    """A tree like `tree`, of `f` applied to its leaves and the matching leaves of the `rest`.

    >>> wg.tree.map(lambda a, b: a + b, {"w": 1, "b": (2, 3)}, {"w": 10, "b": (20, 30)})
    {'w': 11, 'b': (22, 33)}
    """
    require_callable(f, "tree.map")
    firsts, shared = flatten(tree, is_leaf)
    others = []
    for n, other in enumerate(rest, 2):
        complaint = f"tree.map: tree {n} differs from the first"
        if is_leaf is not None:
            others.append(subtrees(shared, other, complaint))
            continue
        found, theirs = flatten(other)
        if theirs != shared:
            if not pair_up(shared, theirs):
                flatten_like(shared, other, complaint)  # raises, and names the place
            shared = in_common(shared, theirs)
        others.append(found)
    return cast("T", unflatten(shared, [f(*row) for row in zip(firsts, *others, strict=True)]))
