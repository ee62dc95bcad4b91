"""Expressions in words, for `explain()` and for errors. A value that the user gave is only ever `?`."""

from collections.abc import Sequence
from typing import Any

from rlj_om.expr import nodes
from rlj_om.expr.nodes import Predicate, SortKey
from rlj_om.schema.tables.table import Column, Source

_BINDING = {"+": 1, "-": 1, "*": 2, "/": 2}


def term(item: Any) -> str:
    match item:
        case Column():
            return str(item)
        case Source():
            return item.name
        case nodes.Case(((test, nodes.Constant(True)), _)):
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


def _binding(item: Any) -> int:
    return _BINDING[item.steps[-1].op] if isinstance(item, nodes.Arithmetic) else 3


def _arithmetic(node: nodes.Arithmetic) -> str:
    text, binding = term(node.first), _binding(node.first)
    for step in node.steps:
        own = _BINDING[step.op]
        right = f"({term(step.term)})" if _binding(step.term) <= own else term(step.term)
        text, binding = f"{f'({text})' if binding < own else text} {step.op} {right}", own
    return text


def terms(items: Sequence[Any]) -> str:
    return ", ".join(map(term, items))


def tables(spec: nodes.Spec) -> str:
    return terms(spec.sources)


def conditions(predicates: Sequence[Predicate]) -> str:
    return " and ".join(dict.fromkeys(map(term, predicates)))


def filtering(predicates: Sequence[Predicate]) -> str:
    return f"Keep rows where {conditions(predicates)}"


def nearest(search: nodes.NearestClause) -> str:
    return f"Keep the {search.k} nearest"


def keeping(predicates: Sequence[Predicate]) -> str:
    return f", keeping those where {conditions(predicates)}" if predicates else ""


def sorting(order: Sequence[SortKey]) -> str:
    return ", ".join(term(sort.term) + (" descending" if sort.descending else "") for sort in order)
