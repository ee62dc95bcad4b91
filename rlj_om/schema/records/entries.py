"""What a row puts into a sorted-set index. A member is one of these tokens, NUL, and the row's key."""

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
from rlj_om.schema.values import kinds
from rlj_om.schema.values.kinds import NULL_TOKEN, text_token
from rlj_om.schema.values.kinds import SEPARATOR as SEPARATOR
from rlj_om.schema.values.words import stems

Tokens = Callable[[Data], list[str]]

MAX_ROLLUP_DIGITS = 1500  # of a number in a rollup, which every double fits
_LAST = "\x7f"  # ends a descending token, so that a longer one sorts first
_MIRROR = {code: 158 - code for code in range(33, 127)}
_INVERSE = bytes(range(255, -1, -1))


def prefix_tokenizer(path: Path, descending: bool) -> Callable[[Any], str]:
    """A value's token in a compound index, without its end. That of a text begins those of longer texts."""
    token = tokenizer(path)
    if path.kind not in ("text", "bytes") and not path.composite:
        return (lambda value: token(value).translate(_MIRROR)) if descending else token
    if descending:
        return lambda value: token(value).encode().translate(_INVERSE).hex()
    return lambda value: token(value).replace(*kinds.ESCAPING)


def compound_tokenizer(path: Path, descending: bool) -> tuple[Callable[[Any], str], str]:
    """In a compound index, the token of a value and that of NULL, which is the least value, as in a sort."""
    token = prefix_tokenizer(path, descending)
    return (lambda value: token(value) + _LAST, "}") if descending else (token, NULL_TOKEN)


def _of_field(path: Path, token: Callable[[Any], str], null: str) -> Callable[[Data], str]:
    if len(path.steps) == 1 and not (path.fold or path.defaults):  # the usual field, with one call fewer
        [name], plain = path.steps, kinds.KINDS[path.kind].plain
        return lambda data: null if (value := data.get(name)) is None else token(plain(value))
    read = value_reader(path)
    return lambda data: null if (value := read(data)) is None else token(value)


def prefix_upper_bound(text: str) -> str:
    """The least text that is after all those which begin with `text`."""
    stem = text.rstrip("\U0010ffff")
    return stem[:-1] + chr(0xE000 if stem[-1] == "\ud7ff" else ord(stem[-1]) + 1)


def directions(index: Index) -> list[bool]:
    """For each field of a compound index, whether it descends."""
    return [sign == "-" for sign in index.options]


def group_name(values: Any) -> str:
    """A group's field in a rollup's totals: its plain values as JSON, which holds no control character."""
    return document.dumps(values)[1:-1].decode()


def _addend(value: Any, path: Path) -> str:
    if value is None:
        return "null"
    exact = kinds.EXACT.plus(Decimal(value))  # also makes -0 into 0
    if not exact.is_finite() or max(exact.adjusted(), -int(exact.as_tuple().exponent)) > MAX_ROLLUP_DIGITS:
        raise StorageError(f"{path} is summed by a rollup, so it may have at most {MAX_ROLLUP_DIGITS:,} digits.")
    return format(exact, "f")


def _of_rollup(index: Index) -> Tokens:
    by, summed = rollup_paths(index)
    groups, sums = list(map(value_reader, by)), [(value_reader(path), path) for path in summed]
    return lambda data: [
        "\1".join([group_name([read(data) for read in groups]), *[_addend(read(data), path) for read, path in sums]])
    ]


def _of_compound(index: Index) -> Tokens:
    fields = [
        _of_field(path, *compound_tokenizer(path, down))
        for path, down in zip(index.paths, directions(index), strict=True)
    ]
    if len(fields) == 2:
        first, second = fields
        return lambda data: [first(data) + SEPARATOR + second(data)]
    return lambda data: [SEPARATOR.join([token(data) for token in fields])]


def _of_words(index: Index) -> Tokens:
    [path] = index.paths
    read = value_reader(path)

    def tokens(data: Data) -> list[str]:
        texts = read(data) if path.many else [read(data) or ""]
        return [text_token(stem) for text in texts for stem in stems(text, index.options)]

    return tokens


def _of_several(index: Index) -> Tokens:
    reads, last = list(map(value_reader, index.paths)), tokenizer(index.paths[-1])

    def tokens(data: Data) -> list[str]:
        values = tuple([read(data) for read in reads])
        if None in values:
            return []
        return [last(values[1]) if index.form == "interval" else token_of(index.paths, values)]

    return tokens


def _of_order(index: Index) -> Tokens:
    if len(index.paths) > 1:
        return _of_several(index)
    [path] = index.paths
    read, token = value_reader(path), tokenizer(path)
    if path.many:
        return lambda data: list(map(token, read(data)))
    field = _of_field(path, token, NULL_TOKEN)
    return lambda data: [field(data)]


def members(tokens: Tokens, key: str, data: Data) -> list[str]:
    """A row's members in an index. One that another writer gave a value of the wrong type has none."""
    return [f"{token}\0{key}" for token in read_or_none(tokens, data) or ()]


def key_in(member: str) -> str:
    """The key of the row that a member is for. A text with no token before it is a key already."""
    return member.rpartition("\0")[2]


def members_of(index: Index, row_keys: list[str], rows: list[Data]) -> list[str]:
    """The `members` of many rows, made a column at a time where that is quicker."""
    simple = index.form == "order" and len(index.paths) == 1 and not index.paths[0].many
    if simple and type(None) not in map(type, found := column(index.paths[0], rows)):
        return list(map("\0".join, zip(map(tokenizer(index.paths[0]), found), row_keys, strict=True)))
    tokens = tokens_of(index)
    return [member for key, data in zip(row_keys, rows, strict=True) for member in members(tokens, key, data)]


_FORMS: dict[Form, Callable[[Index], Tokens]] = {
    "order": _of_order,
    "compound": _of_compound,
    "words": _of_words,
    "interval": _of_several,
    "rollup": _of_rollup,
}
SORTED_SETS = tuple(_FORMS)


@lru_cache(maxsize=4096)
def tokens_of(index: Index) -> Tokens:
    """A function from a document to its tokens in a sorted-set index."""
    return _FORMS[index.form](index)
