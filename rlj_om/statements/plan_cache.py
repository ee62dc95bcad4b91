"""Caches plans by statement, so that statements which differ only in their constants are planned once."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from rlj_om.errors import QueryError
from rlj_om.owned_caches import cached_on_owner
from rlj_om.statements import plans
from rlj_om.statements.plans import StatementPlan
from rlj_om.statements.queries import Parameters
from rlj_om.statements.syntax import parser
from rlj_om.statements.syntax.parameters import Placeholders
from rlj_om.statements.syntax.tokens import tokenize
from rlj_om.statements.tables import ModelTable, TableDirectory
from rlj_om.statements.variables import Bindings

_MOST_STATEMENTS = 256
_PLANS_PER_STATEMENT = 8  # for constants of other types, and for other values of those that a plan depends on
_LONGEST_TEXT = 20_000  # characters in a statement or a parameter that a cached plan may keep

Outline = tuple[str, ...]  # the text between a statement's literals


@dataclass
class _Inputs:
    """What the latest statement with some outline was planned from. Nothing here keeps a model alive."""

    table_names: tuple[str, ...] = ()
    placeholders: Placeholders | None = None


class _CachedPlan(NamedTuple):
    """A plan, and the literals that are part of its statement and not variables, by their tokens' positions."""

    plan: StatementPlan
    fixed_literals: dict[int, str]


def plan(text: str, parameters: Parameters, tables: TableDirectory) -> StatementPlan:
    """Return the plan for a statement, made from a cached one if any fits, or raise QueryError."""
    if len(text) > _LONGEST_TEXT or "\0" in text:
        return plans.plan(text, parameters, tables)
    outline, literals = _outline_and_literals(text)
    inputs = _inputs_of(outline)
    with suppress(QueryError):  # planning reports the mistake
        found = _from_cache(outline, literals, inputs, parameters, tables)
        if found:
            found.written = plans.WrittenStatement(text, parameters, tables)
            return found
    tables.found.clear()
    made = plans.plan(text, parameters, tables)
    template = made.template
    if template and template.variables and tables.found and _is_small(template.variables.first):
        inputs.table_names, inputs.placeholders = tuple(tables.found), parser.parse(text).placeholders
        variable = template.variables.first.literals
        fixed = {position: literal for position, literal in literals.items() if position not in variable}
        _plans_of(tuple(tables.found.values()), inputs.table_names, outline).appendleft(_CachedPlan(template, fixed))
    return made


def _from_cache(
    outline: Outline, literals: dict[int, str], inputs: _Inputs, parameters: Parameters, tables: TableDirectory
) -> StatementPlan | None:
    """Return a cached plan with these constants in it, if one was made for the tables that its names mean now."""
    names, placeholders = inputs.table_names, inputs.placeholders
    if not (names and placeholders):
        return None
    values = placeholders.values(parameters)
    for template, fixed_literals in tuple(_plans_of(tuple(map(tables.find, names)), names, outline)):
        bindings = Bindings(values, literals)
        if fixed_literals.items() <= literals.items() and template.variables and template.variables.fit(bindings):
            return template.with_values(bindings)
    return None


@lru_cache(maxsize=_MOST_STATEMENTS)
def _outline_and_literals(text: str) -> tuple[Outline, dict[int, str]]:
    """Cut the literals that could be variables out of a statement. Each is given by its token's position."""
    pieces, literals, start = [], {}, 0
    for position, token in enumerate(tokenize(text)):
        if token.is_plain_literal:
            pieces.append(text[start : token.start])
            literals[position], start = token.text, token.end
    return (*pieces, text[start:]), literals


@lru_cache(maxsize=_MOST_STATEMENTS)
def _inputs_of(_outline: Outline) -> _Inputs:
    return _Inputs()


@cached_on_owner(maxsize=_MOST_STATEMENTS)
def _plans_of(_tables: tuple[ModelTable, ...], _names: tuple[str, ...], _outline: Outline) -> deque[_CachedPlan]:
    """Return a statement's plans, the newest first. They are freed with the first of its tables."""
    return deque(maxlen=_PLANS_PER_STATEMENT)


def _is_small(bindings: Bindings) -> bool:
    values: list[Any] = [value.given for value in bindings.values if value]
    return all(len(value) <= _LONGEST_TEXT for value in values if isinstance(value, str | bytes | list | dict))
