"""Finds, before anything is lowered, how each variable of a program is going to be used."""

from collections import defaultdict
from collections.abc import Hashable

from wengert.core.ir.program import Atom, Program
from wengert.ops.broadcasting import Broadcast, Reduction
from wengert.ops.contraction import AddProduct, Bilinear
from wengert.ops.convolution import Folded, Windows
from wengert.ops.effects import Effect
from wengert.ops.gathering import Gather
from wengert.ops.ordering import Count
from wengert.ops.pointwise import Elementwise
from wengert.ops.routine import Routine
from wengert.ops.shaping import Reshape, Transpose
from wengert.ops.slicing import Assemble, Slice

_MOST_PLACES = 8  # in which one expression is inlined


class Demand:
    """What the users of each variable need.

    Attributes:
        stored: Variables that some user needs in memory.
        repeated: Variables whose elements would be computed more than once if every user inlined them.
        last_use: The position of the last equation that names each variable. The outputs come after all.
    """

    def __init__(self, program: Program) -> None:
        self.stored: set[Atom] = set(program.outputs)
        self.repeated: set[Atom] = set()
        strided: set[Atom] = set()  # needed in memory, but in any layout
        # For each variable, the places (a kernel, and the way it is indexed there) and the evaluations in each.
        places: dict[Atom, dict[Hashable, int]] = defaultdict(dict)
        siblings: dict[Hashable, int] = {}
        for op, args, (result, *_) in reversed(program.equations):
            moves = isinstance(op, Reshape | Transpose | Slice | Broadcast)
            if isinstance(op, Reshape) and result in self.stored:
                self.stored.update(args)
            if moves and result in strided and not isinstance(op, Slice):
                strided.update(args)
            if isinstance(op, Bilinear | AddProduct | Routine | Effect | Gather | Windows | Folded):
                strided.update(args[:1] if isinstance(op, Gather) else args)
            here, size = places.pop(result, {}), result.type.size
            if len(here) > _MOST_PLACES or (sum(here.values()) > size and not moves):
                self.repeated.add(result)
            inlined = moves or isinstance(op, Elementwise | Gather | Count | Windows)
            if isinstance(op, Reduction | Assemble):
                # Equal reductions with the same consumers share one kernel, so count their argument once. The parts
                # of a long reduction are joined first.
                for position, arg in enumerate(args):
                    key = op, position, arg.type, frozenset(here)
                    places[arg][siblings.setdefault(key, len(siblings))] = arg.type.size
                continue
            if not inlined or result in self.repeated or result in self.stored or result in strided:
                here = {result: size}
            for arg in () if isinstance(op, Count) else args:
                for place, count in here.items():
                    if not inlined:
                        places[arg][place, arg] = arg.type.size
                    else:
                        places[arg][(place, op, result.type.shape) if moves else place] = count
        self.stored |= strided
        named = [*[equation.args for equation in program.equations], program.outputs]
        self.last_use = {atom: position for position, atoms in enumerate(named) for atom in atoms}
