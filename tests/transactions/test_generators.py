"""A generator's block never covers its caller, and a stream is a read of the block that starts it."""

import asyncio
from contextlib import ExitStack, aclosing, asynccontextmanager, closing, contextmanager, nullcontext

import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

from rlj_om import ConflictError, QueryError, Statement, autonomous, current_tenant, on_commit, sql, transaction, using
from tests.support.accounts import balances, elsewhere


def refused():
    return pytest.raises(QueryError, match="generator")


def tenants_seen(name):
    with using(prefix=name):
        for _ in range(3):
            yield current_tenant()


@contextmanager
def tenant(name):
    with using(prefix=name):
        yield


async def tenant_in_task():
    return current_tenant()


@pytest.mark.parametrize("block", [transaction, autonomous, lambda: using(prefix="a")])
def test_the_callers_calls_are_refused(bank, block):
    Account, first = bank.Account, bank.Account.get(1)

    def numbers():
        with block():
            yield Account.find().count()

    calls = [first.save, first.refresh, first.key, Account.db, Account.find().count, Account.find().stream]
    calls += [lambda: on_commit(print), transaction().__enter__, lambda: sql("select * from account", models=[Account])]
    for _ in numbers():
        for call in calls:
            with refused():
                call()
    assert balances(Account) == {1: 10, 2: 20}


def test_a_caller_that_makes_no_call_or_opens_its_own_block_is_served(bank):
    Account = bank.Account

    def accounts():
        with using(prefix="source"), transaction():
            Account.add([Account(id=7), Account(id=8)])
            yield from Account.find().stream()
            Account.create(id=9)

    for account in accounts():
        with using(prefix="target"), autonomous():
            Account.create(id=account.id, balance=0)
    with using(prefix="target"):
        assert balances(Account) == {7: 0, 8: 0}
    with using(prefix="source"):
        assert Account.find().count() == 3


def test_an_async_generator_uses_its_block_in_the_tasks_that_it_awaits(bank):
    Account = bank.Account

    async def accounts():
        with using(prefix="a"):
            async with transaction():
                await asyncio.gather(Account.acreate(id=3), asyncio.to_thread(Account.create, id=4))
                async for account in Account.find():
                    yield account
            async with asyncio.TaskGroup() as group:
                for _ in range(5):  # these are merged, and sent by a task of the library's
                    group.create_task(Account.find(Account.id == 3).aupdate(balance=7))
            yield await asyncio.wait_for(Account.aget(3), 60)

    async def main():
        async for account in accounts():
            with refused():
                await account.aupdate(balance=5)
            with refused():
                await asyncio.to_thread(Account.get, 1)
        return account.balance

    assert asyncio.run(main()) == 7


def test_the_callers_tasks_are_refused_whenever_they_run():
    async def names():
        with using(prefix="before"):  # it has no `yield`, so it is like any other block
            task = asyncio.create_task(tenant_in_task())
        with using(prefix="a"):
            yield task
            await asyncio.sleep(0)  # the caller's first task runs here, and its second after the block
            yield task

    async def is_refused():
        with refused():
            current_tenant()

    async def main():
        async with asyncio.TaskGroup() as group:
            async for generators_task in names():  # noqa: B007
                group.create_task(is_refused())
                with using(prefix="own"):
                    callers_task = group.create_task(tenant_in_task())
        return await generators_task, await callers_task

    assert asyncio.run(main()) == ("before", "own")


def test_a_loop_that_stops_early_gets_its_own_tenant_back():
    async def names(closed):
        try:
            with using(prefix="a"):
                yield
        finally:
            closed.set()

    async def main():
        async with aclosing(names(asyncio.Event())) as generator:
            await anext(generator)
        async for _ in names(closed := asyncio.Event()):
            break
        with refused():
            current_tenant()
        await closed.wait()  # the event loop closes it, in another task
        return current_tenant()

    with using(prefix="caller"):
        for _ in tenants_seen("a"):
            break
        assert current_tenant() == asyncio.run(main()) == "caller"


def test_blocks_that_overlap_never_give_anothers_tenant():
    with refused():
        list(zip(tenants_seen("a"), tenants_seen("b"), strict=True))
    assert current_tenant() == ""
    with using(prefix="caller"):
        next(outliving := tenants_seen("a"))
    assert current_tenant() == ""
    with refused():
        next(outliving)
    next(overridden := tenants_seen("a"))
    with using(prefix="caller"):
        with refused():
            next(overridden)
        assert current_tenant() == "caller"
    assert current_tenant() == ""


