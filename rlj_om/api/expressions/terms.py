"""Expressions such as `Order.total`, and the conditions and sort keys that are built from them."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any, NoReturn

from msgspec.structs import replace
from redis_om import GeoFilter

from rlj_om.api.expressions import operands
from rlj_om.errors import QueryError
from rlj_om.expr import full_text, functions, nodes, wording
from rlj_om.expr.functions import Function
from rlj_om.expr.logic import combine, membership, negate, truth_value
from rlj_om.expr.nodes import (
    FALSE,
    SWAPPED_OPERATORS,
    UNKNOWN,
    And,
    Compare,
    IsNull,
    Or,
    Predicate,
    SortKey,
    Term,
    Test,
    Value,
    as_single_value,
    is_list,
    kind_of,
)
from rlj_om.schema.tables.table import Column
from rlj_om.schema.text.phrases import Phrase
from rlj_om.schema.text.search_box import parse_words
from rlj_om.schema.values import geo, kinds
from rlj_om.schema.values.types import FieldType
from rlj_om.schema.values.words import splitting, stems

_MAX_DEPTH = 50  # well within what Python can walk and compile
_COLLECTIONS = (list, tuple, set, frozenset)


class _NoTruth:
    """A base class that refuses `bool()`, so that `and`, `or` and `not` cannot drop a condition in silence."""

    __slots__ = ()

    def __bool__(self) -> NoReturn:
        raise QueryError(
            "A condition has no truth value in Python, so `and`, `or`, `not`, `in` and `1 < x < 3` cannot work. "
            "Write (a) & (b), (a) | (b), ~(a), x << [1, 2] or (1 < x) & (x < 3), with the brackets."
        )


class Condition(_NoTruth):
    """A test that is true, false or NULL for each row. Combine conditions with `&`, `|` and `~`."""

    __slots__ = ("_depth", "_node")

    def __init__(self, node: Predicate, depth: int = 0) -> None:
        if depth > _MAX_DEPTH:
            raise QueryError(f"& and | may nest {_MAX_DEPTH} levels deep. A chain of just one of them has no limit.")
        self._node = node
        self._depth = depth

    def _combined(self, op: type[And | Or], other: Any) -> "Condition":
        """Join two conditions with AND or OR. A side that has the same operator is flattened, so it adds no depth."""
        sides = [self, other if other.__class__ is Condition else Condition(node_of(other))]
        depth = max(side._depth if side._node.__class__ is op else side._depth + 1 for side in sides)
        return Condition(combine(op, [side._node for side in sides]), depth)

    def __and__(self, other: "Condition | bool") -> "Condition":
        return self._combined(And, other)

    def __or__(self, other: "Condition | bool") -> "Condition":
        return self._combined(Or, other)

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> "Condition":
        return Condition(negate(self._node), self._depth)

    def label(self, name: str) -> "Expr":
        """Return the condition as a named value to select: True, False or None."""
        return Expr(term_of(self)).label(name)

    def __repr__(self) -> str:
        return f"<{wording.term(self._node)}>"


def node_of(condition: Any) -> Predicate:
    """Return the predicate of a condition, or of a boolean field. Raise QueryError for anything else."""
    if condition.__class__ is Condition:
        node: Predicate = condition._node
        return node
    if isinstance(condition, Expr) and kind_of(condition._term) is kinds.BOOL:
        return node_of(condition == True)
    raise QueryError(
        f"{condition!r} is not a condition. Compare a field of the model class, as in Order.total > 20 or "
        "Order.clientid == None; not one of an instance, and not with `is` or `in`. For a relation, use any() or "
        "has(), or compare it with a row."
    )


def term_of(expression: Any) -> Term:
    """Return the term of an expression, or of a condition that is used as a value."""
    if isinstance(expression, Condition):
        return truth_value(expression._node)
    if not isinstance(expression, Expr):
        operands.refuse_query(expression)
        raise QueryError(f"{expression!r} is not a field. Use one of the model class, as in Order.total.")
    return expression._term


def operand_of(value: Any) -> Any:
    """Return an expression's term, or a constant as it is."""
    operands.refuse_query(value)
    return term_of(value) if isinstance(value, (Expr, Condition)) else value


