"""Computes what a row puts into a sorted-set index.

A token is a value as text whose byte order is the value's order. A member is a token, NUL, and the row's key.
"""

from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any

from rlj_om.errors import StorageError
from rlj_om.schema.records import document
from rlj_om.schema.records.record import (
    Data,
    Form,
    Index,
    Path,
    column,
    read_or_none,
    rollup_paths,
    token_of,
    tokenizer,
    value_reader,
)
from rlj_om.schema.records.text_entries import text_tokens
from rlj_om.schema.values import kinds
from rlj_om.schema.values.kinds import NULL_TOKEN, text_token
from rlj_om.schema.values.kinds import SEPARATOR as SEPARATOR
from rlj_om.schema.values.words import stems

Tokens = Callable[[Data], list[str]]

MAX_ROLLUP_DIGITS = 1500  # of a number in a rollup, which every double fits
_PLAIN_CLASSES = {"int": int, "text": str, "decimal": Decimal}  # by kind: values that need no converting
_DESCENDING_END = "\x7f"  # ends a descending token, so that a longer one sorts first
_MIRROR = {code: 158 - code for code in range(33, 127)}  # reverses the order of printable ASCII
_INVERSE = bytes(range(255, -1, -1))  # reverses the order of bytes


def prefix_tokenizer(path: Path, descending: bool) -> Callable[[Any], str]:
    """Return the function that gives a value's token in a compound index, without the mark that ends it.

    Such a token of a text is a prefix of those of the longer texts that start with it.
    """
    token = tokenizer(path)
    may_hold_any_character = path.kind in ("text", "bytes") or path.composite
    if may_hold_any_character and descending:
        return lambda value: token(value).encode().translate(_INVERSE).hex()
    if may_hold_any_character:
        return lambda value: token(value).replace(*kinds.ESCAPING)
    if descending:
        return lambda value: token(value).translate(_MIRROR)
    return token


def compound_tokenizer(path: Path, descending: bool) -> tuple[Callable[[Any], str], str]:
    """Return the function that gives a value's token in a compound index, and the token of NULL, the least value."""
    token = prefix_tokenizer(path, descending)
    return (lambda value: token(value) + _DESCENDING_END, "}") if descending else (token, NULL_TOKEN)


def _field_tokenizer(path: Path, token: Callable[[Any], str], null: str) -> Tokens:
    """Return the function from a document to the one token of a field, which is `null` if the field has no value."""
    # `fold` asks for text without its case, and `defaults` stand in where an old row lacks the field.
    if len(path.steps) == 1 and not (path.fold or path.defaults):  # the usual field, with fewer calls
        [name], plain, plain_class = path.steps, kinds.KINDS[path.kind].plain, _PLAIN_CLASSES.get(path.kind)

        def top_level_token(data: Data) -> list[str]:
            value = data.get(name)
            return [token(value) if value.__class__ is plain_class else null if value is None else token(plain(value))]

        return top_level_token
    read = value_reader(path)

    def field_token(data: Data) -> list[str]:
        value = read(data)
        return [null if value is None else token(value)]

    return field_token


def prefix_upper_bound(text: str) -> str:
    """Return the least text that is after all those which begin with `text`."""
    stem = text.rstrip("\U0010ffff")  # the last character of all has no next one
    is_before_surrogates = stem[-1] == "\ud7ff"  # which UTF-8 cannot hold
    return stem[:-1] + chr(0xE000 if is_before_surrogates else ord(stem[-1]) + 1)


def directions(index: Index) -> list[bool]:
    """Tell, for each field of a compound index, whether it descends."""
    # Such an index's `options` has one sign for each field.
    return [sign == "-" for sign in index.options]


def is_led_by(index: Index, path: Path) -> bool:
    """Tell whether an index is a compound one that lists each row once, in ascending order of this field first."""
    if index.form != "compound" or index.paths[0] != path:
        return False
    return not (directions(index)[0] or any(other.many for other in index.paths))


def group_name(values: Any) -> str:
    """Return a group's field in a rollup's totals: its plain values as JSON, which holds no control character."""
    return document.dumps(values)[1:-1].decode()


