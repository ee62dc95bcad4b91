"""Expressions in words, for `explain()` and for errors. A value that the user gave is only ever `?`."""

from collections.abc import Sequence
from typing import Any

from rlj_om.expr import nodes
from rlj_om.expr.nodes import Predicate, SortKey
from rlj_om.schema.tables.table import Column, Source

_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2}


def term(item: Any) -> str:
    """Write a term, a predicate or a source in words."""
    match item:
        case Column():
            return str(item)
        case Source():
            return item.name
        case nodes.Case(((test, nodes.Constant(True)), _)):  # a predicate that is used as a value
            return term(test)
        case nodes.Constant(value):
            return "NULL" if value is None else getattr(value, "__name__", None) or repr(str(value))
        case nodes.ScalarCall(function, args) | nodes.Test(function, args):
            words = list(map(term, args))
            return function.written.format(*words) if function.written else f"{function.name}({', '.join(words)})"
        case nodes.Arithmetic():
            return _arithmetic(item)
        case nodes.Case(branches, otherwise):
            rest = "" if otherwise == nodes.NULL else f" else {term(otherwise)}"
            return f"case({' '.join(f'when {term(test)} then {term(result)}' for test, result in branches)}{rest})"
        case nodes.Aggregate(function, operand):
            return f"{function.name}({term(operand) if operand else ''})"
        case nodes.Exists(spec):
            return f"exists({tables(spec)})"
        case nodes.Reachable(spec, origin=origin, destination=destination):
            return f"(each {destination} reached through {origin}, a level at a time from {terms(spec.select)})"
        case nodes.Subquery(spec):
            return f"(select {terms(spec.select)} from {tables(spec)})"
        case nodes.Truth(value):
            return "unknown" if value is None else str(value).lower()
        case nodes.Compare(op, left, right):
            return f"{term(left)} {op} {term(right)}"
        case nodes.In(subject, values) | nodes.InQuery(subject, values):
            return f"{term(subject)} in {term(values)}"
        case nodes.IsNull(subject):
            return f"{term(subject)} is NULL"
        case nodes.And(parts):
            return f"({' and '.join(map(term, parts))})"
        case nodes.Or(parts):
            return f"({' or '.join(map(term, parts))})"
        case nodes.Not(part):
            return f"not({term(part)})"
    return "?"


def _precedence(item: Any) -> int:
    """Return the precedence of a term's last operator. A term with none has the highest."""
    return _PRECEDENCE[item.steps[-1].op] if isinstance(item, nodes.Arithmetic) else 3


def _arithmetic(node: nodes.Arithmetic) -> str:
    """Write a chain of operations, with brackets only where precedence needs them."""
    text, left_precedence = term(node.first), _precedence(node.first)
    for step in node.steps:
        precedence = _PRECEDENCE[step.op]
        left = f"({text})" if left_precedence < precedence else text
        right = f"({term(step.term)})" if _precedence(step.term) <= precedence else term(step.term)
        text, left_precedence = f"{left} {step.op} {right}", precedence
    return text


def terms(items: Sequence[Any]) -> str:
    return ", ".join(map(term, items))


def tables(spec: nodes.Spec) -> str:
    return terms(spec.sources)


def conditions(predicates: Sequence[Predicate]) -> str:
    """Write predicates joined by "and", each once."""
    return " and ".join(dict.fromkeys(map(term, predicates)))


def filtering(predicates: Sequence[Predicate]) -> str:
    return f"Keep rows where {conditions(predicates)}"


def nearest(search: nodes.NearestClause) -> str:
    return f"Keep the {search.k} nearest"


def keeping(predicates: Sequence[Predicate]) -> str:
    """Return the clause that adds a filter to a step's description, or nothing if there is no filter."""
    return f", keeping those where {conditions(predicates)}" if predicates else ""


def sorting(order: Sequence[SortKey]) -> str:
    """Write the terms of a sort, with their directions."""
    return ", ".join(term(sort.term) + (" descending" if sort.descending else "") for sort in order)
