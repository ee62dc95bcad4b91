"""Each type of field compares rightly and comes back whole, whichever way a statement runs."""

import ipaddress
import sqlite3
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Literal
from uuid import UUID

import pytest
from pydantic import SecretStr

import rlj_om
from rlj_om import EmbeddedJsonModel, Field, LimitError
from tests.support.statements import both_ways, same_as_sqlite

OSLO = timezone(timedelta(hours=2))
TOKEN = UUID("0a0b0c0d-0000-4000-8000-00000000000f")


class State(Enum):
    NEW = "new"
    PAID = "paid"


class Address(EmbeddedJsonModel):
    city: str
    rent: Decimal


@pytest.fixture
def ask(each_backend):
    class Thing(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        name: str = Field(index=True, case_sensitive=False, column="Full Name")
        at: datetime = Field(index=True)
        day: date = date(2026, 3, 4)
        clock: time = time(9, 30)
        wait: timedelta = timedelta(seconds=1.5)
        ip: ipaddress.IPv4Address = ipaddress.IPv4Address("10.0.0.2")
        state: State = State.NEW
        size: Literal["s", "m"] = Field("s", index=True)
        token: UUID = TOKEN
        raw: bytes = b"\0\xff"
        on: bool = True
        path: Path = Path("/a")
        tags: list[str] = []
        address: Address | None = None
        either: int | str = 1
        password: SecretStr = SecretStr("hunter2")

        class Meta:
            table_name = "my things"

    omsk = Address(city="Omsk", rent=Decimal("0.10"))
    Thing.add(
        [
            Thing(id=1, name="Маша", at=datetime(2026, 3, 4, 1, tzinfo=OSLO), tags=["a", "b"], address=omsk),
            Thing(id=2, name="МАША", at=datetime(2026, 3, 4), ip="9.0.0.1", state=State.PAID, either="x", on=False),
            Thing(id=3, name="bob", at=datetime(2026, 3, 3, 23, 30, 0, 5, UTC), clock=time(10, tzinfo=OSLO)),
        ]
    )
    return lambda statement, *parameters: both_ways(statement, [Thing], parameters)


def test_values_come_back_in_their_fields_types(ask):
    expected = (
        *(1, "Маша", datetime(2026, 3, 4, 1, tzinfo=OSLO), date(2026, 3, 4), time(9, 30), timedelta(seconds=1.5)),
        *(ipaddress.IPv4Address("10.0.0.2"), State.NEW, "s", TOKEN, b"\0\xff", True, "/a", ["a", "b"]),
        *({"city": "Omsk", "rent": "0.10"}, 1, SecretStr("hunter2")),
    )
    for statement in (
        "select * from thing where id = 1",
        "select * from (select * from \"my things\") where name > 'c' limit 1",
    ):
        [row] = ask(statement)
        assert (row, list(map(type, row))) == (expected, list(map(type, expected)))
        assert row[2].utcoffset() == timedelta(hours=2)
    assert ask("select max(at), min(ip), coalesce(null, max(state)) from thing") == [
        (datetime(2026, 3, 4), ipaddress.IPv4Address("9.0.0.1"), State.PAID)
    ]


def test_values_compare_as_their_types_do(ask):
    conditions = {
        "name = 'маша'": [1, 2],
        "[full name] in ('BOB', 'x')": [3],
        "name = 'Маша' collate binary": [1],
        "at = '2026-03-04'": [2],
        "at < '2026-03-04T01:15+02:00'": [1],
        "at >= '2026' and date(at) = '2026-03-03'": [1, 3],
        "at > (select at from thing where id = 1)": [2, 3],
        "clock < '09:00'": [3],
        "at < 2027 and at > 2026": [1, 2, 3],
        "ip < '10.0.0.0'": [2],
        "state = 'paid' or state = 'lost' or size = 'xl'": [2],
        "size in (select name from thing)": [],
        f"token = '{str(TOKEN).upper()}' and raw = x'00ff' and wait > 1 and [on]": [1, 3],
        "either > 5": [2],
        "address.rent + 0.2 = 0.3 and thing.address.city like 'om%' and address ->> 'city' = 'Omsk'": [1],
        "'b' in (select value from json_each(tags))": [1],
    }
    for condition, expected in conditions.items():
        assert ask(f"select id from thing where {condition} order by id") == [(n,) for n in expected], condition
    assert ask("select id from thing order by at") == [(1,), (3,), (2,)]
    assert ask("select count(distinct name), count(*) from (select name from thing union select name from thing)") == [
        (2, 2)
    ]


def test_parameters_are_values_of_any_type(ask):
    values = (datetime(2026, 3, 3, 23, tzinfo=UTC), date(2026, 3, 4), State.NEW, TOKEN, timedelta(seconds=1.5), True)
    found = ask("select id from thing where (at, day, state, token, wait, [on]) = (?, ?, ?, ?, ?, ?)", *values)
    assert found == [(1,)]
    assert ask("select id from thing where at = ?", date(2026, 3, 4)) == [(2,)]
    assert ask("select ?, ?, ?, ?, ?, ?", *values) == [values]
    hostile = "x' or 1 = 1; drop table thing --"
    assert ask("select ?1, count(*) from thing where name = ?1", hostile) == [(hostile, 0)]
    assert rlj_om.sql("select :a, @b, $a", {"a": None, "b": 2**70}) == [(None, Decimal(2**70), None)]


def test_what_is_made_from_a_secret_is_masked(ask):
    rows = ask("select password || '', group_concat(password) from thing union select lower(password), 'x' from thing")
    assert "hunter" not in repr(rows)
    assert ask("select count(*), max(length(password)) from thing where password = 'hunter2'") == [(3, 7)]


def test_decimals_are_exact(each_backend):
    class Entry(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        amount: Decimal = Field(index=True)

    big = "12345678901234567890.1"
    amounts = ["0.10", "0.2", "0.100", big + "1", big + "2", "-2.675"]
    Entry.add([Entry(id=number, amount=amount) for number, amount in enumerate(amounts)])
    answers = {
        "select sum(amount) from entry": "24691357802469135777.955",
        "select sum(amount * (1 - 0.25)), avg(amount) from entry where id < 2": "0.2250 0.15",
        "select id from entry where amount = 0.3 - 0.2 order by id": "0 2",
        f"select id from entry where amount > {big}1": "4",
        "select max(amount) - min(amount) from entry where id in (3, 4)": "0.01",
        "select id from entry order by amount, id desc": "5 2 0 1 3 4",
        "select count(distinct amount), count(*) from entry": "5 6",
        "select count(*) from entry group by amount having count(*) > 1": "2",
        "select count(*) from (select amount from entry except select 0.1)": "4",
        "select b.id from entry a join entry b using (amount) where a.id = 0 order by 1": "0 2",
        "select round(amount, 2), abs(amount), -amount, amount / 0 from entry where id = 5": "-2.68 2.675 2.675 None",
        "select amount / 3 from entry where id = 1": "0.0" + "6" * 28 + "7",
        "select sum(amount) over (order by id) from entry where id < 3 order by id": "0.10 0.30 0.400",
        "select amount" + " + 0.1" * 250 + " from entry where id = 1": "25.2",
    }
    for statement, expected in answers.items():
        assert " ".join(str(value) for row in both_ways(statement, [Entry]) for value in row) == expected, statement


def test_integers_and_floats_are_sqlites(each_backend):
    class Sample(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        n: int = Field(index=True)
        x: float = Field(index=True)

    rows = [(1, 10, 0.3), (2, 2**63 - 1, 1e308), (3, 2**53 + 1, 0.1)]
    Sample.add([Sample(id=key, n=n, x=x) for key, n, x in rows])
    sqlite = sqlite3.connect(":memory:")
    sqlite.execute("create table sample (id integer, n integer, x real)")
    sqlite.executemany("insert into sample values (?, ?, ?)", rows)
    conditions = ["n = '1_0'", "n = ' 10'", "n = '1e1'", "x * 10 - x * 10 is null", "x = 0.1 + 0.2", "x = 0.3"]
    conditions += ["n + 1 - 1 = n", "n = 9007199254740993.0", "n < 1e999", "x > 'a'", "n > cast('5' as text)"]
    for condition in conditions:
        same_as_sqlite(f"select id from sample where {condition}", [Sample], sqlite)
    same_as_sqlite("select n + 1, x * 10, sum(x) over (order by id) from sample", [Sample], sqlite, digits=17)
    chain = "select id" + " + 1" * 995 + " from sample where id = 1"  # too deep for Python, so SQLite has it all
    assert rlj_om.sql(chain) == [(996,)]
    sqlite.close()

    Sample(id=4, n=2**70, x=0).save()
    with pytest.raises(LimitError, match="64 bits"):
        rlj_om.sql("select abs(n) from sample")


def test_fields_may_differ_only_in_case(each_backend):
    class Odd(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        ID: str

    Odd(id=1, ID="a").save()
    assert both_ways("select id + 1, upper(ID), ? as n from odd where id + 1 is n", [Odd], [2]) == [(2, "A", 2)]
