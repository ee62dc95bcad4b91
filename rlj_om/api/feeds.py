"""The public calls that read a table's feed: `feed` and `consume`."""

from collections.abc import AsyncGenerator, Generator
from typing import TypeVar

from rlj_om.api.connection import catalog_of
from rlj_om.api.expressions.sources import table_of
from rlj_om.changes.consumers import Consumer
from rlj_om.changes.feed_reader import FeedReader
from rlj_om.changes.waiting import async_items_of, items_of
from rlj_om.write.row_changes import Change

M = TypeVar("M")


def _reader(model: type, since: str | None, follow: bool) -> FeedReader:
    table = table_of(model)
    return FeedReader(catalog_of(table), table, since, follow)


def _consumer(model: type, name: str, follow: bool, move_to: str | None) -> Consumer:
    table = table_of(model)
    return Consumer(catalog_of(table), table, name, follow, move_to)


def feed(model: type[M], since: str | None = None, follow: bool = False) -> Generator[Change[M], None, None]:
    """Yield the changes that `Meta.feed` has kept, in commit order. On a cluster, that order is each partition's.

    It starts after the cursor `since`, or else at the oldest change. With `follow` it waits for more, and never ends.
    A cursor that is older than the feed raises SnapshotError.
    """
    return items_of(_reader(model, since, follow))


def afeed(model: type[M], since: str | None = None, follow: bool = False) -> AsyncGenerator[Change[M], None]:
    """Do as `feed` does, without blocking the event loop."""
    return async_items_of(_reader(model, since, follow))


def consume(
    model: type[M], name: str, *, follow: bool = True, move_to: str | None = None
) -> Generator[Change[M], None, None]:
    """Yield the changes of the model's feed from a named position, which Redis keeps, and wait for more.

    `change.ack()` moves the position, and so does asking for the next change. Of several consumers with one name, one
    is active and the others stand by. A new name starts at the oldest change.

    With `follow=False` it ends once it has caught up. `move_to` is a cursor, or "oldest", from which to go on in place
    of the stored position.
    """
    return items_of(_consumer(model, name, follow, move_to))


def aconsume(
    model: type[M], name: str, *, follow: bool = True, move_to: str | None = None
) -> AsyncGenerator[Change[M], None]:
    """Do as `consume` does, without blocking the event loop. Acknowledge with `await change.aack()`."""
    return async_items_of(_consumer(model, name, follow, move_to))
