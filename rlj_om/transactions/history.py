"""The writes of a transaction as they stood at each moment."""

from __future__ import annotations

from rlj_om.wire.effects import YIELD_TO_LOOP, Op
from rlj_om.write.batches import BATCH
from rlj_om.write.intents import Intent


class WriteHistory:
    """A transaction's writes at one moment: the last of them, and those before it.

    It never changes, so a read can keep the writes that it saw, whatever a savepoint drops later.
    """

    __slots__ = ("last", "length", "previous")

    last: Intent
    previous: WriteHistory

    def __init__(self, length: int = 0) -> None:
        self.length = length

    def followed_by(self, intent: Intent) -> WriteHistory:
        """Return a new history with one more write at its end."""
        longer = WriteHistory(self.length + 1)
        longer.previous, longer.last = self, intent
        return longer

    def intents(self, start: int = 0) -> list[Intent]:
        """Return the writes from this position on, in their order."""
        intents, writes = [], self
        while writes.length > start:
            intents.append(writes.last)
            writes = writes.previous
        return intents[::-1]

    def all_intents(self) -> Op[list[Intent]]:
        """Return every write in order. Walking a long history is slow, so it gets a turn of an event loop to itself."""
        if self.length <= BATCH:
            return self.intents()
        yield YIELD_TO_LOOP
        intents = self.intents()
        yield YIELD_TO_LOOP
        return intents

    def starts_with(self, earlier: WriteHistory) -> bool:
        """Return whether this history is `earlier`, or continues it."""
        writes = self
        while writes.length > earlier.length:
            writes = writes.previous
        return writes is earlier

    def free_in_chunks(self) -> Op[None]:
        """Take the chain apart once its transaction has ended, since freeing it at once would hold an event loop."""
        writes = self
        while writes.length:
            previous = writes.previous
            del writes.previous, writes.last
            writes = previous
            if writes.length % BATCH == 0:
                yield YIELD_TO_LOOP


NO_WRITES = WriteHistory()
