"""Reverse mode for loops: the backward pass is a single op, which each backend's compiler expands in its own way.

The CPU saves what the backward pass needs on *tapes*: buffers that grow as the loop runs (`compiler/taping/`). The size
of a tape is not known in advance, so a tape cannot be a value that transforms see. `LoopVJP` hides the tapes: the op
takes the loop's arguments, and its own derivatives and batching rule are written with the loop's rules.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np

from wengert.core.cotangent_types import Cotangent, MaskedCotangent, Pullback
from wengert.core.dtypes import bool_, compute_dtype
from wengert.core.ir.program import apply_op
from wengert.core.op import MultiOp
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.control.control_flow_op import evaluate_compiled, walk_ops
from wengert.interpreters.control.custom import Custom
from wengert.interpreters.control.flat_transforms import (
    CotangentLayout,
    instantiate_zeros,
    jvp_flat,
    unflatten_cotangents,
    vmap_flat,
)
from wengert.interpreters.control.masks import flatten_groups, to_group
from wengert.interpreters.recording import vjp_flat
from wengert.ops.broadcasting import broadcast
from wengert.ops.cotangents import to_dense
from wengert.ops.pointwise import cast, mask_cotangent, widen_half
from wengert.utils.lists import compress_list, expand_list, not_none, split_list

if TYPE_CHECKING:
    from wengert.interpreters.control.loop_op import LoopOp


@dataclasses.dataclass(eq=False)
class LoopVJP(MultiOp):
    """Computes the cotangents of a loop's arguments, from those arguments and the cotangents of the loop's results.

    Attributes:
        loop: The loop.
        wanted: For each argument of the loop, whether it gets a cotangent.
        layout: For each result of the loop, the number of arrays in its cotangent: 0 for None, 1 if it is dense, and 2
            if it has a mask. These arrays follow the loop's arguments in this op's arguments.
        with_masks: For each argument of the loop, whether its cotangent is followed by a mask among the results.
    """

    loop: LoopOp
    wanted: tuple[bool, ...]
    layout: CotangentLayout
    with_masks: tuple[bool, ...]
    may_hold_sizes = True

    def __post_init__(self) -> None:
        self.has_effects = self.loop.has_effects

    @property
    def name(self) -> str:
        return f"{self.loop.name}_vjp"

    def describe(self) -> str:
        return f"vjp of {self.loop.describe()}"

    @property
    def result_layout(self) -> CotangentLayout:
        return tuple(
            is_wanted * (1 + has_mask) for is_wanted, has_mask in zip(self.wanted, self.with_masks, strict=True)
        )

    @property
    def _is_value(self) -> list[bool]:
        """For each result, whether it is the value of a cotangent, as opposed to its mask."""
        return [position == 0 for count in self.result_layout for position in range(count)]

    def _split(self, args: Sequence[Value]) -> tuple[list[Value], list[Cotangent | None]]:
        """Return the loop's arguments, and the cotangents of its results."""
        primals, arrays = split_list(args, len(self.wanted))
        return primals, unflatten_cotangents(self.layout, arrays)

    def _flatten(self, cotangents: Sequence[Cotangent | None], primals: Sequence[Value]) -> list[Value]:
        """Return the op's results, given one cotangent for each wanted argument."""
        with_masks = compress_list(self.with_masks, self.wanted)
        return flatten_groups(map(to_group, cotangents, map(type_of, compress_list(primals, self.wanted)), with_masks))

    def apply_pullback(self, pullback: Pullback, args: Sequence[Value]) -> list[Value]:
        """Return the op's results, computed with a `pullback` of the loop."""
        primals, cotangents = self._split(args)
        return self._flatten(compress_list(pullback(cotangents, self.with_masks), self.wanted), primals)

    def _by_steps(self, args: Sequence[Value]) -> list[Value]:
        _, pullback = self.loop.linearize_by_steps(args[: len(self.wanted)], self.wanted)
        return self.apply_pullback(pullback, args)

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[Value]:
        is_short = self.loop.is_short(args[: len(self.wanted)])
        return self._by_steps(args) if is_short else evaluate_compiled(self, args)

    def evaluate_op_by_op(self, args: Sequence[np.ndarray]) -> Sequence[Value]:
        return self._by_steps(args)

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        types: list[ArrayType] = []
        for (shape, dtype), count in zip(args, self.result_layout, strict=False):
            types += [ArrayType(shape, compute_dtype(dtype)), ArrayType(shape, bool_)][:count]
        return types

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> list[Value]:
        primals, cotangents = self._split(args)
        loop = partial(self.loop.call_predicated, is_active)
        with_masks = compress_list(self.with_masks, self.wanted)
        return self._flatten(vjp_flat(loop, primals, self.wanted, cotangents, with_masks), primals)

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        """Differentiate the batched loop. Each batch element gets its own copy of the arguments that get cotangents."""
        size = args[batched.index(True)].shape[0]
        in_batched = [is_batched or is_wanted for is_batched, is_wanted in zip(batched, self.wanted, strict=False)]
        needs_axis = [*in_batched, *[True] * sum(self.layout)]
        primals, cotangents = self._split(
            [
                broadcast(x, (size, *x.shape)) if is_needed and not is_batched else x
                for x, is_batched, is_needed in zip(args, batched, needs_axis, strict=True)
            ]
        )
        loop = partial(
            vmap_flat,
            partial(apply_op, self.loop),
            batched=in_batched,
            axis=(axis_name, size),
            out_batched=repeat(True),
        )
        with_masks = compress_list(self.with_masks, self.wanted)
        results = self._flatten(vjp_flat(loop, primals, self.wanted, cotangents, with_masks), primals)
        return results, [True] * len(results)

    def _has_custom_rules(self) -> bool:
        """Return whether the loop has a user's derivative rule, which need not exist in forward mode."""
        return any(isinstance(op, Custom) for op in walk_ops(self.loop.body))

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        """Take the vjp of the loop's jvp, which is the same as the jvp of its vjp because second derivatives commute.

        This op computes `J(x)ᵀ g`, and the loop's jvp maps `(x, x_dot)` to `(y, y_dot)`. Give `y_dot` the cotangent
        `g`, and give `y` the tangent of `g` as its cotangent. Then the cotangent of `x_dot` is this op's result, and
        the cotangent of `x` is the tangent of that result.
        """
        if self._has_custom_rules():
            results, result_tangents = jvp_flat(self._by_steps, args, tangents, self._is_value)
            return results, expand_list(result_tangents, self._is_value)
        primals, cotangents = self._split(args)
        primal_tangents, array_tangents = split_list(tangents, len(primals))
        has_tangent = [t is not None or is_wanted for t, is_wanted in zip(primal_tangents, self.wanted, strict=True)]
        seed_tangents = expand_list(_first_of_each_group(array_tangents, self.layout), map(bool, self.layout))
        tangent_seeds = [
            mask_cotangent(t, g.mask) if t is not None and isinstance(g, MaskedCotangent) else t
            for t, g in zip(seed_tangents, cotangents, strict=True)
        ]

        def loop_jvp(values: list[Value]) -> list[Value]:
            xs, dots = split_list(values, len(primals))
            ys, y_dots = jvp_flat(
                partial(apply_op, self.loop), xs, expand_list(dots, has_tangent), not_none(cotangents)
            )
            return ys + y_dots

        found = vjp_flat(
            loop_jvp,
            primals + instantiate_zeros(primal_tangents, primals, has_tangent),
            [*self.wanted, *compress_list(self.wanted, has_tangent)],
            [*tangent_seeds, *[g for g in cotangents if g is not None]],
            [*[False] * sum(self.wanted), *compress_list(self.with_masks, self.wanted)],
        )
        second_order, first_order = split_list(found, sum(self.wanted))
        dense = [None if g is None else to_dense(g) for g in second_order]
        return self._flatten(first_order, primals), expand_list(dense, self._is_value)

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        return self(*args), self._is_value, partial(self._pullback, list(args), wanted)

    def _pullback(
        self,
        args: Sequence[Value],
        wanted: Sequence[bool],
        cotangents: Sequence[Cotangent | None],
        with_masks: Sequence[bool],
    ) -> list[Cotangent | None]:
        """The op computes `J(x)ᵀ g`. Given its cotangent `u`, differentiate `g · J(x) u`, where `J(x) u` is a jvp."""
        if self._has_custom_rules():
            found = vjp_flat(self._by_steps, args, wanted, cotangents, compress_list(with_masks, wanted))
            return expand_list(found, wanted)
        primals, seeds = self._split(args)
        primals_wanted, arrays_wanted = split_list(wanted, len(primals))
        directions = [
            None if u is None else cast(to_dense(u), x.dtype)
            for u, x in zip(expand_list(compress_list(cotangents, self._is_value), self.wanted), primals, strict=True)
        ]

        def loop_jvp(xs: list[Value]) -> list[Value]:
            return jvp_flat(partial(apply_op, self.loop), xs, directions, not_none(seeds))[1]

        present = [g for g in seeds if g is not None]
        found = vjp_flat(loop_jvp, primals, primals_wanted, present, compress_list(with_masks, primals_wanted))
        array_cotangents: list[Cotangent | None] = [None] * len(arrays_wanted)
        if any(arrays_wanted):
            array_cotangents = []
            for tangent, g in zip(loop_jvp(primals), present, strict=True):
                value = widen_half(tangent)
                array_cotangents += [mask_cotangent(value, g.mask), None] if isinstance(g, MaskedCotangent) else [value]
        return [*expand_list(found, primals_wanted), *array_cotangents]


def _first_of_each_group(arrays: Sequence[Value | None], layout: CotangentLayout) -> list[Value | None]:
    return [group[0] for group in split_list(arrays, *layout) if group]