def _addend(value: Any, path: Path) -> str:
    """Write a number that a rollup sums, exactly and with no exponent. Raise StorageError if it is too long."""
    if value is None:
        return "null"
    exact = kinds.EXACT.plus(Decimal(value))  # also makes -0 into 0
    if not exact.is_finite() or max(exact.adjusted(), -int(exact.as_tuple().exponent)) > MAX_ROLLUP_DIGITS:
        raise StorageError(f"{path} is summed by a rollup, so it may have at most {MAX_ROLLUP_DIGITS:,} digits.")
    return format(exact, "f")


def _rollup_tokens(index: Index) -> Tokens:
    """Return the function that gives a row's one token in a rollup: its group's name, then each number to add."""
    by, summed = rollup_paths(index)
    group_readers = list(map(value_reader, by))
    sum_readers = [(value_reader(path), path) for path in summed]

    def tokens(data: Data) -> list[str]:
        group = group_name([read(data) for read in group_readers])
        addends = [_addend(read(data), path) for read, path in sum_readers]
        return ["\1".join([group, *addends])]

    return tokens


def _compound_tokens(index: Index) -> Tokens:
    """Return the function that gives a row's one token in a compound index: those of its fields, joined."""
    fields = [
        _field_tokenizer(path, *compound_tokenizer(path, down))
        for path, down in zip(index.paths, directions(index), strict=True)
    ]

    def tokens(data: Data) -> list[str]:
        parts = []
        for field in fields:
            parts += field(data)
        return [SEPARATOR.join(parts)]

    return tokens


def _word_tokens(index: Index) -> Tokens:
    """Return the function that gives a row's tokens in a `words` index: one for each item or stem."""
    [path] = index.paths
    read = value_reader(path)

    def tokens(data: Data) -> list[str]:
        texts = read(data) if path.many else [read(data) or ""]
        return [text_token(stem) for text in texts for stem in stems(text, index.options)]

    return tokens


def _constraint_tokens(index: Index) -> Tokens:
    """Return the function that gives a row's token in an index that guards a constraint on several fields.

    An interval is indexed by its end. A row with a NULL in any of the fields has no token.
    """
    reads, last = list(map(value_reader, index.paths)), tokenizer(index.paths[-1])

    def tokens(data: Data) -> list[str]:
        values = tuple([read(data) for read in reads])
        if None in values:
            return []
        return [last(values[1]) if index.form == "interval" else token_of(index.paths, values)]

    return tokens


def _order_tokens(index: Index) -> Tokens:
    """Return the function that gives a row's tokens in an ordered index: one for its value, or for each list item."""
    if len(index.paths) > 1:
        return _constraint_tokens(index)
    [path] = index.paths
    read, token = value_reader(path), tokenizer(path)
    if path.many:
        return lambda data: list(map(token, read(data)))
    return _field_tokenizer(path, token, NULL_TOKEN)


def members(tokens: Tokens, key: str, data: Data) -> list[str]:
    """Return a row's members in an index. One that another writer gave a value of the wrong type has none."""
    return [f"{token}\0{key}" for token in read_or_none(tokens, data) or ()]


def key_in(member: str) -> str:
    """Return the key of the row that a member is for. A text with no token before it is a key already."""
    return member.rpartition("\0")[2]


def members_of(index: Index, row_keys: list[str], rows: list[Data]) -> list[str]:
    """Return the members of many rows in an index, made a column at a time where that is quicker."""
    if index.form == "order" and len(index.paths) == 1 and not index.paths[0].many:
        [path] = index.paths
        values = column(path, rows)
        if type(None) not in map(type, values):  # a None may be a NULL or a value of the wrong type
            return list(map("\0".join, zip(map(tokenizer(path), values), row_keys, strict=True)))
    tokens = tokens_of(index)
    return [member for key, data in zip(row_keys, rows, strict=True) for member in members(tokens, key, data)]


_FORMS: dict[Form, Callable[[Index], Tokens]] = {
    "order": _order_tokens,
    "compound": _compound_tokens,
    "words": _word_tokens,
    "text": text_tokens,
    "interval": _constraint_tokens,
    "rollup": _rollup_tokens,
}
SORTED_SETS = tuple(_FORMS)


@lru_cache(maxsize=4096)
def tokens_of(index: Index) -> Tokens:
    """Return a function from a document to its tokens in a sorted-set index."""
    return _FORMS[index.form](index)
