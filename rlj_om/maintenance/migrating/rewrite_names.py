"""The name by which a table remembers a rewrite that was given none."""

import ast
import dataclasses
import dis
import functools
import hashlib
import inspect
import linecache
import os
from collections.abc import Hashable, Iterable
from datetime import timedelta
from decimal import Decimal
from enum import Enum
from types import CodeType, FunctionType
from typing import Any

_CONSTANTS = (type(None), str, bytes, int, float, Decimal, timedelta, Enum)
_CONTAINERS = (dict, list, set, tuple, frozenset)
_FILLING_METHODS = {"add", "append", "extend", "insert", "pop", "remove", "setdefault", "update"}


def default_name(function: Any) -> str:
    """Return a name made of a function's own name and a digest of its code, as in `in_cents:5d41402a`."""
    digest = hashlib.sha256(_describe(function, frozenset()).encode()).hexdigest()[:8]
    return f"{function_name(function) or 'lambda'}:{digest}"


def origin(function: Any) -> str:
    """Return the name of a function's file and a digest of its source, as in `deploy.py#5d41402a`.

    A table remembers this beside a default name, so that an edit shows. It is empty for a function with no source.
    """
    code = _code_of(function)
    return _origin(code, source) if code and (source := _source(code)) else ""


def may_be_edited(function: Any, finished: Iterable[str]) -> bool:
    """Tell whether a finished rewrite came from the function's file, which no longer has it as it was then."""
    code, own = _code_of(function), origin(function)
    from_same_file = {name for name in finished if name.rpartition("#")[0] == own.rpartition("#")[0]}
    if not (code and own and from_same_file) or own in from_same_file:
        return False
    present = {_origin(code, source) for _, source in _functions_in_file_of(code)}
    return not from_same_file <= present


def _origin(code: CodeType, source: str) -> str:
    return f"{os.path.basename(code.co_filename)}#{hashlib.sha256(source.encode()).hexdigest()[:8]}"


def _code_of(function: Any) -> CodeType | None:
    """Return the code that a function, a method or a `partial` runs, from under any decorators that say so."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(inspect.unwrap(function), "__code__", None)


def inputs_digest(function: Any) -> str:
    """Return a digest of what the default name leaves out: the global constants, lists and dicts that a function reads.

    It is empty if there are none. They may differ between two runs of one rewrite, so they cannot name it. But a
    finished rewrite that is called with others may be a new one, which must not be skipped in silence.
    """
    given: list[Any] = []
    while isinstance(function, functools.partial):
        given += [*function.args, *function.keywords.values()]
        function = function.func
    if isinstance(function, FunctionType):
        variables = inspect.getclosurevars(function)
        changed = _changed_names(function.__code__)
        outer = sorted({**variables.globals, **variables.nonlocals}.items())
        given += [value for name, value in outer if name not in changed]
        given += function.__defaults__ or ()
    contents = [_contents(value) for value in given if isinstance(value, (*_CONSTANTS, *_CONTAINERS))]
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:8] if contents else ""


def _contents(value: Any) -> str:
    """Describe a constant, or a container of them, by text that does not depend on the order of a set or a dict."""
    if isinstance(value, dict):
        return repr(sorted(map(_contents, value.items())))
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_contents, value)))
    if isinstance(value, list | tuple):
        return repr(list(map(_contents, value)))
    return repr(value) if isinstance(value, _CONSTANTS) else ""


def _changed_names(code: CodeType) -> set[str]:
    """Return the variables that a function assigns or fills, such as a counter of its calls."""
    changed = set()
    for node in ast.walk(ast.parse(_source(code))):
        is_filled = isinstance(node, ast.Attribute) and node.attr in _FILLING_METHODS
        if isinstance(node, ast.Attribute | ast.Subscript) and (is_filled or not isinstance(node.ctx, ast.Load)):
            changed.add(ast.unparse(node.value))
        elif isinstance(node, ast.Global | ast.Nonlocal):
            changed.update(node.names)
    return changed


def function_name(function: Any) -> str:
    """Return the name under which a function was defined, or "" for a lambda."""
    return str(getattr(function, "__name__", "")).removeprefix("<lambda>")


def _describe(value: Any, within: frozenset[int]) -> str:
    """Describe a function with the constants that it was given, so that `times(2)` and `times(3)` differ.

    Lists, dicts and times are left out. They differ from run to run, and one rewrite must not get two names.
    """
    if id(value) in within:
        return ""
    within |= {id(value)}
    if isinstance(value, _CONSTANTS):
        return repr(value)
    if isinstance(value, tuple):
        return repr([_describe(item, within) for item in value])
    if isinstance(value, frozenset):
        return repr(sorted(_describe(item, within) for item in value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and isinstance(value, Hashable):  # frozen
        members = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        return _describe((type(value).__call__ if callable(value) else None, members), within)
    if isinstance(value, functools.partial):
        return _describe((value.func, value.args, tuple(sorted(value.keywords.items()))), within)
    if inspect.ismethod(value):
        return _describe((value.__func__, value.__self__), within)
    if isinstance(value, FunctionType):
        given = (value.__defaults__, tuple((value.__kwdefaults__ or {}).items()), _enclosed_values(value))
        return (_source(value.__code__) or _bytecode(value.__code__)) + _describe(given, within)
    if callable(value):
        return function_name(value) or _describe(type(value).__call__, within)
    return ""


def _enclosed_values(function: FunctionType) -> tuple[Any, ...]:
    """Return the values of the outer variables that a function reads and does not assign."""
    assigned = {step.argval for step in dis.get_instructions(function) if step.opname == "STORE_DEREF"}
    enclosed = inspect.getclosurevars(function).nonlocals
    return tuple(value for name, value in enclosed.items() if name not in assigned)


def _source(code: CodeType) -> str:
    """Return a function's source without comments or layout, which unlike bytecode outlasts an upgrade of Python."""
    found: list[str] = []
    for node, source in _functions_in_file_of(code):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first_line == code.co_firstlineno:
                found.append(source)
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            starts_on_same_line = node.lineno == code.co_firstlineno
            if starts_on_same_line and _contains(node.body, code):
                found.append(source)
    return found[-1] if found else ""  # of nested lambdas, the innermost comes last


def _functions_in_file_of(code: CodeType) -> list[tuple[ast.AST, str]]:
    return _functions_in("".join(linecache.getlines(code.co_filename)))


@functools.lru_cache(maxsize=4)  # a script of rewrites asks several times for each tenant
def _functions_in(file_text: str) -> list[tuple[ast.AST, str]]:
    """List a file's functions and lambdas, outer ones first, each with its source without comments or layout."""
    try:
        nodes = ast.walk(ast.parse(file_text))
    except SyntaxError:
        return []
    return [(node, ast.unparse(node)) for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda)]


def _contains(body: ast.expr, code: CodeType) -> bool:
    """Return whether the code was compiled from within this expression, since a line may hold several lambdas."""
    starts = [(line, column) for line, _, column, end in code.co_positions() if line and column is not None and end]
    first, last = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return bool(starts) and all(first <= start < last for start in starts)


def _bytecode(code: CodeType) -> str:
    """Describe a function that has no source of its own, such as one typed at a prompt."""
    constants = [_constant(constant) for constant in code.co_consts]
    return repr((code.co_code, code.co_names, constants))


def _constant(value: Any) -> str:
    """Describe a constant of compiled code, in the same way in every process."""
    if isinstance(value, frozenset):  # its order differs from process to process
        return repr(sorted(map(repr, value)))
    return _bytecode(value) if isinstance(value, CodeType) else repr(value)
