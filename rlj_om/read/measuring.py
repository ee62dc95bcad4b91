"""Asks the server how many rows some lookups name, without reading any.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. A lookup is a list of
parts, each a dict that tells the read script one way to find rows.

A shard is one partition of a table, and one script can reach all the shards of a cluster slot.
"""

from collections.abc import Iterable

from rlj_om.backends.commands import KEYS_IN_A_PART
from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard, Store
from rlj_om.expr.compile import Params
from rlj_om.plan.steps import ReadStep
from rlj_om.read.snapshot import Snapshot
from rlj_om.scripts.read_protocol import Measurement, ReadProgram, ReadReply
from rlj_om.wire.effects import Op


def leading_parts(parts: list[Part]) -> list[Part]:
    """Return as many of a lookup's parts as fit in one script.

    A part weighs 10, and 1 more for each key, value or bound that it lists.
    """
    count = weight = 0
    for part in parts:
        if weight >= KEYS_IN_A_PART:
            break
        items = part.get("keys") or part.get("tokens") or part.get("spans") or part.get("starts") or ()
        count, weight = count + 1, weight + 10 + len(items)
    return parts[:count]


class Measuring:
    """Some lookups to measure, with one script for each slot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._asked: dict[int, dict[int, Measurement]] = {}  # by slot, and then by number
        self._sizes: list[float] = []  # until they are measured, the factor for the parts that are left out

    def add(self, shard: Shard, parts: list[Part] | None) -> int:
        """Ask for the size of a lookup, or with None of the whole shard. Return the number by which `size` gives it."""
        factor = 1.0
        if parts:
            own = [part for part in parts if part not in shard.store.foreign_rows()]  # which every plan would read
            parts = leading_parts(own)
            factor = len(own) / max(len(parts), 1)
        number = len(self._sizes)
        self._sizes.append(factor)
        place = self._snapshot.slots[shard.slot].index(shard) + 1
        self._asked.setdefault(shard.slot, {})[number] = Measurement(place, parts)
        return number

    def add_root(self, root: ReadStep, params: Params) -> list[int]:
        """Ask for the size of a plan's first lookup. Return its number for each shard."""
        path = root.access
        # A nearest-first search widens its radius as it needs to, so it is measured as the whole shard too.
        parts = None if path.reads_every_row or path.parts_within_radius else path.parts(params)
        return [self.add(shard, parts) for shard in root.shards(params)]

    def run(self, programs: list[ReadProgram]) -> Op[ReadReply | None]:
        """Measure the lookups, and return the last reply. `programs` may be given only if there is one slot.

        They are lookups of which the script may also read the likeliest one's first page.
        """
        snapshot, requests, reply = self._snapshot, [], None
        for slot, asked in self._asked.items():
            requests.append((yield from snapshot.send(slot, programs, len(self._asked) > 1, measure=[*asked.values()])))
        for request, asked in zip(requests, self._asked.values(), strict=True):
            reply = yield from snapshot.receive(request)
            for number, size in zip(asked, reply.sizes or (), strict=True):
                self._sizes[number] *= size
        return reply

    def size(self, number: int) -> float:
        """Return about how many rows the lookup with this number names. Call it after `run`."""
        return self._sizes[number]


def table_sizes(snapshot: Snapshot, stores: Iterable[Store]) -> Op[list[float]]:
    """Return about how many rows each table has, in one round trip. Unlike a count, it checks nothing."""
    measuring, numbers = Measuring(snapshot), []
    for store in stores:
        for shard in store.shards:
            snapshot.check_covers({shard.slot: [shard]})
        numbers.append([measuring.add(shard, None) for shard in store.shards])
    yield from measuring.run([])
    return [sum(map(measuring.size, of_shards)) for of_shards in numbers]
