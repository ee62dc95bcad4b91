"""What a query in a transaction has read.

A small lookup, or a total that an index gives, is checked by running it again. For a large lookup the check is that
its table has not been written to; when it has, the change log shows whether any changed row could matter.

A `Check` is what the commit confirms of one read, and its `recheck` is the request that the script gets. A check that
`rests_on_unread_rows` can also be failed by the expiry of a row that was never fetched. A summary is counts and sums by
group that the indexes give, in place of the rows. A posting says how often one row has one word. A sieve is an exists()
that the read script tests on primary keys, so that it need not fetch the rows that fail. Its links are the tables
inside it, and its verdicts say which keys passed. The snapshot's `_clocks` has the server's time for each cluster slot,
or 0 if no row there will expire.
"""

from collections.abc import Callable, Collection, Container, Iterable
from itertools import chain
from typing import Any

from rlj_om.backends.lookups import Part, by_key_text
from rlj_om.backends.pages import parse_page, without_expired
from rlj_om.backends.store import Shard, Store
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import SchemaError
from rlj_om.expr.compile import Params
from rlj_om.plan.plans import IndexCountPlan, PagedPlan, QueryPlan
from rlj_om.plan.steps import JoinStep, ReadStep
from rlj_om.read import answers, one_trip
from rlj_om.read.answers import BoundQuery
from rlj_om.read.lookup import ShardLookup
from rlj_om.read.snapshot import Snapshot
from rlj_om.read.text import counting
from rlj_om.schema.records.document import EXPIRES_MARK, FIELD_EXPIRES_MARK, Doc, join_page, page_of, texts_of
from rlj_om.schema.text.phrases import Phrase
from rlj_om.schema.text.search import Totals
from rlj_om.scripts.calls import Retryable
from rlj_om.scripts.read_protocol import KeySieve, ReadProgram, SummaryReply
from rlj_om.scripts.write_protocol import Recheck, encode
from rlj_om.transactions import checks
from rlj_om.transactions.checks import Check
from rlj_om.transactions.own_rows import OwnRows, SortedLimit, with_join_keys
from rlj_om.transactions.verdicts import Verdicts, keys_leading_to
from rlj_om.transactions.workspace import Workspace
from rlj_om.wire.effects import Op
from rlj_om.wire.server import Server

MOST_ROWS = 1000  # that a query's lookups in one shard may give, and still be run again in the commit
_MOST_BYTES = 500_000
_MOST_INDEX_COUNTS = 500  # different ones, that one commit's script makes again. Later counts read their rows
_MOST_OWN_ROWS = 64  # of a transaction, whose stored versions one lookup or summary may fetch to allow for them
_WORK_OF_A_GROUP = 3  # of counting it again, in small rows
_NEVER = "never"  # a position at which no log stands

IndexCounts = dict[tuple[Shard, bytes], Check]  # the latest check of each count, by its encoded lookup


class _ShardReads:
    """The pages that a query has read from one shard, and the filters that it has applied to them."""

    def __init__(self) -> None:
        self.pages: dict[ShardLookup, list[bytes]] = {}
        self.sifted_out: dict[ShardLookup, list[str]] = {}  # the keys that sieves have kept out of those pages
        self.rows = self.bytes = 0
        self.summaries: list[Check] = []  # of the counts, sums and sieves' verdicts that came in place of rows
        # From a page to the rows that the query may use. One statement can run a step with several sets of constants.
        self.filters: dict[tuple[ReadStep, int], tuple[Params | None, Callable[[bytes], list[Any]]]] = {}
        self.deadline = 0  # when the first of those expires
        self.is_ranked = False  # a search has scored its rows, and every row has a say in those scores

    @property
    def is_small(self) -> bool:
        return self.rows <= MOST_ROWS and self.bytes <= _MOST_BYTES


class _ChangedKeys(set[str]):
    """The keys that other writers have changed. A test for membership also finds the transaction's own."""

    def __init__(self, own: Container[str]) -> None:
        self._own = own

    def __contains__(self, key: object) -> bool:
        return key in self._own or super().__contains__(key)

    def __bool__(self) -> bool:
        return True


