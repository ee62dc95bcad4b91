"""search(), against SQLite's FTS5 and together with the rest of a query."""

import base64
import html
import re
from collections import Counter
from contextlib import closing
from random import Random

import pytest
import Stemmer

import rlj_om
from rlj_om import ConflictError, Field, HashModel, QueryError, SchemaError, check, func, transaction
from rlj_om.read.text import candidates, ranking, word_order
from rlj_om.schema.records.record import Index, Path
from rlj_om.schema.records.text_entries import text_tokens
from rlj_om.schema.text.analyser import analyse
from rlj_om.schema.text.phrases import Phrase, occurrences, wanted_words
from rlj_om.schema.text.search import SearchedField, TextSearch
from rlj_om.schema.text.search_box import parse_search
from rlj_om.schema.text.spellings import spelling_starts
from rlj_om.schema.values.words import LANGUAGES, analysis_of
from tests.support.accounts import elsewhere
from tests.support.lookup_tables import id_set, ids, in_pages, model, stages
from tests.support.texts import Fts5, draw_issue, draw_search, draw_text, issue_model


def add_texts(Issue, *bodies):
    Issue.add([Issue(id=number, body=body) for number, body in enumerate(bodies, 1)])


def rows_read(action):
    with rlj_om.trace() as calls:
        action()
    return sum(call.rows_read for call in calls)


def test_drawn_searches_match_what_fts5_does(any_db, page_budget, monkeypatch):
    monkeypatch.setattr(candidates, "_MOST_SPARE_TIES", 0)
    random, Issue = Random(1), issue_model(any_db)
    for issues in stages(any_db, Issue, lambda _: draw_issue(random), random, page_budget):
        with closing(Fts5(issues)) as oracle:
            for _ in range(8):
                text, prefix, match = draw_search(random)
                hits, expected = Issue.find().search(text, prefix=prefix), oracle.ranked(match)
                found = ids(hits)
                assert sorted(found) == sorted(expected), text
                assert hits.count() == len(expected), text
                assert ids(hits.page(2, 5)) == found[2:7], text
                in_project = [issue.id for issue in issues if issue.project == 3]
                assert ids(hits.where(Issue.project == 3).limit(3)) == [n for n in found if n in in_project][:3]


def test_the_best_ten_are_those_of_bm25(each_backend):
    random, Issue = Random(2), issue_model(each_backend)
    issues = {number: Issue(id=number, **draw_issue(random)) for number in range(700)}  # enough to seal chunks
    Issue.add(list(issues.values()))
    Issue.find(Issue.id < 250).delete()
    Issue.find(Issue.project == 2).update(title="crash")
    with closing(Fts5(Issue.find().all())) as oracle:
        for _ in range(40):
            text, prefix, match = draw_search(random)
            hits, expected = Issue.find().search(text, prefix=prefix), oracle.ranked(match)
            assert ids(hits.limit(10)) == expected[:10], text
            assert hits.count() == len(expected), text
        assert id_set(Issue.find(Issue.body % "crash paint")) == sorted(oracle.ranked("body: (crash paint)"))
    assert rows_read(Issue.find().search("report").limit(10).all) < 30
    assert rows_read(Issue.find().search("report -crash").count) == 0
    assert check(Issue) == []

    Issue.find().delete()
    assert [key for key in each_backend.keys() if ":body__title_" in key] == []  # noqa: SIM118


@pytest.mark.parametrize(
    "language, words", [("english", ("log", "in")), ("french", ("mangées", "là")), ("english", "東京")]
)
def test_rows_that_have_a_phrases_words_apart_are_not_read(each_backend, page_budget, monkeypatch, language, words):
    Doc = model(each_backend, each_backend.base(), body=(str, Field(full_text_search=True, language=language)))
    first, second = words
    bodies = [f"{first} {second} a long way" if number % 50 == 0 else f"{second} {first}" for number in range(200)]
    Doc.add([Doc(id=number, body=body) for number, body in enumerate(bodies)])
    hits = Doc.find().search(f'"{first} {second}"')

    assert rows_read(hits.limit(2).all) == rows_read(hits.count) == 4
    page_budget(5)
    monkeypatch.setattr(word_order, "_WORDS_IN_A_PART", 500)
    monkeypatch.setattr(word_order, "_MOST_TESTED_FOR_RARITY", 10)
    assert ids(hits) == ids(hits.limit(9)) == [0, 50, 100, 150]
    assert ids(Doc.find().search(f'way "{first} {second}', prefix=True).limit(3)) == [0, 50, 100]


