"""How long the admin's lists take on a large table, and `to_arrow()` beside SQLAlchemy on PostgreSQL."""

import asyncio
import threading
from contextlib import contextmanager
from decimal import Decimal

import pyarrow
import sqlalchemy as sa

import rlj_om
from benchmarks import report
from rlj_om import Field, JsonModel
from tests.support import servers
from tests.support.admin import AdminClient
from tests.support.postgres import postgres

TARGET_SECONDS = 0.2


class Client(JsonModel, index=True):
    id: int = Field(primary_key=True)


class Order(JsonModel, index=True):
    id: int = Field(primary_key=True)
    clientid: int = Field(foreign_key=Client.id)
    name: str = Field(index=True)
    total: Decimal = Field(index=True)
    note: str = ""


def fill(rows):
    """Add orders, half of which belong to one client."""
    Client.add(Client(id=number) for number in range(100))
    Order.add(
        Order(
            id=number, clientid=number % 2 and number % 100, name=f"Order {number}", total=Decimal(number % 9973) / 100
        )
        for number in range(rows)
    )


def lists(rows):
    """Return the address of each list to time, by its description."""
    return {
        "The first page": "",
        "The last page": f"page={rows // 25}",
        "Sorted by an index": "sort=total__desc",
        "The middle page": f"page={rows // 50}",
        "Sorted by a foreign key, in which half the rows tie": "sort=clientid__asc",
        "The children of a parent that has half the rows": "filter=clientid__eq=0",
        "A range that has most of the rows": "filter=total__gt=1",
        "A search with few matches": f"q=Order {rows - 1}",
        "A search that every row matches": "q=Order",
        "The warning before a sort with no index": "sort=note__asc",
    }


@contextmanager
def writer():
    """Keep changing a row, in a thread."""
    stop = threading.Event()

    def write():
        while not stop.wait(0.002):
            Order.find(Order.id == 1).update(total=Order.total + 1)

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def asks_first(web, parameters):
    """Say whether a list is held back until the user agrees, so that its time is only that of the notice."""
    return "yes" if "Read them" in web.get(f"Order/list?{parameters}").text else "no"


def time_lists(web, rows):
    def open_list(parameters):
        web.get(f"Order/list?{parameters}").raise_for_status()

    open_list("")  # which compiles the templates
    return [report.median_seconds(lambda text=text: open_list(text)) for text in lists(rows).values()]


def in_postgresql(engine, query):
    """Copy a query's orders to PostgreSQL, and return a function that reads them as Arrow through SQLAlchemy."""
    columns = {"clientid": sa.Integer, "name": sa.Text, "total": sa.Numeric(12, 2), "note": sa.Text}
    key = sa.Column("id", sa.Integer, primary_key=True)
    table = sa.Table("orders", sa.MetaData(), key, *(sa.Column(*column) for column in columns.items()))
    with engine.begin() as connection:
        table.drop(connection, checkfirst=True)
        table.create(connection)
        connection.execute(table.insert(), query.values().all())

    def read():
        with engine.connect() as connection:
            rows = connection.execute(table.select()).all()
        return pyarrow.table(list(map(list, zip(*rows, strict=True))), names=["id", *columns])

    return read


def time_arrow(backend, engine):
    query = Order.find(Order.id < 100_000)
    calls = {
        "SQLAlchemy's rows, then pyarrow": in_postgresql(engine, query),
        "all()": query.all,
        "to_arrow()": query.to_arrow,
        "ato_arrow()": lambda: asyncio.run(query.ato_arrow()),
    }
    times = {name: report.median_seconds(call) for name, call in calls.items()}
    with writer():
        times["to_arrow() beside a writer"] = report.median_seconds(query.to_arrow)
    theirs = next(iter(times.values()))
    report.table(
        f"Reading {query.count():,} rows on {backend}",
        ["Call", "ms", "Times as fast as SQLAlchemy on PostgreSQL"],
        [[name, report.ms(taken), report.ratio(theirs / taken)] for name, taken in times.items()],
    )


def main(rows):
    with postgres() as url:
        measure(rows, sa.create_engine(url))


def measure(rows, engine):
    for backend, kind in (("search", "modules"), ("buckets", "redis8")):
        with servers.start(kind) as server, rlj_om.connected(server.url), AdminClient(Client, Order) as web:
            fill(rows)
            alone = time_lists(web, rows)
            with writer():
                busy = time_lists(web, rows)
            report.table(
                f"Lists of {rows:,} rows on {backend}",
                ["List", "ms", "Beside a writer, ms", "200 ms over the slower", "Asks first"],
                [
                    [name, *map(report.ms, times), report.ratio(TARGET_SECONDS / max(times)), asks_first(web, text)]
                    for (name, text), *times in zip(lists(rows).items(), alone, busy, strict=True)
                ],
            )
            time_arrow(backend, engine)
