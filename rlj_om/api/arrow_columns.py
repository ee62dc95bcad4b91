"""Chooses the Arrow type that holds a column's values exactly. pyarrow is an extra, and is imported at first use."""

from collections.abc import Sequence
from datetime import datetime, time
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal, localcontext
from enum import Enum
from itertools import accumulate, chain
from typing import Any

import pydantic

from rlj_om.errors import QueryError
from rlj_om.schema.values import kinds
from rlj_om.schema.values.kinds import Kind
from rlj_om.schema.values.types import FieldType, describe, kind_of

_MASK = "**********"
_DIGITS_128, _DIGITS_256 = 38, 76  # the most that Arrow's two decimal types hold
_INT64 = range(-(2**63), 2**63)
_TYPE_NAMES = {kinds.BOOL: "bool", kinds.FLOAT: "double", kinds.BYTES: "binary", kinds.DATE: "date32"}


def require_pyarrow() -> Any:
    """Return the pyarrow module, or raise QueryError if it is not installed."""
    try:
        import pyarrow
    except ModuleNotFoundError:
        raise QueryError('Arrow and Parquet need pyarrow: pip install "rlj-om[arrow]"') from None
    return pyarrow


class ArrowColumn:
    """A column of simple values. Give all of them to `observe`, in any batches, before asking for arrays.

    The values decide the type, since a model does not declare a decimal's scale or whether a time has a zone.
    `declared` decides it where there are none. Values that no one type holds exactly become text.
    """

    def __init__(self, declared: Kind, reveals_secrets: bool = False) -> None:
        self.declared = declared
        self.reveals_secrets = reveals_secrets
        self.classes: set[type] = set()
        self.whole_digits = self.scale = 0
        self.fits_int64 = True
        self._has_wrapped_values = False  # some are Enum members or secrets
        self.zoned: set[bool] = set()  # whether its times have a zone

    def _unwrapped(self, values: Sequence[Any]) -> Sequence[Any]:
        """Replace each Enum member by its value, and each secret by its value or a mask."""
        if not self._has_wrapped_values:
            return values
        if self.reveals_secrets:
            return list(map(kinds.unwrap, values))
        return [_MASK if isinstance(value, kinds.SECRETS) else kinds.unwrap(value) for value in values]

    def observe(self, values: Sequence[Any]) -> None:
        """Take note of some of the column's values."""
        found = set(map(type, values))
        if any(issubclass(cls, (Enum, *kinds.SECRETS)) for cls in found):
            self._has_wrapped_values = True
            values = self._unwrapped(values)
            found = set(map(type, values))
        classes = found - {type(None)}
        self.classes |= classes
        for cls in classes:
            if not issubclass(cls, int | Decimal | datetime | time):
                continue
            some: Any = values if len(found) == 1 else [value for value in values if type(value) is cls]
            if issubclass(cls, datetime | time):
                self.zoned |= {value.tzinfo is not None for value in some}
                continue
            low, high = min(some), max(some)
            self.whole_digits = max(self.whole_digits, Decimal(low).adjusted() + 1, Decimal(high).adjusted() + 1)
            if issubclass(cls, Decimal):
                self.scale = max(self.scale, _largest_scale(some))
            else:
                self.fits_int64 = self.fits_int64 and int(low) in _INT64 and int(high) in _INT64

    def absorb(self, other: "ArrowColumn") -> None:
        """Take note of all that another has observed."""
        self.classes |= other.classes
        self.zoned |= other.zoned
        self.whole_digits, self.scale = max(self.whole_digits, other.whole_digits), max(self.scale, other.scale)
        self.fits_int64 &= other.fits_int64
        self._has_wrapped_values |= other._has_wrapped_values

    @property
    def kind(self) -> Kind:
        """The kind of all its values, which is ANY if they have several."""
        found = set(map(kind_of, self.classes))
        if len(found) <= 1:
            return next(iter(found), self.declared)
        if found == {kinds.INT, kinds.DECIMAL}:
            return kinds.DECIMAL
        fits_a_double = self.whole_digits <= 15
        return kinds.FLOAT if found == {kinds.INT, kinds.FLOAT} and fits_a_double else kinds.ANY

    @property
    def type(self) -> Any:
        """The Arrow type of its arrays."""
        arrow, kind = require_pyarrow(), self.kind
        if kind is kinds.INT and self.fits_int64:
            return arrow.int64()
        if kind in (kinds.INT, kinds.DECIMAL):
            digits = self.whole_digits + self.scale
            if digits <= _DIGITS_128:
                return arrow.decimal128(_DIGITS_128, self.scale)
            return arrow.decimal256(_DIGITS_256, self.scale) if digits <= _DIGITS_256 else arrow.string()
        if kind is kinds.DATETIME:  # beside times with a zone, one with none is in UTC, as it is in a query
            return arrow.timestamp("us", "UTC" if True in self.zoned else None)
        if kind is kinds.TIME and True not in self.zoned:
            return arrow.time64("us")
        if kind is kinds.TIMEDELTA:
            return arrow.duration("us")
        return arrow.type_for_alias(_TYPE_NAMES.get(kind, "string"))

    def array(self, values: Sequence[Any]) -> Any:
        """Return an array of some of the values that were observed."""
        arrow, arrow_type, values = require_pyarrow(), self.type, self._unwrapped(values)
        if arrow_type == arrow.string() and not self.classes <= {str}:
            is_json = self.kind in (kinds.ANY, kinds.GEO)
            to_text = _json_text if is_json else str
            values = [None if value is None else to_text(value) for value in values]
        return arrow.array(values, arrow_type)


