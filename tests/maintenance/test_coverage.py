"""Upkeep and backups cover every model and every tenant, and no table that is another's."""

import asyncio
import gzip
import io
import itertools
import json
import time
from abc import ABC
from contextlib import nullcontext, suppress
from decimal import Decimal
from functools import partial
from pathlib import Path

import pytest

import rlj_om
from rlj_om import EmbeddedJsonModel, Field, ForeignKeyError, JsonModel, SchemaError, ServerError, bulk, using
from rlj_om.api import registry
from rlj_om.bulk import backups
from tests.support.maintenance import (
    LONG,
    Stopped,
    at_step,
    dump,
    hash_base,
    model,
    prefix_of,
    record_of,
    stepwise,
    stop,
)

TENANTS = ["", "a*[1]", "acme"]


@pytest.fixture(autouse=True)
def no_other_models(monkeypatch):
    monkeypatch.setattr(registry, "_scopes", {})


def tenant(name):
    return using(prefix=name) if name else nullcontext()


def league(Base, partitions=1):
    Team = model(Base, "Team", {"partitions": partitions}, name=(str, ""))
    meta = {"partitions": partitions, "partition_by": "team"}
    return Team, model(Base, "Player", meta, team=(int, Field(foreign_key=Team.id)))


def filled(Team, Player, names=TENANTS):
    for name in names:
        with tenant(name):
            Team(id=1, name=name).save()
            Player(id=7, team=1).save()
    return Team, Player


def contents(Team, Player):
    found = {}
    for name in TENANTS:
        with tenant(name):
            found[name] = Team.find().join(Player).select(Team.name, Player.id).all()
    return found


WHOLE = {name: [(name, 7)] for name in TENANTS}


def dumped(*models):
    bulk.dump(file := io.BytesIO(), *models)
    return file.getvalue()


def restored(data, *models, **options):
    return bulk.restore(io.BytesIO(data), *models, **options)


def as_an_older_version_wrote_it(db, Model):
    record = record_of(db, Model)
    del record["tenant"]
    with db.client() as client:
        client.hset(prefix_of(Model) + "{rlj}" * db.cluster + "rlj:meta", "record", json.dumps(record))


def test_every_model_is_a_table_but_for_bases_that_were_never_used(lone, terminal):
    Base = lone.base()

    class Address(EmbeddedJsonModel):
        city: str = ""

    class Abstract(Base, ABC):
        class Meta:
            unique_together = [("a", "b")]

    class User(Base):
        address: Address = Address()

    class Admin(User): ...

    class Guest(Base): ...

    class Visitor(Guest): ...

    User().save()
    with using(prefix="acme"):
        Guest().save()
    own = [("", "User"), ("", "Admin"), ("", "Visitor")]
    assert [(table.tenant, table.model) for table in rlj_om.status()] == [*own, ("acme", "Guest")]
    assert rlj_om.stored_models() == [User, Admin, Guest, Visitor]
    assert rlj_om.migrate() == ["Admin: set up the table", "Visitor: set up the table"]
    counts = bulk.dump(file := io.BytesIO())
    assert (counts, counts.left_out) == ({"User": 1, "Admin": 0, "Visitor": 0, "Guest": 1}, [])
    lone.server.call("FLUSHALL")
    assert restored(file.getvalue()) == counts

    rlj = terminal(Base, Address, Abstract, User, Admin, Guest, Visitor)
    rlj("dump", "all.rlj")
    lone.server.call("FLUSHALL")
    assert rlj("restore", "all.rlj") == "Restored 2 rows of 4 tables (with 1 tenant).\n"
    assert len(rlj("--tenant", "acme", "export", "guest").splitlines()) == 2
    assert rlj_om.sql("select count(*) from user") == [(1,)]
    assert rlj("sql", "select count(*) n from user") == "n\n1\n"
    assert "no model named base" in rlj("export", "base", code=2)


def test_a_second_class_for_a_table_does_not_undo_its_indexes(lone):
    Base = lone.base()
    Thing = model(Base, meta={"model_key_prefix": "thing"}, size=(int, Field(index=True)))

    class View(Base):
        id: int = Field(primary_key=True)

        class Meta:
            model_key_prefix = "thing"

    Thing(id=1, size=1).save()
    assert rlj_om.migrate(drop=True) == []


