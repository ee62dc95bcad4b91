"""A dump is one instant, and restores whole, anywhere, or not at all."""

import asyncio
import bz2
import gzip
import io
import itertools
import json
import time
import zlib
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID, uuid4

import pydantic
import pytest

import rlj_om
from rlj_om import EmbeddedJsonModel, Field, ForeignKeyError, Rollup, SchemaError, ServerError, UniqueError, bulk
from rlj_om.bulk import backups
from rlj_om.maintenance.backup import presorting
from tests.support.maintenance import Stopped, at_step, dump, model, prefix_of, put_json, record_of, stepwise, stop


class Part(EmbeddedJsonModel):
    made: datetime
    cost: Decimal = Field(index=True)


def shop(Base, count=1):
    class Client(Base, index=True):
        id: int = Field(primary_key=True, auto=True)

        class Meta:
            partitions = count

    class Order(Base, index=True):
        id: int = Field(primary_key=True)
        clientid: int = Field(foreign_key=Client.id)
        total: Decimal = Field(index=True)
        day: date = Field(default=date(1900, 1, 2), index=True)
        raw: bytes = b"\0\xff"
        ratio: float = 0.15838287025480557
        note: str = "a\nb\u2028"
        parts: list[Part] = []

        class Meta:
            partitions = count
            partition_by = "clientid"
            unique_together = [("clientid", "total")]
            rollups = [Rollup(by="clientid", sum="total")]

    return Client, Order


def filled(Base, count=1, orders=8):
    Client, Order = shop(Base, count)
    Client.add([Client(id=n) for n in range(1, 5)])
    parts = [Part(made=datetime(2020, 1, 1, 9, tzinfo=timezone(timedelta(hours=8))), cost="12345678901234567.80")]
    Order.add([Order(id=n, clientid=n % 4 + 1, total=f"{n}.90", parts=parts) for n in range(orders)])
    return Client, Order


def contents(*models):
    return [[str(row.model_dump()) for row in each.find().sort_by("id")] for each in models]


def dumped(*models):
    bulk.dump(file := io.BytesIO(), *models)
    return file.getvalue()


def restored(data, *models, **options):
    return bulk.restore(io.BytesIO(data), *models, **options)


@pytest.mark.parametrize("source", ["search", "buckets"])
def test_every_value_deadline_and_sequence_arrives_on_any_server(place, shared_server, source):
    with rlj_om.connected(shared_server("modules").url, source):
        Client, Order = filled(place.base(), count=2)
        Client.delete(Client().save().id)
        Order.get(1).expire(600)
        Order(id=50, clientid=1, total=50).save(ttl=0.05)
        data = dumped(Client, Order)
        time.sleep(0.05)
        before = contents(Client, Order)
    Client, Order = shop(place.base(), place.partitions)
    assert restored(data, Order, Client) == {"Client": 4, "Order": 8}
    assert contents(Client, Order) == before
    assert 500 < Order.get(1).ttl() <= 600 and Order.get(2).ttl() is None
    assert Client().save().id > 5
    assert rlj_om.check(Client, Order) == rlj_om.migrate(Client, Order) == []
    assert Order.find(Order.day < date(1901, 1, 1), Order.parts.cost > 5).count() == 8
    with pytest.raises(ForeignKeyError):
        Client.delete(1)
    with pytest.raises(UniqueError):
        Order(id=9, clientid=1, total="0.90").save()


@pytest.mark.parametrize(("source", "target"), [("search", "buckets"), ("buckets", "search")])
def test_fields_that_the_models_lack_are_kept_with_their_types(modules, source, target):
    fields = {"born": (date, ...), "rent": (Decimal, ...)}
    with rlj_om.connected(modules.url, source):
        Base = modules.base()
        row = model(Base, **fields)(id=1, born=date(1960, 1, 2), rent=Decimal("19.90")).save()
        data = dumped(model(Base))
    with rlj_om.connected(modules.url, target):
        Base = modules.base()
        restored(data, model(Base))
        New = model(Base, **fields)
        assert repr(New.get(1)) == repr(row) and record_of(modules, New)["backend"] == target


