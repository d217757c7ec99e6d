"""The family of operations that run on the host, in LAPACK or an FFT library, also from compiled code."""

from collections.abc import Hashable, Sequence

from wengert.core.cotangent_types import Cotangent
from wengert.core.op import MultiOp, no_fp_warnings
from wengert.core.values import Value
from wengert.ops.broadcasting import broadcast_batch_axis


class Routine(MultiOp):
    """Works on the last axes of arguments that share their leading ones.

    It states its tangents, and reverse mode transposes those. A routine that tangents are themselves computed with
    states its cotangents too.
    """

    __slots__ = ()

    def tangents(
        self, args: Sequence[Value], results: Sequence[Value], given: Sequence[Value | None]
    ) -> list[Value | None]:
        raise NotImplementedError

    def cotangents(self, args: Sequence[Value], results: Sequence[Value], g: Cotangent) -> Sequence[Cotangent] | None:
        """For each argument of a routine with one result."""
        return None

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        results = self(*args)
        return results, no_fp_warnings().run(self.tangents, args, results, tangents)

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        results = self(*broadcast_batch_axis(args, batched))
        return results, [True] * len(results)
