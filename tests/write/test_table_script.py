"""A table's own script keeps every index, and leaves all that is unusual to the general write."""

import asyncio
import random
from decimal import Decimal

import pytest

import rlj_om
from rlj_om import Field, SchemaError, ServerError, UniqueError, func
from rlj_om.scripts import generated
from rlj_om.wire import server as wire_server
from rlj_om.write import batches
from tests.support.written_sales import ROWS, sales


def test_inserts_and_edits_keep_every_index_without_the_general_script(each_backend, monkeypatch):
    Shop, Sale = sales(each_backend.base(), prepared=True)
    Sale(id=0).save()
    draw, fields = random.Random(1), [item for row in [*ROWS, {"shopid": "c"}] for item in row.items()]
    fields = [(name, value) for name, value in fields if name != "code"]
    with monkeypatch.context() as patch:
        patch.delattr(batches, "write_many_rows")
        rows = [Sale(id=number, **row).save() for number, row in enumerate(ROWS, 1)]
        rows.append(Sale.create(id=9))
        for step in range(150):
            row = draw.choice(rows)
            for name, value in draw.sample(fields, 2):
                setattr(row, name, value if draw.random() < 0.7 else Sale.model_fields[name].default)
            row.code = draw.choice([row.code, f"c{step}"])
            row.save()
    assert Sale.find(Sale.id > 0).sort_by("id").all() == rows
    assert rlj_om.check(Shop, Sale) == []
    with pytest.raises(UniqueError, match="There is a Sale 9"):
        Sale.create(id=9)
    rows[0].code = rows[1].code.upper()
    with pytest.raises(UniqueError):
        rows[0].save()


def test_a_row_whose_key_was_changed_is_a_new_row(lone_shop):
    Order = lone_shop.Order
    order = Order(id=1, hits=5).save()
    order.id = 2
    order.save()
    assert [(row.id, row.hits) for row in Order.find().sort_by("id")] == [(1, 5), (2, 5)]
    assert rlj_om.check(Order) == []


@pytest.mark.parametrize("digits", [3, 13, 14, 15, 17])
def test_sums_are_exact_on_both_sides_of_what_a_double_holds(each_backend, digits):
    _, Sale = sales(each_backend.base(), prepared=True)
    draw, totals = random.Random(digits), {}
    for _ in range(25):
        key, total = (
            draw.randrange(3),
            Decimal(draw.randrange(-(10**digits), 10**digits)).scaleb(-draw.choice([0, 2, 9])),
        )
        totals[key] = -totals[0] if totals.get(0) and key == 1 else total
        Sale(id=key, total=totals[key]).save()
        assert Sale.find().select(func.sum(Sale.total)).all() == [(sum(totals.values()),)]
    assert rlj_om.check(Sale) == []


def test_one_of_many_saves_looks_at_the_eviction_policy(own_server, own_shop, monkeypatch):
    Client = own_shop.Client
    monkeypatch.setattr(wire_server, "_EVICTION_CHECK_SECONDS", 0)
    Client(id=0).save()
    monkeypatch.setattr(wire_server, "_EVICTION_CHECK_SECONDS", 600)
    own_server.call("CONFIG", "RESETSTAT")

    async def save_many():
        await asyncio.gather(*(Client(id=number).asave() for number in range(1, 50)))

    asyncio.run(save_many())
    with own_server.client() as client:
        assert 1 <= client.info("commandstats")["cmdstat_info"]["calls"] < 5


def test_saves_stay_refused_once_eviction_is_noticed(own_server, own_shop, monkeypatch):
    Client = own_shop.Client
    monkeypatch.setattr(wire_server, "_EVICTION_CHECK_SECONDS", 0)
    Client(id=0).save()
    monkeypatch.setattr(wire_server, "_EVICTION_CHECK_SECONDS", 600)
    own_server.call("CONFIG", "SET", "maxmemory", "100mb", "maxmemory-policy", "allkeys-lru")
    for number in (1, 2):
        with pytest.raises(ServerError, match="allkeys-lru"):
            Client(id=number).save()


