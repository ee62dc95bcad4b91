"""The form of a feed's entries, and the commands that add a write's changes to it.

An entry has one field. Its name is its first row's key, and its value is each row's key, old document and new document
in turn, joined by NUL. Many rows share an entry, since the server's time goes by commands and arguments. A row is in it
once for each update, if several were merged into one write.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from rlj_om.backends.commands import Commands, DocChange
from rlj_om.schema.records.document import Doc
from rlj_om.scripts.constants import CONSUMERS, FEED, FEED_EXPIRING, FEED_FIELDS

# After the prefix of each of `Store.feed_shards`, or of the table's home.
KEYS = (FEED, FEED_EXPIRING, FEED_FIELDS, CONSUMERS)
COPIES_ARE_WHOLE = "feed_copied"  # in `rlj:meta`: the expiring rows from before the feed have their copies too
_ENTRY_BYTES = 2**15  # an entry ends with the row that passes this


class MergedDoc(Doc):
    """A row after several updates that are written as one. The feed also gets the versions in between."""

    __slots__ = ("versions_between",)

    def __init__(self, final: Doc, versions_between: Sequence[bytes]) -> None:
        super().__init__(final.text)
        self.clears_ttl, self.versions_between = final.clears_ttl, versions_between


def add_entries(prefix: str, changes: Iterable[DocChange], commands: Commands, rows_may_move: bool = False) -> None:
    """Add the commands that append these changes to the feed whose keys start with `prefix`.

    If `rows_may_move` between partitions that share the stream, each row has its own entry, in which the delete from
    one partition and the insert into another are joined.
    """
    items: list[bytes] = []
    size = 0
    for key, old, new in changes:
        between = new.versions_between if isinstance(new, MergedDoc) else ()
        for old_text, new_text in pairwise((old.text if old else b"", *between, new.text if new else b"")):
            if old_text != new_text:
                items += (key.encode(), old_text, new_text)
                size += len(old_text) + len(new_text)
        if items and (rows_may_move or size > _ENTRY_BYTES):
            _add_entry(prefix, items, commands)
            items, size = [], 0
    if items:
        _add_entry(prefix, items, commands)


def _add_entry(prefix: str, items: list[bytes], commands: Commands) -> None:
    """Add the command for one entry. `items` has each row's key, old document and new document in turn."""
    # `commands.add` returns the list of arguments that this command has so far, which is changed in place.
    arguments = commands.add("XADD", prefix + FEED, "*", items[0].decode())
    if arguments:  # the other half of a move
        assert isinstance(arguments[0], bytes)
        items = [own or other for own, other in zip(items, arguments[0].split(b"\0"), strict=True)]
    arguments[:] = [b"\0".join(items)]


def documents_in(value: bytes) -> list[tuple[bytes, bytes]]:
    """Return the old and the new document of each row in an entry's value. Either may be empty."""
    items = value.split(b"\0")
    return list(zip(items[1::3], items[2::3], strict=True))


def copy_expiring_rows(prefix: str, changes: Iterable[DocChange], commands: Commands) -> None:
    """Keep a copy of each row that Redis will remove by itself, from which a sweep makes the feed's delete."""
    for key, old, new in changes:
        if new and new.deadline:
            commands.add("HSET", prefix + FEED_EXPIRING).extend((key, new.text))
        elif old and old.deadline:
            commands.add("HDEL", prefix + FEED_EXPIRING).append(key)


def add_deletes_of_expired_rows(prefix: str, changes: Iterable[DocChange], commands: Commands) -> None:
    """Have the script report any expired row whose key an insert takes before the sweep. Call it before the others."""
    # EXPIRED is the write script's own command. A change with no `old` row is an insert.
    commands.add("EXPIRED", prefix).extend([key for key, old, _ in changes if not old])


def add_updates_of_expired_fields(prefix: str, changes: Iterable[DocChange], commands: Commands) -> None:
    """Have the script report the fields that these rows have lost by expiry. Call it before the others."""
    lapsed = commands.add("LAPSED", prefix)  # the write script's own command
    for key, old, _ in changes:
        if old:
            lapsed += (key, old.text, str(old.deadline or 0))


def copy_rows_with_expiring_fields(prefix: str, changes: Iterable[DocChange], commands: Commands) -> None:
    """Keep a copy of each row that has a field with a deadline, since no script can read the value after that."""
    for key, _, new in changes:
        if new and new.field_deadlines:
            commands.add("HSET", prefix + FEED_FIELDS).extend((key, new.text))
