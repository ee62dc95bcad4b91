"""A SELECT statement as a query."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from sqlglot import exp

from rlj_om.api.expressions import Condition, Expr, asc, desc, term_of
from rlj_om.api.query import Rows
from rlj_om.errors import QueryError
from rlj_om.schema.table import Column
from rlj_om.sql.conditions import condition, filters, links
from rlj_om.sql.scope import Scope
from rlj_om.sql.syntax import Tree, bare, only, parse, unsupported, written
from rlj_om.sql.values import field, value


class Statement(NamedTuple):
    names: list[str]  # of the result's columns; no two are the same
    query: Rows[tuple[Any, ...]]
    explain: bool


class _Result(NamedTuple):
    name: str
    table: str  # tells it from another of its name
    value: Expr


def translate(sql: str, models: Iterable[type[Any]]) -> Statement:
    """The query that a SELECT means, with the models as its tables. Raises QueryError for anything it cannot say."""
    try:
        select, explain = parse(sql)
        return Statement(*_query(select, Scope(list(models))), explain)
    except RecursionError:
        raise QueryError("The statement is nested too deeply. Use fewer brackets, or IN for a list.") from None


def _query(select: exp.Select, scope: Scope) -> tuple[list[str], Any]:
    only(select, "expressions", "distinct", "from_", "joins", "where", "group", "having", "order", "limit", "offset")
    clauses, tables = select.args, links(select, scope)
    results = [result for item in select.expressions for result in _results(item, scope)]
    if not results:
        raise QueryError("Syntax error: SELECT needs a column, or *.")
    given = {item.alias for item in select.expressions}
    scope.results = {result.name.casefold(): result.value for result in reversed(results) if result.name in given}

    where: list[Condition] = []
    for position, part in filters(select, scope):
        # In `FROM a, b WHERE a.id = b.a`, the join's condition is in WHERE.
        link = tables[position]
        unlinked = position and not link.outer and clauses["joins"][position - 1].args.get("on") in (None, exp.true())
        (link.conditions if unlinked else where).append(part)
    query = tables[0].entry.model.find()
    for link in tables[1:]:
        query = (query.left_join if link.outer else query.join)(link.entry.source, on=link.on)
    query = query.where(*where).select(*[result.value for result in results])

    if group := clauses.get("group"):
        only(group, "expressions")
        query = query.group_by(*[_key(item, results, scope) for item in group.expressions])
    if having := clauses.get("having"):
        query = query.having(condition(having.this, scope))
    if distinct := clauses.get("distinct"):
        only(distinct, within=" after DISTINCT")
        query = query.distinct()
    if order := clauses.get("order"):
        only(order, "expressions")
        query = query.sort_by(*[_sort(item, results, scope) for item in order.expressions])
    if (limit := _count(clauses.get("limit"), scope)) >= 0:
        query = query.limit(limit)
    if (offset := _count(clauses.get("offset"), scope)) > 0:
        query = query.offset(offset)
    return _names(results), query


def _results(item: Tree, scope: Scope) -> Iterator[_Result]:
    if isinstance(item, exp.Star) or (isinstance(item, exp.Column) and item.is_star):
        named = scope.starred(item)
        for entry in [named] if named else scope.entries:
            for name in entry.model.model_fields:
                if (named or name not in entry.merged) and (column := entry.column([name])) is not None:
                    yield _Result(name, entry.name, column)
        return
    found = field(item.unalias(), scope)
    term = term_of(found)
    if item.alias or not isinstance(term, Column):
        yield _Result(item.alias or written(item), "", found)
    else:
        yield _Result(".".join(term.names), item.text("table"), found)


def _names(results: list[_Result]) -> list[str]:
    counts = Counter(result.name for result in results)
    seen: Counter[str] = Counter()
    names = []
    for name, table, _ in results:
        name = f"{table}.{name}" if table and counts[name] > 1 else name
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}:{seen[name]}")
    return names


def _key(tree: Tree, results: list[_Result], scope: Scope) -> Expr:
    """An item of GROUP BY or ORDER BY, where a number is the position of a result."""
    found = value(tree, scope)
    if not (isinstance(bare(tree), exp.Literal) and type(found) is int):
        return field(tree, scope)
    if not 1 <= found <= len(results):
        raise QueryError(f"There is no result column {found}. They are numbered from 1 to {len(results)}.")
    return results[found - 1].value


def _sort(item: exp.Ordered, results: list[_Result], scope: Scope) -> Any:
    only(item, "this", "desc", "nulls_first")
    descending, key = bool(item.args.get("desc")), bare(item.this)
    if bool(item.args.get("nulls_first")) == descending:
        raise unsupported(item, "NULLS FIRST with DESC" if descending else "NULLS LAST with ASC")
    # Here alone, a name given with AS comes before a column's.
    found = scope.results.get(key.name.casefold()) if isinstance(key, exp.Column) and not key.table else None
    return (desc if descending else asc)(_key(key, results, scope) if found is None else found)


def _count(clause: Tree, scope: Scope) -> int:
    """The number after LIMIT or OFFSET. As in SQLite, a negative one is the same as none."""
    if clause is None or clause.expression == exp.var("ALL"):
        return -1
    if not isinstance(clause, exp.Limit | exp.Offset):
        raise unsupported(clause)
    only(clause, "expression")
    number = value(clause.expression, scope)
    if type(number) is not int:
        raise QueryError(f"{written(clause).strip()} needs a whole number.")
    return number
