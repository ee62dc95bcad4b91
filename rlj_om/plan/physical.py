"""Turns logical operators into steps: orders the joins, and places each condition and subquery.

A `Source` is a table or an alias as a query names it. A `CodeBuilder` writes Python source for terms, and its
`function` compiles that into a function of the query's parameters, which returns the function itself. A summary is
counts and sums by group that the indexes give, in place of the rows. An access path is a way to find a table's rows.
Its rank says how few it should name: from the best, ONE, FEW, EQUAL, RANGE, ORDERED and ALL.

The base class lays out the steps that read tables. It keeps `steps`; `positions`, the place in a row of each table,
subquery or aggregate; the rows' `width`; `fetches`, the step that reads each table; and `filtered`, whether rows may
have been dropped since they were fetched. `branch()` gives a builder for nested steps, whose rows have the outer row's
number added. `WantedMatches(keys, most)` says that only the first `most` rows in that order are used.

`root_rank` is the rank of the path by which the first table is read, and `summarized` is the step that reads a summary.
A prefetch has the script that reads a table make a later join's lookup too, which saves a round trip. A seek finds each
left row's matches in a sorted index, and has `first` set if it can stop after the first few. `join_comparisons` gives
links, each of which compares a table's `own` term with an `other` one. The pool is the conditions yet to be placed.
"""

from collections.abc import Callable, Sequence
from typing import Any

from rlj_om.expr import nodes, wording
from rlj_om.expr.compile import CodeBuilder, tuple_of
from rlj_om.expr.nodes import Exists, Predicate, Subquery, ValueSet, has_subquery, sources_in, walk
from rlj_om.plan import access, logical, ordering, output, rules, steps
from rlj_om.plan.logical import JoinedTable, Operator
from rlj_om.plan.matching import index_matches
from rlj_om.plan.pipeline import TableStepBuilder, lookup_rank
from rlj_om.plan.seeks import WantedMatches, best_seek, join_comparisons
from rlj_om.plan.steps import IncludeStep, JoinStep, ReadStep
from rlj_om.plan.summaries.base import Weights
from rlj_om.schema.tables.table import Column, Source

# The costs of joins that no equality serves. They go on from the ranks of access paths.
_INEQUALITY_JOIN, _LEFT_JOIN, _CROSS_JOIN, _LEFT_JOIN_NOT_READY = range(access.ALL + 1, access.ALL + 5)
_FIRST_PROBED = 4  # of a row's matches, that an exists() of several steps tries at first


def rewritten_join_graph(tree: Operator) -> logical.JoinGraph:
    """Apply the rewrite rules to a logical plan, and return its join graph."""
    return logical.join_graph(rules.rewrite(tree))


def without_nulls(graph: logical.JoinGraph, column: Column) -> logical.JoinGraph:
    """Return the graph without the rows of the column's table in which it is NULL, which no aggregate of it counts."""
    return graph._replace(tables=[t._replace(scan=ordering.without_nulls(t.scan, column)) for t in graph.tables])


def _remove_matching(pool: list[Predicate], wanted: Callable[[Predicate], bool]) -> list[Predicate]:
    """Remove the wanted conditions from the pool, and return them."""
    taken = list(filter(wanted, pool))
    pool[:] = [condition for condition in pool if condition not in taken]
    return taken


def _first(values: list[Any]) -> Any:
    return values[0] if values else None


# What each kind of subquery makes of a row's values. A FixpointStep goes on from the list.
_RESULTS: dict[type, Callable[[list[Any]], Any]] = {
    Exists: bool,
    ValueSet: set,
    nodes.Reachable: list,
    nodes.Scalar: _first,
}


