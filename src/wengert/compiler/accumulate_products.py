"""Rewrites `total + a @ b` as a matrix product that accumulates into the memory of `total`."""

from collections import Counter
from collections.abc import Iterable

from wengert.core.ir.program import Atom, Equation, Program
from wengert.ops.contraction import AddProduct, Matmul
from wengert.ops.elementwise import add


def accumulate_products(program: Program, owned_inputs: Iterable[Atom] = ()) -> Program:
    """Fuse each addition of a matrix product into that product, if neither term is used anywhere else.

    In `total + a @ b`, `total` is overwritten. So it must be a product itself, or one of the `owned_inputs`, such as
    the carry of a loop.
    """
    use_counts = Counter([*program.outputs, *[var for equation in program.equations for var in equation.reads()]])
    overwritable = set(owned_inputs)
    product_positions: dict[Atom, int] = {}
    equations: dict[int, Equation] = {}
    for position, equation in enumerate(program.equations):
        op, args, results = equation
        if op is add and all(use_counts[x] == 1 and x.type == results[0].type for x in args):
            total, term = sorted(args, key=lambda x: product_positions.get(x, -1))  # `term` is the later product.
            if total in overwritable and term in product_positions:
                product = equations.pop(product_positions[term])
                equation = Equation(AddProduct(), (total, *product.args), results)
        if isinstance(equation.op, Matmul):
            product_positions[results[0]] = position
        if isinstance(equation.op, Matmul | AddProduct):
            overwritable.update(results)
        equations[position] = equation
    return Program(program.inputs, tuple(equations.values()), program.outputs)
