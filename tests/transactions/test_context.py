"""Who is in a block: its own code, its tasks and `to_thread`, one call at a time; not plain threads or forks."""

import asyncio
import os
import queue
import threading
from contextlib import nullcontext, suppress

import anyio
import pytest

import rlj_om
from rlj_om import Field, QueryError, UniqueError, atomic, autonomous, on_commit, transaction
from rlj_om.private_server import private_server
from tests.support.accounts import balances, elsewhere


class Stop(Exception): ...


async def by_gather(helper):
    await asyncio.gather(helper(3), helper(4))


async def by_task_group(helper):
    async with asyncio.TaskGroup() as group:
        group.create_task(helper(3))
        group.create_task(helper(4))


async def by_wait_for(helper):
    await asyncio.wait_for(by_gather(helper), 30)


async def by_threads(helper):
    await asyncio.gather(*(asyncio.to_thread(asyncio.run, helper(key)) for key in (3, 4)))


@pytest.mark.parametrize("start", [by_gather, by_task_group, by_wait_for, by_threads])
def test_tasks_commit_and_roll_back_with_their_block(bank, start):
    Account, called = bank.Account, []

    async def helper(key):
        await Account.acreate(id=key, balance=(await Account.aget(1)).balance)
        on_commit(lambda: called.append(key))

    @atomic
    async def open_accounts(fail):
        await Account.find(Account.id == 1).aupdate(balance=11)
        await start(helper)
        if fail:
            raise Stop

    with pytest.raises(Stop):
        asyncio.run(open_accounts(fail=True))
    assert (balances(Account), called) == ({1: 10, 2: 20}, [])
    asyncio.run(open_accounts(fail=False))
    assert (balances(Account), sorted(called)) == ({1: 11, 2: 20, 3: 11, 4: 11}, [3, 4])


def test_calls_that_share_a_block_run_one_at_a_time(bank):
    Account = bank.Account
    head = Account.find(Account.note == "").sort_by("id").limit(1)

    @atomic
    async def admit(key):
        if await Account.find(Account.owner == "guest").acount() < 2:
            await Account.acreate(id=key, owner="guest")

    async def main():
        async with transaction():
            claims = await asyncio.gather(head.aclaim(note="a"), asyncio.to_thread(head.claim, note="b"))
            made = await asyncio.gather(*(Account.aget_or_create(owner="eve", defaults={"id": n}) for n in (3, 4, 5)))
            await asyncio.gather(*map(admit, range(10, 15)))
        return sorted(row.id for [row] in claims), [created for _, created in made]

    assert asyncio.run(main()) == ([1, 2], [True, False, False])
    assert sorted(balances(Account)) == [1, 2, 3, 10, 11]


def test_one_tasks_savepoint_drops_nothing_of_anothers(bank):
    Account, called = bank.Account, []

    async def failing():
        with suppress(Stop):
            async with transaction():
                await asyncio.gather(Account.acreate(id=3), Account.acreate(id=4))
                raise Stop

    async def queuing(tx):
        tx.save(Account(id=5))
        tx.on_commit(lambda: called.append(5))
        assert [row.id for row in await Account.find(Account.id > 2).aall()] == [5]

    async def main():
        async with transaction() as tx:
            await asyncio.gather(failing(), queuing(tx))

    asyncio.run(main())
    assert (sorted(balances(Account)), called) == ([1, 2, 5], [5])


