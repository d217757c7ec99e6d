"""The kinds of hyperparameter with which an optimizer declares its options, other than the learning rate.

A declaration holds the option's default, checks the values that a user sets, and decides how a value reaches the
*update rule*, the function that computes a parameter's new value. Numbers are traced arguments of the compiled rule,
and flags are static.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real

from wengert.core.tree import Tree
from wengert.utils.arguments import as_flag


def as_nonnegative(value: object, caller: str, name: str, below_one: bool = False) -> float:
    """Return `value` as a float. Raise unless it is finite, at least 0 and, with `below_one`, less than 1."""
    if not isinstance(value, Real):
        raise TypeError(f"{caller}: {name} must be a number, not {type(value).__name__}")
    if not 0 <= float(value) < (1 if below_one else math.inf):
        requirement = "lie from 0 to below 1" if below_one else "be finite and not negative"
        raise ValueError(f"{caller}: {name} must {requirement}, but is {value}")
    return float(value)


class Option:
    """The declaration of one option. `default` is the value for the groups that do not set their own."""

    def __init__(self, default: object) -> None:
        self.default = default

    def validate(self, value: object, caller: str, name: str) -> Tree:
        """Return `value` in the form in which a group stores it, or raise if it is not valid."""
        raise NotImplementedError

    def rule_argument(self, value: Tree) -> Tree:
        """Return what the update rule receives for a stored value."""
        return value


class NumberOption(Option):
    """A finite number that is at least 0. The rule receives None for 0, so that it can leave the term out."""

    def validate(self, value: object, caller: str, name: str) -> float:
        return as_nonnegative(value, caller, name)

    def rule_argument(self, value: float) -> float | None:
        return value or None


class DecayOption(NumberOption):
    """The decay rate of a moving average, in [0, 1)."""

    def validate(self, value: object, caller: str, name: str) -> float:
        return as_nonnegative(value, caller, name, below_one=True)


class DecayPairOption(Option):
    """The decay rates of two moving averages, each in [0, 1). The rule receives both as numbers, even if they are 0."""

    def validate(self, value: object, caller: str, name: str) -> tuple[float, ...]:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise TypeError(f"{caller}: {name} must be a pair of numbers, not {value!r}")
        return tuple(as_nonnegative(x, caller, name, below_one=True) for x in value)


class FlagOption(Option):
    """True or False. It is static, so each value compiles its own program."""

    def validate(self, value: object, caller: str, name: str) -> bool:
        return as_flag(value, caller, name)


class OptionSchema:
    """All option declarations of one optimizer, with the optimizer's class name for error messages.

    The declarations never change. `jit` does not guard this object's attributes, which saves checks in every step.
    """

    def __init__(self, caller: str, options: Mapping[str, Option]) -> None:
        self.caller = caller
        self.options = options
