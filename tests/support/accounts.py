"""Accounts with cards, and other clients whose transactions a test takes step by step."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from rlj_om import ConflictError, Field, Rel, relation, transaction


def declare(base, count=1, account_rollups=()):
    class Account(base, index=True):
        id: int = Field(primary_key=True)
        owner: str = Field(default="", index=True)
        balance: int = Field(default=0, ge=0, sortable=True)
        note: str = ""
        cards: Rel[list["Card"]] = relation()

        class Meta:
            partitions, rollups = count, list(account_rollups)

    class Card(base, index=True):
        id: int = Field(primary_key=True)
        accountid: int = Field(foreign_key="Account.id", on_delete="cascade")

        class Meta:
            partitions, partition_by = count, "accountid"

    return SimpleNamespace(Account=Account, Card=Card)


def balances(model):
    return {row.id: row.balance for row in model.find()}


def elsewhere(function, *arguments, **options):
    """Runs it as another client would: outside the caller's transaction."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments, **options).result()


class Client:
    """A transaction that stays open in a thread of its own, and takes one step at a time."""

    def __init__(self, stack):
        self._thread = stack.enter_context(ThreadPoolExecutor(1))
        self._block = transaction()
        self(self._block.__enter__)

    def __call__(self, step):
        return self._thread.submit(step).result()

    def call(self, owner, name, /, *arguments, **options):
        return self(lambda: getattr(owner, name)(*arguments, **options))

    def _exit(self, error):
        self.call(self._block, "__exit__", error and type(error), error, None)

    def commit(self):
        """Whether it went through."""
        try:
            self._exit(None)
        except ConflictError:
            return False
        return True

    def abort(self):
        self._exit(KeyboardInterrupt())


class AsyncClient(Client):
    """The same in a task, through the async calls. The tasks of one test share a loop."""

    def __init__(self, loop):
        self._loop, self._steps, self._block = loop, asyncio.Queue(), transaction()
        self._task = loop.create_task(self._serve())
        self(self._block.__aenter__)

    async def _serve(self):
        while True:
            step, outcome = await self._steps.get()
            try:
                result = step()
                outcome.set_result(await result if inspect.isawaitable(result) else result)
            except Exception as error:
                outcome.set_exception(error)

    def __call__(self, step):
        self._steps.put_nowait((step, outcome := self._loop.create_future()))
        return self._loop.run_until_complete(outcome)

    def call(self, owner, name, /, *arguments, **options):
        return super().call(owner, "__aexit__" if name == "__exit__" else f"a{name}", *arguments, **options)