def test_a_blocking_call_does_not_wait_for_a_task_of_its_own_loop(bank):
    async def blocking():
        with pytest.raises(QueryError, match="await"):
            bank.Account.create(id=4)

    async def main():
        async with transaction():
            await asyncio.gather(bank.Account.acreate(id=3), blocking())

    asyncio.run(main())
    assert sorted(balances(bank.Account)) == [1, 2, 3]


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_a_helper_that_outlives_its_block_stops_the_commit(bank, in_thread, nested):
    Account, has_written, may_go_on = bank.Account, threading.Event(), threading.Event()

    def work_in_thread():
        Account.create(id=3)
        has_written.set()
        may_go_on.wait(30)
        Account.create(id=4)

    async def work():
        await Account.acreate(id=3)
        has_written.set()
        await asyncio.to_thread(may_go_on.wait, 30)
        await Account.acreate(id=4)

    async def outlived():
        with pytest.raises(QueryError, match="still running"):
            async with transaction():
                await Account.acreate(id=5)
                helper = asyncio.create_task(asyncio.to_thread(work_in_thread) if in_thread else work())
                await asyncio.to_thread(has_written.wait, 30)
        may_go_on.set()
        with pytest.raises(QueryError, match="has ended"):
            await helper

    asyncio.run(atomic(outlived)() if nested else outlived())
    assert sorted(balances(Account)) == [1, 2]


async def in_a_task_group(Account, key):
    async with asyncio.TaskGroup() as group:
        group.create_task(Account.acreate(id=key))


async def in_a_task_group_of_anyio(Account, key):
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: Account.acreate(id=key))


DELEGATIONS = {
    "create_task": lambda Account, key: asyncio.create_task(Account.acreate(id=key)),
    "gather": lambda Account, key: asyncio.gather(Account.acreate(id=key)),
    "wait_for": lambda Account, key: asyncio.wait_for(Account.acreate(id=key), 30),
    "shield": lambda Account, key: asyncio.shield(Account.acreate(id=key)),
    "as_completed": lambda Account, key: next(asyncio.as_completed([Account.acreate(id=key)])),
    "TaskGroup": in_a_task_group,
    "to_thread": lambda Account, key: asyncio.to_thread(Account.create, id=key),
    "a thread of a task": lambda Account, key: asyncio.gather(asyncio.to_thread(Account.create, id=key)),
    "anyio's group": in_a_task_group_of_anyio,
    "anyio's thread": lambda Account, key: anyio.to_thread.run_sync(lambda: Account.create(id=key)),
}


@pytest.mark.parametrize("delegation", DELEGATIONS)
def test_a_task_that_has_used_the_block_only_through_others_may_not_outlive_it(bank, delegation):
    create, has_written, block_has_ended = DELEGATIONS[delegation], asyncio.Event(), asyncio.Event()

    async def straggler():
        await create(bank.Account, 3)
        has_written.set()
        await block_has_ended.wait()
        await asyncio.gather(bank.Account.acreate(id=4))

    async def main():
        with pytest.raises(QueryError, match="still running"):
            async with transaction():
                task = asyncio.create_task(straggler())
                await has_written.wait()
        block_has_ended.set()
        with pytest.raises(QueryError, match="has ended"):
            await task

    asyncio.run(main())
    assert sorted(balances(bank.Account)) == [1, 2]


def test_tasks_that_have_no_part_in_the_block_may_outlive_it(bank):
    block_has_ended = asyncio.Event()

    async def later():
        await block_has_ended.wait()
        await bank.Account.acreate(id=99)

    async def request():
        async with transaction():
            background = asyncio.create_task(later())
            for key, create in enumerate(DELEGATIONS.values(), start=3):
                await create(bank.Account, key)
        block_has_ended.set()
        await background

    async def main():
        await asyncio.gather(request())

    asyncio.run(main())
    assert len(balances(bank.Account)) == 2 + len(DELEGATIONS) + 1


def test_when_one_gathered_helper_fails_the_others_write_nothing(bank):
    Account = bank.Account

    async def slow():
        for key in range(3, 9):
            await Account.acreate(id=key)

    async def main():
        with pytest.raises(UniqueError):
            async with transaction():
                helpers = [asyncio.create_task(slow()), asyncio.create_task(Account.acreate(id=1))]
                await asyncio.gather(*helpers)
        with pytest.raises((QueryError, UniqueError)):  # the failed create stays in the block, and fails later calls
            await helpers[0]

    asyncio.run(main())
    assert sorted(balances(Account)) == [1, 2]


