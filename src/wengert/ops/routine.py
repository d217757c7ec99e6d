"""The base class of the ops that call LAPACK or an FFT library on the host.

Compiled code calls them too, except for the routines on small matrices that `compiler/small_linalg.py` inlines.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from wengert.core.cotangent_types import Cotangent
from wengert.core.op import MultiOp, no_fp_warnings
from wengert.core.values import Value
from wengert.ops.broadcasting import broadcast_batch_axis


class Routine(MultiOp):
    """A library call that works on the last axes of its arguments. The leading axes are batch axes, shared by all.

    A subclass implements `tangents`, and reverse mode is derived by transposing that rule. A routine that is itself
    applied to tangents, such as a linear solve or an FFT, must also implement `cotangents`, or transposing would
    recurse forever.
    """

    __slots__ = ()

    def tangents(
        self, args: Sequence[Value], results: Sequence[Value], tangents: Sequence[Value | None]
    ) -> list[Value | None]:
        """Return the tangents of `results`, given the `tangents` of `args`. None stands for a zero tangent."""
        raise NotImplementedError

    def cotangents(self, args: Sequence[Value], results: Sequence[Value], g: Cotangent) -> Sequence[Cotangent] | None:
        """Return each argument's cotangent, given the cotangent `g` of the only result, or None to use `tangents`."""
        return None

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        results = self(*args)
        return results, no_fp_warnings().run(self.tangents, args, results, tangents)

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        results = self(*broadcast_batch_axis(args, batched))
        return results, [True] * len(results)
