"""Tensors that an earlier release pickled still load."""

import pickle

import pytest

import wengert as wg
from tests.support.paths import TESTS

PICKLE = TESTS / "format_1" / "tensors.pickle"


@pytest.fixture
def stored():
    return pickle.loads(PICKLE.read_bytes())


def test_values_and_dtypes_are_kept(stored):
    found = {name: (stored[name].tolist(), stored[name].dtype) for name in ("plain", "half", "view")}
    assert found == {
        "plain": ([[0, 1, 2], [3, 4, 5]], wg.int64),
        "half": ([1.5], wg.bfloat16),
        "view": ([0.0, 2.0], wg.float32),
    }


def test_a_leaf_goes_on_accumulating_its_gradient(stored):
    leaf = stored["leaf"]
    leaf.sum().backward()
    assert (leaf.tolist(), leaf.grad.tolist()) == ([1, 2], [3, 5])


def test_variables_keep_their_names_and_gradients(stored):
    weight, count = stored["variable"], stored["state"]
    assert type(weight) is type(count) is wg.Variable
    assert (weight.name, weight.trainable, weight.tolist(), weight.grad.tolist()) == ("w", True, [[1, 2]], [[3, 3]])
    assert (count.name, count.trainable, count.item()) == ("count", False, 7)


def test_a_key_gives_the_same_draws(stored):
    assert wg.random.normal(stored["key"], (3,)).tolist() == wg.random.normal(wg.random.key(5), (3,)).tolist()


def test_a_state_dict_loads_into_a_layer(stored):
    layer = wg.nn.Dense(2)
    layer.load_state_dict(stored["state_dict"])
    assert layer(wg.ones((1, 3))).tolist() == [[6, 9]]
