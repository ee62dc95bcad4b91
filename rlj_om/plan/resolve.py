"""Checks that a query makes sense, and fills in what it leaves out: join keys, tie-breakers, columns.

A `Spec` is a query's clauses. It is `plain` if it has no grouping, paging
or vector search. A `Source` is a table or an alias as a query names it.

A scope is the sources that a part of the query may name. `replace_items(tree, change)` puts what `change` returns in
place of each node, and looks inside the node where that is None.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from rlj_om.errors import QueryError
from rlj_om.expr import functions, nodes, wording
from rlj_om.expr.logic import conjuncts, rejects_null
from rlj_om.expr.nodes import (
    Aggregate,
    Compare,
    Exists,
    IncludeClause,
    JoinClause,
    Predicate,
    ScalarCall,
    SortKey,
    Spec,
    Subquery,
    replace_items,
    sources_in,
    walk,
)
from rlj_om.plan import text_terms
from rlj_om.schema.tables.table import Column, CompositeKey, Source, Table

Scope = tuple[Source, ...]


def resolve(spec: Spec) -> Spec:
    """Return the query with join keys, columns and tie-breakers filled in. Raise QueryError if it makes no sense."""
    return _Resolver().query(spec, ())


def tables_in(spec: Spec) -> list[Table]:
    """List the tables that the query and its subqueries name, each once."""
    return list(dict.fromkeys(item.table for item in walk(spec) if isinstance(item, Source)))


class _Resolver:
    """Resolves one query and its subqueries.

    As in SQL, a subquery's table hides an outer one of the same name, so it is given a source of its own.
    """

    def __init__(self) -> None:
        self.used: set[Source] = set()
        self.subqueries: dict[tuple[Subquery, Scope], Subquery] = {}  # so that equal ones stay equal

    def query(self, spec: Spec, outer: Scope) -> Spec:
        """Resolve a query that can also see the sources in `outer`, which belong to enclosing queries."""
        self.used.update(spec.sources)
        spec = text_terms.with_relevance_order(spec, is_subquery=bool(outer))
        joins, own = self._joins(spec.joins, spec.root, outer), tuple(spec.sources)
        where, grouped = self._conditions(spec.where, outer + own), spec.grouped
        select = spec.select or (spec.group if grouped else tuple(s for s in own if s not in spec.links))
        if not select:
            raise QueryError("having() and aggregates need select(), as in .select(func.count(Order.id)).")
        parts = (select, spec.order, tuple(conjuncts(spec.having)), spec.group)
        select, order, having, group = self._terms(parts, outer + own, where)
        if grouped:
            _check_no_aggregates(group)
            _check_own_aggregates((select, order, having), own)
            _check_grouped((select, order, having), (*group, *outer))
        if spec.distinct:
            _check_distinct(order, (*select, *outer))
        order = (
            ()
            if spec.wants_only_count
            else tuple(sort for sort in order if not _is_needless_null_key(sort, joins, where, outer))
        )
        needs_stable_order = order or (spec.has_limit_or_offset and not (spec.nearest or spec.wants_only_count))
        if needs_stable_order:  # break ties by whatever tells the results apart
            if spec.distinct:
                ties = [term.key if isinstance(term, Source) else term for term in select]
            else:
                ties = group if grouped else [source.key for source in own]
            sorted_on = {sort.term for sort in order}
            order += tuple(SortKey(term) for term in dict.fromkeys(ties) if term not in sorted_on)
        includes = () if spec.wants_only_count else spec.includes
        _check_includes(includes, select, own)
        if nearest := spec.nearest:
            _check_in_scope(nearest.column, own[:1])
            nearest = nearest._replace(among=self._conditions(nearest.among, own[:1]))
        resolved = spec._replace(joins=joins, where=where, group=group, having=having, select=select, order=order)
        return resolved._replace(includes=tuple(map(self._include, includes)), nearest=nearest)

    def _subquery(self, given: Subquery, scope: Scope) -> Subquery:
        """Resolve a subquery that can see the sources in `scope`."""
        if (given, scope) not in self.subqueries:
            spec = given.spec
            visible = tuple(source for source in scope if source not in spec.sources)
            if isinstance(given, Exists) and given.by_key:
                spec = spec._replace(where=_with_foreign_key(spec.root, spec.where, visible))
            if not isinstance(given, Exists):
                _check_not_hidden(spec, scope)
            for source in self.used.intersection(spec.sources):
                spec = renamed(spec, source, Source(source.table, source.name))
            resolved = replace(given, spec=self.query(spec, visible))
            if isinstance(resolved, Exists):
                resolved = replace(resolved, by_key=False)
            if spec.nearest and sources_in(resolved):
                raise QueryError("A subquery with knn= cannot name the rows of the query round it. Use a join.")
            self.subqueries[given, scope] = resolved
        return self.subqueries[given, scope]

    def _terms(self, tree: Any, scope: Scope, conditions: Sequence[Predicate]) -> Any:
        """Resolve the subqueries and search scores in the tree, and check that its columns are in scope."""

        def change(item: Any) -> Any:
            if text_terms.needs_search_words(item):
                return text_terms.with_search_words(item, conditions)
            return self._subquery(item, scope) if isinstance(item, Subquery) else None

        tree = replace_items(tree, change)
        _check_in_scope(tree, scope)
        return tree

    def _conditions(self, conditions: Sequence[Predicate], scope: Scope) -> tuple[Predicate, ...]:
        """Return the conditions resolved and split at each AND. Raise QueryError if one has an aggregate."""
        _check_no_aggregates(conditions)
        return tuple(self._terms(tuple(conjuncts(conditions)), scope, conditions))

    def _joins(self, joins: Sequence[JoinClause], root: Source, outer: Scope) -> tuple[JoinClause, ...]:
        """Resolve the joins in turn, adding the foreign key's equality where one is meant."""
        scope, resolved = [root], []
        for source, is_outer, on, by_key in joins:
            if source in scope:
                name = source.table.name
                raise QueryError(f"{source.name} is in the query already. Join an alias: other = alias({name}).")
            on = _with_foreign_key(source, on, scope) if by_key else on
            scope.append(source)
            resolved.append(JoinClause(source, is_outer, self._conditions(on, (*outer, *scope))))
        return tuple(resolved)

    def _include(self, include: IncludeClause) -> IncludeClause:
        """Resolve an included relation's joins, its order and the includes nested in it."""
        sources = tuple(join.source for join in include.joins)
        self.used.update((include.parent, *sources))
        # Its conditions may name the row that it is loaded for, unless that table is also the related one.
        given = include.joins if include.owner in sources else renamed(include.joins, include.owner, include.parent)
        joins, target = self._joins(given, include.parent, ()), sources[-1]
        _check_no_aggregates(include.order)
        order = self._terms(include.order, sources, joins[-1].on)
        for nested in include.includes:
            if nested.owner is not target:
                raise QueryError(
                    f"{include.owner.name}.{include.name} holds {target.name} rows, "
                    f"so it cannot include {nested.owner.name}.{nested.name}."
                )
        order = (
            (*(s for s in order if not _is_needless_null_key(s, (), (), ())), SortKey(target.key))
            if include.many
            else ()
        )
        return include._replace(joins=joins, order=order, includes=tuple(map(self._include, include.includes)))


