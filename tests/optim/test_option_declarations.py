"""Each optimizer checks its own options in the same way, wherever a user sets them."""

import pytest

import wengert as wg
from wengert import optim


def in_the_constructor(cls, name, value):
    cls(wg.Variable(1.0), **{name: value})


def in_a_group(cls, name, value):
    cls([{"params": wg.Variable(1.0), name: value}])


def afterwards(cls, name, value):
    cls(wg.Variable(1.0)).param_groups[0][name] = value


@pytest.mark.parametrize("set_option", [in_the_constructor, in_a_group, afterwards])
@pytest.mark.parametrize(
    ("cls", "name", "value", "error", "message"),
    [
        (optim.SGD, "lr", -1, ValueError, "SGD: lr must be finite and not negative, but is -1"),
        (optim.SGD, "momentum", "0.9", TypeError, "SGD: momentum must be a number, not str"),
        (optim.SGD, "nesterov", 0.5, TypeError, "SGD: nesterov must be True or False"),
        (optim.Adam, "betas", 0.9, TypeError, "Adam: betas must be a pair of numbers, not 0.9"),
        (optim.AdamW, "betas", (0.9, 1), ValueError, "AdamW: betas must lie from 0 to below 1, but is 1"),
        (optim.RMSprop, "alpha", 1, ValueError, "RMSprop: alpha must lie from 0 to below 1, but is 1"),
        (optim.Adagrad, "eps", float("inf"), ValueError, "Adagrad: eps must be finite and not negative"),
        (optim.LBFGS, "tolerance_grad", float("nan"), ValueError, "LBFGS: tolerance_grad must be finite"),
    ],
)
def test_an_invalid_value_is_refused(set_option, cls, name, value, error, message):
    with pytest.raises(error, match=message):
        set_option(cls, name, value)


def test_an_optimizer_has_only_its_own_options():
    optimizer = optim.SGD(wg.Variable(1.0), lr=0.5, momentum=2)
    assert repr(optimizer) == "SGD({'lr': 0.5, 'momentum': 2.0, 'weight_decay': 0.0, 'nesterov': False})"
    with pytest.raises(KeyError, match="'betas' is not among the options"):
        optimizer.param_groups[0]["betas"] = (0.9, 0.9)
