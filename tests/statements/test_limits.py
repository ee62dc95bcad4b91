"""A statement stops at its limits of time, memory and temporary space, and when it is cancelled."""

import asyncio
import threading
import time

import pytest

import rlj_om
from rlj_om import Field, LimitError, QueryError, Statement
from rlj_om.statements import limits
from rlj_om.statements.sqlite import database

COUNTING = "with recursive n(i) as (select 1 union all select i + 1 from n) "
ENDLESS = COUNTING + "select count(*) from n"
SLOW_INSTRUCTIONS = COUNTING + "select max(length(randomblob(20000000 + i))) from n"


@pytest.fixture
def models(each_backend):
    class Item(each_backend.base(), index=True):
        id: int = Field(primary_key=True)

    Item.add(Item(id=number) for number in range(200))
    return [Item]


@pytest.mark.parametrize("statement", [ENDLESS, SLOW_INSTRUCTIONS, COUNTING + "select i from n"])
def test_a_timeout_stops_sqlite(statement):
    with pytest.raises(LimitError, match=r"timeout of 0\.05 seconds"):
        rlj_om.sql(statement, models=[], timeout=0.05)
    with pytest.raises(LimitError, match="timeout"):
        asyncio.run(rlj_om.asql(statement, models=[], timeout=0.05))


def test_a_timeout_stops_the_planner_and_leaves_a_transaction_usable(models):
    statement = Statement("select count(*) from item a, item b, item c, item d, item e", models=models, timeout=0.05)
    assert "SQLite" not in statement.explain()
    with pytest.raises(LimitError, match="timeout"):
        list(statement.stream())
    with rlj_om.transaction():
        models[0](id=200).save()
        with pytest.raises(LimitError, match="timeout"):
            statement.all()
    assert rlj_om.sql("select count(*) from item", models=models, timeout=60) == [(201,)]


def test_each_run_has_its_own_time_and_a_streams_consumer_uses_none(monkeypatch):
    now = [0]
    monkeypatch.setattr(limits, "monotonic", lambda: now[0])
    statement = Statement(COUNTING + "select i from n limit 5000", models=[], timeout=10)
    for _ in statement.stream():
        now[0] += 1
    assert len(statement.all()) == now[0] == 5000


@pytest.mark.parametrize("option", ["timeout", "max_temp_bytes"])
@pytest.mark.parametrize("value", [0, -1, float("nan"), "5", True])
def test_a_limit_is_a_positive_number(option, value):
    with pytest.raises(QueryError, match=f"{option} is a number"):
        Statement("select 1", models=[], **{option: value})


@pytest.mark.parametrize(
    "rest", ["select zeroblob(9999) from n order by -i", "select count(distinct randomblob(9999)) from n"]
)
def test_temporary_space_is_limited(rest):
    with pytest.raises(LimitError, match="over 1,000,000 bytes of temporary space"):
        rlj_om.sql(COUNTING + rest, models=[], max_temp_bytes=1_000_000, timeout=60)


def test_a_file_that_a_streams_consumer_writes_is_not_temporary_space(monkeypatch, tmp_path):
    monkeypatch.setenv("SQLITE_TMPDIR", str(tmp_path))
    statement = Statement(COUNTING + "select zeroblob(4000) from n limit 10000", models=[], max_temp_bytes=20_000_000)
    with (tmp_path / "out").open("wb") as file:
        assert sum(file.write(value) for (value,) in statement.stream()) == 40_000_000
    (tmp_path / "out").unlink()


def test_a_value_cannot_grow_without_end(monkeypatch):
    monkeypatch.setattr(limits, "MAX_VALUE_BYTES", 100_000)
    doubling = "with recursive t(s) as (select 'x' union all select s || s from t) select max(length(s)) from t"
    with pytest.raises(LimitError, match="at most 100,000 bytes"):
        rlj_om.sql(doubling, models=[])


@pytest.mark.parametrize("result", ["a.id", "abs(a.id)"])
def test_results_that_are_held_are_limited_and_a_stream_is_not(models, monkeypatch, result):
    monkeypatch.setattr(limits, "MAX_RESULT_BYTES", 100_000)
    statement = Statement(f"select {result} from item a, item b where b.id < 20", models=models)
    with pytest.raises(LimitError, match="stream"):
        statement.all()
    assert len(list(statement.stream())) == 4000


@pytest.mark.parametrize("statement", [ENDLESS, SLOW_INSTRUCTIONS])
def test_cancelling_just_before_sqlite_begins_does_not_wait_for_it(monkeypatch, statement):
    """SQLite forgets an interrupt that comes before a statement has begun."""
    lent, cancelled, interruptible = threading.Event(), threading.Event(), database._interruptible

    def pause_in_a_worker(connection):
        if threading.current_thread() is not threading.main_thread():
            lent.set()
            cancelled.wait(30)
        return interruptible(connection)

    async def main():
        task = asyncio.create_task(rlj_om.asql(statement, models=[], timeout=60))
        await asyncio.to_thread(lent.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()
        return task.cancelled()

    monkeypatch.setattr(database, "_interruptible", pause_in_a_worker)
    started = time.monotonic()
    assert asyncio.run(main())  # it waits for the worker
    assert time.monotonic() - started < 30
