"""A lookup with many matches holds no RediSearch cursor, and loses no row when the index changes between pages."""

import json

import pytest

import rlj_om
from rlj_om import Field
from tests.support.busy_shop import open_cursors

ROWS = 2600  # more than a lookup lists in one script


@pytest.fixture
def Item(search_db, monkeypatch):
    monkeypatch.setattr("rlj_om.read.snapshot.BUDGET", 1000)

    class Item(search_db.base(), index=True):
        id: int = Field(primary_key=True)
        size: int = Field(index=True)
        owner: int = Field(default=5, index=True)
        colour: str = Field(default="red", index=True)

    Item.add([Item(id=n, size=n, owner=n % 30 * 10) for n in range(ROWS)])
    return Item


def store_as_redis_om(db, model, ids, **fields):
    with db.client() as client, client.pipeline(transaction=False) as pipeline:
        for n in ids:
            row = {"id": n, "size": n, "owner": 0, "colour": "red", **fields}
            pipeline.execute_command("JSON.SET", model.make_primary_key(n), "$", json.dumps(row))
        pipeline.execute()


def collect_garbage(db):
    for name in db.server.call("FT._LIST"):
        if name.startswith(f"{db.prefix}:"):
            debug = "_FT.DEBUG" if db.server.call("COMMAND", "INFO", "_FT.DEBUG")[0] else "FT.DEBUG"  # as in Redis 8
            db.server.call(debug, "GC_FORCEINVOKE", name)


FILTERS = {
    "range": lambda Item: Item.size >= 0,
    "many numbers": lambda Item: Item.owner << list(range(0, 300, 10)),
    "text": lambda Item: Item.colour == "red",
}


@pytest.mark.parametrize("name", ["range", "many numbers"])
def test_inserts_that_split_a_numeric_range(search_db, Item, name):
    ids, new = [], 10_000
    for item in Item.find(FILTERS[name](Item)).stream():
        ids.append(item.id)
        if len(ids) % 500 == 1:  # often enough that starting again is not enough
            Item.add([Item(id=n, size=n, owner=n) for n in range(new, new + 600)])
            new += 600
    assert sorted(ids) == list(range(ROWS))
    assert open_cursors(search_db) == 0


@pytest.mark.parametrize("name", FILTERS)
def test_garbage_collection(search_db, Item, name):
    Item.find(Item.id < 150).delete()
    stream = Item.find(FILTERS[name](Item)).stream()
    first = next(stream)
    collect_garbage(search_db)
    assert sorted(item.id for item in [first, *stream]) == list(range(150, ROWS))
    assert open_cursors(search_db) == 0


def test_garbage_collection_among_rows_from_redis_om(search_db, Item):
    store_as_redis_om(search_db, Item, range(5000, 7000), colour="blue")
    search_db.server.call("DEL", *(Item.make_primary_key(n) for n in range(5000, 6000)))
    stream = Item.find(Item.colour.startswith("bl")).stream()
    first = next(stream)
    collect_garbage(search_db)
    assert sorted(item.id for item in [first, *stream]) == list(range(6000, 7000))


def test_a_prefix_is_no_pattern_where_keys_are_scanned(search_db, small_pages):
    """A read scans in Lua, and a migration in Python."""

    class Item(search_db.base(), index=True):
        id: int = Field(primary_key=True)
        size: int = Field(index=True)

        class Meta:
            model_key_prefix = "[a]\\b*?"

    store_as_redis_om(search_db, Item, range(300))
    for _ in range(2):
        assert sorted(item.id for item in Item.find(Item.size >= 0)) == list(range(300))
        rlj_om.migrate(Item)
    assert "_rlj" in json.loads(search_db.server.call("JSON.GET", Item.make_primary_key(0)))


def test_rows_that_redis_om_rewrites_appear_at_most_once(search_db, Item):
    class Owner(search_db.base(), index=True):
        id: int = Field(primary_key=True)

    Owner.add([Owner(id=n) for n in range(300)])
    for query in (Item.find().select(Item.id), Owner.find().join(Item, Item.owner == Owner.id).select(Item.id)):
        ids = []
        for (found,) in query.stream():
            ids.append(found)
            if len(ids) == 100:  # rows that were given go to the end of the index, and to the last owner
                store_as_redis_om(search_db, Item, ids, owner=290)
        assert sorted(ids) == list(range(ROWS))


def test_wide_lookups_of_every_kind(search_db, small_pages):
    class Owner(search_db.base(), index=True):
        id: int = Field(primary_key=True)

    class Thing(Owner.__base__, index=True):
        id: int = Field(primary_key=True)
        owner: int = Field(foreign_key="Owner.id")
        size: int = Field(index=True)
        weight: float = Field(index=True)
        name: str = Field(index=True)
        sold: bool = Field(index=True)
        tags: list[str] = Field(index=True)

    def row(n):
        name = ("a", "a\0b", "ab")[n % 3]
        return {"id": n, "owner": n % 2 * (n % 9), "size": n % 2, "weight": n / 8, "name": name, "sold": n % 2 == 0}

    rows = [{**row(n), "tags": ["x", f"t{n % 2}"]} for n in range(1500)]
    Owner.add([Owner(id=n) for n in range(9)])
    Thing.add([Thing(**values) for values in rows[:900]])
    with search_db.client() as client, client.pipeline(transaction=False) as pipeline:
        for values in rows[900:]:  # as redis-om would
            pipeline.execute_command("JSON.SET", Thing.make_primary_key(values["id"]), "$", json.dumps(values))
        pipeline.execute()
    for condition, holds in [
        (Thing.id >= 0, lambda r: True),
        (Thing.owner == 0, lambda r: r["owner"] == 0),
        (Thing.owner << list(range(8)), lambda r: r["owner"] < 8),
        (Thing.size == 1, lambda r: r["size"] == 1),
        (Thing.weight > 20, lambda r: r["weight"] > 20),
        (Thing.name == "a", lambda r: r["name"] == "a"),
        (Thing.name << ["a\0b", "ab"], lambda r: r["name"] != "a"),
        (Thing.sold == True, lambda r: r["sold"]),
        (Thing.tags == "t1", lambda r: "t1" in r["tags"]),
    ]:
        assert sorted(thing.id for thing in Thing.find(condition).stream()) == [r["id"] for r in rows if holds(r)]
    assert sorted(thing.id for _, thing in Owner.find().join(Thing).all()) == list(range(1500))


def test_reads_and_writes_need_no_free_cursor(search_db, Item):
    [name] = [name for name in search_db.server.call("FT._LIST") if name.startswith(f"{search_db.prefix}:")]
    with search_db.client(protocol=2) as other:
        held = [other.execute_command("FT.AGGREGATE", name, "*", "WITHCURSOR", "COUNT", 1)[1] for _ in range(128)]
        assert [item.id for item in Item.find(Item.size == 7)] == [7]
        assert len(Item.find(Item.colour == "red").all()) == ROWS
        assert Item.find(Item.size < 3).delete() == 3
        for cursor in held:
            other.execute_command("FT.CURSOR", "DEL", name, cursor)
