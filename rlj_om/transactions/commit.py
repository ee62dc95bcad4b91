"""The write that ends a transaction. Its script rechecks the reads, so that both happen at one instant."""

import random
from collections.abc import Mapping, Sequence

from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.schema.records.document import Doc
from rlj_om.scripts.calls import read_server_time
from rlj_om.transactions.checks import Check, ChecksFailed, ReadLock, by_shard, recheck
from rlj_om.wire.effects import Op, Sleep
from rlj_om.write.attempt import Attempt
from rlj_om.write.commit import Write
from rlj_om.write.intents import Intent
from rlj_om.write.reservations import RowReservation
from rlj_om.write.write_script import Findings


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
    ) -> None:
        super().__init__(catalog, related, intents, reservation)
        self._checks = checks
        self._read_lock = read_lock  # it is kept after Moved, so that reading again can catch up

    def believe(self, store: Store, rows: Mapping[str, Doc | None]) -> None:
        """Start from the fetched rows that the write changes, or that a cascade may reach. Checks cover the rest."""
        written = {intent.key for intent in self.intents if intent.store is store}
        follows_parents = any(rule.on_delete != "restrict" for rule in store.record.rules)
        cascades = follows_parents and not all(intent.grows for intent in self.intents)  # some intent removes a row
        self.known[store].update({key: doc for key, doc in rows.items() if key in written or (cascades and doc)})

    def _send(self, attempt: Attempt) -> Op[Findings]:
        """Send an attempt with the checks of its own slot in its script, and those of other slots under a lock."""
        main = attempt.main
        if main is None:  # it is refused, or changes nothing; and that too must not rest on reads that have moved
            findings = yield from super()._send(attempt)
            if not findings:
                yield from recheck(self.server, self._checks)
            return findings
        home = next(iter(main.shards))
        here = by_shard(check for check in self._checks if check.shard.slot == home.slot)
        for shard, checks in here.items():
            main.part(shard).rechecks = [check.recheck for check in checks]
        attempt.stamp(self.reservation, self._clock_tolerance)  # it has more shards now
        if elsewhere := [check for check in self._checks if check.shard.slot != home.slot]:
            findings = yield from self._send_under_read_lock(attempt, home, elsewhere)
        else:
            findings = yield from super()._send(attempt)
        waits = any(finding.waits for finding in findings.values())
        if waits:  # the writer that it waits for may itself be waiting for our read lock
            yield from self._read_lock.release()
        moved = [here[shard][number - 1] for shard, finding in findings.items() for number in finding.moved]
        if moved:
            for check in moved:
                self.reservation.want(check.shard, check.keys)
            self.reservation.note_loss(self.server.now() or 0)
            self._release_writer()
            if waits:
                yield self.reservation.wait()
            raise ChecksFailed(moved)
        return findings

    def _send_under_read_lock(self, attempt: Attempt, home: Shard, elsewhere: list[Check]) -> Op[Findings]:
        """Lock and recheck what was read in other slots, then send a script that is valid only while the lock is."""
        assert attempt.main
        while True:
            now = yield from read_server_time(self.server, home.prefix)
            lasts = yield from self._read_lock.take(elsewhere)
            if lasts:
                break
            yield Sleep(random.random() * 0.01)
        ends, request = now + lasts * 9 // 10, attempt.main.request
        request.before = min(request.before or ends, ends)
        yield from recheck(self.server, elsewhere)
        return (yield from super()._send(attempt))
