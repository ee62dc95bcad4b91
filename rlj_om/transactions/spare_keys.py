"""The automatic keys that a transaction has reserved ahead, so that a loop which creates rows makes few round trips.

They are good only until the transaction next reads from the server. That read may show another writer's work, and a
key that is given afterwards must be above that writer's keys.
"""

from collections.abc import Hashable
from typing import NamedTuple

_REQUESTS_WITHOUT_SPARES = 16  # so that a transaction which creates a few rows leaves no gap


class SpareKeys(NamedTuple):
    """The keys of one table that are reserved and not yet given to a row."""

    reads_made: Hashable  # by the transaction, when it reserved them
    numbers: range = range(0)
    requests: int = 0  # for new keys, with no read between them

    @property
    def how_many_more(self) -> int:
        """The number of keys to reserve beyond those that are wanted, which is the largest gap that they can leave."""
        return self.requests // 2 if self.requests >= _REQUESTS_WITHOUT_SPARES else 0

    def above(self, key: int) -> range:
        """Return those of the numbers that are greater than a key."""
        return range(max(self.numbers.start, key + 1), self.numbers.stop)