def renamed(tree: Any, old: Source, new: Source) -> Any:
    """Return the tree with one source, and its columns, replaced by another's."""

    def change(item: Any) -> Any:
        if isinstance(item, Column) and item.source is old:
            return new.counterpart(item)
        return new if item is old else None

    return replace_items(tree, change)


def _is_needless_null_key(sort: SortKey, joins: Sequence[JoinClause], where: Sequence[Predicate], outer: Scope) -> bool:
    """Return whether the key only moves the NULLs of a column that has none, and so hides an index's order."""
    column = (
        sort.term.args[0] if isinstance(sort.term, ScalarCall) and sort.term.function is functions.IS_NULL else None
    )
    if not isinstance(column, Column):
        return False
    padded = column.source in outer or any(join.outer and join.source is column.source for join in joins)
    return not (column.nullable or padded) or any(rejects_null(condition, column) for condition in where)


def _with_foreign_key(
    source: Source, conditions: tuple[Predicate, ...], others: Sequence[Source]
) -> tuple[Predicate, ...]:
    """Return a join's conditions, with the foreign key's equality unless they state it. Raise if it is unclear.

    `source` is the table being joined, and `others` are those that it may be joined to.
    """
    tests = [item for item in walk(conditions, _is_test) if _is_test(item)]
    links = [test for test in tests if source in (named := sources_in(test)) and len(named) > 1]
    equalities = [test for test in links if isinstance(test, Compare) and test.op == "=="]
    keys = [key for other in others for key in (*foreign_keys(source, other), *foreign_keys(other, source))]
    stated = {frozenset((test.left, test.right)) for test in equalities}
    if any(frozenset(key) in stated or _is_stated_by_parts(*key, stated) for key in keys):
        return conditions
    if keys and equalities:
        extra, key = wording.term(equalities[0]), f"{keys[0][0]} == {keys[0][1]}"
        raise QueryError(
            f"{extra} could be meant beside the foreign key, or in its place. "
            f"For both, write ({source.name}, {key}, {extra}). For it alone, write ({source.name}, on={extra})."
        )
    if len(keys) == 1:
        return (Compare("==", *keys[0]), *conditions)
    names = " or ".join(other.name for other in others) or f"itself (use alias({source.name}))"
    if keys:
        choices = " or ".join(f"{child} == {parent}" for child, parent in keys)
        raise QueryError(f"Several foreign keys link {source.name} with {names}. Give the one meant: {choices}.")
    if not links:
        raise QueryError(
            f"No foreign key links {source.name} with {names}. Give the equality to join on, "
            "or declare Field(foreign_key=...)."
        )
    return conditions


