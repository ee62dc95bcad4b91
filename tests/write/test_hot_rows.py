"""Many writers of one row: none fails for the others' sake, and none retries once for each rival."""

import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from decimal import Decimal

import pydantic
import pytest

from rlj_om import ConflictError, Field, UniqueError, trace
from tests.support.accounts import elsewhere
from tests.support.bank import LONG


def counter(db):
    class Counter(db.base()):
        id: int = Field(primary_key=True)
        hits: int = Field(default=0, index=True)
        stock: int = Field(default=0, ge=0)
        total: Decimal = Decimal(0)
        rank: int | None = Field(default=None, unique=True)

        class Meta:
            model_key_prefix = "counter"

    return Counter


def scripts(db):
    with db.client() as client:
        return sum(stats["calls"] for name, stats in client.info("commandstats").items() if "eval" in name)


def at_once(calls):
    async def gathered():
        return await asyncio.gather(*(call() for call in calls), return_exceptions=True)

    return asyncio.run(gathered())


def test_tasks_share_a_few_scripts(each_backend):
    Counter = counter(each_backend)
    Counter(id=1).save()
    rows, query = [Counter.get(1) for _ in range(100)], Counter.find(Counter.id == 1)
    before, step = scripts(each_backend), {"hits": Counter.hits + 1, "total": Counter.total + Decimal("0.10")}
    assert at_once([lambda row=row: row.aupdate(**step) for row in rows]) == [None] * 100
    assert sorted(row.hits for row in rows) == list(range(1, 101))
    assert at_once([lambda: query.aupdate(**step)] * 100) == [1] * 100
    assert scripts(each_backend) - before < 15
    assert (Counter.get(1).hits, str(Counter.get(1).total)) == (200, "20.00")
    with pytest.raises(ConflictError):
        rows[50].save()


def test_a_model_that_was_merged_with_others_can_be_saved(each_backend):
    Counter = counter(each_backend)
    row = Counter(id=1).save()
    at_once([lambda: row.aupdate(hits=Counter.hits + 1), lambda: row.aupdate(stock=Counter.stock + 2)] * 5)
    assert row.save() == Counter.get(1) == Counter(id=1, hits=5, stock=10)


def test_limits_and_conditions_hold_for_each_caller(each_backend):
    Counter = counter(each_backend)
    row = Counter(id=1, stock=10, rank=1).save()
    outcomes = at_once([lambda: row.aupdate(stock=Counter.stock - 1)] * 25)
    assert (outcomes[:10], Counter.get(1).stock) == ([None] * 10, 0)
    assert all(isinstance(outcome, pydantic.ValidationError) for outcome in outcomes[10:])

    row.update(stock=10)
    in_stock = Counter.find(Counter.id == 1, Counter.stock > 0)
    assert at_once([lambda: in_stock.aupdate(stock=Counter.stock - 1)] * 25) == [1] * 10 + [0] * 15

    Counter(id=2, rank=3).save()
    outcomes = at_once([lambda: row.aupdate(rank=Counter.rank + 1)] * 4)
    assert [type(outcome) for outcome in outcomes] == [type(None), *[UniqueError] * 3]


@pytest.mark.parametrize("threads", [1, 30])
def test_threads(lone, threads):
    """Threads are never each other's rivals, so the dearest schedule is that of one thread, where nothing merges."""
    Counter = counter(lone)
    row = Counter(id=1).save()
    before = scripts(lone)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda _: Counter(id=1).update(hits=Counter.hits + 1), range(300)))
    assert scripts(lone) - before < 900
    assert Counter.get(row.id).hits == 300


