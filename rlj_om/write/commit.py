"""Applies intents atomically: work out a draft, have the script confirm and apply it, and repeat if it cannot."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter

from rlj_om.backends.commands import Commands
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.errors import ConflictError, LimitError, RljError, SchemaError, ServerError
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
from rlj_om.write.write_script import Findings, WriteScript, keyed, run_together
from rlj_om.write.writers import Writer

PipelineRunner = Callable[[ScriptCall], bool]  # runs the script in a user's pipeline; true if it was applied

_MANY, _MANY_BYTES = 400, limits.MIB  # past these a write is large, and an event loop must not wait for it
_FEW = 200  # unknown rows that the guards return at first; a few are enough to refuse a write
_SHALLOW = 2  # levels of a cascade that are found one attempt at a time
_TABLE = attrgetter("table")


def note_deadlines(catalog: Catalog, draft: Draft) -> None:
    """So that this process clears away the rows that the draft has given a time to live, whatever it does then."""
    if draft.shortest:
        for store in draft.ended:
            catalog.expect_expiry(store, draft.shortest / 1000)


class Write:
    """One atomic write. `prepare` does no I/O, so the next write can be made ready while one is applied."""

    def __init__(
        self,
        catalog: Catalog,
        related: RelatedStores,
        asked: Sequence[Intent] = (),
        reservation: RowReservation | None = None,
        *,
        encoded: bool = False,
    ) -> None:
        limits.check_size(len(asked))
        self.catalog = catalog
        self.server = catalog.server
        self.related = related
        self.intents = asked
        self.known: Rows = defaultdict(dict)
        self.due: list[Shard] = []  # those with expired rows to clear away
        self.grows = not asked  # if not, a full server lets it through
        self.reservation = reservation or RowReservation()
        self.most_bytes = limits.MOST_BYTES  # of the rows that it may read
        self._leeway = 1  # grows while the script finds the clock other than it was thought
        self._large = False
        self._most = _FEW
        self._discoveries = 0  # attempts whose guards found unknown rows
        self._sighted: set[bytes] = set()  # those rows
        self._prepared: Attempt | None = None
        self._writer: Writer | None = None
        for table, intents in groupby(asked, _TABLE):
            store = related[table.prefix]
            for intent in intents:
                intent.bind(store)
                self.grows = self.grows or intent.grows
                if belief := intent.belief():
                    self.known[store].setdefault(intent.key, belief)
        if not encoded:
            encoding.encode(asked)

    def _is_large(self) -> bool:
        if len(self.intents) + sum(map(len, self.known.values())) > 2 * _MANY:
            return True
        stored = sum([len(doc.text) for rows in self.known.values() for doc in rows.values() if doc])
        return stored + sum([intent.size for intent in self.intents]) > _MANY_BYTES

    def fill_draft(self, draft: Draft) -> None:
        for intent in self.intents:
            intent.apply(draft)

    def add_extra_commands(self, draft: Draft, commands: Callable[[Shard], Commands]) -> None:
        """For maintenance: more commands, to run if the beliefs hold."""

    def prepare(self) -> None:
        self._prepared = self._attempt(rehearse=False)
        if self._prepared.main:
            self._prepared.main.pack_ahead()

    def start(self) -> Op[None]:
        """Sends a prepared write without waiting, if it is a single script."""
        if self._prepared and self._prepared.main and not self._prepared.others:
            self._prepared.stamp(self.reservation, self._leeway)
            yield from self.server.start(self._seal(self._prepared.main))

    def run(self, carrier: PipelineRunner | None = None) -> Op[None]:
        """A carrier gets one try, and only after a rehearsal has shown that the write would go through."""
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
        deadline, failures, rehearse = time.monotonic() + MAX_WAIT_SECONDS, 0, bool(carrier)
        attempt = self._prepared
        while True:
            if not attempt:
                self._large = self._is_large()
                make = partial(self._attempt, rehearse)
                attempt = (yield from run_in_thread(make)) if self._large else make()
            attempt.stamp(self.reservation, self._leeway)
            if carrier and attempt.main and not attempt.others:
                if carrier(attempt.main.seal(self.server, self._most, self._own_writer(), self.grows)):
                    break
                carrier = None
            elif findings := (yield from self._send(attempt)):
                yield from self._learn(attempt, findings)
                failures += 1
                if failures > 20 and time.monotonic() > deadline:
                    raise self._starved()
                if any(finding.waits for finding in findings.values()):
                    yield self.reservation.wait()
                elif failures > 3 and attempt.others:  # turns do not reach across slots
                    yield Sleep(random.random() * min(failures, 40) * 0.0005)
            elif attempt.error:
                self._release()
                raise attempt.error
            elif not rehearse:
                break
            else:
                rehearse = False
            attempt = None
        self._release()
        note_deadlines(self.catalog, attempt.draft)
        if len(self.intents) > _MANY:
            yield from run_in_thread(self._settle)
        else:
            self._settle()

    def _settle(self) -> None:
        for intent in self.intents:
            intent.settle()

    def _attempt(self, rehearse: bool) -> Attempt:
        attempt = Attempt(draft := Draft(self.related, self.known, self.server.now()))
        draft.most_bytes = self.most_bytes
        try:
            self.fill_draft(draft)
            limits.check_size(sum(map(len, draft.rows.values())))
            changes = attempt.judge()
        except LimitError:  # to confirm it would cost what the limit is there to prevent
            raise
        except RljError as error:
            attempt.error = error
        else:
            if not rehearse:
                attempt.write(changes)
                self.add_extra_commands(draft, attempt.commands)
        attempt.confirm(self.intents)
        if new := attempt.unclaimed():
            attempt.claim(new, self._own_writer().name)
        return attempt

    def _own_writer(self) -> Writer:
        self._writer = self._writer or Writer.take()
        return self._writer

    def _release(self) -> None:
        if self._writer:
            self._writer.release()
            self._writer = None

    def _seal(self, main: WriteScript) -> ScriptCall:
        return main.seal(self.server, self._most, self._own_writer(), needs_room=True)

    def _send(self, attempt: Attempt) -> Op[Findings]:
        """Nothing if every belief held, in which case the write, if any, is done."""
        if attempt.claims:
            attempt.claims.seal(self.server, self._most, needs_room=True)
            yield from attempt.claims.finish(self.server)
        findings = (yield from run_together(self.server, attempt.others, self._most)) if attempt.others else {}
        main = attempt.main
        if findings or not main:
            return findings
        if not main.call:
            if self._large:
                yield from run_in_thread(main.pack_ahead)
            self._seal(main)
        try:
            findings = yield from main.finish(self.server)
        except LimitError:
            self._release()
            raise
        except ServerError as error:
            if not (is_out_of_memory(error) and (yield from main.make_room(self.server, self.grows))):
                raise
            findings = yield from main.finish(self.server)
        self.due = main.due
        return findings

    def _learn(self, attempt: Attempt, findings: Findings) -> Op[None]:
        if not any(finding.wrong or finding.unknown or finding.mistimed for finding in findings.values()):
            for shard, finding in findings.items():
                if finding.unmet and (error := attempt.missing_parent(shard, set(finding.unmet))):
                    self._release()
                    raise error
        unknown = []
        for shard, finding in findings.items():
            self._leeway *= 4 if finding.mistimed else 1
            self.reservation.want(shard, map(bytes.decode, finding.wrong[::2]))
            unknown += yield from self._identified(attempt, shard, finding.unknown)
        self.reservation.lost(self.server.now() or 0)
        many = sum([len(finding.wrong) for finding in findings.values()]) + len(unknown) > 10 * _MANY
        yield from run_in_thread(partial(self._correct, findings, unknown), many)
        crowded = len(unknown) >= self._most
        self._most *= 8 if crowded else 1
        self._discoveries += bool(unknown)
        if attempt.draft.cascading and (crowded or (unknown and self._discoveries > _SHALLOW)):
            with collector.fewer_collections():
                yield from cascades.explore(self.server, attempt.draft)
        limits.check_consulted(sum(map(len, self.known.values())))

    def _correct(self, findings: Findings, unknown: list[tuple[Store, str, Doc]]) -> None:
        corrected = [
            (shard.store, key.decode(), Doc(text) if text else None)
            for shard, finding in findings.items()
            for key, text in zip(finding.wrong[::2], finding.wrong[1::2], strict=True)
        ]
        # The absences first: a row may have moved between partitions.
        for store, key, doc in [*sorted(corrected, key=lambda row: row[2] is not None), *unknown]:
            self.known[store][key] = doc

    def _identified(self, attempt: Attempt, shard: Shard, texts: list[bytes]) -> Op[list[tuple[Store, str, Doc]]]:
        """The rows that guards found, by key. One that is not under its key would be found for ever."""
        store, found = shard.store, (yield from run_in_thread(partial(keyed, shard, texts), len(texts) > 10 * _MANY))
        again = [(key, doc) for key, doc in found if key is not None and doc.text in self._sighted]
        astray = [doc.text for key, doc in found if key is None]
        if again:  # it may also have been deleted and saved again, so look at the key and the index at one instant
            script = WriteScript()
            script.believe(shard, again)
            script.guard(shard, attempt.guards(shard))
            for finding in (yield from run_together(self.server, [script], self._most)).values():
                astray += {doc.text for _, doc in again}.intersection(finding.unknown)
        if astray:
            raise SchemaError(
                f"A row at {store.home}* is not stored under its own primary key, or an index disagrees "
                f"with it; it begins {astray[0][:40]!r}. Run rlj_om.check(repair=True)."
            )
        self._sighted.update(texts)
        return [(store, key, doc) for key, doc in found if key is not None]

    def _starved(self) -> ConflictError:
        names = " and ".join(store.name for store in self.known)
        return ConflictError(
            f"Other writers kept changing the {names} rows of this write, so nothing was written. "
            "Write fewer rows at once, as update(use_transaction=False) does."
        )
