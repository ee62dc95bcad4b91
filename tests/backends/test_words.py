"""Full-text search, against brute force over words whose forms are listed here."""

from random import Random

import pytest

from rlj_om import Field, desc, func
from tests.support.lookup_tables import id_set, ids, model, stages

FORMS = {
    "english": [
        ["run", "runs", "Running"],
        ["cheetah", "CHEETAHS"],
        ["connect", "connected", "connection"],
        ["the", "The"],
        ["spot", "spots", "spotted"],
        ["42"],
    ],
    "french": [
        ["cheval", "chevaux", "Cheval"],
        ["manger", "mangeaient", "mangé"],
        ["rapide", "rapides", "rapidement"],
        ["école", "ÉCOLES"],
        ["le"],
    ],
    "russian": [
        ["гепард", "Гепарды", "гепардами"],
        ["быстрый", "быстрые", "БЫСТРАЯ"],
        ["пятно", "пятна"],
        ["бегать", "бегают"],
        ["и"],
    ],
}
BREAKS = [" ", ", ", "\n", " — ", "_", "\0", "'"]


def check_words(db, language, page_budget):
    random, words = Random(1), FORMS[language]
    Doc = model(db, db.base(), body=(str | None, Field(full_text_search=True, language=language)))

    def phrase(chosen):
        return "".join(random.choice(forms) + random.choice(BREAKS) for forms in chosen)

    def occurrences(doc, forms):
        body = doc.body or ""
        for mark in BREAKS:
            body = body.replace(mark, " ")
        return sum(word in forms for word in body.split())

    def fields(n):
        return {"body": phrase(random.choices(words, k=random.randrange(8))) if n % 15 else None}

    for docs in stages(db, Doc, fields, random, page_budget):
        for _ in range(6):
            wanted, other = random.sample(words, random.randint(1, 3)), random.choice(words)
            every = Doc.body % phrase(wanted)
            matching = [doc for doc in docs if all(occurrences(doc, forms) for forms in wanted)]
            assert id_set(Doc.find(every)) == id_set(matching)
            either = [doc for doc in docs if doc in matching or occurrences(doc, other)]
            assert id_set(Doc.find(every | (Doc.body % other[0]))) == id_set(either)
            without = [doc for doc in matching if not occurrences(doc, other)]
            assert id_set(Doc.find(every, ~(Doc.body % other[0]))) == id_set(without)
            ranked = sorted(matching, key=lambda doc: (-sum(occurrences(doc, forms) for forms in wanted), doc.id))
            assert ids(Doc.find(every).sort_by(desc(func.score(Doc.body))).limit(5)) == ids(ranked[:5])


@pytest.mark.parametrize("language", ["french", "russian"])
def test_other_languages(each_backend, language, page_budget):
    check_words(each_backend, language, page_budget)


def test_every_server(any_db, page_budget):
    check_words(any_db, "english", page_budget)


def test_a_query_of_many_words(each_backend):
    Doc = model(each_backend, each_backend.base(), body=(str, Field(full_text_search=True)))
    words = [f"w{n}" for n in range(100)]
    Doc.add([Doc(id=1, body=" ".join(words)), Doc(id=2, body=" ".join(words[:-1]))])

    assert ids(Doc.find(Doc.body % " ".join(words))) == [1]


def test_the_words_of_a_list_may_be_in_different_items(each_backend):
    Doc = model(each_backend, each_backend.base(), lines=(list[str], Field(full_text_search=True)))
    Doc.add([Doc(id=1, lines=["fast cats", "slow cats"]), Doc(id=2, lines=["fast"]), Doc(id=3, lines=[])])

    assert ids(Doc.find(Doc.lines % "slow fast cat")) == [1]


def test_no_word_outlives_its_row(db):
    Doc = model(db, db.base(), body=(str, Field(full_text_search=True)))
    doc = Doc(id=1, body="Cheetahs have spots").save()
    [key] = [key for key in db.keys() if key.endswith(":terms")]  # noqa: SIM118

    with db.client() as client:
        doc.update(body="spots")
        assert client.zcard(key) == 1
        Doc.delete(1)
        assert client.zcard(key) == 0
