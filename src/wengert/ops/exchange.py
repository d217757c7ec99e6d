"""Linear maps between the arrays of different ranks. A derivative is that of the sum over the ranks."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from wengert.core.op import Cotangent, MaskedCotangent, Pullback
from wengert.core.values import ArrayType, Value
from wengert.core.world import Intent, Link, Pairs, World
from wengert.ops.broadcasting import Sum
from wengert.ops.cotangents import dense, mask_of, resolve
from wengert.ops.effects import Effect
from wengert.ops.shaping import moveaxis, reshape


def for_gradient(intent: Intent) -> Intent:
    return intent._replace(what=f"the gradient of {intent.what}")


@dataclass(frozen=True)
class Exchange(Effect):
    """Passes on its argument once all ranks have shown the same intent. A subclass then also moves it."""

    world: World
    intent: Intent

    @property
    def label(self) -> str:
        return self.intent.what

    def move(self, link: Link, x: np.ndarray) -> np.ndarray:
        return x

    def adjoint(self, g: Value) -> Value:
        return replace(self, intent=for_gradient(self.intent)).apply(g)

    def apply(self, x: Value) -> Value:
        """In a world of one, that leaves no trace."""
        return self(x)[0] if self.world.size > 1 else x

    def perform(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        (x,), link = args, self.world._link
        assert link is not None
        link.meet(self.intent._replace(load=f"sending {x.dtype} of shape {x.shape}"))
        return [self.move(link, np.asarray(x, order="C"))]

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return list(args)

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        return self(*args), [None if tangent is None else self.apply(tangent) for tangent in tangents]

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        def pullback(seeds: Sequence[Cotangent | None], with_masks: Sequence[bool]) -> list[Cotangent | None]:
            assert seeds[0] is not None
            g = resolve(seeds[0], with_masks[0])
            part = self.adjoint(dense(g))
            # Even a mask that is all true goes along: another rank's may not be.
            return [MaskedCotangent(part, self.adjoint(mask_of(g))) if with_masks[0] else part]

        return self(*args), wanted, pullback

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        result = self.apply(moveaxis(args[0], 0, args[0].ndim - 1))
        return [moveaxis(result, result.ndim - 1, 0)], [True]


class Total(Exchange):
    def move(self, link: Link, x: np.ndarray) -> np.ndarray:
        return link.total(x)


class Swap(Exchange):
    def move(self, link: Link, x: np.ndarray) -> np.ndarray:
        return link.swap(x)


class Stack(Exchange):
    """Every rank gets the arrays of all, along a new first axis."""

    def apply(self, x: Value) -> Value:
        return self(x)[0] if self.world.size > 1 else reshape(x, (1, *x.shape))

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return [ArrayType((self.world.size, *shape), dtype) for shape, dtype in args]

    def move(self, link: Link, x: np.ndarray) -> np.ndarray:
        return link.swap(np.stack([x] * self.world.size))

    def adjoint(self, g: Value) -> Value:
        return Sum((0,))(Swap(self.world, for_gradient(self.intent)).apply(g))


@dataclass(frozen=True)
class Route(Exchange):
    pairs: Pairs

    def move(self, link: Link, x: np.ndarray) -> np.ndarray:
        return link.route(x, self.pairs)

    def adjoint(self, g: Value) -> Value:
        return Route(self.world, for_gradient(self.intent), turned(self.pairs)).apply(g)


def turned(pairs: Pairs) -> Pairs:
    return tuple((target, source) for source, target in pairs)
