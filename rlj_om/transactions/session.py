"""A transaction's dealings with one database: its reads, and the commit that rechecks them."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import ne
from typing import Any, NamedTuple

from rlj_om.backends.commands import chunks
from rlj_om.backends.pages import parse_page
from rlj_om.catalog.scans import unless_refused
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.errors import ConflictError, IntegrityError, NotFoundError, ServerError, UnreachableError
from rlj_om.plan.planner import shards_by_slot
from rlj_om.read import one_trip
from rlj_om.schema import tenants
from rlj_om.schema.records.document import Doc
from rlj_om.schema.tables.table import Table
from rlj_om.scripts.calls import Retryable
from rlj_om.transactions import checks, early_constraints
from rlj_om.transactions.answers import comparable_copy, is_long
from rlj_om.transactions.checks import MOST_WORK, Check, ChecksFailed, ReadLock
from rlj_om.transactions.commit import Attachment, Commit
from rlj_om.transactions.footprints import Footprint, IndexCounts
from rlj_om.transactions.history import NO_WRITES, WriteHistory
from rlj_om.transactions.workspace import HookScope, WantedRows, Workspace, hook_test
from rlj_om.wire.collector import run_in_thread
from rlj_om.wire.effects import YIELD_TO_LOOP, Op
from rlj_om.wire.server import MAX_WAIT_SECONDS
from rlj_om.write import batches, expiry, late_values
from rlj_om.write.commit import PipelineRunner
from rlj_om.write.intents import Intent
from rlj_om.write.origins import origin_of
from rlj_om.write.reservations import RowReservation

_log = logging.getLogger("rlj_om.transactions")
_WORK_FOR_EACH_ROW_WRITTEN = 8  # of rechecks, which a large commit may add to its script

Query = Callable[[Footprint], Op[Any]]
SummarizeRows = Callable[[list[Doc | None]], Any]  # what the block learns from some rows


def _texts(docs: list[Doc | None]) -> list[bytes | None]:
    return [doc.text if doc else None for doc in docs]


class RecordedRead:
    """A read that the block has made, with its answer. `rerun` makes it again on the rows as they are now."""

    __slots__ = ("answer", "checks", "footprint", "rerun", "subject", "table_and_key", "writes")

    def __init__(
        self, writes: WriteHistory, about: tuple[Table, Any], rerun: Callable[[RecordedRead], Op[Any]]
    ) -> None:
        self.writes = writes  # those that came before it
        self.table_and_key = about  # a table, and a row's key or None
        self.subject: Hashable = about  # equal for the callers that make the same read
        self.rerun = rerun
        self.answer: Any = None
        self.footprint: Footprint | None = None  # a query's; any other read rests on the workspace alone
        self.checks: list[Check] = []

    def may_miss_foreign_writes(self) -> bool:
        """Whether it is rechecked through a log, which another library's writes do not enter."""
        # A recheck with a `position` looks at the change log.
        return any(check.recheck.position and check.shard.expects_other_writers for check in self.checks)

    def conflict(self) -> ConflictError:
        """Return the error which says that this read's answer has changed."""
        table, key = self.table_and_key
        what = (
            f"A query of {table.name} would now answer differently" if key is None else f"{table.name} {key!r} changed"
        )
        return ConflictError(
            f"{what} after this transaction read it, so nothing was written. Run it again, as @atomic does.",
            model=table.model,
            key=key,
        )


class SiblingSession(NamedTuple):
    """The same transaction's session for another prefix on the server, whose checks a commit takes along."""

    session: Session
    recheck: Callable[[], Op[None]]  # brings its checks up to date, or raises ConflictError


