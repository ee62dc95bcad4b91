"""Writes that wait in one process share a script, and each keeps its own result, error, context and cancellation."""

import asyncio
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar, copy_context
from functools import partial

import pytest
from pydantic import field_validator

import rlj_om
from rlj_om import ConflictError, Field, ForeignKeyError, ServerError, UniqueError, trace
from tests.support.orders import ids
from tests.support.proxy import proxy


def at_once(*calls):
    """Return each call's result or error. The first two go alone, and the others wait and share a script."""

    async def gathered():
        return await asyncio.gather(*(call() for call in calls), return_exceptions=True)

    return asyncio.run(gathered())


def round_trips(calls):
    return sum(call.round_trips for call in calls)


def test_concurrent_inserts_share_a_script(lone_shop):
    Client, Order = lone_shop.Client, lone_shop.Order
    Order(id=0, clientid=Client(id=1).save().id).save()
    rows = [Order(id=number, clientid=1, hits=number) for number in range(1, 101)]
    with trace() as calls:
        assert at_once(*(row.asave for row in rows)) == rows
    assert round_trips(calls) == 6  # two alone, three groups of 32, and the rest
    assert Order.find(Order.id > 0).sort_by("id").all() == rows
    rows[50].hits = 0
    assert rows[50].save() == Order.get(51)


def test_each_caller_has_its_own_result_or_error(shop):
    Client, Order = shop.Client, shop.Order
    Client(id=1).save()
    stale, *_ = Order.add([Order(id=number) for number in (1, 2, 3, 4)])
    Order(id=1, hits=9).save()
    outcomes = at_once(
        Order(id=10).asave,
        Order(id=2).asave,
        stale.asave,
        lambda: Order.acreate(id=2),
        lambda: Order(id=3, hits=1).asave(nx=True),
        Order(id=4, hits=4).asave,
        Order(id=11, clientid=1).asave,
        lambda: Order.acreate(id=12, hits=1),
        lambda: Order.acreate(id=12, hits=2),
    )
    kinds = [Order, Order, ConflictError, UniqueError, type(None), Order, Order, Order, UniqueError]
    assert list(map(type, outcomes)) == kinds
    outcomes = at_once(*(Order(id=20 + parent, clientid=parent).asave for parent in (1, 7, 1, 8)))
    assert list(map(type, outcomes)) == [Order, ForeignKeyError, Order, ForeignKeyError]
    assert sorted(at_once(*(lambda key=key: Order.adelete(key) for key in (2, 3, 3, 99, 21)))) == [0, 0, 1, 1, 1]
    assert [(row.id, row.hits) for row in Order.find().sort_by("id")] == [(1, 9), (4, 4), (10, 0), (11, 0), (12, 1)]


def test_writes_that_are_valid_only_together_are_refused(each_backend):
    class Person(each_backend.base()):
        id: int = Field(primary_key=True)
        seat: int | None = Field(default=None, unique=True)

    class Node(Person.__base__):
        id: int = Field(primary_key=True)
        parentid: int | None = Field(default=None, foreign_key="Node.id")

    def refused(model, error):
        return [model, model, error, error]

    one, other = Person.add([Person(id=1, seat=1), Person(id=2, seat=2)])
    one.seat, other.seat = 2, 1
    assert list(map(type, at_once(Person(id=3).asave, Person(id=4).asave, one.asave, other.asave))) == refused(
        Person, UniqueError
    )
    Node(id=0).save()
    outcomes = at_once(Node(id=3).asave, Node(id=4).asave, Node(id=1, parentid=2).asave, Node(id=2, parentid=1).asave)
    assert list(map(type, outcomes)) == refused(Node, ForeignKeyError)


def test_a_cancelled_caller_is_left_out_and_fails_no_other(lone_shop):
    Order = lone_shop.Order

    async def main():
        await Order(id=0).asave()
        tasks = [asyncio.create_task(Order(id=number).asave()) for number in range(1, 6)]
        await asyncio.sleep(0)
        tasks[1].cancel()  # it has been sent, and the others wait for it
        tasks[2].cancel()  # it is the first of those that wait
        return await asyncio.gather(*tasks, return_exceptions=True)

    assert [type(outcome) for outcome in asyncio.run(main())] == [Order, *[asyncio.CancelledError] * 2, Order, Order]
    assert ids(Order.find(Order.id > 2)) == [4, 5]


