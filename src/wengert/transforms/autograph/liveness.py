"""Finds the variables that a piece of a function reads, assigns and leaves *live*. A live variable may be read later.

Only live variables become the carry of a loop or the results of a branch. A temporary may thus have any type or shape.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence

from wengert.transforms.autograph.sites import BREAK, CONTINUE, RETURN

Names = frozenset[str]
Targets = Mapping[int, Names]  # For each exit (`break`, `continue`, `return`), the variables live where it leads.

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_LEAVES = (ast.Name, ast.Constant, *SCOPES)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.While)
TRIES = (ast.Try, ast.TryStar)
EXIT_CODES: dict[type, int] = {ast.Continue: CONTINUE, ast.Break: BREAK, ast.Return: RETURN}


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield `nodes` and their descendants, without the insides of functions and classes."""
    pending = list(nodes)[::-1]
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):  # Its target belongs to the comprehension's own scope.
            pending += [*node.ifs, node.iter]
        elif not isinstance(node, _LEAVES):
            pending += list(ast.iter_child_nodes(node))[::-1]


def _bound_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    # Definitions, exception handlers and patterns bind a `name`, and the pattern `{**rest}` binds `rest`.
    name = getattr(node, "name", None) or getattr(node, "rest", None)
    return name if isinstance(name, str) else None


def assignments(nodes: Iterable[ast.AST]) -> list[str]:
    """Return the variable of each assignment or deletion in `nodes`."""
    return list(filter(None, map(_bound_name, walk_scope(nodes))))


def reads(node: ast.AST | None) -> Names:
    """Return the variables that `node` may read. For a nested function, these are all names that it mentions."""
    if node is None:
        return frozenset()
    if isinstance(node, ast.Name):
        return frozenset() if isinstance(node.ctx, ast.Store) else frozenset([node.id])
    if isinstance(node, ast.Nonlocal):
        return frozenset(node.names)
    names = Names().union(*map(reads, ast.iter_child_nodes(node)))
    if isinstance(node, COMPREHENSIONS):
        return names.difference(assignments(x.target for x in node.generators)) | reads(node.generators[0].iter)
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        return names | {node.target.id}
    return names


def captured_variables(body: Sequence[ast.stmt]) -> Names:
    """Return the names that nested functions and generators may read. Such a read may happen at any later time."""
    nodes = list(walk_scope(body))
    calls = [x for x in nodes if isinstance(x, ast.Call) and isinstance(x.func, ast.Name)]
    consumed = [x for call in calls if ast.unparse(call.func) in _CONSUMERS for x in call.args]
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            own = {x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg)}
            if isinstance(node, ast.FunctionDef):
                own |= set(assignments(node.body)) - declared(node.body, ast.Nonlocal)
            names |= reads(node) - own
        elif isinstance(node, (*SCOPES, ast.GeneratorExp)) and node not in consumed:
            names |= reads(node)
    return frozenset(names)


_CONSUMERS = ("sum", "min", "max", "any", "all", "list", "tuple", "sorted")  # These exhaust a generator at once.


