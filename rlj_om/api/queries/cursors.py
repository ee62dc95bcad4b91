"""The text of a page's cursor: a direction and a row's sort values, under a digest of them and of the query.

A cursor with a value that clients may not see is encrypted instead, with AES-SIV (RFC 5297). The same position always
gives the same cursor, and nothing else can be learnt without the key.
"""

import base64
import hashlib
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from rlj_om.errors import QueryError
from rlj_om.expr.aggregates import AggregateFunction
from rlj_om.expr.nodes import Compare, Constant, Param, Spec, aggregates_in, walk
from rlj_om.owned_caches import cached_on_owner
from rlj_om.schema import tenants
from rlj_om.schema.records.record import WRONG_TYPE_ERRORS
from rlj_om.schema.tables.table import Column, Source
from rlj_om.schema.values import kinds, types
from rlj_om.schema.values.kinds import Kind

_DIGEST_BYTES = 9
_LEAST_PADDED_BYTES = 128  # an encrypted body is padded to this times a power of two, to hide its values' lengths
_BODY = msgspec.json.Decoder(tuple[bool, list[str | None] | None])
_POINT = kinds.KINDS["float,float"]
_RANKS_OF_MIXED_VALUES = {"int": 0, "float": 0, "decimal": 0, "bool": 0, "text": 1, "bytes": 2}


class Position(NamedTuple):
    """Where a page starts: next to the row with these sort values or, with none, at an end of the results."""

    backward: bool = False
    values: Sequence[Any] | None = None


@cached_on_owner()
def _outline(spec: Spec) -> str:
    """Describe a query, without its constants, in text that is the same in every process."""

    def describe(item: Any) -> str:
        """Return a text for one node of the query, which is the same in every process."""
        if isinstance(item, Source):
            return item.table.own_prefix
        if isinstance(item, Column | Param | str | int):
            return str(item)
        if isinstance(item, Constant) and isinstance(item.value, str | int | float):
            return str(item.value)
        if isinstance(item, AggregateFunction):
            return f"{item.name} {item.fraction}"
        return str(getattr(item, "name", type(item).__name__))

    return " ".join(map(describe, walk(spec)))


def _constant_text(value: Any) -> str:
    """Write one of a query's constants in text that is the same in every process."""
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_constant_text, value)))
    return value.isoformat() if isinstance(value, datetime) else repr(value)


def _is_range_test(item: Any) -> bool:
    return isinstance(item, Compare) and item.op not in ("==", "!=")


@cached_on_owner()
def _fixed_moments(spec: Spec) -> frozenset[int]:
    """Return the numbers of the parameters that may not change between pages, even if they are moments.

    A moment that bounds a range is often worked out from the clock, and moving it only lets rows in or out. Any other
    moment picks other rows or changes their sort values, and a cursor's position would then mean nothing.
    """
    choosing = spec._replace(select=(), includes=())
    conditions_affect_order = bool(aggregates_in(spec.order))
    items = [*walk(choosing, None if conditions_affect_order else _is_range_test), *walk((spec.order, spec.group))]
    return frozenset(item.number for item in items if isinstance(item, Param))


def _value_text(kind: Kind, value: Any) -> str:
    """Write a sort value. One of a column of mixed types also names its kind."""
    if kind is kinds.ANY:
        own = types.kind_of(type(value[1]))
        return f"{own.name} {own.text(value[1])}"
    return (_POINT if kind is kinds.GEO else kind).text(value)


def _parse_value(kind: Kind, text: str) -> Any:
    """Undo `_value_text`. Raise one of WRONG_TYPE_ERRORS, or LookupError, for text that it cannot have written."""
    if kind is kinds.ANY:
        name, _, text = text.partition(" ")
        return _RANKS_OF_MIXED_VALUES[name], _parse_value(kinds.KINDS[name], text)
    value = (_POINT if kind is kinds.GEO else kind).parse(text)
    if any(part != part for part in (value if isinstance(value, tuple) else [value])):
        raise ValueError("NaN has no place in an order")
    return value


class _Digest:
    """Puts a digest before a cursor's body, which shows damage and ties the cursor to its query."""

    def __init__(self, query: bytes) -> None:
        self._query = query

    def seal(self, body: bytes) -> bytes:
        return hashlib.blake2b(self._query + body, digest_size=_DIGEST_BYTES).digest() + body

    def open(self, sealed: bytes) -> bytes:
        """Undo `seal`. Raise ValueError unless that has made these bytes."""
        body = sealed[_DIGEST_BYTES:]
        if self.seal(body) != sealed:
            raise ValueError("the digest differs")
        return body


class _Cipher:
    """Encrypts a cursor's body and ties it to its query, under a key of 64 hex digits."""

    def __init__(self, query: bytes, secret: str) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV  # few programs need it, so the rest start sooner

        self._query = query
        self._cipher = AESSIV(bytes.fromhex(secret))

    def seal(self, body: bytes) -> bytes:
        padded = body.ljust(max(_LEAST_PADDED_BYTES, 1 << (len(body) - 1).bit_length()))  # JSON ignores the spaces
        return self._cipher.encrypt(padded, [self._query])

    def open(self, sealed: bytes) -> bytes:
        """Undo `seal`. Raise ValueError unless that has made these bytes."""
        from cryptography.exceptions import InvalidTag

        if len(sealed) < _LEAST_PADDED_BYTES:
            raise ValueError("the cursor is too short")
        try:
            return self._cipher.decrypt(sealed, [self._query])
        except InvalidTag:
            raise ValueError("the cursor was not made with this key and query") from None


def _as_text(sealed: bytes) -> str:
    return base64.urlsafe_b64encode(sealed).decode().rstrip("=")


def _from_text(cursor: str) -> bytes:
    """Undo `_as_text`. Raise ValueError for any other spelling, of which base64 would accept some."""
    sealed = base64.urlsafe_b64decode(cursor + "==")
    if _as_text(sealed) != cursor:
        raise ValueError("the cursor has stray characters")
    return sealed


class CursorCodec:
    """Writes and reads the cursors of one query, whose sort values are of the kinds given.

    With a `secret`, the cursors are encrypted.
    """

    def __init__(self, spec: Spec, params: Sequence[Any], value_kinds: Sequence[Kind], secret: str = "") -> None:
        self._kinds = value_kinds
        constants = [
            "" if isinstance(value, datetime) and number not in _fixed_moments(spec) else _constant_text(value)
            for number, value in enumerate(params)
        ]
        query = repr([tenants.prefixed(":"), _outline(spec), *constants]).encode()
        self._envelope = _Cipher(query, secret) if secret else _Digest(query)

    def write(self, position: Position) -> str:
        """Return the cursor of a position."""
        texts = position.values and [
            None if value is None else _value_text(kind, value)
            for kind, value in zip(self._kinds, position.values, strict=True)
        ]
        return _as_text(self._envelope.seal(msgspec.json.encode((position.backward, texts))))

    def read(self, cursor: str) -> Position:
        """Return a cursor's position. Raise QueryError if the cursor is damaged, or is another query's."""
        try:
            backward, texts = _BODY.decode(self._envelope.open(_from_text(cursor)))
            if texts is None:
                return Position(backward)
            pairs = zip(self._kinds, texts, strict=True)
            return Position(backward, [None if text is None else _parse_value(kind, text) for kind, text in pairs])
        except (*WRONG_TYPE_ERRORS, LookupError, SyntaxError, msgspec.DecodeError):
            raise QueryError(
                "The cursor is damaged, or belongs to another query. Start again from the first page."
            ) from None
