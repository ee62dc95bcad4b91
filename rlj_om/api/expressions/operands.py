"""Checks that what is compared can be, and makes plain values of constants."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum, Flag
from ipaddress import IPv4Interface, IPv4Network, IPv6Interface, IPv6Network
from itertools import islice
from pathlib import PurePath
from typing import Any

from pydantic import AnyUrl, EmailStr, IPvAnyNetwork, TypeAdapter

from rlj_om.errors import QueryError
from rlj_om.expr import functions, wording
from rlj_om.expr.arithmetic import result_kind, widest
from rlj_om.expr.functions import Function
from rlj_om.expr.nodes import (
    NULL,
    Arithmetic,
    Constant,
    Node,
    Operation,
    ScalarCall,
    Term,
    Value,
    column_in,
    is_list,
    kind_of,
    single_value_kind,
)
from rlj_om.owned_caches import cached_on_owner
from rlj_om.schema.records.record import WRONG_TYPE_ERRORS
from rlj_om.schema.tables.table import Column, CompositeKey, Table
from rlj_om.schema.values import kinds, types
from rlj_om.schema.values.words import folding

_NOT_ALLOWED = object()
_TERMS = (Node, Column)
_NESTED_OPERATIONS = 16  # before a chain of them is kept flat; till then GROUP BY can match any part of it
_CONVERSIONS = {kinds.ANY: functions.WHOLE, kinds.FLOAT: functions.AS_FLOAT, kinds.DECIMAL: functions.AS_DECIMAL}
_FROM_TEXT = (kinds.DATETIME, kinds.DATE, kinds.TIME, kinds.IP)
_TYPES_THAT_RESPELL_TEXT: tuple[Any, ...] = (
    *(AnyUrl, EmailStr, PurePath),
    *(IPv4Interface, IPv6Interface, IPv4Network, IPv6Network, IPvAnyNetwork),
)
_KIND_DESCRIPTIONS = {
    "int": "a number",
    "float": "a number",
    "decimal": "a number",
    "text": "text",
    "ip": "an IP address",
}


def _case_folding_of(term: Term) -> bool | str:
    """Return the rule by which the term's column ignores case, or False if it does not."""
    column = column_in(term)
    return column.path.fold if column else False


def refuse_query(value: Any) -> None:
    """Raise QueryError if a query was given where a value is needed."""
    if hasattr(value, "_subquery"):
        raise QueryError("A query is not a value. Add .scalar() for the value of its first row, or test it with <<.")


def constant(term: Term, value: Any, whole: bool = True) -> Any:
    """Convert a user's value to the plain value that compares with the term's, or raise QueryError.

    With `whole` false the value is only part of a text, such as a prefix.
    """
    kind, given = kind_of(term), value.__class__
    if kind is kinds.INT and given is int:
        return value
    if isinstance(term, CompositeKey):
        return _each_part(term, value, constant)
    try:
        if kind in kinds.NUMBERS:
            return _number(kind, kinds.unwrap(value))
        if kind is kinds.DATETIME and given is date:
            value = datetime.combine(value, time())
        elif kind is kinds.BOOL and given is int and value in (0, 1):
            value = bool(value)
        elif kind is not kinds.ANY and types.kind_of(given) is not kind and not (given is str and kind in _FROM_TEXT):
            raise TypeError
        plain = kind.parse(value) if given is str and kind in (kinds.DATE, kinds.DATETIME) else kind.plain(value)
        if kind is not kinds.TEXT:
            return plain
        plain.encode()  # a lone surrogate cannot be sent
        column = column_in(term)
        if whole and column and column.type.python is uuid.UUID:
            return str(uuid.UUID(plain))
        rule = _case_folding_of(term)
        return folding(rule)(plain) if rule else plain
    except WRONG_TYPE_ERRORS:
        wanted = _KIND_DESCRIPTIONS.get(kind.name, f"a {kind.name}")
        raise QueryError(
            f"{wording.term(term)} holds {wanted}, and cannot be compared with this {given.__name__}. "
            "Convert the value to the field's type."
        ) from None


