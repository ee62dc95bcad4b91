"""Applies intents atomically: work out a draft, have the script confirm and apply it, and repeat if it cannot."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter

from rlj_om.backends import expiring_fields
from rlj_om.backends.commands import Commands
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.errors import ConflictError, LimitError, PartitionError, RljError, SchemaError, ServerError
from rlj_om.schema.records.document import Doc
from rlj_om.wire import collector
from rlj_om.wire.collector import run_in_thread
from rlj_om.wire.effects import Op, Sleep
from rlj_om.wire.failures import is_out_of_memory
from rlj_om.wire.server import MAX_WAIT_SECONDS, ScriptCall
from rlj_om.write import cascades, encoding, limits
from rlj_om.write.attempt import Attempt
from rlj_om.write.draft import Draft, Rows
from rlj_om.write.intents import Intent
from rlj_om.write.reservations import RowReservation
from rlj_om.write.write_script import Findings, WriteScript, run_together, with_keys
from rlj_om.write.writers import Writer

PipelineRunner = Callable[[ScriptCall], bool]  # runs the script in a user's pipeline; true if it was applied

_MANY_ROWS, _MANY_BYTES = 400, limits.MIB  # past these a write is large, and an event loop must not wait for it
_FIRST_MAX_UNKNOWN_ROWS = 200  # unknown rows that the guards return at first; a few are enough to refuse a write
_SHALLOW_CASCADE_LEVELS = 2  # levels of a cascade that are found one attempt at a time
_TABLE = attrgetter("table")


def note_deadlines(catalog: Catalog, draft: Draft) -> None:
    """Schedule a sweep of the tables in which the draft has given rows or fields a time to live."""
    if draft.shortest_ttl_ms:
        for store in {*draft.tables_losing_rows, *(store for store in draft.rows if expiring_fields.are_swept(store))}:
            catalog.expect_expiry(store, draft.shortest_ttl_ms / 1000)


class Write:
    """One atomic write, which is tried until the server confirms what it was based on.

    `prepare` does no I/O, so the next write can be made ready while one is applied.
    """

    def __init__(
        self,
        catalog: Catalog,
        related: RelatedStores,
        requested: Sequence[Intent] = (),
        reservation: RowReservation | None = None,
        *,
        encoded: bool = False,
    ) -> None:
        limits.check_size(len(requested))
        self.catalog = catalog
        self.server = catalog.server
        self.related = related
        self.intents = requested
        self.known: Rows = defaultdict(dict)
        self.shards_to_sweep: list[Shard] = []  # those with expired rows to clear away
        self.may_need_memory = not requested  # if not, a full server lets it through
        self.reservation = reservation or RowReservation()
        self.most_bytes = limits.MOST_BYTES  # of the rows that it may read
        self._clock_tolerance = 1  # grows while the script finds the clock other than it was thought
        self._large = False
        self._max_unknown_rows = _FIRST_MAX_UNKNOWN_ROWS
        self._discoveries = 0  # attempts whose guards found unknown rows
        self._rows_found_before: set[bytes] = set()  # those rows
        self._explored: cascades.Explored | None = None  # only for the attempt that follows at once
        self._prepared: Attempt | None = None
        self._writer: Writer | None = None
        for table, group in groupby(requested, _TABLE):
            store, intents = related[table.prefix], list(group)
            for intent in intents:
                intent.bind(store)
                self.may_need_memory = self.may_need_memory or intent.may_need_memory
                if belief := intent.belief():
                    self.known[store].setdefault(intent.key, belief)
            if len(intents) > 1:
                encoding.compute_updates_ahead(intents, self.most_bytes)
        if not encoded:
            encoding.encode(requested)

    def _is_large(self) -> bool:
        """Return whether working the write out would take too long for an event loop to wait."""
        if len(self.intents) + sum(map(len, self.known.values())) > 2 * _MANY_ROWS:
            return True
        stored = sum([len(doc.text) for rows in self.known.values() for doc in rows.values() if doc])
        return stored + sum([intent.size for intent in self.intents]) > _MANY_BYTES

    def fill_draft(self, draft: Draft) -> None:
        """Apply the intents to a fresh draft. A subclass may make changes of its own instead."""
        for intent in self.intents:
            intent.apply(draft)

    def add_extra_commands(self, draft: Draft, commands: Callable[[Shard], Commands]) -> None:
        """Let a subclass add commands, which run only if the server confirms the draft."""

    def prepare(self) -> None:
        """Work out and encode the first attempt, with no I/O."""
        self._prepared = self._attempt(is_dry_run=False)
        if self._prepared.writing_script:
            self._prepared.writing_script.pack_ahead()

    def start(self) -> Op[None]:
        """Send a prepared write without waiting, if it is a single script."""
        if self._prepared and self._prepared.writing_script and not self._prepared.checking_scripts:
            self._prepared.stamp(self.reservation, self._clock_tolerance)
            yield from self.server.start(self._build_main_call(self._prepared.writing_script))

    def run(self, carrier: PipelineRunner | None = None) -> Op[None]:
        """Apply the write, or raise the error that refuses it.

        A `carrier` sends the script in a user's pipeline. It gets one try, after a dry run has succeeded.
        """
        try:
            yield from self._try_until_done(carrier)
        except LimitError:
            yield from self.reservation.release()
            raise
        except BaseException as error:
            if isinstance(error, RljError) or not isinstance(error, Exception):  # the others start the write again
                self.reservation.stop_renewing()
            raise
        self.reservation.stop_renewing()

    def _try_until_done(self, carrier: PipelineRunner | None) -> Op[None]:
        """Send attempts, correcting the known rows after each failure, then update the user's models."""
        deadline, failures, is_dry_run = time.monotonic() + MAX_WAIT_SECONDS, 0, bool(carrier)
        attempt = self._prepared
        while True:
            if not attempt:
                attempt = yield from self._next_attempt(is_dry_run)
            attempt.stamp(self.reservation, self._clock_tolerance)
            if carrier and attempt.writing_script and not attempt.checking_scripts:
                if carrier(
                    attempt.writing_script.build_call(
                        self.server, self._max_unknown_rows, self._own_write_id(), self.may_need_memory
                    )
                ):
                    break
                carrier = None
            elif findings := (yield from self._send(attempt)):
                yield from self._learn_from_failure(attempt, findings)
                failures += 1
                if failures > 20 and time.monotonic() > deadline:
                    raise self._contention_error()
                if any(finding.waits for finding in findings.values()):
                    yield self.reservation.wait()
                elif failures > 3 and attempt.checking_scripts:  # turns do not reach across slots
                    yield Sleep(random.random() * min(failures, 40) * 0.0005)
            elif attempt.error:
                self._release_write_id()
                raise attempt.error
            elif not is_dry_run:
                break
            else:
                is_dry_run = False
            attempt = None
        self._release_write_id()
        note_deadlines(self.catalog, attempt.draft)
        if len(self.intents) > _MANY_ROWS:
            yield from run_in_thread(self._update_models)
        else:
            self._update_models()
        if self._large:
            yield from attempt.free_in_steps()

    def _next_attempt(self, is_dry_run: bool) -> Op[Attempt]:
        """Build an attempt. If it spans slots because it would replace expired rows there, clear those away first."""
        self._large = self._is_large()
        make = partial(self._attempt, is_dry_run)
        while True:
            try:
                return (yield from run_in_thread(make)) if self._large else make()
            except PartitionError:
                if not (yield from self._remove_expired_rows()):
                    raise

    def _remove_expired_rows(self) -> Op[bool]:
        """Delete the known rows that have expired, with a write for each shard. Return whether there were any."""
        now, removals = self.server.now() or 0, dict[Shard, Write]()
        for store, rows in self.known.items():
            for key, doc in rows.items():
                if doc and doc.has_expired(now):
                    shard = store.shard_of(doc.data)
                    if shard not in removals:
                        removals[shard] = Write(self.catalog, self.related, reservation=self.reservation)
                    # A write deletes the expired rows that it knows of.
                    removals[shard].known[store][key], rows[key] = doc, None
        for removal in removals.values():
            yield from removal.run()
        return bool(removals)

    def _update_models(self) -> None:
        for intent in self.intents:
            intent.settle()

    def _attempt(self, is_dry_run: bool) -> Attempt:
        """Build an attempt from the rows known so far. With `is_dry_run`, its scripts only check and change nothing."""
        draft = Draft(self.related, self.known, self.server.now())
        attempt = Attempt(draft)
        draft.most_bytes = self.most_bytes
        try:
            self.fill_draft(draft)
            limits.check_size(sum(map(len, draft.rows.values())))
            changes = attempt.checked_changes()
        except LimitError:  # to confirm it would cost what the limit is there to prevent
            raise
        except RljError as error:
            attempt.error = error
        else:
            if not is_dry_run:
                attempt.write(changes)
                self.add_extra_commands(draft, attempt.commands)
        attempt.add_preconditions(self.intents, self._explored)
        if new_keys := attempt.keys_to_claim():
            attempt.claim(new_keys, self._own_write_id().name)
        return attempt

    def _own_write_id(self) -> Writer:
        """Return the name and counter under which this write is sent, so that a repeat applies only once."""
        self._writer = self._writer or Writer.take()
        return self._writer

    def _release_write_id(self) -> None:
        """Let other writes use this one's name and counter, now that it will not be sent again."""
        if self._writer:
            self._writer.release()
            self._writer = None

    def _build_main_call(self, main: WriteScript) -> ScriptCall:
        return main.build_call(self.server, self._max_unknown_rows, self._own_write_id(), needs_room=True)

    def _send(self, attempt: Attempt) -> Op[Findings]:
        """Run an attempt's scripts, and return what stopped them. An empty result means that the write is done."""
        if attempt.claiming_script:
            attempt.claiming_script.build_call(self.server, self._max_unknown_rows, needs_room=True)
            yield from attempt.claiming_script.finish(self.server)
        findings = (
            (yield from run_together(self.server, attempt.checking_scripts, self._max_unknown_rows))
            if attempt.checking_scripts
            else {}
        )
        main = attempt.writing_script
        if findings or not main:
            return findings
        if not main.call:
            if self._large:
                yield from run_in_thread(main.pack_ahead)
            self._build_main_call(main)
        try:
            findings = yield from main.finish(self.server)
        except LimitError:
            self._release_write_id()
            raise
        except ServerError as error:
            if not (is_out_of_memory(error) and (yield from main.make_room(self.server, self.may_need_memory))):
                raise
            findings = yield from main.finish(self.server)
        self.shards_to_sweep = main.shards_to_sweep
        return findings

    def _learn_from_failure(self, attempt: Attempt, findings: Findings) -> Op[None]:
        """Correct what is believed from the findings of a failed attempt, or raise if a parent is missing."""
        self._raise_if_parent_missing(attempt, findings)
        unknown, self._explored = [], None
        for shard, finding in findings.items():
            if finding.mistimed:
                self._clock_tolerance *= 4
            self.reservation.want(shard, map(bytes.decode, finding.wrong[::2]))  # it has keys and texts in turn
            unknown += yield from self._identify_found_rows(attempt, shard, finding.unknown)
        self.reservation.note_loss(self.server.now() or 0)
        is_large = sum([len(finding.wrong) for finding in findings.values()]) + len(unknown) > 10 * _MANY_ROWS
        yield from run_in_thread(partial(self._correct_known_rows, findings, unknown), is_large)

        was_cut_short = len(unknown) >= self._max_unknown_rows
        if was_cut_short:
            self._max_unknown_rows *= 8
        if unknown:
            self._discoveries += 1
        is_deep = bool(unknown) and self._discoveries > _SHALLOW_CASCADE_LEVELS
        if attempt.draft.cascading_parents and (was_cut_short or is_deep):
            with collector.fewer_collections():
                self._explored = yield from cascades.explore(self.server, attempt.draft)
        limits.check_consulted(sum(map(len, self.known.values())))

    def _raise_if_parent_missing(self, attempt: Attempt, findings: Findings) -> None:
        """Raise ForeignKeyError if a parent is missing, and the attempt was right about everything else."""
        if any(finding.wrong or finding.unknown or finding.mistimed for finding in findings.values()):
            return
        for shard, finding in findings.items():
            error = attempt.missing_parent(shard, set(finding.unmet)) if finding.unmet else None
            if error:
                self._release_write_id()
                raise error

    def _correct_known_rows(self, findings: Findings, unknown: list[tuple[Store, str, Doc]]) -> None:
        """Replace the known rows that the scripts found to be different, and add those that were unknown."""
        corrected = [
            (shard.store, key.decode(), Doc(text) if text else None)
            for shard, finding in findings.items()
            for key, text in zip(finding.wrong[::2], finding.wrong[1::2], strict=True)
        ]
        # The absences first: a row may have moved between partitions.
        for store, key, doc in [*sorted(corrected, key=lambda row: row[2] is not None), *unknown]:
            self.known[store][key] = doc

    def _identify_found_rows(
        self, attempt: Attempt, shard: Shard, texts: list[bytes]
    ) -> Op[list[tuple[Store, str, Doc]]]:
        """Return the store, key and document of each row that a constraint's lookup has found.

        Raise SchemaError for a row that is not stored under its own key, since every attempt would find it anew.
        """
        store = shard.store
        found = yield from run_in_thread(partial(with_keys, shard, texts), len(texts) > 10 * _MANY_ROWS)
        again = [(key, doc) for key, doc in found if key is not None and doc.text in self._rows_found_before]
        misplaced = [doc.text for key, doc in found if key is None]
        if again:  # it may also have been deleted and saved again, so look at the key and the index at one instant
            script = WriteScript()
            script.believe(shard, again)
            script.guard(shard, attempt.guards(shard))
            for finding in (yield from run_together(self.server, [script], self._max_unknown_rows)).values():
                misplaced += {doc.text for _, doc in again}.intersection(finding.unknown)
        if misplaced:
            raise SchemaError(
                f"A row at {store.home_prefix}* is not stored under its own primary key, or an index disagrees "
                f"with it; it begins {misplaced[0][:40]!r}. Run rlj_om.check(repair=True)."
            )
        self._rows_found_before.update(texts)
        return [(store, key, doc) for key, doc in found if key is not None]

    def _contention_error(self) -> ConflictError:
        names = " and ".join(store.name for store in self.known)
        return ConflictError(
            f"Other writers kept changing the {names} rows of this write, so nothing was written. "
            "Write fewer rows at once, as update(use_transaction=False) does."
        )
