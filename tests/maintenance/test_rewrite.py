"""rewrite() does each row once, beside writers, however often it is stopped."""

import asyncio
import io
import itertools
import linecache
import runpy
from contextlib import suppress
from dataclasses import make_dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial

import pytest

import rlj_om
from rlj_om import ConflictError, Field, QueryError, SchemaError, StorageError, UniqueError, bulk
from rlj_om.maintenance.migrating.rewrite_names import default_name
from tests.support.maintenance import Stopped, at_step, model, prefix_of, put_json, rewrite_stepwise, stop, stored_row


def counters(db, rows=40):
    meta = {"partitions": db.partitions, "partition_by": "group"}
    Thing = model(db.base(), meta=meta, group=(int, 0), done=(int, Field(0, index=True)), hits=(int, 0))
    Thing.add([Thing(id=n, group=n % 5) for n in range(rows)])
    return Thing


def once_more(old):
    return {**old, "done": old["done"] + 1}


def test_the_function_gets_typed_values_and_decides_what_stays(lone):
    Base = lone.base()
    kinds = {"total": (Decimal, ...), "day": (date, ...), "at": (datetime, ...), "raw": (bytes, ...), "extra": (int, 1)}
    values = {
        "id": 1,
        "total": Decimal("19.90"),
        "day": date(2026, 3, 4),
        "at": datetime(2026, 1, 1, tzinfo=UTC),
        "raw": b"\xff",
    }
    model(Base, **kinds)(**values).save(ttl=600)
    model(Base, later=(str, "default")).get(1)
    New, seen = model(Base, cents=(int, Field(index=True))), []

    def in_cents(old):
        seen.append(dict(old))
        return {"id": 1, "day": old["day"], "cents": round(old["total"] * 100)}

    assert asyncio.run(rlj_om.arewrite(New, in_cents)) == 1
    assert seen == [values | {"extra": 1, "later": "default"}] and str(seen[0]["total"]) == "19.90"
    assert 500 < New.find(New.cents == 1990).first().ttl() <= 600
    assert model(Base, day=(date, ...)).get(1).day == values["day"] and "total" not in stored_row(lone, New, 1)
    assert rlj_om.check(New) == rlj_om.migrate(New) == []


def test_no_row_is_done_twice_and_no_write_is_lost(place):
    Thing, turns = counters(place), itertools.count()

    def write():
        n = next(turns)
        if n < 60:
            moving = {} if place.cluster else {"group": n}
            Thing.get(n * 7 % 40).update(hits=Thing.hits + 1, **moving)

    assert rewrite_stepwise(place, Thing, once_more, write, writes_only=False) == 40
    assert {row.done for row in Thing.find()} == {1}
    assert sum(row.hits for row in Thing.find()) == min(next(turns), 60)
    assert rlj_om.check(Thing) == []


def test_a_rewrite_that_is_stopped_at_any_step_goes_on(lone):
    for step in itertools.count(1, 2):
        Base = lone.base()
        Old, New = model(Base, a=(str, Field(unique=True))), model(Base, a=(int, Field(unique=True)))
        Old.add([Old(id=n, a=str(n)) for n in range(30)])
        between, function = at_step(step, stop), lambda old: {**old, "a": int(old["a"]) * 100}
        with suppress(Stopped):
            rewrite_stepwise(lone, New, function, between)
        if not between.reached:
            break
        for each, right in [(Old, ("29", "2900")), (New, (2900,))]:
            with suppress(SchemaError):
                assert (value := each.get(29).a) in right and each.find(each.a == value).count() == 1
        if rlj_om.status(New)[0].problem or rlj_om.status(New)[0].steps:
            rlj_om.rewrite(New, function)
        assert [row.a for row in New.find().sort_by("a")] == list(range(0, 3000, 100))
        assert rlj_om.check(New) == rlj_om.migrate(New) == []
    assert step > 10


