"""`on_write` runs for each changed row on every path, and what it writes commits with the change."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import ContextVar
from types import SimpleNamespace

import pytest

import rlj_om
from rlj_om import Field, QueryError, UniqueError, transaction

user = ContextVar("user", default="")


def declare(db, also=lambda row, change: None):
    Base = db.base()

    class Audit(Base):
        id: int | None = Field(default=None, primary_key=True, auto=True)
        entry: tuple[str, str, int, int | None, int | None]
        user: str = ""

    class Audited(Base):
        id: int = Field(primary_key=True)
        total: int = Field(default=0, index=True)

        def on_write(self, change):
            totals = [row and row.total for row in (change.old, change.new)]
            Audit.create(entry=(type(self).__name__, change.kind, change.key, *totals), user=user.get())
            also(self, change)

    class Client(Base):
        id: int = Field(primary_key=True)

    class Order(Audited):
        clientid: int | None = Field(default=None, foreign_key=Client.id, on_delete="cascade")
        code: str | None = Field(default=None, unique=True)

    class Note(Audited):
        clientid: int | None = Field(default=None, foreign_key=Client.id, on_delete="set_null")

    def taken():
        entries = [audit.entry for audit in Audit.find().sort_by(Audit.id)]
        Audit.find().delete()
        return entries

    return SimpleNamespace(Audit=Audit, Client=Client, Order=Order, Note=Note, taken=taken)


def test_every_path_calls_it(db):
    shop = declare(db)
    Order = shop.Order
    order = Order.create(id=1)
    order.total = 1
    order.save()
    order.save()
    assert Order(id=1).save(nx=True) is None
    order.update(total=Order.total + 1)
    Order(id=1, total=3).save()
    assert Order.find(Order.total == 3).update(total=4) == 1
    assert len(Order.find(Order.total == 4).limit(1).claim(total=5)) == 1
    assert Order.find().update(use_transaction=False, total=6) == 1
    assert Order.delete(1) == 1
    assert Order.delete(1) == 0
    updates = [("Order", "update", 1, total, total + 1) for total in range(6)]
    assert shop.taken() == [("Order", "insert", 1, None, 0), *updates, ("Order", "delete", 1, 6, None)]

    Order.add([Order(id=1), Order(id=2)])
    Order.upsert([Order(id=2, total=1)])
    assert Order.find().delete() == 2
    assert [entry[1:3] for entry in shop.taken()] == [
        ("insert", 1), ("insert", 2), ("update", 2), ("delete", 1), ("delete", 2)
    ]  # fmt: skip


@pytest.mark.parametrize("by_query", [False, True])
def test_cascades_and_set_null_call_it(db, by_query):
    shop = declare(db)
    client = shop.Client.create(id=1)
    shop.Order.create(id=2, clientid=1)
    shop.Note.create(id=3, clientid=1)
    shop.taken()
    assert (shop.Client.find().delete(use_transaction=False) if by_query else client.delete()) == 1
    assert sorted(shop.taken()) == [("Note", "update", 3, 0, 0), ("Order", "delete", 2, 0, None)]


def test_a_transaction_shows_its_net_changes(db):
    shop = declare(db)
    with transaction():
        shop.Order.create(id=1).update(total=5)
        shop.Order.create(id=2).delete()
    assert shop.taken() == [("Order", "insert", 1, None, 5)]


def test_the_change_and_the_hooks_writes_fail_together(db):
    def refuse(order, change):
        if order.total < 0:
            raise ValueError("negative")

    shop = declare(db, refuse)
    order = shop.Order.create(id=1, code="a")
    shop.taken()
    with pytest.raises(ValueError, match="negative"):
        order.update(total=-1)
    with pytest.raises(UniqueError):
        shop.Order.create(id=2, code="a")
    assert (shop.taken(), order.total, shop.Order.get(1).total) == ([], 0, 0)


def test_a_hook_that_keeps_calling_itself_is_stopped(each_backend):
    shop = declare(each_backend, lambda row, _: row.update(total=row.total + 1) if row.total != 3 else None)
    shop.Order.create(id=1)
    assert shop.Order.get(1).total == 3
    with pytest.raises(QueryError, match=r"Order\.on_write kept being called"):
        shop.Order.create(id=2, total=4)
    assert shop.Order.find().count() == 1


def test_racing_writers_each_see_the_true_old_row(each_backend):
    shop = declare(each_backend)
    Order = shop.Order
    Order.create(id=1)
    shop.taken()

    def add_one(number):
        user.set(str(number))
        order = Order(id=1)
        if number % 2:
            order.update(total=Order.total + 1)
        else:
            with transaction() as tx:  # which never conflicts, hook or no hook
                tx.update(order, total=Order.total + 1)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add_one, range(30)))
    assert len({audit.user for audit in shop.Audit.find()}) == 30
    assert sorted(entry[3:] for entry in shop.taken()) == [(total, total + 1) for total in range(30)]


def test_tenants_tasks_callbacks_and_pipelines(each_backend):
    committed = []
    shop = declare(each_backend, lambda row, _: rlj_om.on_commit(lambda: committed.append(row.id)))

    async def create_two():
        await asyncio.gather(shop.Order.acreate(id=1), shop.Order.acreate(id=2))

    with rlj_om.using(prefix="one"):
        asyncio.run(create_two())
        assert len(shop.taken()) == 2
    with each_backend.client() as client:
        pipeline = client.pipeline()
        shop.Order(id=3).save(pipeline=pipeline)
        assert pipeline.ping().execute() == [True, True]
    assert shop.taken() == [("Order", "insert", 3, None, 0)]
    assert sorted(committed) == [1, 2, 3]


def test_many_tasks_whose_hooks_change_one_row_all_finish(each_backend):
    def count(order, change):
        counter = shop.Note.get(0) if isinstance(order, shop.Order) else None
        if counter:
            counter.total += 1
            counter.save()

    async def create_all():
        await asyncio.gather(*(shop.Order.acreate(id=number) for number in range(40)))

    shop = declare(each_backend, count)
    shop.Note.create(id=0)
    asyncio.run(create_all())
    assert (shop.Note.get(0).total, shop.Audit.find().count()) == (40, 81)


def test_concurrent_writes_by_query_each_reach_the_hook_as_their_own_caller(each_backend):
    shop, names = declare(each_backend), list("abcde")
    Order, Note = shop.Order, shop.Note
    Order.create(id=1)
    Note.add(Note(id=number) for number in range(5))
    shop.taken()

    async def work(name):
        user.set(name)
        await Order.find(Order.id == 1).aupdate(total=Order.total + 1)

    async def take(name):
        user.set(name)
        await Note.find(Note.total == 0).sort_by("id").limit(1).aclaim(total=1)

    async def run_all():
        for job in (work, take):
            await asyncio.gather(*map(job, names))

    asyncio.run(run_all())
    audited = sorted((audit.entry[0], audit.user) for audit in shop.Audit.find())
    assert audited == [(model, name) for model in ("Note", "Order") for name in names]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_hook_runs_for_the_tenant_and_user_of_its_write(each_backend, is_async):
    shop = declare(each_backend)

    def write():
        with rlj_om.using(prefix="acme"):  # it ends before the transaction does
            for name, call in [("ann", lambda: shop.Order.create(id=2)), ("bob", lambda: shop.Client.delete(1))]:
                token = user.set(name)
                call()
                user.reset(token)

    async def write_in_async_block():
        async with transaction():
            write()

    with rlj_om.using(prefix="acme"):
        shop.Client.create(id=1)
        shop.Order.create(id=1, clientid=1)
        shop.taken()
    if is_async:
        asyncio.run(write_in_async_block())
    else:
        with transaction():
            write()
    assert shop.taken() == []
    with rlj_om.using(prefix="acme"):
        assert sorted((audit.user, audit.entry[1]) for audit in shop.Audit.find()) == [
            ("ann", "insert"),
            ("bob", "delete"),
        ]


@pytest.mark.parametrize("block", [nullcontext, transaction])
def test_the_callers_model_gets_what_the_hook_writes_to_its_row(each_backend, block):
    class Invoice(each_backend.base()):
        id: int = Field(primary_key=True)
        total: int = 0
        doubled: int = 0
        note: str = ""

        def on_write(self, change):
            if "total" in change.fields and change.new:
                self.update(doubled=2 * self.total)

    with block():
        invoice = Invoice.create(id=1, total=4)
        invoice.note = "unsaved"
    assert (invoice.doubled, invoice.save().note, Invoice.get(1).note) == (8, "unsaved", "unsaved")
    with block():
        invoice.update(total=5)
    assert invoice.save() == Invoice.get(1) and invoice.doubled == 10
    Invoice.get(1).update(note="another's")
    invoice.update(total=6)
    with pytest.raises(rlj_om.ConflictError):
        invoice.save()


def test_a_cascaded_row_is_the_work_of_whoever_deleted_its_parent(each_backend):
    shop = declare(each_backend)
    for key in (1, 2):
        shop.Client.create(id=key)
        shop.Order.create(id=key, clientid=key)
    shop.taken()
    steps = {
        "cat": lambda: shop.Order.get(1).update(total=5),
        "ann": lambda: shop.Client.delete(1),
        "bob": lambda: shop.Client.delete(2),
    }
    with transaction():
        for name, step in steps.items():
            token = user.set(name)
            step()
            user.reset(token)
    assert {audit.entry[2]: audit.user for audit in shop.Audit.find()} == {1: "ann", 2: "bob"}