def test_a_base_whose_subclasses_are_all_elsewhere_needs_no_server(lone):
    Thing = model(lone.base(), meta={"database": lone.url + "/2"})
    with rlj_om.trace() as seen:
        assert rlj_om.stored_models() == [Thing]
    assert not any(call.round_trips for call in seen)


@pytest.mark.parametrize("older", [False, True])
def test_upkeep_covers_each_tenant_that_has_a_table(place, older):
    Base, meta = place.base(), {"partitions": place.partitions}
    Old, Hash = model(Base, meta=meta, size=(int, 0)), model(hash_base(place), "Hash")
    for name in TENANTS:
        with tenant(name):
            Old(id=1).save()
            Old(id=2).save(ttl=600)
            if older:
                as_an_older_version_wrote_it(place, Old)
                with rlj_om.without_tenants():
                    rlj_om.migrate(Old)  # which confirms whose it is
    with using(prefix="zed"):
        Hash(id=1).save()
    New = model(Base, meta=meta, size=(int, Field(0, index=True)))

    assert rlj_om.all_tenants(New, Hash) == asyncio.run(rlj_om.aall_tenants(New, Hash)) == [*TENANTS[1:], "zed"]
    assert [(table.tenant, table.rows) for table in rlj_om.status(New)] == [(name, 2) for name in TENANTS]
    with using(prefix="acme"):
        own_steps = rlj_om.migrate(New, dry_run=True)
    with rlj_om.without_tenants():
        assert rlj_om.migrate(New) == own_steps != []
    assert asyncio.run(rlj_om.amigrate(New)) == [f"Tenant {name}: {step}" for name in TENANTS[1:] for step in own_steps]
    assert rlj_om.migrate(New) == rlj_om.check(New) == []


def test_check_sweep_and_convert_reach_the_tenants(modules):
    Team, Player = filled(*league(modules.base()))
    assert rlj_om.convert("buckets", Team, Player) == 6
    with using(prefix="acme"):
        modules.server.call("HDEL", prefix_of(Team) + "rlj:rows", "1")
        Team(id=2).save(ttl=0.05)
    time.sleep(0.06)
    assert rlj_om.sweep(Team) == 1
    reports = []
    [problem] = rlj_om.check(Player, progress=lambda what, _: reports.append((what, prefix_of(Team))))
    assert (problem.tenant, problem.kind) == ("acme", "foreign_key")
    assert str(problem).startswith("Tenant acme: Player 7")
    assert reports[-1][0].startswith("Tenant acme: ") and reports[-1][1] == prefix_of(Team)


def test_a_tenant_that_fails_does_not_hold_up_the_others(lone, terminal):
    Base = lone.base()
    Old = model(Base, code=(int, ...))
    for name, codes in {"a": [1, 1], "b": [1, 2], "c": [3, 3]}.items():
        with using(prefix=name):
            Old.add([Old(id=n, code=code) for n, code in enumerate(codes)])
    New = model(Base, code=(int, Field(unique=True)))
    with pytest.raises(rlj_om.UniqueError, match=r"^Tenant a: .* these tenants: c\.$"):
        rlj_om.migrate(New)
    assert [table.tenant for table in rlj_om.status(New) if table.steps] == ["a", "c"]
    said = terminal(New, model(Base, "Later"))("migrate", code=1)
    assert "Later: set up the table" in said and "Error: Tenant a: " in said


def test_a_global_key_prefix_is_no_tenant_until_it_is_migrated_as_one(lone):
    Theirs = model(JsonModel, meta={"global_key_prefix": "blog", "model_key_prefix": "user"}, module="theirs")
    Ours = model(JsonModel, meta={"model_key_prefix": "user"})
    Theirs(id=1).save()
    assert rlj_om.all_tenants(Ours) == [] and bulk.dump(io.BytesIO(), Ours).left_out == ["blog:user:"]
    as_an_older_version_wrote_it(lone, Theirs)
    assert rlj_om.all_tenants(Ours) == []  # this program has a model there
    with using(prefix="blog"):
        rlj_om.migrate(Ours)
    assert rlj_om.all_tenants(Ours) == ["blog"]


