"""Reads the rows that a lookup names, page by page, as of a snapshot.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. A lookup is a list of
parts, each a dict that tells the read script one way to find rows. If a snapshot `is_in_transaction`, the commit must
repeat each lookup.

A `task` is a ShardLookup, and `fetch` is the plan's step that reads the table. A program is what the script runs: some
parts, and joins to prefetch from the rows that they find. The script numbers shards from 1. An allowance limits the
rows that a plan may read while another plan could take its place. BUDGET is the work of one script, in small rows.
A sieve is an exists() that the script tests on rows' keys, so that it need not fetch those that fail. A frontier is the
level of a tree or graph that a fixpoint is reading, and `kept_rows` are those that it has read.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from rlj_om.backends.commands import chunks
from rlj_om.backends.lookups import Part
from rlj_om.backends.pages import ValueNotGiven
from rlj_om.backends.sorted_sets.spans import OrderedLookup
from rlj_om.backends.store import Shard
from rlj_om.catalog.tables import Catalog
from rlj_om.plan.costs import SIFTED_KEY_COST
from rlj_om.plan.screens import screen_for_script
from rlj_om.plan.sieves import part_for_script, tests_for_script
from rlj_om.plan.steps import JoinStep, ReadStep, Step
from rlj_om.read.allowance import Allowance
from rlj_om.read.frontier import Frontier
from rlj_om.read.kept_rows import KeptRows
from rlj_om.read.measuring import Measuring, leading_parts
from rlj_om.read.seen import SeenKeys
from rlj_om.read.snapshot import BUDGET, PageRequest, Snapshot
from rlj_om.schema.records.document import join_page, texts_of
from rlj_om.scripts.read_protocol import FoundRows, KeySieve, KeySieveLink, PrefetchJoin, ReadProgram, ReadReply
from rlj_om.wire import tracing
from rlj_om.wire.effects import YIELD_TO_LOOP, Compute, Op
from rlj_om.write.late_values import complete_texts

RowConsumer = Callable[[list[Any], bool], Op[None]]  # rows, and whether they are the last
FIRST_PAGE = 250  # rows, when the script is to fetch their matches too


class ShardLookup:
    """A lookup in one shard, with how far it has been read."""

    __slots__ = (
        "is_from_kept_rows",
        "is_measured",
        "joins",
        "keys_passing_sieves",
        "lookup",
        "most",
        "ordered",
        "page",
        "parts",
        "prefetched",
        "request",
        "shard",
        "sieves",
        "skipped",
        "verdicts",
    )

    def __init__(self, shard: Shard, parts: list[Part], most: int = BUDGET) -> None:
        self.shard = shard
        self.parts = self.lookup = parts  # `lookup` stays the whole of it
        self.most = most  # rows in its next page
        self.page: list[bytes] | None = None  # one that has come and is not yet read
        self.prefetched: list[tuple[JoinStep, Prefetched]] = []  # what came with that page
        self.keys_passing_sieves: bytes | None = None  # those of that page which are sure to pass, as JSON
        self.sieves: list[KeySieve] | None = None  # as the script was given them for that page
        self.verdicts: bytes | None = None  # theirs on each key, as JSON, for a transaction to recheck
        self.request: PageRequest | None = None
        self.joins: list[tuple[PrefetchJoin, JoinStep, Shard]] = []  # those of that request
        self.skipped = 0  # rows that sort before its own, and were not read
        self.is_from_kept_rows = False  # its page was not sent for it
        self.is_measured = False  # its size has been weighed against the plan's allowance
        self.ordered: OrderedLookup | None = None  # what it was made from, if it can be ended early


class Prefetched:
    """The first page of a join's lookup, which the script made for these keys of its own accord."""

    __slots__ = ("keys", "task")

    def __init__(self, keys: bytes, task: ShardLookup) -> None:
        self.keys = set(msgspec.json.decode(keys))
        self.task = task


