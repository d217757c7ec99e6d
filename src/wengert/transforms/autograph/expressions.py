"""Rewrites the expressions of a function: calls, subscripts, comparisons, `and`, `or`, `not` and `a if c else b`.

An operand that Python may skip becomes a lambda. A call `f(x)` becomes `runtime.callee(f)(x)`, so that the call itself
still happens in the user's stack frame, where tracebacks and warnings look for it.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from wengert.transforms.autograph.liveness import COMPREHENSIONS, SCOPES, assignments, reads
from wengert.transforms.autograph.sites import IS_BOUND, RUNTIME
from wengert.transforms.autograph.source import HIDDEN

Node = TypeVar("Node", bound=ast.AST)

_FOLDS = ("sum", "any", "all")
_TYPE_TESTS = ("type", "isinstance", "hasattr")


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def call_runtime(function: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(load(RUNTIME), function, ast.Load()), list(args), [])


def _lambda(body: ast.expr, parameters: Sequence[str] = ()) -> ast.Lambda:
    arguments = ast.arguments([], [ast.arg(x) for x in parameters], None, [], [], None, [])
    # The hidden parameter marks the lambda's code as a part of the enclosing function.
    arguments.kwonlyargs, arguments.kw_defaults = [ast.arg(HIDDEN)], [ast.Constant(None)]
    return ast.Lambda(arguments, body)


def _can_be_deferred(operands: Sequence[ast.expr]) -> bool:
    """Return whether `operands` can move into a lambda. There, `:=` would assign to a variable of the lambda."""
    return not assignments(operands)


def _is_simple_generator(node: ast.GeneratorExp) -> bool:
    return len(node.generators) == 1 and not node.generators[0].is_async and _can_be_deferred([node])


def _may_be_size(node: ast.expr) -> bool:
    return any(getattr(x, "id", None) == "len" or getattr(x, "attr", None) in ("shape", "size") for x in ast.walk(node))


def check_operator(op: ast.operator | ast.unaryop, *operands: ast.expr) -> ast.expr:
    """Return a call that evaluates the operands of `op` and checks them (see `promotions.py`).

    The operator must then fetch each operand with a call of `next_operand`.
    """
    return call_runtime("check_arithmetic", ast.Constant(type(op).__name__), *operands)


def _checked_index(node: ast.expr) -> ast.expr:
    """Pass the variables and the computed parts of an index through `as_index`."""
    if isinstance(node, ast.Tuple):
        node.elts = list(map(_checked_index, node.elts))
    elif isinstance(node, ast.Slice):
        node.lower, node.upper, node.step = (x and _checked_index(x) for x in (node.lower, node.upper, node.step))
    elif not isinstance(node, ast.Constant | ast.Starred):
        return ast.copy_location(call_runtime("as_index", node), node)
    return node


class ExpressionRewriter(ast.NodeTransformer):
    """Rewrites the expressions in a node. Nested functions stay as they are, and are converted when they are called.

    Args:
        new_site: Registers a conditional expression, and returns an expression for its `Site`.
        first_parameter: The name of the function's `self`, for `super()`.
        maybe_unbound: The variables whose reads must check a flag, because a staged statement may skip the assignment.
    """

    def __init__(
        self, new_site: Callable[[ast.expr], ast.expr], first_parameter: str | None, maybe_unbound: Collection[str]
    ) -> None:
        self._new_site = new_site
        self._first_parameter = first_parameter
        self._maybe_unbound = set(maybe_unbound)

    def rewrite(self, node: Node) -> Node:
        if isinstance(node, SCOPES):
            return node
        outer = self._maybe_unbound
        if isinstance(node, COMPREHENSIONS):
            self._maybe_unbound = outer.difference(assignments(x.target for x in node.generators))
        rewritten: Node = super().visit(node)
        self._maybe_unbound = outer
        return ast.copy_location(rewritten, node)

    visit = rewrite

    def condition(self, node: ast.expr) -> ast.expr:
        """Rewrite an expression of which only the truth matters. Its operands may then have different types."""
        if isinstance(node, ast.BoolOp) and _can_be_deferred(node.values[1:]):
            return ast.copy_location(self._short_circuit(node, list(map(self.condition, node.values))), node)
        operand = call_runtime("comparable", self.rewrite(node)) if _may_be_size(node) else self.rewrite(node)
        return ast.copy_location(call_runtime("truth", operand), node)

    def iterable(self, node: ast.expr) -> ast.expr:
        """Rewrite the iterable of a `for` loop. There, `range`, `enumerate`, `zip` and so on take traced arguments."""
        name = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None
        is_grid = name in ("product", "ndindex")
        if not isinstance(node, ast.Call) or not (isinstance(node.func, ast.Name) or is_grid) or name == "super":
            return self.rewrite(node)
        callee = call_runtime("iterable_callee", self.rewrite(node.func))
        takes_iterables = name in ("enumerate", "zip", "reversed", "product")
        arguments = list(map(self.iterable if takes_iterables else self.rewrite, node.args))
        return ast.copy_location(ast.Call(callee, arguments, list(map(self.rewrite, node.keywords))), node)

    def visit_BinOp(self, node: ast.BinOp | ast.UnaryOp) -> ast.AST:
        """Wrap the operator in the checks of `promotions.py`. It is still applied in the user's stack frame."""
        if not reads(node):
            return node
        fields = ("left", "right") if isinstance(node, ast.BinOp) else ("operand",)
        check = check_operator(node.op, *[self.rewrite(getattr(node, name)) for name in fields])
        vars(node).update({name: call_runtime("next_operand") for name in fields})
        return call_runtime("after_arithmetic", check, node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._maybe_unbound and isinstance(node.ctx, ast.Load):
            check = call_runtime("check_bound", load(IS_BOUND + node.id), ast.Constant(node.id))
            return ast.BoolOp(ast.Or(), [check, node])  # The check returns None.
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if ast.unparse(node) == "super()" and self._first_parameter:  # A nested function has no `self` of its own.
            return ast.Call(node.func, [load("__class__"), load(self._first_parameter)], [])
        name, first = getattr(node.func, "id", None), node.args[0] if node.args else None
        if name in _FOLDS and isinstance(first, ast.GeneratorExp) and _is_simple_generator(first):
            node.args = [self._generator(load(name), first), *map(self.rewrite, node.args[1:])]
            node.func, node.keywords = self.rewrite(node.func), list(map(self.rewrite, node.keywords))
        else:
            self.generic_visit(node)
        if name in _TYPE_TESTS and first is not None and not isinstance(first, ast.Starred):
            node.args[0] = call_runtime("operand_for_type_test", load(name), node.args[0])
        node.func = ast.copy_location(call_runtime("callee", node.func), node.func)
        return node

    def _generator(self, consumer: ast.expr, node: ast.GeneratorExp) -> ast.expr:
        """Split a generator expression into its iterable, and functions for its element and its filter."""
        (clause,), item = node.generators, HIDDEN + "item"
        iterable, outer = self.iterable(clause.iter), self._maybe_unbound
        self._maybe_unbound = outer.difference(assignments([clause.target]))
        test = ast.copy_location(ast.BoolOp(ast.And(), clause.ifs), node) if clause.ifs else None
        parts = [self.rewrite(node.elt), self.condition(test) if test else ast.Constant(True)]
        self._maybe_unbound = outer
        # `[part for target in [item]][0]` binds the target, which may be a tuple.
        binding = ast.comprehension(clause.target, ast.List([load(item)], ast.Load()), [], 0)
        bound = [ast.Subscript(ast.ListComp(part, [binding]), ast.Constant(0), ast.Load()) for part in parts]
        return ast.copy_location(
            call_runtime("generator", consumer, iterable, *[_lambda(x, [item]) for x in bound]), node
        )

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        has_variable_index = any(isinstance(x, ast.Name) for x in ast.walk(node.slice))
        self.generic_visit(node)
        node.slice = _checked_index(node.slice)
        if has_variable_index and isinstance(node.ctx, ast.Load):
            node.value = ast.copy_location(call_runtime("indexable", node.value), node.value)
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        self.generic_visit(node)
        if node.conversion != -1:  # `!r` and `!s` would show a traced number as a tensor.
            node.value = ast.copy_location(call_runtime("as_python", node.value), node.value)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return call_runtime("negate", self.condition(node.operand))
        return self.visit_BinOp(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not _can_be_deferred(node.values[1:]):
            return self.generic_visit(node)
        return self._short_circuit(node, list(map(self.rewrite, node.values)))

    def _short_circuit(self, node: ast.BoolOp, operands: list[ast.expr]) -> ast.expr:
        *firsts, result = operands
        function = "both" if isinstance(node.op, ast.And) else "either"
        for operand in reversed(firsts):
            result = call_runtime(function, self._new_site(node), operand, _lambda(result))
        return result

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not _can_be_deferred([node.body, node.orelse]):
            return self.generic_visit(node)
        branches = [_lambda(self.rewrite(x)) for x in (node.body, node.orelse)]
        return call_runtime("choose", self._new_site(node), self.condition(node.test), *branches)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        operands = [
            call_runtime("comparable", self.rewrite(x)) if _may_be_size(x) else self.rewrite(x)
            for x in [node.left, *node.comparators]
        ]
        node.left, *node.comparators = operands
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.In | ast.NotIn):
            found = call_runtime("contains", *operands)
            return found if isinstance(node.ops[0], ast.In) else call_runtime("negate", found)
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.Is | ast.IsNot):
            other = node.comparators[0]
            if not isinstance(other, ast.Constant) or isinstance(other.value, bool):
                same = call_runtime("is_same", node.left, other)
                return same if isinstance(node.ops[0], ast.Is) else ast.UnaryOp(ast.Not(), same)
        if len(node.ops) == 1 or not _can_be_deferred(node.comparators[1:]):
            return node
        return self._chain(node, node.left, 0)

    def _chain(self, node: ast.Compare, left: ast.expr, position: int) -> ast.expr:
        """Rewrite `a < b < c` as `(lambda x, y: x < y and y < c)(a, b)`, which evaluates each operand once."""
        op, right = node.ops[position], node.comparators[position]
        if position == len(node.ops) - 1:
            return ast.Compare(left, [op], [right])
        x, y = f"{HIDDEN}left{position}", f"{HIDDEN}right{position}"
        rest = _lambda(self._chain(node, load(y), position + 1))
        both = call_runtime("both", self._new_site(node), ast.Compare(load(x), [op], [load(y)]), rest)
        return ast.Call(_lambda(both, [x, y]), [left, right], [])