def _is_stated_by_parts(foreign_key: Column, primary_key: Column, stated: set[frozenset[Any]]) -> bool:
    """Tell whether the pairs of terms that are stated to be equal hold each field of a composite foreign key."""
    if not (isinstance(foreign_key, CompositeKey) and isinstance(primary_key, CompositeKey)):
        return False
    return stated.issuperset(map(frozenset, zip(foreign_key.parts, primary_key.parts, strict=True)))


def _is_test(item: Any) -> bool:
    """Tell whether the item is a node other than AND, OR and NOT."""
    return isinstance(item, nodes.Node) and not isinstance(item, nodes.And | nodes.Or | nodes.Not)


def foreign_keys(child: Source, parent: Source) -> list[tuple[Column, Column]]:
    """Return a pair of columns, the child's and the parent's key, for each foreign key between the two."""
    found = [ref for ref in child.table.references if ref.parent.prefix == parent.table.prefix]
    return [(child.counterpart(reference.column), parent.key) for reference in found]


def _check_in_scope(tree: Any, scope: Scope) -> None:
    """Refuse a field or a model whose table is not in scope."""
    for used in nodes.columns_in(tree):
        if (source := nodes.source_in(used)) not in scope:
            names = ", ".join(known.name for known in scope)
            raise QueryError(
                f"{wording.term(used)} is not in this query, which has {names}. "
                f"Add .join({source.name}), or use exists()."
            )


def _check_no_aggregates(tree: Any) -> None:
    """Refuse any aggregate in the tree."""
    for term in nodes.aggregates_in(tree):
        raise QueryError(
            f"func.{term.function.name}() belongs in select(), having() or sort_by(), and cannot be nested."
        )


def _check_not_hidden(spec: Spec, scope: Scope) -> None:
    """Refuse a field compared with itself, which was meant to be the outer row's on one side."""
    for test in walk(spec.where, nodes.is_subquery):
        column = test.left if isinstance(test, Compare) and test.left is test.right else None
        if isinstance(column, Column) and column.source in scope and column.source in spec.sources:
            raise QueryError(
                f"Both sides of {wording.term(test)} are the subquery's own row. "
                f"Give its table another name: other = alias({column.source.name}), then other.find(...)."
            )


def _check_own_aggregates(tree: Any, own: Scope) -> None:
    """Refuse an aggregate of only an outer query's fields. In SQL it would aggregate that query's rows."""
    for term in nodes.aggregates_in(tree):
        if (named := sources_in(term)) and named.isdisjoint(own):
            raise QueryError(f"{wording.term(term)} names no field of its subquery. Move it to the outer query.")


def _undetermined(tree: Any, given: Sequence[Any]) -> Iterator[Aggregate | Column | Source]:
    """Yield the fields, models and aggregates in the tree whose values do not follow from the given terms'."""
    for item in walk(tree, lambda item: item in given or isinstance(item, Aggregate | Subquery)):
        if isinstance(item, Aggregate) and item not in given:
            yield item
        elif isinstance(item, Column | Source | Subquery) and item not in given:
            for used in nodes.columns_in(item):
                source = nodes.source_in(used)
                if not (used in given or source in given or source.key in given):
                    yield used


def _check_grouped(tree: Any, group: Sequence[Any]) -> None:
    """Refuse a term that is neither aggregated nor determined by the group's keys."""
    for term in _undetermined(tree, group):
        if not isinstance(term, Aggregate):
            key = nodes.source_in(term).key
            raise QueryError(
                f"{wording.term(term)} has many values in a group. Put it, or {key}, in group_by(); or aggregate it."
            )
        _check_no_aggregates(term.term)


def _check_distinct(order: tuple[SortKey, ...], select: Sequence[Any]) -> None:
    """Refuse a sort key that can differ among the rows that distinct() merges."""
    for term in _undetermined(order, select):
        raise QueryError(
            f"distinct() merges rows that differ in {wording.term(term)}, so they cannot be sorted by it. "
            "Select it too, or use group_by() and sort by func.min() of it."
        )


def _check_includes(includes: Sequence[IncludeClause], select: Sequence[Any], scope: Scope) -> None:
    """Refuse an include whose owner is not among the selected models."""
    for owner, name, *_ in includes:
        if owner not in select:
            nest = "Nest it in the relation that leads there, as in A.bs.include(B.cs)."
            advice = f"Select {owner.name} itself, or use only()." if owner in scope else nest
            raise QueryError(f"{owner.name}.{name} can only be included where {owner.name} rows are returned. {advice}")