@cached_on_owner()
def plain_class(column: Column) -> type | None:
    """Return the class whose values compare with the column's without any conversion, if there is one."""
    plain = column.type.python in (int, str, Decimal, bool, date) and not (column.many or column.path.fold)
    return column.type.python if plain and not column.type.literals else None


@cached_on_owner()
def _normalizer(column: Column) -> TypeAdapter[Any] | None:
    """Return the validator of a field whose type respells text, as a URL gains a slash, or else None."""
    python, model = column.type.python, column.source.table.model
    if not (isinstance(python, type) and issubclass(python, _TYPES_THAT_RESPELL_TEXT)):
        return None
    return TypeAdapter(python, config=model.model_config)


def _as_stored(column: Column, value: Any) -> Any:
    """Respell text as the field would, so that the text with which a row was saved finds that row.

    Text that the field would refuse stays as it is, and finds nothing.
    """
    if value.__class__ is str and column.kind is kinds.TEXT and (adapter := _normalizer(column)):
        with suppress(ValueError):
            return str(adapter.validate_python(value, strict=False))
    return value


def equality_constant(term: Term, value: Any) -> Any:
    """Convert a value as `constant` does, for a test of equality. Refuse one that an Enum or Literal cannot hold."""
    column = column_in(term)
    plain = constant(term, _as_stored(column, value) if column else value)
    allowed = _choices(column) if column else {}
    if allowed:
        own = allowed.get(plain, _NOT_ALLOWED)
        if own is _NOT_ALLOWED or (isinstance(value, Enum) and isinstance(own, Enum) and own is not value):
            listed = ", ".join(repr(kinds.unwrap(item)) for item in islice(allowed.values(), 20))
            more = ", ..." if len(allowed) > 20 else ""
            raise QueryError(f"{column} is never {value!r}. Its values are {listed}{more}.")
    return plain


@cached_on_owner()
def _choices(column: Column) -> dict[Any, Any]:
    """Return all that an Enum or Literal column can hold, by plain value. For any other column it is empty."""
    python = column.type.python
    listed = isinstance(python, type) and issubclass(python, Enum) and not issubclass(python, Flag)
    closed = listed and python._missing_.__func__ is Enum._missing_.__func__  # type: ignore[attr-defined]
    values = column.type.literals or (python if closed else ())
    return {constant(column, item): item for item in values if kinds.unwrap(item) is not None}


def _each_part(key: CompositeKey, value: Any, convert: Callable[[Column, Any], Any]) -> tuple[Any, ...]:
    """Convert each part of a composite key's value, once it is found to have the right number of parts."""
    if not isinstance(value, tuple | list) or len(value) != len(key.parts):
        raise QueryError(f"{key} is a tuple of ({key.path}), not {value!r}.")
    return tuple(map(convert, key.parts, value))


def _number(kind: kinds.Kind, value: Any) -> Any:
    """Return a number in the form that compares with this kind. Raise TypeError for NaN, or for what is no number."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal) or value != value:
        raise TypeError
    if kind is kinds.DECIMAL and isinstance(value, float):
        return kinds.as_decimal(value)
    return float(value) if kind is kinds.FLOAT and isinstance(value, Decimal) else value


def comparable(a: Term, b: Term) -> tuple[Term, Term]:
    """Convert two terms so that Python compares them as SQL would. Raise QueryError if their kinds do not mix."""
    if is_list(b):
        raise QueryError(f"{wording.term(b)} is a list, not one value. Test it from the left, as in {b}.contains(x).")
    found = {kind_of(a), kind_of(b)}
    if kinds.ANY in found:
        return _converted(kinds.ANY, a), _converted(kinds.ANY, b)
    if found == {kinds.FLOAT, kinds.DECIMAL}:
        return _converted(kinds.FLOAT, a), _converted(kinds.FLOAT, b)
    if len(found) > 1 and not found <= set(kinds.NUMBERS):
        raise QueryError(
            f"{wording.term(a)} ({kind_of(a).name}) cannot be compared with {wording.term(b)} "
            f"({kind_of(b).name}). Compare fields of one type."
        )
    if _case_folding_of(a) != _case_folding_of(b):
        if _case_folding_of(a) and _case_folding_of(b):
            raise QueryError(f"{wording.term(a)} and {wording.term(b)} ignore case by different languages' rules.")
        rule = Constant(_case_folding_of(a) or _case_folding_of(b))
        one, other = (
            term if _case_folding_of(term) else ScalarCall(functions.FOLD, (term, rule), kinds.TEXT) for term in (a, b)
        )
        return one, other
    return a, b


def _converted(kind: kinds.Kind, term: Term) -> Term:
    """Return the term, converted to this kind if it has another."""
    return term if kind_of(term) is kind else ScalarCall(_CONVERSIONS[kind], (term,), kind)


# From here on, an operand is a term or a constant.


def _kinds_of(items: Sequence[Any]) -> list[kinds.Kind]:
    """Return each operand's kind. Beside nothing but Decimals, a float constant counts as a Decimal."""
    found = [single_value_kind(item) if isinstance(item, _TERMS) else types.kind_of(type(item)) for item in items]  # type: ignore[arg-type]
    if kinds.FLOAT not in found:
        return found
    own = {kind for kind, item in zip(found, items, strict=True) if isinstance(item, _TERMS)}
    return [kinds.DECIMAL if kind is kinds.FLOAT and own == {kinds.DECIMAL} else kind for kind in found]