def test_a_group_whose_reply_is_lost_is_applied_once(lone_shop):
    Order = lone_shop.Order
    with proxy(lone_shop.db.server, delay=0) as link, rlj_om.connected(link.url):
        rows = Order.add([Order(id=number) for number in range(8)])
        Order(id=9).save()
        link.drop_next_reply(b"last of all")
        increments = [lambda row=row: row.aupdate(hits=Order.hits + 1) for row in rows]
        *_, created = at_once(*increments, lambda: Order.acreate(id=8, hits=1, note="last of all"))
        assert (link.dropped, created) == (1, Order.get(8))
        assert [row.hits for row in Order.find(Order.id < 9)] == [1] * 9


def test_a_full_server_refuses_each_insert_of_a_group_and_lets_its_deletes_through(own_server, own_shop):
    Order = own_shop.Order
    Order.add([Order(id=number) for number in range(4)])
    own_server.call("CONFIG", "SET", "maxmemory", 1, "maxmemory-policy", "noeviction")
    inserts = [Order(id=number).asave for number in range(10, 14)]
    outcomes = at_once(*inserts, *(row.adelete for row in Order.get_many(range(4))))
    assert [type(outcome) for outcome in outcomes] == [ServerError] * 4 + [int] * 4


def test_hooks_see_their_own_callers_context(each_backend):
    user = ContextVar("user", default="")

    class Note(each_backend.base()):
        id: int = Field(primary_key=True)
        by: str = ""
        signed: str = ""

        def before_save(self):
            self.by = user.get()

    async def write(number):
        user.set(f"user {number}")
        await Note(id=number, signed=user.get()).asave()
        await Note(id=number).aupdate(signed=user.get().upper())

    Note(id=-1).save()
    at_once(*(lambda number=number: write(number) for number in range(8)))
    found = Note.find(Note.id >= 0).sort_by("id")
    assert [(note.by, note.signed) for note in found] == [(f"user {n}", f"USER {n}") for n in range(8)]


def test_a_validator_that_writes_does_not_wait_for_its_own_group(each_backend):
    class Tally(each_backend.base()):
        id: int = Field(primary_key=True)
        hits: int = 0

        @field_validator("hits")
        @classmethod
        def leave_a_trace(cls, hits, info):
            if hits and info.data["id"] < 100:
                Tally(id=100 + info.data["id"]).save(nx=True)
            return hits

    def increment(number):
        Tally(id=number % 4).update(hits=Tally.hits + 1)

    Tally.add([Tally(id=number) for number in range(4)])
    with ThreadPoolExecutor(8) as pool:
        for future in [pool.submit(copy_context().run, increment, number) for number in range(80)]:
            future.result()
    assert Tally.find().sort_by("id").select("hits").all() == [(20,)] * 4 + [(0,)] * 4


def numbered(db):
    class Ticket(db.base()):
        id: int | None = Field(default=None, primary_key=True, auto=True)
        code: int | None = Field(default=None, unique=True)

    return Ticket


def test_an_automatic_key_costs_no_round_trip(each_backend):
    Ticket = numbered(each_backend)
    Ticket().save()
    with trace() as calls:
        assert Ticket().save().id == 2
        assert [row.id for row in at_once(*(Ticket().asave for _ in range(20)))] == list(range(3, 23))
    assert round_trips(calls) == 4
    assert Ticket.add([Ticket(), Ticket()])[1].id == 24


def test_a_number_that_another_process_has_taken_is_not_used(each_backend):
    Ticket = numbered(each_backend)
    Ticket().save()
    each_backend.server.call("HINCRBY", Ticket.make_key("rlj:meta"), "sequence", 5)
    assert [Ticket().save().id, Ticket(id=20).save().id, Ticket().save().id] == [7, 20, 21]