@pytest.mark.parametrize("global_prefix", ["", "app"])
def test_an_older_table_is_not_migrated_or_converted_for_its_likeness_alone(lone, global_prefix):
    meta = {"global_key_prefix": global_prefix, "model_key_prefix": "thing"}
    Thing = model(JsonModel, meta=meta, size=(int, 0))
    with using(prefix="prod"):  # its keys are those of the same model with a longer global key prefix
        Thing(id=1).save()
        as_an_older_version_wrote_it(lone, Thing)
        before = record_of(lone, Thing)
    other_backend = "search" if lone.backend == "buckets" else "buckets"
    assert rlj_om.migrate(Thing, drop=True) == ["Thing: set up the table"]
    Indexed = model(JsonModel, meta=meta, size=(int, Field(0, index=True)))
    for job in (rlj_om.migrate, partial(rlj_om.check, repair=True), partial(rlj_om.convert, other_backend)):
        with pytest.raises(SchemaError, match=r"Tenant prod: .* left as it is|for these tenants: prod"):
            job(Indexed)
    assert rlj_om.check(Thing) == [] and bulk.dump(io.BytesIO(), Thing).by_tenant["prod"] == {"Thing": 1}
    for name in rlj_om.all_tenants(Thing):
        with using(prefix=name):
            assert record_of(lone, Thing) == before
            rlj_om.migrate(Thing)
    assert any(step.startswith("Tenant prod: Thing: add the") for step in rlj_om.migrate(Indexed))


def test_a_user_who_cannot_list_the_tenants_is_told(lone, caplog):
    Thing = model(lone.base())
    Thing(id=1).save()
    lone.server.call("ACL", "SETUSER", "blind", "on", ">pw", "~*", "+@all", "-scan")
    with using(lone.url.replace("//", "//blind:pw@")):
        with pytest.raises(ServerError, match=r"tenants cannot be listed.*without_tenants"):
            rlj_om.status(Thing)
        with rlj_om.without_tenants():
            assert [table.rows for table in rlj_om.status(Thing)] == [1]
            if lone.backend == "buckets":
                assert bulk.dump(io.BytesIO(), Thing).left_out is None and "would not list" in caplog.text


def test_a_dump_restores_each_tenant_to_its_place_or_one_alone(place):
    source = filled(*league(place.base(), place.partitions))
    counts = asyncio.run(bulk.adump(file := io.BytesIO(), *source))
    assert counts.by_tenant == {name: {"Team": 1, "Player": 1} for name in TENANTS}

    models = league(place.base(), place.partitions)
    padded = io.BytesIO(b"before" + file.getvalue())
    padded.seek(6)
    assert asyncio.run(bulk.arestore(padded, *models)) == counts == {"Team": 3, "Player": 3}
    assert contents(*models) == WHOLE and rlj_om.check(*models) == []
    with using(prefix="acme"), pytest.raises(ForeignKeyError):
        models[0].delete(1)

    models = league(place.base(), place.partitions)
    with using(prefix="acme"):
        restored(file.getvalue(), *models)
    with using(prefix="acm"), pytest.raises(SchemaError, match=r"no tenant acm\. Its tenants are a.*acme"):
        restored(file.getvalue(), *models)
    assert rlj_om.all_tenants(*models) == ["acme"]
    with using(prefix="acme"):
        models[0](id=2).save()
    with pytest.raises(SchemaError, match=r"Tenant acme: Team already has rows"):
        restored(file.getvalue(), *models)
    with rlj_om.without_tenants():
        restored(file.getvalue(), *models)
    assert contents(*models) == WHOLE | {"a*[1]": []}


def test_a_dump_that_is_cut_between_tenants_writes_nothing(lone):
    text = gzip.decompress(dumped(*filled(*league(lone.base()))))
    first, second, third = (gzip.compress(b'{"rlj_dump"' + part) for part in text.split(b'{"rlj_dump"')[1:])
    models, before = league(lone.base()), dump(lone)
    for data in (first, first + second, first + third):
        with pytest.raises(bulk.FileError, match=r"cut short|out of place"):
            restored(data, *models)
    assert dump(lone) == before


