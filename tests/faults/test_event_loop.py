"""No async call holds its event loop for long, however many rows it has."""

import asyncio
import gc
import time
from decimal import Decimal

import pytest

import rlj_om
from rlj_om import Field, Rel, func, relation, transaction
from tests.support.bank import LONG

ROWS = 99_000


async def longest_step(call):
    """The most processor time that the loop's thread spends in one callback. Other processes do not add to it."""
    run, longest = asyncio.Handle._run, 0

    def timed(handle):
        nonlocal longest
        began = time.thread_time()
        run(handle)
        longest = max(longest, time.thread_time() - began)

    gc.collect()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(asyncio.Handle, "_run", timed)
        await asyncio.create_task(call())
    return longest


def in_a_transaction(call):
    async def wrapped():
        async with transaction():
            await call()

    return wrapped


@pytest.mark.skipif(not LONG, reason="`make faults` runs it")
def test_large_calls_take_short_steps(each_backend):
    base = each_backend.base()

    class Client(base):
        id: int = Field(primary_key=True)
        orders: Rel[list["Order"]] = relation()

    class Order(base):
        id: int = Field(primary_key=True)
        clientid: int = Field(foreign_key="Client.id", on_delete="cascade")
        name: str
        total: Decimal

    def add():
        return Order.aadd(Order(id=n, clientid=n % 100, name=f"n{n * 7919 % ROWS}", total=n % 977) for n in range(ROWS))

    def update():
        return orders.aupdate(total=Order.total + 1)

    Client.add(Client(id=n) for n in range(100))
    orders, ranked = Order.find(), "select name, rank() over (order by total) from [order]"
    statement = rlj_om.Statement(ranked, models=[Order])
    calls = {
        "add": add,
        "all": orders.aall,
        "sort": orders.sort_by("name", "-total").aall,
        "deep page": orders.sort_by("name").offset(60_000).limit(10).aall,
        "group": orders.group_by(Order.name).select(Order.name, func.avg(Order.total)).aall,
        "include": Client.find().include(Client.orders).aall,
        "get_many": lambda: Order.aget_many(range(ROWS)),
        "sql": statement.aall,
        "check": lambda: rlj_om.acheck(Order),
        "update": update,
        "all in a transaction": in_a_transaction(orders.aall),
        "update in a transaction": in_a_transaction(update),
        "delete in a transaction": in_a_transaction(orders.adelete),
        "add in a transaction": in_a_transaction(add),
        "cascade": Client.find().adelete,
    }
    steps = {name: round(1000 * asyncio.run(longest_step(call))) for name, call in calls.items()}
    print(f"\nThe longest steps on {each_backend.backend}, in milliseconds: {steps}")
    assert {name: step for name, step in steps.items() if step > 50} == {}
