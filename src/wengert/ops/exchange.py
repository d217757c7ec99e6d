"""Linear maps between the arrays of different ranks.

For derivatives, an array is either a rank's own, or one that all ranks hold a copy of and that counts once.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from wengert.core.dtypes import is_inexact
from wengert.core.op import Cotangent, Masked, Pullback
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.core.world import Intent, Link, Pairs, World
from wengert.ops.cotangents import resolve
from wengert.ops.effects import Effect
from wengert.ops.linear import Linear, full_mask
from wengert.ops.pointwise import in_float32
from wengert.ops.shaping import moveaxis


def backward(intent: Intent) -> Intent:
    return intent._replace(what=f"the gradient of {intent.what}")


@dataclass(frozen=True)
class Meet(Effect):
    """Passes on its argument once all ranks have shown the same intent. A subclass then also moves it."""

    world: World
    intent: Intent

    @property
    def label(self) -> str:
        return self.intent.what

    def move(self, link: Link, x: np.ndarray) -> np.ndarray:
        return x

    def adjoint(self, g: Value) -> Value:
        return replace(self, intent=backward(self.intent)).of(g)

    def of(self, x: Value) -> Value:
        return self(x)[0] if self.world.size > 1 else x

    def perform(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        (x,), link = args, self.world._link
        assert link is not None
        link.meet(self.intent._replace(load=f"sending {x.dtype} of shape {x.shape}"))
        return [self.move(link, np.asarray(x, order="C"))]

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return list(args)

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        return self(*args), [None if tangent is None else self.of(tangent) for tangent in tangents]

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        def pullback(seeds: Sequence[Cotangent | None], with_masks: Sequence[bool]) -> list[Cotangent | None]:
            assert seeds[0] is not None
            g = resolve(seeds[0], with_masks[0])
            if isinstance(g, Masked) and with_masks[0]:
                return [Masked(self.adjoint(g.value), self.adjoint(full_mask(g)))]
            return [self.adjoint(g.value if isinstance(g, Masked) else g)]

        return self(*args), wanted, pullback

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        last = args[0].ndim - 1
        return [moveaxis(self.of(moveaxis(args[0], 0, last)), last, 0)], [True]


class Total(Meet):
    """The sum of the ranks' own arrays, of which all get a copy."""

    def move(self, link: Link, x: np.ndarray) -> np.ndarray:
        return link.total(x)

    def adjoint(self, g: Value) -> Value:
        return Adopt(self.world, backward(self.intent))(g)


class Swap(Meet):
    def move(self, link: Link, x: np.ndarray) -> np.ndarray:
        return link.swap(x)


@dataclass(frozen=True)
class Route(Meet):
    pairs: Pairs

    def move(self, link: Link, x: np.ndarray) -> np.ndarray:
        return link.route(x, self.pairs)

    def adjoint(self, g: Value) -> Value:
        return Route(self.world, backward(self.intent), reverse(self.pairs)).of(g)


def reverse(pairs: Pairs) -> Pairs:
    return tuple((target, source) for source, target in pairs)


@dataclass(slots=True, unsafe_hash=True)
class Adopt(Linear):
    """Makes a rank's copy its own. That changes no value, and the derivative sums over the ranks."""

    world: World
    intent: Intent

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return args[0]

    def expand(self, *args: Value) -> Value:
        return args[0]

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return in_float32(Total(self.world, backward(self.intent)).of)(g)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*args)


class Agree(Adopt):
    """The other way round, for arrays that are equal on all ranks. Its derivative is that of their mean."""

    __slots__ = ()

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return Adopt(self.world, backward(self.intent))(g / self.world.size if is_inexact(g.dtype) else g)


def summed(x: Value, world: World, intent: Intent) -> Value:
    """The sum over the ranks, as each one's own."""

    return Adopt(world, intent)(in_float32(Total(world, intent).of)(x)) if world.size > 1 else x
