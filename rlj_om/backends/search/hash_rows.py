"""Stores a HashModel on `search`, as hashes under redis-om's keys. lua/search/hashes.lua reads them as JSON.

A hash holds only text, and redis-om changes it in place, leaving our members beside its own. So those are:

    _rlj             the row was written here
    _rlj_was_<field> the field as it was written here. While the two are equal, nobody else has changed it
    _rlj=<field>     its JSON value, where its text does not tell it: None, a list, a number in a union
    _rlj~<field>     its exact copy, as a member of the document
    _rlj_expires     as in the document

The deadline of a field is Redis's own, on each of the members that hold it.

RediSearch splits and trims the text of a hash, so every lookup uses our sorted sets. Its part is to list the rows that
those cannot be trusted for, by a FILTER on the fields that they are made from, and in a second index to count all rows.
"""

from collections.abc import Mapping
from itertools import chain
from typing import Any
from urllib.parse import quote, unquote

import msgspec

from rlj_om.backends import expiring_fields
from rlj_om.backends.commands import Commands, DocChange
from rlj_om.backends.search.json_rows import SearchStore
from rlj_om.backends.store import EqualityCommandBuilder, Shard, Store
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import Data, Index, Path, StoredField, TableRecord, members_read
from rlj_om.schema.tables.table import Column, Table
from rlj_om.scripts.constants import FEED_FIELDS, HASH_COPY, HASH_TYPE, HASH_VALUE, HASH_WAS
from rlj_om.wire.server import Server

_WATCHING = ":watching:"  # in an index's name, before the fields of its FILTER
_ALL = ":all"
_MOST_FIELDS = 1000  # a RediSearch index takes 1,024
_TEXT, _NONEMPTY, _NUMBER, _BOOLEAN = "tenb"  # how the script reads a field's text
_FORMS = {
    **dict.fromkeys(("int", "float", "decimal", "datetime", "date", "timedelta"), _NUMBER),
    **dict.fromkeys(("time", "ip", "geo"), _NONEMPTY),  # older releases of redis-om stored None as empty text
    "bool": _BOOLEAN,
}
_decode_top_level = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def _form(field: StoredField) -> str:
    """Return the letter that tells the script how to read a field's text."""
    return _TEXT if field.has_custom_serializer else _FORMS.get(field.type, _TEXT)


def _indexed_fields(record: TableRecord) -> list[str]:
    """Return the names of the fields that indexes are made from, except the primary key."""
    read = members_read([path for index in record.indexes for path in index.paths])
    return sorted(read.difference(record.shape.key.steps))


def _watched_by(name: str) -> list[str]:
    """Return the fields whose changes a RediSearch index's FILTER notices, from the index's name."""
    return [unquote(field) for field in name.rpartition(_WATCHING)[2].split(",") if field]


def _filter_name(member: str) -> str:
    """Return the name by which a FILTER knows a hash's member. It cannot spell one such as `first-name`."""
    return member if member.isidentifier() or member.isalnum() else f"_rlj_hex_{member.encode().hex()}"


def _renamed_in_schema(member: str) -> list[str]:
    """Return the arguments of FT.CREATE that give a member the name by which a FILTER knows it."""
    return [member, "AS", _filter_name(member), "TAG", "NOINDEX"]


def _unchanged_filter(field: str) -> str:
    """Return the FILTER expression that holds while a field is as this library wrote it."""
    now, was = f"@{_filter_name(field)}", f"@{_filter_name(HASH_WAS + field)}"
    return f"((exists({now}) && exists({was}) && ({now} == {was})) || (!exists({now}) && !exists({was})))"


def companion_indexes(name: str) -> list[str]:
    """Return the names of the RediSearch indexes that are made and dropped with this one."""
    return [name + _ALL] if _WATCHING in name else []


def _hash_text(form: str, value: Any) -> tuple[str | None, bool]:
    """Return a JSON value's text as redis-om puts it in a hash, and whether the script reads that as the same value."""
    if value.__class__ is str:
        return value, form == _TEXT or (form == _NONEMPTY and value != "")
    if value.__class__ is bool:
        return "01"[value], form == _BOOLEAN
    if value.__class__ in (int, float):
        return repr(value), form == _NUMBER
    return None, False


