"""A table's definition as it is recorded in Redis.

The record says all that a writer needs, so a process keeps up the indexes and constraints of
models that are newer than its own, or that it never imported.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from itertools import repeat
from typing import Any, Literal, cast

import msgspec
from msgspec import Struct

from rlj_om.schema.values.kinds import KINDS, SEPARATOR
from rlj_om.schema.values.words import folding

FORMAT = 3  # of new tables. An older table stays in its format, for older programs, until `migrate` raises it
EACH = "*"  # the step of a path that goes into a list
WRONG_TYPE_ERRORS = (ValueError, TypeError, AttributeError, ArithmeticError)
_BESIDE_HASHES = ".rlj:"

Backend = Literal["search", "buckets"]
OnDelete = Literal["restrict", "cascade", "set_null"]
Form = Literal["order", "compound", "rollup", "words", "text", "interval", "bucket", "search", "vector"]
Data = dict[str, Any]
Names = tuple[str, ...]  # of a field, after those of the fields that it is embedded in


class Path(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """Where a value is in a document, and how it compares. A composite key's steps are its fields."""

    steps: tuple[str, ...]
    kind: str  # the name of a Kind
    fold: bool | str = False  # whether text loses its case: True by Unicode's default, or by the rule of "turkish"
    defaults: tuple[str, ...] = ()  # for each step, the JSON that stands in when an old row lacks it
    # It makes the path a condition, which reads as True where the field has one value, and otherwise as NULL.
    # It is JSON: null, or that value's text.
    equals: str = ""

    @property
    def many(self) -> bool:
        """Tell whether the path goes into a list, and so leads to any number of values."""
        return EACH in self.steps

    @property
    def names(self) -> Names:
        return tuple(step for step in self.steps if step != EACH)

    @property
    def composite(self) -> bool:
        """Tell whether the path stands for a primary or foreign key of several fields."""
        return bool(KINDS[self.kind].parts)

    @property
    def parts(self) -> tuple["Path", ...]:
        """Return the path of each field of a composite key. Any other path is its own only part."""
        if not self.composite:
            return (self,)
        fields = zip(self.steps, KINDS[self.kind].parts, self.defaults or ("null",) * len(self.steps), strict=True)
        return tuple(
            Path((step,), kind.name, defaults=() if text == "null" else (text,)) for step, kind, text in fields
        )

    def __str__(self) -> str:
        return (", " if self.composite else ".").join(self.names)


