"""From a parsed statement to one whose names are columns, whose stars are lists, and whose expressions have types.

USING and NATURAL become ON, and an alias, a position or a window's name becomes what it stands for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from typing import Any

from rlj_om.errors import LimitError, QueryError
from rlj_om.statements import inference, limits, types
from rlj_om.statements.binding.scope import NameScope, VisibleColumn, named, outwards, visible_in
from rlj_om.statements.inference import constant, literal_value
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
from rlj_om.statements.syntax.tree import column_of, outer_sources, same
from rlj_om.statements.tables import TableDirectory, numbered

_JSON_TABLES = ("json_each", "json_tree", "jsonb_each", "jsonb_tree")
_JSON_COLUMNS = ("key", "value", "type", "atom", "id", "parent", "fullkey", "path", "json", "root")
_TIME_ARGUMENT = {"date": 0, "time": 0, "datetime": 0, "julianday": 0, "unixepoch": 0, "strftime": 1}


@dataclass(eq=False)
class _Definition:
    """A table that WITH defines. As in SQLite, it is bound only if it is used."""

    parsed: CommonTable
    commons: Mapping[str, _Definition]
    outer: NameScope | None
    bound: CommonTable | None = None
    open: bool = False  # it is being bound, so a use of it is recursive


Commons = Mapping[str, _Definition]


class Binder:
    def __init__(
        self, tables: TableDirectory, parameters: Mapping[int, Any], evaluate: Callable[[Expression], Any], length: int
    ) -> None:
        self.tables = tables
        self.parameters = parameters
        self.evaluate = evaluate
        self.now = datetime.now(UTC)  # one for the whole statement, however its parts are run
        # Each use of an alias or of a table that WITH defines is written out, so nested ones multiply.
        self._terms = 0
        self._most_terms = length + limits.MAX_REPEATED_TERMS
        self._terms_in: dict[Expression | CommonTable, int] = {}

    def _count_terms(self, count: int) -> None:
        self._terms += count
        if self._terms > self._most_terms:
            raise LimitError(
                f"The statement repeats over {limits.MAX_REPEATED_TERMS:,} terms, once its aliases and "
                "the tables of its WITH are written out. Nest them less deeply."
            )

    def _count_repeat(self, used: Expression | CommonTable) -> None:
        self._count_terms(self._terms_in.get(used, 0))

    def select(
        self, parsed: Select, outer: NameScope | None, commons: Commons, common: CommonTable | None = None
    ) -> Select:
        commons = dict(commons)
        own = [_Definition(item, commons, outer) for item in parsed.commons]
        if len({item.name.casefold() for item in parsed.commons}) < len(own):
            raise QueryError("WITH defines one name twice.")
        commons.update({definition.parsed.name.casefold(): definition for definition in own})
        select = Select([], parsed.operators)
        if common:
            common.select = select
        while True:  # a recursive table's types are those of its first rows, until the later ones widen them
            scopes, assumed = [], select.types
            for core in parsed.cores:
                scopes.append(self._core(core, outer, commons))
                select.cores = [scope.core for scope in scopes]
                if not (common and common.recursive):
                    select.types = assumed = _result_types(select, [])
            select.types = _result_types(select, assumed if common and common.recursive else [])
            if select.types == assumed:
                break
        select.order = [replace(item, node=self._sort_key(item.node, scopes, commons)) for item in parsed.order]
        alone = NameScope(SelectCore(), None)
        select.limit, select.offset = (self._maybe(node, alone, commons) for node in (parsed.limit, parsed.offset))
        select.commons = [definition.bound for definition in own if definition.bound]
        return select

    def _core(self, parsed: SelectCore, outer: NameScope | None, commons: Commons) -> NameScope:
        core = SelectCore(distinct=parsed.distinct, windows=parsed.windows)
        scope = NameScope(core, outer)
        self._count_terms(1)
        if parsed.values:
            core.values = [[self.expression(node, scope, commons) for node in row] for row in parsed.values]
            core.results = [ResultColumn(node, f"column{number}") for number, node in enumerate(core.values[0], 1)]
            return scope
        later: list[tuple[FromSource, FromSource]] = []
        core.sources, scope.visible = self._sources(parsed.sources, scope, commons, later)
        core.results = [result for item in parsed.results for result in self._results(item, scope, commons)]
        scope.aliases = {item.name.casefold(): item.node for item in reversed(core.results) if item.aliased}
        for source, written in later:  # these may name any table, and the results' aliases
            source.on = self._maybe(written.on, scope, commons) or source.on
            if written.arguments is not None:
                source.arguments = [self.expression(node, scope, commons) for node in written.arguments]
        core.where = self._maybe(parsed.where, scope, commons)
        core.group = [self._key(node, scope, commons, sorting=False) for node in parsed.group]
        core.having = self._maybe(parsed.having, scope, commons)
        return scope

    # FROM

    def _sources(
        self, parsed: list[FromSource], scope: NameScope, commons: Commons, later: list[tuple[FromSource, FromSource]]
    ) -> tuple[list[FromSource], list[VisibleColumn]]:
        sources: list[FromSource] = []
        visible: list[VisibleColumn] = []
        for written in parsed:
            source = FromSource(written.name, written.alias or written.name, written.arguments, join=written.join)
            if written.nested:
                source.nested, own = self._sources(written.nested, scope, commons, later)
            else:
                self._fill(source, written, scope, commons)
                scope.sources.append(source)
                own = visible_in(source)
            shared = [c.names[0] for c in own if not c.hidden and named(c.names[0], visible)] if written.natural else []
            tests = [self._merge(name, source, visible, own, scope) for name in shared or written.using]
            source.on = self._typed(nodes.Conjunction(tests)) if tests else None
            later.append((source, written))
            sources.append(source)
            visible += own
        return sources, visible

    def _fill(self, source: FromSource, written: FromSource, scope: NameScope, commons: Commons) -> None:
        names: list[str] = []
        if written.arguments is not None:
            if written.name.lower() not in _JSON_TABLES:
                raise QueryError(f"There is no table-valued function {written.name}. Use json_each or json_tree.")
            source.columns = [SourceColumn(source, name, name, types.ANY) for name in _JSON_COLUMNS]
            return
        if written.select:
            select = source.select = self.select(written.select, scope.outer, commons)
        elif not written.in_main and written.name.casefold() in commons:
            source.common = self._common(commons[written.name.casefold()])
            select, names = source.common.select, source.common.names
        else:
            source.table = self.tables.find(written.name)
            source.take_columns()
            return
        if names and len(names) != len(select.types):
            raise QueryError(f"{written.name} names {len(names)} columns, and its SELECT gives {len(select.types)}.")
        wanted = names or [result.name for result in select.cores[0].results]
        # SQLite lets no column of a subquery hide TRUE or FALSE.
        wanted = [f"column{n}" if name.lower() in ("true", "false") else name for n, name in enumerate(wanted, 1)]
        for number, name in enumerate(numbered(wanted)):
            source.columns.append(column := SourceColumn(source, name, f"column{number + 1}", select.types[number]))
            first = select.cores[0].results[number]
            if not names and name == first.name:  # one that repeats an earlier name goes only by its numbered name
                column.names += first.also
            column.has_affinity = inference.has_affinity(first.node)
            column.is_field = any(inference.is_field(core.results[number].node) for core in select.cores)

    def _common(self, definition: _Definition) -> CommonTable:
        if definition.bound is None:
            definition.bound, definition.open = replace(definition.parsed), True
            terms_before = self._terms
            self.select(definition.parsed.select, definition.outer, definition.commons, definition.bound)
            definition.open = False
            self._terms_in[definition.bound] = self._terms - terms_before
        else:
            self._count_repeat(definition.bound)
        common = definition.bound
        if definition.open and not common.select.cores:
            raise QueryError(
                f"{common.name} refers to itself before it has any rows. Start with a SELECT that does not."
            )
        common.recursive |= definition.open
        common.uses += 1
        return common

    def _merge(
        self, name: str, source: FromSource, left: list[VisibleColumn], right: list[VisibleColumn], scope: NameScope
    ) -> Expression:
        """Makes one column of the two that USING names, and gives the test that they are equal."""
        ours, theirs = named(name, left), named(name, right)
        if not (ours and theirs):
            raise QueryError(f"USING ({name}) needs that column in {source.alias} and in a table before it.")
        right.remove(theirs[0])
        a, b = ours[0].node, theirs[0].node
        if source.join in ("RIGHT", "FULL"):
            ours[0].node = b if source.join == "RIGHT" else self._typed(nodes.FunctionCall("coalesce", [a, b]))
            if isinstance(a, nodes.ColumnReference) and _star_gives_merged_columns():
                scope.merged[a.column] = ours[0].node
        return self._typed(nodes.ComparisonOperation("=", a, b))

    # Results and order

    def _results(self, item: ResultColumn, scope: NameScope, commons: Commons) -> Iterator[ResultColumn]:
        """Bind one written result. A star gives several."""
        written = item.node
        if isinstance(written, nodes.Star):
            yield from self._star(written.table, scope)
            return
        terms_before = self._terms
        node = self.expression(written, scope, commons)
        column = column_of(node)
        if not column:
            self._terms_in[node] = self._terms - terms_before
        result = ResultColumn(node, item.name, item.aliased, also=_name_in_subquery(item))
        if isinstance(written, nodes.Identifier) and not item.aliased:
            *qualifiers, result.name = written.parts
            if column:
                spellings = (name for name in column.names if name.casefold() == result.name.casefold())
                result.name = next(spellings, column.name)
                result.table = qualifiers[0] if qualifiers and scope.called(qualifiers[0]) else ""
        yield result

    def _star(self, table: str, scope: NameScope) -> Iterator[ResultColumn]:
        """Yield the results that `*` or `table.*` stands for."""
        if not (scope.called(table) if table else scope.sources):
            raise QueryError(f"{table}{table and '.'}* names no table in FROM. A table that has an alias goes by that.")
        for column in [c for source in scope.called(table) for c in visible_in(source)] if table else scope.visible:
            if not column.hidden:
                own = column_of(column.node)
                node = scope.merged.get(own, column.node) if table and own else column.node
                yield ResultColumn(node, column.names[0], aliased=True, table=column.table, also=column.names[1:])

    def _key(self, parsed: Expression, scope: NameScope, commons: Commons, sorting: bool) -> Expression:
        """An item of GROUP BY or ORDER BY, where a number is the position of a result."""
        if isinstance(parsed, nodes.Collate):
            return inference.typed(parsed, [self._key(parsed.operand, scope, commons, sorting)], self.evaluate)
        results, number = scope.core.results, _position(parsed)
        if number is not None:
            if not 1 <= number <= len(results):
                raise QueryError(f"There is no result column {number}. They are numbered from 1 to {len(results)}.")
            self._count_repeat(results[number - 1].node)
            return results[number - 1].node
        # In ORDER BY alone, a name given with AS comes before a column's.
        parts = parsed.parts if sorting and isinstance(parsed, nodes.Identifier) else []
        if len(parts) == 1 and (found := scope.aliases.get(parts[0].casefold())):
            self._count_repeat(found)
            return found
        node = self.expression(parsed, scope, commons)
        return next((result.node for result in results if same(result.node, node)), node)

    def _sort_key(self, parsed: Expression, scopes: list[NameScope], commons: Commons) -> Expression:
        """In a compound it must be a result of one of the cores, and stands as that of the first."""
        if len(scopes) == 1:
            return self._key(parsed, scopes[0], commons, sorting=True)
        if isinstance(parsed, nodes.Collate):
            return inference.typed(parsed, [self._sort_key(parsed.operand, scopes, commons)], self.evaluate)
        for scope in scopes:
            try:
                node = self._key(parsed, scope, commons, sorting=True)
            except LimitError:
                raise
            except QueryError:
                continue
            for first, result in zip(scopes[0].core.results, scope.core.results, strict=True):
                if result.node is node:
                    return first.node
        raise QueryError("After UNION, INTERSECT or EXCEPT, ORDER BY takes the name or the number of a result.")

    # Expressions

    def _typed(self, node: Expression) -> Expression:
        """Give a type to a new node whose operands are bound."""
        return inference.typed(node, node.operands, self.evaluate)

    def _maybe(self, parsed: Expression | None, scope: NameScope, commons: Commons) -> Expression | None:
        return parsed and self.expression(parsed, scope, commons)

    def expression(self, parsed: Expression, scope: NameScope, commons: Commons) -> Expression:
        """Return a copy of a parsed expression, with its names resolved and its types known."""
        terms_before = self._terms
        self._count_terms(1)
        operands = []
        for operand in parsed.operands:  # not a comprehension, which would halve the depth that fits in Python's stack
            operands.append(self.expression(operand, scope, commons))
        match parsed:
            case nodes.Identifier():
                return self._name(parsed, scope)
            case nodes.Placeholder(number):
                return constant(self.parameters[number])
            case nodes.FunctionCall():
                node = self._call(parsed, operands, scope, commons)
                if parsed.name == "sum" and parsed.window and node.type is types.DECIMAL:
                    self._count_terms(3 * (self._terms - terms_before))  # it may be written four times
                return node
            case nodes.IsOperation() if _is_truth(parsed.right) and isinstance(operands[1], nodes.BoundValue):
                return self._typed(nodes.TruthTest(operands[0], bool(operands[1].value)))
            case nodes.SubqueryExpression(select):
                return self._typed(replace(parsed, select=self.select(select, scope, commons)))
        return inference.typed(parsed, operands, self.evaluate)

    def _name(self, parsed: nodes.Identifier, scope: NameScope) -> Expression:
        parts = parsed.parts
        for level in outwards(scope):
            if found := level.find(parts):
                self._count_repeat(found)
                return found
        if len(parts) == 1 and parsed.quote == '"':  # SQLite takes it for text
            return constant(parts[0])
        if _is_truth(parsed):
            return constant(int(parts[0].lower() == "true"))
        raise scope.missing(parts)

    def _call(
        self, parsed: nodes.FunctionCall, args: list[Expression], scope: NameScope, commons: Commons
    ) -> Expression:
        if (position := _TIME_ARGUMENT.get(parsed.name)) is not None and position <= len(args):
            given = args[position] if position < len(args) else constant("now")
            if isinstance(given, nodes.LiteralValue | nodes.BoundValue) and str(self.evaluate(given)).lower() == "now":
                args[position : position + 1] = [constant(f"{self.now:%Y-%m-%d %H:%M:%S.%f}"[:-3] + "Z")]
        call = nodes.FunctionCall(parsed.name, args, parsed.distinct, self._order(parsed.order, scope, commons))
        call.filter = self._maybe(parsed.filter, scope, commons)
        call.window = parsed.window and self._window(parsed.window, scope, commons)
        node = self._typed(call)
        if inference.is_aggregate(node):  # it runs over the rows of the innermost SELECT that it refers to
            used = outer_sources(node)
            next((s for s in outwards(scope) if used.intersection(s.sources)), scope).core.aggregates.append(node)
        return node

    def _order(self, parsed: list[OrderingTerm], scope: NameScope, commons: Commons) -> list[OrderingTerm]:
        return [replace(item, node=self.expression(item.node, scope, commons)) for item in parsed]

    def _window(self, parsed: Window, scope: NameScope, commons: Commons) -> Window:
        unused = dict(scope.core.windows)
        while parsed.base:
            base = unused.pop(parsed.base.casefold(), None)
            if base is None:
                raise QueryError(f"There is no window {parsed.base}. Define it in WINDOW.")
            parsed = Window(base.base, parsed.partition or base.partition, parsed.order or base.order, parsed.frame)
            parsed.frame = parsed.frame or base.frame
        return Window(
            "",
            [self.expression(node, scope, commons) for node in parsed.partition],
            self._order(parsed.order, scope, commons),
            [part if isinstance(part, str) else self.expression(part, scope, commons) for part in parsed.frame],
        )


@cache
def _star_gives_merged_columns() -> bool:
    """Ask the installed SQLite whether `a.*` shows the other table's value of a column in USING. Versions differ."""
    with closing(Database()) as database:
        [(value,)] = database.all("SELECT a.* FROM (SELECT 1 AS k) a RIGHT JOIN (SELECT 2 AS k) b USING (k)")
    return value is not None


