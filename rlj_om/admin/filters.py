"""The filters of a list, and their translation into the conditions of a query."""

import operator
import re
from collections.abc import Callable
from functools import reduce
from typing import Any, ClassVar

from starlette_admin.filters import BaseFilter, FilterApplyContext, FilterDataType, FilterGroup, FilterRule

from rlj_om import Condition, Expr, func
from rlj_om.admin.tables import AdminTable
from rlj_om.admin.values import FieldText


class ColumnFilter(BaseFilter):
    """A test of one column, against a value that the user has typed."""

    test: ClassVar[Callable[[Expr, Any], Condition]]
    uses_index: ClassVar[bool]

    def parse_value(self, raw: str | list[str]) -> str:
        """Return the value as typed. starlette-admin takes one with a comma for a list, and leaves its quotes on."""
        if isinstance(raw, str):
            return raw
        text = ",".join(raw)
        is_quoted = text.startswith('"') and text.endswith('"')
        return re.sub(r'\\(["\\])', r"\1", text[1:-1]) if is_quoted else text

    def apply(self, ctx: FilterApplyContext) -> Condition:
        return type(self).test(ctx.query, ctx.value)


def _filter(
    name: str, label: str, test: Callable[[Expr, Any], Condition], uses_index: bool = True, takes_value: bool = True
) -> type[ColumnFilter]:
    data_type = FilterDataType.STRING if takes_value else FilterDataType.NONE
    attributes = {"name": name, "label": label, "test": test, "uses_index": uses_index, "data_type": data_type}
    return type(name, (ColumnFilter,), attributes)


def contains(column: Expr, text: str) -> Condition:
    """Return the condition that a column has this text in it, in any letter case."""
    found: Condition = func.lower(column).contains(func.lower(text))
    return found


_EQUALITY = [_filter("eq", "is", operator.eq), _filter("neq", "is not", operator.ne, uses_index=False)]
_ORDER = [
    _filter("gt", "is above", operator.gt),
    _filter("gte", "is at least", operator.ge),
    _filter("lt", "is below", operator.lt),
    _filter("lte", "is at most", operator.le),
]
_TEXT = [
    _filter("startswith", "starts with", Expr.startswith),
    _filter("contains", "contains", contains, uses_index=False),
]
_NULLS = [
    _filter("is_null", "is null", lambda column, _: column.is_null(), takes_value=False),
    _filter("is_not_null", "is not null", lambda column, _: column.is_not_null(), uses_index=False, takes_value=False),
]
_BY_NAME = {item.name: item for item in (*_EQUALITY, *_ORDER, *_TEXT, *_NULLS)}


def filters_for(field: FieldText) -> list[type[BaseFilter]]:
    """List the filters that a field offers. A secret has none, since they could be used to guess it."""
    if not field.is_comparable:
        return []
    by_type = _TEXT if field.is_text else [] if field.choices else _ORDER
    return [*_EQUALITY, *by_type, *(_NULLS if field.description.nullable else [])]


def equality_filter(values: dict[str, str]) -> str:
    """Return the `filter` parameter of a list of the rows whose fields have these texts."""
    escaped = {name: re.sub(r'(["\\])', r"\\\1", text) for name, text in values.items()}
    return " AND ".join(f'{name}__eq="{text}"' for name, text in escaped.items())


def conditions_of(table: AdminTable, node: FilterGroup | FilterRule) -> list[Condition]:
    """Translate a filter into conditions that must all hold. Raise ValueError if a value does not suit its field."""
    if isinstance(node, FilterGroup):
        parts = [condition for rule in node.rules for condition in conditions_of(table, rule)]
        return [reduce(operator.or_ if node.logic == "or" else operator.and_, parts)] if parts else []
    try:
        value = None if node.value is None else table.fields[node.field].parse(node.value)
    except ValueError as error:
        raise ValueError(f"The filter on {node.field} is not valid: {error}") from None
    return [_BY_NAME[node.filter]().apply(FilterApplyContext(table.column(node.field), node.field, value))]


def unindexed_in(table: AdminTable, node: FilterGroup | FilterRule) -> list[str]:
    """Describe each test in a filter that no index serves."""
    if isinstance(node, FilterGroup):
        return [work for rule in node.rules for work in unindexed_in(table, rule)]
    if not table.fields[node.field].description.indexed:
        return [f"filtering on {node.field}"]
    chosen = _BY_NAME[node.filter]
    return [] if chosen.uses_index else [f"the filter “{node.field} {chosen.label}”"]
