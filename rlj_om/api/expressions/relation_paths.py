"""Turns a relation into the joins, or the subquery, by which a query follows it."""

from collections.abc import Collection, Sequence
from itertools import count

from rlj_om.errors import QueryError
from rlj_om.expr.logic import negate
from rlj_om.expr.nodes import Exists, IncludeClause, IsNull, JoinClause, Predicate, Spec, source_in, walk
from rlj_om.owned_caches import cached_on_owner
from rlj_om.plan.resolve import renamed
from rlj_om.schema.tables.table import Column, Source, Table


@cached_on_owner()
def _spare_source(table: Table, number: int) -> Source:
    """Return one of a table's numbered aliases. They are kept, so that equal queries share a plan."""
    return Source(table, f"{table.name}_{number}")


def _path(relation: IncludeClause, conditions: Sequence[Predicate], taken: Collection[Source]) -> list[JoinClause]:
    """Return the joins from a relation's owner to its rows, with the conditions on the last.

    A table that is among the sources already `taken` gets an alias, and the conditions then mean that one.
    """
    if relation.order or relation.limit is not None or relation.includes:
        name = f"{relation.owner.name}.{relation.name}"
        raise QueryError(f"sort_by(), limit() and include() of {name} are only for include(). Leave them out here.")
    *links, last = relation.joins
    joins = (*links, last._replace(on=(*last.on, *conditions)))
    for source in [join.source for join in joins if join.source in taken]:
        in_use = {*taken, *(source_in(item) for item in walk(joins) if isinstance(item, Column | Source))}
        spares = (_spare_source(source.table, number) for number in count(2))
        joins = renamed(joins, source, next(spare for spare in spares if spare not in in_use))
    return list(renamed(joins, relation.parent, relation.owner))


def has_related_row(relation: IncludeClause, conditions: Sequence[Predicate]) -> Exists:
    """Return the test that the relation holds a row which meets the conditions."""
    first, *others = _path(relation, conditions, [relation.owner])
    return Exists(Spec(first.source, tuple(others), first.on), 0, None)


def joined_along(spec: Spec, relation: IncludeClause, conditions: Sequence[Predicate], outer: bool) -> Spec:
    """Return the query with a relation's rows joined. A link table on the way is left out of the results."""
    *links, last = _path(relation, conditions, [*spec.sources, relation.owner])
    if links and outer:
        # A link that leads to no wanted row must not give a result of its own, beside None.
        [link] = links
        keys = [item for item in walk(last.on[0]) if isinstance(item, Column) and item.source is link.source]
        tests: list[Predicate] = [negate(IsNull(key)) for key in keys if key.nullable]
        if len(last.on) > 1:
            tests = [Exists(Spec(last.source, where=last.on), 0, None)]
        links = [link._replace(on=(*link.on, *tests))]
    joins = [join._replace(outer=outer) for join in (*links, last)]
    return spec._replace(joins=(*spec.joins, *joins), links=(*spec.links, *(link.source for link in links)))