def test_a_phrase_is_found_by_either_stem_of_an_accented_word(each_backend):
    Doc = model(each_backend, each_backend.base(), body=(str, Field(full_text_search=True, language="french")))
    Doc.add([Doc(id=1, body="pommes mangées"), Doc(id=2, body="pomme manger"), Doc(id=3, body="pommes mangees")])
    assert id_set(Doc.find().search('"pomme manger"')) == [1, 2]
    assert id_set(Doc.find().search('"pommes mangées"')) == [1, 2, 3]


def test_small_edits_keep_the_index_right(each_backend):
    random, Issue = Random(5), issue_model(each_backend)
    issues = Issue.add([Issue(id=number, body=draw_text(random, 25) + " a b c d") for number in range(700)])
    with each_backend.client() as client:
        [postings] = [key for key in each_backend.keys() if key.endswith(":postings")]  # noqa: SIM118
        for issue in random.choices(issues, k=150):
            words, place = issue.body.split(), random.randrange(5)
            words[place : place + random.randrange(2)] = random.choice([[], [draw_text(random, 1)], [f"x{issue.id}"]])
            issue.update(body=" ".join(words))
        assert int(client.hget(postings, "!last")) < 720  # nearly every edited row has kept its number

        Issue.find().update(title="paint")  # more postings than one chunk should hold
        assert max(map(len, client.hvals(postings))) < 4000
    with closing(Fts5(Issue.find().all())) as oracle:
        for text, prefix, match in [("x", True, "x*"), *(draw_search(random) for _ in range(20))]:
            hits, expected = Issue.find().search(text, prefix=prefix), oracle.ranked(match)
            assert (ids(hits.limit(10)), hits.count()) == (expected[:10], len(expected)), text
    assert check(Issue) == []
    Issue.find().delete()
    assert [key for key in each_backend.keys() if ":body__title_" in key] == []  # noqa: SIM118


def test_the_rows_of_a_rare_word_come_with_its_postings(each_backend, page_budget):
    Issue = issue_model(each_backend)
    add_texts(Issue, "a rare crash", "rare", *["crash"] * 30)
    hits = Issue.find().search("rare").limit(5)
    assert ids(hits) == [2, 1]

    with rlj_om.trace() as calls:
        assert ids(hits) == [2, 1]
    assert [call.round_trips for call in calls] == [1]
    for budget in range(1, 12):  # the page ends at each step in turn
        page_budget(budget)
        assert ids(hits) == ids(hits.where(Issue.project == 0)) == [2, 1]


def test_row_numbers_start_again_when_they_run_out(each_backend):
    Issue = issue_model(each_backend)
    add_texts(Issue, *["crash"] * 150)
    Issue.delete(2)
    with each_backend.client() as client:
        [postings] = [key for key in each_backend.keys() if key.endswith(":postings")]  # noqa: SIM118
        client.hset(postings, "!last", 2**32 - 3)
    Issue.add([Issue(id=number, body="crash") for number in range(200, 205)])
    Issue.delete(202)
    assert id_set(Issue.find().search("crash")) == [1, *range(3, 151), 200, 201, 203, 204]


@pytest.mark.parametrize("lost", [":postings", ":terms"])
def test_check_finds_and_repairs_lost_postings(each_backend, lost):
    Issue = issue_model(each_backend)
    add_texts(Issue, "crash report", "crashed")
    with each_backend.client() as client:
        client.delete(*(key for key in each_backend.keys() if key.endswith(lost)))  # noqa: SIM118

    assert [problem.key for problem in check(Issue)] == ["2", "1"]
    assert all(problem.repaired for problem in check(Issue, repair=True)) and check(Issue) == []
    assert ids(Issue.find().search("cra", prefix=True).limit(5)) == [2, 1]