def test_a_transaction_that_moves_between_tasks_is_rolled_back(bank):
    async def steps():
        async with transaction():
            await bank.Account.acreate(id=3)
            yield

    async def main():
        generator = steps()
        await asyncio.ensure_future(anext(generator))
        with refused():
            await asyncio.ensure_future(anext(generator))

    asyncio.run(main())
    assert balances(bank.Account) == {1: 10, 2: 20}


def test_however_the_generator_opens_its_block():
    def by_helper():
        with tenant("a"):
            try:
                yield current_tenant()
            finally:
                assert current_tenant() == "a"

    def by_stack():
        with ExitStack() as stack:
            stack.enter_context(using(prefix="a"))
            yield current_tenant()

    def by_delegating():
        yield from tenants_seen("a")

    for generator in (by_helper, by_stack, by_delegating):
        for seen in generator():
            with refused():
                current_tenant()
            assert seen == "a"


def test_a_call_that_takes_a_generators_rows_does_not_write_them_in_its_tenant(bank):
    def copies():
        with using(prefix="source"):
            yield from (bank.Account(id=number, balance=0) for number in range(3, 6))

    bank.Account.add(copies())
    assert bank.Account.find().count() == 5


@pytest.mark.parametrize("step", ["next(rows)", "rows.__next__()", "rows.send(None)"])
def test_an_installed_package_that_steps_a_generator_is_a_caller_like_any_other(step):
    package = {"__name__": "framework.responses"}
    exec(compile(f"def first(rows): return {step}", "/lib/site-packages/framework/responses.py", "exec"), package)
    with closing(tenants_seen("a")) as rows:
        assert package["first"](rows) == "a"
        with refused():
            current_tenant()


def test_so_is_a_context_manager_that_loops_over_one():
    @contextmanager
    def looping():
        for _ in tenants_seen("a"):
            current_tenant()
        yield

    class Looping(nullcontext):
        def __enter__(self):
            for _ in tenants_seen("a"):
                current_tenant()

    for manager in (looping, Looping):
        with refused(), manager():
            pass


def test_but_not_one_that_only_passes_its_items_on():
    async def inner():
        with using(prefix="a"):
            yield "a"

    @asynccontextmanager
    async def passing_on():
        async for name in inner():
            yield name

    @contextmanager
    def delegating():
        yield from tenant.__wrapped__("b")

    async def main():
        async with passing_on():
            return current_tenant()

    with delegating():
        assert (current_tenant(), asyncio.run(main())) == ("b", "a")


@pytest.fixture
def in_tenant():
    with using(prefix="fixture"):
        yield


def test_fixtures_and_context_managers_hand_their_block_on(in_tenant):
    @asynccontextmanager
    async def async_tenant():
        with tenant("async"):
            yield

    async def main():
        async with async_tenant():
            return await asyncio.to_thread(current_tenant)

    assert (current_tenant(), asyncio.run(main())) == ("fixture", "async")


@pytest.fixture
async def in_tenant_by_async_fixture():
    with using(prefix="fixture"):
        yield


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_so_does_an_async_fixture(anyio_backend, in_tenant_by_async_fixture):
    assert current_tenant() == "fixture"


def test_a_streamed_response_keeps_its_block(bank):
    async def lines():
        with using(prefix="a"):
            for number in range(2):
                yield f"{current_tenant()}{(await bank.Account.acreate(id=number)).id}"

    app = FastAPI()
    app.get("/")(lambda: StreamingResponse(lines()))
    with TestClient(app) as http:
        assert http.get("/").text == "a0a1"


@pytest.mark.parametrize("kind", ["query", "statement", "async"])
def test_a_stream_is_a_read_of_the_block_that_starts_it(bank, kind):
    Account = bank.Account
    query = Statement("select id from account", models=[Account]) if kind == "statement" else Account.find()
    stream = query.astream() if kind == "async" else query.stream()

    async def listed():
        return [row async for row in stream]

    with pytest.raises(ConflictError), transaction():
        Account.create(id=3)
        assert len(asyncio.run(listed()) if kind == "async" else list(stream)) == 3
        elsewhere(Account.create, id=4)


def test_a_stream_that_has_begun_cannot_go_on_in_a_block(bank):
    for account in bank.Account.find().stream():
        with transaction():
            account.update(balance=0)
    assert balances(bank.Account) == {1: 0, 2: 0}
    stream = bank.Account.find().stream()
    next(stream)
    with pytest.raises(QueryError, match="began before"), transaction():
        next(stream)