class PlanBuilder(TableStepBuilder):
    """Lays out all the steps of a plan. In the code that it compiles, `r` is a row and `rs` a batch of rows."""

    # Joins and filters

    def join_all(
        self, tables: Sequence[JoinedTable], conditions: Sequence[Predicate], wanted: WantedMatches | None = None
    ) -> None:
        """Join the tables, cheapest first. Each condition goes to the first step that can evaluate it.

        `wanted` says that only the first rows in an order are used: of all the joined rows, or of each present row's.
        """
        waiting, pool = list(tables), list(conditions)
        self.filter(_remove_matching(pool, self._can_evaluate))
        while waiting:
            table = min(waiting, key=lambda candidate: self._cost(candidate, pool))
            waiting.remove(table)
            on: Sequence[Predicate] = table.on
            if not table.outer:
                by_key = self._unnest_reached_keys(table, pool)
                on = _remove_matching(pool, lambda c: self._can_evaluate(c, table.source) and not has_subquery(c))  # noqa: B023
                on = [*by_key, *self._work_out_lookup_values(table, on, pool), *on]
            later = (pool, [other.on for other in waiting])
            wishes = self._wishes(table, wanted, later) if wanted else []
            if table.outer:
                self._left_join(table, wishes)
            else:
                self.join(table.scan, on, outer=False, wishes=wishes)
            self.filter(_remove_matching(pool, self._can_evaluate))

    def _work_out_lookup_values(
        self, table: JoinedTable, on: Sequence[Predicate], pool: list[Predicate]
    ) -> list[Predicate]:
        """Take out of the pool the equalities of an indexed field with a subquery on the present rows, and return them.

        The subqueries' steps are added, so that the join can look their results up. The field may share a compound
        index with one that the join's other conditions, `on`, look up.
        """
        store = self.stores[table.source.table]
        keys = [link.own for link in join_comparisons(table.source, on) if link.op == "=="]
        matches = index_matches(store, table.source, table.scan.conditions)
        indexed_with_keys = {
            column for match in matches if not set(keys).isdisjoint(match.columns) for column in match.columns
        }
        equalities: list[Predicate] = [
            link.condition
            for link in join_comparisons(table.source, pool)
            if has_subquery(link.other) and self._can_evaluate(link.other)
            if link.own in indexed_with_keys or lookup_rank(store, link.own) < access.ALL
        ]
        self.add_subqueries(equalities)
        return _remove_matching(pool, equalities.__contains__)

    def _unnest_reached_keys(self, table: JoinedTable, pool: list[Predicate]) -> list[Predicate]:
        """If the table's rows are relatives of each present row, add a row for each one's key, and return the equality.

        The condition that says so is taken out of the pool. It stays there if an equality finds at most one row anyway.
        """
        condition = self._reached_keys(table, pool)
        if not condition or self._join_rank(table, pool) <= access.FEW:
            return []
        pool.remove(condition)
        self.add_subqueries(condition)
        self.steps.append(steps.UnnestStep(position=self.positions[condition.values]))
        key = table.source.key
        return [nodes.Compare("==", key, self._place_value_of(key))]

    def _reached_keys(self, table: JoinedTable, pool: list[Predicate]) -> nodes.InQuery | None:
        """Return the condition that the table's keys are among those which a fixpoint reaches from the present rows."""
        tests = [test for test in pool if isinstance(test, nodes.InQuery) and isinstance(test.values, nodes.Reachable)]
        return next((test for test in tests if test.term is table.source.key and self._can_evaluate(test.values)), None)

    def _place_value_of(self, column: Column) -> Column:
        """Give the next position in the rows to a bare value such as the column has, and return the term for it."""
        term = Source(column.source.table, f"reached {column.source.name}").counterpart(column)
        self.place(term)
        return term

    def _wishes(self, table: JoinedTable, wanted: WantedMatches, later: Any) -> list[WantedMatches]:
        """Return the ways in which a limit on the joined rows reaches this table. `later` has the untested conditions.

        A join can give all its rows in the query's order, and stop at the limit. And if nothing later depends on which
        match a left row has, then only its first few matches can be among the first results.
        """
        # `in_all` marks a limit on all the joined rows. Only one join, `merged_by`, can give them in order.
        wishes = [wanted] if wanted.in_all and not (table.outer or self.merged_by) else []
        if table.source not in sources_in(later) and all(map(sources_in, wanted.keys)):
            own_keys = [key for key in wanted.keys if table.source in sources_in(key)]
            wishes.append(WantedMatches(own_keys, wanted.most))
        return wishes

    def _can_evaluate(self, tree: Any, *more: Source) -> bool:
        """Return whether the rows so far, with the tables in `more`, hold all that the tree names."""
        return sources_in(tree) <= {*self.positions, *more}

    def _cost(self, table: JoinedTable, pool: list[Predicate]) -> tuple[int, bool]:
        """Rank a table by how it can be looked up. Of equals, one with a filter goes first, to leave fewer rows."""
        if table.outer:
            return (_LEFT_JOIN if self._can_evaluate(table.on, table.source) else _LEFT_JOIN_NOT_READY), False
        rank = self._join_rank(table, pool)
        return min(rank, access.FEW) if self._reached_keys(table, pool) else rank, not table.scan.conditions

    def _join_rank(self, table: JoinedTable, pool: list[Predicate]) -> int:
        """Return the rank of the best comparison with the present rows by which the table could be looked up."""
        store = self.stores[table.source.table]
        usable = [link for link in join_comparisons(table.source, pool) if self._can_evaluate(link.other)]
        ranks = [lookup_rank(store, link.own) if link.op == "==" else _INEQUALITY_JOIN for link in usable]
        return min(ranks, default=_CROSS_JOIN)

    def filter(self, ready: Sequence[Predicate]) -> None:
        """Add one step for all the plain conditions, and then one for each that needs a subquery."""
        plain = [condition for condition in ready if not has_subquery(condition)]
        if plain:
            self._add_filter(plain)
        for condition in ready:
            if condition not in plain:
                self._add_filter([condition])

    def _add_filter(self, conditions: list[Predicate]) -> None:
        """Add a step that keeps the rows which meet the conditions, after the steps for their subqueries."""
        self.add_subqueries(conditions)
        code = self.code()
        keep = code.function("rs", f"return [r for r in rs if {code.all_of(conditions)}]")
        self.steps.append(steps.FilterStep(make_filter=keep, description=wording.filtering(conditions)))
        self.filtered = True

    def _left_join(self, table: JoinedTable, wishes: Sequence[WantedMatches]) -> None:
        """Add a left join, with nested steps if its conditions have a subquery."""
        if has_subquery(table.on):
            inner, description = self.branch(), f"Left join {table.source.name}"
            inner.join_all([JoinedTable(table.scan)], table.on)
            self.steps.append(
                steps.NestedLeftJoinStep(steps=inner.steps, padding=inner.width - self.width, description=description)
            )
            self.positions[table.source], self.width = inner.positions[table.source], inner.width
        else:
            self.join(table.scan, table.on, outer=True, wishes=wishes)
        self.outer.add(table.source)

    def keep_first_rows(self, keys: Sequence[nodes.SortKey], ordered_by: Sequence[nodes.Term]) -> None:
        """Add a step that keeps only as many of the first rows as the offset and the limit come to.

        This picks a page's rows before other tables are joined to them. The final sort skips the offset.
        `ordered_by` are the terms in whose order the rows are read.
        """
        self._sort(keys, ordered_by, f"Keep the first rows by {wording.sorting(keys)}", paged=True, skips_offset=False)
        # Later joins look up just those rows' matches. They neither prefetch for the rest, nor read a whole summary.
        self.fetches, self.root_rank = {}, min(self.root_rank, access.RANGE)

    def narrow(self, source: Source) -> None:
        """Add a step that keeps only `source` of each row, and each of its rows once."""
        description = f"Keep each {source.name} once"
        self.steps.append(
            steps.NarrowStep(position=self.positions[source], key=source.table.key.of, description=description)
        )
        self.positions, self.width = {source: 0}, 1

    # Subqueries

    def add_subqueries(self, tree: Any) -> None:
        """Add a step, and a position in the rows, for each subquery in the tree that has none yet."""
        for item in walk(tree, lambda item: isinstance(item, Subquery) or self._has_position(item)):
            if isinstance(item, Subquery) and not self._has_position(item):
                if isinstance(item, Exists) and item.spec.plain:
                    self.steps.append(self._semi_join(item))
                else:
                    self.steps.append(self._subselect(item))
                if isinstance(item, nodes.Reachable):
                    self.steps.append(self._fixpoint(item))
                self.place(item)

    def _has_position(self, item: Any) -> bool:
        return isinstance(item, nodes.Node) and item in self.positions

    def _semi_join(self, subquery: Exists) -> steps.SemiJoinStep:
        """Build the step for a plain exists(). A lone join on an equality fetches only one match for each key."""
        inner, graph = self.branch(), rewritten_join_graph(logical.from_and_where(subquery.spec))
        inner.allow_summaries(graph, only_exists=True)
        inner.join_all(graph.tables, graph.conditions, WantedMatches((), 1))
        join = inner.steps[0]
        if len(inner.steps) == 1 and isinstance(join, JoinStep) and join.method == "equal":
            # A join may reject a match if it has conditions besides one equality.
            may_reject_a_match = join.make_filter or join.make_match_filter or join.has_tuple_keys
            join.needs_only_one_match = not may_reject_a_match
            # The script that reads the outer rows may make this lookup too, and must know that one match will do.
            for fetch in self.fetches.values():
                for prefetch in fetch.prefetches:
                    if prefetch.join is join:
                        prefetch.part["one"] = join.needs_only_one_match
        elif isinstance(join, JoinStep) and self.root_rank not in (access.RANGE, access.ALL):
            self._add_probe(join, graph.conditions)
        description = f"Find whether each row has a {wording.tables(subquery.spec)}"
        return steps.SemiJoinStep(steps=inner.steps, subquery=subquery, description=description)

    def _add_probe(self, join: JoinStep, conditions: Sequence[Predicate]) -> None:
        """Give the first join of an exists() a probe: a seek that takes each outer row's matches a few at a time.

        It can then stop once one match has passed the later steps. That needs a sorted index on the join's key.
        """
        may_read_many_matches = join.method == "equal" and not (join.is_to_one or join.summary)
        if join.outer or not may_read_many_matches:
            return
        links = join_comparisons(join.source, conditions)
        on = [link.condition for link in links if self._can_evaluate(link.other) and not has_subquery(link.other)]
        scan = logical.Scan(join.source, tuple(join.conditions))
        seek = best_seek(join.store, scan, on, [WantedMatches((), _FIRST_PROBED)], self.code())
        can_stop_within_a_key = seek and seek.first and any(link.op == "==" for link in seek.comparisons)
        if not can_stop_within_a_key:
            return
        join.probe = seek
        # An eager prefetch would fetch every match with the outer rows. Any other fetches a few, which is often all.
        for fetch in self.fetches.values():
            fetch.prefetches[:] = [
                prefetch._replace(eager=False) if prefetch.join is join else prefetch for prefetch in fetch.prefetches
            ]

    def _subselect(self, query: Subquery) -> steps.SubqueryStep:
        """Build the step that works out a correlated subquery for each row."""
        inner, graph, number = self.branch(), rewritten_join_graph(logical.build(query.spec)), f"r[{self.width}]"
        inner.filtered = True  # by the rows that repeat a key
        end, wanted = None if query.limit is None else query.offset + query.limit, None
        match graph.above[0]:  # a sort with a limit, or a lone MIN or MAX, needs only each outer row's first matches
            case logical.LogicalSort(_, keys) if end:
                wanted = WantedMatches(keys, end)
            case logical.LogicalGroup(_, (), aggregates) if extreme := ordering.extreme_of(aggregates):
                graph, wanted = without_nulls(graph, extreme[0]), WantedMatches([extreme[1]], 1)
        inner.allow_summaries(graph)
        inner.join_all(graph.tables, graph.conditions, wanted)
        inner.add_operators(graph.above[:-1], within=[number])
        column = nodes.NULL if isinstance(query, Exists) else query.spec.column
        inner.add_subqueries(column)
        code = inner.code()
        value = code.plain(column) if type(query) is ValueSet else code.value(column)
        inner.steps.append(steps.ProjectStep(results=code.function("rs", f"return [({number}, {value}) for r in rs]")))
        return steps.SubqueryStep(
            steps=inner.steps,
            key=output.compile_row_key(self.code(), list(dict.fromkeys(nodes.columns_in(query))), fold=False),
            window=slice(query.offset, end),
            result=_RESULTS[type(query)],
            description=f"Work out {wording.term(query)} for each row",
        )

    def _fixpoint(self, query: nodes.Reachable) -> steps.FixpointStep:
        """Build the step that follows a table's links from the values that a correlated subquery has given each row."""
        inner, origin = PlanBuilder(self.stores, self.parsers), query.origin
        link = nodes.Compare("==", origin, inner._place_value_of(query.destination))
        inner.join(logical.Scan(origin.source), [link], outer=False)
        inner._project([origin, query.destination], bare=False)
        return steps.FixpointStep(steps=inner.steps, reachable=query, description="Follow the links from each")

    # The operators above the joins

    def add_operators(
        self,
        operators: Sequence[Operator],
        within: list[str],
        ordered_by: Sequence[nodes.Term] = (),
        bare: bool = False,
    ) -> None:
        """Add the steps for the operators above the joins.

        In a subquery, `within` has the place of the outer row's number, since each has its own groups and repeats.
        `ordered_by` are the terms in whose order a table is read. With `bare`, results are single items.
        """
        for operator in operators:
            description = logical.describe(operator)
            match operator:
                case logical.LogicalFilter(_, conditions):
                    self.filter(conditions)
                case logical.LogicalGroup(_, keys, aggregates):
                    self._group(keys, aggregates, within, description)
                    ordered_by = ()  # the rows' order says nothing of the groups'
                case logical.LogicalDistinct(_, terms):
                    self.add_subqueries(terms)
                    self.steps.append(
                        steps.DistinctStep(
                            key=output.compile_row_key(self.code(), terms, within), description=description
                        )
                    )
                    self.summarized = None
                case logical.LogicalSort(_, keys, paged, only_first):
                    self._sort(keys, ordered_by, description, paged=paged and not within, only_first=only_first)
                case logical.LogicalInclude(_, includes):
                    self.steps += [
                        self._include(i, self.positions[i.owner], self.fetches.get(i.owner)) for i in includes
                    ]
                case logical.LogicalProject(_, terms):
                    self._project(terms, bare)
                case logical.LogicalCount() if self.summarized:
                    # Only the number of the results is looked at.
                    results = self.code().function(
                        "rs", f"return range(sum({self._weights(self.code(), None).rows} for r in rs))"
                    )
                    self.steps.append(steps.ProjectStep(results=results))

    def _sort(
        self, keys: Sequence[nodes.SortKey], ordered_by: Sequence[nodes.Term], description: str, **options: Any
    ) -> None:
        """Add a step that sorts by the keys, after the steps for any subqueries in them. `options` go to the SortStep.

        `ordered_by` are the terms in whose order the rows are read, by which the step can tell when a page is whole.
        """
        self.add_subqueries(keys)
        order = output.compile_sort(self.code(), keys)
        leading = output.compile_row_key(self.code(), ordered_by) if ordered_by else None
        self.steps.append(steps.SortStep(order=order, leading_sort_key=leading, description=description, **options))
        self.filtered = True  # a sort with a limit drops rows

    def _weights(self, code: CodeBuilder, aggregate: nodes.Aggregate | None) -> Weights:
        """Return how the aggregate takes in a row: just once, unless a summary is read, whose rows stand for many."""
        fetch = self.summarized
        if not (fetch and fetch.summary):
            return Weights()
        return fetch.summary.weights(code, f"r[{self.positions[fetch.source]}]", aggregate)

    def _group(
        self, keys: Sequence[nodes.Term], aggregates: Sequence[nodes.Aggregate], within: list[str], description: str
    ) -> None:
        """Add the step that groups the rows, and give each aggregate a position after the group's first row."""
        self.add_subqueries((keys, aggregates))
        add, finish = output.compile_grouping(self.code(), keys, aggregates, self.width, within, self._weights)
        # If no step comes between, a summary's row may be a whole group, and hold the aggregates already. `results`
        # is the source that reads them from it, if so.
        summary = self.summarized.summary if self.summarized and not (self.steps or within) else None
        results = summary and summary.results("x", keys, aggregates)
        from_whole_groups = (
            self.code().function("rs", f"return [{tuple_of(['x', *results])} for x, in rs]") if results else None
        )
        self.steps.append(
            steps.GroupStep(add=add, finish=finish, from_whole_groups=from_whole_groups, description=description)
        )
        self.summarized = None
        if not keys:  # the group may have had no row to hold them
            self.positions = {item: at for item, at in self.positions.items() if not isinstance(item, Subquery)}
        for aggregate in aggregates:
            self.place(aggregate)
        self.filtered = True

    def _project(self, terms: Sequence[nodes.Term | Source], bare: bool) -> None:
        """Add the step that picks out the selected terms, unless the rows are just those already."""
        self.add_subqueries(terms)
        code = self.code()
        items = list(map(code.value, terms))
        if bare or items != [f"r[{number}]" for number in range(self.width)]:
            results = code.function("rs", f"return [{items[0] if bare else tuple_of(items)} for r in rs]")
            self.steps.append(steps.ProjectStep(results=results))

    def _include(self, include: nodes.IncludeClause, owner: int, fetch: ReadStep | None) -> IncludeStep:
        """Build the step that loads a relation, and those nested in it, for the model at position `owner`.

        `fetch` is the step that reads the owner's table, if there is one.
        """
        inner = PlanBuilder(self.stores, self.parsers)
        inner.filtered = self.filtered
        inner.place(include.parent, fetch)
        first, *rest = include.joins
        graph = rewritten_join_graph(logical.from_and_where(nodes.Spec(first.source, tuple(rest), first.on)))
        wanted = WantedMatches(include.order, include.limit) if include.limit else None
        inner.join_all(graph.tables, graph.conditions, wanted)
        inner.add_subqueries(include.order)
        target = include.joins[-1].source
        position = inner.positions[target]
        inner.filtered |= include.limit is not None
        description = f"Include {include.owner.name}.{include.name}"
        description += f", sorted by {wording.sorting(include.order)}" if include.order else ""
        description += f", at most {include.limit} for each" if include.limit is not None else ""
        return IncludeStep(
            name=include.name,
            many=include.many,
            owner=owner,
            steps=inner.steps,
            target=position,
            order=output.compile_sort(inner.code(), include.order),
            limit=include.limit,
            includes=[inner._include(nested, position, inner.fetches[target]) for nested in include.includes],
            description=description,
        )