def tied_rows(database, key_of):
    """A model whose rows nearly all tie in a search for "crash", and their numbers with the best first."""
    key = (type(key_of(0)), Field(primary_key=True))
    Row = model(database, database.base(), id=key, body=(str, Field(full_text_search=True)), odd=bool)
    numbers = Random(1).sample(range(-20, 280), 300)
    Row.add([Row(id=key_of(n), body="crash" if n % 100 == 7 else "crash report", odd=n % 2) for n in numbers])
    return Row, sorted(numbers, key=lambda n: (n % 100 != 7, key_of(n)))


@pytest.mark.parametrize("key_of", [int, "rlj:{}".format], ids=["numbers", "texts"])
def test_rows_that_tie_in_their_score_are_read_in_the_order_of_their_keys(any_db, key_of):
    Row, best = tied_rows(any_db, key_of)
    hits, expected = Row.find().search("crash"), list(map(key_of, best))
    assert ids(hits.limit(10)) == expected[:10]
    assert ids(hits.where(Row.odd == False).limit(10)) == [key_of(n) for n in best if n % 2 == 0][:10]
    assert [row.id for row in hits.paginate(10, hits.paginate(90).next).items] == expected[90:100]
    assert rows_read(hits.limit(10).all) == 10


def test_a_write_before_the_keys_of_tied_rows_are_read_does_not_show(each_backend, monkeypatch):
    Row, expected = tied_rows(each_backend, int)
    hits, in_key_order = Row.find().search("crash"), candidates.in_key_order

    def after_a_write(*arguments):
        elsewhere(lambda: (Row.delete(expected[4]), Row(id=expected[5], body="paint", odd=False).save()))
        return in_key_order(*arguments)

    monkeypatch.setattr(candidates, "in_key_order", after_a_write)
    assert ids(hits.limit(10)) == expected[:10]
    assert ids(hits.limit(10)) == expected[:4] + expected[6:12]


def test_a_search_sees_one_instant(each_backend, page_budget, monkeypatch):
    Issue = issue_model(each_backend)
    add_texts(Issue, *["crash " + "word " * number for number in range(120)])
    read_postings = ranking.read_postings

    def then_write(*arguments):
        postings = yield from read_postings(*arguments)
        elsewhere(lambda: (Issue.delete(1), Issue(id=2, body="paint").save(), Issue(id=200, title="crash").save()))
        return postings

    page_budget(12)
    monkeypatch.setattr(ranking, "read_postings", then_write)
    assert ids(Issue.find().search("crash").limit(3)) == [1, 2, 3]
    assert ids(Issue.find().search("crash").limit(3)) == [200, 3, 4]


@pytest.mark.parametrize(
    ("language", "body", "found", "missed"),
    [
        ("english", "The Café's RÉSUMÉS, Straße", ["cafe", "CAFÉ", "resume", "strasse", "cafe\u0301"], ["caff"]),
        ("english", "ＡＢＣ ﬁne Ørsted hy\u00adphen", ["abc", "fine", "orsted", "hyphen"], ["phen"]),
        ("french", "Les pommes mangées à l'école", ["mangees", "manger", "ecoles", "pomme"], ["poire"]),
        ("turkish", "IŞIK gözlerimiz", ["ışık", "göz", "gozlerimiz"], ["ses"]),
        ("russian", "Быстрые ёжики мой", ["быстрый", "ежик", "МОЙ"], ["ёлка"]),
        ("english", "我爱北京天安门和iPhone手机", ["北京", "京", "天安门 我", "iphones"], ["京北", "上海"]),
        ("english", "東京タワーに行きます", ["タワー", "東京", "ﾀﾜｰ"], ["京都", "ダワー"]),
        ("english", "Acme™ №5 it´s Ⓗⓘ co\u2060op", ["acme", "Acme™", "5", "it ´", "hi", "coop"], ["acmetm", "op"]),
        ("english", "Diyarbakır IŞIK", ["DIYARBAKIR", "diyarbakir", "ışık"], ["ses"]),
        ("hindi", "किताब पढ़ना", ["किताब"], ["कताब"]),
    ],
)
def test_case_accents_stems_and_scripts(each_backend, language, body, found, missed):
    Doc = model(each_backend, each_backend.base(), body=(str, Field(full_text_search=True, language=language)))
    Doc.add([Doc(id=1, body=body), Doc(id=2, body="other")])
    for text in (*found, *missed):
        expected = [1] if text in found else []
        assert ids(Doc.find().search(text).limit(5)) == ids(Doc.find(Doc.body % text)) == expected, text


