"""Provides `func`: the aggregates, and every function in the registry of `expr/functions.py`."""

from collections.abc import Callable
from copy import deepcopy
from decimal import Decimal
from difflib import get_close_matches
from functools import cache
from inspect import signature
from typing import Any, cast

from rlj_om.api.expressions import operands
from rlj_om.api.expressions.terms import Condition, Expr, node_of, operand_of, term_of
from rlj_om.errors import QueryError
from rlj_om.expr import aggregates, full_text, functions
from rlj_om.expr.aggregates import AggregateFunction
from rlj_om.expr.compile import item_converter
from rlj_om.expr.functions import FUNCTIONS, Function
from rlj_om.expr.nodes import (
    NULL,
    Aggregate,
    Case,
    Constant,
    ScalarCall,
    Term,
    Value,
    is_list,
    kind_of,
    single_value_kind,
)
from rlj_om.owned_caches import cached_on_owner
from rlj_om.schema.records.record import WRONG_TYPE_ERRORS
from rlj_om.schema.tables.table import Column
from rlj_om.schema.values import geo, kinds

_CASTS: dict[Any, kinds.Kind] = {int: kinds.INT, float: kinds.FLOAT, Decimal: kinds.DECIMAL, str: kinds.TEXT}


def _aggregate(function: AggregateFunction, field: Any) -> Any:
    """Return an aggregate of the field, once the field's kind is found to suit it."""
    term = term_of(field)
    if function.takes and single_value_kind(term) not in function.takes:
        raise QueryError(
            f"func.{function.name}() is for numbers and durations, and {field} is not one. Use count, min or max."
        )
    return Expr(Aggregate(function, term, function.gives(single_value_kind(term))))


def _list_field(name: str, term: Term) -> Column:
    """Return the list field that a term is, or that it appends to or removes from. Raise QueryError if it is none."""
    while isinstance(term, ScalarCall) and term.function in (functions.APPEND, functions.REMOVE):
        term = term.args[0]
    if not (isinstance(term, Column) and is_list(term)):
        raise QueryError(f"func.{name}() takes a list field and items, as in func.{name}(Post.tags, 'new').")
    return term


def _item_to_append(item: Any) -> Term:
    if item is None:
        return NULL
    return term_of(item) if isinstance(item, Expr) else Value(deepcopy(item))


@cached_on_owner()  # so that equal expressions are made of the same objects
def _item_form(column: Column) -> Callable[[Any], Any]:
    """Return the function that makes an item of a list field comparable."""
    return item_converter(column) or kinds.unwrap


def _item_to_remove(column: Column, item: Any) -> Term:
    """Return the term for an item, in the form in which the list's own items are compared."""
    if item is None:
        return NULL
    if isinstance(item, Expr):
        raise QueryError("func.remove() takes values, not fields.")
    return Value(operands.equality_constant(column, item))


@cache
def _expression_builder(function: Function) -> Callable[..., Any]:
    """Return the callable behind `func.<name>`, which binds its arguments and builds the expression."""
    parameters = signature(function.python)

    def call(*args: Any, **options: Any) -> Expr:
        try:
            bound = parameters.bind(*args, **options)
        except TypeError as error:
            raise QueryError(f"func.{function.name}({', '.join(parameters.parameters)}): {error}.") from None
        if bound.kwargs:  # one before them was left out
            bound.apply_defaults()
        return Expr(operands.call(function, {name: operand_of(value) for name, value in bound.arguments.items()}))

    return call


