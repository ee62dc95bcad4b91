"""Ways to search and compare the trees that `nodes` defines."""

from collections.abc import Iterator
from typing import Any

from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import (
    CommonTable,
    Expression,
    FromSource,
    OrderingTerm,
    ResultColumn,
    Select,
    SelectCore,
    SourceColumn,
    Window,
)
from rlj_om.statements.tables import ModelTable


def children(item: Any) -> list[Any]:
    """Return the direct parts of a node or a list. A column does not lead to its source, nor that to a WITH table."""
    match item:
        case nodes.FunctionCall():
            return [*item.arguments, *item.order, item.filter, item.window]
        case nodes.SubqueryExpression():
            return [item.select]
        case Expression():
            return item.operands
        case OrderingTerm() | ResultColumn():
            return [item.node]
        case Window():
            return [*item.partition, *item.order, *item.frame]
        case FromSource():
            return [*(item.arguments or ()), item.select, *item.nested, item.on]
        case SelectCore():
            return [*item.sources, *item.results, item.where, *item.group, item.having, *item.values]
        case CommonTable():
            return [item.select]
        case Select():
            return [*item.common_tables, *item.cores, *item.order, item.limit, item.offset]
    return item if isinstance(item, list) else []


def walk(tree: Any, skip: Any = ()) -> Iterator[Any]:
    """Yield each part of a tree once, parents first. A part in `skip` is yielded, but not looked into."""
    waiting, seen = [tree], set()
    while waiting:
        item = waiting.pop()
        if item is not None and id(item) not in seen:
            seen.add(id(item))
            yield item
            if isinstance(item, list) or item not in skip:
                waiting += reversed(children(item))


def column_of(node: Expression) -> SourceColumn | None:
    """Return the column that an expression is, if it is no more than that."""
    return node.column if isinstance(node, nodes.ColumnReference) else None


def columns_in(tree: Any) -> list[SourceColumn]:
    """Return the distinct columns that a tree refers to."""
    return list(dict.fromkeys(item.column for item in walk(tree) if isinstance(item, nodes.ColumnReference)))


def tables_in(tree: Any) -> dict[FromSource, ModelTable]:
    """Return the sources in a tree that are models' tables, each with its table."""
    return {item: item.table for item in walk(tree) if isinstance(item, FromSource) and item.table}


def has_subquery(tree: Any) -> bool:
    """Say whether a tree holds a SELECT."""
    return any(isinstance(item, Select) for item in walk(tree))


def outer_sources(tree: Any) -> set[FromSource]:
    """Return the sources that a tree refers to and does not hold."""
    return {column.source for column in columns_in(tree)} - {
        item for item in walk(tree) if isinstance(item, FromSource)
    }


def flatten_joins(sources: list[FromSource]) -> list[FromSource]:
    """Return the items of FROM as one flat list, with the brackets of joins opened."""
    return [leaf for source in sources for leaf in (flatten_joins(source.nested) if source.nested else [source])]


def conjuncts(node: Expression | None) -> list[Expression]:
    """Return the conditions that AND joins, at any depth. A missing condition has none."""
    if node is None:
        return []
    if isinstance(node, nodes.Conjunction):
        return [condition for part in node.parts for condition in conjuncts(part)]
    return [node]


def all_conditions(core: nodes.SelectCore) -> list[Expression]:
    """List the conjuncts of a core's WHERE and of each ON."""
    return [*conjuncts(core.where), *(node for source in core.sources for node in conjuncts(source.on))]


def same_expression(a: Any, b: Any) -> bool:
    """Say whether two bound expressions are written alike."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, list):
        return len(a) == len(b) and all(map(same_expression, a, b))
    if isinstance(a, nodes.LiteralValue):
        return bool(a.text == b.text)
    if isinstance(a, nodes.BoundValue):
        is_same_variable = a.variable is not None and a.variable is b.variable
        # To take two values for different is always safe, so they are pinned only if they are equal.
        return is_same_variable or (a.type is b.type and a.given == b.given and a.value == b.value)
    if isinstance(a, Expression | OrderingTerm | Window):
        return all(map(same_expression, vars(a).values(), vars(b).values()))
    return bool(a == b)