def test_prefixes_and_typos(each_backend):
    Issue = issue_model(each_backend)
    add_texts(Issue, "running connections", "carpet", "cars", "order", "cart")

    def found(text, **options):
        return id_set(Issue.find().search(text, **options).limit(9))

    assert all(found("running"[:length], prefix=True) == [1] for length in range(1, 8))
    assert (found("car", prefix=True), found("cars", prefix=True), found("or", prefix=True)) == ([2, 3, 5], [3], [4])
    assert found("run conn", prefix=True) == [1] and found("conn run", prefix=True) == []
    for typo in ("conections", "connectoins", "runnning", "runnong"):
        assert (found(typo), found(typo, fuzzy=True)) == ([], [1])
    assert found("curt", fuzzy=True) == found("conectoins", fuzzy=True) == []
    assert ids(Issue.find(Issue.body % "%curt%")) == [5]
    with pytest.raises(QueryError, match="at most 50 words"):
        found("words " * 51, fuzzy=True)
    with pytest.raises(QueryError, match="one typo"):
        Issue.body % "%%curt%%"


@pytest.mark.parametrize(
    ("language", "body"),
    [
        ("english", "beautifully happiness generalization dependencies responsibility studying быстрого"),
        ("russian", "красивыми делающего"),
        ("english", "x" * 45 + "ationalization"),
        ("german", "zeitungen Freundlichkeiten größten"),
        ("french", "mangeraient chevaux nationalisations évidemment"),
        ("spanish", "comiéndoselas rápidamente"),
        ("finnish", "taloissammekin"),
        ("turkish", "gözlerimizdeki kitaplarımızdan"),
        ("dutch", "opgegeten mogelijkheden"),
        ("indonesian", "mempermainkan"),  # its stemmer takes off the starts of words too
        ("arabic", "والمكتبات"),
    ],
)
def test_a_word_is_found_at_each_keystroke(plain_db, language, body):
    Doc = model(plain_db, plain_db.base(), body=(str, Field(full_text_search=True, language=language)))
    Doc.add([Doc(id=1, body=body), Doc(id=2, body="1")])

    for typed in [word[:length] for word in body.split() for length in range(1, len(word) + 1)]:
        hits = Doc.find().search(typed, prefix=True)
        assert (ids(hits.limit(5)), ids(hits.sort_by("id")), hits.count()) == ([1], [1], 1), typed
        assert "<mark>" in hits.select(func.snippet(Doc.body)).one()[0], typed


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_prefix_finds_in_the_index_just_the_words_that_it_matches(language):
    random = Random(language)
    pieces = re.findall(r"\w+", "ge me ka run al ing ation isch heit en ement aient ler imiz ssa kin ами ующ é ß y s")
    words = ["".join(random.choices(pieces, k=random.randint(1, 5))) for _ in range(60)]
    analysis = analysis_of(language)
    tokens = text_tokens(Index("text", (Path(("body",), "text"),), analysis))

    for word in words:
        packed_terms = tokens({"body": word})[0].split(" ", 2)[2]
        terms = re.sub("[A-Z]", lambda capital: " " + capital[0].lower(), packed_terms).split()
        for typed in [word[:length] for length in range(1, len(word) + 1)] + random.sample(words, 5):
            phrase = Phrase(typed, is_unfinished=True)
            [wanted] = wanted_words(phrase, analysis)
            starts = (wanted.prefix, *spelling_starts(wanted.prefix))
            is_in_index = any(term in wanted.stems or term.startswith(starts) for term in terms)
            assert is_in_index == bool(occurrences(word, phrase, analysis)), (word, typed)
            assert is_in_index or not word.startswith(typed), (word, typed)


def test_typos_are_tried_in_few_alphabets(plain_db):
    Issue = issue_model(plain_db)
    add_texts(Issue, "北京", "南京")
    of_many_scripts = "".join(chr(0xA000 + 128 * block) for block in range(9))

    assert len(wanted_words(Phrase(of_many_scripts, shortest_with_typo=5), "english")[0].stems) < 5000
    assert ids(Issue.find(Issue.body % "%北京%")) == [1]


