"""search() where it meets pages, transactions, cached tables, dumps and other programs' models."""

from collections import Counter
from contextlib import closing
from random import Random

import pytest

from rlj_om import func
from rlj_om.read.text import ranking
from tests.support.accounts import elsewhere
from tests.support.lookup_tables import ids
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
