"""rewrite() does each row once, beside writers, however often it is stopped."""

import asyncio
import itertools
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

import rlj_om
from rlj_om import ConflictError, Field, QueryError, SchemaError, StorageError, UniqueError
from tests.maintenance.tools import Stopped, at_step, model, prefix_of, put_json, rewrite_stepwise, stop, stored_row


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
        rlj_om.rewrite(Thing, lambda old: once_more(old) | {"hits": 0 // (old["id"] - 30)})
    assert "Thing 30" in failure.value.__notes__[0] and "unfinished" in rlj_om.status(Thing)[0].problem
    assert 10 <= rlj_om.rewrite(Thing, once_more) < 40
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
        with pytest.raises(SchemaError, match=r"by once_more\(\) is unfinished"):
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