def test_a_dump_from_before_a_change_of_model_restores_and_then_migrates(lone):
    Old = model(lone.base(), town=(str, Field(unique=True)), code=(int, Field(index=True)))
    Old(id=1, town="Oslo", code=150).save()
    New = model(lone.base(), city=(str, Field(unique=True, was="town")), code=(str, Field(index=True)))
    restored(dumped(Old), New)
    for _ in range(2):
        assert New.find(New.city == "Oslo", New.code == "150").count() == 1
        rlj_om.migrate(New, drop=True)
    with pytest.raises(UniqueError):
        New(id=2, city="Oslo", code="").save()
    assert rlj_om.check(New) == []


@pytest.mark.parametrize(("source", "target"), [("search", "search"), ("search", "buckets"), ("buckets", "search")])
def test_constraints_on_changed_fields_hold_between_restore_and_migrate(modules, source, target):
    def version(name, was, kind):
        Base = modules.base()
        Team = model(Base, "Team")
        reference = Field(foreign_key=Team.id, on_delete="cascade", was=was)
        return Team, model(Base, code=(kind, Field(unique=True)), **{name: (int, reference)})

    with rlj_om.connected(modules.url, source):
        Team, Old = version("club", None, int)
        Team.add([Team(id=n) for n in range(3)])
        Old.add([Old(id=n, club=n, code=n) for n in range(3)])
        data = dumped(Team, Old)
    with rlj_om.connected(modules.url, target):
        Team, New = version("team", "club", float)
        restored(data, Team, New)
        Team.delete(0)
        assert [row.id for row in New.find().sort_by("id")] == [1, 2]
        assert {rule["kind"] for rule in record_of(modules, New)["rules"]} == {"unique", "foreign_key"}
        rlj_om.migrate(New)
        Team.delete(1)
        with pytest.raises(UniqueError):
            New(id=5, team=2, code=2).save()
        assert New.find().count() == 1
        assert rlj_om.check(Team, New) == rlj_om.migrate(Team, New, drop=True) == []


def test_a_restored_constraint_holds_for_an_older_type_that_has_another_kind_of_index(lone):
    Old = model(lone.base(), code=(bytes, Field(unique=True)))
    Old(id=1, code=b"ab").save()
    Base = lone.base()
    New, Older = (model(Base, code=(kind, Field(unique=True))) for kind in (str, bytes))
    restored(dumped(Old), New)
    with pytest.raises(UniqueError):
        Older(id=2, code=b"ab").save()
    rlj_om.rewrite(New, lambda old: {**old, "code": old["code"].decode()}, drop=True)
    assert New.find(New.code == "ab").count() == 1 and rlj_om.check(New) == []


def test_a_table_that_was_never_used_is_dumped_as_empty(lone):
    data = dumped(*shop(lone.base()))
    assert lone.keys() == []
    assert restored(data, *shop(lone.base()), partial=True) == {"Client": 0, "Order": 0}


def test_rows_from_redis_om_keep_their_time_to_live(modules):
    Thing = model(modules.base(), name=(str, Field(index=True)))
    put_json(modules, Thing, 1, {"id": 1, "name": "theirs"})
    modules.server.call("EXPIRE", prefix_of(Thing) + "1", 600)
    Copy = model(modules.base(), name=(str, Field(index=True)))
    restored(dumped(Thing), Copy)
    assert 500 < Copy.find(Copy.name.startswith("th")).first().ttl() <= 600


@pytest.mark.parametrize("target", ["search", "buckets"])
def test_a_row_from_redis_om_that_lacks_fields_is_restored_with_no_value_made_up(modules, target):
    def version(size):
        return model(modules.base(), token=(UUID, Field(default_factory=uuid4)), size=(int, Field(size, index=True)))

    Old = version(5)
    Old(id=1).save()
    put_json(modules, Old, 2, {"id": 2})
    data = dumped(Old)
    with rlj_om.connected(modules.url, target):
        restored(data, New := version(6))
        assert "give the older rows their token" in rlj_om.status(New)[0].steps
        rlj_om.migrate(New)
        assert New.get(2) == New.get(2) and New.find(New.size == 5).count() == 2 and rlj_om.check(New) == []


