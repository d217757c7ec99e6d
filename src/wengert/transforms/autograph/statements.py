"""Rewrites the statements of a function, so that the runtime decides how each loop and `if` statement runs.

Each block becomes a nested function that declares its variables `nonlocal`. The runtime reads and replaces those
variables through the function's closure. For example, `for i in range(n): total += x[i]` becomes roughly

    def step(item):
        nonlocal i, total
        i = item
        total += x[i]
    runtime.run_for(site, runtime.iterable_callee(range)(n), step)
"""

from __future__ import annotations

import ast
import copy
from collections import Counter
from collections.abc import Iterable, Sequence

from wengert.transforms.autograph import liveness
from wengert.transforms.autograph.expressions import ExpressionRewriter, call_runtime, check_operator, load
from wengert.transforms.autograph.liveness import LOOPS, TRIES, Liveness, Names, always_exits, exits, walk_scope
from wengert.transforms.autograph.sites import BREAK, CONTINUE, EXIT, IS_BOUND, RESULT, RETURN, RUNNING, SITES, Site
from wengert.transforms.autograph.source import HIDDEN, UnconvertibleError, function_node, parameters_of

_MAX_TINY_STEPS = 4
_MAX_TINY_NODES = 150  # The size of the syntax tree of a few lines.
_FRAME_READERS = ("locals()", "vars()", "dir()")


def _assign(name: str, value: ast.expr | int | None) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value if isinstance(value, ast.expr) else ast.Constant(value))


def _end_break(codes: set[int]) -> ast.stmt:
    """Return the statement that follows a loop with these exits. It resets `EXIT` unless a `return` is pending."""
    return _assign(EXIT, call_runtime("after_loop", load(EXIT)) if RETURN in codes else RUNNING)


def _located(statements: list[ast.stmt], origin: ast.stmt) -> list[ast.stmt]:
    """Give the generated `statements` the first line of `origin`, which is the line that a traceback should show."""
    header = getattr(origin, "test", None) or getattr(origin, "iter", None) or origin
    for node in statements:
        node.lineno, node.col_offset = origin.lineno, origin.col_offset
        node.end_lineno, node.end_col_offset = header.end_lineno, header.end_col_offset
    return statements


def _check_convertible(body: Sequence[ast.stmt]) -> None:
    for node in walk_scope(body):
        if isinstance(node, ast.Yield | ast.YieldFrom):
            raise UnconvertibleError("it is a generator")
        if isinstance(node, TRIES) and any(type(x) in liveness.EXIT_CODES for x in walk_scope(node.finalbody)):
            raise UnconvertibleError("it has `break`, `continue` or `return` in a `finally` block")
        is_call_by_name = isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
        if is_call_by_name and ((text := ast.unparse(node)) in _FRAME_READERS or text.startswith(("eval(", "exec("))):
            raise UnconvertibleError(f"it calls {text.partition('(')[0]}(), which reads variables by their names")


def _simplify(statements: list[ast.stmt]) -> None:
    """Drop unreachable statements, and turn `assert` into `if`.

    Also turn `if c: continue; rest` into `if c: continue; else: rest`, which needs no second branch to skip `rest`.
    """
    for position, node in enumerate(statements):
        if isinstance(node, ast.Assert):
            error = ast.Call(load("AssertionError"), [node.msg] if node.msg else [], [])
            check = ast.If(node.test, [], [ast.copy_location(ast.Raise(error, None), node)])
            node = statements[position] = ast.copy_location(check if __debug__ else ast.Pass(), node)
        if always_exits([node]):
            del statements[position + 1 :]
        elif isinstance(node, ast.If) and exits([node]) and (always_exits(node.body) or always_exits(node.orelse)):
            (node.orelse if always_exits(node.body) else node.body).extend(statements[position + 1 :])
            del statements[position + 1 :]
        for block in liveness.blocks_of(node):
            _simplify(block)


def _is_tiny(node: ast.For | ast.While) -> bool:
    """Return whether the loop is so short that unrolling it is simpler than staging it."""
    if not (isinstance(node, ast.For) and isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func) == "range"):
        return False
    try:
        steps = len(range(*map(ast.literal_eval, node.iter.args)))
    except (ValueError, TypeError, OverflowError):
        return False
    nodes = list(walk_scope(node.body))
    is_straight = not exits(node.body) and not any(isinstance(x, LOOPS) for x in nodes)
    return steps <= _MAX_TINY_STEPS and len(nodes) <= _MAX_TINY_NODES and is_straight