def _as_term(item: Any, kind: kinds.Kind) -> Any:
    """Return an operand as a term of this kind."""
    if isinstance(item, _TERMS):
        return item
    return Value(kinds.as_decimal(item) if kind is kinds.DECIMAL and isinstance(item, float) else kinds.unwrap(item))


def arithmetic(op: str, a: Any, b: Any) -> Arithmetic:
    """Return the term for `a op b`. A long chain of operations is kept flat, so that it never nests too deeply."""
    ours, theirs = _kinds_of((a, b))
    kind = result_kind(op, ours, theirs)
    if kind is None:
        named = wording.term(a if isinstance(a, _TERMS) else b)
        if is_list(a) or is_list(b):
            raise QueryError(f"{op} does not apply to a list, in {named}. Assign the whole list.")
        advice = "Give it a type with func.cast()." if kinds.ANY in (ours, theirs) else "Use numbers."
        raise QueryError(f"{op} does not apply to {ours.name} and {theirs.name}, in {named}. {advice}")
    left, right = _as_term(a, ours), _as_term(b, theirs)
    if op in "+*" and kind in kinds.NUMBERS and _ends_in(op, right) and not _ends_in(op, left):
        left, right = right, left  # so that a sum that grows to the left stays flat too
    step, inner, depth = Operation(op, right, kind), left, 0
    while isinstance(inner, Arithmetic):
        inner, depth = inner.first, depth + 1
    return Arithmetic(left.first, (*left.steps, step)) if depth >= _NESTED_OPERATIONS else Arithmetic(left, (step,))


def _ends_in(op: str, term: Term) -> bool:
    """Say whether the term is arithmetic whose last operator is `op`."""
    return isinstance(term, Arithmetic) and term.steps[-1].op == op


def alternatives(name: str, items: Sequence[Any]) -> tuple[tuple[Term, ...], kinds.Kind]:
    """Convert the operands that `case` or `coalesce` chooses among to terms of one kind. Return that kind too."""
    given = [item for item in items if item is not None]
    if not given:
        raise QueryError(f"func.{name}() needs a value that is not None.")
    found = _kinds_of(given)
    first: Any = next((item for item in given if isinstance(item, _TERMS)), None)
    if set(found) <= set(kinds.NUMBERS):
        kind = widest(*found)
    else:
        kind = kinds.ANY if kinds.ANY in found else single_value_kind(first) if first else found[0]

    def alternative(item: Any, own: kinds.Kind) -> Any:
        """Return one of the function's possible results as a term of their common kind, or raise QueryError."""
        if own is kind or kind is kinds.ANY:
            return _as_term(item, own) if own is kinds.DECIMAL or isinstance(item, _TERMS) else Value(item)
        if own in kinds.NUMBERS and kind in kinds.NUMBERS:
            if isinstance(item, _TERMS):
                return _converted(kind, item)  # type: ignore[arg-type]
            return Value(kinds.nearest(kind, kinds.unwrap(item)))
        if kind in (kinds.DATE, kinds.DATETIME) and first and not isinstance(item, _TERMS):
            return Value(constant(first, item))
        raise QueryError(f"func.{name}() gives values of one type, not {kind.name} and {own.name}. Use func.cast().")

    terms = map(alternative, given, found)
    return tuple(NULL if item is None else next(terms) for item in items), kind


