"""An answer from an index alone stays right, and as cheap, after the block has written rows of that table."""

import random
import sqlite3
from collections import Counter
from contextlib import closing, nullcontext, suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from types import SimpleNamespace
from uuid import UUID

import pytest

import rlj_om
from rlj_om import ConflictError, Coordinates, Field, GeoFilter, Rollup, func, transaction
from rlj_om.read.snapshot import Snapshot
from rlj_om.transactions import footprints
from tests.support.accounts import elsewhere
from tests.support.lookup_tables import stock_model

ROWS = 900
BUSY_ACCOUNTS, ACCOUNTS = 3, 7  # the others have no entry at first
COLUMNS = ("id", "accountid", "kind", "amount", "day", "rate")
OF_EACH_ACCOUNT = (
    "select id, (select {} from entry where accountid = account.id{}) from account where id < 5 order by 1"
)
STATEMENTS = [
    "select sum(amount) from entry where accountid = 1",
    "select count(*), count(amount), sum(amount), avg(amount) from entry where accountid = 4",
    "select accountid, sum(amount), count(*) from entry where accountid in (0, 4, 5) group by 1 order by 1",
    "select accountid, sum(amount), avg(amount) from entry group by 1 order by 1",
    "select kind, sum(amount), count(amount) from entry group by 1 order by 1",
    "select accountid, kind, sum(amount) from entry group by 1, 2 order by 1, 2",
    "select sum(amount) from entry where kind is null",
    "select sum(amount), count(*) from entry",
    "select sum(case when kind = 'in' then amount else 0 end) from entry where accountid = 2",
    "select accountid, sum(amount), min(day), max(day) from entry group by 1 order by 1",
    "select count(*) from entry",
    "select count(*) from entry where day >= 2",
    "select min(day), max(day), count(*) from entry where accountid = 1",
    "select day, count(*) from entry group by 1 order by 1 desc limit 2",
    "select rate, count(*) from entry group by 1 order by 1",
    "select distinct rate from entry order by 1",
    "select account.id, sum(amount) from account left join entry on accountid = account.id group by 1 order by 1",
    "select account.id, max(day), count(*) from account join entry on accountid = account.id "
    "where account.id in (1, 3, 4) group by 1 order by 1",
    OF_EACH_ACCOUNT.format("sum(amount)", ""),
    OF_EACH_ACCOUNT.format("sum(amount)", " and kind = 'in'"),
    OF_EACH_ACCOUNT.format("count(*)", ""),
    OF_EACH_ACCOUNT.format("max(day)", ""),
    OF_EACH_ACCOUNT.format("count(*)", " and day > account.seen"),
]


class Abort(Exception): ...


def declare(database, count=1):
    base = database.base()

    class Account(base, index=True):
        id: int = Field(primary_key=True)
        seen: int = 1

        class Meta:
            partitions = count

    class Entry(base, index=True):
        id: int = Field(primary_key=True)
        accountid: int = Field(1, foreign_key="Account.id", on_delete="cascade")
        kind: str | None = "in"
        amount: int | None = 1
        day: int = Field(0, index=True, sortable=True)
        rate: float = Field(0.5, index=True, sortable=True)

        class Meta:
            partitions, partition_by = count, "accountid"
            indexes = [("accountid", "day")]
            rollups = [Rollup(by="accountid", sum="amount"), Rollup(by=("accountid", "kind"), sum="amount")]

    Account.add(Account(id=key) for key in range(ACCOUNTS))
    Entry.add(Entry(id=key, accountid=key % BUSY_ACCOUNTS, amount=key, day=key % 5) for key in range(ROWS))
    return SimpleNamespace(Account=Account, Entry=Entry, models=[Account, Entry])