def test_a_long_text_is_not_fetched_for_each_word_with_a_prefix(each_backend):
    Issue = issue_model(each_backend)
    add_texts(Issue, " ".join(f"w{number}" for number in range(1200)))

    assert rows_read(Issue.find().search("w", prefix=True).sort_by("id").one) == 1


def test_any_text_is_only_text(each_backend):
    Issue = issue_model(each_backend)
    add_texts(Issue, "crash report", "paint", "to be or not")
    for text in ("", " ", '"', "-", '""', "*", "\0", "\ud800", "@{}|()%", "!last", "#1"):
        assert Issue.find().search(text, prefix=True, fuzzy=True).limit(5).all() == []
        assert Issue.find().search(text).count() == 0
    for text in ('"crash', "crash*", "@crash:{report}", "crash\0", "or crash or", "crash-report", "crash - report"):
        assert ids(Issue.find().search(text)) == [1], text
    assert ids(Issue.find().search("--crash ->report")) == [1]
    assert ids(Issue.find().search("or")) == [3]
    assert ids(Issue.find().search("-crash").limit(5)) == [2, 3]
    for refused in (Issue.find().search, Issue.body.matches):
        with pytest.raises(QueryError, match="at most 2,000 characters"):
            refused("a " * 10**6)
    with pytest.raises(QueryError, match="takes a text"):
        Issue.find().search(None)
    with pytest.raises(QueryError, match="no field to search"):
        model(each_backend, each_backend.base()).find().search("crash")
    for options in ({"weight": 2}, {"weight": 0, "full_text_search": True}):
        with pytest.raises(SchemaError, match="weight"):
            Field(**options)


def test_snippets_are_safe_and_show_the_match(plain_db):
    Issue = issue_model(plain_db)
    long = "word " * 50 + "It Crashed at log in. " + "more " * 50
    add_texts(Issue, "<script>alert('crash')</script> & <mark>", long, "我爱北京 crash")
    Issue(id=4, title="crash").save()

    hits = Issue.find().search('crash or "log in" or 北京')
    assert dict(hits.select(Issue.id, func.snippet(Issue.body, words=8))) == {
        1: "&lt;script&gt;alert(&#x27;<mark>crash</mark>&#x27;)&lt;/script&gt; &amp; &lt;mark&gt;",
        2: "…word It <mark>Crashed</mark> at <mark>log in</mark>. more more…",
        3: "我爱<mark>北京</mark> <mark>crash</mark>",
        4: None,
    }
    Issue(id=5, body="ﾀﾞﾜｰ™").save()
    assert Issue.find().search("ダワー").select(func.snippet(Issue.body)).all() == [("<mark>ﾀﾞﾜｰ</mark>™",)]
    [(whole,)] = Issue.find(Issue.body % "logs").select(func.snippet(Issue.body, words=500))
    assert html.unescape(re.sub("</?mark>", "", whole)) == long
    with pytest.raises(QueryError, match="needs a search"):
        Issue.find().select(func.snippet(Issue.body)).all()


@pytest.mark.parametrize("selects_keys", [False, True])
def test_pages_keep_the_first_ones_ranking_while_the_table_changes(db, selects_keys):
    random, Issue = Random(4), issue_model(db)
    matches = [
        "cat " * random.randint(1, 3) + "dog " * random.randint(1, 3) + "x " * random.randrange(12) for _ in range(60)
    ]
    add_texts(Issue, *matches, *random.choices(["cat a", "dog a", "b", "b", "c", "c"], k=140))
    hits = Issue.find().search("cat dog")
    ranked, new_keys = ids(hits), iter(range(1000, 2000))
    query, keys_of = (hits.select(Issue.id), lambda rows: [key for (key,) in rows]) if selects_keys else (hits, ids)

    pages = [query.paginate(12)]
    Issue.delete(ranked[11])  # the row beside the cursor
    while pages[-1].next:
        Issue.add([Issue(id=next(new_keys), body="cat and an unrelated sentence of some length") for _ in range(5)])
        pages.append(query.paginate(12, pages[-1].next))

    assert [key for page in pages for key in keys_of(page.items)] == ranked
    assert keys_of(query.paginate(12, pages[-1].previous).items) == keys_of(pages[-2].items)
    assert ids(hits) != [key for key in ranked if key != ranked[11]]  # a new search has another order
    assert b"[false," not in base64.urlsafe_b64decode(pages[0].next + "==")  # its statistics are not legible


