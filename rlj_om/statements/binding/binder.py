"""Resolves a parsed statement's names to columns, expands its stars, and gives each expression a type.

USING and NATURAL become ON, and an alias, a position or a window's name becomes what it stands for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from rlj_om.errors import LimitError, QueryError
from rlj_om.statements import inference, limits, types
from rlj_om.statements.binding.constants import StatementConstants
from rlj_om.statements.binding.results import add_result_columns, name_in_subquery, result_position, result_types
from rlj_om.statements.binding.scope import (
    NameScope,
    OuterNames,
    VisibleColumn,
    columns_named,
    enclosing_scopes,
    look_up,
    visible_columns,
)
from rlj_om.statements.inference import constant
from rlj_om.statements.sqlite.database import Database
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
from rlj_om.statements.syntax.tree import column_of, outer_sources, same_expression
from rlj_om.statements.tables import TableDirectory

_JSON_TABLES = ("json_each", "json_tree", "jsonb_each", "jsonb_tree")
_JSON_COLUMNS = ("key", "value", "type", "atom", "id", "parent", "fullkey", "path", "json", "root")


@dataclass(eq=False)
class _CommonTableDefinition:
    """A table that WITH defines. As in SQLite, it is bound only if it is used."""

    parsed: CommonTable
    common_tables: Mapping[str, _CommonTableDefinition]
    outer_names: OuterNames = field(default_factory=dict)  # those that it does not define, as its first use has them
    bound: CommonTable | None = None
    being_bound: bool = False  # a use of the table at such a time is recursive


CommonTables = Mapping[str, _CommonTableDefinition]


class Binder:
    """Makes the bound copy of one parsed statement.

    Its methods pass down `scope`, which says what column names mean, and `common_tables`, the tables that the
    enclosing WITH clauses define. `evaluate` gives the value of a constant expression.
    """

    def __init__(
        self,
        tables: TableDirectory,
        constants: StatementConstants,
        evaluate: Callable[[Expression], Any],
        text_length: int,
    ) -> None:
        self.tables = tables
        self.constants = constants
        self.evaluate = evaluate
        # Each use of an alias or of a table that WITH defines is written out, so nested ones multiply.
        self._terms = 0
        self._max_terms = text_length + limits.MAX_REPEATED_TERMS
        self._terms_in: dict[Expression | CommonTable, int] = {}

    def _count_terms(self, count: int) -> None:
        """Add to the size of the statement as it will be written out, and refuse one that grows too large."""
        self._terms += count
        if self._terms > self._max_terms:
            raise LimitError(
                f"The statement repeats over {limits.MAX_REPEATED_TERMS:,} terms, once its aliases and "
                "the tables of its WITH are written out. Nest them less deeply."
            )

    def _count_repeat(self, used: Expression | CommonTable) -> None:
        """Count the terms of an aliased expression or a WITH table again, for one more use of it."""
        self._count_terms(self._terms_in.get(used, 0))

    def select(
        self,
        parsed: Select,
        outer: NameScope | None,
        common_tables: CommonTables,
        common_table: CommonTable | None = None,
    ) -> Select:
        """Bind a whole SELECT. `common_table` is given when the SELECT is the body of that WITH table."""
        common_tables = dict(common_tables)
        definitions = [_CommonTableDefinition(item, common_tables) for item in parsed.common_tables]
        if len({item.name.casefold() for item in parsed.common_tables}) < len(definitions):
            raise QueryError("WITH defines one name twice.")
        common_tables.update({definition.parsed.name.casefold(): definition for definition in definitions})
        select = Select([], parsed.operators)
        if common_table:
            common_table.select = select
        # A recursive table first has the types of its first rows. Later rows may widen those, so it is bound again
        # until they stop changing. Any other SELECT is bound once.
        while True:
            scopes, assumed_types = [], select.types
            for core in parsed.cores:
                scopes.append(self._core(core, outer, common_tables))
                select.cores = [scope.core for scope in scopes]
                if not (common_table and common_table.recursive):
                    select.types = assumed_types = result_types(select, [])
            select.types = result_types(select, assumed_types if common_table and common_table.recursive else [])
            if select.types == assumed_types:
                break
        select.order = [replace(item, node=self._sort_key(item.node, scopes, common_tables)) for item in parsed.order]
        without_columns = NameScope(SelectCore(), None)
        select.limit = self._optional_expression(parsed.limit, without_columns, common_tables)
        select.offset = self._optional_expression(parsed.offset, without_columns, common_tables)
        select.common_tables = [definition.bound for definition in definitions if definition.bound]
        return select

    def _core(self, parsed: SelectCore, outer: NameScope | None, common_tables: CommonTables) -> NameScope:
        """Bind one SELECT or VALUES of a compound. Return its scope, which holds the bound core."""
        core = SelectCore(distinct=parsed.distinct, windows=parsed.windows)
        scope = NameScope(core, outer)
        self._count_terms(1)
        if parsed.values:
            core.values = [[self.expression(node, scope, common_tables) for node in row] for row in parsed.values]
            core.results = [ResultColumn(node, f"column{number}") for number, node in enumerate(core.values[0], 1)]
            return scope
        deferred: list[tuple[FromSource, FromSource]] = []
        core.sources, scope.visible = self._sources(parsed.sources, scope, common_tables, deferred)
        core.results = [result for item in parsed.results for result in self._results(item, scope, common_tables)]
        scope.aliases = {item.name.casefold(): item.node for item in reversed(core.results) if item.aliased}
        for source, written in deferred:  # these may name any table, and the results' aliases
            source.on = self._optional_expression(written.on, scope, common_tables) or source.on
            if written.arguments is not None:
                source.arguments = [self.expression(node, scope, common_tables) for node in written.arguments]
        core.where = self._optional_expression(parsed.where, scope, common_tables)
        core.group = [self._group_or_sort_key(node, scope, common_tables, sorting=False) for node in parsed.group]
        core.having = self._optional_expression(parsed.having, scope, common_tables)
        return scope

    # FROM

    def _sources(
        self,
        parsed: list[FromSource],
        scope: NameScope,
        common_tables: CommonTables,
        deferred: list[tuple[FromSource, FromSource]],
    ) -> tuple[list[FromSource], list[VisibleColumn]]:
        """Bind the items of FROM, and return them with the columns that they make visible.

        Each is also added to `deferred` with its parsed form, so that the caller can bind ON once all are known.
        """
        sources: list[FromSource] = []
        visible: list[VisibleColumn] = []
        for written in parsed:
            source = FromSource(written.name, written.alias or written.name, written.arguments, join=written.join)
            if written.nested:
                source.nested, added = self._sources(written.nested, scope, common_tables, deferred)
            else:
                self._resolve_source(source, written, scope, common_tables)
                scope.sources.append(source)
                added = visible_columns(source)
            join_names = written.using
            if written.natural:
                join_names = [
                    item.names[0] for item in added if not item.hidden and columns_named(item.names[0], visible)
                ]
            equalities = [self._merge_using_column(name, source, visible, added, scope) for name in join_names]
            source.on = self._with_type(nodes.Conjunction(equalities)) if equalities else None
            deferred.append((source, written))
            sources.append(source)
            visible += added
        return sources, visible

    def _resolve_source(
        self, source: FromSource, written: FromSource, scope: NameScope, common_tables: CommonTables
    ) -> None:
        """Find the function, subquery, WITH table or model that an item of FROM names, and give it its columns."""
        if written.arguments is not None:
            if written.name.lower() not in _JSON_TABLES:
                raise QueryError(f"There is no table-valued function {written.name}. Use json_each or json_tree.")
            source.columns = [SourceColumn(source, name, name, types.ANY) for name in _JSON_COLUMNS]
        elif written.select:
            source.select = self.select(written.select, scope.outer, common_tables)
            add_result_columns(source, source.select, [])
        elif not written.in_main and written.name.casefold() in common_tables:
            source.common_table = self._use_common_table(common_tables[written.name.casefold()], scope.outer)
            add_result_columns(source, source.common_table.select, source.common_table.names)
        else:
            source.table = self.tables.find(written.name)
            source.add_table_columns()

    def _use_common_table(self, definition: _CommonTableDefinition, outer: NameScope | None) -> CommonTable:
        """Return the bound form of a WITH table, binding it on its first use, and count this use.

        As in SQLite, the names that it does not define itself mean what they do in `outer`, where it is used.
        """
        if definition.bound is None:
            definition.bound, definition.being_bound = replace(definition.parsed), True
            terms_before, boundary = self._terms, NameScope(SelectCore(), outer, passed_names=definition.outer_names)
            self.select(definition.parsed.select, boundary, definition.common_tables, definition.bound)
            definition.being_bound = False
            self._terms_in[definition.bound] = self._terms - terms_before
        else:
            self._count_repeat(definition.bound)
            if not definition.being_bound:
                _check_same_outer_names(definition, outer)
        common_table = definition.bound
        if definition.being_bound and not common_table.select.cores:
            raise QueryError(
                f"{common_table.name} refers to itself before it has any rows. Start with a SELECT that does not."
            )
        common_table.recursive |= definition.being_bound
        common_table.uses += 1
        return common_table

    def _merge_using_column(
        self, name: str, source: FromSource, left: list[VisibleColumn], right: list[VisibleColumn], scope: NameScope
    ) -> Expression:
        """Make one visible column of the two that USING names, and return the condition that they are equal."""
        in_left, in_right = columns_named(name, left), columns_named(name, right)
        if not (in_left and in_right):
            raise QueryError(f"USING ({name}) needs that column in {source.alias} and in a table before it.")
        right.remove(in_right[0])
        left_value, right_value = in_left[0].node, in_right[0].node
        if source.join in ("RIGHT", "FULL"):
            in_left[0].node = (
                right_value
                if source.join == "RIGHT"
                else self._with_type(nodes.FunctionCall("coalesce", [left_value, right_value]))
            )
            if isinstance(left_value, nodes.ColumnReference) and _star_gives_merged_columns():
                scope.merged[left_value.column] = in_left[0].node
        return self._with_type(nodes.ComparisonOperation("=", left_value, right_value))

    # Results and order

    def _results(self, item: ResultColumn, scope: NameScope, common_tables: CommonTables) -> Iterator[ResultColumn]:
        """Yield the bound form of one written result. A star gives several."""
        written = item.node
        if isinstance(written, nodes.Star):
            yield from self._star(written.table, scope)
            return
        terms_before = self._terms
        node = self.expression(written, scope, common_tables)
        column = column_of(node)
        if not column:
            self._terms_in[node] = self._terms - terms_before
        result = ResultColumn(node, item.name, item.aliased, other_names=name_in_subquery(item))
        if isinstance(written, nodes.Identifier) and not item.aliased:
            *qualifiers, result.name = written.parts
            if column:
                spellings = (name for name in column.names if name.casefold() == result.name.casefold())
                result.name = next(spellings, column.name)
                result.table = qualifiers[0] if qualifiers and scope.sources_named(qualifiers[0]) else ""
        yield result

    def _star(self, table: str, scope: NameScope) -> Iterator[ResultColumn]:
        """Yield the results that `*` or `table.*` stands for."""
        sources = scope.sources_named(table) if table else scope.sources
        if not sources:
            star = f"{table}.*" if table else "*"
            raise QueryError(f"{star} names no table in FROM. A table that has an alias goes by that.")
        columns = [column for source in sources for column in visible_columns(source)] if table else scope.visible
        for visible in columns:
            if not visible.hidden:
                column = column_of(visible.node)
                node = scope.merged.get(column, visible.node) if table and column else visible.node
                yield ResultColumn(
                    node, visible.names[0], aliased=True, table=visible.table, other_names=visible.names[1:]
                )

    def _group_or_sort_key(
        self, parsed: Expression, scope: NameScope, common_tables: CommonTables, sorting: bool
    ) -> Expression:
        """Bind an item of GROUP BY or, with `sorting`, of ORDER BY. A number there is the position of a result."""
        if isinstance(parsed, nodes.Collate):
            return inference.with_type(
                parsed, [self._group_or_sort_key(parsed.operand, scope, common_tables, sorting)], self.evaluate
            )
        results, number = scope.core.results, result_position(parsed)
        if number is not None:
            if not 1 <= number <= len(results):
                raise QueryError(f"There is no result column {number}. They are numbered from 1 to {len(results)}.")
            self._count_repeat(results[number - 1].node)
            return results[number - 1].node
        # In ORDER BY alone, a name given with AS comes before a column's.
        if sorting and isinstance(parsed, nodes.Identifier) and len(parsed.parts) == 1:
            aliased = scope.aliases.get(parsed.parts[0].casefold())
            if aliased:
                self._count_repeat(aliased)
                return aliased
        node = self.expression(parsed, scope, common_tables)
        return next((result.node for result in results if same_expression(result.node, node)), node)

    def _sort_key(self, parsed: Expression, scopes: list[NameScope], common_tables: CommonTables) -> Expression:
        """Bind an item of ORDER BY. In a compound it must be some core's result, and becomes the first core's."""
        if len(scopes) == 1:
            return self._group_or_sort_key(parsed, scopes[0], common_tables, sorting=True)
        if isinstance(parsed, nodes.Collate):
            return inference.with_type(parsed, [self._sort_key(parsed.operand, scopes, common_tables)], self.evaluate)
        for scope in scopes:
            try:
                node = self._group_or_sort_key(parsed, scope, common_tables, sorting=True)
            except LimitError:
                raise
            except QueryError:
                continue
            for first, result in zip(scopes[0].core.results, scope.core.results, strict=True):
                if result.node is node:
                    return first.node
        raise QueryError("After UNION, INTERSECT or EXCEPT, ORDER BY takes the name or the number of a result.")

    # Expressions

    def _with_type(self, node: Expression) -> Expression:
        """Give a type to a new node whose operands are bound."""
        return inference.with_type(node, node.operands, self.evaluate)

    def _optional_expression(
        self, parsed: Expression | None, scope: NameScope, common_tables: CommonTables
    ) -> Expression | None:
        """Bind the expression of a clause that may be absent."""
        return parsed and self.expression(parsed, scope, common_tables)

    def expression(self, parsed: Expression, scope: NameScope, common_tables: CommonTables) -> Expression:
        """Return a copy of a parsed expression, with its names resolved and its types known."""
        terms_before = self._terms
        self._count_terms(1)
        operands = []
        for operand in parsed.operands:  # not a comprehension, which would halve the depth that fits in Python's stack
            operands.append(self.expression(operand, scope, common_tables))
        match parsed:
            case nodes.Identifier():
                return self._resolve_name(parsed, scope)
            case nodes.Placeholder(number):
                return self.constants.parameter(number)
            case nodes.LiteralValue() if parsed in self.constants.variable_literals:
                return self.constants.literal(parsed)
            case nodes.FunctionCall():
                node = self._call(parsed, operands, scope, common_tables)
                if parsed.name == "sum" and parsed.window and node.type is types.DECIMAL:
                    self._count_terms(3 * (self._terms - terms_before))  # it may be written four times
                return node
            case nodes.IsOperation() if _is_true_or_false(parsed.right) and isinstance(operands[1], nodes.BoundValue):
                return self._with_type(nodes.TruthTest(operands[0], bool(operands[1].value)))
            case nodes.SubqueryExpression(select):
                return self._with_type(replace(parsed, select=self.select(select, scope, common_tables)))
        return inference.with_type(parsed, operands, self.evaluate)

    def _resolve_name(self, parsed: nodes.Identifier, scope: NameScope) -> Expression:
        """Return what a name means in the innermost scope that knows it, or raise QueryError."""
        parts = parsed.parts
        if found := look_up(parts, scope):
            self._count_repeat(found)
            return found
        if len(parts) == 1 and parsed.quote == '"':  # SQLite takes it for text
            return constant(parts[0])
        if _is_true_or_false(parsed):
            return constant(int(parts[0].lower() == "true"))
        raise scope.no_such_column(parts)

    def _call(
        self, parsed: nodes.FunctionCall, args: list[Expression], scope: NameScope, common_tables: CommonTables
    ) -> Expression:
        """Bind a function call whose arguments are bound, and register an aggregate with the SELECT that it is over."""
        self.constants.fix_current_time(parsed.name, args)
        call = nodes.FunctionCall(parsed.name, args, parsed.distinct, self._order(parsed.order, scope, common_tables))
        call.filter = self._optional_expression(parsed.filter, scope, common_tables)
        call.window = parsed.window and self._window(parsed.window, scope, common_tables)
        node = self._with_type(call)
        if inference.is_aggregate(node):  # it runs over the rows of the innermost SELECT that it refers to
            used = outer_sources(node)
            owner = next((level for level in enclosing_scopes(scope) if used.intersection(level.sources)), scope)
            owner.core.aggregates.append(node)
        return node

    def _order(self, parsed: list[OrderingTerm], scope: NameScope, common_tables: CommonTables) -> list[OrderingTerm]:
        """Bind the ORDER BY of an aggregate or a window."""
        return [replace(item, node=self.expression(item.node, scope, common_tables)) for item in parsed]

    def _window(self, parsed: Window, scope: NameScope, common_tables: CommonTables) -> Window:
        """Bind a window, with the clauses that it inherits from named windows written into it."""
        unused = dict(scope.core.windows)
        while parsed.base:
            base = unused.pop(parsed.base.casefold(), None)
            if base is None:
                raise QueryError(f"There is no window {parsed.base}. Define it in WINDOW.")
            parsed = Window(base.base, parsed.partition or base.partition, parsed.order or base.order, parsed.frame)
            parsed.frame = parsed.frame or base.frame
        return Window(
            "",
            [self.expression(node, scope, common_tables) for node in parsed.partition],
            self._order(parsed.order, scope, common_tables),
            [part if isinstance(part, str) else self.expression(part, scope, common_tables) for part in parsed.frame],
        )


def _check_same_outer_names(definition: _CommonTableDefinition, outer: NameScope | None) -> None:
    """Raise QueryError if a further use of a WITH table gives one of its outer names another meaning."""
    for parts, meaning in list(definition.outer_names.items()):
        if not same_expression(look_up(list(parts), outer), meaning):
            raise QueryError(
                f"{definition.parsed.name} names {'.'.join(parts)}, which means something else in each place where "
                f"{definition.parsed.name} is used. Write it out as a subquery in each."
            )


@cache
def _star_gives_merged_columns() -> bool:
    """Ask the installed SQLite whether `a.*` shows the other table's value of a column in USING. Versions differ."""
    with closing(Database()) as database:
        [(value,)] = database.all("SELECT a.* FROM (SELECT 1 AS k) a RIGHT JOIN (SELECT 2 AS k) b USING (k)")
    return value is not None


def _is_true_or_false(parsed: Expression) -> bool:
    """Say whether an expression is the bare word TRUE or FALSE. A column may still have that name."""
    if not isinstance(parsed, nodes.Identifier) or parsed.quote:
        return False
    return ".".join(parsed.parts).lower() in ("true", "false")