@pytest.fixture
def oracle():
    with closing(sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)) as connection:
        connection.execute(f"create table entry (id integer primary key, {', '.join(COLUMNS[1:])})")
        connection.execute("create table account (id integer primary key, seen default 1)")
        connection.executemany("insert into account (id) values (?)", zip(range(ACCOUNTS)))
        rows = [(key, key % BUSY_ACCOUNTS, "in", key, key % 5, 0.5) for key in range(ROWS)]
        connection.executemany("insert into entry values (?, ?, ?, ?, ?, ?)", rows)
        yield connection


def with_rows_read(call, *arguments, **options):
    with rlj_om.trace() as calls:
        answer = call(*arguments, **options)
    return answer, sum(call.rows_read for call in calls)


def write_something(tables, oracle, draw):
    """Insert, replace or delete an entry, or delete a quiet account with its entries."""
    key, choice = draw.choice([*range(4), *range(ROWS - 2, ROWS + 4)]), draw.random()
    if choice < 0.65:
        account, kind = draw.randrange(ACCOUNTS), draw.choice(["in", "out", None])
        row = key, account, kind, draw.choice([None, 0, -7, 2**40]), draw.randint(-1, 6), draw.choice([0.5, 0.1, 2.0])
        tables.Entry(**dict(zip(COLUMNS, row, strict=True))).save(force=True)
        oracle.execute("replace into entry values (?, ?, ?, ?, ?, ?)", row)
    elif choice < 0.9:
        tables.Entry.delete(key)
        oracle.execute("delete from entry where id = ?", [key])
    else:
        account = draw.randrange(BUSY_ACCOUNTS, ACCOUNTS)
        tables.Account.delete(account)
        tables.Account.create(id=account)
        oracle.execute("delete from entry where accountid = ?", [account])


def assert_right_and_cheap(tables, oracle, most_rows):
    for statement in STATEMENTS:
        answer, rows_read = with_rows_read(rlj_om.sql, statement, models=tables.models)
        assert answer == oracle.execute(statement).fetchall(), statement
        assert rows_read <= most_rows, statement