def declared(body: Sequence[ast.stmt], kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    return {name for node in walk_scope(body) if isinstance(node, kind) for name in node.names}


def blocks_of(node: ast.stmt) -> list[list[ast.stmt]]:
    """Return the lists of statements that are directly inside `node`, unless it defines a function or a class."""
    parts = [] if isinstance(node, SCOPES) else [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    return [getattr(x, name) for x in parts for name in ("body", "orelse", "finalbody") if hasattr(x, name)]


def exits(statements: Sequence[ast.stmt]) -> set[int]:
    """Return the codes of the `break`, `continue` and `return` statements that may leave `statements`."""
    found: set[int] = set()
    for node in statements:
        if type(node) in EXIT_CODES:
            found.add(EXIT_CODES[type(node)])
        elif isinstance(node, LOOPS):
            found |= (exits(node.body) & {RETURN}) | exits(node.orelse)
        else:
            found = found.union(*map(exits, blocks_of(node)))
    return found


def always_exits(statements: Sequence[ast.stmt]) -> bool:
    """Return whether control cannot reach the end of `statements`."""
    return any(
        isinstance(node, (*EXIT_CODES, ast.Raise))
        or (isinstance(node, ast.If) and always_exits(node.body) and always_exits(node.orelse))
        or (is_endless(node) and BREAK not in exits(blocks_of(node)[0]))
        for node in statements
    )


def is_endless(node: ast.stmt) -> bool:
    return isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and bool(node.test.value)


class Liveness:
    """The live variables around each statement of a function.

    Attributes:
        at_entry: The variables that are live when the function starts. A local among them may be read while unbound.
        before: By statement, the variables that are live before it.
        after: By statement, the variables that are live if it ends normally.
        targets: By statement, the variables that are live after a `break`, `continue` or `return` that leaves it.
        in_step: By loop, the variables that are live at the start of a step.
        between_steps: By loop, the variables that are live before the loop decides whether to take another step.
    """

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.before: dict[ast.stmt, Names] = {}
        self.after: dict[ast.stmt, Names] = {}
        self.targets: dict[ast.stmt, Targets] = {}
        self.in_step: dict[ast.stmt, Names] = {}
        self.between_steps: dict[ast.stmt, Names] = {}
        self._on_error = Names()  # The variables that the enclosing `try` statements read after an exception.
        self.at_entry = self._block(body, Names(), {RETURN: Names()})

    def _block(self, statements: Sequence[ast.stmt], live: Names, targets: Targets) -> Names:
        for node in reversed(statements):
            self.after[node], self.targets[node] = live | self._on_error, targets
            live = self.before[node] = self._statement(node, live, targets) | self._on_error
        return live

    def _statement(self, node: ast.stmt, live: Names, targets: Targets) -> Names:
        if type(node) in EXIT_CODES:
            return targets[EXIT_CODES[type(node)]] | reads(node)
        if isinstance(node, ast.Raise):
            return reads(node)
        if isinstance(node, ast.If):
            branches = self._block(node.body, live, targets) | self._block(node.orelse, live, targets)
            return _before_expression(node.test, branches)
        if isinstance(node, LOOPS):
            return self._loop(node, live, targets)
        if isinstance(node, ast.With):
            # A context manager that swallows an exception skips the rest of the body.
            inside = self._block(node.body, live, targets) | live
            bound = assignments(x.optional_vars for x in node.items if x.optional_vars)
            return inside.difference(bound).union(*map(reads, node.items))
        if isinstance(node, (*TRIES, ast.Match)):
            return self._unstructured(node, live, targets)
        if isinstance(node, ast.AnnAssign) and node.value is None:
            return live
        return _before_expression(node, live)

    def _loop(self, node: ast.For | ast.While, live: Names, targets: Targets) -> Names:
        at_end = Names() if is_endless(node) else self._block(node.orelse, live, targets)
        head = self.between_steps.get(node, Names())  # An enclosing loop's earlier passes give a lower bound.
        while True:
            step = self._block(node.body, head, {**targets, CONTINUE: head, BREAK: live})
            if isinstance(node, ast.For):
                step = _before_expression(node.target, step)
            new_head = step | at_end if isinstance(node, ast.For) else _before_expression(node.test, step | at_end)
            if new_head <= head:
                break
            head |= new_head
        self.in_step[node], self.between_steps[node] = step, head
        return _before_expression(node.iter, head) if isinstance(node, ast.For) else head

    def _unstructured(self, node: ast.stmt, live: Names, targets: Targets) -> Names:
        """Analyze a `try` or `match`, whose blocks may be left at any point. Every variable it reads stays live."""
        outer = self._on_error
        live = self._on_error = outer.union(live, reads(node), *[targets[code] for code in exits([node])])
        for block in blocks_of(node):
            self._block(block, live, targets)
        self._on_error = outer
        return live


def _before_expression(node: ast.AST, live: Names) -> Names:
    """Return the variables that are live before an expression or a simple statement.

    The target of a `:=` stays live, because short-circuiting may skip the assignment.
    """
    optional = assignments(x.target for x in walk_scope([node]) if isinstance(x, ast.NamedExpr))
    return (live - (set(assignments([node])) - set(optional))) | reads(node)