def test_a_dump_names_the_tables_that_it_lacks(lone, caplog):
    Team, Player = filled(*league(lone.base()), ["", "acme"])
    lone.server.call("HSET", "app:rlj:meta", "record", "not one")
    own = prefix_of(Player)
    assert bulk.dump(io.BytesIO(), Team).left_out == sorted([own, f"acme:{own}"]) and f"acme:{own}" in caplog.text
    with using(prefix="acme"):
        assert bulk.dump(io.BytesIO(), Team).left_out == [f"acme:{own}"]


def test_the_commands_cover_every_tenant_or_the_one_named(lone, terminal):
    models = filled(*league(lone.base()))
    rlj = terminal(*models)
    assert "Tenant acme: Team (acme:" in rlj("status")
    assert "Tenant" not in rlj("--without-tenants", "status")
    assert rlj("--tenant", "acme", "sql", "select name from team") == "name\nacme\n"
    rlj("dump", "all.rlj")
    rlj("--tenant", "acme", "dump", "acme.rlj")
    for restore in (["--tenant", "acme", "restore", "all.rlj"], ["restore", "acme.rlj"]):
        assert rlj("--tenant", "acme", "drop", "team", "player") == "Dropped Team, Player of the tenant acme.\n"
        assert rlj(*restore) == "Restored 2 rows of 2 tables of the tenant acme.\n"
        assert contents(*models) == WHOLE
    assert "--tenant: A prefix is" in rlj("--tenant", "", "drop", "player", code=2)


def test_a_restore_of_tenants_can_be_stopped_at_any_step_and_run_again(place):
    names = ["", "acme"]
    data = dumped(*filled(*league(place.base(), place.partitions), names))
    for step in itertools.count(1, 1 if LONG else 3):
        models, between = league(place.base(), place.partitions), at_step(step, stop)
        op = backups._restore(io.BytesIO(data), models, False, None)
        has_ended = False
        with suppress(Stopped):
            stepwise(op, between)
            has_ended = True
        assert restored(data, *models) == {"Team": 2, "Player": 2}
        for name in names:
            with tenant(name):
                assert models[0].find().join(models[1]).count() == 1 and rlj_om.check(*models) == []
        if has_ended:
            break


@pytest.mark.parametrize("hashes", [False, True])
@pytest.mark.parametrize("change", ["insert", "update", "replace"])
def test_a_restore_that_has_ended_can_be_repeated_until_a_row_changes(place, hashes, change):
    Base = place.base()
    Thing = model(hash_base(place) if hashes else Base, size=(float, Field(index=True)), note=(str | None, None))
    Thing(id=1, size=1e22).save()
    Thing(id=2, size=0.1, note="é").save(ttl=600)
    data = dumped(Thing)
    rlj_om.drop(Thing)
    assert restored(data, Thing) == restored(data, Thing) == {"Thing": 2}
    Thing(id=1 if change == "update" else 3, size=5).save()
    if change == "replace":
        Thing.delete(1)
    with pytest.raises(SchemaError, match="already has rows"):
        restored(data, Thing)