def _changed_fields(old: Doc, new: Doc) -> set[str]:
    """Return the names of the fields in which two documents differ."""
    before, after = _decode_top_level(old.text), _decode_top_level(new.text)
    differing = [name for name, value in after.items() if before.pop(name, None) != value]
    return set(map(document.field_of, (*differing, *before)))


class HashStore(SearchStore):
    """A table whose rows are Redis hashes, which other libraries may read and write too."""

    row_type = HASH_TYPE

    def __init__(self, record: TableRecord, server: Server) -> None:
        super().__init__(record, server)
        self._forms: dict[str, str] = {}  # how the script reads each member's text
        self._changing_type: set[str] = set()
        for field in record.fields:
            former_name = field.earlier_names[-1:]
            self._forms[field.names[0]] = _form(field)
            if field.rename_stage:
                self._forms |= dict.fromkeys(former_name, _form(field))
            if field.changing_to_type:
                self._changing_type |= {field.names[0], *former_name}
        watched = _watched_by(record.search_index_name) if record.search_index_name else []
        self._fields_with_copy = {
            *watched,
            *_indexed_fields(record),
        }  # also for the FILTER that a migration is building
        layout = {"names": list(self._forms), "forms": "".join(self._forms.values()), "watched": watched}
        # While a migration changes the members that a row needs, every write stores them all.
        self._can_write_changes_only = self._fields_with_copy == set(watched) and not self._changing_type
        self.shards[0].wire |= {
            "hash_layout": msgspec.Raw(msgspec.json.encode(layout)),
            "all_rows_index": self.all_rows_index,
        }

    @property
    def all_rows_index(self) -> str:
        return self.record.search_index_name + _ALL

    @classmethod
    def index_name(cls, record: TableRecord) -> str:
        """Return the name of the index of other libraries' rows, which lists the fields that it watches."""
        fields = (field if field.isidentifier() else quote(field) for field in _indexed_fields(record))
        return super().index_name(record) + _WATCHING + ",".join(fields)

    @classmethod
    def own_index(cls, table: Table, column: Column) -> Index | None:
        return None

    def create_index_commands(self, name: str) -> list[list[str]]:
        """Return the FT.CREATE commands for the index of all rows, and for that of other libraries' rows."""
        ours = " && ".join([f"exists(@{document.OURS})", *map(_unchanged_filter, _watched_by(name))])
        # No hash has this member, so `ismissing(@ours)` gives all that the FILTER lets in.
        schema = ["SCHEMA", "_rlj_never", "AS", "ours", "TAG", "INDEXMISSING"]
        # With PARTIAL_INDEXED_DOCS 1, RediSearch overlooks an HSET that names no field of the schema.
        noticed = dict.fromkeys([document.OURS, *_watched_by(name), *self._forms])
        for field in [field for field in noticed if field != "ours"][:_MOST_FIELDS]:
            schema += [field, "TAG", "NOINDEX"] if _filter_name(field) == field else _renamed_in_schema(field)
        for field in _watched_by(name):
            if _filter_name(field) != field:
                schema += _renamed_in_schema(HASH_WAS + field)
        return [
            [*self._create_command_start(name + _ALL, "HASH"), *schema],
            [*self._create_command_start(name, "HASH", f"!({ours})"), *schema],
        ]

    def read_row_command(self, shard: Shard, key: str) -> tuple[str, str, Any]:
        """Return `ROW`, since only a script can put a hash together as a document."""
        return ("ROW", self.location(shard, key), shard.packed)

    def equality_command_builder(self, path: Path) -> EqualityCommandBuilder | None:
        """Return the function that names a value's rows through a sorted set, as RediSearch indexes no field here."""
        return Store.equality_command_builder(self, path)

    def _hash_members(self, raw: Data) -> dict[str, Any]:
        """Return the members of the hash for a document's members, as the module's docstring lists them."""
        members: dict[str, Any] = {document.OURS: ""}
        for name, value in raw.items():
            field = name.rstrip(document.COPY)
            if name == document.EXPIRES:
                members[name] = str(value)
            elif field != name and field in raw:
                members[HASH_COPY + field] = document.dumps({name: value})[1:-1]
                if field in members:
                    members[HASH_WAS + field] = members[field]
            elif name != document.OURS and not name.startswith(document.FIELD_EXPIRES):
                text, text_is_enough = _hash_text(self._forms.get(name, _TEXT), value)
                # It must read the same under its next type.
                text_is_enough = text_is_enough and name not in self._changing_type
                if not text_is_enough:
                    members[HASH_VALUE + name] = document.dumps(value)
                if text is not None:
                    members[name] = text
                    if not text_is_enough or name in self._fields_with_copy or HASH_COPY + name in members:
                        members[HASH_WAS + name] = text
        return members

    def _store_row(self, name: str, key: str, old: Doc | None, new: Doc, commands: Commands) -> None:
        """Add the commands that store one row at the Redis key `name`, and remove the members that it has lost."""
        raw, fields = document.loads(new.text), set[str]()
        # Only what has changed is written.
        if old and self._can_write_changes_only and self.is_indexed(old) and not new.clears_ttl:
            fields = _changed_fields(old, new)
            raw = {member: value for member, value in raw.items() if member.rstrip(document.COPY) in fields}
        elif old:
            fields = {*self._forms, *old.data, document.EXPIRES}
        members = self._hash_members(raw)
        # A time to live outlasts a write, but not the key. `removes_members` relies on which commands run here.
        if new.clears_ttl and old and old.deadline:
            commands.add("DEL").append(name)
        else:
            possible = (start + field for field in fields for start in ("", HASH_WAS, HASH_VALUE, HASH_COPY))
            removed = [member for member in possible if member not in members]
            for field in fields:  # a None may be another library's empty text, and must be removed just as ours is
                if old and field in members and field in self._forms and old.data.get(field, "") is None:
                    removed.append(field)
            commands.add("HDEL", name).extend(removed)
            if new.clears_ttl:
                commands.add("UNLINK").append(name)  # unlike a DEL, it always runs after the HDEL
        commands.add("HSET", name).extend(chain.from_iterable(members.items()))
        for field, deadline in new.field_deadlines.items():  # HSET has cleared them
            copies = (start + field for start in (HASH_WAS, HASH_VALUE, HASH_COPY))
            commands.add("HPEXPIREAT", name, str(deadline), "FIELDS", "4", *copies).append(field)

    def removes_members(self, old: bytes, new: bytes) -> bool:
        """Tell whether storing one document over another is sure to have run an HDEL that removed something.

        RediSearch numbers the row anew for such an HDEL. A cache counts those numbers to notice other libraries'
        writes, which a wrong True could hide.
        """
        before, after = document.loads(old), document.loads(new)
        if document.EXPIRES in before and document.EXPIRES not in after:  # the hash was deleted and made anew
            return False
        # A field that the new document lacks may have expired by itself since.
        of_kept_fields = {member: value for member, value in before.items() if document.field_of(member) in after}
        return not self._hash_members(of_kept_fields).keys() <= self._hash_members(after).keys()

    def unmark_foreign_rows(self, shard: Shard, rows: Mapping[str, Doc], commands: Commands) -> None:
        """Add commands that remove our mark from the rows that another library has changed."""
        for key, doc in rows.items():
            if not self.is_indexed(doc):  # its other writer could change it back to what was written here
                commands.add("HDEL", self.location(shard, key)).append(document.OURS)

    def write(self, shard: Shard, changes: list[DocChange], commands: Commands) -> None:
        """Add all the commands for these changes, and remove the entries of rows that another library had changed."""
        for key, old, _ in changes:
            # An expired row may have left a copy.
            if not old and self.record.feed_lifetime_ms and not self.record.converting_to:
                commands.add("HDEL", shard.prefix + FEED_FIELDS).append(key)
            if old and not self.is_indexed(old):  # if it was ours once, it has kept its entries
                for name, member in self.sets.entries(key, old):
                    self.sets.remove(shard.prefix, commands, name, member)
        expiring_fields.track(shard, changes, commands)
        super().write(shard, changes, commands)
