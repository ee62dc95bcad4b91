"""Tables and dumps that rlj-om 0.2.0 wrote open whole. If a test here fails, users' data would be misread."""

import json
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID, uuid4

import pytest

import rlj_om
from rlj_om import Field, ForeignKeyError, GeoFilter, IntegrityError, JsonModel, SchemaError, UniqueError, bulk, func
from tests.maintenance.format_2.shop import CENTURY, State, declare, in_cents, rows
from tests.support.accounts import elsewhere
from tests.support.maintenance import model, record_of

FOLDER = Path(__file__).parent / "format_2"
PLACES = {"search": ("modules", 1), "buckets": ("redis7", 1), "partitions": ("redis7", 2)}
STOCK_SETTINGS = {"global_key_prefix": "shop", "model_key_prefix": "stock", "composite_key": ("store", "item")}
NEW_IN_FORMAT_3 = {"domain", "checking", "restricted", "replaces_none", "required"}


def opened(database, name):
    kind, partitions = PLACES[name]
    db = database(kind)
    for line in (FOLDER / f"{name}.jsonl").read_text("utf-8").splitlines():
        db.server.call(*json.loads(line))
    return db, declare(partitions)


def assert_is_whole(shop):
    Client, Order, Stock, Visit, expected = shop.Client, shop.Order, shop.Stock, shop.Visit, rows(shop)
    clients, orders = expected[Client], expected[Order]
    assert rlj_om.check(*expected) == []
    for each in (Client, Order, Stock, Visit):
        assert each.find().sort_by("pk").all() == expected[each]
    assert [str(value) for value in (Order.get(1).total, Visit.get(1).paid)] == ["19.90", "1.50"]
    lifetimes = (Order.get(20).ttl(), Visit.get(2).ttl(), Visit.get(1).field_ttl("code"))
    assert all(seconds > CENTURY / 2 for seconds in lifetimes)

    near = GeoFilter(longitude=37.62, latitude=55.75, radius=1, unit="km")
    words = (Client.about % "dress", Client.about % "café")
    for test in (*words, Client.name.startswith("МА"), Client.at == near, Client.address.town == "Москва"):
        assert Client.find(test).all() == clients[:1]
    assert Client.find(Client.tags == "x").join(Order).count() == 2
    latest = Order.find(Order.state == State.NEW).sort_by("-made").limit(1)
    assert latest.all() == orders[1:2] and "state, -made" in latest.explain()
    totals = Order.find().group_by(Order.state).select(Order.state, func.sum(Order.total))
    assert dict(totals.all()) == {State.NEW: Decimal("20.00"), State.PAID: -5} and "rollup" in totals.explain()
    assert Stock.get(("a:b", 1)) == Stock.find(Stock.left > 0).one() and Visit.find(Visit.page == "/").one().id == 1

    with pytest.raises(ForeignKeyError):
        Client.delete("a")
    with pytest.raises(UniqueError):
        Order(**orders[0].model_dump() | {"id": 3, "first": "11.0.0.0", "last": "11.0.0.0"}).save()
    if Order.Meta.no_overlap:
        with pytest.raises(IntegrityError, match="overlap"):
            Order(**orders[0].model_dump() | {"id": 3, "due": "2021-01-01"}).save()
    assert Visit(page="/new").save().id == 3
    Order.get(2).update(state=State.PAID)
    assert dict(totals.all()) == {State.NEW: Decimal("19.90"), State.PAID: Decimal("-4.90")}
    assert [each.find().delete() for each in (Order, Client, Stock, Visit)] == [3, 2, 2, 3]
    assert rlj_om.check(*expected) == []


@pytest.mark.parametrize("migrated", [False, True])
@pytest.mark.parametrize("name", PLACES)
def test_the_stored_tables_are_read_and_written(database, name, migrated):
    db, shop = opened(database, name)
    models = (shop.Client, shop.Order, shop.Stock, shop.Visit)
    if migrated:
        assert "Order: raise the table to format 3" in rlj_om.migrate(*models, drop=True)
    assert rlj_om.migrate(*models) == []
    assert_is_whole(shop)
    assert {record_of(db, each)["format"] for each in models} == {3 if migrated else 2}


