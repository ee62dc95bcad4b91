"""Where RediSearch would give a short or wrong answer without an error."""

import json
import os
import time
from random import Random

import pytest

import rlj_om
from rlj_om import EmbeddedJsonModel, Field, SchemaError, exists
from tests.support import servers
from tests.support.databases import Database
from tests.support.lookup_tables import id_pairs, id_set, ids, model

TAGS = [
    *["", " ", "  ", "\t", "\n", "a", "A", " a", "a ", "a|b", "a,b", "a b", "the", "of the", "é", "É", "😀"],
    *["\\", "\\\\", "a\\", "a\\b", "a\\,b", "a\\ b", "a\\\\b", "\\a", "\0", "\0a", "a\0", "a\0b", "a\0c"],
    *["*", "a*", "$k1", '"', '""', "'", "{a}", "x} | @id:[0 9]", "-a", "5", "5.0", "true", "null", "__empty"],
    *["x" * 4096, "x" * 4097, "x" * 70_000, "x" * 70_000 + "y"],
]


def put(db, Row, *documents):
    """Stores rows as any other program might."""
    with db.client() as client, client.pipeline(transaction=False) as pipeline:
        for document in documents:
            pipeline.execute_command("JSON.SET", Row.make_primary_key(document["id"]), "$", json.dumps(document))
        pipeline.execute()


@pytest.mark.parametrize("writer", ["ours", "another"])
def test_every_text_is_its_own_tag(search_db, writer):
    Base = search_db.base()
    Row = model(search_db, Base, text=(str, Field(index=True)), texts=(list[str], Field(index=True)))
    Other = model(search_db, Base, "Other", text=str)
    documents = [{"id": n, "text": text, "texts": ["shared", text]} for n, text in enumerate(TAGS)]
    if writer == "ours":
        Row.add([Row(**document) for document in documents])
    else:
        put(search_db, Row, *documents)
    Other.add([Other(id=n, text=text) for n, text in enumerate(TAGS)])

    every = list(range(len(TAGS)))
    assert [ids(Row.find(Row.text == text)) for text in TAGS] == [[n] for n in every]
    assert [ids(Row.find(Row.texts << [text])) for text in TAGS] == [[n] for n in every]
    assert id_set(Row.find(Row.text << TAGS)) == every
    assert id_pairs(Other.find().left_join(Row, Row.text == Other.text)) == [(n, n) for n in every]
    assert id_set(Other.find(exists(Row, Row.text == Other.text))) == every


def test_floats_that_move_when_stored_are_found(search_db):
    random = Random(1)
    Row = model(search_db, search_db.base(), value=(float, Field(index=True)))
    values = [random.random() * 10 ** random.choice([0, random.randint(-307, 307)]) for _ in range(400)]
    Row.add([Row(id=n, value=value) for n, value in enumerate(values)])

    assert id_set(Row.find(Row.value << values)) == list(range(400))
    assert [ids(Row.find(Row.value >= v, Row.value <= v)) for v in values[:100]] == [[n] for n in range(100)]


def test_an_old_row_is_found_by_the_default_that_it_lacks(search_db):
    class Address(EmbeddedJsonModel):
        city: str = Field(default="Oslo", index=True)

    Base = search_db.base()
    Row = model(
        search_db,
        Base,
        state=(str, Field(default="new", index=True)),
        level=(int, Field(default=3, index=True)),
        on=(bool, Field(default=True, index=True)),
        tags=(list[str], Field(default=["x"], index=True)),
        address=(Address, Field(default=Address(city="Rome"))),
        note=(str | None, Field(default=None, index=True)),
    )
    Other = model(search_db, Base, "Other", level=int)
    Other(id=1, level=3).save()
    Row(id=0, state="old", level=9, on=False, tags=[], address=Address(city="Bern"), note="n").save()
    put(search_db, Row, {"id": 1}, {"id": 2, "address": {}, "note": None})

    for _ in ("as written", "migrated"):
        for condition in (Row.state == "new", Row.level == 3, Row.level < 4, Row.on == True, Row.tags << ["x"]):
            assert id_set(Row.find(condition)) == [1, 2]
        assert id_set(Row.find(Row.note == None)) == id_set(Row.find(Row.state.startswith("n"))) == [1, 2]
        assert [ids(Row.find(Row.address.city == city)) for city in ("Rome", "Oslo")] == [[1], [2]]
        assert id_pairs(Other.find().left_join(Row, Row.level == Other.level)) == [(1, 1), (1, 2)]
        rlj_om.migrate(Row)


