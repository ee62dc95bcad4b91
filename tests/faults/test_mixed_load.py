"""Ten minutes of everything at once, on both backends of one 256 MB server, with a migration and a failover.

It runs under `make faults`. RLJ_LOAD_SECONDS changes its length; under four minutes, memory has not yet levelled off.
"""

import asyncio
import itertools
import os
import random
import subprocess
import time
from collections import Counter, deque
from contextlib import ExitStack, suppress
from statistics import median
from typing import NamedTuple

import pytest
import redis.asyncio.sentinel
import redis.sentinel

import rlj_om
from rlj_om import ConflictError, Field, NotFoundError, SnapshotError, UnreachableError
from tests.support import servers
from tests.support.bank import LONG, Bank, doomed
from tests.support.busy_shop import open_cursors
from tests.support.databases import Database

SECONDS = float(os.environ.get("RLJ_LOAD_SECONDS", 600))
ITEMS = 12_000  # more than one RediSearch query lists
LIMIT = ("--maxmemory", "256mb", "--maxmemory-policy", "volatile-lru", "--repl-diskless-sync-delay", "0")

pytestmark = pytest.mark.skipif(not LONG, reason="it takes ten minutes; run make faults")


class Load:
    """The tables of one backend, and one step of each kind of work on them."""

    def __init__(self, db, folder):
        folder.mkdir()
        self.db, self.bank, self.tally = db, Bank(db, folder), folder / "tally"
        base = self.bank.Account.__base__

        class Item(base, index=True):
            id: int = Field(primary_key=True)
            shelf: str = Field(default="a", index=True)
            stock: int = 10

        class Session(base, index=True):
            user: int = Field(index=True)
            data: str

        self.Item, self.Session, self.booked = Item, Session, deque()
        Item.add([Item(id=n) for n in range(ITEMS)])
        rlj_om.migrate(Session)

    def note(self, what):
        with self.tally.open("a") as file:
            file.write(what + "\n")

    def transfer(self, name):
        """Books one, and undoes an old one, so that the table keeps its size."""
        self.bank.book(transfer := self.bank.new_transfer(name))
        self.booked.append(transfer)
        if len(self.booked) > 100:
            self.bank.book(self.booked.popleft(), undo=True)

    def restock(self, draw):
        """Reads two rows and writes both, which loses stock unless transactions are serializable."""

        @rlj_om.atomic
        def move(source, target):
            for item, change in [(self.Item.get(source), -1), (self.Item.get(target), 1)]:
                item.stock += change
                item.save()

        move(*draw.sample(range(0, ITEMS, ITEMS // 8), 2))
        self.note("transactions")

    async def visit(self, draw):
        session = self.Session(user=draw.randrange(50), data="x" * 4000)
        await session.asave(ttl=2)
        await self.Session.find(self.Session.user == session.user).acount()
        self.note("expiring rows")

    async def take_stock(self):
        stocks = [item.stock async for item in self.Item.find(self.Item.shelf == "a").astream()]
        assert (len(stocks), sum(stocks)) == (ITEMS, 10 * ITEMS)
        self.note("whole streams")

    async def give_up(self, draw):
        try:
            async with asyncio.timeout(draw.random() / 20):
                await self.take_stock()
        except TimeoutError:
            self.note("cancelled streams")


class Failover:
    """Only while it lasts may a call fail. The workers see it by its file."""

    def __init__(self, folder):
        self.file = folder / "failover"

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        if isinstance(error, NotFoundError | ConflictError):  # a transfer that the failover lost is undone later
            return self.file.exists()
        recent = self.file.exists() and time.time() < self.file.stat().st_mtime + 40
        return recent and isinstance(error, UnreachableError | SnapshotError)


def blocking_worker(loads, port, failover, name):
    rlj_om.connect(redis.sentinel.Sentinel([(servers.HOST, port)]).master_for("load"))
    draw = random.Random(name)
    for number, load in enumerate(itertools.cycle(loads)):
        with failover:
            load.transfer(f"{name}-{number}")
            load.restock(draw)
        time.sleep(0.005)


def awaiting_worker(loads, port, failover):
    async def repeat(step, pause):
        for load in itertools.cycle(loads):
            with failover:
                await step(load)
            await asyncio.sleep(pause)

    async def main():
        rlj_om.connect(redis.asyncio.sentinel.Sentinel([(servers.HOST, port)]).master_for("load"))
        draw = random.Random(1)
        await asyncio.gather(
            *(repeat(lambda load: load.visit(draw), 0.04) for _ in range(10)),
            *(repeat(lambda load: load.give_up(draw), 0.3) for _ in range(3)),
            repeat(Load.take_stock, 1),
        )

    asyncio.run(main())


class Sample(NamedTuple):
    server_mb: float
    connections: int
    workers_mb: float
    workers_files: int


def sample(server, workers):
    with server.client() as client:
        info = client.info()
    pids = [worker.pid for worker in workers]
    resident = subprocess.check_output(["ps", "-o", "rss=", "-p", ",".join(map(str, pids))]).split()
    files = 0
    with suppress(FileNotFoundError):  # not Linux
        files = sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)
    assert info["evicted_keys"] == 0
    assert all(worker.is_alive() for worker in workers)
    return Sample(info["used_memory"] / 2**20, info["connected_clients"], sum(map(int, resident)) / 2**10, files)


def fail_over(primary, replica, loads, failover):
    """Kills the primary. Only writes that the replica had not confirmed by then become uncertain."""
    safe = [load.bank.states() for load in loads]
    offset = primary.call("ROLE")[1]
    servers.wait_until(lambda: replica.call("ROLE")[4] >= offset, "the replica")
    failover.file.touch()
    primary.kill()
    time.sleep(0.5)  # for replies on their way; Sentinel takes a second to notice
    uncertain = [
        {id for id, state in load.bank.states().items() if was.get(id) != state}
        for load, was in zip(loads, safe, strict=True)
    ]
    servers.wait_until(lambda: replica.call("ROLE")[0] == "master", "the failover")
    return uncertain


def test_a_mixed_load(tmp_path):
    with ExitStack() as running:
        primary = running.enter_context(servers.start("modules", *LIMIT))
        replica = running.enter_context(
            servers.start("modules", *LIMIT, "--replicaof", servers.HOST, str(primary.port))
        )
        servers.wait_until(lambda: replica.call("ROLE")[3] == "connected", "the replica")
        port = running.enter_context(servers.start_sentinel(primary, "load", tmp_path))
        loads, failover, samples = [], Failover(tmp_path), []
        for backend in ("search", "buckets"):
            with rlj_om.connected(primary.url, backend):
                loads.append(Load(Database(replica.url, replica, False, 1), tmp_path / backend))
        running.enter_context(rlj_om.connected(redis.sentinel.Sentinel([(servers.HOST, port)]).master_for("load")))

        def watch(server, share):
            while time.monotonic() < started + share * SECONDS:
                time.sleep(1)
                samples.append(((time.monotonic() - started) / SECONDS, sample(server, workers)))

        with (
            doomed(lambda: blocking_worker(loads, port, failover, "a")) as one,
            doomed(lambda: blocking_worker(loads, port, failover, "b")) as two,
            doomed(lambda: awaiting_worker(loads, port, failover)) as three,
        ):
            workers, started = (one, two, three), time.monotonic()
            watch(primary, 0.2)
            for load in loads:
                assert rlj_om.migrate(load.bank.Indexed)
            watch(primary, 0.55)
            uncertain = fail_over(primary, replica, loads, failover)
            for load in loads:
                load.bank.await_writes(10)
            watch(replica, 1)

        for load, ids in zip(loads, uncertain, strict=True):
            for id in ids:
                load.bank.note(id, "unknown")
            tally = Counter(load.tally.read_text().splitlines())
            print(f"\n{load.tally.parent.name}: {load.bank.audit(load.bank.Indexed)}; {dict(tally)}")
            assert len(tally) == 4
            assert sum(item.stock for item in load.Item.find()) == 10 * ITEMS
            assert rlj_om.check(load.Item, load.Session) == []
            assert open_cursors(load.db) == 0

    def usual(first, last):
        return Sample(*map(median, zip(*(each for at, each in samples if first < at <= last), strict=True)))

    early, late = usual(0.35, 0.55), usual(0.8, 1.1)
    print(f"before the failover: {early}\nat the end: {late}")
    assert late.server_mb <= early.server_mb * 1.1 + 5
    assert late.workers_mb <= early.workers_mb * 1.05 + 5
    assert late.connections <= early.connections + 1
    assert late.workers_files <= early.workers_files + 2
