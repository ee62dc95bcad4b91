"""Sees that each rollup's totals are the sums of its entries. The entries are checked as any index's are."""

from collections import Counter
from collections.abc import Iterable
from decimal import Decimal, localcontext
from itertools import groupby
from typing import Any

import msgspec

from rlj_om.backends import keys
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.scans import ITEMS_PER_STEP, StepSizer, run_on_shard, scan_items, scan_members
from rlj_om.catalog.tables import Catalog
from rlj_om.maintenance.steps import indexing
from rlj_om.maintenance.steps.jobs import Problem, Progress, ProgressCounter
from rlj_om.schema.records.record import Index, rollup_paths
from rlj_om.schema.values import kinds
from rlj_om.wire.effects import Op

_TRIES = 3  # to read a group's entries while nothing is written to it

_decode = msgspec.json.Decoder(float_hook=Decimal).decode


class _ExpectedTotals:
    """The totals that one group of a rollup should have, added up from its entries."""

    def __init__(self, fields: int) -> None:
        self.rows = 0
        self.sums = [Decimal(0)] * fields
        self.places = [Counter[int]() for _ in range(fields)]  # how many values have each number of decimal places

    def add(self, members: Iterable[bytes]) -> None:
        """Add entries to the totals. An entry is the group and the addends, parted by byte 1, then byte 0 and a key."""
        with localcontext(kinds.EXACT):
            for member in members:
                self.rows += 1
                for field, addend in enumerate(member.partition(b"\0")[0].split(b"\1")[1 : 1 + len(self.sums)]):
                    if addend != b"null":
                        self.sums[field] += Decimal(addend.decode())
                        self.places[field][len(addend.partition(b".")[2])] += 1

    def matches(self, name: bytes, totals: bytes | None) -> bool:
        """Return whether a group's stored totals match these.

        They are a JSON list of the group's values, its row count, each field's sum, each field's count of values, and
        for each field how many values have each number of decimal places.
        """
        if not totals or not self.rows:
            return not totals and not self.rows
        sums = [total if places else None for total, places in zip(self.sums, self.places, strict=True)]
        figures = [*_decode(b"[%b]" % name), self.rows, *sums, *(places.total() for places in self.places)]
        places = [sorted(f"{scale}:{count}" for scale, count in places.items()) for places in self.places]
        try:
            found = _decode(totals)
            scales = [sorted(text.split()) for text in found[len(figures) :]]
        except (msgspec.DecodeError, TypeError, KeyError, AttributeError):
            return False
        return bool(found[: len(figures)] == figures) and scales == places


def _group_of(member: bytes) -> bytes:
    """Return the name of the group that a rollup's entry belongs to."""
    return member.partition(b"\0")[0].partition(b"\1")[0]


class _RollupCheck:
    """Compares a rollup's stored totals with its entries, in one shard."""

    def __init__(self, shard: Shard, index: Index) -> None:
        self.shard = shard
        self.name = shard.store.set_name(index)
        self.entries, self.totals = (shard.prefix + name for name in shard.store.index_keys(index))
        self.fields = len(rollup_paths(index)[1])
        self.wrong: bytes | None = None  # the name of the first group whose totals are wrong

    def run(self) -> Op[bytes | None]:
        """Return the name of the first group whose totals are wrong, or None if all are right."""
        groups: dict[bytes, _ExpectedTotals] = {}

        def take(members: list[bytes]) -> Op[None]:
            for name, own in groupby(members, _group_of):
                groups.setdefault(name, _ExpectedTotals(self.fields)).add(own)
            return self._compare({name: groups.pop(name) for name in list(groups)[:-1]})  # the last may go on

        yield from scan_members(self.shard, self.name, (b"-", b"+"), StepSizer(ITEMS_PER_STEP), take)
        yield from self._compare(groups)
        yield from scan_items(self.shard, "HSCAN", self.name + keys.TOTALS, self._find_empty)
        return self.wrong

    def _compare(self, groups: dict[bytes, _ExpectedTotals]) -> Op[None]:
        """Compare these groups with their stored totals, and take a second look at any that differ."""
        if not groups:
            return
        [found] = yield from run_on_shard(self.shard, [("HMGET", self.totals, *groups)])
        for (name, group), totals in zip(groups.items(), found, strict=True):
            if not group.matches(name, totals):  # it may have been written since
                yield from self._recheck_group(name)

    def _member_range(self, name: bytes) -> tuple[bytes, bytes]:
        """Return the ZRANGEBYLEX bounds of a group's entries."""
        return b"[" + name, b"(" + name + b"\2"

    def _find_empty(self, totals: dict[str, bytes]) -> Op[None]:
        """Take a second look at each group that has stored totals but no entries."""
        names = [name.encode() for name in totals]
        sizes = yield from run_on_shard(
            self.shard, [("ZLEXCOUNT", self.entries, *self._member_range(name)) for name in names]
        )
        for name, size in zip(names, sizes, strict=True):
            if not size:
                yield from self._recheck_group(name)

    def _recheck_group(self, name: bytes) -> Op[None]:
        """Record the group as wrong if it differs at every try. One that is being written is passed over."""
        if self.wrong is not None:  # one wrong group is enough
            return
        for _ in range(_TRIES):
            if not (yield from self._differs(name)):
                return
        self.wrong = name

    def _differs(self, name: bytes) -> Op[bool]:
        """Return whether a group's totals stayed the same while its entries were read, and do not match."""
        group = _ExpectedTotals(self.fields)
        seen = set[Any]()  # the stored totals, which are read again with each page of entries
        sizer = StepSizer(4 * ITEMS_PER_STEP, first=4 * ITEMS_PER_STEP)

        def take(members: list[bytes], totals: bytes | None) -> Op[None]:
            group.add(members)
            seen.add(totals)
            yield from ()

        yield from scan_members(
            self.shard, self.name, self._member_range(name), sizer, take, ("HGET", self.totals, name)
        )
        return len(seen) == 1 and not group.matches(name, seen.pop())


def check_totals(catalog: Catalog, store: Store, repair: bool, progress: Progress | None) -> Op[list[Problem]]:
    """Return a problem for each rollup that has wrong totals.

    With `repair`, such a rollup is built again, and queries do without it meanwhile.
    """
    problems: dict[Index, Problem] = {}
    for index in store.indexes("rollup"):
        for shard in store.shards:
            if index not in problems and (name := (yield from _RollupCheck(shard, index).run())) is not None:
                message = f"the {index} has the wrong totals for [{name.decode(errors='replace')}]"
                problems[index] = Problem(store.name, "*", "index", message)
    if repair and problems and (changed := (yield from _reset_rollups(catalog, store, tuple(problems)))):
        yield from indexing.IndexBuilder(catalog, changed, ProgressCounter(progress, f"Indexing {store.name}")).run()
        done = yield from catalog.change_record(changed, indexes_being_built=store.record.indexes_being_built)
        for problem in problems.values():
            problem.repaired = done is not None
    return list(problems.values())


def _reset_rollups(catalog: Catalog, store: Store, indexes: tuple[Index, ...]) -> Op[Store | None]:
    """Mark the rollups as being built and empty them. Return the new store, or None if the record had changed."""
    changed = yield from catalog.change_record(store, indexes_being_built=store.record.indexes_being_built + indexes)
    if changed:
        yield from indexing.remove(changed, indexes)
    return changed