RIVAL = """
import sys, rlj_om
class Counter(rlj_om.JsonModel):
    id: int = rlj_om.Field(primary_key=True)
    hits: int = rlj_om.Field(default=0, index=True)
    class Meta:
        global_key_prefix, model_key_prefix = sys.argv[2], "counter"
rlj_om.connect(sys.argv[1])
row = Counter.get(1)
import os
for _ in range(3):
    os.fork()
for _ in range(25):
    row.update(hits=Counter.hits + 1)
while True:
    try:
        assert os.wait()[1] == 0
    except ChildProcessError:
        break
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_processes_take_turns(each_backend):
    Counter = counter(each_backend)
    Counter(id=1).save()
    before = scripts(each_backend)
    subprocess.run([sys.executable, "-c", RIVAL, each_backend.url, each_backend.prefix], check=True, timeout=60)
    assert Counter.get(1).hits == 200
    if LONG:  # turns run out on a busy machine, so the next two tests fix the order of events instead
        assert scripts(each_backend) - before < 5 * 200


def test_a_write_that_is_overtaken_whenever_the_row_is_free_takes_a_turn(each_backend):
    class Row(each_backend.base()):
        id: int = Field(primary_key=True)
        mine: int = 0
        theirs: int = 0

        def before_save(self):
            if self.mine and not each_backend.server.call("HEXISTS", Row.make_key("rlj:turns"), "1"):
                overtakers.append(elsewhere(Row(id=1, theirs=len(overtakers) + 1).save))
                assert len(overtakers) < 5

    overtakers = []
    row = Row(id=1).save()
    with trace() as calls:
        row.update(mine=Row.mine + 1)
    assert overtakers and Row.get(1) == Row(id=1, mine=1, theirs=len(overtakers))
    assert calls[0].round_trips < 5


def give_a_rival_the_turn(db, model, milliseconds):
    """Reserve row 1 for a writer that never comes back. Return when that ends, by the server's clock."""
    ends = server_milliseconds(db) + milliseconds
    db.server.call("HSET", model.make_key("rlj:turns"), "1", f"1 {ends}")
    db.server.call("HSET", model.make_key("rlj:meta"), "turns", ends)
    return ends


def server_milliseconds(db):
    seconds, microseconds = map(int, db.server.call("TIME"))
    return seconds * 1000 + microseconds // 1000


def test_a_write_waits_for_a_rivals_turn_and_asks_ever_less_often(each_backend):
    Counter = counter(each_backend)
    row = Counter(id=1).save()
    ends = give_a_rival_the_turn(each_backend, Counter, 200)
    with trace() as calls:
        row.update(hits=Counter.hits + 1)
    assert server_milliseconds(each_backend) >= ends
    # The pauses are at least 1, 2, 4... ms, so eight fill the turn. A slow machine can only ask fewer times.
    assert calls[0].round_trips <= 10


def test_a_slow_write_is_not_starved_by_a_quick_one(each_backend):
    class Row(each_backend.base()):
        id: int = Field(primary_key=True)
        slow: int = 0
        quick: int = 0

        def before_save(self):
            time.sleep(0.01 if self.slow and not done else 0)

    row, done = Row(id=1).save(), []

    def hammer():
        while not done:
            Row(id=1, quick=time.monotonic_ns()).save()

    with ThreadPoolExecutor(1) as pool:
        rival = pool.submit(hammer)
        try:
            row.update(slow=Row.slow + 1)
        finally:
            done.append(True)
        rival.result()
    assert row.slow == 1


def test_the_turn_of_a_writer_that_died_runs_out(each_backend):
    Counter = counter(each_backend)
    row, call = Counter(id=1).save(), each_backend.server.call
    give_a_rival_the_turn(each_backend, Counter, 60)
    row.update(hits=1)
    assert (Counter.get(1).hits, call("EXISTS", Counter.make_key("rlj:turns"))) == (1, 0)


@pytest.mark.parametrize("way", ["row", "query", "threads"])
def test_merged_updates_run_hooks_and_validators_as_their_own_callers(each_backend, way):
    user, thread = ContextVar("user"), threading.local()

    class Post(each_backend.base()):
        id: int = Field(primary_key=True)
        likes: int = 0
        by: list[str] = []

        def before_save(self):
            if self.likes > len(self.by):
                self.by.append(user.get() + thread.suffix)

    async def like(name):
        user.set(name)
        await (Post(id=1) if way == "row" else Post.find(Post.id == 1)).aupdate(likes=Post.likes + 1)

    def like_in_thread(name):
        user.set(name[0])
        thread.suffix = name[1:]
        Post(id=1).update(likes=Post.likes + 1)

    async def main():
        await asyncio.gather(*map(like, names))

    names, thread.suffix = [f"{letter}{number}" for letter in "abcd" for number in range(5)], ""
    Post(id=1).save()
    if way == "threads":
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(like_in_thread, names))
    else:
        asyncio.run(main())
    assert sorted(Post.get(1).by) == names
