from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass, field

import pytest
from support import close

import wengert as wg

Point = namedtuple("Point", "x y")


@dataclass(frozen=True, slots=True)
class Config:
    rate: float
    name: str = field(default="a", metadata={"static": True})

    def __post_init__(self):
        assert self.rate > 0


class Box:
    def __init__(self, content, label):
        self.content, self.label = content, label


wg.tree.register(Box, lambda box: ([box.content], box.label), lambda label, children: Box(children[0], label))


@pytest.mark.parametrize(
    ("tree", "leaves"),
    [
        (1, [1]), (None, []), ("ab", ["ab"]), ([1, (2, None, [])], [1, 2]), ({"b": 1, "a": {3: 2, "x": 3}}, [2, 3, 1]),
        (Point(1, [2]), [1, 2]), (Config(5), [5]), (OrderedDict(z=1, a=2), [2, 1]), (defaultdict(list, a=1), [1]),
    ],
)  # fmt: skip
def test_trees_come_apart_and_go_together(tree, leaves):
    found, structure = wg.tree.flatten(tree)
    assert found == wg.tree.leaves(tree) == leaves
    assert repr(wg.tree.unflatten(structure, found)) == repr(tree)


def test_dicts_pair_up_by_key():
    a, b = {"x": 1, "y": 2}, {"y": 20, "x": 10}
    assert wg.tree.map(int.__add__, a, b) == {"x": 11, "y": 22}
    assert len({wg.tree.structure(a), wg.tree.structure(b)}) == 1
    assert wg.tree.structure([1]) != wg.tree.structure((1,))


def test_a_dataclass_is_rebuilt_without_its_checks():
    assert wg.tree.map(lambda x: -x, Config(2, "b")).rate == -2


def test_is_leaf_stops_the_descent():
    assert wg.tree.map(lambda a, b: a + b, [(1,), (2,)], [(3,), (4, 5)], is_leaf=lambda x: type(x) is tuple) == [
        (1, 3),
        (2, 4, 5),
    ]


def test_a_registered_class_goes_through_transforms():
    found = wg.jit(wg.vmap(wg.grad(lambda box: box.content ** len(box.label))))(Box(wg.tensor([1.0, 2.0]), "abc"))
    assert found.label == "abc"
    close(found.content, [3, 12])
