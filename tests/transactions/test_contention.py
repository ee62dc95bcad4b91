"""Every @atomic call finishes, whoever else is writing, and one that dies holds nobody up for long."""

import asyncio
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import rlj_om
from rlj_om import atomic, autonomous, func
from rlj_om.write import reservations
from tests.support.accounts import balances, elsewhere

READS = {
    "get": lambda Account: Account.get(1).balance,
    "by key": lambda Account: Account.find(Account.id == 1).one().balance,
    "by index": lambda Account: len(Account.find(Account.owner == "ann").all()),
    "count": lambda Account: Account.find(Account.owner == "ann").count(),
    "scan": lambda Account: Account.find(Account.note == "").select(func.sum(Account.balance)).one(),
    "sql": lambda Account: rlj_om.sql("select sum(balance) over () from account", models=[Account]),
}


class Rival:
    """A plain writer that changes every read's answer during each run, unless it is made to wait."""

    def __init__(self, Account):
        self.Account, self.threads = Account, []

    def write(self, key):
        with rlj_om.transaction() as tx:
            tx.update(self.Account(id=1), balance=self.Account.balance + 1)
            tx.save(self.Account(id=key, owner="ann"))

    def overtake(self, wait):
        assert len(self.threads) < 12, "the function is starving"
        self.threads.append(threading.Thread(target=self.write, args=[100 + len(self.threads)]))
        self.threads[-1].start()
        self.threads[-1].join(wait)

    def finish(self):
        for thread in self.threads:
            thread.join()


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("writes", [True, False])
def test_a_function_wins_however_it_has_read(bank, read, writes):
    Account, rival = bank.Account, Rival(bank.Account)

    @atomic
    def handler():
        READS[read](Account)
        rival.overtake(wait=0.04)
        if writes:
            bank.Card.create(id=1, accountid=2)

    try:
        handler()
    finally:
        rival.finish()
    assert (Account.get(1).balance, bank.Card.find().count()) == (10 + len(rival.threads), writes)


def test_a_function_that_is_slower_than_the_lease_wins_too(bank, monkeypatch):
    monkeypatch.setattr(reservations, "LEASE_MS", 120)
    monkeypatch.setattr(reservations, "_RENEWED_EVERY", 0.02)
    Account, rival = bank.Account, Rival(bank.Account)

    @atomic
    def handler():
        account = Account.get(1)
        rival.overtake(wait=0)
        time.sleep(0.25)
        account.update(balance=account.balance + 100)

    try:
        handler()
    finally:
        rival.finish()
    assert Account.get(1).balance == 110 + len(rival.threads)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_dead_caller_keeps_its_rows_for_under_a_second(bank):
    Account, runs = bank.Account, []

    @atomic
    def handler():
        runs.append(Account.get(1))
        if len(runs) == 3:
            os._exit(0)
        elsewhere(Account.find(Account.id == 1).update, balance=len(runs))
        time.sleep(0.4 * (len(runs) == 2))  # so that it asks for longer than the lease

    child = multiprocessing.get_context("fork").Process(target=handler)
    child.start()
    child.join()
    with bank.db.client() as client:
        ends = int(client.hget(Account.make_key("rlj:turns"), "1").split()[1])
        seconds, microseconds = client.time()
    assert ends - (seconds * 1000 + microseconds // 1000) <= 750
    assert Account.find(Account.id == 1).update(balance=7) == 1


def test_autonomous_writes_pass_the_functions_own_reservation(bank):
    Account, runs = bank.Account, []

    @atomic
    def handler():
        runs.append(Account.find(Account.owner == "ann").count())
        if len(runs) < 3:
            elsewhere(Account.create, id=100 + len(runs), owner="ann")
        with autonomous(), rlj_om.trace() as calls:
            Account.create(id=200 + len(runs), owner="log")
        return calls[0].round_trips

    assert handler() <= 3 and len(runs) == 3


@pytest.mark.parametrize("read", ["get", "find"])
def test_callers_in_one_process_take_gapless_numbers_with_few_wasted_runs(any_bank, read):
    Account, runs = any_bank.Account, []

    @atomic
    def take(_):
        runs.append(row := Account.get(1) if read == "get" else Account.find(Account.id == 1).one())
        row.balance += 1
        return row.save().balance

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(take, range(100))) == list(range(11, 111))
    assert balances(Account)[1] == 110 and len(runs) < 250


def test_a_row_that_is_handed_to_the_next_caller_is_still_rechecked(bank):
    Account = bank.Account

    @atomic
    async def take():
        row = await Account.aget(1)
        await row.aupdate(balance=row.balance + 1)

    async def caller(number):
        for _ in range(10):
            await (take() if number else Account.find(Account.id == 1).aupdate(balance=Account.balance + 1))

    async def main():
        await asyncio.gather(*map(caller, range(6)))

    asyncio.run(main())
    assert Account.get(1).balance == 70
