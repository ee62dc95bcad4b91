"""Keeps processes that claim from one queue out of each other's way.

Left alone they would all read the same first rows, and all but one would lose. So while there are rivals, one reads
a stretch of the queue and offers its rows in a list, from which each takes different ones. A row that is taken is
still tested against the query, and claimed only if it has not changed.
"""

import hashlib
import os
import time
from collections import deque
from contextlib import suppress
from datetime import date
from typing import Any

from rlj_om.backends.pages import parse_page
from rlj_om.backends.store import Store
from rlj_om.catalog.caches import CacheKind
from rlj_om.catalog.scans import rows_that_fit, unless_refused
from rlj_om.catalog.tables import Catalog
from rlj_om.expr import wording
from rlj_om.expr.compile import Bind, CodeBuilder
from rlj_om.expr.nodes import Spec
from rlj_om.owned_caches import cached_on_owner
from rlj_om.read import answers
from rlj_om.read.answers import BoundQuery
from rlj_om.schema.records.document import join_page
from rlj_om.scripts import sources
from rlj_om.scripts.calls import run_script
from rlj_om.scripts.write_protocol import OfferArguments, OffersReply
from rlj_om.wire.effects import Op, Sleep
from rlj_om.wire.server import ScriptCall
from rlj_om.write.origins import origin_of

_RIVALRY = 0.5  # seconds for which a rival is expected to come again
_AHEAD = 0.1  # seconds for which a busy process takes rows in advance
_PAUSE = 0.01  # between looks, while another refills
_REFILL_ROWS, _REFILL_BYTES = 1024, 500_000
_PROCESS = os.urandom(6).hex()

_RIVALRIES = CacheKind[tuple[Spec, str], "_Rivalry"]()  # by a queue's query, record and constants


@cached_on_owner()
def _compiled(spec: Spec) -> tuple[str, Bind]:
    """Return the query's conditions and order in words, which name its queue, and a compiled filter of rows."""
    code = CodeBuilder({spec.root: "row"})
    words = wording.conditions(spec.where) + wording.sorting(spec.order)
    return words, code.function("rows", f"return [row for row in rows if {code.all_of(spec.where)}]")


class _Rivalry:
    """What this process knows of a queue that others claim from too, with the rows it has taken in advance."""

    def __init__(self, refill_size: int) -> None:
        self.refill_size = refill_size
        self.until = time.monotonic() + _RIVALRY
        self._prefetched: deque[bytes] = deque()  # rows that it has been handed for its next claims
        self._since = 0.0
        self._used = 0

    def take(self, wanted: int) -> list[bytes]:
        """Return up to `wanted` of the documents that were taken in advance, unless those have grown stale."""
        documents: list[bytes] = []
        with suppress(IndexError):
            while len(documents) < wanted and time.monotonic() < self._since + 2 * _AHEAD:
                documents.append(self._prefetched.popleft())
        self._used += wanted
        return documents

    def rows_to_prefetch(self) -> int:
        """Estimate how many more rows this process will soon want. A slow worker keeps none from others."""
        return min(int(self._used * _AHEAD / (time.monotonic() - self._since + 1e-6)), self.refill_size // 32)

    def keep(self, documents: list[bytes]) -> None:
        """Keep these documents for the next claims, and start to measure the pace again."""
        self._prefetched, self._since, self._used = deque(documents), time.monotonic(), 0


class Offers:
    """The rows on offer from one queue, as one call of `claim` sees them."""

    def __init__(self, catalog: Catalog, store: Store, bound_query: BoundQuery) -> None:
        self._catalog, self._store, self._bound_query = catalog, store, bound_query
        # Callers that differ only in a time, as in `due <= now`, mean the same queue.
        constants = [sorted(map(repr, p)) if isinstance(p, frozenset) else p for p in bound_query.params]
        constants = [constant for constant in constants if not isinstance(constant, date)]
        # A document means what the table's record said when it was read, so each version has a queue of its own.
        self._queue = (bound_query.spec, repr([store.identity.table_id, store.record.version, *constants]))

    def lost(self, rows: list[Any]) -> None:
        """Note that a rival has taken one of these rows, so that the next claims use the offers."""
        bound_query, size = self._bound_query, max(len(origin_of(row) or b"") for row in rows)
        if bound_query.limit and not (bound_query.offset or bound_query.spec.includes or bound_query.spec.nearest):
            self._catalog.caches.of(_RIVALRIES)[self._queue] = _Rivalry(
                rows_that_fit(1, size, _REFILL_ROWS, _REFILL_BYTES)
            )

    def take(self, wanted: int) -> Op[list[Any] | None]:
        """Return some rows that no rival is trying for, or None if there is no rival or nothing is on offer."""
        rivalry: _Rivalry | None = self._catalog.caches.of(_RIVALRIES).get(self._queue)
        if not rivalry or time.monotonic() > rivalry.until or rivalry.refill_size < 4 * wanted:
            return None
        documents = rivalry.take(wanted)
        if len(documents) < wanted:
            more = yield from unless_refused(self._fetch(rivalry, wanted - len(documents) + rivalry.rows_to_prefetch()))
            if more is None:  # this user may not keep lists
                return None
            documents += more
            rivalry.keep(documents[wanted:])
        store, spec = self._store, self._bound_query.spec
        rows = parse_page(store, join_page(documents[:wanted]), store.loader(spec.root.table))
        return _compiled(spec)[1](self._bound_query.params)(rows) or None

    def _fetch(self, rivalry: _Rivalry, count: int) -> Op[list[bytes]]:
        """Take up to `count` documents from the shared list. Refill the list if the script asks us to."""
        while (reply := (yield from self._pop(rivalry, count))).waits:  # at the head it would meet all who wait
            yield Sleep(_PAUSE)
        if not reply.refill:
            return reply.rows
        rows = yield from answers.rows(self._catalog, self._bound_query._replace(limit=rivalry.refill_size))
        if self._catalog.bound_stores.get(self._bound_query.spec.root.table) is not self._store:
            return []  # the record has changed, so these rows belong to the next version's queue
        more = yield from self._pop(rivalry, count - len(reply.rows), list(map(origin_of, rows)))
        return reply.rows + more.rows

    def _pop(self, rivalry: _Rivalry, count: int, refill: list[Any] | None = None) -> Op[OffersReply]:
        """Run the script that hands out documents from the shared list, and adds those of `refill` to it."""
        home, name = self._store.home_prefix, _compiled(self._bound_query.spec)[0] + self._queue[1]
        keys = f"{home}rlj:offers:{hashlib.sha256(name.encode()).hexdigest()[:16]}"
        args = OfferArguments(
            keys, f"{_PROCESS}{os.getpid()}", count, rivalry.refill_size, refills=int(refill is not None)
        )
        call = ScriptCall(sources.OFFERS, home, [*args, *(refill or ())])
        reply = OffersReply._make((yield from run_script(self._catalog.server, call)))
        if reply.rivals:
            rivalry.until = time.monotonic() + _RIVALRY
        return reply