def test_a_function_that_fails_names_the_row_and_the_next_call_goes_on(lone):
    Thing = counters(lone)
    with pytest.raises(ZeroDivisionError) as failure:
        rlj_om.rewrite(Thing, lambda old: once_more(old) | {"hits": 0 // (old["id"] - 30)}, name="first")
    assert "Thing 30" in failure.value.__notes__[0] and "unfinished" in rlj_om.status(Thing)[0].problem
    assert 10 <= rlj_om.rewrite(Thing, once_more, name="first") < 40
    assert Thing.find(Thing.done == 1).count() == 40
    assert rlj_om.rewrite(Thing, once_more) == 40


def test_a_second_call_takes_over_from_the_first(lone):
    Thing = counters(lone)

    def take_over(*_):
        with suppress(Stopped):
            rlj_om.rewrite(Thing, once_more, progress=lambda *_: stop())

    with pytest.raises(ConflictError, match="taken over"):
        rlj_om.rewrite(Thing, once_more, progress=take_over)
    rlj_om.rewrite(Thing, once_more)
    assert Thing.find(Thing.done == 1).count() == 40


def test_a_row_that_an_older_program_inserts_behind_the_walk_is_rewritten_too(lone):
    Base = lone.base()
    Old, New = model(Base, total=(int, ...)), model(Base, total=(int, ...), cents=(int, ...))
    Old.add([Old(id=n, total=n) for n in range(1, 30)])
    insert = at_step(1, Old(id=0, total=7).save)
    rlj_om.rewrite(
        New, lambda old: {**old, "cents": old["total"] * 100, "total": old["total"] + 1}, progress=lambda *_: insert()
    )
    assert [(row.total, row.cents) for row in New.get_many([0, 1, 29])] == [(8, 700), (2, 100), (30, 2900)]


def test_rows_from_redis_om_are_rewritten_even_where_redisearch_left_them_out(modules):
    Thing = model(modules.base(), size=(int, Field(index=True)))
    Thing(id=1, size=1).save()
    put_json(modules, Thing, 2, {"id": 2, "size": "2 kg"})
    assert rlj_om.rewrite(Thing, lambda old: {**old, "size": int(str(old["size"]).split()[0]) * 1000}) == 2
    assert Thing.find().sort_by("size").select(Thing.size).all() == [(1000,), (2000,)]
    assert rlj_om.check(Thing) == [] and modules.server.call("EXISTS", prefix_of(Thing) + "rlj:queue") == 0


def test_a_result_that_cannot_be_stored_changes_no_row(lone):
    Thing = model(lone.base(), a=(float | None, Field(unique=True)))
    rows = Thing.add([Thing(id=n, a=n) for n in range(3)])
    for function, error, message in [
        (lambda old: None, QueryError, "must return a dict"),
        (lambda old: {**old, "a": "x"}, StorageError, "Thing 0 does not fit the model: a"),
        (lambda old: {**old, "a": float("nan")}, StorageError, "Thing 0 cannot be stored"),
        (lambda old: {**old, "id": 9}, StorageError, "another primary key"),
        (lambda old: {**old, "a": 1}, UniqueError, "same a"),
    ]:
        with pytest.raises(error, match=message):
            rlj_om.rewrite(Thing, function)
    assert Thing.get_many(range(3)) == rows


def test_another_function_cannot_go_on_with_an_unfinished_rewrite(lone):
    Thing = counters(lone)
    with suppress(Stopped):
        rlj_om.rewrite(Thing, once_more, progress=lambda *_: stop())
    for other in (dict, lambda old: old):
        with pytest.raises(SchemaError, match=r"'once_more:\w+' of Thing is unfinished"):
            rlj_om.rewrite(Thing, other)
    rlj_om.rewrite(Thing, once_more)
    assert Thing.find(Thing.done == 1).count() == 40
    assert rlj_om.rewrite(Thing, dict) == 40


def test_another_function_is_never_taken_for_a_rewrite_that_stopped_after_its_last_row(lone):
    for step in itertools.count(1):
        Thing, between = counters(lone, rows=2), at_step(step, stop)
        with suppress(Stopped):
            rewrite_stepwise(lone, Thing, once_more, between)
        if not between.reached:
            break
        with suppress(SchemaError):
            assert rlj_om.rewrite(Thing, lambda old: old | {"hits": 7}) == 2
    assert step > 4


def test_a_rewrite_that_is_stopped_after_any_round_trip_is_applied_once(lone):
    for step in itertools.count(1):
        Thing, between = counters(lone, rows=2), at_step(step, stop)
        with suppress(Stopped):
            rewrite_stepwise(lone, Thing, once_more, between, writes_only=False)
        rlj_om.rewrite(Thing, once_more)
        assert {row.done for row in Thing.find()} == {1} and rlj_om.status(Thing)[0].problem is None
        if not between.reached:
            break


def test_a_finished_rewrite_is_remembered_by_its_name_also_in_a_backup(lone):
    Thing, file = counters(lone, rows=2), io.BytesIO()
    assert [rlj_om.rewrite(Thing, once_more, name=name) for name in ("a", "b", "a", None, None)] == [2, 2, 0, 2, 0]
    bulk.dump(file, Thing)
    rlj_om.drop(Thing)
    bulk.restore(io.BytesIO(file.getvalue()), Thing)
    assert asyncio.run(rlj_om.arewrite(Thing, dict, name="b")) == 0 and Thing.get(1).done == 3
    for name in ("", 5, "a\0"):
        with pytest.raises(QueryError, match="name of a rewrite"):
            rlj_om.rewrite(Thing, dict, name=name)


def test_a_script_of_rewrites_can_be_run_again_with_models_that_the_table_has_outgrown(lone):
    Base = lone.base()
    model(Base, a=(str, ...))(id=1, a="5").save()
    Second, Third = model(Base, a=(int, ...)), model(Base, a=(list[int], ...))
    for expected in (1, 0):
        assert rlj_om.rewrite(Second, lambda old: {**old, "a": int(old["a"])}) == expected
        assert rlj_om.rewrite(Third, lambda old: {**old, "a": [old["a"]]}) == expected
    assert Third.get(1).a == [5]


def test_a_lambdas_rewrite_goes_on_with_no_other_function(lone):
    Thing = counters(lone)
    with suppress(Stopped):
        rlj_om.rewrite(Thing, lambda old: once_more(old), progress=lambda *_: stop())
    for other in (once_more, lambda old: old):
        with pytest.raises(SchemaError, match=r"pass name='lambda:\w+'"):
            rlj_om.rewrite(Thing, other)
    rlj_om.rewrite(Thing, lambda old: once_more(old))
    assert Thing.find(Thing.done == 1).count() == 40


def test_a_corrected_function_goes_on_and_neither_version_is_applied_again(lone):
    Thing = counters(lone)

    def change(old):
        return once_more(old) | {"hits": 0 // (old["id"] - 30)}

    faulty = change
    with pytest.raises(ZeroDivisionError):
        rlj_om.rewrite(Thing, faulty)

    def change(old):
        return once_more(old)

    assert [rlj_om.rewrite(Thing, function) > 0 for function in (change, change, faulty)] == [True, False, False]
    assert Thing.find(Thing.done == 1).count() == 40


def test_a_default_name_depends_on_code_and_constants_but_not_on_state():
    def times(factor):
        return lambda old: old * factor

    def scaled(old, factor):
        return old * factor

    calls, count = [], 0

    def counting(old):
        nonlocal count
        count += 1
        calls.append(old)

    on_one_line = [lambda old: old + 1, lambda old: old + 2]
    typed = [eval("lambda old: 1"), eval("lambda old: 2")]
    functions = [times(2), times(3), partial(scaled, factor=2), partial(scaled, factor=3), counting, dict]
    names = list(map(default_name, functions + on_one_line + typed))
    counting(1)
    assert len(set(names)) == 10 and names == list(map(default_name, [times(2), *functions[1:], *on_one_line, *typed]))
    Scale = make_dataclass("Scale", ["factor"], frozen=True, namespace={"apply": scaled})
    assert default_name(Scale(2).apply) == default_name(Scale(2).apply) != default_name(Scale(3).apply)
    assert default_name(once_more) == "once_more:720bccad"  # stored tables have these names, so they must not change


def test_the_same_function_with_another_dict_is_neither_skipped_nor_applied(each_backend):
    class Thing(each_backend.base()):
        code: int

    def remap(codes):
        return lambda old: calls.append(1) or {**old, "code": codes.get(old["code"], old["code"])}

    calls, _ = [], Thing.create(code=1)
    assert [rlj_om.rewrite(Thing, remap({1: 2, 2: 9})) for _ in range(2)] == [1, 0]
    with pytest.raises(rlj_om.QueryError, match="name="):
        rlj_om.rewrite(Thing, remap({2: 3}))
    assert Thing.find().one().code == 2


@pytest.mark.parametrize("form", ["def change(old): return {}", "change = lambda old: {}"])
def test_a_function_that_was_edited_is_neither_skipped_nor_applied(lone, tmp_path, form):
    def written(*lines):
        (path := tmp_path / "deploy.py").write_text("\n".join(lines))
        linecache.checkcache(str(path))
        return runpy.run_path(str(path))

    Thing, first = counters(lone, rows=2), form.format("old | {'done': old['done'] + 1}")
    assert rlj_om.rewrite(Thing, written(first)["change"]) == 2
    script = written("# moved", first, "other = lambda old: old")
    assert [rlj_om.rewrite(Thing, script[name]) for name in ("change", "other")] == [0, 2]
    edited = written(form.format("{**old, 'done': 1 + old['done']}"), "other = lambda old: old")["change"]
    with pytest.raises(QueryError, match=r"edited or removed.*name=") as refusal:
        rlj_om.rewrite(Thing, edited)
    name = str(refusal.value).partition("has had '")[2].partition("'")[0]
    assert rlj_om.rewrite(Thing, edited, name=name) == 0 and Thing.get(1).done == 1
    assert rlj_om.rewrite(Thing, edited, name="again") == 2


def rewrite_everywhere(Thing, function, name):
    """The manual's script. Return the number of rows that it rewrote."""
    count = rlj_om.rewrite(Thing, function, name=name)
    for tenant in rlj_om.all_tenants(Thing):
        with rlj_om.using(prefix=tenant):
            count += rlj_om.rewrite(Thing, function, name=name)
    return count


def test_a_tenant_that_is_newer_than_a_rewrite_does_not_get_it(db):
    Thing = model(db.base(), done=(int, 0))
    older, newer = (f"{db.prefix}-{name}" for name in ("older", "newer"))
    with rlj_om.using(prefix=older):
        Thing.create(id=1)
    assert rewrite_everywhere(Thing, once_more, "first") == 1
    with rlj_om.using(prefix=newer):
        Thing.create(id=1, done=1)
    assert rewrite_everywhere(Thing, once_more, "first") == 0
    assert rewrite_everywhere(Thing, once_more, "second") == 2
    for tenant in (older, newer):
        with rlj_om.using(prefix=tenant):
            assert Thing.get(1).done == 2
            rlj_om.drop(Thing)


@pytest.mark.parametrize("new_field", ["price", "cents"])
def test_a_tenant_that_an_outgrown_model_sets_up_still_gets_the_rewrite(db, new_field):
    Base, tenant = db.base(), f"{db.prefix}-late"
    Old, New = model(Base, price=(Decimal, ...)), model(Base, **{new_field: (int, ...)})

    def in_cents(old):
        return {"id": old["id"], new_field: round(old["price"] * 100)}

    Old.create(id=1, price=1)
    assert rlj_om.rewrite(New, in_cents, name="cents", drop=True) == 1
    with rlj_om.using(prefix=tenant):
        Old.create(id=1, price="2.50")
        assert rlj_om.rewrite(New, in_cents, name="cents", drop=True) == 1
        assert getattr(New.get(1), new_field) == 250
        rlj_om.drop(New)


def in_tenant(db, name):
    return rlj_om.using(prefix=f"{db.prefix}-{name}")


def create_in(db, tenants, Thing, **values):
    for name in tenants:
        with in_tenant(db, name):
            Thing.create(id=1, **values)


def rewrite_in(db, tenants, Thing, function=once_more, name="first", **options):
    counts = []
    for tenant in tenants:
        with in_tenant(db, tenant):
            counts.append(rlj_om.rewrite(Thing, function, name=name, **options))
    return counts


def drop_in(db, tenants, Thing):
    for name in tenants:
        with in_tenant(db, name):
            rlj_om.drop(Thing)


@pytest.mark.parametrize("order", ["bcd", "dcb"])
def test_nor_does_it_if_the_script_loops_over_tenants_only(db, order):
    Thing = model(db.base(), done=(int, 0))
    rlj_om.migrate(Thing)
    create_in(db, order, Thing)
    assert rewrite_in(db, order, Thing) == [1, 1, 1]
    create_in(db, "a", Thing, done=1)
    drop_in(db, order, Thing)
    create_in(db, "e", Thing, done=1)
    assert rewrite_in(db, "ae", Thing) == [0, 0]
    assert rewrite_in(db, "ae", Thing, name="second") == [1, 1]
    drop_in(db, "ae", Thing)
    rlj_om.drop(Thing)
    assert db.keys() == []


@pytest.mark.parametrize(("answer", "count"), [("apply", 1), ("skip", 0)])
@pytest.mark.parametrize("order", ["abc", "cba"])
def test_a_tenant_from_the_middle_of_a_loop_is_refused_until_the_caller_decides(db, order, answer, count):
    Thing = model(db.base(), done=(int, 0))
    create_in(db, order, Thing)
    rewrite_in(db, order[:2], Thing)
    create_in(db, "m", Thing)
    with in_tenant(db, "empty"):
        rlj_om.migrate(Thing)
    rewrite_in(db, order, Thing)
    create_in(db, "n", Thing)
    assert rewrite_in(db, ["n", "empty"], Thing) == [0, 0]
    with pytest.raises(SchemaError, match="if_unsure='apply'"):
        rewrite_in(db, "m", Thing)
    with pytest.raises(QueryError, match="if_unsure is"):
        rewrite_in(db, "m", Thing, if_unsure=True)
    assert rewrite_in(db, "ma", Thing, if_unsure=answer) + rewrite_in(db, "m", Thing) == [count, 0, 0]
    with in_tenant(db, "m"):
        assert Thing.get(1).done == count
    drop_in(db, [*order, "m", "n", "empty"], Thing)


def test_in_the_middle_of_a_loop_the_model_tells_which_rewrites_a_tenant_needs(db):
    Base = db.base()
    Old, New = model(Base, price=(Decimal, ...)), model(Base, price=(int, ...))

    def in_cents(old):
        return {**old, "price": round(old["price"] * 100)}

    create_in(db, "ab", Old, price=1)
    rewrite_in(db, "ab", Old, dict)
    rewrite_in(db, "a", New, in_cents, "cents")
    create_in(db, "o", Old, price=1)
    create_in(db, "n", New, price=100)
    assert rewrite_in(db, "on", Old, dict) == [0, 0]
    assert rewrite_in(db, "bon", New, in_cents, "cents") == [1, 1, 0]
    create_in(db, "p", Old, price=1)  # it is older than the last rewrite, and nothing says so of the first
    with pytest.raises(SchemaError, match="if_unsure"):
        rewrite_in(db, "p", Old, dict)
    assert rewrite_in(db, "p", New, in_cents, "cents") == [1]
    drop_in(db, "abonp", New)


def test_a_model_that_only_adds_a_constraint_is_not_taken_for_an_older_one(db):
    Base = db.base()
    Thing = model(Base, done=(int, 0))
    create_in(db, "a", Thing)
    rewrite_everywhere(Thing, once_more, "first")
    create_in(db, "n", model(Base, done=(int, Field(0, unique=True))), done=1)
    assert rewrite_in(db, "n", Thing) == [0]
    drop_in(db, "an", Thing)


def test_a_tenant_that_is_newer_than_a_restore_goes_by_the_restored_tenants(db):
    Thing, backup = model(db.base(), done=(int, 0)), io.BytesIO()
    create_in(db, "a", Thing)
    rewrite_in(db, "a", Thing)
    bulk.dump(backup, Thing)
    drop_in(db, "a", Thing)
    backup.seek(0)
    bulk.restore(backup, Thing)
    create_in(db, "n", Thing, done=1)
    assert rewrite_in(db, "na", Thing) == [0, 0]
    drop_in(db, "an", Thing)


def restore_in(db, tenant, backup, Thing):
    with in_tenant(db, tenant):
        rlj_om.drop(Thing)
        return bulk.restore(io.BytesIO(backup.getvalue()), Thing)


@pytest.mark.parametrize(("name", "answer", "done"), [("first", "refuse", 1), ("first", "skip", 0), (None, "apply", 1)])
def test_a_restored_tenant_is_refused_until_it_gets_the_rewrite_that_it_missed(db, name, answer, done):
    Thing, backup = model(db.base(), done=(int, 0)), io.BytesIO()
    create_in(db, "abc", Thing)
    bulk.dump(backup, Thing)
    rewrite_in(db, "abc", Thing, name=name)
    recorded = name or default_name(once_more)
    for tenant in "ab":
        counts = restore_in(db, tenant, backup, Thing)
        assert counts.needs_migration
        assert list(counts.missed_rewrites.values()) == [[recorded]]
    create_in(db, "n", Thing, done=1)
    assert rewrite_in(db, "n", Thing, name=name) == [0]
    for tenant in "ab":
        with in_tenant(db, tenant):
            assert recorded in rlj_om.status(Thing)[0].problem
            for use in (partial(Thing.get, 1), Thing.find().count, partial(Thing.create, id=2)):
                with pytest.raises(SchemaError, match=recorded):
                    use()
            assert rlj_om.rewrite(Thing, once_more, name=name, if_unsure=answer) == done
            assert Thing.get(1).done == done
            assert rlj_om.status(Thing)[0].problem is None
    drop_in(db, "abcn", Thing)


def test_a_dump_from_the_middle_of_a_loop_is_usable_once_restored(db):
    Thing, backup = model(db.base(), done=(int, 0)), io.BytesIO()
    create_in(db, "ab", Thing)
    rewrite_in(db, "a", Thing)
    bulk.dump(backup, Thing)
    drop_in(db, "ab", Thing)
    assert not bulk.restore(io.BytesIO(backup.getvalue()), Thing).needs_migration
    assert not restore_in(db, "b", backup, Thing).needs_migration
    with in_tenant(db, "b"):
        assert Thing.get(1).done == 0
    assert rewrite_in(db, "ab", Thing) == [0, 1]
    drop_in(db, "ab", Thing)


def test_a_job_that_no_rollback_could_undo_is_refused_in_a_transaction(each_backend):
    Thing, backup = counters(each_backend, rows=2), io.BytesIO()
    bulk.dump(backup, Thing)
    jobs = partial(rlj_om.rewrite, Thing, once_more), partial(rlj_om.drop, Thing), partial(bulk.restore, backup, Thing)
    for job in jobs:
        with pytest.raises(QueryError, match="cannot be part of a transaction"), rlj_om.transaction():
            job()
    assert [thing.done for thing in Thing.find()] == [0, 0]
    with rlj_om.transaction(), rlj_om.autonomous():
        assert rlj_om.rewrite(Thing, once_more) == 2