@pytest.mark.parametrize("migrated", [False, True])
@pytest.mark.parametrize(("name", "kind"), [("search", "redis7"), ("buckets", "redis7"), ("partitions", "modules")])
def test_a_dump_restores(database, name, kind, migrated):
    database(kind)
    shop = declare(1)
    models = list(vars(shop).values())
    assert sum(bulk.restore(FOLDER / f"{name}.rlj", *models).values()) == 39
    if migrated:
        rlj_om.migrate(*models, drop=True)
        assert rlj_om.migrate(*models) == []
    assert shop.Price.find().sort_by("id").all() == rows(shop)[shop.Price]
    assert_is_whole(shop)


@pytest.mark.parametrize("name", ["search", "buckets"])
def test_a_migration_replaces_the_word_index_while_it_is_in_use(database, name):
    db, shop = opened(database, name)
    hits, steps = shop.Client.find().search("cafe").limit(5), []

    def write_and_search(*_):
        steps.append(elsewhere(lambda: shop.Client.get("a").update(about=f"At the café, word{len(steps)}")))
        assert [client.id for client in elsewhere(hits.all)] == ["a"]

    write_and_search()
    rlj_om.migrate(shop.Client, drop=True, progress=write_and_search)
    forms = [index["form"] for index in record_of(db, shop.Client)["indexes"]]
    assert len(steps) > 1 and "text" in forms and "words" not in forms and "text index" in hits.explain()
    assert shop.Client.find().search(f"cafe word{len(steps) - 1}").count() == 1
    assert rlj_om.check(shop.Client) == []


@pytest.mark.parametrize("name", ["search", "buckets"])
def test_a_rewrite_that_was_stopped_goes_on(database, name):
    _, shop = opened(database, name)
    with pytest.raises(SchemaError, match="unfinished"):
        rlj_om.rewrite(shop.Price, dict)
    assert 0 < rlj_om.rewrite(shop.Price, in_cents) < 30 and rlj_om.rewrite(shop.Price, in_cents) == 0
    assert shop.Price.find(shop.Price.amount == 500).count() == 30 and rlj_om.migrate(shop.Price) == []


@pytest.mark.parametrize("name", ["search", "buckets"])
def test_a_table_keeps_its_format_until_a_migration_can_finish(database, name):
    db, _ = opened(database, name)

    def stock(**default):
        class Stock(JsonModel, index=True):
            store: str
            item: int
            left: int = Field(index=True, **default)
            note: str = ""

            class Meta:
                global_key_prefix, model_key_prefix, composite_key = "shop", "stock", ("store", "item")

        return Stock

    Required = stock()
    Required(store="d", item=3, left=1).save()
    with pytest.raises(SchemaError, match="does not fit the new model"):
        rlj_om.migrate(Required, drop=True)
    record = record_of(db, Required)
    assert record["format"] == 2 and all(NEW_IN_FORMAT_3.isdisjoint(field) for field in record["fields"])
    Defaulted = stock(default=0)
    rlj_om.migrate(Defaulted, drop=True)
    assert Defaulted.find(Defaulted.left == 0).one().store == "c"

    Bare = model(JsonModel, meta={"global_key_prefix": "shop", "model_key_prefix": "price"})
    assert "breaks running programs: they require amount" in " ".join(rlj_om.status(Bare)[0].steps)


@pytest.mark.parametrize("name", ["search", "buckets"])
def test_a_migration_shuts_the_older_version_out_only_if_asked(database, name):
    db, _ = opened(database, name)

    def stock(**settings):
        class Stock(JsonModel, index=True):
            store: str
            item: int
            count: int = Field(0, index=True, was="left")
            note: str = Field("", index=True, full_text_search=True)
            mark: UUID = Field(default_factory=uuid4)

            Meta = type("Meta", (), STOCK_SETTINGS | settings)

        return Stock

    Stock = stock()
    assert "Stock: move left to count" in rlj_om.migrate(Stock) and rlj_om.migrate(Stock) == rlj_om.check(Stock) == []
    Stock.find(Stock.count > 0).update(note="last ones")
    assert Stock.find().search("last").count() == 1
    record = record_of(db, Stock)
    assert record["format"] == 2 and all(NEW_IN_FORMAT_3.isdisjoint(field) for field in record["fields"])
    assert "text" not in [index["form"] for index in record["indexes"]]

    Followed = stock(feed=timedelta(days=1), exclusive=True)
    with pytest.raises(SchemaError, match=r"0\.2\.0 and earlier cannot use.*drop=True"):
        rlj_om.migrate(Followed)
    assert record_of(db, Stock) == record
    rlj_om.migrate(Followed, drop=True)
    assert record_of(db, Stock)["format"] == 3 and "text index" in Stock.find().search("last").explain()