class FunctionRewriter:
    """Rewrites the body of `function` in place.

    Attributes:
        sites: The sites, which the rewritten code expects in its variable `SITES`.
    """

    def __init__(self, function: ast.FunctionDef, class_name: str | None, file: str) -> None:
        body = function.body
        _check_convertible(body)
        self.sites: list[Site] = []
        self._class_name, self._file = class_name, file
        self._globals, self._nonlocals = liveness.declared(body, ast.Global), liveness.declared(body, ast.Nonlocal)
        parameters = [x.arg for x in parameters_of(function)]
        self._locals = {*parameters, *liveness.assignments(body)} - self._globals - self._nonlocals
        self._captured = liveness.captured_variables(body)
        nested_declarations = [x for x in ast.walk(function) if isinstance(x, ast.Nonlocal)]
        self._assigned_by_calls = self._locals & {name for x in nested_declarations for name in x.names}

        body.append(ast.copy_location(ast.Return(None), body[-1]))
        _simplify(body)
        self._liveness = Liveness(body)
        self._maybe_unbound = self._find_maybe_unbound(body, parameters)
        first_parameter = parameters[0] if parameters and class_name else None
        self._expressions = ExpressionRewriter(self._expression_site, first_parameter, self._maybe_unbound)

        # A bare annotation makes a variable local, so that blocks can declare it `nonlocal`, and leaves it unbound.
        names = sorted({*self._locals, RESULT}.difference(parameters))
        prologue: list[ast.stmt] = [ast.AnnAssign(ast.Name(x, ast.Store()), ast.Constant(0), None, 1) for x in names]
        prologue += [_assign(EXIT, RUNNING), *[_assign(IS_BOUND + x, False) for x in sorted(self._maybe_unbound)]]
        epilogue = _located([ast.Return(load(RESULT))], body[-1])
        function.body = [*self._declarations([]), *prologue, *self._block(body), *epilogue]

    def _find_maybe_unbound(self, body: Sequence[ast.stmt], parameters: Sequence[str]) -> set[str]:
        """Return the variables that may be read while unbound, among those that only `=`, `+=` or `for` assign to."""
        nodes = list(walk_scope(body))
        targets = [x for node in nodes if isinstance(node, ast.Assign) for x in node.targets]
        targets += [node.target for node in nodes if isinstance(node, ast.For | ast.AugAssign | ast.AnnAssign)]
        bound_otherwise = Counter(liveness.assignments(body)) - Counter(liveness.assignments(targets))
        return (self._locals & self._liveness.at_entry).difference(parameters, bound_otherwise, self._captured)

    # Sites

    def _mangled(self, names: Iterable[str]) -> list[str]:
        """Return the names that the compiler gives these variables. In a class `C`, `__x` becomes `_C__x`."""
        owner = (self._class_name or "").lstrip("_")
        return [f"_{owner}{x}" if owner and x.startswith("__") and not x.endswith("__") else x for x in names]

    def _register(self, site: Site) -> ast.expr:
        self.sites.append(site)
        return ast.Subscript(load(SITES), ast.Constant(len(self.sites) - 1), ast.Load())

    def _expression_site(self, node: ast.expr) -> ast.expr:
        return self._register(Site("condition", self._file, node.lineno))

    def _live(self, names: Names, *hidden: str) -> Names:
        flags = [IS_BOUND + x for x in names & self._maybe_unbound]
        return frozenset(self._mangled([*names, *self._captured, *flags, *hidden]))

    def _assigned(self, nodes: Sequence[ast.AST]) -> list[str]:
        """Return the local variables that `nodes` may rebind, including the hidden ones."""
        names, kinds = self._locals.intersection(liveness.assignments(nodes)), set(map(type, walk_scope(nodes)))
        if ast.Call in kinds:
            names |= self._assigned_by_calls
        hidden = [EXIT] * bool(kinds & liveness.EXIT_CODES.keys()) + [RESULT] * (ast.Return in kinds)
        return [*sorted(names), *[IS_BOUND + x for x in sorted(names & self._maybe_unbound)], *hidden]

    def _site(
        self, node: ast.stmt, inside: Sequence[ast.AST], before: Names, after: dict[int, Names], **fields: object
    ) -> ast.expr:
        """Register the site of `node`. `inside` is the code in its blocks, and `before` and `after` are live names."""
        has_exits = len(after) > 1
        site = Site("loop" if "live_in_step" in fields else "branch", self._file, node.lineno)
        site.assigned = tuple(self._mangled(self._assigned(inside)))
        site.live_before = self._live(before, EXIT, RESULT)
        site.live_after = {
            code: self._live(names, *[EXIT] * has_exits, *[RESULT] * (code == RETURN)) for code, names in after.items()
        }
        vars(site).update(fields)
        return self._register(site)

    def _live_after(self, node: ast.stmt, codes: Iterable[int], at_end: Names) -> dict[int, Names]:
        return {RUNNING: at_end} | {code: self._liveness.targets[node][code] for code in codes}

    # Blocks

    def _declarations(self, variables: Sequence[str]) -> list[ast.stmt]:
        nonlocals = [*variables, *sorted(self._nonlocals)]
        declarations: list[ast.Global | ast.Nonlocal] = [ast.Global(sorted(self._globals)), ast.Nonlocal(nonlocals)]
        return [x for x in declarations if x.names]

    def _function(
        self, name: str, inside: Sequence[ast.AST], body: list[ast.stmt], *parameters: str
    ) -> ast.FunctionDef:
        """Return a block of a statement as a function. Its closure has every variable that `inside` assigns."""
        declarations = self._declarations(list(dict.fromkeys([*self._assigned(inside), EXIT])))
        return function_node(HIDDEN + name, [*declarations, *body], parameters)

    def _block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        rewritten: list[ast.stmt] = []
        for position, node in enumerate(statements):
            rewritten += self._statement(node)
            if (codes := exits([node])) and (rest := statements[position + 1 :]):
                return rewritten + self._unless_exited(rest, codes)
        return rewritten

    def _unless_exited(self, statements: Sequence[ast.stmt], codes: set[int]) -> list[ast.stmt]:
        """Rewrite `statements`, which are skipped if one of the exits with these `codes` has been taken."""
        first, last = statements[0], statements[-1]
        at_end = Names() if always_exits(statements) else self._liveness.after[last]
        after = self._live_after(first, codes | exits(statements), at_end)
        before = self._liveness.before[first].union(*[after[code] for code in codes])
        site = self._site(first, [*statements, ast.Break()], before, after)  # `Break` marks `EXIT` as assigned.
        block = self._function("rest", statements, self._block(statements))
        return _located([block, ast.Expr(call_runtime("run_unless_exited", site, load(HIDDEN + "rest")))], first)

    def _mark_bound(self, targets: Sequence[ast.AST]) -> list[ast.stmt]:
        return [_assign(IS_BOUND + x, True) for x in liveness.assignments(targets) if x in self._maybe_unbound]

    # Statements

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        rewrite = self._expressions.rewrite
        if isinstance(node, ast.If):
            return _located(self._if(node), node)
        if isinstance(node, LOOPS):
            return self._loop(node)
        if isinstance(node, (*TRIES, ast.With, ast.Match)):
            return _located(self._python_statement(node), node)
        if type(node) in liveness.EXIT_CODES:
            value = [_assign(RESULT, node.value and rewrite(node.value))] if isinstance(node, ast.Return) else []
            return _located([*value, _assign(EXIT, liveness.EXIT_CODES[type(node)])], node)
        if isinstance(node, ast.Global | ast.Nonlocal):  # Each block repeats the declarations at its start.
            return []
        if isinstance(node, ast.AnnAssign):  # A `nonlocal` variable cannot be annotated.
            return self._statement(ast.copy_location(ast.Assign([node.target], node.value), node)) if node.value else []
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            return self._update(node, node.target.id)
        rewrite(node)
        if isinstance(node, ast.Raise) and node.exc is not None:
            node.exc = ast.copy_location(call_runtime("note_raise", node.exc), node.exc)
        return [node, *_located(self._mark_bound([node]), node)]

    def _update(self, node: ast.AugAssign, name: str) -> list[ast.stmt]:
        """Rewrite a statement such as `name += value`."""
        operands = map(self._expressions.rewrite, [ast.copy_location(load(name), node.target), node.value])
        statements = [
            _assign(HIDDEN + "promotion", check_operator(node.op, *operands)),
            _assign(name, call_runtime("before_update", call_runtime("next_operand"))),
            ast.AugAssign(node.target, node.op, call_runtime("next_operand")),
            ast.Expr(call_runtime("after_arithmetic", load(HIDDEN + "promotion"), load(name))),
        ]
        return _located([*statements, *self._mark_bound([node])], node)

    def _if(self, node: ast.If) -> list[ast.stmt]:
        inside, live = [*node.body, *node.orelse], self._liveness
        after = self._live_after(node, exits([node]), Names() if always_exits([node]) else live.after[node])
        before = Names().union(*[live.before[x[0]] if x else live.after[node] for x in (node.body, node.orelse)])
        site = self._site(node, inside, before, after)
        # The closures are worked out before the blocks are rewritten, which changes their nodes.
        functions = [self._function(name, inside, []) for name in ("then", "else")]
        for function, block in zip(functions, (node.body, node.orelse), strict=True):
            function.body.extend(self._block(block))
        test = self._expressions.condition(node.test)
        return [*functions, ast.Expr(call_runtime("run_if", site, test, load(HIDDEN + "then"), load(HIDDEN + "else")))]

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        live, codes = self._liveness, exits(node.body)
        header = node.target if isinstance(node, ast.For) else node.test
        inside, between_steps = [header, *node.body], live.between_steps[node]
        targets = {CONTINUE: between_steps, BREAK: live.after[node], RETURN: live.targets[node][RETURN]}
        after = {RUNNING: between_steps | live.in_step[node]} | {code: targets[code] for code in codes - {CONTINUE}}
        updates = [x.target for x in walk_scope(inside) if isinstance(x, ast.AugAssign)]
        rebound = Counter(liveness.assignments(inside)) - Counter(liveness.assignments(updates))
        site = self._site(
            node,
            inside,
            Names().union(*after.values()),
            after,
            live_in_step=self._live(live.in_step[node]),
            updated=frozenset(self._mangled(set(liveness.assignments(updates)).difference(rebound))),
            may_continue=CONTINUE in codes,
            is_tiny=_is_tiny(node),
        )
        rewritten: list[ast.stmt]
        if isinstance(node, ast.For):
            bind = [
                ast.Assign([self._expressions.rewrite(node.target)], load(HIDDEN + "item")),
                *self._mark_bound([header]),
            ]
            step = self._function("step", inside, _located(bind, node), HIDDEN + "item")
            call = call_runtime("run_for", site, self._expressions.iterable(node.iter), load(HIDDEN + "step"))
            rewritten = [step, ast.Expr(call)]
        else:
            step = self._function("step", inside, [])
            test = self._function("test", [header], [ast.Return(self._expressions.condition(node.test))])
            rewritten = [
                step,
                test,
                ast.Expr(call_runtime("run_while", site, load(HIDDEN + "test"), load(HIDDEN + "step"))),
            ]
        step.body.extend(self._block(node.body))
        _located(rewritten, node)
        if not node.orelse or liveness.is_endless(node):
            return rewritten + _located([_end_break(codes)] * (BREAK in codes), node)
        return rewritten + self._loop_else(node, codes - {CONTINUE})

    def _loop_else(self, node: ast.For | ast.While, codes: set[int]) -> list[ast.stmt]:
        """Rewrite the `else` block of a loop. A `break` in that block belongs to the enclosing loop."""
        if not codes:
            return self._block(node.orelse)
        live = self._liveness
        after = self._live_after(node, exits([node]), live.after[node])
        before = live.before[node.orelse[0]].union(*after.values())
        inside = [*node.orelse, ast.Break()]
        site = self._site(node, inside, before, after)
        self.sites[-1].live_after = {code: names | {EXIT} for code, names in self.sites[-1].live_after.items()}
        skip = self._function("else", inside, [_end_break(codes)])
        block = self._function("then", inside, [_assign(EXIT, RUNNING)])
        block.body.extend(self._block(node.orelse))
        has_finished = call_runtime("truth", ast.Compare(load(EXIT), [ast.Eq()], [ast.Constant(RUNNING)]))
        call = call_runtime("run_if", site, has_finished, load(HIDDEN + "then"), load(HIDDEN + "else"))
        return _located([block, skip, ast.Expr(call)], node)

    def _python_statement(self, node: ast.Try | ast.TryStar | ast.With | ast.Match) -> list[ast.stmt]:
        """Rewrite the insides of a statement that is never staged itself."""
        node = copy.copy(node)  # The analysis of the enclosing statements still needs the original blocks.
        for field in {"handlers", "cases"} & vars(node).keys():
            setattr(node, field, list(map(copy.copy, getattr(node, field))))
        for part in [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]:
            vars(part).update({name: list(x) for name, x in vars(part).items() if isinstance(x, list)})
        rewrite, body_exits = self._expressions.rewrite, exits(liveness.blocks_of(node)[0])
        for block in filter(None, liveness.blocks_of(node)):
            is_skipped_by_exit = isinstance(node, TRIES) and block is node.orelse and body_exits
            block[:] = (self._unless_exited(block, body_exits) if is_skipped_by_exit else self._block(block)) or [
                ast.Pass()
            ]
        if isinstance(node, ast.With):
            items, node.items = map(rewrite, node.items), []
            for item in items:
                manager = ast.copy_location(call_runtime("note_manager", item.context_expr), item.context_expr)
                node.items += [ast.withitem(manager, item.optional_vars), ast.withitem(call_runtime("inside_manager"))]
        elif isinstance(node, ast.Match):
            node.subject = call_runtime("as_python", rewrite(node.subject))
        elif node.handlers:
            node.body = [ast.With([ast.withitem(call_runtime("catching_errors"), None)], node.body)]
            for handler in node.handlers if body_exits else ():  # An exception cancels an exit that is under way.
                handler.body.insert(0, _assign(EXIT, RUNNING))
        reason = ast.Constant(f"it has a `try` statement at line {node.lineno}")
        return [ast.Expr(call_runtime("require_python", reason)), node] if getattr(node, "handlers", ()) else [node]