def _largest_scale(values: Sequence[Decimal]) -> int:
    """Return the most digits that any of these has after the point, which is as many as their sum has.

    The sum is rounded only for values that are too long for Arrow, and it then has too many digits as well.
    """
    with localcontext(Context(prec=3 * _DIGITS_256, Emax=MAX_EMAX, Emin=MIN_EMIN)):
        return -int(sum(values, Decimal(0)).as_tuple().exponent)


def _json_text(value: Any) -> str:
    return kinds.as_json(value).decode()


def array_of(values: Sequence[Any], declared: FieldType, enclosing: tuple[type, ...] = ()) -> Any:
    """Return a whole column as an array, with lists as lists and embedded models as structs.

    `enclosing` has the models that this column is inside. One that holds itself becomes JSON there.
    """
    arrow, model = require_pyarrow(), declared.model
    has_fields = model is not None and not issubclass(model, pydantic.RootModel) and model not in enclosing
    if declared.element:
        items = list(chain.from_iterable(filter(None, values)))
        return list_array(values, array_of(items, declared.element, enclosing))
    if model and has_fields and model.model_config.get("extra") != "allow":
        members = {
            name: array_of(
                [None if value is None else getattr(value, name) for value in values],
                describe(info.annotation, info.metadata),
                (*enclosing, model),
            )
            for name, info in model.model_fields.items()
            if not info.exclude
        }
        if members:
            return arrow.StructArray.from_arrays(list(members.values()), list(members), mask=_nulls(values))
    column = ArrowColumn(declared.kind)
    column.observe(values)
    return column.array(values)


def list_array(lists: Sequence[Any], items: Any) -> Any:
    """Return an array of these lists, given the array of all their items."""
    arrow = require_pyarrow()
    offsets = arrow.array(accumulate((len(value or ()) for value in lists), initial=0), arrow.int32())
    return arrow.ListArray.from_arrays(offsets, items, mask=_nulls(lists))


def _nulls(values: Sequence[Any]) -> Any:
    arrow = require_pyarrow()
    return arrow.array([value is None for value in values], arrow.bool_())


class _ColumnPart:
    """One batch of a column. Simple values become an array at once, of the type that this batch alone would have."""

    def __init__(self, values: Sequence[Any], declared: FieldType) -> None:
        self.values, self.column, self.array = values, ArrowColumn(declared.kind), None
        if not (declared.element or declared.model):
            self.column.observe(values)
            self.array = self.column.array(values)


def _joined(parts: Sequence[_ColumnPart], declared: FieldType) -> Any:
    """Return a whole column. A part is converted again only if the others have changed the type."""
    if not parts or parts[0].array is None:
        return array_of([value for part in parts for value in part.values], declared)
    whole = ArrowColumn(declared.kind)
    for part in parts:
        whole.absorb(part.column)
    form = whole.kind, whole.type
    arrays = [
        part.array if (part.column.kind, part.column.type) == form else whole.array(part.values) for part in parts
    ]
    return require_pyarrow().chunked_array(arrays)


class ArrowBatch:
    """Some of a result's rows, converted as far as they can be without the others."""

    def __init__(self, declared: Sequence[FieldType], rows: Sequence[Sequence[Any]]) -> None:
        self.parts = [_ColumnPart([row[place] for row in rows], column) for place, column in enumerate(declared)]


def table_of_batches(names: Sequence[str], declared: Sequence[FieldType], batches: Sequence[ArrowBatch]) -> Any:
    """Return a `pyarrow.Table` of the batches' rows, whose columns have these names and declared types."""
    arrays = [_joined([batch.parts[place] for batch in batches], column) for place, column in enumerate(declared)]
    return require_pyarrow().Table.from_arrays(arrays, list(names)).combine_chunks()


def table_of_rows(names: Sequence[str], declared: Sequence[FieldType], rows: Sequence[Sequence[Any]]) -> Any:
    """Do as `table_of_batches` does, for rows that are all at hand."""
    return table_of_batches(names, declared, [ArrowBatch(declared, rows)])


def table_of_kinds(names: Sequence[str], kind_names: Sequence[str], rows: Sequence[Sequence[Any]]) -> Any:
    """Do as `table_of_rows` does, for columns of which only the names of their kinds are known, or not even those."""
    known = kind_names or ["any"] * len(names)
    return table_of_rows(names, [FieldType(kinds.KINDS.get(name, kinds.ANY)) for name in known], rows)