class Footprint(Snapshot):
    """A snapshot that shows a transaction's own writes as it shows old versions, and notes what is read from it."""

    is_in_transaction = True

    def __init__(self, server: Server, slots: dict[int, list[Shard]], workspace: Workspace, by_position: bool) -> None:
        """`by_position` is for a lookup that may never give the same rows twice, as one for any row of a parent."""
        super().__init__(server, slots)
        self.workspace = workspace
        self._fingerprint: int | None = 0  # of all the rows and counts that the query was given, in any order
        self.index_counts: IndexCounts = {}  # those of the whole transaction
        self.first_rows: SortedLimit | None = None
        # A step, with its constants, that wants all the transaction's own rows that this query of one table does.
        self.wider_step: tuple[ReadStep, Params] | None = None
        self._by_position = by_position
        self._always_repeated: list[Check] = []  # of figures, ranks and verdicts that no change log can vouch for
        self._keys_sifted = 0
        self._seen: dict[Shard, _ShardReads] = {}
        self._own: dict[Store, OwnRows] = {}
        for shard in chain.from_iterable(slots.values()):
            if own := workspace.own_rows(shard.store):
                self._own[shard.store] = own
                self.changed[shard], self.old_versions[shard.store] = _ChangedKeys(own.docs), []

    def own_rows(self, fetch: ReadStep, params: Params, join_keys: Collection[Any] | None) -> list[Any]:
        """Return the rows that the transaction has written and that a step of the query may want."""
        own = self._own.get(fetch.store)
        docs = own.candidates(*(self.wider_step or (fetch, params)), join_keys, self.first_rows) if own else []
        return with_join_keys(fetch, params, parse_page(fetch.store, page_of(docs), fetch.parse), join_keys)

    def own_changes(self, store: Store) -> list[tuple[Doc | None, Doc | None]]:
        """Return each row that the transaction has written in a table, as stored and as written."""
        return self._own[store].changes() if store in self._own else []

    def note_unrepeatable_lookup(self) -> None:
        """Have the commit go by the change log, since repeating the query's lookups would show no new row."""
        self._by_position = True

    def read_the_same_as(self, other: "Footprint") -> bool:
        """Whether two runs of a query were given the same rows. Their answers then differ only as `random()` does."""
        is_comparable = self.workspace is other.workspace and self._fingerprint is not None
        return is_comparable and self._fingerprint == other._fingerprint

    def _note_input(self, texts: Iterable[bytes]) -> None:
        """Add some of the query's input to the fingerprint by which two of its runs are compared.

        The fingerprint has no order, so a text must say which question it answers, unless it is a whole row.
        """
        if self._fingerprint is not None:
            self._fingerprint += sum(map(hash, texts))

    def watch(self, task: ShardLookup, page: bytes, fetch: ReadStep, params: Params | None) -> None:
        """Record a page that the query has read, so that the commit can check it."""
        shard = task.shard
        seen = self._note_filter(shard, fetch, params)
        self._note_input(texts_of(without_expired(shard.store, page, self._clocks[shard.slot])))
        if task.skipped:
            self._watch_page_at_offset(task, page)
            return
        seen.rows, seen.bytes = seen.rows + len(texts_of(page)), seen.bytes + len(page)
        if seen.is_small:
            seen.pages.setdefault(task, []).extend(texts_of(page))
        self._note_first_deadline(shard, seen, page)

    def _watch_page_at_offset(self, task: ShardLookup, page: bytes) -> None:
        """Record a page that was taken by its ranks. The commit must find the same rows, after as many others."""
        texts = texts_of(page)
        check = Check.of_lookup(task.shard, task.lookup, texts)
        # `skipped` is how many rows came before the page. Asking for one row too many shows if the page has grown.
        check.recheck.most, check.recheck.skipped, check.rests_on_unread_rows = len(texts) + 1, task.skipped, True
        self._always_repeated.append(check)
        self._note_input([encode([task.lookup, task.skipped, check.recheck.digests])])

    def has_replaced_rows(self, fetch: ReadStep, params: Params) -> bool:
        """Tell whether the transaction has changed or deleted a stored row that meets a step's conditions."""
        return fetch.store in self._own and bool(self._own[fetch.store].replaced_keys(fetch, params, None))

    def _links(self, fetch: ReadStep, shard: Shard, sieves: list[KeySieve]) -> list[tuple[JoinStep, Shard]]:
        """List the tables inside a step's sieves, each as its join and the shard that goes with this one."""
        joins = [link.join for sieve in fetch.sieves for link in sieve.links]
        # A link gives its shard as a place among those of the cluster slot, counted from 1.
        shards = [self.slots[shard.slot][link.shard - 1] for sieve in sieves for link in sieve.links]
        return list(zip(joins, shards, strict=True))

    def limit_sieves(self, program: ReadProgram, fetch: ReadStep, shard: Shard) -> None:
        """Change a read program so that a commit can check its sieves, or else take the sieves out of it.

        They must report their verdicts, and leave untested the keys that the transaction's own writes bear on, which
        the server has not seen. Those keys can be named only for a few written rows in a sieve's first table.
        Where other libraries may write, they test only as many keys as the commit's own script can test again.
        """
        assert program.sieves
        links = self._links(fetch, shard, program.sieves)
        first_joins = [sieve.links[0].join for sieve in fetch.sieves]
        program.lists_verdicts = True
        for sieve in program.sieves:
            for link in sieve.links:  # only a row that is read tells when its field expires, which no log will show
                link.doubts_expiring_fields = True
        for join, place in links:
            if join.store not in self._own:
                continue
            is_few_and_first = join in first_joins and not self._has_many_own_rows(place)
            keys = keys_leading_to(join, chain(*self.own_changes(join.store))) if is_few_and_first else None
            if keys is None:
                program.sieves = None
                return
            program.keys_not_to_sift = [*(program.keys_not_to_sift or ()), *keys]
        if any(place.expects_other_writers for _, place in links):
            program.most_sifted = MOST_ROWS - self._keys_sifted
            if program.most_sifted <= 0:
                program.sieves = None

    def watch_verdicts(self, task: ShardLookup, fetch: ReadStep, params: Params) -> None:
        """Record what the sieves have decided for a page, so that the commit can check it."""
        assert task.sieves and task.verdicts
        verdicts, links = Verdicts(task.verdicts), self._links(fetch, task.shard, task.sieves)
        self._keys_sifted += verdicts.keys_tested
        question = encode(task.sieves)
        self._note_input(question + key.encode() for key in verdicts.passed)
        root = self._note_filter(task.shard, fetch, params)
        root.rows += len(verdicts.failed)
        if root.is_small:
            root.sifted_out.setdefault(task, []).extend(verdicts.failed)
        found = verdicts.checks(task.sieves, [shard for _, shard in links])
        # The verdicts are always tested again, unless the change logs of the sieves' tables can vouch for them.
        if not all(self._does_log_show_every_change(shard) for _, shard in links):
            self._always_repeated += found
            return
        for join, shard in links:
            seen = self._note_filter(shard, join, params)
            seen.rows += verdicts.keys_tested if shard is not task.shard else 0
            if seen.is_small:
                seen.summaries += found

    def _note_filter(self, shard: Shard, fetch: ReadStep, params: Params | None) -> _ShardReads:
        """Record that a step of the plan reads the shard, and return all that has been read from it."""
        seen = self._seen.get(shard) or self._seen.setdefault(shard, _ShardReads())
        # `params` are the query's constants.
        if (fetch, id(params)) not in seen.filters:
            keep = fetch.make_filter(params) if fetch.make_filter and params is not None else list
            seen.filters[fetch, id(params)] = params, lambda page: keep(fetch.parse(page))
        return seen

    @property
    def may_summarize(self) -> bool:
        return not self._by_position

    @property
    def may_pass_over_rows(self) -> bool:
        return not self._by_position

    def changed_keys(self, shard: Shard) -> list[str] | None:
        """Return the keys of the rows that others have changed or the transaction has written, if those are few."""
        own = self._own[shard.store].docs if shard.store in self._own else {}
        return None if self._has_many_own_rows(shard) else list({*own, *self.changed.get(shard, ())})

    def changed_keys_for_summary(
        self, shard: Shard, fetch: ReadStep, params: Params, join_keys: Collection[Any] | None
    ) -> list[str] | None:
        """Return the keys of the changed rows that a step's summary may count, if those are few.

        Once the transaction has written many rows, it goes by the versions that it has fetched, which the commit
        confirms. So the rows that it has inserted, and those of other groups, do not add to the keys.
        """
        if not self._has_many_own_rows(shard):
            return self.changed_keys(shard)
        own = self._own[shard.store].replaced_keys(fetch, params, join_keys)
        return None if len(own) > _MOST_OWN_ROWS else list({*own, *self.changed.get(shard, ())})

    def _has_many_own_rows(self, shard: Shard) -> bool:
        return shard.store in self._own and len(self._own[shard.store].docs) > _MOST_OWN_ROWS

    def watch_summary(
        self, shard: Shard, request: dict[str, Any], reply: SummaryReply, fetch: ReadStep, params: Params
    ) -> bool:
        """Record counts or sums that the indexes gave, for the commit to repeat. Return True, to accept them."""
        docs, counts = [*(reply.docs or ()), *(reply.end_rows or ())], reply.counts or []
        # With a "rival", a lookup of the rows, the script might decline at the commit because that had become cheaper.
        asked = {name: value for name, value in request.items() if name != "rival"}
        # The commit's script digests the same text. `unsettled` is the rows that changed since the query's instant.
        text = b"\n".join([",".join(map(str, counts)).encode(), reply.unsettled, *docs])
        check = Check(shard, Recheck(counted=asked, digests=[checks.digest(text)]), rests_on_unread_rows=True)
        check.recheck_cost = _WORK_OF_A_GROUP * max(len(docs), len(counts), 1) + len(request["changed"])
        seen = self._note_filter(shard, fetch, params)
        # With many own rows, the figures may include another writer's version of one, which the log is not asked about.
        # Nor does the log show that a row has expired.
        some_row_will_expire = bool(self._clocks[shard.slot])
        if self._has_many_own_rows(shard) or some_row_will_expire:
            self._always_repeated.append(check)
        else:
            seen.summaries.append(check)
        self._note_input([encode(asked) + text])
        return True

    def watch_postings(self, shard: Shard, whole_index: Part, parts: list[Part], postings: list[bytes]) -> None:
        """Record the postings from which a search was counted. The commit must find them the same, and exact."""
        recheck = Recheck(postings=parts, counted=whole_index, digests=list(map(checks.digest, postings)))
        check = Check(shard, recheck, rests_on_unread_rows=True)
        seen, size = self._seen[shard], sum(map(len, postings))
        check.recheck_cost = _WORK_OF_A_GROUP * len(parts) + size // checks.BYTES_OF_A_SMALL_ROW
        if self._does_log_show_every_change(shard):
            seen.bytes += size
            seen.summaries.append(check)
        else:
            self._always_repeated.append(check)
        self._fingerprint = None  # the postings are not in it, so it can no longer show that two runs read the same

    def watch_statistics(self, shard: Shard, phrases: list[Phrase], totals: Totals) -> None:
        """Record the figures by which a search scores rows. After any write to the shard, the query is run again."""
        self._seen.setdefault(shard, _ShardReads()).is_ranked = True
        self._note_input([repr((shard.prefix, phrases, totals)).encode()])

    def _does_log_show_every_change(self, shard: Shard) -> bool:
        """Tell whether a shard's change log can vouch for rows that were never read.

        It has no entry for an expiry or for another library's write, and is not asked about the transaction's own rows.
        """
        return not (self._clocks[shard.slot] or shard.expects_other_writers or shard.store in self._own)

    def forget(self, task: ShardLookup) -> None:
        """Drop the pages of a plan that has given way to another, so that the commit does not check them."""
        if seen := self._seen.get(task.shard):
            seen.pages.pop(task, None)

    def _note_first_deadline(self, shard: Shard, seen: _ShardReads, page: bytes) -> None:
        """Bring `seen.deadline` forward to the first expiry in a page that could change the query's answer."""
        if FIELD_EXPIRES_MARK in page:  # a row that a filter left out may pass it once a field has gone
            deadlines = [at for text in texts_of(page) for at in Doc(text).field_deadlines.values()]
            seen.deadline = checks.earliest((seen.deadline, *deadlines))
        if EXPIRES_MARK in page:
            expiring = [Doc(text) for text in texts_of(page) if EXPIRES_MARK in text]
            for deadline, text in sorted((doc.deadline, doc.text) for doc in expiring if doc.deadline):
                if seen.deadline and deadline >= seen.deadline:
                    break
                if not self.expired(shard, text) and self._could_affect_answer(shard, [text]):
                    seen.deadline = deadline

    def expired(self, shard: Shard, text: bytes) -> bool:
        """Tell whether a stored row had expired by the snapshot's clock."""
        return not without_expired(shard.store, text, self._clocks[shard.slot])

    def count(self, catalog: Catalog, plans: QueryPlan, params: Params) -> Op[int | None]:
        """Return the number of a query's rows from an index alone, or None if the rows must be read."""
        if not isinstance(plans, IndexCountPlan):
            return None
        counted = plans.counter.counted(params, (None,))
        if counted is None or self._by_position:
            return None
        self.check_covers(plans.slots)
        root = plans.candidates[0].root
        shards = root.shards(params)
        if len(shards) != 1:
            return None
        name = (shards[0], encode(counted))
        if name not in self.index_counts and len(self.index_counts) >= _MOST_INDEX_COUNTS:
            return None
        stored = yield from one_trip.count(catalog, plans, params, any_row=False)
        if stored is None:
            return None
        if name not in self.index_counts or self.index_counts[name].recheck.count != stored:
            self.index_counts[name] = Check(shards[0], Recheck(counted=counted, count=stored))
        self._fingerprint = None
        self._always_repeated.append(self.index_counts[name])
        return self._with_own_rows(stored, root, params)

    def count_matches(self, catalog: Catalog, search: BoundQuery) -> Op[int | None]:
        """Return the number of a lone search's rows from its postings, or None if the rows must be read."""
        if self._by_position:  # the commit is to go by the change log alone
            return None
        plans = yield from answers.cached_plan(catalog, search._replace(snapshot=self))
        if not isinstance(plans, PagedPlan):
            return None
        root = plans.candidates[0].root
        for shard in root.store.shards:
            self._note_filter(shard, root, search.params)
        stored = yield from counting.count_in_index(catalog, search.spec, search.params, self)
        return None if stored is None else self._with_own_rows(stored, root, search.params)

    def _with_own_rows(self, stored: int, root: ReadStep, params: Params) -> int:
        """Correct an index's count of a step's rows for the transaction's own writes, which no index has."""
        # The workspace's checks confirm the rows that those replace.
        own = self._own.get(root.store)
        return max(stored + own.change_in_count(root, params), 0) if own else stored

    def checks(self) -> list[Check]:
        """Return the checks that prove at the commit that the query's input is unchanged, and drop its pages.

        A small read is checked by repeating its lookups. Any other, and the scores of a search, are checked by the
        change log's position.
        """
        found = self._always_repeated
        for shard, seen in self._seen.items():
            overtaken = len(self.changed.get(shard, ())) > 0  # the pages are not all from the query's instant
            if overtaken:
                self._fingerprint = None
            is_repeatable = not (self._by_position or any(task.request for task in seen.pages))
            repeats_lookups = seen.is_small and is_repeatable and not overtaken
            if repeats_lookups:
                found += [self._repeat_lookup_check(task, seen) for task in seen.pages]
                found += seen.summaries
            if seen.is_ranked or not repeats_lookups:
                position = _NEVER if overtaken else self.positions[shard].decode()
                found.append(Check(shard, Recheck(position=position, before=seen.deadline)))
            seen.pages, seen.sifted_out, seen.summaries = {}, {}, []
        # The workspace will move on. What others changed while the query ran is kept, since `catch_up` must weigh it.
        self._own, self.changed = {}, {shard: set(keys) for shard, keys in self.changed.items()}
        return found

    def _repeat_lookup_check(self, task: ShardLookup, seen: _ShardReads) -> Check:
        """Return the check that repeats a lookup, and expects the same rows from it."""
        texts, sifted_out = seen.pages[task], seen.sifted_out.get(task, [])
        check = Check.of_lookup(task.shard, task.lookup, [text for text in texts if not self.expired(task.shard, text)])
        check.recheck.sifted_out = sifted_out or None
        check.recheck_cost += len(sifted_out)
        # `task.parts` is what was left unread. `most` limits the rows that the recheck reads.
        if task.parts:  # it was read in order, until there were enough rows
            check.recheck.most = len(texts) + len(sifted_out)
            # The recheck must stop at the same bound of the index. With no bound to compare, _NEVER makes it fail.
            check.recheck.following = task.parts[0].get("start", _NEVER)
        else:  # it was read to its end, so this only bounds the work if it has grown since
            check.recheck.most = 2 * MOST_ROWS
        return check

    def _could_affect_answer(self, shard: Shard, texts: list[bytes]) -> bool:
        """Return whether any of these rows passes a filter of the query, and so could change its answer."""
        page = join_page(texts)
        if FIELD_EXPIRES_MARK in page:  # it may pass once a field has gone
            return True
        try:
            return any(parse_page(shard.store, page, usable) for _, usable in self._seen[shard].filters.values())
        except SchemaError:  # running the query again will say so
            return True

    def catch_up(self, own: Collection[Check]) -> Op[bool]:
        """Move the checks of log positions up to now. Return False if a changed row may matter, or none can tell."""
        logged = [check for check in own if check.recheck.position]
        # `before` is when the first row that the query used expires, or 0. The log does not show an expiry.
        if any(0 < check.recheck.before <= (self.server.now() or 0) for check in logged):
            return False
        try:
            for slot in {check.shard.slot for check in logged}:
                yield from self.receive((yield from self.send(slot, [], ahead=False)))
            changed = {check.shard: self.changed.get(check.shard, ()) for check in logged}
            lookups = [(shard, by_key_text(list(keys))) for shard, keys in changed.items()]
            current = yield from checks.run_lookups(self.server, lookups)
        except Retryable:
            return False
        for shard, texts in zip(changed, current, strict=True):
            if changed[shard] and self._seen[shard].is_ranked:
                return False
            if self._could_affect_answer(shard, self.old_versions.get(shard.store, []) + texts):
                return False
        for check in logged:
            check.recheck.position = self.positions[check.shard].decode()
        self.changed, self.old_versions = {}, {}
        return True
