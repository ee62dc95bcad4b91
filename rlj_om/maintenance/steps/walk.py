"""Walks over a table in key order that note their place, so that a job which was stopped can go on."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rlj_om.backends import keys
from rlj_om.backends.commands import Commands
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog import search_index
from rlj_om.catalog.scans import StepSizer, fetch_rows, primary_key_set, run_on_shard, scan_rows
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.maintenance.steps.jobs import ROWS_PER_SCRIPT, ProgressCounter, decode_together
from rlj_om.plan.planner import shards_by_slot
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.entries import key_in, members_of
from rlj_om.schema.records.record import Index
from rlj_om.wire.effects import Op
from rlj_om.write.commit import Write
from rlj_om.write.draft import Draft

Transform = Callable[[dict[str, Doc]], dict[str, Doc]]  # by key, the new documents of the rows that change

_QUEUE = "rlj:queue"  # as the index of primary keys, for the rows that it does not list


class WalkPosition(NamedTuple):
    """A row that a walk has come to: its member of the sorted set, its shard and its primary key."""

    member: bytes
    shard: Shard
    key: str


class ResumableWalk:
    """A cursor over the merged members of sorted sets in one slot, up to the last one that they had at the start.

    Its place is kept in a field of the first shard's hash, and holds only for the job of that number.
    """

    def __init__(self, sets: Sequence[tuple[Shard, str]], field: str, job: int) -> None:
        self.sets = sets
        self.shard = sets[0][0]
        self.meta = self.shard.prefix + keys.META
        self.field = field
        self.job = b"%d " % job
        self.reached = b""
        self.last = b""

    def start(self) -> Op[None]:
        """Find where the walk ends, and the place that an earlier run of this job reached."""
        ends = [("ZRANGE", shard.prefix + name, -1, -1) for shard, name in self.sets]
        noted, *lasts = yield from run_on_shard(self.shard, [("HGET", self.meta, self.field), *ends])
        self.last = max((member for found in lasts for member in found), default=b"")
        if noted and noted.startswith(self.job):
            self.reached = noted.removeprefix(self.job)

    def page(self, size: int) -> Op[dict[bytes, Shard]]:
        """Return about `size` members after the place reached, in order, each with its shard."""
        each, span = size // len(self.sets) + 1, (b"(" + self.reached, b"[" + self.last)
        requests = [("ZRANGEBYLEX", shard.prefix + name, *span, "LIMIT", 0, each) for shard, name in self.sets]
        pages = yield from run_on_shard(self.shard, requests)
        complete_up_to = min((page[-1] for page in pages if len(page) == each), default=self.last)
        shards = {member: shard for (shard, _), page in zip(self.sets, pages, strict=True) for member in page}
        if len(pages) == 1:
            return shards
        # Past the end of a full page, that page's set may have members that were not read.
        return {member: shards[member] for member in sorted(shards) if member <= complete_up_to}

    def save_position(self, commands: Commands, member: bytes) -> None:
        """Append the command that stores `member` as the place that this job has reached."""
        commands.add("HSET", self.meta).extend((self.field, self.job + member))


class _TransformBatch(Write):
    """One atomic write that transforms rows and moves the walk past them, so that no row is done twice."""

    def __init__(
        self,
        catalog: Catalog,
        related: RelatedStores,
        walk: ResumableWalk,
        places: list[WalkPosition],
        rows: dict[str, Doc],
        transform: Transform,
    ) -> None:
        super().__init__(catalog, related)
        self.walk, self.places, self.transform = walk, places, transform
        self.store = walk.shard.store
        self.seen: dict[str, Doc | None] = {place.key: rows.get(place.key) for place in places}
        self.known[self.store].update(self.seen)
        self.transformed: dict[str, Doc] | None = None

    def _stop_at_busy_row(self) -> None:
        """Cut the batch short before the first row that has changed, or to that row alone if it is first.

        A row that others keep writing must not hold up the rows around it, so it gets a write of its own.
        """
        known = self.known[self.store]
        # When the write finds that a row has changed, it puts the new document into `known` and tries again.
        busy = next((n for n, place in enumerate(self.places) if known[place.key] is not self.seen[place.key]), None)
        if busy is None:
            return
        kept = max(busy, 1)
        for place in self.places[kept:]:
            del known[place.key], self.seen[place.key]
        del self.places[kept:]
        if busy == 0:  # transform the row again, as it is now
            self.seen, self.transformed = {self.places[0].key: known[self.places[0].key]}, None

    def fill_draft(self, draft: Draft) -> None:
        """Put the transformed rows into the draft. A retry reuses the results for rows that have not changed."""
        self._stop_at_busy_row()
        store, slot = self.store, self.walk.shard.slot
        rows = {key: doc for key in self.seen if (doc := draft.get(store, key))}
        if store.server.cluster:  # one that has turned up in another slot is a new row
            rows = {key: doc for key, doc in rows.items() if store.shard_of(doc.data).slot == slot}
        if self.transformed is None:
            self.transformed = self.transform(rows)
        for key, doc in self.transformed.items():
            if key in rows:
                draft.put(store, key, doc)

    def add_extra_commands(self, draft: Draft, commands: Callable[[Shard], Commands]) -> None:
        """Store the walk's new position in the same write as the rows."""
        self.walk.save_position(commands(self.walk.shard), self.places[-1].member)