def test_a_dump_is_one_instant_whatever_is_written_meanwhile(lone):
    Client, Order = filled(lone.base(), count=3, orders=60)
    before, numbers, file = contents(Client, Order), itertools.count(), io.BytesIO()

    def write():
        n = next(numbers)
        Client(id=100 + n).save()
        Order(id=n * 7 % 70, clientid=100 + n, total=1).save()
        Order.delete((n * 7 + 31) % 70)

    started = []
    op = backups._dump(file, (Client, Order), lambda *_: started.append(True))
    stepwise(op, lambda: started and write(), writes_only=False)
    assert contents(Client, Order) != before
    copies = shop(lone.base())
    restored(file.getvalue(), *copies)
    assert contents(*copies) == before


def test_a_dump_starts_over_when_a_table_is_migrated_meanwhile(lone, tmp_path):
    Base = lone.base()
    Plain, Indexed = (model(Base, size=(int, Field(index=index))) for index in (False, True))
    Plain.add([Plain(id=n, size=n) for n in range(200)])
    between = at_step(1, lambda: rlj_om.migrate(Indexed))
    assert bulk.dump(tmp_path / "a", Plain, progress=lambda *_: between()) == {"Thing": 200}
    assert asyncio.run(bulk.arestore(tmp_path / "a", model(lone.base(), size=(int, ...)))) == {"Thing": 200}


def is_damaged(content):
    """Some bits mean nothing: padding, or a choice between two copies of the same text."""
    with suppress(OSError, EOFError, zlib.error):
        return not gzip.decompress(content)
    return True


