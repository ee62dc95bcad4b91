"""search() where it meets pages, transactions, cached tables, dumps and other programs' models."""

import io
import subprocess
import sys
from collections import Counter
from contextlib import closing
from random import Random

import pytest

from rlj_om import Cache, ConflictError, Field, bulk, check, func, migrate, transaction
from rlj_om.read.text import ranking
from tests.support.accounts import elsewhere
from tests.support.lookup_tables import ids, model
from tests.support.texts import Fts5, draw_issue, draw_search, issue_model


def drawn_issues(db, random, count=120, meta=None):
    Issue = issue_model(db, meta=meta)
    Issue.add([Issue(id=number, **draw_issue(random)) for number in range(count)])
    return Issue


def assert_searches_agree_with_fts5(Issue, random):
    with closing(Fts5(Issue.find().all())) as oracle:
        for _ in range(15):
            text, prefix, match = draw_search(random)
            hits, expected = Issue.find().search(text, prefix=prefix), oracle.ranked(match)
            assert (ids(hits.limit(10)), hits.count()) == (expected[:10], len(expected)), text
            assert hits.facets("project")["project"] == Counter(issue.project for issue in hits), text


def pages_there_and_back(query, size):
    """Return the results from paging to the end, and those from paging back to the start."""
    page = query.paginate(size)
    there = page.items
    while page.next and len(there) < 1000:
        page = query.paginate(size, page.next)
        there = there + page.items
    back = page.items
    while page.previous and len(back) < 1000:
        page = query.paginate(size, page.previous)
        back = page.items + back
    return there, back


@pytest.mark.parametrize("typed", ['"crash connect"', '"load start"', '"crash connect" report', "dulk or paint"])
def test_pages_have_each_match_once(each_backend, typed):
    Issue = drawn_issues(each_backend, Random(1))
    hits = Issue.find().search(typed)
    for query in (hits, hits.select(Issue.id, func.snippet(Issue.body))):
        assert pages_there_and_back(query, 7) == (query.all(), query.all())


def test_pages_have_each_match_once_while_writes_shift_every_score(each_backend, monkeypatch):
    Issue = issue_model(each_backend)
    Issue.add([Issue(id=number, body="crash" if number < 9 else "paint") for number in range(40)])
    read_postings = ranking.read_postings

    def after_a_write(*arguments):
        elsewhere(lambda: Issue.find(Issue.id >= 9).limit(1).delete())
        return read_postings(*arguments)

    monkeypatch.setattr(ranking, "read_postings", after_a_write)
    there, back = pages_there_and_back(Issue.find().search("crash"), 3)
    assert ids(there) == ids(back) == list(range(9))


@pytest.mark.parametrize("stored", [0, 60])
def test_a_transactions_own_writes_count_towards_the_ranking(each_backend, stored):
    random = Random(2)
    Issue = drawn_issues(each_backend, random, stored)
    with transaction():
        Issue.add([Issue(id=number, **draw_issue(random)) for number in range(40, 90)])
        Issue.find(Issue.project == 1).update(title="paint", body=None)
        Issue.find(Issue.project == 2).delete()
        assert_searches_agree_with_fts5(Issue, random)


@pytest.mark.parametrize("read", [lambda hits: hits.limit(2).all(), lambda hits: hits.count(), list])
def test_a_transaction_notices_that_words_have_become_a_phrase(each_backend, read):
    Issue = issue_model(each_backend)
    Issue.add([Issue(id=number, body="in log") for number in range(5)])
    with pytest.raises(ConflictError), transaction():
        read(Issue.find().search('"log in"'))
        Issue(id=9).save()
        elsewhere(lambda: Issue.get(1).update(body="log in"))


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("limit", [1, 1000])
def test_a_transaction_notices_that_rows_with_no_match_have_changed_the_order(each_backend, exclusive, limit):
    Issue = issue_model(each_backend, meta={"exclusive": exclusive})
    Issue.add([Issue(id=1, body="crash"), Issue(id=2, body="crash crash load start paint report")])
    Issue.add([Issue(id=number, body="paint") for number in range(3, 30)])
    hits = Issue.find().search("crash").limit(limit)
    with transaction():
        assert ids(hits) == [1, 2][:limit]
        elsewhere(Issue(id=30, body="paint").save)
    with pytest.raises(ConflictError), transaction():
        assert ids(hits) == [1, 2][:limit]
        elsewhere(Issue(id=31, body="paint " * 2000).save)
    with closing(Fts5(Issue.find().all())) as oracle:
        assert ids(hits) == oracle.ranked("crash")[:limit] == [2, 1][:limit]


def test_a_cached_table_is_searched(each_backend):
    random = Random(3)
    Issue = drawn_issues(each_backend, random, meta={"cache": Cache(max_lag=0), "exclusive": True})
    Issue.find().all()
    Issue.find(Issue.project == 2).update(title="crash")
    assert_searches_agree_with_fts5(Issue, random)


def test_a_restored_table_is_searched_and_edited(any_db):
    random, dump = Random(4), io.BytesIO()
    Issue = drawn_issues(any_db, random)
    bulk.dump(dump, Issue)
    Issue.find().delete(use_transaction=False)
    bulk.restore(io.BytesIO(dump.getvalue()), Issue)
    for issue in Issue.find(Issue.id < 30):
        issue.update(title=f"{issue.title} paint")
    assert_searches_agree_with_fts5(Issue, random)
    assert check(Issue) == []


def test_an_older_program_writes_rows_that_lack_a_searched_field(each_backend):
    random, base = Random(5), each_backend.base()
    fields = {"body": (str | None, Field(full_text_search=True)), "project": int, "state": str | None}
    Older = model(each_backend, base, "Issue", **fields)
    Older.add([Older(id=number, **draw_issue(random)) for number in range(60)])
    title = Field(default="paint crash", full_text_search=True, weight=3)
    Issue = model(each_backend, base, "Issue", title=(str, title), **fields)
    migrate(Issue)
    Issue.get(4).update(title="load")
    Older.get(4).update(body="report")
    Older.add([Older(id=number, **draw_issue(random)) for number in range(50, 80)])
    assert_searches_agree_with_fts5(Issue, random)
    assert check(Issue) == []


_WITHOUT_A_SEARCH = """
import sys
import rlj_om

rlj_om.connect(sys.argv[1])

class Issue(rlj_om.JsonModel, index=True):
    id: int = rlj_om.Field(primary_key=True)
    body: str = rlj_om.Field(full_text_search=True)

    class Meta:
        global_key_prefix = sys.argv[2]

Issue(id=1, body="a crash").save().update(body="one crash")
assert Issue.find(Issue.body % "crash").all() and Issue.find().facets("id") and Issue.find().paginate(1).items
assert not rlj_om.check(Issue) and "numpy" not in sys.modules
assert Issue.find().search("crash").all() and "numpy" in sys.modules
"""


def test_only_a_search_loads_numpy(each_backend):
    prefix = each_backend.base().Meta.global_key_prefix
    subprocess.run([sys.executable, "-c", _WITHOUT_A_SEARCH, each_backend.url, prefix], check=True)