def test_an_ill_typed_row_is_an_error_and_not_a_gap(search_db):
    Row = model(search_db, search_db.base(), level=(int, Field(index=True)))
    Row(id=0, level=1).save()

    for key in (1, 2):
        put(search_db, Row, {"id": key, "level": "5"})
        with pytest.raises(SchemaError, match=rf":{key} holds .* Row\.level"):
            Row.find(Row.level == 5).all()
        Row.delete(key)
        assert ids(Row.find()) == [0]
        # The count of failures starts again.
        [index] = [name for name in search_db.server.call("FT._LIST") if name.startswith(f"{search_db.prefix}:")]
        search_db.server.call("FT.DROPINDEX", index)


def test_keys_that_have_expired_but_are_still_listed():
    with servers.start("modules", "--enable-debug-command", "local") as server, rlj_om.connected(server.url):
        db = Database(server.url, server, False, 1)
        Base = db.base()
        Row = model(db, Base, group=(int, Field(index=True)))
        Group = model(db, Base, "Group")
        Group.add([Group(id=n) for n in range(3)])
        Row.add([Row(id=n, group=n // 300) for n in range(900)])
        server.call("DEBUG", "SET-ACTIVE-EXPIRE", 0)
        with db.client() as client:
            for n in range(899):
                client.pexpire(Row.make_primary_key(n), 1)
        time.sleep(0.01)

        assert ids(Group.find(exists(Row, Row.group == Group.id))) == [2]
        assert Row.find().count() == 1


def test_groups_and_matches_outlive_some_of_their_rows():
    with servers.start("modules", "--enable-debug-command", "local") as server, rlj_om.connected(server.url):
        db = Database(server.url, server, False, 1)
        Base = db.base()
        Row = model(db, Base, meta={"indexes": [("group", "id")]}, group=(int, Field(index=True)))
        Group = model(db, Base, "Group")
        Group.add([Group(id=n) for n in range(4)])
        Row.add([Row(id=n, group=n // 100) for n in range(300)])
        groups = Row.find().select(Row.group).distinct()
        server.call("DEBUG", "SET-ACTIVE-EXPIRE", 0)
        server.call("CONFIG", "RESETSTAT")
        with db.client() as client:
            assert sorted(group for (group,) in groups.all()) == [0, 1, 2]
            assert "cmdstat_exists" not in client.info("commandstats")  # only each group's first row is looked at

            # A group loses its later rows, another its first row, and then the first group its only row.
            for expired, left in ((range(1, 100), [0, 1, 2]), ([100], [0, 1, 2]), ([0], [1, 2])):
                for n in expired:
                    client.pexpire(Row.make_primary_key(n), 1)
                time.sleep(0.01)
                assert ids(Group.find(exists(Row, Row.group == Group.id))) == left
                assert sorted(group for (group,) in groups.all()) == left


def test_result_caps_and_a_short_timeout():
    count = 200_000 if os.environ.get("RLJ_TEST_LONG") else 10_050
    with servers.start("modules", search_arguments=["TIMEOUT", "1"]) as server, rlj_om.connected(server.url):
        db = Database(server.url, server, False, 1)
        Base = db.base()
        Row = model(db, Base, group=(int, Field(index=True)), tag=(str, Field(index=True)))
        Group = model(db, Base, "Group")
        Group.add([Group(id=n) for n in range(40)])
        put(db, Row, *({"id": n, "group": 1, "tag": "a"} for n in range(count)))

        for conditions in (
            [],
            [Row.group == 1],
            [Row.tag == "a"],
            [Row.tag.startswith("a")],
            [Row.tag == "a", Row.group > 0],
        ):
            assert Row.find(*conditions).count() == count
        assert Group.find().join(Row, Row.group == Group.id).count() == count
        assert ids(Row.find().sort_by("-id").limit(2).offset(10_000)) == [count - 10_001, count - 10_002]
        assert Row.find(Row.tag == "a").update(use_transaction=count < 20_000, group=2) == count
        assert Row.find(Row.group == 2).delete(use_transaction=count < 20_000) == count