@pytest.mark.parametrize("in_savepoint", [False, True])
@pytest.mark.parametrize("left_behind", ["task", "task's helper", "gathered thread", "cancelled thread"])
def test_a_helper_that_a_failed_block_was_waiting_for_commits_nothing_later(bank, left_behind, in_savepoint):
    Account, outcomes = bank.Account, queue.Queue()
    has_started, has_failed = threading.Event(), threading.Event()

    def credit():
        has_started.set()
        has_failed.wait(30)
        try:
            outcomes.put(Account.create(id=4))
        except QueryError as refusal:
            outcomes.put(refusal)

    async def credit_in_task():
        has_started.set()
        await asyncio.to_thread(has_failed.wait, 30)
        await (asyncio.create_task(credit_now()) if left_behind == "task's helper" else credit_now())

    async def credit_now():
        credit()

    async def debit():
        await Account.acreate(id=3)
        await asyncio.to_thread(has_started.wait, 30)
        raise Stop

    async def transfer():
        if left_behind != "cancelled thread":
            return await asyncio.gather(
                debit(), credit_in_task() if "task" in left_behind else asyncio.to_thread(credit)
            )
        async with asyncio.TaskGroup() as group:
            group.create_task(debit())
            group.create_task(asyncio.to_thread(credit))

    async def main():
        async with transaction() if in_savepoint else nullcontext():
            with pytest.raises((Stop, ExceptionGroup)):
                async with transaction():
                    await transfer()
            has_failed.set()
            return await asyncio.to_thread(outcomes.get, timeout=30)

    assert isinstance(asyncio.run(main()), QueryError)
    assert sorted(balances(Account)) == [1, 2]


def test_a_task_on_its_own_may_give_up_its_own_waits_after_its_block_has_failed(bank):
    async def fail():
        raise Stop

    async def finish():
        pass

    async def create(number):
        await asyncio.sleep(0)  # by now its sibling has ended the wait
        await bank.Account.acreate(id=number)

    async def worker():
        with suppress(Stop):
            await asyncio.gather(fail(), gathered := asyncio.create_task(create(4)))
        await gathered
        tasks = [asyncio.create_task(finish()), asyncio.create_task(create(3))]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*tasks)

    async def main():
        with suppress(Stop):
            async with transaction():
                working = asyncio.create_task(worker())
                raise Stop
        await working

    asyncio.run(main())
    assert sorted(balances(bank.Account)) == [1, 2, 3, 4]


def test_a_cancelled_call_leaves_no_write_and_frees_the_block(bank):
    async def main():
        async with transaction():
            call = asyncio.create_task(bank.Account.acreate(id=3))
            await asyncio.sleep(0)
            call.cancel()
            await asyncio.wait([call])
            await bank.Account.acreate(id=4)

    asyncio.run(main())
    assert sorted(balances(bank.Account)) == [1, 2, 4]


def test_some_code_is_on_its_own(bank):
    Account = bank.Account

    async def main():
        ended = asyncio.Event()

        async def later():
            await ended.wait()
            await Account.acreate(id=4)

        with suppress(Stop):
            async with transaction():
                await Account.acreate(id=9)
                elsewhere(Account.create, id=3)
                task = asyncio.create_task(later())
                with autonomous():
                    await Account.acreate(id=5, balance=await Account.find(Account.id == 9).acount())
                    async with transaction():
                        await Account.acreate(id=6)
                await Account.acreate(id=8)
                raise Stop
        ended.set()
        await task

    asyncio.run(main())
    assert balances(Account) == {1: 10, 2: 20, 3: 0, 4: 0, 5: 0, 6: 0}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_writes_by_itself_and_commits_nothing_of_its_parents(bank):
    Account, pid = bank.Account, None
    try:
        with transaction() as tx:
            tx.update(Account(id=1), balance=Account.balance + 1)
            pid = os.fork()
            if pid == 0:
                Account.create(id=3)
            else:
                os.waitpid(pid, 0)
    finally:
        if pid == 0:
            os._exit(0)
    assert balances(Account) == {1: 11, 2: 20, 3: 0}


