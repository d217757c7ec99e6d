"""Has a matrix product add to what it would be added to, where that memory is not needed afterwards."""

from collections import Counter

from wengert.core.ir.program import Atom, Equation, Program
from wengert.ops.contraction import AddProduct, Matmul
from wengert.ops.elementwise import add


def accumulate(program: Program, carried: int = 0) -> Program:
    """The first `carried` inputs are the carry of a loop, which may be overwritten."""
    uses = Counter([*program.outputs, *[atom for equation in program.equations for atom in equation.args]])
    spare: set[Atom] = set(program.inputs[:carried])
    products: dict[Atom, int] = {}  # each with its position
    lines: dict[int, Equation] = {}
    for position, line in enumerate(program.equations):
        if line.op is add and all(uses[x] == 1 and x.type == line.results[0].type for x in line.args):
            total, term = sorted(line.args, key=lambda x: products.get(x, -1))
            if total in spare and term in products:
                line = Equation(AddProduct(), (total, *lines.pop(products[term]).args), line.results)
        if isinstance(line.op, Matmul):
            products[line.results[0]] = position
        if isinstance(line.op, Matmul | AddProduct):
            spare.update(line.results)
        lines[position] = line
    return Program(program.inputs, tuple(lines.values()), program.outputs)