def test_all_tenants_tables_are_set_up_before_any_row_and_removed_on_a_failure(lone):
    data = dumped(*filled(*league(lone.base())))
    models = league(lone.base())

    def fail_at_the_first_row(what, rows):
        assert rlj_om.all_tenants(*models) == TENANTS[1:]
        raise ServerError("It is full.")

    with pytest.raises(ServerError, match="It is full"):
        restored(data, *models, progress=fail_at_the_first_row)
    assert rlj_om.all_tenants(*models) == []


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"size": (int, Field(0, unique=True))}, {}),
        ({"size": (int, 0)}, {"drop": True}),
        ({"size": (str, Field("", index=True))}, {}),
        ({"bulk": (int, Field(0, index=True, was="size"))}, {}),
        ({"size": (int, Field(0, index=True)), "code": (int, Field(default_factory=time.time_ns))}, {}),
    ],
)
def test_a_table_that_may_be_another_applications_is_not_changed_unasked(lone, fields, options):
    Base = lone.base()
    Theirs = model(Base, size=(int, Field(0, index=True)))
    with using(prefix="blog"):
        Theirs(id=1).save()
        as_an_older_version_wrote_it(lone, Theirs)
    Ours = model(Base, **fields)
    with rlj_om.without_tenants():
        rlj_om.migrate(Ours)
    before = dump(lone)
    with pytest.raises(SchemaError, match=r"Tenant blog: .* left as it is"):
        rlj_om.migrate(Ours, **options)
    with pytest.raises(SchemaError, match="left as it is"):
        rlj_om.migrate(Ours, dry_run=True, **options)
    for job in (rlj_om.status, rlj_om.check, rlj_om.sweep, dumped):
        with suppress(SchemaError):
            job(Ours)
        assert dump(lone) == before, job
    with using(prefix="blog"):
        rlj_om.migrate(Ours, drop=True)
    assert rlj_om.migrate(Ours, drop=True) == []


def test_a_restore_says_when_a_tenant_needs_a_migration(lone, terminal):
    Old = model(lone.base(), town=(str, ...))
    with using(prefix="acme"):
        Old(id=1, town="Oslo").save()
    terminal(Old)("dump", "all.rlj")
    New = model(lone.base(), city=(str, Field(was="town")))
    assert "Run `rlj migrate`" in terminal(New)("restore", "all.rlj")


def test_the_command_restores_a_field_that_it_is_told_was_removed(lone, terminal):
    Old = model(lone.base(), town=(str, ""))
    Old(id=1, town="Oslo").save()
    terminal(Old)("dump", "all.rlj")
    New = model(lone.base(), city=(str, ""))
    assert "Restored 1 row" in terminal(New)("restore", "all.rlj", "--removed", "Thing.town")


def test_a_stopped_restore_keeps_later_writes_and_is_in_the_way_of_another_dump(lone):
    source = filled(*league(lone.base()))
    data = dumped(*source)
    source[0](id=5).save()
    Team, Player = league(lone.base())

    def stop_at_the_last_tenant(what, rows):
        if what.startswith("Tenant acme"):
            raise Stopped

    with pytest.raises(Stopped):
        restored(data, Team, Player, progress=stop_at_the_last_tenant)
    Team(id=2).save()
    with pytest.raises(SchemaError, match="already has rows"):
        restored(dumped(*source), Team, Player)
    restored(data, Team, Player)
    assert contents(Team, Player) == WHOLE and Team.find().count() == 2


def test_a_tenants_dump_by_version_0_2_is_not_restored_outside_it_unasked(lone):
    path = Path(__file__).parent / "dumps_0_2" / "buckets_of_a_tenant.rlj"
    first = json.loads(gzip.decompress(path.read_bytes()).partition(b"\n")[0])["tables"][0]
    name, *outer, inner, _ = first["prefix"].split(":")
    meta = {"global_key_prefix": ":".join(outer), "model_key_prefix": inner}
    Dumped = model(lone.base(), first["model"], meta)
    with pytest.raises(SchemaError, match=f"too old to say whether {name} is a tenant"):
        bulk.restore(path, Dumped, partial=True)
    with rlj_om.without_tenants():
        assert bulk.restore(path, Dumped, partial=True) == {first["model"]: 1}


@pytest.mark.parametrize(("file", "name"), [("search", ""), ("buckets_of_a_tenant", "acme")])
def test_a_dump_by_version_0_2_is_restored(lone, file, name):
    """The files stand for users' backups, so never write them again."""

    class Client(JsonModel):
        id: int = Field(primary_key=True, auto=True)

    class Order(JsonModel):
        id: int = Field(primary_key=True)
        clientid: int = Field(foreign_key=Client.id)
        total: Decimal = Field(index=True)

    with tenant(name):
        assert bulk.restore(Path(__file__).parent / "dumps_0_2" / f"{file}.rlj") == {"Client": 1, "Order": 1}
        assert str(Order.find(Order.total > 19).join(Client).select(Order.total).all()[0].total) == "19.90"
        assert Client().save().id == 3 and rlj_om.check() == []
