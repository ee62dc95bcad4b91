"""What a walk over a table must remember of each row, kept in a temporary SQLite file so that memory stays flat."""

import marshal
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any

from rlj_om.schema.records.rules import overlapping_pairs
from rlj_om.scratch_file import temporary_database
from rlj_om.wire.effects import YIELD_TO_LOOP, Compute, Op

EXPECTED, FOUND, EXCUSED = range(3)
_IN_MEMORY = 20_000  # items that are compared at a time


class ScratchDatabase:
    """A temporary SQLite database that hands out tables with unique names."""

    def __init__(self) -> None:
        self.database = temporary_database(8000)
        self._numbers = count()

    def table(self, columns: str) -> str:
        """Create a table with these columns, and return its name."""
        name = f"t{next(self._numbers)}"
        self.database.execute(f"create table {name} ({columns})")
        return name

    def close(self) -> None:
        self.database.close()


class CollectionComparison:
    """Compares two large collections that come in any order and should be equal.

    Their sums of hashes usually show that they are. The items are read back from disk only if the sums differ.
    """

    def __init__(self, scratch: ScratchDatabase) -> None:
        self.scratch = scratch
        self.pages = scratch.table("side, page")
        self.sums = [0, 0, 0]
        self.count = 0

    def add(self, side: int, items: Sequence[Any]) -> None:
        """Add items to one side, which is EXPECTED, FOUND or EXCUSED."""
        if items:
            self.sums[side] += sum(map(hash, items))
            self.count += len(items)
            page = marshal.dumps(list(items), 2)  # this version does not look for repeated objects
            self.scratch.database.execute(f"insert into {self.pages} values (?, ?)", (side, page))

    def differences(self, take: Callable[[list[Any]], Op[None]]) -> Op[None]:
        """Call `take` with the items that were expected and not found, or found and not expected or excused."""
        if self.sums[EXPECTED] == self.sums[FOUND]:
            return
        database, bins = self.scratch.database, self.count // _IN_MEMORY + 1
        binned = self.scratch.table("bin, side, page")
        database.execute(f"create index {binned}_bin on {binned} (bin)")
        # Equal items go into the same bin, and each bin is small enough to compare in memory.
        for side, page in database.execute(f"select side, page from {self.pages}"):
            by_bin = defaultdict(list)
            for item in marshal.loads(page):
                by_bin[hash(item) % bins].append(item)
            pieces = [(number, side, marshal.dumps(items)) for number, items in by_bin.items()]
            database.executemany(f"insert into {binned} values (?, ?, ?)", pieces)
            yield YIELD_TO_LOOP
        for number in range(bins):
            expected, found, excused = sides = (set[Any](), set[Any](), set[Any]())
            for side, page in database.execute(f"select side, page from {binned} where bin = ?", [number]):
                sides[side].update(marshal.loads(page))
            if differing := (expected - found) | (found - expected - excused):
                yield from take(list(differing))
            yield YIELD_TO_LOOP


class IntervalCollector:
    """Collects rows' closed intervals, to find those that meet. A unique value is an interval of no length."""

    def __init__(self, scratch: ScratchDatabase) -> None:
        self.database = scratch.database
        self.name = scratch.table("low, high, shard, key")

    def add(self, spans: Iterable[tuple[Any, Any, int, str]]) -> None:
        self.database.executemany(f"insert into {self.name} values (?, ?, ?, ?)", spans)

    def suspects(self) -> Op[list[tuple[int, str]]]:
        """Return the shard number and key of each row whose interval meets another, or ends before it starts."""
        yield (work := Compute(self._sweep))
        found: list[tuple[int, str]] = work.result
        return found

    def _sweep(self) -> list[tuple[int, str]]:
        """Read the intervals in order of their starts, and return each clashing row once."""
        spans = self.database.execute(f"select * from {self.name} order by low")
        pairs = overlapping_pairs((low, high, (shard, key)) for low, high, shard, key in spans)
        return list(dict.fromkeys(row for later, earlier in pairs for row in (earlier, later)))
