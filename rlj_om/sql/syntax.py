"""Parsing, and refusing by name whatever has no translation."""

import re
from typing import Any

import sqlglot
from sqlglot import exp

from rlj_om.errors import QueryError

Tree = Any  # a node of sqlglot's

_EXPLAIN = re.compile(r"(?>\s|--[^\n]*|/\*.*?\*/)*explain(\s+query\s+plan)?\b", re.IGNORECASE | re.DOTALL)
_NAMES = {
    exp.Case: "CASE",
    exp.Collate: "COLLATE",
    exp.Filter: "FILTER",
    exp.Mod: "The % operator",
    exp.Placeholder: "A parameter",
    exp.Select: "A subquery outside EXISTS and IN",
    exp.Subquery: "A subquery outside EXISTS and IN",
    exp.Window: "A window function",
}
_CLAUSES = {
    "db": "A schema name",
    "expressions": "More than one argument",
    "group": "GROUP BY",
    "indexed": "INDEXED BY",
    "method": "NATURAL JOIN",
    "order": "ORDER BY",
    "windows": "WINDOW",
}


def parse(text: str) -> tuple[exp.Select, bool]:
    """The one SELECT in the text, and whether EXPLAIN came before it."""
    explain = _EXPLAIN.match(text)
    if explain:  # blanked, so that an error's position stays true
        text = re.sub(r"\S", " ", explain[0]) + text[explain.end() :]
    try:
        words = sqlglot.tokenize(text, read="sqlite")
        if words and words[0].text.upper() != "SELECT":
            raise QueryError(f"{words[0].text.upper()} is not supported. A statement starts with SELECT or EXPLAIN.")
        trees = [tree for tree in sqlglot.parse(text, read="sqlite") if tree and not isinstance(tree, exp.Semicolon)]
    except sqlglot.ParseError as error:
        at = error.errors[0] if error.errors else None
        where = f"near {at['highlight']!r}, at line {at['line']}, column {at['col']}" if at else f"({error})"
        raise QueryError(f"Syntax error {where}. A name that is a keyword needs brackets, as in [order].") from None
    except sqlglot.TokenError:
        raise QueryError("Syntax error: a quote, bracket or comment is not closed.") from None
    if len(trees) != 1:
        raise QueryError(f"Give one SELECT statement, not {len(trees)}.")
    if not isinstance(trees[0], exp.Select):
        raise QueryError(f"{trees[0].key.upper()} is not supported. Give one SELECT statement.")
    return trees[0], bool(explain)


def written(tree: Tree) -> str:
    return str(tree.sql("sqlite", comments=False, unsupported_level=sqlglot.ErrorLevel.IGNORE))


def unsupported(tree: Tree, what: str = "") -> QueryError:
    text = written(tree)
    call = re.match(r"\w+(?=\()", text) if isinstance(tree, exp.Func) else None
    what = what or _NAMES.get(type(tree)) or (f"The function {call[0].upper()}" if call else tree.key.upper())
    return QueryError(f"{what} is not supported, in: {text}")


def only(tree: Tree, *parts: str, within: str = "") -> None:
    """Refuses a node that has any other part, so that nothing the parser understood is ignored."""
    for name, value in tree.args.items():
        if value and name not in parts:
            raise unsupported(tree, (_CLAUSES.get(name) or name.rstrip("_").upper()) + within)


def conjuncts(tree: Tree) -> list[Tree]:
    """The conditions that AND joins."""
    tree = bare(tree)
    return (
        [part for side in tree.flatten(unnest=False) for part in conjuncts(side)] if type(tree) is exp.And else [tree]
    )


def bare(tree: Tree) -> Tree:
    """Without its brackets."""
    while isinstance(tree, exp.Paren):
        tree = tree.this
    return tree