def call(function: Function, arguments: Mapping[str, Any]) -> ScalarCall:
    """Return a call of a registered function, with its arguments checked against what the function takes."""
    terms: list[Term] = []
    result = function.gives
    for (name, item), takes in zip(arguments.items(), function.takes, strict=False):
        where = f"The {name} of func.{function.name}()"
        if callable(takes):
            try:
                terms.append(Constant(takes(item)))
            except ValueError as error:
                raise QueryError(f"{where} is {error}, not {_in_words(item)}.") from None
            continue
        allowed = takes if isinstance(takes, tuple) else (takes,)
        [kind] = allowed[:1] if item is None else _kinds_of([item])
        if kind not in allowed:
            names = " or ".join(kind.name for kind in allowed)
            raise QueryError(f"{where} is {names}, and {_in_words(item)} is not. Use func.cast().")
        terms.append(NULL if item is None else item if isinstance(item, _TERMS) else Value(kind.plain(item)))  # type: ignore[arg-type]
        result = result or kind
    return ScalarCall(function, tuple(terms), result or kinds.ANY)


def _in_words(item: Any) -> str:
    return wording.term(item) if isinstance(item, _TERMS) else repr(item)


def item_of(term: Term, known: types.FieldType | None, key: Any) -> tuple[ScalarCall, types.FieldType]:
    """Return the term for `term[key]`, and its type. `known` is the term's own type, if it is such an item too."""
    own = term.type if isinstance(term, Column) else known
    if is_list(term) or own is None:
        items, listed = own, is_list(term)  # the type of a list column is already that of its items
    else:
        items, listed = own.element or own.values, bool(own.element)
    is_untyped = own is not None and own.kind is kinds.ANY and not own.models
    if not (items or is_untyped):
        raise QueryError(f"{_in_words(term)} is not a dict or a list, so it has no [{key!r}].")
    if not isinstance(key, int if listed else (str, int, Enum, uuid.UUID, date, Decimal)):
        raise QueryError(f"{_in_words(term)}[...] takes {'a whole number' if listed else 'a key'}, not {key!r}.")
    items = items or types.describe(Any)
    return ScalarCall(functions.ITEM, (term, Value(key)), items.kind), items


def searchable_column(term: Term) -> Column:
    """Return the term, which must be a column for full-text search to apply."""
    if not isinstance(term, Column):
        raise QueryError(f"Full-text search is for a field, and {wording.term(term)} is computed.")
    return term


def key_value(table: Table, key: Any) -> Any:
    """Return the plain value of a primary key, which may be given as a row or, as in redis-om, as text."""
    column = table.source.key
    if key.__class__ is int and column.kind is kinds.INT:
        return key
    if key.__class__ is str and key.isascii() and plain_class(column) is str:
        return key
    return _key_value(column, table.key.of(key) if isinstance(key, table.model) else key)


def _key_value(column: Column, key: Any) -> Any:
    """Convert a key, or one part of a composite key, to its column's plain value."""
    if isinstance(key, str) and column.kind is not kinds.TEXT:
        try:
            parsed = column.kind.parse(key)
            return _number(column.kind, parsed) if column.kind in kinds.NUMBERS else parsed
        except (*WRONG_TYPE_ERRORS, SyntaxError):
            raise QueryError(f"{key!r} is not a valid {column}. Give a value of its type.") from None
    if isinstance(column, CompositeKey):
        return _each_part(column, key, _key_value)
    plain = constant(column, _as_stored(column, key))
    if column.kind is kinds.INT and plain != kinds.nearest(kinds.INT, plain):
        raise QueryError(f"{key!r} is not a valid {column}. Give a whole number.")
    return kinds.nearest(column.kind, plain)