class LookupReader:
    """Sends one query's lookups to the read script, and turns the pages that come back into rows."""

    def __init__(self, catalog: Catalog, snapshot: Snapshot, in_memory: int) -> None:
        self.catalog = catalog
        self.snapshot = snapshot
        self.in_memory = in_memory
        self.params: Any = None  # those of the query
        self.prefetched: dict[JoinStep, Prefetched] = {}
        # For each exists() that is a sieve: the keys in the latest page for which its outcome is known, and what it is.
        self.settled_by_sieves: dict[Step, tuple[set[str], bool]] = {}
        self.frontier: Frontier | None = None  # if the query reads a level of a fixpoint
        self.kept_rows = KeptRows()
        self.joins_loaded_whole: set[JoinStep] = set()  # those whose keys the script need not look up
        self.foreign_rows = False  # whether any page has had a row from another library
        self.docs = 0  # how many the server has sent for the lookup that was read last
        self.allowance: Allowance | None = None  # while another plan could take this one's place
        self._on_trial: dict[ShardLookup, None] = {}  # the lookups that have been made under it
        self._latest_rows: list[Any] = []  # a page's rows last until the next, so they are freed while the server works

    def seen_keys(self) -> SeenKeys:
        """Return a new set of keys, which moves to a temporary file when it grows large."""
        return SeenKeys(self.in_memory)

    def should_load(self, join: JoinStep) -> bool:
        """Return whether looking up scattered keys has cost as much as reading the table, which is then done."""
        wasted, size = self.snapshot.lookup_overhead.get(join.store, (0, 0))
        if wasted > size > 0 and not join.store.is_key(join.paths[0]):
            self.joins_loaded_whole.add(join)
        if join in self.joins_loaded_whole:
            self.prefetched.pop(join, None)
        return join in self.joins_loaded_whole

    def can_hold(self, join: JoinStep) -> bool:
        """Return whether the join's table is small enough to keep in memory."""
        return self.snapshot.lookup_overhead.get(join.store, (0, 0))[1] < self.in_memory // 3

    def task(self, fetch: ReadStep, shard: Shard, parts: list[Part]) -> ShardLookup:
        """Return a new lookup, with a small first page if its matches are to be fetched with it."""
        return ShardLookup(shard, parts, FIRST_PAGE if fetch.prefetches_eagerly else BUDGET)

    def ordered_task(self, fetch: ReadStep, shard: Shard, ordered: OrderedLookup) -> ShardLookup:
        """Return a new lookup that can be ended early."""
        task = self.task(fetch, shard, list(ordered.parts))
        task.ordered = ordered if ordered.is_past else None
        return task

    def _joins(self, fetch: ReadStep, shard: Shard) -> list[tuple[PrefetchJoin, JoinStep, Shard]]:
        """List the joins that the script can prefetch from this shard's rows, each with its step and shard."""
        # `leaders` has each table whose rows the script will have, and grows as joins are added. A join's `source` is
        # the number of the one whose rows give its keys.
        here, joins, leaders = self.snapshot.slots[shard.slot], [], [(fetch, shard)]
        for source, (leader, place) in enumerate(leaders, 1):
            for step, field, part, eager in leader.prefetches:
                target = step.shard_beside(place)
                if target.slot == shard.slot:
                    sent = PrefetchJoin(
                        here.index(target) + 1, source, field, part, eager, step in self.joins_loaded_whole
                    )
                    sent.sifted = any(sieve.links[0].join is step for sieve in fetch.sieves)
                    joins.append((sent, step, target))
                    leaders.append((step, target))
        return joins

    def next_program(self, fetch: ReadStep, task: ShardLookup) -> ReadProgram:
        """Take as many of the lookup's parts as fit in one script, and return them as its program."""
        sent, is_first_page = leading_parts(task.parts), task.parts is task.lookup
        task.parts = task.parts[len(sent) :]
        task.joins = self._joins(fetch, task.shard)
        number = self.snapshot.slots[task.shard.slot].index(task.shard) + 1
        program = ReadProgram(number, sent, task.most, [join for join, _, _ in task.joins])
        may_screen = not self.snapshot.is_in_transaction  # which must know of each row that the answer rests on
        # A short lookup would gain nothing, and an allowance or an early stop goes by the rows that come.
        if may_screen and fetch.screening_tests and not (is_first_page or self.allowance or task.ordered):
            program.screen = screen_for_script(fetch.screening_tests, self.params)
        if fetch.sieves and self.snapshot.may_pass_over_rows:
            task.sieves = program.sieves = self._sieves(fetch, task.shard)
            if program.sieves:
                self.snapshot.limit_sieves(program, fetch, task.shard)
        elif self.frontier and is_first_page and not (task.parts or task.ordered or isinstance(fetch, JoinStep)):
            # Only in a lone page. An earlier one may have had a row of a later level, which would not be given again.
            program.recursion = self.frontier.request_for(fetch)
        return program

    def _sieves(self, fetch: ReadStep, shard: Shard) -> list[KeySieve] | None:
        """Return the step's sieves as the script takes them, or None if it cannot use them on this shard's rows."""
        here, sieves = self.snapshot.slots[shard.slot], []
        for sieve in fetch.sieves:
            links, place = [], shard
            for link in sieve.links:
                place, tests = link.join.shard_beside(place), tests_for_script(link, self.params)
                if tests is None or place.slot != shard.slot:
                    return None
                part, field = part_for_script(link, self.params), link.join.paths[0].steps[0]
                links.append(KeySieveLink(here.index(place) + 1, part, field, link.by, tests, link.needs_any_row))
            sieves.append(KeySieve(links, sieve.negated))
        return sieves

    def _send(self, fetch: ReadStep, task: ShardLookup, ahead: bool) -> Op[None]:
        """Ask for the lookup's next page, within any allowance. With `ahead` the request goes out at once."""
        allowance = self.allowance
        if allowance:
            yield from self._check_allowance(allowance, task)
        program = self.next_program(fetch, task)
        if allowance:
            program.most_matches = allowance.page_size(BUDGET)
            if program.sieves and allowance.rows < math.inf:
                keys_allowed = int(allowance.page_size(BUDGET) / SIFTED_KEY_COST)
                program.most_sifted = min(keys_allowed, program.most_sifted or keys_allowed)
            program.most = task.most if task.is_measured else allowance.page_size(task.most)
        task.request = yield from self.snapshot.send(task.shard.slot, [program], ahead)

    def _check_allowance(self, allowance: Allowance, task: ShardLookup) -> Op[None]:
        """Raise PlanTooCostly if the plan has read too much, or would do so by reading the rest of this lookup."""
        rows_ahead = 0.0
        # A lookup in order, or a seek of each span's first rows, is not expected to be read to its end.
        may_stop = task.ordered or task.parts[-1]["op"] == "seek"
        if task in self._on_trial and not (task.is_measured or may_stop):  # its first page was not all of it
            measuring, task.is_measured = Measuring(self.snapshot), True
            number = measuring.add(task.shard, task.parts)
            yield from measuring.run([])
            rows_ahead = measuring.size(number)
        self._on_trial[task] = None
        allowance.check(rows_ahead)

    def abandon(self) -> Op[None]:
        """Give up the lookups of a plan that is not to be run any further."""
        unread = 0
        for task in self._on_trial:
            if task.request:  # the connection must not be left with a reply to come
                unread += sum(len(page[0]) for page in (yield from self.snapshot.receive(task.request)).pages)
            unread += len(task.page or ())
            self.snapshot.forget(task)
        tracing.note_rows_read(unread)
        self.kept_rows.clear()  # a transaction may no longer recheck the lookups that brought them

    def store_reply(self, fetch: ReadStep, task: ShardLookup, reply: ReadReply) -> None:
        """Put a reply's page, its unread parts and its prefetched matches in the lookup."""
        # The first page is the lookup's own, and each other belongs to a prefetched join. A page's `rest` is its unread
        # parts. A join's `keys` are those that the script has looked up, and `followed` the same for a fixpoint.
        snapshot, (root, *pages) = self.snapshot, map(FoundRows._make, reply.pages)
        task.request, task.page = None, root.docs
        task.skipped += root.skipped or 0
        task.keys_passing_sieves, task.verdicts = root.keys, root.verdicts
        if root.followed and self.frontier:
            task.lookup = [*task.lookup, self.frontier.add(root.followed)]
        if self.allowance:
            cost_of_sieves = int(SIFTED_KEY_COST * (root.sifted or 0))
            self.allowance.spent += sum(len(page.docs) for page in (root, *pages)) + cost_of_sieves
            self._on_trial[task] = None
        if root.rest:
            task.parts = snapshot.parts_left(task.shard, root.rest) + task.parts
        for (sent, join, shard), page in zip(task.joins, pages, strict=True):
            if page.keys:
                matches = self.task(join, shard, snapshot.parts_left(shard, page.rest))
                matches.page, prefetched = page.docs, Prefetched(page.keys, matches)
                if self.allowance:
                    self._on_trial[matches] = None
                if snapshot.is_in_transaction:
                    matches.lookup = [{**sent.part, "keys": list(prefetched.keys)}]
                task.prefetched.append((join, prefetched))
        if task.parts and fetch.prefetches_eagerly:
            # Size the next page so that its matches fit in the same script, with more to spare if these did not.
            share = 0.55 if any(page.rest for page in pages) else 0.7
            fitting = max(len(root.docs), 1) * BUDGET * share / max(reply.work, 1)
            task.most = max(16, min(int(fitting), 2 * task.most))

    def _complete_old_versions(self, fetch: ReadStep, old_versions: Callable[[], list[Any]]) -> Op[list[Any]]:
        """Return `old_versions()`, after giving the old versions of rows any values that they lack.

        Parsing raises ValueNotGiven for a row that was stored before a field was added, and has no value for it yet.
        """
        try:
            return old_versions()
        except ValueNotGiven:
            texts = self.snapshot.old_versions[fetch.store]
            texts[:] = yield from complete_texts(self.catalog, fetch.store, fetch.source.table, texts)
            return old_versions()

    def read(
        self,
        fetch: ReadStep,
        tasks: list[ShardLookup],
        old_versions: Callable[[], list[Any]],
        take: RowConsumer,
        seen_keys: SeenKeys | None = None,
        enough: Callable[[ShardLookup], bool] | None = None,
    ) -> Op[None]:
        """Give `take` each row of the lookups once, a page at a time, as the row was at the snapshot's instant.

        Rows that have changed since are left out of the pages, and come last, from `old_versions()`. Rows in
        `seen_keys` are skipped. `enough` is asked before each further page of a shard, and can end that lookup.
        """
        snapshot, seen = self.snapshot, seen_keys
        if fetch.store.is_in_memory:
            self.docs = yield from snapshot.read_from_memory(fetch, tasks, self.params, take, enough)
            return
        if self.kept_rows.texts:
            tasks = [*self._pages_of_kept_rows(fetch, tasks), *tasks]
        queue = deque(task for task in tasks if task.parts or task.page is not None)
        index_never_repeats = fetch.access.names_rows_once and len(queue) == 1 and not isinstance(fetch, JoinStep)
        if len(queue) > 1:  # the shards work at the same time
            for task in queue:
                if task.page is None:
                    yield from self._send(fetch, task, ahead=True)
        docs, is_last = 0, False
        while queue:
            task = queue.popleft()
            needs_request = task.page is None and not task.request
            if needs_request and enough and enough(task):
                continue
            texts = yield from self._next_page(fetch, task, may_stop=enough is not None)
            if task.parts or task.request:
                queue.append(task)
            rows = yield from self._parse_page(fetch, task, texts)
            docs += len(texts)
            is_last = not queue
            adds_old_versions = is_last and bool(snapshot.old_versions)
            if adds_old_versions:
                rows += yield from self._complete_old_versions(fetch, old_versions)
            keys = list(map(fetch.key, rows))
            if seen or not is_last or len(set(keys)) < len(keys):  # a lone page seldom needs its keys kept
                seen = seen or self.seen_keys()
                if index_never_repeats and not (self.foreign_rows or adds_old_versions):
                    seen.note(keys)
                else:
                    if seen.has_notes:
                        yield Compute(partial(seen.enter_noted, keys if is_last else None))
                    rows = seen.only_new(rows, keys)
            if rows or is_last:
                yield from take(rows, is_last)
        if not is_last:  # there was no page, or `enough` ended the last lookup
            rows = (yield from self._complete_old_versions(fetch, old_versions)) if snapshot.old_versions else []
            seen = seen or self.seen_keys()
            yield from take(seen.only_new(rows, list(map(fetch.key, rows))), True)  # these rows are the last
        self.docs = docs
        if seen and not seen_keys:
            seen.close()

    def _pages_of_kept_rows(self, fetch: ReadStep, tasks: list[ShardLookup]) -> list[ShardLookup]:
        """Take kept rows out of the lookups that have not begun, and return them as lookups whose pages have come."""
        if fetch.sieves or fetch.access.ordered_lookups:  # a sieve spares more rows than these, in other tables
            return []
        pages = []
        for task in (task for task in tasks if task.parts is task.lookup and task.page is None):
            texts, task.parts = self.kept_rows.take(task.shard, task.parts)
            task.lookup = task.parts
            for some in chunks(texts, BUDGET):
                pages.append(ShardLookup(task.shard, []))
                pages[-1].page, pages[-1].is_from_kept_rows = list(some), True
        return pages

    def _parse_and_keep(self, fetch: ReadStep, shard: Shard, page: bytes) -> list[Any]:
        """Return a page's rows, and keep the documents of those that meet the step's conditions.

        A transaction rechecks just those rows for this step, so a later one can take them with no check of its own.
        """
        rows = fetch.parse(page)
        texts = dict(zip(map(id, rows), texts_of(page), strict=True))
        key_text, plain, key = fetch.store.key_text, fetch.store.key_kind.plain, fetch.key
        used = fetch.filter_rows(self.params, rows)
        self.kept_rows.add(shard, [(key_text(plain(key(row))), texts[id(row)]) for row in used])
        return rows

    def _next_page(self, fetch: ReadStep, task: ShardLookup, may_stop: bool) -> Op[list[bytes]]:
        """Return the documents of the lookup's next page. Unless the reader may stop, ask for the one after it."""
        if task.page is None:
            if not task.request:
                yield from self._send(fetch, task, ahead=False)
            assert task.request
            self.store_reply(fetch, task, (yield from self.snapshot.receive(task.request)))
        texts = task.page or []
        if fetch.sieves:
            passed = set(msgspec.json.decode(task.keys_passing_sieves or b"[]"))
            self.settled_by_sieves = {sieve.step: (passed, not sieve.negated) for sieve in fetch.sieves}
        if task.verdicts:
            self.snapshot.watch_verdicts(task, fetch, self.params)
        self.prefetched.update(task.prefetched)
        task.prefetched = []
        if task.parts and may_stop:
            task.most = min(4 * task.most, BUDGET)
        elif task.parts:  # the server fetches the next page while we build this one's rows
            yield from self._send(fetch, task, ahead=True)
        task.page = None
        if not (task.parts or task.request or self.snapshot.is_in_transaction):  # nothing is left of it to give up
            self._on_trial.pop(task, None)
        return texts

    def _parse_page(self, fetch: ReadStep, task: ShardLookup, texts: list[bytes]) -> Op[list[Any]]:
        """Return the page's rows that are unchanged since the snapshot, and show the page to a transaction."""
        snapshot, page = self.snapshot, join_page(texts)
        parse = partial(self._parse_and_keep, fetch, task.shard) if self.kept_rows.wants_rows else fetch.parse
        try:
            rows = snapshot.rows(task.shard, page, parse, fetch.key)
        except ValueNotGiven:
            page = join_page((yield from complete_texts(self.catalog, fetch.store, fetch.source.table, texts)))
            rows = snapshot.rows(task.shard, page, parse, fetch.key)
        self._latest_rows = rows
        if task.is_from_kept_rows:
            tracing.note_rows_read(-len(texts))  # parsing has counted them again, but Redis has sent them only once
        elif snapshot.is_in_transaction:
            snapshot.watch(task, page, fetch, self.params)
        if len(texts) > FIRST_PAGE:
            yield YIELD_TO_LOOP
        self.foreign_rows |= fetch.store.has_foreign_rows(page, len(texts))
        return rows