@pytest.mark.parametrize("partitions", [1, 3])
@pytest.mark.parametrize("earlier_writes", [0, 70])
def test_drawn_writes_are_in_every_answer(each_backend, oracle, partitions, earlier_writes):
    tables, draw = declare(each_backend, partitions), random.Random(partitions + earlier_writes)
    for _ in range(6):
        with transaction():
            for key in range(2000, 2000 + earlier_writes):  # so many that it no longer names each to the server
                tables.Entry.create(id=key)
                tables.Entry.delete(key)
            for _ in range(3):
                write_something(tables, oracle, draw)
            oracle.execute("begin")
            with suppress(Abort), transaction():
                for _ in range(3):
                    write_something(tables, oracle, draw)
                assert_right_and_cheap(tables, oracle, most_rows=ROWS // 8)
                raise Abort
            oracle.execute("rollback")
            assert_right_and_cheap(tables, oracle, most_rows=ROWS // 8)


@pytest.mark.parametrize("partitions", [1, 3])
def test_other_writers_rows_between_the_steps_are_in_no_answer(each_backend, oracle, monkeypatch, partitions):
    tables, draw = declare(each_backend, partitions), random.Random(partitions)
    receive, steps_to_disturb = Snapshot.receive, []

    def write_as_another_client():
        for _ in range(3):
            write_something(tables, oracle, draw)

    def receive_then_write(snapshot, request):
        reply = yield from receive(snapshot, request)
        if snapshot.is_in_transaction and steps_to_disturb and steps_to_disturb.pop():
            elsewhere(write_as_another_client)
        return reply

    monkeypatch.setattr(Snapshot, "receive", receive_then_write)
    for statement in STATEMENTS * 2:
        # Its parts share an instant, so the later ones meet changes that are known already, as well as new ones.
        thrice = " union all ".join([f"select * from ({statement})"] * 3)
        with suppress(Abort, ConflictError), transaction():
            tables.Entry.create(id=5000, amount=9)
            oracle.execute("insert into entry values (5000, 1, 'in', 9, 0, 0.5)")
            expected = oracle.execute(thrice).fetchall()
            oracle.execute("delete from entry where id = 5000")
            steps_to_disturb[:] = [draw.random() < 0.3 for _ in range(8)] + [True]
            answer = rlj_om.sql(thrice, models=tables.models)
            steps_to_disturb.clear()
            raise Abort
        assert Counter(map(tuple, answer)) == Counter(expected), statement


def balance_of(Entry, account):
    return Entry.find(Entry.accountid == account).select(func.sum(Entry.amount)).one()[0]


def test_a_balance_costs_only_the_blocks_own_entries(each_backend):
    Entry = declare(each_backend).Entry
    before = balance_of(Entry, 1)
    with transaction():
        Entry.create(id=ROWS, accountid=1, amount=-5)
        assert with_rows_read(balance_of, Entry, 1) == (before - 5, 1)
        Entry.add(Entry(id=key, accountid=2) for key in range(2000, 2500))
        Entry.find(Entry.accountid == 0).update(amount=0)
        balance_of(Entry, 1)  # which indexes the block's rows
        assert with_rows_read(balance_of, Entry, 1) == (before - 5, 1)
        assert balance_of(Entry, 0) == 0
    assert balance_of(Entry, 1) == before - 5


@pytest.mark.parametrize("most_own_rows", [64, 1])
@pytest.mark.parametrize("most_rows", [1000, -1], ids=["by lookups", "by the log"])
def test_only_a_changed_balance_is_a_conflict(each_backend, monkeypatch, most_own_rows, most_rows):
    monkeypatch.setattr(footprints, "_MOST_OWN_ROWS", most_own_rows)
    monkeypatch.setattr(footprints, "MOST_ROWS", most_rows)
    Entry = declare(each_backend).Entry
    other_writes = [
        (Entry(id=1000, accountid=2), False),
        (Entry(id=1001, accountid=1, amount=None), False),
        (Entry(id=1, accountid=1, amount=77), False),  # the block replaces this row
        (Entry(id=1002, accountid=1), True),
        (Entry(id=4, accountid=2, amount=4), True),
    ]
    for number, (row, is_conflict) in enumerate(other_writes):
        with pytest.raises(ConflictError) if is_conflict else nullcontext(), transaction():
            Entry(id=1, accountid=1, amount=number).save(force=True)
            Entry(id=2000 + number, accountid=1, amount=-1).save(force=True)
            told = balance_of(Entry, 1)
            elsewhere(row.save, force=True)
        assert is_conflict or told == balance_of(Entry, 1)


def test_the_commit_reads_no_history(each_backend):
    Entry = declare(each_backend).Entry

    def debit():
        with transaction():
            Entry.create(id=ROWS, accountid=1, amount=-5)
            balance_of(Entry, 1)
            elsewhere(Entry.create, id=ROWS + 1, accountid=1, amount=0)  # so the sum is asked for again

    assert with_rows_read(debit)[1] < 10


def test_sums_keep_their_digits(each_backend):
    class Payment(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        till: int = 0
        price: Decimal | None = Field(index=True, sortable=True)
        weight: float = 0.1

        class Meta:
            rollups = [Rollup(by="till", sum=("price", "weight"))]

    prices = ["2.500", "0.00001", "1E+40", "-7.25", None]
    Payment.add(Payment(id=key, till=key % 2, price=price, weight=1e30 / 1e9**key) for key, price in enumerate(prices))
    Payment.add(Payment(id=key, price=Decimal("2.5")) for key in range(10, 210))
    totals = func.sum(Payment.price), func.avg(Payment.price), func.sum(Payment.weight)
    queries = [
        Payment.find().select(*totals),
        Payment.find().group_by(Payment.till).select(Payment.till, *totals).sort_by(Payment.till),
        Payment.find().group_by(Payment.price).select(Payment.price, func.count()).sort_by(Payment.price),
    ]
    for key in range(len(prices)):
        with transaction():
            Payment.delete(key)
            told = [with_rows_read(query.all) for query in queries]
        assert [repr(answer) for answer, _ in told] == [repr(query.all()) for query in queries]
        assert max(rows_read for _, rows_read in told) < 10
    assert str(queries[0].one()[0]) == "500.0"


class Colour(Enum):
    RED, BLUE = "red", "blue"


@pytest.mark.parametrize(
    ("kind", "values", "options"),
    [
        (Colour, list(Colour), {}),
        (UUID, [UUID(int=1), UUID(int=2)], {}),
        (date | None, [date(2020, 1, 1), None], {}),
        (bool, [True, False], {}),
        (datetime, [datetime(2020, 1, day, tzinfo=UTC) for day in (1, 2)], {"sortable": True}),
        (str, ["Ann", "Bob"], {"index": True, "case_sensitive": False}),
    ],
)
def test_a_group_of_any_type_loses_its_rows(each_backend, kind, values, options):
    class Item(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        group: kind = Field(**options)

        class Meta:
            rollups = [] if options else [Rollup(by="group")]

    Item.add(Item(id=key, group=values[key < 2]) for key in range(100))
    with transaction():
        for key in (0, 1, 2):
            Item.delete(key)
        groups, rows_read = with_rows_read(Item.find().group_by(Item.group).select(Item.group, func.count()).all)
    assert (groups, rows_read < 10) == ([(values[0], 97)], True)


def test_the_rows_in_a_circle_are_counted(each_backend):
    class Stop(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        place: Coordinates = Field(index=True)

    centre, far = Coordinates(longitude=10, latitude=50), Coordinates(longitude=20, latitude=50)
    Stop.add(Stop(id=key, place=centre) for key in range(200))
    with transaction():
        Stop(id=199, place=far).save(force=True)
        Stop.delete(0)
        Stop.create(id=200, place=centre)
        count, rows_read = with_rows_read(
            Stop.find(Stop.place == GeoFilter(longitude=10, latitude=50, radius=1, unit="km")).count
        )
    assert (count, rows_read < 10) == (199, True)


def test_a_hook_reads_a_total_that_has_its_own_row(each_backend):
    told = []

    class Posting(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        amount: int = 1

        class Meta:
            rollups = [Rollup(by=(), sum="amount")]

        def on_write(self, change):
            if self.amount < 0:
                told.append(with_rows_read(Posting.find().select(func.sum(Posting.amount)).one))

    Posting.add(Posting(id=key) for key in range(200))
    Posting.create(id=200, amount=-50)
    Posting.delete(200)
    assert [totals for totals, _ in told] == [(150,), (200,)]
    assert max(rows_read for _, rows_read in told) < 5


def test_expired_rows_are_in_no_balance(each_backend):
    Entry = declare(each_backend).Entry
    before = balance_of(Entry, 1)
    with transaction():
        Entry.create(id=ROWS, amount=-5, ttl=1000)
        assert with_rows_read(balance_of, Entry, 1) == (before - 5, 1)
    Entry(id=ROWS + 1, amount=99).save(ttl=0.001)
    while any(Entry.get_many([ROWS + 1])):
        pass
    with transaction():
        Entry.delete(4)
        assert balance_of(Entry, 1) == before - 5 - 4


def test_redis_oms_rows_are_in_a_balance(search_db):
    Entry = declare(search_db).Entry
    before, Stock = balance_of(Entry, 1), stock_model(search_db, Entry)
    for key in (ROWS, ROWS + 1):
        Stock(id=key, accountid=1, kind="in", amount=100, day=0, rate=0.5).save()
    with transaction():
        Entry.delete(ROWS)
        Entry.delete(4)
        assert balance_of(Entry, 1) == before + 100 - 4
    assert balance_of(Entry, 1) == before + 100 - 4
