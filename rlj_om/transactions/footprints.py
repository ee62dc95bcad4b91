"""What a query in a transaction has read.

A small lookup, or a count that an index gives, is checked by running it again. For a large lookup the check is that
its table has not been written to; when it has, the change log shows whether any changed row could matter.
"""

from collections.abc import Callable, Collection
from typing import Any

from rlj_om.backends.lookups import by_key_text
from rlj_om.backends.pages import parse_page, without_expired
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import SchemaError
from rlj_om.expr.compile import Params
from rlj_om.plan.steps import Fetch, Plans
from rlj_om.read import one_trip
from rlj_om.read.lookup import Task
from rlj_om.read.snapshot import Snapshot
from rlj_om.schema.document import EXPIRES_MARK, FIELD_EXPIRES_MARK, Doc, joined, texts_of
from rlj_om.scripts.calls import Retryable
from rlj_om.scripts.write_protocol import Recheck
from rlj_om.transactions import checks
from rlj_om.transactions.checks import Check
from rlj_om.transactions.workspace import Workspace
from rlj_om.wire.effects import Op
from rlj_om.wire.server import Server

MOST_ROWS = 1000  # that a query's lookups in one shard may give, and still be run again in the commit
_MOST_BYTES = 500_000
_NEVER = "never"  # a position at which no log stands


class _Seen:
    """The pages of one shard."""

    def __init__(self) -> None:
        self.pages: dict[Task, list[bytes]] = {}
        self.rows = self.bytes = 0
        self.filters: dict[Fetch, Callable[[bytes], list[Any]]] = {}  # from a page to the rows that the query may use
        self.deadline = 0  # when the first of those expires

    @property
    def is_small(self) -> bool:
        return self.rows <= MOST_ROWS and self.bytes <= _MOST_BYTES


class Footprint(Snapshot):
    """A snapshot that shows a transaction's own writes as it shows old versions, and notes what is read from it."""

    watched = True

    def __init__(self, server: Server, slots: dict[int, list[Shard]], workspace: Workspace, by_position: bool) -> None:
        """`by_position` is for a lookup that may never give the same rows twice, as one for any row of a parent."""
        super().__init__(server, slots)
        self._by_position = by_position
        self._counts: list[Check] = []
        self._seen: dict[Shard, _Seen] = {}
        self._own: dict[Store, dict[str, Doc | None]] = {}
        for store in {shard.store for shards in slots.values() for shard in shards}:
            self._own[store] = dict(workspace.written(store))
        self._forget_changes()

    def _forget_changes(self) -> None:
        own = {store: rows for store, rows in self._own.items() if rows}
        self.changed = {shard: set(rows) for store, rows in own.items() for shard in store.shards}
        self.images = {store: [doc.text for doc in rows.values() if doc] for store, rows in own.items()}

    def watch(self, task: Task, page: bytes, fetch: Fetch, params: Params | None) -> None:
        shard = task.shard
        seen = self._seen.get(shard) or self._seen.setdefault(shard, _Seen())
        if fetch not in seen.filters:
            keep = fetch.keep(params) if fetch.keep and params is not None else list
            seen.filters[fetch] = lambda page: keep(fetch.parse(page))
        seen.rows, seen.bytes = seen.rows + len(texts_of(page)), seen.bytes + len(page)
        if seen.is_small:
            seen.pages.setdefault(task, []).extend(texts_of(page))
        if FIELD_EXPIRES_MARK in page:  # a row that a filter left out may pass it once a field has gone
            deadlines = [at for text in texts_of(page) for at in Doc(text).field_deadlines.values()]
            seen.deadline = min(filter(None, (seen.deadline, *deadlines)), default=0)
        if EXPIRES_MARK in page:
            expiring = [Doc(text) for text in texts_of(page) if EXPIRES_MARK in text]
            for deadline, text in sorted((doc.deadline, doc.text) for doc in expiring if doc.deadline):
                if seen.deadline and deadline >= seen.deadline:
                    break
                if not self.expired(shard, text) and self._matters(shard, [text]):
                    seen.deadline = deadline

    def expired(self, shard: Shard, text: bytes) -> bool:
        return not without_expired(shard.store, text, self._clocks[shard.slot])

    def _others_changes(self, shard: Shard) -> set[str]:
        return self.changed.get(shard, set()) - self._own[shard.store].keys()

    def count(self, catalog: Catalog, plans: Plans, params: Params) -> Op[int | None]:
        """The number of a query's rows from an index alone, or None if they must be read."""
        counted = plans.counter and plans.counter.counted(params, (None,))
        if counted is None or self._by_position:
            return None
        root = plans.candidates[0].root
        shards = root.shards(params)
        if len(shards) != 1 or self._own.get(root.store, True):  # no index has the block's own writes
            return None
        total = yield from one_trip.count(catalog, plans, params, any_row=False)
        if total is not None:
            self._counts += [Check(shard, Recheck(counted=counted, count=total)) for shard in shards]
        return total

    def checks(self) -> list[Check]:
        found = self._counts
        for shard, seen in self._seen.items():
            overtaken = bool(self._others_changes(shard))  # the pages are not all from the query's instant
            if seen.is_small and not (
                self._by_position or overtaken or any(task.request or task.skipped for task in seen.pages)
            ):
                found += [Check(shard, self._again(task, texts)) for task, texts in seen.pages.items()]
            else:
                position = _NEVER if overtaken else self.positions[shard].decode()
                found.append(Check(shard, Recheck(position=position, before=seen.deadline)))
            seen.pages = {}
        return found

    def _again(self, task: Task, texts: list[bytes]) -> Recheck:
        live = checks.digests(text for text in texts if not self.expired(task.shard, text))
        if task.parts:  # it was read in order, until there were enough rows
            return Recheck(task.lookup, live, most=len(texts), following=task.parts[0].get("start", _NEVER))
        return Recheck(task.lookup, live, most=2 * MOST_ROWS)

    def _matters(self, shard: Shard, texts: list[bytes]) -> bool:
        page = joined(texts)
        try:
            return any(parse_page(shard.store, page, usable) for usable in self._seen[shard].filters.values())
        except SchemaError:  # running the query again will say so
            return True

    def catch_up(self, own: Collection[Check]) -> Op[bool]:
        """Moves its checks by position up to now. False if a row that has changed may matter, or none can tell."""
        logged = [check for check in own if check.recheck.position]
        if any(0 < check.recheck.before <= (self.server.now() or 0) for check in logged):
            return False
        try:
            for slot in {check.shard.slot for check in logged}:
                yield from self.receive((yield from self.send(slot, [], ahead=False)))
            changed = {check.shard: self._others_changes(check.shard) for check in logged}
            lookups = [(shard, by_key_text(list(keys))) for shard, keys in changed.items()]
            current = yield from checks.look(self.server, lookups)
        except Retryable:
            return False
        for shard, texts in zip(changed, current, strict=True):
            if self._matters(shard, self.images.get(shard.store, [])[self._own_images(shard.store) :] + texts):
                return False
        for check in logged:
            check.recheck.position = self.positions[check.shard].decode()
        self._forget_changes()
        return True

    def _own_images(self, store: Store) -> int:
        return sum(map(bool, self._own[store].values()))