class Session:
    """A transaction's reads in one database, with the workspace for its writes and the commit of both."""

    def __init__(self, catalog: Catalog, reservation: RowReservation, hook_scope: HookScope) -> None:
        # What using() had chosen at its first use, which hooks must see again at the commit.
        self.tenant, self.connection = tenants.current.get(), tenants.connection.get()
        self.catalog = catalog
        self.reservation = reservation
        self.workspace = Workspace(catalog, hook_scope)
        self.reads: list[RecordedRead] = []
        # The checks whose failure is a conflict, with no need to read again.
        self._conclusive_checks: dict[Check, RecordedRead] = {}
        self._replays = self._queries_run = 0
        self._index_counts: IndexCounts = {}
        self._committing = NO_WRITES
        self._attachments: Sequence[Attachment] = ()
        self.pipeline_runner: PipelineRunner | None = None  # sends the commit in a user's pipeline
        self.lost_read: RecordedRead | None = None  # the one that would now answer differently
        self.failed_checks: set[Check] = set()

    def forget_reads(self) -> Op[None]:
        """Free an ended block's reads. They refer to the session, so only a full garbage collection would."""
        self._conclusive_checks, self.lost_read = {}, None
        return batches.free_in_chunks(self.reads)

    # Reading

    @property
    def reads_made(self) -> Hashable:
        """A value that changes whenever the session has read rows from the server."""
        return self._replays, self._queries_run, len(self.workspace.checks)

    def get(self, writes: WriteHistory, table: Table, key: Any, guess: bytes | None = None) -> Op[Sequence[Any]]:
        """Return the row with this key, as a list of at most one. A `guess` at its text takes the place of a fetch."""
        catalog, workspace = self.catalog, self.workspace
        store = catalog.bound_stores.get(table)
        # The quick way is for a first read of the row before any write, where the key tells the partition.
        if store and not (writes.length or store.partitions_ignore_key or workspace.has(store, key)):
            if guess:
                rows: Sequence[Any] = parse_page(store, guess, store.loader(table))
            else:
                rows = (yield from catalog.with_retries(lambda: one_trip.get(catalog, table, key))) or ()
            if catalog.bound_stores.get(table) is store and not workspace.has(store, key):
                text = origin_of(rows[0]) if rows else None
                read = self._note_rows(writes, [(table, key)], _texts, [text])
                self._conclusive_checks[workspace.take(store, table, key, text)] = read
                return rows
        if not (store and workspace.has(store, key)):  # first store any values that default factories owe the row
            yield from catalog.with_retries(lambda: late_values.complete_row(catalog, table, key))
        [doc] = yield from self.rows(writes, [(table, key)])
        store = catalog.bound_stores.get(table) or (yield from catalog.with_retries(lambda: catalog.bind(table)))
        return parse_page(store, doc.text if doc else b"", store.loader(table))

    def rows(self, writes: WriteHistory, wanted: WantedRows, summarize: SummarizeRows = _texts) -> Op[list[Doc | None]]:
        """Return some rows as the writes leave them, and record what `summarize` gives for them as a read."""
        docs = yield from self.workspace.rows(writes, wanted)
        self._note_rows(writes, wanted, summarize, summarize(docs))
        return docs

    def _note_rows(
        self, writes: WriteHistory, wanted: WantedRows, summarize: SummarizeRows, answer: Any
    ) -> RecordedRead:
        """Record a read of rows by key, with its answer and the way to repeat it."""

        def rerun(_: RecordedRead) -> Op[Any]:
            return summarize((yield from self.workspace.rows(writes, wanted)))

        read = RecordedRead(writes, wanted[0], rerun)
        read.answer = answer
        self.reads.append(read)
        return read

    def query(
        self,
        writes: WriteHistory,
        tables: Sequence[Table],
        query: Query,
        summary: Callable[[Any], Any],
        subject: Hashable,
    ) -> Op[Any]:
        """Run a query on a snapshot that shows the writes, record its `summary` as a read, and return its result."""

        def attempt(read: RecordedRead) -> Op[Any]:
            """Run the query once, and give `read` the checks for it. After two replays those go by the change log."""
            stores = (yield from self.catalog.bind_all(tables)).values()
            yield from self.workspace.rows(writes)
            # A footprint is a snapshot that notes what the query read, so that it can give the checks for it.
            footprint = Footprint(
                self.catalog.server, shards_by_slot(stores), self.workspace, by_position=self._replays > 1
            )
            footprint.index_counts = self._index_counts
            try:
                result = yield from query(footprint)
            finally:
                self._queries_run += 1
            read.footprint, read.checks = footprint, footprint.checks()
            return result

        def result_and_summary(read: RecordedRead) -> Op[tuple[Any, Any]]:
            result = yield from self.catalog.with_retries(lambda: attempt(read))
            # The second argument says whether the work is large enough to be taken off an event loop.
            return result, (yield from run_in_thread(partial(summary, result), is_long(result)))

        def rerun(read: RecordedRead) -> Op[Any]:
            _, answer = yield from result_and_summary(read)
            return answer

        read = RecordedRead(writes, (tables[0], None), rerun)
        read.subject = subject
        result, read.answer = yield from result_and_summary(read)
        self.reads.append(read)
        return result

    def check_constraints(self, writes: WriteHistory) -> Op[None]:
        """Raise the error that committing these writes would raise now. The outcome counts as a read."""
        refusal: Exception | None = None

        def rerun(_: RecordedRead) -> Op[Any]:
            nonlocal refusal
            try:
                yield from self.catalog.with_retries(
                    lambda: early_constraints.check_constraints(self.workspace, writes)
                )
            except (IntegrityError, NotFoundError) as error:
                refusal = error
                return type(error), error.model, error.fields, comparable_copy(error.value)
            return None

        read = RecordedRead(writes, (writes.last.table, None), rerun)
        read.answer = yield from rerun(read)
        self.reads.append(read)
        if refusal:
            raise refusal

    def note_update(self, writes: WriteHistory, update: Intent) -> None:
        """Record an update's computed values as a read, since its model has been given them."""

        def rerun(_: RecordedRead) -> Op[Any]:
            yield from self.workspace.rows(writes)
            return comparable_copy(update.changes)

        read = RecordedRead(writes, (update.table, update.primary_key), rerun)
        read.answer = comparable_copy(update.changes)
        self.reads.append(read)

    def forget_reads_after(self, count: int) -> Op[None]:
        """Drop all but the first `count` reads after a failed commit, and fetch the rows afresh."""
        dropped, self.reads = set(self.reads[count:]), self.reads[:count]
        self._conclusive_checks = {c: read for c, read in self._conclusive_checks.items() if read not in dropped}
        stale_checks = self.failed_checks | (set(self.workspace.checks) - self._conclusive_checks.keys())
        self.failed_checks, self.lost_read = set(), None
        return self.catalog.with_retries(partial(self._repeat_reads, stale_checks))

    # Committing

    def commit(
        self,
        writes: WriteHistory,
        is_implicit: bool,
        siblings: Sequence[SiblingSession] = (),
        attachments: Sequence[Attachment] = (),
    ) -> Op[None]:
        """Write, if every read would give the same answer at that instant. Otherwise raise ConflictError.

        `is_implicit` marks a transaction that is one call of ours, and has run none of the user's code since it read.
        """
        intents, self._committing, self._attachments = (yield from writes.all_intents()), writes, attachments
        self._has_hooks = yield from self.catalog.with_retries(partial(self._any_calls_hook, intents))
        if len(intents) > batches.BATCH:
            yield YIELD_TO_LOOP
        if intents and not (siblings or attachments or self.reads or self.workspace.checks or self._has_hooks):
            yield from batches.write_atomically(self.catalog, intents, reservation=self.reservation)
        else:
            yield from self._commit_checked(intents, is_implicit, siblings)

    def _any_calls_hook(self, intents: Sequence[Intent]) -> Op[bool]:
        """Return whether applying any of these writes may run a `before_save` hook."""
        related = (yield from batches.related_stores(self.catalog, intents)) if intents else RelatedStores()
        return any(map(hook_test(related), intents))

    def _commit_checked(
        self, intents: Sequence[Intent], is_implicit: bool, siblings: Sequence[SiblingSession]
    ) -> Op[None]:
        """Commit together with the checks of all reads, starting over if a table's record has changed."""
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        is_retry = False
        self._read_lock = ReadLock(self.catalog.server)

        def attempt() -> Op[None]:
            """Try to commit. On a retry, first repeat the reads that were made under an earlier record."""
            nonlocal is_retry
            outdated: set[Check] = set()
            if is_retry:
                for sibling in siblings:
                    yield from sibling.recheck()
                outdated = yield from self._outdated_checks()
            is_retry = True
            if not is_implicit:
                for read in list(filter(RecordedRead.may_miss_foreign_writes, self.reads)):
                    yield from self._read_again(read)
            yield from self._commit_until(deadline, intents, is_implicit, siblings, outdated)

        try:
            yield from self.catalog.with_retries(attempt)
        except UnreachableError:  # the script may yet arrive, so the read lock must run out by itself
            raise
        except Exception:
            yield from self._read_lock.release()
            raise
        yield from self._read_lock.release()

    def _commit_until(
        self,
        deadline: float,
        intents: Sequence[Intent],
        is_implicit: bool,
        siblings: Sequence[SiblingSession],
        stale_checks: set[Check],
    ) -> Op[None]:
        """Try to commit until the deadline. After failed checks, repeat their reads to see if the answers stand."""
        failures, most_work = 0, float(MOST_WORK)
        while time.monotonic() < deadline:
            try:
                is_starving_reader = failures > 1 and not (intents or self._attachments)
                if is_starving_reader and not (yield from self._lock_reads(stale_checks)):
                    most_work = math.inf  # without a lock, only one script can see all the reads at one instant
                for sibling in siblings:
                    if not stale_checks.isdisjoint(sibling.session.checks()):
                        yield from sibling.recheck()
                if stale_checks:
                    yield from self._repeat_reads(stale_checks)
                if not is_implicit and self._has_hooks:
                    yield from self._run_hooks()
                if intents or self._attachments:
                    yield from self._write(intents, siblings)
                else:
                    yield from self._recheck(most_work)
                return
            except ChecksFailed as failure:
                stale_checks = self.failed_checks = failure.checks
                failures += 1
        raise ConflictError("Other writers kept changing what this transaction read, so nothing was written.")

    def checks(self) -> list[Check]:
        """Return the checks of everything that the session has read. Equal counts share one."""
        return [*self.workspace.checks, *dict.fromkeys(check for read in self.reads for check in read.checks)]

    def _recheck(self, most_work: float = MOST_WORK) -> Op[None]:
        """Confirm all reads without writing, or raise ChecksFailed."""
        server = self.catalog.server
        yield from checks.recheck(server, (yield from checks.fit_in_one_script(server, self.checks(), most_work)))

    def _run_hooks(self) -> Op[None]:
        """Run the `before_save` hooks in the workspace, so that their queries are among the reads."""
        try:
            yield from self.workspace.rows(self._committing)
        except (ServerError, Retryable):
            raise
        except Exception:
            yield from self._recheck()  # a refusal stands only if what it rests on does
            raise

    def _write(self, intents: Sequence[Intent], siblings: Sequence[SiblingSession]) -> Op[None]:
        """Apply the intents in one script with the checks of all reads, or raise ChecksFailed."""
        related = yield from batches.related_stores(self.catalog, intents)
        every = self.checks() + [check for sibling in siblings for check in sibling.session.checks()]
        most_work = MOST_WORK + _WORK_FOR_EACH_ROW_WRITTEN * max(len(intents), self.workspace.rows_written)
        every = yield from checks.fit_in_one_script(self.catalog.server, every, most_work)

        for attachment in self._attachments:
            yield from attachment.bind()

        def made() -> Commit:
            write = Commit(self.catalog, related, intents, self.reservation, every, self._read_lock, self._attachments)
            for name, store in related.items():
                if name in self.workspace.known:
                    write.believe(store, self.workspace.known[name])
            return write

        write = yield from run_in_thread(made, len(intents) > batches.FEW)
        yield from write.run(self.pipeline_runner)
        if len(intents) > batches.BATCH:  # its scripts have just been freed, and its rows are next
            yield YIELD_TO_LOOP
        # Clear away expired rows, which the write or an earlier call has found to be due.
        if write.shards_to_sweep or self.catalog.next_expiry_by_table:
            yield from expiry.sweep(self.catalog, write.shards_to_sweep)

    def _outdated_checks(self) -> Op[set[Check]]:
        """Return the checks that were made for an earlier record of their table."""
        outdated = set()
        for check in self.checks():
            store = check.shard.store
            current = yield from self.catalog.load(store.record.prefix)
            if current and current is not store:
                outdated.add(check)
        return outdated

    def _repeat_reads(self, stale_checks: set[Check]) -> Op[None]:
        """Make again the reads that rest on these checks, and raise ConflictError if an answer differs."""
        for check in stale_checks & self._conclusive_checks.keys():
            if (yield from self.catalog.load(check.shard.store.record.prefix)) is check.shard.store:
                raise self._conflict(self._conclusive_checks[check])
        if stale_checks.isdisjoint(self.checks()):
            return
        self._replays += 1
        _log.debug("Reading again for a transaction, time %d", self._replays)
        old = self.workspace
        is_workspace_stale = not stale_checks.isdisjoint(old.checks)
        if is_workspace_stale:
            self.workspace, self._conclusive_checks = Workspace(self.catalog, old.hook_scope, old.draft.now), {}
            yield from self.workspace.rows(NO_WRITES, old.fetched)
        for read in self.reads:
            failed = stale_checks.intersection(read.checks)
            rests_on_workspace = read.writes.length or not read.footprint
            if (is_workspace_stale and rests_on_workspace) or (
                failed and not (yield from self._caught_up(read, failed))
            ):
                yield from self._read_again(read)

    def _lock_reads(self, stale_checks: set[Check]) -> Op[bool]:
        """Lock writers out of what a transaction with no writes has read. Return False if the server refuses."""
        return (yield from unless_refused(self._read_lock.take([*self.checks(), *stale_checks]))) is not None

    def _caught_up(self, read: RecordedRead, failed: set[Check]) -> Op[bool]:
        """Return whether the change log shows that the writes which failed a query's checks cannot affect it."""
        if not (read.footprint and all(check.recheck.position for check in failed)):
            return False
        return (yield from read.footprint.catch_up(read.checks))

    def _read_again(self, read: RecordedRead) -> Op[None]:
        """Repeat a read, and raise ConflictError if its answer is different now."""
        first = read.footprint
        try:
            answer = yield from read.rerun(read)
        except (ServerError, Retryable):
            raise
        except Exception as error:  # a write before it no longer goes through
            if isinstance(error, ConflictError) or not self._committing.starts_with(read.writes):
                raise self._conflict(read) from None
            yield from self._confirm_reads_before(read)
            raise
        if first and read.footprint and read.footprint.read_the_same_as(first):
            return
        if (yield from run_in_thread(partial(ne, answer, read.answer), is_long(answer))):
            raise self._conflict(read)

    def _confirm_reads_before(self, read: RecordedRead) -> Op[None]:
        """Raise ConflictError unless the earlier reads still stand. The block may have chosen its writes by them."""
        earlier = self.reads[: self.reads.index(read)]
        for some in chunks([check for other in earlier for check in other.checks]):
            try:
                yield from checks.recheck(self.catalog.server, some)
            except ChecksFailed as failure:
                self.failed_checks = failure.checks
                raise self._conflict(read) from None

    def _conflict(self, read: RecordedRead) -> ConflictError:
        """Note which read has lost to another writer, and return its error."""
        self.lost_read = read
        self.failed_checks = self.failed_checks or set(read.checks)
        return read.conflict()
