"""Where each part of a statement runs, what it reads, and how it stops."""

import asyncio
import gc
import signal
import sqlite3
import threading
import time
from contextlib import closing
from decimal import Decimal
from functools import partial

import pytest

import rlj_om
from rlj_om import ConflictError, Field, QueryError, Statement
from rlj_om.statements import queries, types
from rlj_om.statements.pushdown import loading
from rlj_om.statements.sqlite import database, spare_databases

ENDLESS = "with recursive n(i) as (select 1 union all select i + 1 from n) select count(*) from n"


def shop(db, clients=70):
    class Client(db.base(), index=True):
        id: int = Field(primary_key=True)
        name: str = Field(index=True)
        city: str

    class Sale(Client.__base__, index=True):
        id: int = Field(primary_key=True)
        clientid: int = Field(foreign_key=Client.id)
        total: Decimal = Field(index=True)

    Client.add(Client(id=n, name=f"c{n}", city="Omsk" if n == 3 else "Oslo") for n in range(clients))
    Sale.add(Sale(id=n, clientid=n // 10, total=Decimal(n) / 4) for n in range((clients - 1) * 10))
    return Client, Sale


def test_results_are_named_tuples(db):
    Client, Sale = shop(db, 4)
    ask = partial(rlj_om.sql, models=[Client, Sale])
    [row] = ask("select upper(min(name)) as name, count(*) from client join sale on clientid = client.id")
    assert (row.name, row._asdict()) == ("C0", {"name": "C0", "count(*)": 30})
    assert ask("select name from client where id = :id", {"id": 2})[0].name == "c2"
    assert rlj_om.sql_tables([Sale]) == {"Sale": {"id": "int", "clientid": "int", "total": "decimal"}}
    assert Statement("select * from client where 0", models=[Client]).columns == ["id", "name", "city"]


def test_a_name_that_two_models_have_is_refused(each_backend):
    models = [shop(each_backend, 2)[0], shop(each_backend, 3)[0]]
    with pytest.raises(QueryError, match="Several models are named client"):
        rlj_om.sql("select * from client", models=models)
    assert rlj_om.sql("select count(*) from client", models=models[1:]) == [(3,)]


def test_only_the_rows_that_count_are_read(each_backend):
    models = shop(each_backend)
    join = "from client c join sale s on s.clientid = c.id"
    most_rows = {
        "select upper(name) from client where name = 'c7'": 1,
        f"select upper(name), total {join} where name = 'c7'": 11,
        f"select upper(name), total {join} where total < 1": 6,
        f"select name, sum(total) {join} where city = 'Omsk' group by 1": 80,
        f"select name, total {join} where lower(city) = 'omsk'": 80,
        f"select name {join} where (name = 'c1' and total > c.id + 1) or (name = 'c2' and total < c.id + 4)": 22,
        "select round(total) from sale order by total desc limit 3": 5,
        "select name, (select max(total) || '' from sale where clientid = c.id) from client c order by id limit 2": 24,
        "with s as (select * from sale) select abs(total) from s where id = 5": 1,
        "select name, n from client join (select clientid, sum(total) n from sale group by 1) on clientid = id"
        " where name = 'c7'": 11,
        "select upper(name) from client c where not exists (select 1 from sale where clientid = c.id)": 140,
        "select count(*) || ' sales' from sale": 1,
    }
    for statement, most in most_rows.items():
        with rlj_om.trace() as calls:
            assert rlj_om.sql(statement, models=models), statement
        assert sum(call.rows_read for call in calls) <= most, statement


def test_explain_shows_the_split(each_backend):
    models = shop(each_backend, 2)
    statement = "select round(sum(total)) from sale where total > 1 union select length(name) from client"
    lines = [row.plan for row in rlj_om.sql(f"explain {statement}", models=models)]
    assert lines == Statement(statement, models=models).explain().splitlines()
    assert [line for line in lines if line[0] != " "] == [
        'From Redis, into "results":',
        'From Redis, into "client":',
        "In SQLite:",
    ]
    assert "index on total" in lines[1]
    assert "SQLite" not in Statement("select sum(total) from sale where total > 1", models=models).explain()


def test_all_tables_are_read_at_one_instant(each_backend, monkeypatch):
    Client, Sale = shop(each_backend, 4)
    insert = database.Database.insert

    def write():
        Sale.find().delete()
        Client.find().update(city="gone")

    def insert_then_write(*arguments):
        insert(*arguments)
        (thread := threading.Thread(target=write)).start()
        thread.join()

    monkeypatch.setattr(database.Database, "insert", insert_then_write)
    statement = "select count(*), max(lower(city)) from client c, sale s where s.clientid = c.id and s.id % 2"
    assert rlj_om.sql(statement) == [(15, "oslo")]
    assert Sale.find().count() == 0


def test_a_row_that_keeps_changing_between_counts_is_counted_once(each_backend, monkeypatch):
    Client, _ = shop(each_backend, 4)
    insert = database.Database.insert

    def write():
        Client.find(Client.id == 1).update(city=Client.get(1).city + "!")

    def insert_then_write(*arguments):
        insert(*arguments)
        (thread := threading.Thread(target=write)).start()
        thread.join()

    monkeypatch.setattr(database.Database, "insert", insert_then_write)
    counts = [f"(select count(*) from client where name >= 'c{least}')" for least in (3, 2, 1, 0)]
    assert rlj_om.sql(f"select {', '.join(counts)}") == [(1, 2, 3, 4)]
    assert Client.get(1).city == "Oslo!!!!"


def test_a_statement_joins_a_transaction(each_backend):
    Client, Sale = shop(each_backend, 3)
    statement = "select upper(name), sum(total) from client c, sale where clientid = c.id and name = 'c2' group by 1"

    def meanwhile(clientid):
        (thread := threading.Thread(target=Sale(id=50 + clientid, clientid=clientid, total=1).save)).start()
        thread.join()

    with rlj_om.transaction():
        Sale(id=40, clientid=2, total=Decimal("0.50")).save()
        assert rlj_om.sql(statement) == list(Statement(statement).stream()) == [("C2", Decimal("0.50"))]
        assert list(Statement("select id from sale where clientid = 2").stream()) == [(40,)]
        meanwhile(clientid=1)
    with pytest.raises(ConflictError), rlj_om.transaction():
        Client(id=9, name=str(rlj_om.sql(statement)), city="").save()
        meanwhile(clientid=2)


def test_what_the_planner_cannot_hold_goes_to_sqlite(each_backend, monkeypatch):
    models = shop(each_backend, 8)
    statements = [
        "select id, total from sale order by total desc",
        "select distinct total from sale order by 1",
        "select round(sum(total)), id from sale group by id order by id",
        "select a.id, b.id from client a join client b on a.city = b.city order by 1, 2 limit 2",
    ]
    expected = [rlj_om.sql(statement, models=models) for statement in statements]
    monkeypatch.setattr(queries, "MAX_ROWS_IN_MEMORY", 5)
    monkeypatch.setattr(loading, "MAX_LINK_KEYS", 2)
    monkeypatch.setattr(database, "_CACHE_KILOBYTES", 1)
    created, create = [], database.Database.create
    monkeypatch.setattr(database.Database, "create", lambda *given: created.append(given[1]) or create(*given))
    for statement, rows in zip(statements, expected, strict=True):
        assert list(Statement(statement, models=models).stream()) == rows
        assert created.pop() in ('"sale"', '"client"')
        created.clear()


@pytest.mark.parametrize(
    "rows",
    [
        "(select total + 1 t from sale) a join (select distinct total t from sale) b using (t)",
        "(select total t from sale) a full join (select max(total) t from sale group by id % 80) b using (t)",
        "sale a left join sale b on b.total between a.total + 1 and a.total + 1.1",
        "sale a where exists (select 1 from (select abs(total) t from sale) where t = a.total)",
    ],
)
def test_a_join_finds_a_key_for_each_row_and_not_for_each_pair(each_backend, monkeypatch, rows):
    models, calls, key = shop(each_backend, 9), [], types.KEYS["decimal"]
    monkeypatch.setitem(types.KEYS, "decimal", lambda value: calls.append(value) or key(value))
    [(count,)] = rlj_om.sql(f"select count(*) || '' from {rows}", models=models)
    assert count == ("76" if "distinct" in rows else "80")
    assert len(calls) < 80 * 25


@pytest.mark.parametrize("result", ["? * i", "sum(? * i)", "sum(? * i) over (rows 1 preceding)"])
def test_ctrl_c_in_exact_arithmetic_interrupts(monkeypatch, result):
    monkeypatch.setitem(types.DECIMAL_OPERATIONS, "*", lambda a, b: signal.raise_signal(signal.SIGINT) or a)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            rlj_om.sql(ENDLESS.replace("count(*)", result), [Decimal(2)], models=[])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_stream_gives_rows_before_the_statement_ends():
    rows = Statement(ENDLESS.replace("count(*)", "i"), models=[]).stream()
    assert [next(rows).i for _ in range(5000)] == list(range(1, 5001))
    rows.close()


def test_a_database_that_is_used_again_has_none_of_its_earlier_rows(plain_db):
    class Step(plain_db.base(), index=True):
        id: int = rlj_om.Field(primary_key=True)
        size: int = rlj_om.Field(index=True)

    text = "select id, sum(size) over (order by id) from step where size >= ? order by id desc limit 1"
    Step.add(Step(id=key, size=key % 700) for key in range(1, 700))
    for least in (698, 699, 0, 697, 700, 699):  # one of them fills it too far to be kept
        assert rlj_om.sql(text, [least], models=[Step]) == [(699, sum(range(least, 700)))] * (least < 700)
    Step.delete(699)
    assert rlj_om.sql(text, [698], models=[Step]) == [(698, 698)]


def test_a_page_of_large_results_is_short():
    with closing(database.Database()) as sqlite:
        sqlite.start(ENDLESS.replace("count(*)", "zeroblob(100000)"))
        rows, more = sqlite.fetch()
    assert more
    assert 0 < len(rows) < 100


def test_sqlite_holds_up_no_other_task_and_stops_when_cancelled():
    def open_connections():
        found = [item for item in gc.get_objects() if isinstance(item, database.Database)]
        return [item for item in found if is_open(item._connection) and item not in spare_databases._spare.values()]

    def is_open(connection):
        try:
            return connection.isolation_level != "closed"  # this takes no lock that a running statement holds
        except sqlite3.ProgrammingError:
            return False

    async def main():
        task = asyncio.create_task(rlj_om.asql(ENDLESS, models=[]))
        while not (open_connections() or task.done()):
            await asyncio.sleep(0.02)
        assert await rlj_om.asql("select 1", models=[]) == [(1,)]
        assert len(open_connections()) == 1
        task.cancel()
        await asyncio.wait([task])

    started = time.monotonic()
    asyncio.run(main())  # it waits for the thread
    assert time.monotonic() - started < 30
    assert not open_connections()
