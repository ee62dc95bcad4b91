"""The logical plan: a tree of operators that says which rows a query gives, and not how to find them.

A `Spec` is a query's clauses. It is `plain` if it has no grouping, paging
or vector search. A `Source` is a table or an alias as a query names it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rlj_om.expr import nodes, wording
from rlj_om.expr.logic import conjuncts
from rlj_om.expr.nodes import Node, Predicate, Spec, Term
from rlj_om.schema.tables.table import Source


class Scan(Node, frozen=True):
    """The rows of one table that meet conditions on that table alone."""

    source: Source
    conditions: tuple[Predicate, ...] = ()


class UnaryOperator(Node, frozen=True):
    """An operator that takes the rows of another."""

    input: Operator


class LogicalJoin(UnaryOperator, frozen=True):
    """Each input row with each row of `right` that meets `on`. If `outer`, one with no match stays, beside NULLs."""

    right: Scan
    outer: bool
    on: tuple[Predicate, ...]


class LogicalFilter(UnaryOperator, frozen=True):
    """The input rows that meet all the conditions."""

    conditions: tuple[Predicate, ...]


class LogicalNearest(UnaryOperator, frozen=True):
    """The rows whose vectors are nearest to one."""

    search: nodes.NearestClause


class LogicalGroup(UnaryOperator, frozen=True):
    """A row for each value of the keys. With no keys there is one, even for no input."""

    keys: tuple[Term, ...]
    aggregates: tuple[nodes.Aggregate, ...]


class LogicalDistinct(UnaryOperator, frozen=True):
    """One input row for each value of the terms."""

    terms: tuple[Term | Source, ...]


class LogicalSort(UnaryOperator, frozen=True):
    """The rows in order. With `paged`, only those within the offset and the limit, which are given when it runs."""

    keys: tuple[nodes.SortKey, ...]
    paged: bool
    only_first: bool = False  # just the first row is wanted, and any that ties with it will do


class LogicalInclude(UnaryOperator, frozen=True):
    """The same rows, with relations loaded."""

    includes: tuple[nodes.IncludeClause, ...]


class LogicalProject(UnaryOperator, frozen=True):
    """The selected terms of each row."""

    terms: tuple[Term | Source, ...]


class LogicalCount(UnaryOperator, frozen=True):
    """The number of rows."""


Operator = Scan | UnaryOperator


def _filtered(tree: Operator, conditions: tuple[Predicate, ...]) -> Operator:
    """Return the tree under a filter of these conditions, split at each AND, or unchanged if there are none."""
    return LogicalFilter(tree, tuple(conjuncts(conditions))) if conditions else tree


def from_and_where(spec: Spec) -> Operator:
    """Return the operators of the query's FROM and WHERE clauses.

    A vector search (`nearest`) comes before the joins, and chooses `among` the rows that meet its own conditions.
    """
    tree: Operator = Scan(spec.root)
    if spec.nearest:
        tree = LogicalNearest(_filtered(tree, spec.nearest.among), spec.nearest._replace(among=()))
    for join in spec.joins:
        tree = LogicalJoin(tree, Scan(join.source), join.outer, tuple(conjuncts(join.on)))
    return _filtered(tree, spec.where)


def build(spec: Spec) -> Operator:
    """Return the operators of a resolved query, in the order that SQL defines."""
    tree = from_and_where(spec)
    if spec.grouped:
        aggregates = nodes.aggregates_in((spec.select, spec.order, spec.having))
        tree = _filtered(LogicalGroup(tree, spec.group, tuple(aggregates)), spec.having)
    if spec.distinct:
        tree = LogicalDistinct(tree, spec.select)
    if spec.wants_only_count:
        return LogicalCount(tree)
    if spec.order or spec.has_limit_or_offset:
        tree = LogicalSort(tree, spec.order, spec.has_limit_or_offset)
    return LogicalProject(LogicalInclude(tree, spec.includes) if spec.includes else tree, spec.select)


def operators_from_bottom(tree: Operator) -> list[Operator]:
    """List the tree's operators, from the scan of the first table up."""
    return [*operators_from_bottom(tree.input), tree] if isinstance(tree, UnaryOperator) else [tree]


class JoinedTable(NamedTuple):
    """One table of a join graph, and whether it is left-joined."""

    scan: Scan
    outer: bool = False
    on: tuple[Predicate, ...] = ()  # of an outer join

    @property
    def source(self) -> Source:
        return self.scan.source


class JoinGraph(NamedTuple):
    """A tree's joins and filters with no order, which the physical planner chooses, and the operators above them."""

    tables: list[JoinedTable]
    conditions: list[Predicate]  # of WHERE and of the inner joins
    nearest: tuple[nodes.NearestClause, list[Predicate]] | None  # with the conditions that come before it
    above: list[Operator]


def join_graph(tree: Operator) -> JoinGraph:
    """Flatten the tree's joins and filters into a graph, so that the tables can be joined in any order."""
    tables: list[JoinedTable] = []
    conditions: list[Predicate] = []
    nearest, rest = None, operators_from_bottom(tree)
    while rest:
        match rest[0]:
            case Scan() as scan:
                tables.append(JoinedTable(scan))
            case LogicalJoin(_, right, outer, on):
                tables.append(JoinedTable(right, outer, on if outer else ()))
                if not outer:
                    conditions += on
            case LogicalFilter(_, own):
                conditions += own
            case LogicalNearest(_, search):
                nearest, conditions = (search, conditions), []
            case _:
                break
        del rest[0]
    return JoinGraph(tables, conditions, nearest, rest)


def describe(operator: Operator) -> str:
    """Return the operator's line in a printed plan."""
    match operator:
        case Scan(source, conditions):
            return f"Scan {source.name}{wording.keeping(conditions)}"
        case LogicalJoin(_, _, outer, on):
            return f"{'Left join' if outer else 'Join'} on {wording.conditions(on) or 'nothing'}"
        case LogicalFilter(_, conditions):
            return wording.filtering(conditions)
        case LogicalNearest(_, search):
            return wording.nearest(search)
        case LogicalGroup(_, keys):
            return f"Group by {wording.terms(keys)}" if keys else "Aggregate all rows"
        case LogicalDistinct():
            return "Drop repeated rows"
        case LogicalSort(keys=keys, only_first=True):
            return f"Keep the first by {wording.sorting(keys)}"
        case LogicalSort(_, keys):
            return f"Sort by {wording.sorting(keys)}" if keys else "Keep one page"
        case LogicalInclude(_, includes):
            return f"Include {', '.join(f'{include.owner.name}.{include.name}' for include in includes)}"
        case LogicalProject(_, terms):
            return f"Select {wording.terms(terms)}"
    return "Count"


def lines(tree: Operator) -> Iterator[str]:
    """Yield the tree as text, each operator above its inputs."""
    yield describe(tree)
    inputs: list[Operator] = []
    if isinstance(tree, UnaryOperator):
        inputs.append(tree.input)
    if isinstance(tree, LogicalJoin):
        inputs.append(tree.right)
    yield from (f"  {line}" for below in inputs for line in lines(below))
