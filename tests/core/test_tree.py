"""Flattening, rebuilding and mapping trees, including dataclasses and registered classes."""

from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass, field
from functools import cached_property, reduce

import pytest

import wengert as wg
from tests.support.assertions import assert_close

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
def test_unflatten_undoes_flatten(tree, leaves):
    actual_leaves, structure = wg.tree.flatten(tree)
    assert actual_leaves == wg.tree.leaves(tree) == leaves
    assert repr(wg.tree.unflatten(structure, actual_leaves)) == repr(tree)


def test_dicts_are_matched_by_key():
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
    gradient = wg.jit(wg.vmap(wg.grad(lambda box: box.content ** len(box.label))))(Box(wg.tensor([1.0, 2.0]), "abc"))
    assert gradient.label == "abc"
    assert_close(gradient.content, [3, 12])


@dataclass(frozen=True)
class Batch:
    x: wg.Tensor
    unset: int = field(init=False, repr=False, compare=False)

    def __post_init__(self):
        vars(self).update(rows=len(self.x), names=["a", {"b"}], squares=[self.x**2], same=self.x)

    @cached_property
    def total(self):
        return self.x.sum()


def test_extra_attributes_of_a_dataclass_go_through_transforms():
    f = lambda batch: (batch.same.sum() + batch.squares[0].sum() + batch.total) / batch.rows * len(batch.names)
    compiled = wg.jit(f)
    for values in ([1.0, 2.0], [3.0, 4.0], [1.0, 2.0, 6.0]):
        batch = Batch(wg.tensor(values))
        assert_close(compiled(batch), 2 * sum(2 * x + x * x for x in values) / len(values))
    batch.names.append("c")
    assert compiled(batch) == 59
    gradient = wg.grad(f)(batch)
    assert (gradient.x.tolist(), gradient.squares[0].tolist(), gradient.rows) == ([2, 2, 2], [1, 1, 1], 3)
    assert len(compiled._cache.all_entries()) == 3


def test_an_attribute_that_differs_among_trees_is_left_out_of_their_map():
    joined = wg.tree.map(lambda *xs: wg.concat(xs), Batch(wg.ones(2)), Batch(wg.ones(3)))
    assert (joined.x.shape, joined.names, hasattr(joined, "rows")) == ((5,), ["a", {"b"}], False)


def test_a_dataclass_may_refer_to_itself_and_may_have_slots_and_its_own_init():
    @dataclass(slots=True, init=False)
    class Base:
        x: wg.Tensor

    class Node(Base):
        __slots__ = ("depth", "root")

        def __init__(self, size):
            self.x, self.depth, self.root = wg.ones(size), 2, self

    assert wg.jit(lambda node: node.x.sum() * node.depth + node.root.depth)(Node(3)) == 8


def nested(depth):
    return reduce(lambda inner, n: [{"a": inner}, [inner]][n % 2], range(depth), wg.tensor(2.0))


@pytest.mark.parametrize(
    "transform", [wg.jit, wg.grad, lambda f: lambda x: wg.scan(lambda c, _: (c, f(c)), x, length=1)]
)
def test_trees_may_be_200_deep(transform):
    f, cycle = transform(lambda tree: wg.tree.leaves(tree)[0] ** 2), []
    assert wg.tree.leaves(f(nested(200)))[-1].item() == 4
    cycle.append(cycle)
    for tree in (nested(210), cycle):
        with pytest.raises(ValueError, match="more than 200 deep"):
            f(tree)


def test_a_body_may_import_a_module_that_registers_a_container():
    def body(_, carry):
        wg.tree.register(type("Late", (), {}), lambda _: ((), None), lambda *_: None)
        return carry + 1

    assert wg.fori_loop(0, 3, body, 0) == 3
