"""A block costs in proportion to its steps, and its commit is a short step for the server."""

import gc
import random
import sqlite3
import sys
import time
from contextlib import closing, nullcontext, suppress

import pytest

import rlj_om
from rlj_om import ConflictError, Field, UniqueError, func, transaction
from rlj_om.transactions import footprints
from rlj_om.transactions.session import RecordedRead
from tests.support.accounts import declare, elsewhere


def calls_made_by(function):
    """Count the calls of Python functions, which unlike time do not depend on the machine."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def get_or_create(tx, Account, Card, key):
    Account.get_or_create(owner=f"owner {key}", defaults={"id": -1 - key})


def savepoint(tx, Account, Card, key):
    Account.create(id=-1 - key)
    with pytest.raises(UniqueError), transaction():
        Account.create(id=key)


def cascade(tx, Account, Card, key):
    Account.delete(key)


def checked(tx, Account, Card, key):
    with transaction():
        Card.create(id=-1 - key, accountid=key)
        tx.check()


def join(tx, Account, Card, key):
    Card.create(id=-1 - key, accountid=key)
    assert len(Account.find(Account.id == key).include(Account.cards).one().cards) == 2


def in_a_range(tx, Account, Card, key):
    Account.find(Account.balance > key - 1, Account.balance < key + 1).update(note="seen")


def next_number(tx, Account, Card, key):
    Account.create(id=-1 - key, balance=Account.find().sort_by("-balance").first().balance + 1)


def claim(tx, Account, Card, key):
    [taken] = Account.find(Account.note != "taken").sort_by("id").limit(1).claim(note="taken")
    assert taken.id == key


def claim_in_no_order(tx, Account, Card, key):
    Account.create(id=1000 + key)
    assert len(Account.find(Account.note == "").limit(1).claim(note="taken")) == 1


def claim_and_give_one_back(tx, Account, Card, key):
    queue = Account.find(Account.note == "").sort_by("-id").limit(1)
    with suppress(ZeroDivisionError), transaction():
        [given_back] = queue.claim(note="taken")
        raise ZeroDivisionError
    assert [row.id for row in queue.claim(note="taken")] == [given_back.id]


def count(tx, Account, Card, key):
    Account.create(id=-1 - key, owner="new")
    Card.delete(key)
    assert Account.find(Account.owner == "new").count() == key + 1 == Account.find(Account.id < 0).count()
    assert Card.find(Card.id <= 1000).count() == Card.find().count()


STEPS = [get_or_create, savepoint, cascade, checked, join, in_a_range, next_number]


@pytest.mark.parametrize("step", [*STEPS, claim, claim_in_no_order, claim_and_give_one_back, count])
def test_a_loop_in_a_block_is_linear(each_backend, step, monkeypatch):
    monkeypatch.setattr(footprints, "_MOST_INDEX_COUNTS", 10)

    def cost(count):
        tables = declare(each_backend.base())
        Account, Card = tables.Account, tables.Card
        Account.add([Account(id=key, balance=key) for key in range(count)])
        Card.add([Card(id=key, accountid=key) for key in range(count)])

        def loop():
            with transaction() as tx:
                for key in range(count):
                    step(tx, Account, Card, key)

        with rlj_om.trace() as calls:
            return calls_made_by(loop), sum(call.rows_read for call in calls)

    (small_calls, small_rows), (calls, rows) = cost(20), cost(120)
    assert calls < 7 * small_calls and rows <= 8 * small_rows


def test_queries_find_the_blocks_own_rows_through_savepoints(each_backend):
    Account, draw = declare(each_backend.base()).Account, random.Random(1)
    stored = [(key, draw.choice("ab"), draw.randrange(8)) for key in range(0, 180, 2)]
    Account.add([Account(id=key, owner=owner, balance=balance) for key, owner, balance in stored])
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as oracle, transaction():
        oracle.execute("create table account (id integer primary key, owner, balance)")
        oracle.executemany("insert into account values (?, ?, ?)", stored)
        for _ in range(120):
            key, owner, balance = draw.randrange(30), draw.choice("abc"), draw.randrange(8)
            oracle.execute("savepoint step")
            with suppress(ZeroDivisionError), transaction():
                if draw.random() < 0.2:
                    Account.delete(key), oracle.execute("delete from account where id = ?", [key])
                else:
                    Account(id=key, owner=owner, balance=balance).save()
                    oracle.execute("replace into account values (?, ?, ?)", [key, owner, balance])
                condition, text = draw.choice(
                    [
                        (Account.owner == owner, f"owner = '{owner}'"),
                        (Account.balance << [balance, 3], f"balance in ({balance}, 3)"),
                        ((Account.balance >= balance) & (Account.balance < 6), f"balance >= {balance} and balance < 6"),
                        ((Account.id <= key) & (Account.owner == "a"), f"id <= {key} and owner = 'a'"),
                    ]
                )
                expected = oracle.execute(f"select * from account where {text} order by id").fetchall()
                assert Account.find(condition).sort_by("id").select("id", "owner", "balance").all() == expected
                best = oracle.execute(f"select id from account where {text} order by balance desc, id limit 2 offset 1")
                assert Account.find(condition).sort_by("-balance").select("id").offset(1).limit(2).all() == list(best)
                assert Account.find(condition).count() == len(expected)
                order, order_text = draw.choice([("id", "id"), ("-balance", "balance desc, id")])
                free = oracle.execute(f"select id from account where owner != 'c' order by {order_text} limit 1")
                free, queue = free.fetchall(), Account.find(Account.owner != "c").sort_by(order).limit(1)
                assert [(row.id,) for row in queue.claim(owner="c")] == free
                oracle.executemany("update account set owner = 'c' where id = ?", free)
                if draw.random() < 0.3:
                    oracle.execute("rollback to step")
                    raise ZeroDivisionError


@pytest.mark.parametrize("rival", [-1, 15, 99])
def test_a_row_that_jumps_the_queue_between_a_blocks_claims_is_a_conflict(each_backend, rival):
    Account = declare(each_backend.base()).Account
    Account.add([Account(id=key) for key in (10, 20, 30, 40)])
    queue = Account.find(Account.note == "").sort_by("id").limit(1)
    with pytest.raises(ConflictError) if rival < 30 else nullcontext(), transaction():
        queue.claim(note="taken"), queue.claim(note="taken")
        elsewhere(Account.create, id=rival)
        queue.claim(note="taken")


def test_a_count_is_a_conflict_if_a_rival_changes_a_row_that_the_block_has_replaced(each_backend):
    Account = declare(each_backend.base()).Account
    Account.add([Account(id=1, owner="a"), Account(id=2, owner="b")])
    with pytest.raises(ConflictError), transaction():
        Account(id=1, owner="c").save()
        assert Account.find(Account.owner == "a").count() == 0
        elsewhere(Account.add, [Account(id=1, owner="b"), Account(id=2, owner="a")])  # the stored count is the same


@pytest.mark.parametrize("writes", [True, False])
@pytest.mark.parametrize("change", [None, "another row", "a row that was read", "expiry"])
def test_many_reads_are_rechecked_in_several_short_scripts(each_backend, writes, change):
    class Sale(each_backend.base()):
        id: int = Field(primary_key=True)
        shop: int = Field(index=True)
        amount: int = 1

    Sale.add([Sale(id=key, shop=1) for key in range(800)])
    if change == "expiry":
        Sale(id=0, shop=1).save(ttl=60)
    outcome = pytest.raises(ConflictError) if change in ("a row that was read", "expiry") else nullcontext()
    with rlj_om.trace() as calls, outcome, transaction():
        for _ in range(15):
            assert Sale.find(Sale.shop == 1).select(func.sum(Sale.amount)).one() == (800,)
        if writes:
            Sale(id=-1, shop=9).save()
        if change == "expiry":
            elsewhere(Sale(id=0, shop=1).expire, 0.001)
            time.sleep(0.005)
        elif change:
            elsewhere(Sale(id=900, shop=1 if change == "a row that was read" else 2).save)
    assert calls[-1].operation == "commit" and calls[-1].round_trips >= 3


@pytest.mark.parametrize("changed", ["credit", "debit"])
def test_each_part_of_a_large_statement_is_rechecked_by_its_own_constants(bank, monkeypatch, changed):
    monkeypatch.setattr(footprints, "MOST_ROWS", 0)
    Account = bank.Account
    parts = [f"(select count(*) from account where owner = '{owner}')" for owner in ("credit", "debit")]
    with pytest.raises(ConflictError), transaction():
        rlj_om.sql(f"select {parts[0]} - {parts[1]}", models=[Account])
        elsewhere(Account.create, id=3, owner=changed)
        Account.create(id=4)


@pytest.mark.parametrize("chance", ["random()", "randomblob(8)", "random() + julianday('now')"])
def test_a_statement_that_depends_on_chance_does_not_conflict_with_itself(bank, monkeypatch, chance):
    monkeypatch.setattr(footprints, "MOST_ROWS", 0)
    with transaction():
        [(key, _)] = rlj_om.sql(f"select id, {chance} from account order by 2 limit 1", models=[bank.Account])
        bank.Account.get(key).update(note="won")
    assert bank.Account.find(bank.Account.note == "won").count() == 1


def test_an_ended_block_leaves_no_reads_for_the_garbage_collector(bank):
    gc.collect()
    gc.disable()
    try:
        before = sum(type(item) is RecordedRead for item in gc.get_objects())
        with transaction():
            bank.Account.get(1).update(note=str(bank.Account.find().count()))
        assert sum(type(item) is RecordedRead for item in gc.get_objects()) <= before
    finally:
        gc.enable()