@pytest.mark.parametrize("way", ["tasks", "threads"])
def test_drawn_concurrent_writes_leave_what_their_outcomes_say(shop, way):
    """Rows are written once in a round, and values are never given up, so the successes apply in any order."""
    Client, draw = shop.Client, random.Random(3)
    oracle = sqlite3.connect(":memory:")
    oracle.execute("CREATE TABLE client (id INTEGER PRIMARY KEY, email TEXT UNIQUE)")
    for _ in range(4):
        rows = [{"id": draw.randrange(40), "email": f"{draw.randrange(60)}@example.com"} for _ in range(12)]
        if way == "tasks":
            outcomes = at_once(*(lambda row=row: Client.acreate(**row) for row in rows))
        else:
            with ThreadPoolExecutor(6) as pool:
                futures = [pool.submit(copy_context().run, Client.create, **row) for row in rows]
            outcomes = [future.exception() or future.result() for future in futures]
        for row, outcome in sorted(zip(rows, outcomes, strict=True), key=lambda pair: isinstance(pair[1], Exception)):
            inserted = oracle.execute("INSERT OR IGNORE INTO client VALUES (:id, :email)", row).rowcount
            assert type(outcome) is (Client if inserted else UniqueError)
    assert Client.find().sort_by("id").select("id", "email").all() == list(
        oracle.execute("SELECT * FROM client ORDER BY id")
    )
    oracle.close()
    assert rlj_om.check(Client) == []


def test_a_caller_with_no_context_variables_sees_none_of_anothers(each_backend, monkeypatch):
    user = ContextVar("user", default="nobody")
    monkeypatch.setenv("REDIS_OM_URL", each_backend.server.url)

    class Note(each_backend.base()):
        id: int = Field(primary_key=True)
        by: str = ""
        hits: int = 0

        def before_save(self):
            self.by = user.get()

    async def update(number):
        if number % 2 == 0:
            user.set(f"user {number}")
        await Note(id=number).aupdate(hits=1)

    async def main():
        await Note.aadd([Note(id=number) for number in range(1, 9)])
        await asyncio.gather(*(asyncio.create_task(update(number), context=Context()) for number in range(1, 9)))
        return await Note.find().sort_by("id").select("by").aall()

    assert Context().run(asyncio.run, main()) == [("nobody" if n % 2 else f"user {n}",) for n in range(1, 9)]


@pytest.mark.parametrize("write", ["insert", "delete"])
def test_a_write_whose_reply_is_lost_as_the_server_fills_is_known_to_be_done(own_server, own_shop, write):
    Order = own_shop.Order

    def fill_before_resending(request):
        if link.dropped:
            own_server.call("CONFIG", "SET", "maxmemory", 1, "maxmemory-policy", "noeviction")
        return request

    with proxy(own_server, delay=0) as link, rlj_om.connected(link.url):
        Order(id=0).save()
        stored = Order(id=1).save()
        link.rewrite_request = fill_before_resending
        link.drop_next_reply(b"EVALSHA")
        assert (Order.create(id=2).id == 2) if write == "insert" else (stored.delete() == 1)
        assert link.dropped == 1


def test_tenants_that_write_at_once_keep_their_own_rows_and_lifetimes(lone_shop):
    Order, tenants = lone_shop.Order, [f"{lone_shop.Order.Meta.global_key_prefix}-{name}" for name in "ab"]

    async def save(tenant, number):
        with rlj_om.using(prefix=tenant):
            await Order(id=number, note=tenant).asave(ttl=600 if number % 2 else None)

    for numbers in ([0], range(1, 9), range(5, 13)):  # the last group has both new rows and stored ones
        assert not any(at_once(*(partial(save, tenant, number) for number in numbers for tenant in tenants)))
    for tenant in tenants:
        with rlj_om.using(prefix=tenant):
            found = [(row.note, row.ttl() is not None) for row in Order.find().sort_by("id")]
            assert found == [(tenant, bool(number % 2)) for number in range(13)]
            assert rlj_om.check(Order) == []


def test_a_group_refuses_the_children_of_a_parent_that_will_expire(lone_shop):
    Client, Order = lone_shop.Client, lone_shop.Order
    Client.add([Client(id=number) for number in range(1, 4)])
    Client(id=4).save(ttl=600)
    Order(id=0).save()
    outcomes = at_once(*(Order(id=key, clientid=parent).asave for key, parent in enumerate((1, 1, 1, 2, 4, 3), 1)))
    assert list(map(type, outcomes)) == [Order] * 4 + [ForeignKeyError, Order]