def test_a_search_is_a_query_like_any_other(db):
    random, base = Random(3), db.base()
    Issue = issue_model(db, base)
    Note = model(db, base, "Note", issue=(int, Field(foreign_key=Issue.id, on_delete="cascade")), kind=int)
    issues = Issue.add([Issue(id=number, **draw_issue(random)) for number in range(60)])
    Note.add([Note(id=number, issue=number * 2, kind=number % 2) for number in range(30)])
    hits = Issue.find().search("report or paint")
    ranked = ids(hits)

    assert [issue.id for page in in_pages(hits, 7) for issue in page] == ids(hits.stream()) == ranked
    joined = hits.join(Note, Note.kind == 1).limit(4)
    assert [issue.id for issue, _ in joined] == [number for number in ranked if number % 4 == 2][:4]
    assert ids(hits.sort_by("-id").limit(3)) == sorted(ranked, reverse=True)[:3]
    best = Note.find(Note.issue.in_(hits.limit(9).select(Issue.id)))
    assert sorted(note.issue for note in best) == sorted(number for number in ranked[:9] if number % 2 == 0)
    assert "text index on body, title" in hits.limit(5).explain()

    matching = [issue for issue in issues if issue.id in ranked]
    assert hits.limit(2).facets(Issue.state, "project") == {
        "state": Counter(issue.state for issue in matching),
        "project": Counter(issue.project for issue in matching),
    }
    assert dict(hits.group_by(Issue.state).select(Issue.state, func.count())) == hits.facets(Issue.state)["state"]
    assert hits.delete() == len(ranked) and not hits.exists()


def test_facets_come_from_an_index_where_they_can(each_backend):
    Row = model(
        each_backend,
        each_backend.base(),
        group=(int, Field(index=True)),
        tags=list[str],
        name=(str, Field(case_sensitive=False)),
        extra=(dict, Field(default={})),
    )
    Row.add([Row(id=n, group=min(n, 2), tags=["a", "a", "b"][: n % 4], name="xX"[n % 2]) for n in range(200)])

    assert rows_read(lambda: Row.find().facets(Row.group)) < 10
    found = Row.find().facets(Row.group, Row.tags, Row.name)
    assert list(found["group"].items()) == [(2, 198), (0, 1), (1, 1)]
    assert (found["tags"], list(found["name"].values())) == ({"a": 150, "b": 50}, [200])
    assert Row.find().select(Row.name, Row.group).distinct().facets(Row.group) == {"group": {0: 1, 1: 1, 2: 1}}
    for fields in ((), (Row.extra,), (Row.group, "group")):
        with pytest.raises(QueryError):
            Row.find().facets(*fields)


def test_a_transaction_sees_its_own_writes_and_rechecks_a_search(each_backend):
    Issue = issue_model(each_backend)
    add_texts(Issue, "crash one two", "crash one", "paint", "crash one two three")
    best = Issue.find().search("crash").limit(2)

    with transaction():
        Issue(id=5, title="crash", state="new").save()
        Issue.delete(2)
        assert ids(best) == [5, 1]
        assert best.facets(Issue.state) == {"state": {None: 2, "new": 1}}
        elsewhere(lambda: Issue(id=6, body="paint").save())
    assert ids(best) == [5, 1]

    with pytest.raises(ConflictError), transaction():
        best.first().update(state="seen")
        elsewhere(lambda: Issue(id=7, title="crash crash").save())


def test_hash_models_and_tenants(any_db):
    class Base(HashModel):
        class Meta:
            global_key_prefix = any_db.base().Meta.global_key_prefix

    Issue = issue_model(any_db, Base)
    add_texts(Issue, "crash report", "crashed")
    with rlj_om.using(prefix="other"):
        add_texts(Issue, "paint", "paint", "a crash")
        assert ids(Issue.find().search("crash").limit(5)) == [3]
    Issue.get(1).update(title="crash")
    assert ids(Issue.find().search("crash").limit(5)) == [1, 2]
    assert check(Issue) == []


