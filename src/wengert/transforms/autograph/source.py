"""Finds the syntax tree of a function, and compiles a tree so that it fits the function's closure."""

from __future__ import annotations

import ast
import copy
import dis
import inspect
import linecache
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType, FunctionType

from wengert.transforms.jit.bindings import code_with_nested

Definition = ast.FunctionDef | ast.Lambda

# The names that the rewritten code adds start with this prefix, which no Python source can contain.
HIDDEN = "."
# Comparisons of bytecode ignore these. For example, the bytecode of `a.f()` depends on whether the module imports `a`.
_IGNORED_INSTRUCTIONS = ("PUSH_NULL", "EXTENDED_ARG", "NOP")


class UnconvertibleError(Exception):
    """A function has to run as it is. The message says why, as a clause such as "it is a generator"."""


class MissingSourceError(UnconvertibleError):
    """The text from which a function was compiled is not available."""


def find_definition(f: FunctionType) -> tuple[ast.FunctionDef, str | None]:
    """Return a copy of the syntax tree of `f` without decorators, and the name of the class that encloses `f`."""
    code = f.__code__
    for refreshes in (False, True):
        if refreshes:  # The module may have been edited and reloaded since its lines were cached.
            linecache.checkcache(code.co_filename)
        # IPython and doctest make the text of a cell or an example available through `linecache`.
        text = "".join(linecache.getlines(code.co_filename, f.__globals__))
        for node, class_name in _definitions_by_line(text).get(code.co_firstlineno, ()):
            if getattr(node, "name", "<lambda>") == code.co_name:
                definition = _as_plain_function(node)
                if _is_same_code(compile_definition(definition, class_name, code.co_freevars, code), code):
                    return definition, class_name
    if text:
        raise MissingSourceError(f"its source in {code.co_filename} has changed since it was loaded")
    raise MissingSourceError("Python has not kept its source; define it in a file or a notebook")


@lru_cache(maxsize=16)
def _definitions_by_line(text: str) -> dict[int, list[tuple[Definition, str | None]]]:
    """Return the functions in `text`, each with the name of its class, by the line at which their code starts."""
    try:
        pending: list[tuple[ast.AST, str | None]] = [(ast.parse(text), None)]
    except SyntaxError:
        return {}
    found: dict[int, list[tuple[Definition, str | None]]] = {}
    while pending:
        node, class_name = pending.pop()
        if isinstance(node, Definition):
            first = min(x.lineno for x in [node, *getattr(node, "decorator_list", ())])
            found.setdefault(first, []).append((node, class_name))
        class_name = node.name if isinstance(node, ast.ClassDef) else class_name
        pending += [(child, class_name) for child in ast.iter_child_nodes(node)]
    return found


def function_node(name: str, body: list[ast.stmt], parameters: Sequence[str] = ()) -> ast.FunctionDef:
    """Return the tree of a `def`. It is made by parsing, because its fields differ between Python versions."""
    node = ast.parse("def f(): pass").body[0]
    assert isinstance(node, ast.FunctionDef)
    node.name, node.body, node.args.args = name, body, [ast.arg(x) for x in parameters]
    return node


def _as_plain_function(node: Definition) -> ast.FunctionDef:
    """Return a `def` without the parts that are evaluated outside the function: decorators, defaults, annotations."""
    node = copy.deepcopy(node)
    body: list[ast.stmt] = (
        node.body if isinstance(node.body, list) else [ast.copy_location(ast.Return(node.body), node.body)]
    )
    function = ast.copy_location(function_node(HIDDEN + "function", body), node)
    arguments = function.args = node.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for parameter in parameters_of(function):
        parameter.annotation = None
    return function


def parameters_of(function: Definition | ast.AsyncFunctionDef) -> list[ast.arg]:
    args = function.args
    return [*args.posonlyargs, *args.args, *args.kwonlyargs, *filter(None, [args.vararg, args.kwarg])]


def compile_definition(
    definition: ast.FunctionDef, class_name: str | None, free_variables: Sequence[str], original: CodeType
) -> CodeType:
    """Return the code of `definition`, in which `free_variables` come from a closure."""
    inner: ast.stmt = definition
    if class_name is not None:
        # The compiler mangles private names with the class's name, less any leading underscores. The extra underscores
        # keep the class from hiding the global of the same name.
        inner = ast.parse(f"class ___{class_name}: pass").body[0]
        assert isinstance(inner, ast.ClassDef)
        inner.body = [definition]
    module = ast.fix_missing_locations(ast.Module([function_node("enclosing", [inner], free_variables)], []))
    flags = original.co_flags & _POSTPONED_ANNOTATIONS
    compiled = compile(module, original.co_filename, "exec", flags, dont_inherit=True)
    return next(code for code in code_with_nested(compiled, ()) if code.co_name == definition.name)


_POSTPONED_ANNOTATIONS = compile("from __future__ import annotations", "", "exec").co_flags


def _is_same_code(a: CodeType, b: CodeType) -> bool:
    """Return whether two code objects match. `b` always does if pytest has rewritten its `assert` statements."""
    has_rewritten_asserts = any("@pytest_ar" in code.co_names for code in code_with_nested(b, ()))
    return has_rewritten_asserts or _instructions(a) == _instructions(b)


def _instructions(function: CodeType) -> list[object]:
    """Return the local names and instructions of a function, without details that depend on the surrounding code."""
    found: list[object] = list(function.co_varnames)
    for code in code_with_nested(function, ()):
        is_class = not code.co_flags & inspect.CO_OPTIMIZED  # The body of a class stores its qualified name.
        for x in dis.get_instructions(code):
            if x.opname not in _IGNORED_INSTRUCTIONS:
                is_class_name = is_class and x.opname == "LOAD_CONST" and x.argval == code.co_qualname
                is_placed = x.opcode in dis.hasjrel or isinstance(x.argval, CodeType) or is_class_name
                argument = None if is_placed else x.argval if isinstance(x.argval, frozenset) else repr(x.argval)
                found.append((x.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument))
    return found