def _position(parsed: Expression) -> int | None:
    """Return the small integer that an expression is, under any signs, which SQLite takes for a result's position."""
    sign = 1
    while isinstance(parsed, nodes.UnaryPlus | nodes.UnaryMinus):
        sign, parsed = -sign if isinstance(parsed, nodes.UnaryMinus) else sign, parsed.operand
    number = literal_value(parsed.text) if isinstance(parsed, nodes.LiteralValue) else None
    return sign * number if type(number) is int and abs(number) < 2**31 else None


def _name_in_subquery(item: ResultColumn) -> tuple[str, ...]:
    """Return the name by which an outer query knows a result that is a column, perhaps with COLLATE, as written."""
    node = item.node
    while isinstance(node, nodes.Collate):
        node = node.operand
    return (node.parts[-1],) if isinstance(node, nodes.Identifier) and not item.aliased else ()


def _is_truth(parsed: Expression) -> bool:
    """Say whether it is TRUE or FALSE, unless a column has that name."""
    if not isinstance(parsed, nodes.Identifier) or parsed.quote:
        return False
    return ".".join(parsed.parts).lower() in ("true", "false")


def _result_types(select: Select, assumed: list[types.SqlType]) -> list[types.SqlType]:
    rows = [row for core in select.cores for row in core.values or [[result.node for result in core.results]]]
    if len(set(map(len, rows))) > 1:
        raise QueryError("The parts of a UNION, INTERSECT, EXCEPT or VALUES must have the same number of columns.")
    found = []
    for column in zip(*rows, strict=True):
        own = types.common([node.type for node in inference.beside_decimals(list(column))])
        # In SQLite a subquery's column has the collation of its first row.
        found.append(own if column[0].type.collation else own.uncollated)
    return [types.common(list(pair)) for pair in zip(found, assumed, strict=True)] if assumed else found
