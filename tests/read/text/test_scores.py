"""The scores that a full-text index gives must be those of the evaluator, wherever they are used in its place."""

import time
from random import Random

import pytest

from rlj_om import Field
from rlj_om.read.text.candidates import Candidates
from rlj_om.schema.text import search
from tests.support.lookup_tables import ids, in_pages, model, stock_model
from tests.support.texts import issue_model

WORDS = {
    "english": "run runs running runner runningly happy happiness happily general generalization car cart",
    "french": "mange mangée mangees mangeraient manger école ecoles cheval chevaux été etes",
}


@pytest.fixture
def analysed_rows(monkeypatch):
    """The texts that the evaluator has had to look into."""
    texts, occurrences = [], search.occurrences
    monkeypatch.setattr(search, "occurrences", lambda text, *rest: texts.append(text) or occurrences(text, *rest))
    return texts


def add_bodies(Issue, *bodies):
    Issue.add([Issue(id=number, body=body) for number, body in enumerate(bodies, 1)])


@pytest.mark.parametrize("language", WORDS)
def test_drawn_scores_from_the_index_are_those_of_the_texts(each_backend, language, monkeypatch):
    random, words, options = Random(4), WORDS[language].split(), {"full_text_search": True, "language": language}
    Doc = model(
        each_backend,
        each_backend.base(),
        title=(str, Field(weight=0.3, **options)),
        tags=(list[str], Field(weight=1.7, **options)),
        body=(str, Field(**options)),
        group=(int, Field(index=True)),
    )

    def text(most):
        return " ".join(random.choices(words, k=random.randint(1, most)))

    Doc.add([Doc(id=n, title=text(2), tags=[text(2), text(2)], body=text(6), group=n % 3) for n in range(120)])
    prepared, score = [], search.TextSearch.score
    monkeypatch.setattr(search.TextSearch, "score", lambda self, texts: prepared.append(self) or score(self, texts))
    compared = 0
    for _ in range(40):
        a, b, c = random.sample(words, 3)
        typed = random.choice([a, f"{a} {b}", f"{a} or {b}", f"{a} {b} or {c}", f"{a} -{b}", f'"{a} {b}"'])
        is_prefix = random.random() < 0.5
        typed = typed[: -random.randint(1, 2)] if is_prefix else typed
        hits = Doc.find().search(typed, prefix=is_prefix, fuzzy=random.random() < 0.2)
        everything = hits.all()
        assert ids(hits.where(Doc.group == 1).limit(3)) == [doc.id for doc in everything if doc.group == 1][:3], typed
        prepared.clear()
        assert ids(hits.limit(7)) == ids(everything)[:7], typed
        for ranked in prepared[:1]:
            known = dict(ranked.known_scores)
            ranked.known_scores.clear()
            assert {texts: ranked.matches(texts) and score(ranked, texts) for texts in known} == known, typed
            compared += len(known)
    assert compared > 20
    hits = Doc.find().search(words[0])
    assert [doc.id for page in in_pages(hits, 9) for doc in page] == ids(hits)


@pytest.mark.parametrize("typed", ["crash", "word crash", "rar"])
def test_the_best_rows_are_not_analysed(each_backend, analysed_rows, typed):
    Issue = issue_model(each_backend)
    add_bodies(Issue, *["crash " + "word " * number for number in range(40)], "rarely")
    hits = Issue.find().search(typed, prefix=typed == "rar")

    best = ids(hits.limit(2))
    assert analysed_rows == []
    assert best == ids(hits)[:2] and analysed_rows


def test_counts_and_lengths_that_postings_cannot_hold(each_backend):
    Issue = issue_model(each_backend)
    add_bodies(Issue, *("crash " * count + "word " * (400 - count) for count in (256, 300, 254)))
    assert ids(Issue.find().search("crash").limit(2)) == [2, 1]

    add_bodies(Issue, *("long " + "a " * length for length in (67_000, 66_000, 68_000)))
    assert ids(Issue.find().search("long").limit(2)) == [2, 1]


def test_rows_that_lack_a_word_are_not_given_the_scores_of_others(each_backend):
    Issue = issue_model(each_backend)
    add_bodies(Issue, "crash")
    Issue(id=2, body="crash report").save(ttl=0.01)
    time.sleep(0.02)

    assert ids(Issue.find().search("crash report").limit(5)) == []


@pytest.mark.parametrize("limit", [2, 50])
def test_postings_that_another_library_has_left_behind_score_nothing(search_db, limit):
    Issue = issue_model(search_db)
    add_bodies(Issue, *["crash " + "word " * number for number in range(4)])
    best = Issue.find().search("crash").limit(limit)
    stock_model(search_db, Issue)(id=1, title="", body="paint", project=0, state=None).save()
    assert ids(best) == [2, 3, 4][:limit]

    Issue(id=1, body="paint").save()  # the row is ours again, and its first postings are still there
    assert ids(best) == [2, 3, 4][:limit]


def test_a_row_that_another_library_changes_during_a_search_is_analysed(search_db, monkeypatch):
    Issue = issue_model(search_db)
    add_bodies(Issue, *["crash " + "word " * number for number in range(4)])
    Stock, exact_scores = stock_model(search_db, Issue), Candidates.exact_scores

    def after_a_write(self):
        Stock(id=1, title="", body="paint", project=0, state=None).save()
        return exact_scores(self)

    monkeypatch.setattr(Candidates, "exact_scores", after_a_write)
    assert ids(Issue.find().search("crash").limit(2)) == [2, 3]