def command_calls(server):
    with server.client() as client:
        return {name.removeprefix("cmdstat_"): stats["calls"] for name, stats in client.info("commandstats").items()}


def test_a_table_with_more_indexes_than_its_script_names(each_backend, monkeypatch):
    names = [f"поле_{number}" for number in range(generated.MOST_SORTED_SETS + 6)]
    fields = {name: Field(default=0, index=True) for name in names}
    fields |= {"id": Field(primary_key=True), "code": Field(unique=True)}
    Wide = type("Wide", (each_backend.base(),), {"__annotations__": dict.fromkeys(fields, int), **fields})
    Wide(id=0, code=0).save()
    monkeypatch.delattr(batches, "write_many_rows")
    Wide(id=1, code=1).save().update(**dict.fromkeys(names, 7))
    assert Wide.delete(0) == 1
    monkeypatch.undo()
    assert Wide.find(getattr(Wide, names[-1]) == 7).count() == Wide.find().count() == 1
    assert rlj_om.check(Wide) == []


def test_tenants_share_a_script(own_server, own_shop):
    def write_as(tenant):
        with rlj_om.using(prefix=tenant):
            own_shop.Client(id=len(tenant), email=f"{tenant}@example.com").save()
        with own_server.client() as client:
            return client.info("memory")["number_of_cached_scripts"]

    assert write_as("one") == write_as("another") == write_as("third")


def test_a_get_runs_no_script(own_server, own_shop, monkeypatch):
    Client = own_shop.Client
    monkeypatch.setattr(wire_server, "_EVICTION_CHECK_SECONDS", 600)
    row = Client(id=1).save()
    own_server.call("CONFIG", "RESETSTAT")
    with rlj_om.trace() as calls:
        assert Client.get(1) == asyncio.run(Client.aget(1)) == row
        with pytest.raises(rlj_om.NotFoundError):
            Client.get(2)
    assert [call.round_trips for call in calls] == [1, 1, 1]
    assert not [name for name in command_calls(own_server) if "eval" in name]


@pytest.mark.parametrize("write", ["insert", "edit", "delete", "group"])
def test_entries_are_put_back_whichever_key_refuses(each_backend, write):
    Shop, Sale = sales(each_backend.base())
    Sale.add([Sale(id=1, **ROWS[4]), Sale(id=2, **ROWS[1])])

    async def inserts():
        outcomes = await asyncio.gather(
            *(Sale(id=n, tags=["c", "d"]).asave() for n in range(3, 9)), return_exceptions=True
        )
        assert {type(outcome) for outcome in outcomes} == {SchemaError}
        raise outcomes[0]

    attempt = {
        "insert": Sale(id=3, tags=["c", "d"]).save,
        "edit": Sale(id=1, **ROWS[2], tags=["b", "c"], state="a/b").save,
        "delete": lambda: Sale.delete(1),
        "group": lambda: asyncio.run(inserts()),
    }[write]
    with each_backend.client() as client:

        def entries():
            return {key: client.zrange(key, 0, -1) for key in sets}

        names = each_backend.keys()
        sets = [key for key in names if ".Sale:" in key and client.type(key) == b"zset"]
        in_every_write = [key for key in sets if key.rpartition(":")[2].startswith(("total_", "weight_", "tags_"))]
        before = entries()
        assert len(in_every_write) >= 2
        for key in [*in_every_write, Sale.make_key("rlj:log")]:
            client.rename(key, aside := f"{each_backend.prefix}:aside")
            client.sadd(key, "in the way")
            with pytest.raises(SchemaError, match="wrong type"):
                attempt()
            client.rename(aside, key)
            assert entries() == before
    assert rlj_om.check(Shop, Sale) == []
