"""Finds out how each variable of a program is used, so that lowering can choose between inlining and storing it.

Lowering inlines an elementwise op into the kernels that use its result. That saves memory traffic, but repeats work
if there are several such kernels, or if one of them broadcasts the result. To see that coming, this analysis walks
backward and tracks each variable's use sites. A use site is a kernel together with the way that the variable is
indexed there, so two uses with the same site share one evaluation.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from wengert.core.dtypes import bool_
from wengert.core.ir.analysis import last_uses
from wengert.core.ir.program import Atom, Program, Var, variables_in
from wengert.core.sizes.numbers import estimate
from wengert.core.values import ArrayType
from wengert.ops.broadcasting import Broadcast, Reduction
from wengert.ops.contraction import AddProduct, Bilinear
from wengert.ops.convolution import FoldedMatmul, Windows
from wengert.ops.dynamic_slicing import DynamicSlice
from wengert.ops.effects import Effect
from wengert.ops.gathering import Gather
from wengert.ops.ordering import Iota
from wengert.ops.pointwise import Elementwise
from wengert.ops.routine import Routine
from wengert.ops.shaping import Reshape, Transpose
from wengert.ops.slicing import Assemble, Slice

_MAX_USE_SITES = 8  # A variable with more use sites counts as recomputed, because inlining it would bloat the code.


@dataclass(frozen=True)
class Demand:
    """What the users of each variable need from it.

    Attributes:
        stored: The variables that some user needs in memory.
        recomputed: The variables whose elements would be computed more than once if every user inlined them.
        last_use: The position of the last equation that reads each variable. Outputs are read after all equations.
        operands: The variables that some equation reads.
    """

    stored: set[Atom]
    recomputed: set[Atom]
    last_use: dict[Atom, int]
    operands: set[Atom]


def analyze_demand(program: Program) -> Demand:
    """Return what the users of each variable of `program` need from it."""
    contiguous: set[Atom] = set(program.outputs)  # Needed in memory, in row-major order.
    strided: set[Atom] = set()  # Needed in memory, with any strides.
    recomputed: set[Atom] = set()
    # For each variable, its use sites and the number of elements that each of them evaluates.
    use_sites: dict[Atom, dict[Hashable, int]] = defaultdict(dict)
    kernel_numbers: dict[Hashable, int] = {}
    for equation in reversed(program.equations):
        op, args = equation.op, equation.reads()
        result = equation.results[0] if equation.results else Var(ArrayType((), bool_))  # A push has no result.
        is_slice = isinstance(op, Slice | DynamicSlice)
        is_view = is_slice or isinstance(op, Reshape | Transpose | Broadcast)
        if isinstance(op, Reshape) and result in contiguous:
            contiguous.update(args)
        if is_view and result in strided and not is_slice:
            strided.update(args)
        if isinstance(op, Bilinear | AddProduct | Routine | Effect | Windows | FoldedMatmul):
            strided.update(args)
        if isinstance(op, Gather):  # Only the indexed array must be in memory. The indices can be inlined.
            strided.update(variables_in(equation.args[:1]))

        result_sites = use_sites.pop(result, {})
        # A view computes nothing.
        repeats_work = not is_view and estimate(sum(result_sites.values())) > estimate(result.type.size)
        if repeats_work or len(result_sites) > _MAX_USE_SITES:
            recomputed.add(result)

        if isinstance(op, Reduction | Assemble):
            # Equal reductions with the same use sites will be fused into one kernel, so they count as one site of
            # their arguments. `Assemble` is treated alike because it joins the parts of a two-stage reduction.
            for position, arg in enumerate(args):
                kernel = op, position, arg.type, frozenset(result_sites)
                site_number = kernel_numbers.setdefault(kernel, len(kernel_numbers))
                use_sites[arg][site_number] = arg.type.size
        elif is_view or isinstance(op, Elementwise | Gather | Windows):
            # The op is inlined, so its arguments are evaluated wherever its result is.
            if result in recomputed or result in contiguous or result in strided:
                result_sites = {result: result.type.size}  # The result is expected to get a kernel of its own.
            for arg in args:
                for site, count in result_sites.items():
                    # A view indexes its argument in a new way, which makes a different site.
                    arg_site = (site, op, result.type.shape, equation.args[1:]) if is_view else site
                    use_sites[arg][arg_site] = count
        elif not isinstance(op, Iota):  # `Iota` never evaluates its argument.
            for arg in args:
                use_sites[arg][result, arg] = arg.type.size  # The op has a kernel of its own.
    uses: list[Sequence[Atom]] = [equation.reads() for equation in program.equations]
    return Demand(contiguous | strided, recomputed, last_uses([*uses, program.outputs]), set().union(*uses))
