"""What joins a block, what its reads see, savepoints, callbacks and @atomic."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime

import pytest
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient

import rlj_om
from rlj_om import (
    ConflictError,
    DeletedError,
    NotFoundError,
    QueryError,
    UniqueError,
    atomic,
    exists,
    func,
    on_commit,
    transaction,
)
from tests.support.accounts import balances, elsewhere


def test_every_write_joins_and_every_read_sees_it(any_bank):
    Account, Card = any_bank.Account, any_bank.Card
    Card.add([Card(id=1, accountid=1), Card(id=2, accountid=2)])
    with pytest.raises(ZeroDivisionError), transaction():
        Account.create(id=3, owner="ann", balance=5)
        Account.add([Account(id=4, balance=40), Account(id=5)])
        Card(id=3, accountid=3).save()
        Account.get(1).update(balance=Account.balance + 1)
        assert Account.find(Account.owner == "ann").update(note="hers") == 2
        assert (Account.delete(2), Account.delete(2), Account.delete_many([5, 5, 9])) == (1, 0, 1)
        Account.get(4).expire(100)

        assert balances(Account) == {1: 11, 3: 5, 4: 40}
        assert [row.id for row in Account.find().sort_by("balance").limit(2).stream()] == [3, 1]
        assert Account.find(Account.note == "hers").join(Card).select(Card.id).sort_by(Card.id).all() == [(1,), (3,)]
        assert [len(row.cards) for row in Account.find().include(Account.cards).sort_by("id")] == [1, 1, 0]
        assert (Card.find().count(), Account.find(~exists(Card)).count()) == (2, 1)
        assert Account.find().select(func.sum(Account.balance)).all() == [(56,)]
        assert Card.get_many([2]) == [None] and 90 < Account.get(4).ttl() <= 101
        assert elsewhere(balances, Account) == {1: 10, 2: 20}
        raise ZeroDivisionError
    assert (balances(Account), Card.find().count()) == ({1: 10, 2: 20}, 2)


@pytest.mark.parametrize(
    "statement", ["select sum(balance) from account", "select sum(balance) over () from account limit 1"]
)
def test_sql_is_a_read_like_any_other(bank, statement):
    Account = bank.Account
    with pytest.raises(ConflictError), transaction():
        Account.create(id=3, balance=5)
        query = rlj_om.Statement(statement, models=[Account])
        assert query.all() == list(query.stream()) == [(35,)]
        elsewhere(Account.create, id=4, balance=1)


def test_a_model_follows_the_block_and_its_undoing(bank):
    account = bank.Account.get(1)
    with suppress(ZeroDivisionError), transaction():
        account.update(balance=bank.Account.balance + 5, note="undone")
        assert account.balance == 15
        raise ZeroDivisionError
    assert (account.balance, account.note) == (10, "")
    with transaction():
        account.update(note="first")
        account.note = "second"
        account.save()
        bank.Account.find().update(balance=7)
        account.refresh()
        account.owner = "eve"
        account.save()
    assert account == bank.Account.get(1) == bank.Account(id=1, owner="eve", balance=7, note="second")
    assert account.save()


def test_a_row_is_consumed_once(bank):
    Account = bank.Account
    mine, theirs, changed = Account.get(1), Account.get(1), Account.get(2)
    with transaction() as tx:
        tx.delete(theirs)
    Account.get(2).update(note="edited")
    for row, error in ((mine, DeletedError), (changed, ConflictError)):
        with pytest.raises(error), transaction() as tx:
            tx.delete(row)
            tx.save(Account(id=3))
    assert balances(Account) == {2: 20}


@pytest.mark.parametrize("queued", [True, False])
def test_a_failed_condition_stops_the_transaction(bank, queued):
    Account = bank.Account
    for key, condition, error in ((2, "nx", UniqueError), (3, "xx", NotFoundError)):
        with pytest.raises(error) as refusal, transaction() as tx:
            Account.get(1).update(balance=0)
            with suppress(error):
                tx.save(Account(id=key), **{condition: True}) if queued else Account(id=key).save(**{condition: True})
        assert (refusal.value.model, refusal.value.key) == (Account, key)
    assert balances(Account) == {1: 10, 2: 20}


def test_a_savepoint_drops_only_its_own_writes_and_callbacks(bank):
    Account, called = bank.Account, []
    with transaction() as tx:
        Account.create(id=3)
        with pytest.raises(UniqueError), transaction():
            Account.delete(1)
            on_commit(lambda: called.append("dropped"))
            Account.create(id=2)
        with transaction():
            Account.create(id=4)
            on_commit(lambda: called.append(sorted(balances(Account))))
        with pytest.raises(ValueError, match="balance"):
            Account.get(1).update(balance=Account.balance - 11)
        tx.on_commit(lambda: called.append("last"))
        assert not called and sorted(balances(Account)) == [1, 2, 3, 4]
    assert called == [[1, 2, 3, 4], "last"]


def test_what_a_dropped_savepoint_read_is_rechecked(bank):
    Account = bank.Account
    with pytest.raises(ConflictError), transaction():
        with suppress(UniqueError), transaction():
            Account.create(id=2)
        Account.create(id=3, note="since 2 is taken")
        elsewhere(Account.delete, 2)


def test_a_failed_callback_neither_stops_the_others_nor_repeats_the_function(bank):
    called = []

    def fail():
        raise ConflictError("from the callback")

    @atomic
    def deposit():
        bank.Account.get(1).update(balance=bank.Account.balance + 1)
        on_commit(fail)
        on_commit(lambda: called.append(1))

    with pytest.raises(ConflictError, match="from the callback"):
        deposit()
    assert (called, bank.Account.get(1).balance) == ([1], 11)


def test_an_error_that_comes_of_skewed_reads_is_a_conflict(bank):
    Account, runs = bank.Account, []

    @atomic
    def audit():
        first = Account.get(1).balance
        if not runs:
            runs.append(elsewhere(Account.add, [Account(id=1, balance=0), Account(id=2, balance=30)]))
        assert first + Account.get(2).balance == 30
        return first

    assert audit() == 0


def test_atomic_gives_up_where_running_again_cannot_help(bank):
    stale, runs = bank.Account.get(1), []
    bank.Account.get(1).update(balance=0)

    @atomic
    def save():
        runs.append(stale.save())

    with pytest.raises(ConflictError):
        save()
    assert len(runs) == 1


def test_counting_then_inserting_does_not_overbook(any_bank):
    Card = any_bank.Card

    @atomic
    def issue(number):
        if Card.find(Card.accountid == 1).count() < 3:
            time.sleep(0.002)
            return Card.create(id=number, accountid=1)

    with ThreadPoolExecutor(8) as pool:
        assert sum(map(bool, pool.map(issue, range(8)))) == Card.find().count() == 3


def test_calls_that_lost_one_row_do_not_all_run_again_at_once(bank):
    runs = []

    @atomic
    async def deposit():
        runs.append(account := await bank.Account.aget(1))
        await account.aupdate(balance=account.balance + 1)

    async def together():
        await asyncio.gather(*(deposit() for _ in range(50)))

    asyncio.run(together())
    assert bank.Account.get(1).balance == 60 and len(runs) < 120


def test_reads_in_other_partitions_are_rechecked(any_bank):
    """Each takes from its own account, if the two together can afford it."""
    Account = any_bank.Account
    Account.add([Account(id=key, balance=100) for key in range(1, 7)])

    @atomic
    def withdraw(key):
        if sum(Account.get(other).balance for other in range(1, 7)) >= 600 - 20:
            Account.get(key).update(balance=Account.balance - 10)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(withdraw, range(1, 7)))
    assert sum(balances(Account).values()) == 570


def test_writes_go_to_the_tenant_that_they_were_made_for(bank):
    Account = bank.Account
    with transaction():
        with rlj_om.using(prefix="acme"):
            Account.create(id=7)
        with pytest.raises(QueryError, match="another prefix"):
            Account.create(id=8)
    with rlj_om.using(prefix="acme"):
        assert balances(Account) == {7: 0}
    assert sorted(balances(Account)) == [1, 2]


def test_what_cannot_join_is_refused(bank):
    async def later(): ...

    with transaction() as tx:
        with pytest.raises(QueryError, match="pipeline"):
            bank.Account(id=3).save(pipeline=bank.Account.db().pipeline())
        with pytest.raises(QueryError, match="await"):
            tx.on_commit(later)
    with pytest.raises(QueryError, match="generator"):
        atomic(lambda: (yield))


def test_a_model_that_replaces_a_row_keeps_its_time_however_often_it_is_saved(each_backend):
    class Page(each_backend.base()):
        id: int = rlj_om.Field(primary_key=True)
        made: datetime = rlj_om.Field(auto_now_add=True)

    old, replacing, new = Page.create(id=1), Page(id=1), Page(id=2)
    with transaction():
        replacing.save().save()
        made = new.save().made
        assert new.save().made == made
    assert (replacing.made, Page.get(1).made, new.made, Page.get(2).made) == (old.made, old.made, made, made)


def test_a_row_is_deleted_once(bank):
    account = bank.Account.get(1)
    with transaction():
        assert [account.delete(), account.delete()] == [1, 0]


def test_a_dependency_covers_a_plain_handler_or_is_refused(bank):
    app = FastAPI()

    async def covering():
        async with transaction():
            yield

    def plain():
        with transaction():
            yield

    def handler(id: int):
        return bank.Account.create(id=id).id / (id - 3)

    for dependency in (covering, plain):
        app.get(f"/{dependency.__name__}", dependencies=[Depends(dependency, scope="function")])(handler)

    async def ended():
        async with transaction():
            await bank.Account.acreate(id=6)
        yield

    async def awaiting():
        await bank.Account.acreate(id=4)

    app.get("/late", dependencies=[Depends(covering)])(handler)
    app.get("/awaiting", dependencies=[Depends(covering)])(awaiting)
    app.get("/ended", dependencies=[Depends(ended)])(handler)
    with TestClient(app) as http:
        with pytest.raises(ZeroDivisionError):
            http.get("/covering?id=3")
        with pytest.raises(QueryError, match="async def"):
            http.get("/plain?id=4")
        for path in ("/late?id=4", "/awaiting"):
            with pytest.raises(QueryError, match="after the response"):
                http.get(path)
        assert http.get("/ended?id=7").is_success
        assert http.get("/covering?id=5").is_success
    assert sorted(balances(bank.Account)) == [1, 2, 5, 6, 7]


def test_a_count_sees_the_blocks_rows_after_a_child_table_is_set_up_in_it(each_backend):
    base = each_backend.base()

    class Parent(base):
        id: int = rlj_om.Field(primary_key=True, auto=True)

    class Child(base):
        parentid: int = rlj_om.Field(foreign_key=Parent.id)

    with transaction():
        assert Parent.create() == Parent.find().one()
        Child.create(parentid=1)
        assert Parent.find().count() == 1