class Index(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """The definition of one index in Redis. entries.py makes the members of those that are sorted sets."""

    form: Form
    paths: tuple[Path, ...]
    # Of `compound`, + or - for each field; of `rollup`, how many of the fields it groups by;
    # of `words`, the analysis, and of `text` that of each field; of `vector`, the RediSearch attributes.
    options: str = ""

    @property
    def fields(self) -> str:
        """Write the index's fields as a user would, with a minus before each that descends."""
        signs = self.options if self.form == "compound" else "+" * len(self.paths)
        return ", ".join(f"{sign.strip('+')}{path}" for sign, path in zip(signs, self.paths, strict=True))

    def __str__(self) -> str:
        if self.form != "rollup":
            return f"{self.form} index on {self.fields}"
        by, summed = (", ".join(map(str, paths)) for paths in rollup_paths(self))
        words = "rollup"
        if by:
            words += f" by {by}"
        if summed:
            words += f" that sums {summed}"
        return words


def rollup_paths(index: Index) -> tuple[tuple[Path, ...], tuple[Path, ...]]:
    """Return the fields that a rollup groups by, and those that it sums."""
    count = int(index.options)
    return index.paths[:count], index.paths[count:]


class Rule(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """A constraint on a table's rows: unique values, intervals that do not overlap, or a foreign key."""

    kind: Literal["unique", "no_overlap", "foreign_key"]
    paths: tuple[Path, ...]  # those of a `unique` rule may end in conditions, and then it is only for some rows
    parent: str = ""  # the parent table's key prefix
    on_delete: OnDelete = "restrict"

    @property
    def field_names(self) -> tuple[str, ...]:
        """Return the names of the fields that it constrains."""
        return tuple(str(part) for path in self.paths if not path.equals for part in path.parts)

    @property
    def fields(self) -> str:
        return ", ".join(self.field_names)

    def __str__(self) -> str:
        conditions = " and ".join(f"{path} is {path.equals}" for path in self.paths if path.equals)
        return f"{self.kind} on {self.fields}" + (f" where {conditions}" if conditions else "")


class Shape(Struct, frozen=True, omit_defaults=True):
    """What decides where a row is stored. It cannot change while the table has rows."""

    key: Path
    pattern: str = "{pk}"
    partitions: int = 1
    partition_by: Path | None = None  # None: the primary key
    hashes: bool = False  # it is a HashModel's


def prefix_for_hashes(rows_prefix: str) -> str:
    """Return how a HashModel's own keys start. Under its rows' prefix, redis-om would take any hash for a row."""
    return rows_prefix.removesuffix(":") + _BESIDE_HASHES


def rows_prefix_of(prefix: str) -> str:
    """Undo `prefix_for_hashes`. Any other prefix stays as it is."""
    return prefix.removesuffix(_BESIDE_HASHES) + ":" if prefix.endswith(_BESIDE_HASHES) else prefix


class Domain(Struct, frozen=True, omit_defaults=True):
    """The values of its type that a field allows. domains.py compares them."""

    nullable: bool = False
    members: tuple[str, ...] = ()  # an enum's or a Literal's values, as JSON; empty if any value will do
    limits: str = ""  # a digest of all else that it asks of a value, such as a length; empty if nothing
    requires: tuple[str, ...] = ()  # as `Class.field`, what the models in its dicts and unions cannot do without


# The stored names of the attributes below, where they differ. They are part of the format.
_STORED_NAMES = {
    "has_default_factory": "varies",
    "was_retyped_by_rewrite": "narrowed",
    "is_being_filled": "filling",
    "changing_to_type": "becoming",
    "rename_stage": "moving",
    "is_being_checked": "checking",
    "is_removed": "removed",
    "is_left_out": "left_out",
    "table_id": "birth",
    "indexes_being_built": "building",
    "unproven_rules": "unproven",
    "dropped_indexes": "dropped",
    "unused_search_indexes": "old_searches",
    "converting_to": "converting",
    "backend_to_remove": "leaving",
    "row_pass_id": "job",
    "unfinished_rewrite_id": "rewriting",
    "rewriting_call_id": "rewriter",
    "closed_for": "closed",
    "has_custom_serializer": "custom",
    "missing_from_some_rows": "sparse",
    "earlier_names": "was",
    "made_by_validators": "derived",
    "was_narrowed_by_migration": "restricted",
    "has_unverified_fields": "unverified",
    "nested_prefixes": "nested",
    "search_index_name": "search",
    "feed_lifetime_ms": "feed",
    "layout_version": "layout",
}


class InnerField(Struct, frozen=True, omit_defaults=True, rename=_STORED_NAMES):
    """A field that a model in a dict or a union has, or has had. Its marks mean what a StoredField's do."""

    name: str  # as `Class.field`
    defaults: tuple[str, ...] = ()  # each that a model has declared for it, as JSON; empty text for none
    is_removed: bool = False
    is_left_out: bool = False


class StoredField(Struct, frozen=True, omit_defaults=True, rename=_STORED_NAMES):
    """A field that rows have, or have had. stored_fields.py describes the types."""

    names: Names
    type: str
    default: str = ""  # the JSON that stands in where a row lacks it; empty if nothing can
    has_default_factory: bool = False  # so a row that lacks it has no value yet
    missing_from_some_rows: bool = False  # some rows may lack it
    has_custom_serializer: bool = False  # a serializer of the user's has decided its stored form
    made_by_validators: bool = False  # in a row that lacks it, validators make it from other fields
    was_retyped_by_rewrite: bool = False  # so only a migration may widen its type again
    earlier_names: Names = ()  # its earlier names, the latest last
    is_being_filled: bool = False  # the rows that lack it are being given a value
    changing_to_type: str = ""  # the type that its values are being changed to
    # While it is renamed, it is written under both names until the old one is being cleared away.
    rename_stage: Literal["", "copying", "copied", "clearing"] = ""
    # The rest are new in format 3.
    domain: Domain | None = None  # what its rows may hold; None until a migration has compared them with a model
    is_being_checked: bool = False  # the rows are being compared with a narrower domain
    was_narrowed_by_migration: bool = False  # a migration narrowed its domain, so only a migration may widen that again
    replaces_none: bool = False  # a migration has decided that a model which allows no None reads its default instead
    # `declared`: a model cannot read a row that lacks it. `enforced`: nor may any program store such a row.
    required: Literal["", "declared", "enforced"] = ""
    # For the feed's old rows: each default that has been replaced, after the server's time in milliseconds until which
    # it stood in for the field. The latest is last.
    earlier_defaults: tuple[tuple[int, str], ...] = ()
    # For the models in its dicts and unions: each `Class.field`, with the JSON that stands in where one lacks it.
    inner_defaults: tuple[tuple[str, str], ...] = ()
    is_removed: bool = False  # by a migration with `drop`, so a model that has its name means another field
    is_left_out: bool = False  # by the latest migration, which had no `drop`, so it may not be declared anew
    other_defaults: tuple[str, ...] = ()  # those besides `default` that the models which have used it declare
    inner_fields: tuple[InnerField, ...] = ()  # those of the models in its dicts and unions

    @property
    def written_as(self) -> Names:
        """Return the names under which writers store it."""
        return (
            (self.names[-1], self.earlier_names[-1]) if self.rename_stage in ("copying", "copied") else self.names[-1:]
        )

    @property
    def may_lack(self) -> bool:
        """Tell whether some rows may be without the field."""
        return self.missing_from_some_rows or self.is_being_filled

    def default_at(self, moment: int) -> str:
        """Return the JSON that stood in for the field at a server's time, or nothing if it had no default."""
        return next((default for until, default in self.earlier_defaults if moment <= until), self.default)

    def __str__(self) -> str:
        return ".".join(self.names)


Fields = tuple[StoredField, ...]


class RetiredName(Struct, frozen=True, omit_defaults=True):
    """A name that a field has given up, and that another may take. The feed's older entries still have it."""

    until: int  # the server's time, in milliseconds
    names: Names
    successor: str = ""  # the field's next name; empty if it was removed


class TableRecord(Struct, frozen=True, rename=_STORED_NAMES):
    """All that Redis holds about a table: its layout, indexes, constraints and fields, and any job under way."""

    format: int
    backend: Backend
    model: str
    prefix: str
    shape: Shape
    table_id: int  # tells this table from an earlier one of the same name
    version: int  # changes with the record
    layout_version: int  # changes when something that a running read may use goes away
    key_names: dict[str, str] = {}  # redis-om names an enum key's row after the member
    indexes: tuple[Index, ...] = ()
    rules: tuple[Rule, ...] = ()
    indexes_being_built: tuple[Index, ...] = ()  # kept up by writers, but not yet complete
    unproven_rules: tuple[Rule, ...] = ()  # enforced on writers, but not yet checked against old rows
    dropped_indexes: tuple[Index, ...] = ()  # no longer kept up; their keys are still to be removed
    children: tuple[str, ...] = ()  # the key prefixes of tables with a foreign key to this one
    search_index_name: str = ""  # the RediSearch index that queries use
    unused_search_indexes: tuple[str, ...] = ()  # those being built or dropped
    converting_to: Backend | None = None  # the backend being filled; writes are refused meanwhile
    backend_to_remove: Backend | None = None  # the backend whose copy is still to be removed
    fields: tuple[StoredField, ...] = ()  # none in format 1
    has_unverified_fields: bool = False  # the fields are a model's word for rows from format 1
    row_pass_id: int = 0  # names the walk that is bringing the rows up to date with the fields
    unfinished_rewrite_id: int = 0
    rewriting_call_id: int = 0  # names the call that may go on with it, until every row is done
    rewritten_by: str = ""  # that rewrite's name
    rewrites: tuple[str, ...] = ()  # the names of the rewrites that every row has been through
    unsure_rewrites: tuple[str, ...] = ()  # of a tenant's table, those that its first rows may be older or newer than
    missed_rewrites: tuple[str, ...] = ()  # those that the other tables had finished when this one was restored without
    closed_for: Literal["", "drop", "restore", "migrate"] = ""  # the job that has the table to itself
    nested_prefixes: tuple[str, ...] = ()  # other tables' prefixes that start with this one's
    feed_lifetime_ms: int = 0  # the milliseconds for which each change is kept, or 0 for no feed
    retired_names: tuple[RetiredName, ...] = ()  # those given up while it had a feed, the latest last
    tenant: str | None = None  # whose table it is: empty outside any tenant, and None in a record too old to say
    secret: str = ""  # the random key that encrypts cursors. An older record gets one when it is next changed

    @property
    def overdue_rewrites(self) -> list[str]:
        """Name the missed rewrites that have been neither run nor skipped since. They keep the table out of use."""
        return [name for name in self.missed_rewrites if name not in self.rewrites]

    @property
    def rows_prefix(self) -> str:
        """Return how the keys start under which redis-om has the rows."""
        return rows_prefix_of(self.prefix) if self.shape.hashes else self.prefix

    @property
    def row_affixes(self) -> tuple[str, str]:
        """Return what stands before and after a row's primary key in the name that redis-om gives it."""
        head, _, tail = self.shape.pattern.partition("{pk}")
        return self.rows_prefix + head, tail

    def with_both_names(self, values: Data) -> Data:
        """Return a copy of top-level values, in which a field that is being renamed is under both of its names."""
        result = dict(values)
        for field in self.fields:
            if field.rename_stage and len(field.names) == 1:
                for given in field.written_as:
                    if given in values:
                        result.update(dict.fromkeys(field.written_as, values[given]))
        return result


@lru_cache(maxsize=4096)
def stored_index_name(index: Index) -> str:
    """Return an index's name in keys and RediSearch queries, which changes with its definition."""
    readable = "".join(c if c.isascii() and c.isalnum() else "_" for c in index.fields)
    return f"{readable}_{hashlib.sha256(msgspec.json.encode(index)).hexdigest()[:8]}"


def plain_converter(path: Path) -> Callable[[Any], Any]:
    """Return a function from a value at `path`, as stored or as a model holds it, to what is indexed and compared."""
    plain, fold = KINDS[path.kind].plain, folding(path.fold)
    return (lambda value: fold(plain(value))) if path.fold else plain


def follow(
    start: Any, steps: Sequence[str], member: Callable[[Any, int], Any], items: Callable[[Any], Iterable[Any]] = iter
) -> list[Any]:
    """Return the values at the end of a path, in a document or a model. A NULL on the way leads nowhere.

    `member` takes a value and the number of a step, and `items` a value where the path goes into a list.
    """
    values = [start]
    for number, step in enumerate(steps):
        if step == EACH:
            values = [item for value in values if value is not None for item in items(value)]
        else:
            values = [member(value, number) for value in values if value is not None]
    return values


def follow_leniently(data: Data, steps: Sequence[str], lone: bool) -> list[Any]:
    """Return the values at the end of a path in a document of any shape, without the NULLs.

    With `lone`, a single value where the path expects a list counts as a list of one.
    """

    def member(value: Any, number: int) -> Any:
        return value.get(steps[number]) if isinstance(value, dict) else None

    def items(value: Any) -> Iterable[Any]:
        if isinstance(value, list | tuple):
            return value
        return [value] if lone else []

    return [value for value in follow(data, steps, member, items) if value is not None]


@lru_cache(maxsize=4096)
def value_reader(path: Path) -> Callable[[Data], Any]:
    """Return a function from a document to the plain value at `path`, or to the list of them."""
    if path.equals:
        return _condition_reader(path)
    plain = plain_converter(path)
    defaults = [msgspec.json.decode(text) for text in path.defaults] or [None] * len(path.steps)
    first, first_default = path.steps[0], defaults[0]

    def top_level(data: Data) -> Any:
        value = data.get(first, first_default)
        return None if value is None else plain(value)

    def member(value: Data, number: int) -> Any:
        return value.get(path.steps[number], defaults[number])

    def nested(data: Data) -> Any:
        found = [plain(value) for value in follow(data, path.steps, member) if value is not None]
        return found if path.many else next(iter(found), None)

    def composite(data: Data) -> Any:
        values = list(map(data.get, path.steps, defaults))
        return None if None in values else plain(values)

    if len(path.steps) == 1:
        return top_level
    return composite if path.composite else nested


def required_value(path: Path) -> Any:
    """Return the plain value, or None, that a condition's field must have."""
    text = msgspec.json.decode(path.equals)
    return None if text is None else KINDS[path.kind].parse(text)


def _condition_reader(path: Path) -> Callable[[Data], bool | None]:
    """Return a function from a document to True if it meets the condition, and otherwise to None."""
    read, wanted = value_reader(msgspec.structs.replace(path, equals="")), required_value(path)
    return lambda data: read(data) == wanted or None


def members_read(paths: Sequence[Path]) -> set[str]:
    """Return the members of a document that hold these values."""
    return {name for path in paths for name in (path.steps if path.composite else path.steps[:1])}


def read_or_none(read: Callable[[Data], Any], data: Data) -> Any:
    """Return `read(data)`, or None where another writer stored something of the wrong type."""
    try:
        return read(data)
    except WRONG_TYPE_ERRORS:
        return None


_AS_STORED: dict[str, set[type]] = {"int": {int, type(None)}, "text": {str, type(None)}}


def column(path: Path, rows: Sequence[Data]) -> list[Any]:
    """Read one path in many rows, more quickly than `value_reader` would. A value of the wrong type gives None."""
    if len(path.steps) == 1 and not (path.fold or path.equals):
        values = list(map(dict.get, rows, repeat(path.steps[0])))
        types = set(map(type, values))
        needs_no_conversion = types <= _AS_STORED.get(path.kind, set())
        may_need_default = path.defaults and type(None) in types
        if needs_no_conversion and not may_need_default:
            return values
        if path.kind == "decimal" and types == {str}:
            with suppress(*WRONG_TYPE_ERRORS):
                return list(map(Decimal, cast(list[str], values)))
    read = value_reader(path)
    try:
        return list(map(read, rows))
    except WRONG_TYPE_ERRORS:
        return [read_or_none(read, data) for data in rows]


def token_of(paths: tuple[Path, ...], values: tuple[Any, ...]) -> str:
    """Return the token of a compound key. The separator cannot occur inside a token."""
    return SEPARATOR.join(tokenizer(path)(value) for path, value in zip(paths, values, strict=True))


def tokenizer(path: Path) -> Callable[[Any], str]:
    """Return the function that encodes a value at `path` as text that sorts in the same order."""
    token = KINDS["bool" if path.equals else path.kind].token
    assert token is not None, "only kinds with tokens are indexed"
    return token