class Functions:
    """The class of `func`. The methods here are typed, and the other functions are looked up by name."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in FUNCTIONS:
            near = "".join(f" Did you mean {other}?" for other in get_close_matches(name, dir(self), 1))
            raise AttributeError(f"There is no func.{name}.{near}")
        return _expression_builder(FUNCTIONS[name])

    def __dir__(self) -> list[str]:
        return [name for name in (*vars(Functions), *FUNCTIONS) if not name.startswith("_")]

    def count(self, field: Any = None) -> int:
        """Count the rows, or those where the field is not NULL."""
        rows = Aggregate(aggregates.COUNT, None, kinds.INT)
        return cast(int, Expr(rows) if field is None else _aggregate(aggregates.COUNT, field))

    def count_distinct(self, field: Any) -> int:
        """Count the different values of the field, other than NULL."""
        return cast(int, _aggregate(aggregates.COUNT_DISTINCT, field))

    def sum(self, field: Any) -> Any:
        """Add up the field's values, exactly for Decimals. The result is None where there are no values."""
        return _aggregate(aggregates.SUM, field)

    def avg(self, field: Any) -> Any:
        """Average the field's values. The result is None where there are no values."""
        return _aggregate(aggregates.AVG, field)

    def median(self, field: Any) -> Any:
        """Give the middle one of the field's values, or the mean of the middle two. It is None where there are none."""
        return _aggregate(aggregates.MEDIAN, field)

    def percentile(self, field: Any, fraction: float | Decimal) -> Any:
        """Give the value that lies a fraction of the way through the field's values, as in `percentile(x, 0.95)`.

        Between two values it interpolates, as SQL's PERCENTILE_CONT does. It is None where there are no values.
        """
        if type(fraction) not in (int, float, Decimal) or not 0 <= kinds.as_double(fraction) <= 1:
            raise QueryError(f"func.percentile() takes a fraction from 0 to 1, such as 0.95, not {fraction!r}.")
        return _aggregate(aggregates.percentile(kinds.as_decimal(float(fraction)).normalize()), field)

    def append(self, field: Any, *items: Any) -> Any:
        """Give a list field with these items at its end, as in `update(tags=func.append(Post.tags, "new"))`."""
        term = term_of(field)
        _list_field("append", term)
        return Expr(ScalarCall(functions.APPEND, (term, *map(_item_to_append, items)), kinds.ANY))

    def remove(self, field: Any, *items: Any) -> Any:
        """Give a list field without any item that equals one of these. An item that is not there is no error."""
        term = term_of(field)
        column = _list_field("remove", term)
        unwanted = [_item_to_remove(column, item) for item in items]
        return Expr(ScalarCall(functions.REMOVE, (term, Constant(_item_form(column)), *unwanted), kinds.ANY))

    def min(self, field: Any) -> Any:
        """Give the field's least value, or None where there are no values."""
        return _aggregate(aggregates.MIN, field)

    def max(self, field: Any) -> Any:
        """Give the field's greatest value, or None where there are no values."""
        return _aggregate(aggregates.MAX, field)

    def case(self, *branches: tuple[Condition | bool, Any], else_: Any = None) -> Any:
        """Give the value beside the first condition that is true, or else `else_`."""
        if not branches or not all(isinstance(branch, tuple) and len(branch) == 2 for branch in branches):
            raise QueryError("func.case() takes pairs, as in func.case((Order.total > 100, 'large'), else_='small').")
        given = [*(result for _, result in branches), else_]
        (*results, otherwise), kind = operands.alternatives("case", list(map(operand_of, given)))
        tests = [node_of(condition) for condition, _ in branches]
        return Expr(Case(tuple(zip(tests, results, strict=True)), otherwise, kind))

    def coalesce(self, *values: Any) -> Any:
        """Give the first of the values that is not NULL."""
        return Expr(ScalarCall(functions.COALESCE, *operands.alternatives("coalesce", list(map(operand_of, values)))))

    def nullif(self, field: Any, value: Any) -> Any:
        """Give the field's value, or NULL where that equals `value`."""
        term = term_of(field)
        return field if value is None else Expr(Case(((node_of(field == value), NULL),), term, single_value_kind(term)))

    def cast(self, field: Any, to: type[int | float | Decimal | str]) -> Any:
        """Convert as SQLite's CAST does: text gives the number that it starts with, or 0; `int` drops a fraction."""
        if to not in tuple(_CASTS):
            raise QueryError(f"func.cast() converts to int, float, Decimal or str, not {to!r}.")
        term = term_of(field)
        if to is not str and single_value_kind(term) not in (*_CASTS.values(), kinds.BOOL, kinds.BYTES, kinds.ANY):
            raise QueryError(f"{field} is a {kind_of(term).name}, which is no number. For a date, use func.extract().")
        return Expr(ScalarCall(functions.CAST, (term, Constant(to)), _CASTS[to]))

    def score(self, field: Any) -> int:
        """Count how often the words that the query looks for, with `%` or `search()`, occur in the field."""
        column = operands.searchable_column(term_of(field))
        return cast(int, Expr(ScalarCall(full_text.SCORE, (column, Constant(column.options.language)), kinds.INT)))

    def snippet(self, field: Any, words: int = 20) -> Any:
        """Give the part of the field that best shows why its row matched the query's `search()` or `%`.

        It is HTML that is safe to put in a page: the text is escaped, and each match is inside `<mark>`.
        """
        column = operands.searchable_column(term_of(field))
        if column.kind is not kinds.TEXT:
            raise QueryError(f"func.snippet() is for text, and {column} is not.")
        if type(words) is not int or words < 1:
            raise QueryError(f"func.snippet() shows 1 or more words, not {words!r}.")
        arguments = (column, Constant(column.options.language), Constant(words))
        return Expr(ScalarCall(full_text.SNIPPET, arguments, kinds.TEXT))

    def distance(self, field: Any, point: Any) -> float:
        """Give the metres from the field to a point: Coordinates, a GeoFilter's centre, or another field."""
        try:
            terms = (term_of(field), point._term if isinstance(point, Expr) else Value(_point(point)))
        except WRONG_TYPE_ERRORS:
            terms = ()  # type: ignore[assignment]
        if not terms or any(kind_of(term) is not kinds.GEO for term in terms if not isinstance(term, Value)):
            raise QueryError(
                "func.distance() takes a Coordinates field, and another or Coordinates(latitude=..., longitude=...)."
            )
        return cast(float, Expr(ScalarCall(functions.DISTANCE, terms, kinds.FLOAT)))


func = Functions()
"""SQL's functions and aggregates, as in `func.sum(Order.total)`. The manual's page on functions lists them all."""


def _point(point: Any) -> geo.Point:
    """Return a point's longitude and latitude. Raise ValueError if either is out of range."""
    longitude, latitude = geo.point((point.longitude, point.latitude))  # a bare pair could be in either order
    if not (abs(longitude) <= 180 and abs(latitude) <= 90):
        raise ValueError
    return longitude, latitude
