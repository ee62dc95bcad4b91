"""No acknowledged write is lost, none is applied twice or by half, and check() stays clean.

RLJ_FAULTS=long runs the full numbers. With -s, each test prints its figures.
"""

import itertools
import random
import time

import pytest

import rlj_om
from rlj_om import SchemaError, ServerError, UnreachableError
from tests.support.bank import LONG, Bank, doomed
from tests.support.maintenance import record_of
from tests.support.proxy import proxy

WRITER_KILLS, SERVER_KILLS, DROPPED_REPLIES, JOB_KILLS = (200, 20, 200, 20) if LONG else (10, 2, 20, 2)

each_kind = pytest.mark.parametrize("kind", ["modules", "redis8"], ids=["search", "buckets"])


@pytest.fixture
def pause():
    """Waits for a random part of some seconds."""
    draw = random.Random(1)
    return lambda seconds: time.sleep(draw.random() * seconds)


def fill(bank, count):
    """Rows that move no money, so that a job has work to do."""
    rows = [bank.new_transfer(f"old-{n}").model_copy(update={"amount": 0}) for n in range(count)]
    for row in bank.Transfer.add(rows):
        bank.note(row.id, "saved")


@each_kind
def test_writers_are_killed(database, kind, tmp_path, pause):
    bank = Bank(database(kind), tmp_path)
    for _ in range(WRITER_KILLS // 2):
        with bank.writer(), bank.writer():
            bank.await_writes(2)
            pause(0.02)
    print(f"\n{WRITER_KILLS} kills of writers: {bank.audit()}")


@each_kind
def test_the_server_is_killed(database, kind, tmp_path, pause):
    db = database(kind, "--appendonly", "yes", "--appendfsync", "always", path=tmp_path / "data")
    bank = Bank(db, tmp_path)
    with bank.writer(UnreachableError), bank.writer(UnreachableError):
        for kill in range(SERVER_KILLS):
            bank.await_writes(10)
            if kill % 4 == 1:
                db.server.call("BGREWRITEAOF")
            pause(0.05)
            db.server.kill()
            db.server.restart()
        bank.await_writes(10)
    print(f"\n{SERVER_KILLS} kills of the server: {bank.audit()}")


@each_kind
def test_replies_are_dropped(database, kind, tmp_path):
    db = database(kind)
    bank = Bank(db, tmp_path)
    with proxy(db.server, delay=0) as lossy, rlj_om.connected(lossy.url):
        fill(bank, 1)
        for n in range(DROPPED_REPLIES // 4):
            transfer, spare = bank.new_transfer(f"lost-{n}"), bank.new_transfer(f"spare-{n}")
            lossy.drop_next_reply(transfer.id.encode())
            bank.book(transfer)
            transfer = transfer if n % 2 else bank.new_transfer(f"kept-{n}")
            lossy.drop_next_reply(transfer.id.encode())
            bank.book(transfer, undo=n % 2)
            lossy.drop_next_reply(spare.id.encode())
            assert spare.save(nx=True) is spare  # a second run would find the row there
            lossy.drop_next_reply(spare.id.encode())
            assert bank.Transfer.delete(spare) == 1
        assert lossy.dropped == DROPPED_REPLIES
    assert "unknown" not in bank.states().values()
    print(f"\n{DROPPED_REPLIES} dropped replies: {bank.audit()}")


@each_kind
def test_the_memory_is_full(database, kind, tmp_path):
    # An option makes it a new server. One that earlier tests have used frees their memory at times of its own.
    db = database(kind, "--maxmemory-policy", "noeviction")
    bank, refusals = Bank(db, tmp_path), 0
    for n in range(11):  # how many more will fit depends on the server's buffers
        bank.book(bank.new_transfer(f"early-{n}", memo="x" * 4000))
    with db.client() as client:
        client.config_set("maxmemory", client.info("memory")["used_memory"] + (8_000_000 if LONG else 600_000))
    for n in itertools.count():
        transfer = bank.new_transfer(f"big-{n}", memo="x" * 4000)
        try:
            bank.book(transfer)
        except ServerError as error:
            assert "out of memory" in str(error)
            refusals += 1
            db.server.call("CONFIG", "SET", "maxmemory", 1_000_000)  # so that freed buffers make no room
            if refusals == 20:
                break
    figures = bank.audit()
    with pytest.raises(ServerError, match="out of memory"):
        rlj_om.migrate(bank.Indexed)
    bank.audit()
    count = bank.Transfer.find().count()
    assert bank.Transfer.find().delete() == count > 10
    assert rlj_om.check(bank.Transfer) == []
    print(f"\nA full memory: {figures}, {refusals} refused")


@each_kind
def test_a_migration_is_killed(database, kind, tmp_path, pause):
    db = database(kind)
    bank, midway = Bank(db, tmp_path), 0
    fill(bank, 1500 if LONG else 300)

    def to_and_fro():
        for model in itertools.cycle([bank.Indexed, bank.Transfer]):
            rlj_om.migrate(model, drop=True)

    for kill in range(JOB_KILLS):
        with bank.writer(), doomed(to_and_fro):
            bank.await_writes(2)
            pause(0.6 if LONG else 0.2)
        midway += any(record_of(db, bank.Transfer)[name] for name in ("building", "unproven", "dropped"))
        bank.audit(bank.Indexed)
        model = (bank.Indexed, bank.Transfer)[kill % 2]
        rlj_om.migrate(model, drop=True)
        assert rlj_om.migrate(model, drop=True, dry_run=True) == []
    print(f"\n{JOB_KILLS} kills of migrate, {midway} in the middle of a stage: {bank.audit()}")


@pytest.mark.parametrize("backend", ["search", "buckets"])
def test_a_conversion_is_killed(database, backend, tmp_path, pause):
    db = database("modules", backend=backend)
    bank, midway = Bank(db, tmp_path), 0
    fill(bank, 1500 if LONG else 300)

    def to_and_fro():
        for target in itertools.cycle(["search", "buckets"]):
            rlj_om.convert(target, bank.Transfer)

    for _ in range(JOB_KILLS):
        with bank.writer(SchemaError):
            bank.await_writes(2)
            with doomed(to_and_fro):
                pause(1.0 if LONG else 0.3)
        midway += any(record_of(db, bank.Transfer)[name] for name in ("converting", "leaving"))
        bank.audit()
        rlj_om.convert(backend, bank.Transfer)
    print(f"\n{JOB_KILLS} kills of convert, {midway} in the middle of a stage: {bank.audit()}")