def test_a_long_phrase_must_match_to_its_end(each_backend):
    Issue, start = issue_model(each_backend), " ".join(f"w{number}" for number in range(40))
    add_texts(Issue, f"{start} x end", f"{start} end x", f"{start} x x end")
    hits = Issue.find().search(f'"{start} end"')
    assert (ids(hits.limit(1)), hits.count()) == ([2], 1)


def test_stems_are_those_that_stored_indexes_hold():
    """Each of these words has another stem in some release of PyStemmer, under which a search would miss its rows."""
    assert analyse("added international intervals university", "english").stems == [
        "add",
        "internat",
        "interval",
        "universiti",
    ]
    assert Stemmer.version().split(".")[:2] == ["3", "1"], "another release needs a migration of the indexes"


def test_edited_lists_and_fields_in_several_languages_are_found_as_a_scan_finds_them(each_backend):
    random = Random(6)
    words = re.findall(
        r"\w+", "mangée manger mangees IŞIK ışık İstanbul 北京 京北 running run 12 быстрый быстрого ß ss"
    )
    languages = {"body": "french", "note": "turkish", "tags": "english"}
    options = {name: Field(full_text_search=True, language=language) for name, language in languages.items()}
    fields = {name: (list[str] if name == "tags" else str, field) for name, field in options.items()}
    Doc = model(each_backend, each_backend.base(), **fields)

    def text(most):
        return " ".join(random.choices(words, k=random.randint(0, most)))

    docs = Doc.add([Doc(id=n, body=text(12), note=text(6), tags=[text(4), text(4)]) for n in range(60)])
    for doc in random.choices(docs, k=60):
        doc.update(body=" ".join([text(1), *doc.body.split()[1:]]), tags=doc.tags[::-1])
    searched = tuple(SearchedField(analysis_of(language), 1) for language in languages.values())
    for _ in range(40):
        a, b, c = random.choices(words, k=3)
        typed = random.choice([a, f'"{a} {b}"', f'"{a} {b[:3]}', f'{c} "{a} {b}"', f'"{a} {b}" or {c}'])
        scan = TextSearch(parse_search(typed, prefix=True, fuzzy=False), searched)
        expected = [doc.id for doc in docs if scan.matches(((doc.body,), (doc.note,), tuple(doc.tags)))]
        hits = Doc.find().search(typed, prefix=True)
        assert (id_set(hits), hits.count(), ids(hits.limit(3))) == (expected, len(expected), ids(hits)[:3]), typed
    assert check(Doc) == []


def test_an_edit_of_a_long_text_meets_an_overfull_chunk_after_its_first_terms(each_backend):
    Issue, long = issue_model(each_backend), " ".join(f"w{number}" for number in range(1200))
    add_texts(Issue, long, *["a b c d"] * 600)
    Issue.find(Issue.id > 1).update(title="paint")
    Issue.get(1).update(title="paint", body=long.replace("w5 ", "new "))

    assert [Issue.find().search(word).count() for word in ("paint", "w4", "w5", "new")] == [601, 1, 0, 1]
    with each_backend.client() as client:
        [postings] = [key for key in each_backend.keys() if key.endswith(":postings")]  # noqa: SIM118
        assert not client.hexists(postings, "#1")  # the row has taken a new number
    assert check(Issue) == []
    Issue.find().delete()
    assert [key for key in each_backend.keys() if ":body__title_" in key] == []  # noqa: SIM118


@pytest.mark.parametrize("is_spread", [True, False])
def test_a_filtered_search_goes_by_the_rate_of_its_results(each_backend, is_spread):
    """It reads just enough of its best rows, or gives way early to the filter's index if those have no results."""
    fields = {"body": (str, Field(full_text_search=True)), "is_open": (bool, Field(index=True))}
    Row = model(each_backend, each_backend.base(), **fields)
    open_ids = range(0, 1400, 10) if is_spread else range(1260, 1400)
    Row.add([Row(id=number, body="leak", is_open=number in open_ids) for number in range(1400)])
    page = Row.find(Row.is_open == True).search("leak").limit(10)
    assert ids(page) == list(open_ids[:10])
    assert rows_read(page.all) <= (145 if is_spread else 185)
