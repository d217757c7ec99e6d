"""Modules and optimizers that earlier releases pickled still load, and go on training."""

import pickle

import numpy as np
import pytest

import wengert as wg
from tests.support.paths import TESTS
from wengert import nn

X = np.arange(24, dtype=np.float32).reshape(2, 2, 2, 3) / 24
OPTIMIZERS = ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "LBFGS"]


@pytest.fixture(params=["training.pickle", "training-with-slot-table.pickle"])
def stored(request):
    return pickle.loads((TESTS / "format_1" / request.param).read_bytes())


@pytest.mark.parametrize("name", ["model", "mapped"])
def test_a_module_computes_the_same_and_has_the_structure_of_a_new_one(stored, name):
    convolution = nn.Conv2D(2, 1, activation=wg.tanh)
    layers = convolution, nn.BatchNorm(), nn.MultiHeadAttention(1), wg.jit(nn.Dense(3)), nn.layer_norm, nn.LSTM(1)
    new, old = nn.Sequential(*layers).build(X), stored[name]
    np.testing.assert_allclose(old(X)[0].numpy(), stored["output"], atol=1e-5)
    assert list(old.state_dict()) == list(new.state_dict())
    assert wg.tree.flatten(old)[1] == wg.tree.flatten(new)[1]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("loads_state_dict", [False, True])
def test_an_optimizer_takes_the_same_next_step(stored, name, loads_state_dict):
    run = stored["optimizers"][name]
    weight, optimizer = run["weight"], run["optimizer"]
    assert type(optimizer) is getattr(wg.optim, name)
    if loads_state_dict:
        optimizer.load_state_dict(run["state_dict"])
    optimizer.minimize(lambda: (weight**4).sum())
    np.testing.assert_allclose(weight.numpy(), run["next_weight"], rtol=1e-5)
    assert optimizer.steps.item() == 2


class Planner(nn.Module):
    __slots__ = ("depth",)

    def __init__(self):
        self._plans, self._slots, self.depth = None, {}, 3


def test_a_users_module_keeps_its_slots_and_attributes_that_have_the_old_names():
    planner = pickle.loads(pickle.dumps(Planner().eval()))
    assert (planner._plans, planner._slots, planner.depth) == (None, {}, 3)


class Versioned:
    def __setstate__(self, state):
        vars(self).update(state, version=2)


class VersionedModule(nn.Module, Versioned):
    pass


def test_a_mixin_may_define_how_a_module_is_unpickled():
    assert pickle.loads(pickle.dumps(VersionedModule(name="a"))).version == 2
