"""A workload in which a write that is lost, repeated or half applied shows: transfers between accounts."""

import itertools
import multiprocessing
import os
import random
import time
from collections import Counter
from contextlib import contextmanager

import rlj_om
from rlj_om import Field, RljError, UnreachableError
from tests.support.servers import wait_until

LONG = os.environ.get("RLJ_FAULTS") == "long"
ACCOUNTS = 6


@contextmanager
def doomed(work):
    """Runs `work` in a child process, which is killed with SIGKILL at the end of the block."""
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    try:
        yield process
        assert process.is_alive(), "the process failed before it was killed"
    finally:
        process.kill()
        process.join()


class Bank:
    """Writers note each write in a file before sending it, and again once it is acknowledged."""

    def __init__(self, db, folder):
        Base = db.base()

        class Account(Base, index=True):
            id: int = Field(primary_key=True)
            balance: int = Field(default=0, index=True)

        def transfers(indexed):
            class Transfer(Base, index=True):
                id: str = Field(primary_key=True)
                payer: int = Field(foreign_key=Account.id)
                payee: int = Field(foreign_key=Account.id if indexed else None)
                amount: int = Field(index=indexed)
                code: str = Field(unique=True)
                memo: str = Field(default="", full_text_search=indexed)

            return Transfer

        self.Account, self.Transfer, self.Indexed = Account, transfers(False), transfers(True)
        self.journal = folder / "journal"
        self.journal.touch()
        self.names = (f"w{n}" for n in itertools.count())
        rlj_om.migrate(self.Transfer)
        Account.add([Account(id=n) for n in range(ACCOUNTS)])

    def note(self, id, state):
        file = os.open(self.journal, os.O_WRONLY | os.O_APPEND)
        os.write(file, f"{id} {state}\n".encode())
        os.close(file)

    def states(self):
        return dict(line.split() for line in self.journal.read_text().splitlines())

    def acknowledged(self):
        return self.journal.read_text().count("ed\n")

    def new_transfer(self, id, memo="some words"):
        draw = random.Random(id)
        payer, payee = draw.sample(range(ACCOUNTS), 2)
        return self.Transfer(id=id, payer=payer, payee=payee, amount=draw.randint(1, 99), code=id, memo=memo)

    def book(self, transfer, undo=False):
        Account, amount = self.Account, -transfer.amount if undo else transfer.amount
        payer, payee = Account.get_many([transfer.payer, transfer.payee])
        self.note(transfer.id, "unknown")
        try:
            with rlj_om.transaction() as tx:
                tx.update(payer, balance=Account.balance - amount)
                (tx.delete if undo else tx.save)(transfer)
                tx.update(payee, balance=Account.balance + amount)
        except RljError as error:
            if not isinstance(error, UnreachableError):  # a refusal is an answer too
                self.note(transfer.id, "present" if undo else "absent")
            raise
        self.note(transfer.id, "deleted" if undo else "saved")

    def writer(self, tolerated=()):
        """A process that books transfers, and undoes some, until it is killed."""
        name = next(self.names)

        def work():
            for n in itertools.count():
                try:
                    self.book(transfer := self.new_transfer(f"{name}-{n}"))
                    if n % 4 == 3:
                        self.book(transfer, undo=True)
                except tolerated as error:
                    assert isinstance(error, UnreachableError) or "is being converted" in str(error), error
                    time.sleep(0.01)

        return doomed(work)

    def await_writes(self, count):
        wanted = self.acknowledged() + count
        wait_until(lambda: self.acknowledged() >= wanted, "the writers")

    def audit(self, model=None):
        """Fails unless the rows are what the journal says. Returns a line of figures."""
        Account, Transfer = self.Account, model or self.Transfer
        states, balances, stored = self.states(), Counter(), set()
        pairs = Account.find().left_join(Transfer, on=Transfer.payer == Account.id).all()  # at one instant
        for transfer in (transfer for _, transfer in pairs if transfer):
            stored.add(transfer.id)
            balances.update({transfer.payer: -transfer.amount, transfer.payee: transfer.amount})
        assert {account.id: account.balance for account, _ in pairs} == {n: balances[n] for n in range(ACCOUNTS)}
        certain = {id for id, state in states.items() if state != "unknown"}
        assert stored & certain == {id for id in certain if states[id] in ("saved", "present")}
        assert stored <= states.keys() and Transfer.find().count() == len(stored)
        assert rlj_om.check(Account, Transfer) == []
        return f"{self.acknowledged():,} acknowledged writes, {len(states) - len(certain)} unacknowledged"