def _queue_unlisted_rows(store: Store) -> Op[None]:
    """Put the rows that the index of primary keys lacks, such as other libraries', into a queue to walk."""
    listed = store.index("order", store.key_path)
    if listed and not (yield from search_index.may_have_foreign_rows(store)):
        return

    def queue(shard: Shard, rows: dict[str, Doc]) -> Op[None]:
        # `is_indexed` is false for another library's row. A row is queued only if it is stored under its own key.
        unlisted = {key: doc for key, doc in rows.items() if not (listed and store.is_indexed(doc))}
        own = {key: doc.data for key, doc in unlisted.items() if store.key_of(doc.data) == key}
        if members := members_of(Index("order", (store.key_path,)), list(own), list(own.values())):
            yield from run_on_shard(
                shard, [("ZADD", shard.prefix + _QUEUE, *(x for m in members for x in (0, m)))], write=True
            )

    yield from scan_rows(store, queue)


def transform_rows(
    catalog: Catalog, store: Store, job: int, transform: Transform, counter: ProgressCounter
) -> Op[None]:
    """Transform each row once for this job, as it is at that moment, beside live writers."""
    related = yield from catalog.with_parents(store)
    yield from _queue_unlisted_rows(store)
    # A row can move between a slot's partitions, so they are walked as one.
    for shards in shards_by_slot([store]).values():
        walk = ResumableWalk(
            [(shard, name) for shard in shards for name in (primary_key_set(store), _QUEUE)], "transformed", job
        )
        yield from walk.start()
        sizer = StepSizer(ROWS_PER_SCRIPT)
        while members := (yield from walk.page(2 * sizer.size)):
            places = [WalkPosition(member, shard, key_in(member.decode())) for member, shard in members.items()][
                : sizer.size
            ]
            rows: dict[str, Doc] = {}
            for shard in dict.fromkeys(place.shard for place in places):
                rows |= yield from fetch_rows(shard, [place.key for place in places if place.shard is shard])
            decode_together(rows)
            sizer.observe([doc.text for doc in rows.values()])
            asked, batch = len(places), _TransformBatch(catalog, related, walk, places, rows, transform)
            yield from batch.run()
            if len(batch.places) < asked:
                sizer.size = len(batch.places)
            walk.reached = batch.places[-1].member
            counter.add(sum(key in batch.seen for key in batch.transformed or ()))
        yield from run_on_shard(shards[0], [("UNLINK", *(shard.prefix + _QUEUE for shard in shards))], write=True)
