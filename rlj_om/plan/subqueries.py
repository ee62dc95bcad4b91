"""Making a subquery of a query, and putting the result of an uncorrelated one in its place.

A `Spec` is a query's clauses. It is `plain` if it has no grouping, paging
or vector search.

An `Exists` asks only whether there is a row, a `Scalar` gives the first row's value, and a `ValueSet` gives all the
values, for `in`. An uncorrelated subquery names no table of the query round it, so it can be run first.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from rlj_om.errors import QueryError
from rlj_om.expr import nodes
from rlj_om.expr.compile import value_converter
from rlj_om.expr.functions import COALESCE
from rlj_om.expr.logic import membership, negate
from rlj_om.expr.nodes import Compare, Exists, InQuery, Not, Param, Scalar, Spec, Subquery, ValueSet
from rlj_om.schema.tables.table import Source

S = TypeVar("S", bound=Subquery)


def subquery(kind: type[S], spec: Spec, offset: int, limit: int | None) -> S:
    """Make a subquery of a query, keeping only the order, columns and rows that its kind can tell apart."""
    spec = spec._replace(includes=())
    if kind is not Exists and (len(spec.select) != 1 or isinstance(spec.select[0], Source)):
        raise QueryError("A subquery selects one column, as in .select(Order.clientid). For rows, use exists().")
    if kind is ValueSet:
        return kind(spec if spec.has_limit_or_offset else spec._replace(order=()), offset, limit)
    limit = 0 if limit == 0 else 1
    if kind is Scalar:
        return kind(
            spec._replace(has_limit_or_offset=bool(spec.group) or spec.has_limit_or_offset or not spec.grouped),
            offset,
            limit,
        )
    spec = spec if spec.grouped or spec.distinct else spec._replace(select=(), order=())
    return kind(spec._replace(has_limit_or_offset=bool(offset or not limit)), offset, limit)


def substituted(spec: Spec, results: Mapping[Subquery, list[Any]], params: list[Any]) -> Spec:
    """Return the query with subqueries' results as constants, which an index can use, and add those to `params`.

    `results` are each subquery's values, or for an exists() any list that is as empty.
    """
    numbers: dict[Any, Param] = {}

    def param(value: Any, *origin: Any) -> Param:
        """Return a parameter that holds the value. The same `origin` always gets the same one."""
        if origin not in numbers:
            numbers[origin] = Param(len(params))
            params.append(value)
        return numbers[origin]

    def plain_values(query: Scalar | ValueSet) -> list[Any]:
        """Return the subquery's results in the form in which values are compared."""
        convert = value_converter(query if isinstance(query, Scalar) else query.spec.column)
        return [convert(value) if convert and value is not None else value for value in results[query]]

    def change(item: Any) -> Any:
        """Return what replaces this node of the query, or None to look inside it."""
        match item:
            case Not(part):
                return negate(nodes.replace_items(part, change))
            case Exists() if item in results:
                return nodes.Truth(bool(results[item]))
            case InQuery(term, query) if query in results:
                subject = nodes.replace_items(term, change)
                return membership(subject, plain_values(query), lambda values: param(values, query))
            case Compare(op, left, Scalar() as query) if query in results:
                value = next(iter(plain_values(query)), None)
                subject = nodes.replace_items(left, change)
                return nodes.UNKNOWN if value is None else Compare(op, subject, param(value, query, "plain"))
            case Compare(op, Scalar() as query, right) if query in results:
                return change(Compare(nodes.SWAPPED_OPERATORS[op], right, query))
            case Scalar() if item in results:
                value = next(iter(results[item]), None)
                return nodes.ScalarCall(COALESCE, (nodes.NULL if value is None else param(value, item),), item.kind)
        return None

    new: Spec = nodes.replace_items(spec, change)
    return new