def test_a_task_that_a_hook_starts_is_no_part_of_a_lone_call(each_backend):
    base, tasks = each_backend.base(), []

    class Log(base): ...

    class Tag(base):
        name: str = Field(index=True)

        def before_save(self):
            tasks.append(asyncio.create_task(Log.acreate()))

    async def main():
        await Tag.aget_or_create(name="a")
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert (Tag.find().count(), Log.find().count()) == (1, len(tasks))


def test_a_callback_whose_coroutine_nothing_would_await_is_refused(bank):
    async def push(): ...

    with pytest.raises(QueryError, match="await"):
        on_commit(lambda: push())
    with pytest.raises(QueryError, match="await"), transaction():
        on_commit(lambda: push())


def test_a_tenants_task_shares_the_block(bank):
    async def main():
        with rlj_om.using(prefix="acme"), suppress(Stop):
            async with transaction():
                await by_gather(lambda key: bank.Account.acreate(id=key))
                raise Stop
        with rlj_om.using(prefix="acme"):
            return await bank.Account.find().acount()

    assert asyncio.run(main()) == 0


@pytest.mark.parametrize("goes_on_with", ["a task", "a thread", "its savepoint", "the end of its savepoint"])
def test_a_task_that_outlives_its_block_cannot_finish_its_work_another_way(bank, goes_on_with):
    Account, has_written, block_has_ended = bank.Account, asyncio.Event(), asyncio.Event()

    async def begin():
        await Account.acreate(id=3)
        has_written.set()
        await block_has_ended.wait()

    async def straggler():
        if "savepoint" in goes_on_with:
            async with transaction():
                await begin()
                if goes_on_with == "its savepoint":
                    await Account.acreate(id=4)
                    pytest.fail("The write seemed to succeed.")
        else:
            await begin()
            in_task = goes_on_with == "a task"
            await asyncio.gather(Account.acreate(id=4) if in_task else asyncio.to_thread(Account.create, id=4))

    async def main():
        with pytest.raises(ZeroDivisionError):
            async with asyncio.timeout(10), transaction():  # its end must not wait for the task's savepoint
                task = asyncio.create_task(straggler())
                await has_written.wait()
                raise ZeroDivisionError
        block_has_ended.set()
        with pytest.raises(QueryError, match="has ended"):
            await task

    asyncio.run(main())
    assert balances(Account) == {1: 10, 2: 20}


@pytest.mark.parametrize("in_block", [True, False])
def test_an_overridden_save_that_outlives_its_cancelled_caller_stays_an_insert_in_its_block(each_backend, in_block):
    has_begun, was_cancelled = threading.Event(), threading.Event()

    class Note(each_backend.base()):
        id: int = Field(primary_key=True)
        text: str = ""

        def save(self, **options):
            if self.text:
                has_begun.set()
                was_cancelled.wait(10)
            return super().save(**options)

    async def create():
        async with transaction() if in_block else nullcontext():
            await Note.acreate(id=2 if in_block else 1, text="late")

    async def main():
        task = asyncio.create_task(create())
        await asyncio.to_thread(has_begun.wait, 10)
        task.cancel()
        await asyncio.wait([task])
        was_cancelled.set()

    first = Note.create(id=1)
    asyncio.run(main())  # it waits for the thread
    assert Note.find().all() == [first]


def test_a_hook_that_runs_at_the_commit_reads_the_server_of_its_write(plain_db):
    class Limit(rlj_om.JsonModel):
        id: int = Field(primary_key=True)
        most: int

    class Tally(rlj_om.JsonModel):
        id: int = Field(primary_key=True)
        count: int = 0

        def before_save(self):
            self.count = min(self.count, Limit.get(1).most)

    with rlj_om.using(plain_db.url, prefix="capped"), private_server() as other:
        Limit.create(id=1, most=5)
        with rlj_om.using(other.url):
            Limit.create(id=1, most=7)
            tally = Tally.create(id=1)
        with transaction() as tx, rlj_om.using(other.url):
            tx.update(tally, count=Tally.count + 10)
    assert tally.count == 7
