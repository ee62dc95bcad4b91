"""The write that ends a transaction. Its script rechecks the reads, so that both happen at one instant."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from rlj_om.backends.commands import Commands
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.schema.records.document import Doc
from rlj_om.scripts.calls import read_server_time
from rlj_om.scripts.write_protocol import Expectation
from rlj_om.transactions.checks import Check, ChecksFailed, ReadLock, by_shard, recheck
from rlj_om.wire.effects import Op, Sleep
from rlj_om.write.attempt import Attempt
from rlj_om.write.commit import Write
from rlj_om.write.draft import Draft
from rlj_om.write.intents import Intent
from rlj_om.write.reservations import RowReservation
from rlj_om.write.write_script import Findings, WriteScript


class Attachment(Protocol):
    """A change that is no row's, which a commit makes in the same script if its conditions hold."""

    shard: Shard  # where it is made
    conditions: list[Expectation]

    def bind(self) -> Op[None]:
        """Set `shard` and `conditions` from the table's present record."""

    def add_commands(self, commands: Commands) -> None: ...

    def raise_if_unmet(self) -> Op[None]:
        """Look at the conditions, and raise the error that refuses the commit if one does not hold."""

    def settle(self) -> None:
        """Note that the commit has been made."""


class Commit(Write):
    """A write that also rechecks a transaction's reads. If one fails, it raises ChecksFailed and writes nothing."""

    def __init__(
        self,
        catalog: Catalog,
        related: RelatedStores,
        intents: Sequence[Intent],
        reservation: RowReservation,
        checks: list[Check],
        read_lock: ReadLock,
        attachments: Sequence[Attachment] = (),
    ) -> None:
        super().__init__(catalog, related, intents, reservation)
        self._checks = checks
        self._attachments = attachments
        self._read_lock = read_lock  # it is kept after ChecksFailed, so that reading again can catch up

    def believe(self, store: Store, rows: Mapping[str, Doc | None]) -> None:
        """Start from the fetched rows that the write changes, or that a cascade may reach. Checks cover the rest."""
        written = {intent.key for intent in self.intents if intent.store is store}
        follows_parents = any(rule.on_delete != "restrict" for rule in store.record.rules)
        # An intent that needs no memory removes a row.
        cascades = follows_parents and not all(intent.may_need_memory for intent in self.intents)
        self.known[store].update({key: doc for key, doc in rows.items() if key in written or (cascades and doc)})

    def add_extra_commands(self, draft: Draft, commands: Callable[[Shard], Commands]) -> None:
        """Add each attachment's commands to those that the write sends to its shard."""
        for attachment in self._attachments:
            attachment.add_commands(commands(attachment.shard))

    def _attempt(self, is_dry_run: bool) -> Attempt:
        """Build an attempt whose main script also has the checks of its slot, and the attachments' conditions."""
        attempt = super()._attempt(is_dry_run)
        if attempt.writing_script:
            for shard, checks in self._checks_beside(attempt.writing_script).items():
                attempt.writing_script.part(shard).rechecks = [check.recheck for check in checks]
            for attachment in self._attachments:
                attempt.writing_script.expect(attachment.shard, *attachment.conditions)
        return attempt

    def _checks_beside(self, script: WriteScript) -> dict[Shard, list[Check]]:
        """Return the checks that are in a script's slot."""
        slot = next(iter(script.shards)).slot
        return by_shard(check for check in self._checks if check.shard.slot == slot)

    def _update_models(self) -> None:
        """Update the caller's models after a successful write, and tell the attachments that it has been made."""
        super()._update_models()
        for attachment in self._attachments:
            attachment.settle()

    def _send(self, attempt: Attempt) -> Op[Findings]:
        """Send an attempt with the checks of its own slot in its script, and those of other slots under a lock."""
        main = attempt.writing_script
        if main is None:  # it is refused, or changes nothing; and that too must not rest on reads that have moved
            findings = yield from super()._send(attempt)
            if not findings:
                yield from recheck(self.server, self._checks)
                for attachment in self._attachments:  # the refusal may come of another's having done the same work
                    yield from attachment.raise_if_unmet()
            return findings
        home, here = next(iter(main.shards)), self._checks_beside(main)
        if elsewhere := [check for check in self._checks if check.shard.slot != home.slot]:
            findings = yield from self._send_under_read_lock(attempt, home, elsewhere)
        else:
            findings = yield from super()._send(attempt)
        # A finding says why a shard's part was not written: it `waits` for another writer, a condition is `unmet`,
        # or the reads numbered in `moved` (from 1) would now answer differently.
        waits = any(finding.waits for finding in findings.values())
        if waits:  # the writer that it waits for may itself be waiting for our read lock
            yield from self._read_lock.release()
        if any(finding.unmet for finding in findings.values()):
            for attachment in self._attachments:
                yield from attachment.raise_if_unmet()
        moved = [here[shard][number - 1] for shard, finding in findings.items() for number in finding.moved]
        if moved:
            for check in moved:  # queue for the rows that others changed, so that the next try gets its turn
                self.reservation.want(check.shard, check.keys)
            self.reservation.note_loss(self.server.now() or 0)
            self._release_write_id()
            if waits:
                yield self.reservation.wait()
            raise ChecksFailed(moved)
        return findings

    def _send_under_read_lock(self, attempt: Attempt, home: Shard, elsewhere: list[Check]) -> Op[Findings]:
        """Lock and recheck what was read in other slots, then send a script that is valid only while the lock is."""
        assert attempt.writing_script
        while True:
            now = yield from read_server_time(self.server, home.prefix)
            lasts = yield from self._read_lock.take(elsewhere)
            if lasts:
                break
            yield Sleep(random.random() * 0.01)
        # `lasts` is the lock's lifetime. The script refuses to run after `before`, which leaves a tenth to spare.
        ends, request = now + lasts * 9 // 10, attempt.writing_script.request
        request.before = min(request.before or ends, ends)
        yield from recheck(self.server, elsewhere)
        return (yield from super()._send(attempt))