class Expr(_NoTruth):
    """A field of a model, or a value computed from fields."""

    _label: str | None = None
    _type: FieldType | None = None  # of an item of a dict or a list
    _plain_class: type | None = None  # int or str, if a constant of that class needs no conversion
    __iter__ = None  # or Python would iterate with __getitem__, for ever

    def __init__(self, term: Term) -> None:
        self._term = term
        if isinstance(term, Column):
            if (plain_class := operands.plain_class(term)) in (int, str):
                self._plain_class = plain_class
            for name in vars(Expr).keys() & term.type.field_names:
                self.__getattr__(name)  # an embedded model's field wins over a method of its name

    def __getattr__(self, name: str) -> "Expr":
        term = None if name.startswith("_") else self._term
        if not isinstance(term, Column) or name not in term.type.field_names:
            raise AttributeError(f"{wording.term(term)} has no field {name!r}")
        self.__dict__[name] = child = field_of(term.source.column(*term.names, name))
        return child

    def __repr__(self) -> str:
        return wording.term(self._term)

    __hash__ = object.__hash__

    def __getitem__(self, key: Any) -> "Expr":
        """Give the value of a dict's key, or the item at a list's index, or NULL where there is none."""
        term, own = operands.item_of(self._term, self._type, key)
        found = Expr(term)
        found._type = own
        return found

    def label(self, name: str) -> "Expr":
        """Give the value a name, for the results of `select` and `values`, and for `sort_by`."""
        if not isinstance(name, str) or not name or name[0] in "_-":
            raise QueryError(f"A label is text that does not start with _ or -, unlike {name!r}.")
        labelled = Expr(self._term)
        labelled._label, labelled._type = name, self._type
        return labelled

    def nulls_last(self) -> "Ordering":
        """Sort by this value in ascending order, with NULL last."""
        return asc(self).nulls_last()

    def where(self, *conditions: Condition | bool) -> "Expr":
        """Restrict an aggregate to the rows that meet every condition, as SQL's FILTER does."""
        term = self._term
        if not isinstance(term, nodes.Aggregate) or not conditions:
            raise QueryError(f"{self}.where() needs an aggregate and a condition, as in func.count().where(A.x > 1).")
        value, kind = (term.term, nodes.single_value_kind(term.term)) if term.term else (Value(1), kinds.INT)
        chosen = nodes.Case(((combine(And, map(node_of, conditions)), value),), nodes.NULL, kind)
        filtered = Expr(nodes.Aggregate(term.function, chosen, term.kind))
        filtered._label = self._label
        return filtered

    def _compare(self, op: str, other: Any) -> Condition:
        """Return the condition `self op other`, where `other` is an expression, None, a GeoFilter or a constant."""
        term, given = self._term, other.__class__
        if given is self._plain_class and op != "!=" and (given is int or other.isascii()):  # the usual case
            return Condition(Compare(op, term, Value(other)))
        many = is_list(term)
        if isinstance(other, Expr) and is_list(other._term):
            return (
                Condition(Compare(op, as_single_value(term), as_single_value(other._term)))
                if many
                else other._compare(SWAPPED_OPERATORS[op], self)
            )
        if op == "!=":
            return ~self._compare("==", other)
        if other is None:
            null = IsNull(term)
            # Ordering against NULL is UNKNOWN, negated or not. The field stays, to be checked against the query.
            return Condition(null if op == "==" else And((UNKNOWN, Or((UNKNOWN, null)))))
        if isinstance(other, Expr):
            return Condition(Compare(op, *operands.comparable(term, other._term)))
        if kind_of(term) is kinds.GEO and isinstance(other, GeoFilter) and op == "==":
            if other.unit not in geo.METRES:
                raise QueryError(f"A GeoFilter's unit is one of {', '.join(geo.METRES)}, not {other.unit!r}.")
            centre, metres = Value(geo.point(other)), Value(other.radius * geo.METRES[other.unit])
            return Condition(Test(functions.WITHIN, (term, centre, metres)))
        if kind_of(term) is kinds.GEO and op != "==":
            raise QueryError(f"{self} is a point, which has no order. Use a GeoFilter or func.distance().")
        if many and isinstance(other, _COLLECTIONS):
            term = as_single_value(term)
        operands.refuse_query(other)
        convert = operands.equality_constant if op == "==" else operands.constant
        return Condition(Compare(op, term, Value(convert(term, other))))

    def __eq__(self, other: object) -> Condition:  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: object) -> Condition:  # type: ignore[override]
        return self._compare("!=", other)

    def __lt__(self, other: Any) -> Condition:
        return self._compare("<", other)

    def __le__(self, other: Any) -> Condition:
        return self._compare("<=", other)

    def __gt__(self, other: Any) -> Condition:
        return self._compare(">", other)

    def __ge__(self, other: Any) -> Condition:
        return self._compare(">=", other)

    def __invert__(self) -> Condition:
        return Condition(negate(node_of(self)))

    def __and__(self, other: Condition | bool) -> Condition:
        return Condition(node_of(self)) & other

    def __or__(self, other: Condition | bool) -> Condition:
        return Condition(node_of(self)) | other

    def __rand__(self, other: Any) -> NoReturn:
        raise QueryError("& and | bind tighter than a comparison. Add brackets: (a == 1) & (b == 2).")

    __ror__ = __rand__

    def is_null(self) -> Condition:
        """Test that the value is None."""
        return Condition(IsNull(self._term))

    def is_not_null(self) -> Condition:
        """Test that the value is not None."""
        return ~self.is_null()

    def between(self, low: Any, high: Any) -> Condition:
        """Test that the value lies from `low` to `high`, both included."""
        return self._compare(">=", low) & self._compare("<=", high)

    def in_(self, values: Iterable[Any]) -> Condition:
        """Test that the value is one of these, or one that a query selects. A list field must hold one of them."""
        term = self._term
        if isinstance(values, Expr):
            raise QueryError(f"{self} << takes a list of values, or a query. To test against a field, use ==.")
        if hasattr(values, "_subquery"):
            query = values._subquery(nodes.ValueSet)
            term, column = operands.comparable(term, query.spec.column)
            return Condition(nodes.InQuery(term, replace(query, spec=query.spec._replace(select=(column,)))))
        items = [values] if isinstance(values, str | bytes) or not isinstance(values, Iterable) else list(values)
        is_integer_field = isinstance(term, Column) and operands.plain_class(term) is int
        if is_integer_field and set(map(type, items)) == {int}:  # a long list of keys needs no conversion
            return Condition(membership(term, set(items)))
        fields = [self._compare("==", item)._node for item in items if isinstance(item, Expr)]
        constants = [item for item in items if not isinstance(item, Expr)]
        if fields and not constants:
            return Condition(combine(Or, fields))
        plain_values = {None if item is None else operands.equality_constant(term, item) for item in constants}
        return Condition(combine(Or, [membership(term, plain_values), *fields]))

    def not_in(self, values: Iterable[Any]) -> Condition:
        """Test that the value is none of these, as SQL's NOT IN does."""
        return ~self.in_(values)

    def __lshift__(self, values: Iterable[Any]) -> Condition:
        return Expr.in_(self, values)

    def __rshift__(self, values: Iterable[Any]) -> Condition:
        return ~Expr.in_(self, values)

    def _checked_text(self, what: str, text: Any) -> str:
        """Return the plain form of the text for a text test. Raise QueryError if this expression is not text."""
        if kind_of(self._term) is not kinds.TEXT:
            raise QueryError(f"{what} is for text, and {self} is not text. Use a comparison.")
        plain: str = operands.constant(self._term, text, whole=False)
        return plain

    def _text_test(self, test: Function, text: Any) -> Condition:
        """Return a test of this text against a constant or another expression."""
        if isinstance(text, Expr):
            self._checked_text(test.name, "")
            return Condition(Test(test, operands.comparable(self._term, text._term)))
        return Condition(Test(test, (self._term, Value(self._checked_text(test.name, text)))))

    def startswith(self, prefix: str) -> Condition:
        """Test that the text starts with the prefix."""
        return self._text_test(functions.STARTSWITH, prefix)

    def endswith(self, suffix: str) -> Condition:
        """Test that the text ends with the suffix."""
        return self._text_test(functions.ENDSWITH, suffix)

    def contains(self, part: Any) -> Condition:
        """Test that a text has this substring, or that a list field holds this item."""
        return self._compare("==", part) if is_list(self._term) else self._text_test(functions.CONTAINS, part)

    def like(self, pattern: str, escape: str | None = None) -> Condition:
        """Match as SQLite's LIKE does: `%` is any text, `_` any character, and ASCII letters match in either case."""
        regex = functions.like_pattern(self._checked_text("like", pattern), escape)
        return Condition(Test(functions.LIKE, (self._term, Value(regex))))

    def matches(self, words: str) -> Condition:
        """Test that the text has every one of the words, in any form. `%word%` allows one typo in a word."""
        text, column = self._checked_text("Full-text search", words), operands.searchable_column(self._term)
        wanted, analysis = parse_words(text), nodes.Constant(column.options.language)
        tests = [Test(full_text.HAS_PHRASE, (column, Value(word), analysis)) for word in wanted or [Phrase("")]]
        return Condition(combine(And, tests if wanted else [*tests, FALSE]))

    def __mod__(self, words: str) -> Condition:
        if kind_of(self._term) in kinds.NUMBERS:
            raise QueryError(f"% is full-text search. For a remainder, write func.mod({self}, n).")
        return Expr.matches(self, words)

    def _arithmetic(self, op: str, other: Any, swapped: bool = False) -> "Expr":
        """Return the expression `self op other` or, if `swapped`, `other op self`."""
        sides = (self._term, operand_of(other))
        return Expr(operands.arithmetic(op, *(sides[::-1] if swapped else sides)))

    def __add__(self, other: Any) -> "Expr":
        return self._arithmetic("+", other)

    def __radd__(self, other: Any) -> "Expr":
        return self._arithmetic("+", other, swapped=True)

    def __sub__(self, other: Any) -> "Expr":
        return self._arithmetic("-", other)

    def __rsub__(self, other: Any) -> "Expr":
        return self._arithmetic("-", other, swapped=True)

    def __mul__(self, other: Any) -> "Expr":
        return self._arithmetic("*", other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "Expr":
        return self._arithmetic("/", other)

    def __rtruediv__(self, other: Any) -> "Expr":
        return self._arithmetic("/", other, swapped=True)

    def __neg__(self) -> "Expr":
        return (timedelta(0) if kind_of(self._term) is kinds.TIMEDELTA else 0) - self


def _word_tests(column: Column, wanted: Iterable[str], analysis: str) -> list[Test]:
    """Return a test for each stem, that the column has it."""
    return [Test(functions.WORD, (column, Value(stem), nodes.Constant(analysis))) for stem in wanted]


class _SeparatedText(Expr):
    """A field with a `separator`, as its model gives it. A plain Expr of it, as in SQL, compares the whole text."""

    def _compare(self, op: str, other: Any) -> Condition:
        column = operands.searchable_column(self._term)
        analysis = splitting(column.separator or "")
        items = stems(self._checked_text(op, other), analysis) if op == "==" and isinstance(other, str) else ()
        tests = _word_tests(column, items, analysis)
        return Condition(combine(And, tests)) if tests else super()._compare(op, other)

    def in_(self, values: Iterable[Any]) -> Condition:
        if isinstance(values, Expr | str) or not isinstance(values, Iterable) or hasattr(values, "_subquery"):
            return self == values if isinstance(values, str) else super().in_(values)
        tests = [(Expr.in_(self, [None]) if value is None else self == value)._node for value in values]
        return Condition(combine(Or, tests)) if tests else super().in_([])

    __lshift__ = in_
    __rshift__ = Expr.not_in


def field_of(column: Column) -> Expr:
    """Return the expression by which a model's class gives this column."""
    return _SeparatedText(column) if column.separator else Expr(column)


def col(field: Any) -> Expr:
    """Return the field itself, typed so that a checker accepts `col(Order.id).in_([1, 2])`."""
    return field if isinstance(field, Expr) else Expr(term_of(field))


class Ordering:
    """A sort key. NULL is least, so it comes first in ascending order and last in descending."""

    def __init__(self, sort: SortKey, moves_nulls: bool = False) -> None:
        self._sort = sort
        nulls = SortKey(nodes.ScalarCall(functions.IS_NULL, (sort.term,), kinds.BOOL), sort.descending)
        self._keys = (nulls, sort) if moves_nulls else (sort,)

    def nulls_first(self) -> "Ordering":
        """Put NULL before all other values."""
        return Ordering(self._sort, self._sort.descending)

    def nulls_last(self) -> "Ordering":
        """Put NULL after all other values."""
        return Ordering(self._sort, not self._sort.descending)


def desc(field: Any) -> Ordering:
    """Sort by the field in descending order."""
    return Ordering(SortKey(term_of(field), descending=True))


def asc(field: Any) -> Ordering:
    """Sort by the field in ascending order."""
    return Ordering(SortKey(term_of(field), descending=False))