def test_a_cut_or_damaged_file_writes_nothing(lone):
    data = dumped(*filled(lone.base()))
    lines = gzip.decompress(data).splitlines(keepends=True)
    later = json.dumps(json.loads(lines[0]) | {"rlj_dump": 3}, separators=(",", ":")).encode() + b"\n"
    models, before = shop(lone.base()), dump(lone)
    bad = [(data[:size], "cut short|not a file") for size in (0, 1, 5, 40, len(data) // 2, len(data) - 1)]
    flipped = [data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in range(20, len(data), 37)]
    bad += [(content, "damaged|not a file|cut") for content in flipped if is_damaged(content)]
    bad += [(gzip.compress(b"".join(lines[:n] + lines[n + 1 :])), "damaged|cut short") for n in range(1, len(lines))]
    bad += [(b"".join(lines), "not a file .* has been unpacked"), (gzip.compress(data), "packed twice")]
    bad += [(bz2.compress(data), "bzip2"), (b"", "is empty"), (b"id\n1\n", "rlj load")]
    bad += [(gzip.compress(b"\xef\xbb\xbf" + b"".join(lines)), "byte-order mark")]
    bad += [(data + data, "goes on"), (gzip.compress(later), "later version")]
    for content, message in bad:
        with pytest.raises(bulk.FileError, match=message):
            restored(content, *models)
    assert dump(lone) == before


def test_a_table_with_rows_or_without_a_model_stops_the_whole_restore(lone):
    data = dumped(*filled(lone.base()))
    Client, Order = shop(lone.base())
    Client(id=9).save()
    before = dump(lone)
    with pytest.raises(SchemaError, match="Client already has rows"):
        restored(data, Order, Client)
    with pytest.raises(SchemaError, match=r"has Order, from .* no such model"):
        restored(data, Client)
    assert dump(lone) == before
    with pytest.raises(ForeignKeyError, match="8 stored rows break"):
        restored(data, Order, partial=True)
    assert Order.find().count() == 8


def test_a_restore_that_is_stopped_shows_no_half_table_and_can_be_run_again(lone):
    source = filled(lone.base())
    data, before = dumped(*source), contents(*source)
    for step in itertools.count(1, 2):
        models, between = shop(lone.base()), at_step(step, stop)
        with suppress(Stopped):
            stepwise(backups._restore(io.BytesIO(data), models, False, None), between)
        if not between.reached:
            break
        for each, rows in zip(models, before, strict=True):
            with suppress(SchemaError):
                assert contents(each) in ([rows], [[]])
        with suppress(SchemaError):  # after its last step it is done, and the tables have rows
            restored(data, *models)
        assert contents(*models) == before and rlj_om.check(*models) == []
    assert step > 6


def test_a_restore_that_fills_the_server_leaves_nothing(database):
    db = database("redis8")
    data = dumped(*filled(db.base()))
    models = shop(db.base())
    with pytest.raises(ServerError, match="out of memory"):
        restored(data, *models, progress=lambda *_: db.server.call("CONFIG", "SET", "maxmemory", 1))
    assert [table.exists for table in rlj_om.status(*models)] == [False, False]


@pytest.mark.parametrize("run", [7, 150, 100_000])
def test_every_index_entry_is_restored_however_it_is_held_back(place, monkeypatch, run):
    monkeypatch.setattr(presorting, "_LONGEST_RUN", run)
    Client, Order = filled(place.base(), place.partitions, orders=450)
    before, data = contents(Client, Order), dumped(Client, Order)
    rlj_om.drop(Client, Order)
    restored(data, Client, Order)
    assert (contents(Client, Order), rlj_om.check(Client, Order)) == (before, [])


def test_an_orphan_in_a_dump_from_several_slots_is_reported(shared_server, lone):
    cluster = shared_server("cluster")
    with rlj_om.connected(cluster.url):
        header, *lines = gzip.decompress(dumped(*filled(lone.base(), count=3))).splitlines(keepends=True)
    moved = [line.replace(b'"clientid":4', b'"clientid":5') for line in lines]  # as if its slot were read later
    with pytest.raises(ForeignKeyError, match="Client 5"):
        restored(gzip.compress(b"".join([header, *moved])), *shop(lone.base()))


def test_a_new_dump_is_for_its_owner_alone(lone, tmp_path):
    Thing, path = model(lone.base()), tmp_path / "all.rlj"
    bulk.dump(path, Thing)
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o640)
    bulk.dump(path, Thing)
    assert path.stat().st_mode & 0o777 == 0o640


def dumped_and_dropped(Thing, **values):
    backup = io.BytesIO()
    Thing.create(id=1, **values)
    bulk.dump(backup, Thing)
    rlj_om.drop(Thing)
    return backup.getvalue()


@pytest.mark.parametrize(
    ("fields", "read"),
    [
        ({"penalty": (int, Field(0, was="fine"))}, {"penalty": 7}),
        ({"fine": (int, 0), "penalty": (int, 0)}, {"fine": 7, "penalty": 0}),
        ({}, {}),
    ],
    ids=["renamed with was", "added", "removed"],
)
def test_a_model_that_has_changed_in_one_way_is_restored(db, fields, read):
    Base = db.base()
    backup, New = dumped_and_dropped(model(Base, fine=(int, 0)), fine=7), model(Base, **fields)
    bulk.restore(io.BytesIO(backup), New)
    assert New.get(1).model_dump(include=set(fields)) == read


def test_a_restore_refuses_what_may_be_a_renaming_that_the_model_no_longer_declares(db):
    Base = db.base()
    backup, New = dumped_and_dropped(model(Base, fine=(int, 0)), fine=7), model(Base, penalty=(int, 0))
    for removed in ([], ["Thing.other"]):
        with pytest.raises(SchemaError, match=r"lacks penalty.*was=.*removed=\['Thing.fine'\]"):
            bulk.restore(io.BytesIO(backup), New, removed=removed)
    assert db.keys() == []
    bulk.restore(io.BytesIO(backup), New, removed=["Thing.fine"])
    assert New.get(1).penalty == 0
    rlj_om.rewrite(New, lambda old: {"id": old["id"], "penalty": old["fine"]})
    assert New.get(1).penalty == 7


def test_so_it_does_inside_a_dict(lone):
    def version(name):
        return model(Base, parts=(dict[str, pydantic.create_model("Fee", **{name: (int, 0)})], ...))

    Base = lone.base()
    backup = dumped_and_dropped(version("fine"), parts={"k": {"fine": 7}})
    with pytest.raises(SchemaError, match=r"removed=\['Thing.parts.Fee.fine'\]"):
        bulk.restore(io.BytesIO(backup), version("penalty"))
    assert bulk.restore(io.BytesIO(backup), version("penalty"), removed=["Thing.parts.Fee.fine"]) == {"Thing": 1}


def test_a_field_that_was_removed_before_the_dump_is_not_taken_for_a_renamed_one(lone):
    Base = lone.base()
    model(Base, fine=(int, 0)).create(id=2, fine=7)
    rlj_om.migrate(model(Base))
    assert bulk.restore(io.BytesIO(dumped_and_dropped(model(Base))), model(Base, penalty=(int, 0))) == {"Thing": 2}
