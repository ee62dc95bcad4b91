"""SQLite's finer rules are followed, and what cannot be followed is refused."""

from contextlib import closing
from datetime import time, timedelta, timezone
from decimal import Decimal
from ipaddress import IPv4Address
from random import Random

import pytest

import rlj_om
from rlj_om import Field, LimitError, QueryError, Statement
from tests.support import drawn_corners
from tests.support.statements import both_ways, parsed_plan, same_as_sqlite

STATEMENTS = """
select id, n from one order by +(+2), -(-1)
select 2 is true, column1 from (select 5 as true)
select n, rowid from (select n collate nocase, rowid from one)
select n.id from one n where exists (select 1 from one a, two b where n.id = a.id)
select id from one where id in ((select id from two))
select count(*) from one a inner cross join two b natural natural join (select 3 as k)
with one as (select 99 as id) select main.one.id, (select main.one.id from one) from main.one
select cost = '19', +cost = '19', cast(cost as numeric) = '19', (select cost from two where cost = 19) = '19' from one
select '19' in (select cost from two), '19' in (select cost + 0 from two), v = '19' from (select max(cost) v from one)
select at > 2026, clock > 9, day < n, at > n, n < clock, clock > cost, max(clock, '10') from one
select nullif(cost, 19), nullif(19, cost), nullif(cost, '19'), nullif(cost, n + 0.5), nullif(exact, cost) from one
select nullif(at, '2026-03-04 23:30:00'), nullif(at, n), nullif(n, at), nullif(cost, cast(n as real) + 2) from one
select id, sum(cost) over (order by id) || '', lag(cost, 1, 0) over (order by id) || '' from one
select count(*) from (select id, max(exact) m from one group by id) join two on m = folded
with c as (select n as v) select id, (select v from c) from one order by id
select id, (with c as (select id as v) select count(*) from two where 2 < (select v from c)) from one
with c as (select n as v) select count(*), (select v from c) from one group by n
with c as (select n as v) select (select v from c), (select v + 1 from c) from one limit 99
"""


@pytest.fixture
def corners(each_backend):
    models, sqlite = drawn_corners.tables(each_backend, Random(1))
    with closing(sqlite):
        yield models, sqlite


def test_names_affinities_and_collations(corners):
    for statement in STATEMENTS.strip().splitlines():
        same_as_sqlite(statement, *corners)
    assert both_ways("select 1_000, 0xF_F, 1_0.2_5, '1_0'", []) == [(1000, 255, 10.25, "1_0")]


def test_a_table_of_with_takes_outer_names_from_each_place_of_use(corners):
    models, sqlite = corners
    statement = """with c as (select id as v)
        select (select v from c), (select (select v from c) from two order by id desc) from one"""
    assert sorted(rlj_om.sql(statement, models=models)) == sorted(sqlite.execute(statement))


def test_text_that_is_no_time_or_address_compares_as_text(each_backend):
    class Visit(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        at: time = Field(index=True)
        ip: IPv4Address = Field(index=True)

    east, west = timezone(timedelta(hours=2)), timezone(timedelta(hours=-2))
    rows = [(time(1, tzinfo=east), "9.0.0.1"), (time(0), "10.0.0.1"), (time(23, 30), "200.0.0.1")]
    rows += [(time(23, tzinfo=west), "1.1.1.1"), (time(12, tzinfo=east), "1.1.1.1")]
    Visit.add(Visit(id=key, at=at, ip=ip) for key, (at, ip) in enumerate(rows))
    conditions = {
        "at < '24:00'": [0, 1, 4, 2],
        "at between '10:00' and '24:00'": [4, 2],
        "at || '' > ''": [0, 1, 4, 2, 3],
        "ip > '3'": [0],
        "ip > '9.0.0.1'": [1, 2],
    }
    for condition, expected in conditions.items():
        found = both_ways(f"select id from visit where {condition} order by at", [Visit])
        assert [key for (key,) in found] == expected, condition


@pytest.fixture
def shelves(each_backend):
    class Box(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        size: int = Field(column="Volume")
        open: bool
        price: Decimal

    class Label(Box.__base__, index=True):
        name: str = Field(primary_key=True)
        price: Decimal

    class Note(Box.__base__, index=True):
        key: int = Field(primary_key=True, column="_rowid_")
        text: str

    Box(id=1, size=7, open=True, price=Decimal("2.0")).save()
    Label(name="red", price=Decimal("2.00")).save()
    Note(key=1, text="a").save()
    return [Box, Label, Note]


@pytest.mark.parametrize(
    "inner",
    ["rowid from label", "oid from label", '"rowid" from label', "box.rowid from label box", "rowid from label, note"],
)
def test_rowid_in_a_subquery_never_means_the_outer_tables(shelves, inner):
    with pytest.raises(QueryError, match=r"rowid|oid"):
        Statement(f"select (select {inner}) from box", models=shelves)


def test_what_sqlite_runs_alone_gives_the_same_answer_or_is_refused(shelves):
    unknown = " where 1 in (select value from json_each where json = '[1]')"  # the parser wants json_each('[1]')
    with pytest.raises(QueryError):
        parsed_plan("select 1" + unknown, shelves)
    statement = "select id, volume, ?2, ?1, ? from box" + unknown
    assert rlj_om.sql(statement, ["a", 2, None], models=shelves) == [(1, 7, 2, "a", None)]
    assert rlj_om.sql("select :a, text, :a from note" + unknown, {"a": 1}, models=shelves) == [(1, "a", 1)]
    misread = {
        "select open from box": "the column open",
        "select * from note": "the column _rowid_",
        'select "size" from box': "the column Volume",
        "select name from box natural join label": "the column open",
        "select name from box join label using (price)": "the column price",
        "select rowid from label": "the rowid of label",
    }
    for statement, what in misread.items():
        with pytest.raises(QueryError, match=f"would misread {what}"):
            Statement(statement + unknown, models=shelves)
    with pytest.raises(QueryError, match="parameter of type Decimal"):
        Statement("select ?" + unknown, [Decimal("0.1")], models=shelves)


def test_sqlite_is_given_only_plain_placeholders(shelves):
    """Python 3.12.0 to 3.12.3 warn of `?1` with a sequence."""
    statement = "select ?2 || '?1', price * ?1 as twice from box group by twice order by twice"
    assert both_ways(statement, shelves, [2, "x"]) == [("x?1", Decimal("4.0"))]
    text = parsed_plan(statement, shelves, [2, "x"]).text
    assert "?1" not in text.replace("'?1'", "")


@pytest.mark.parametrize("column", ["cost", "at", "clock", "folded"])
def test_nested_nullif_is_written_once(corners, column):
    nested = "nullif(" * 20 + column + f", (select max({column}) from two))" * 20
    assert len(parsed_plan(f"select {nested} from one", corners[0]).text) < 5000
    same_as_sqlite(f"select {nested} from one", *corners)


@pytest.mark.parametrize(
    "level",
    [
        "(select ({}) + 1 from one group by 1)",
        "(select ({}) + 1 as v where v + v)",
        "(with w as (select {}) select 1 from w, w x)",
        "(select sum(cost + {}) over (rows between unbounded preceding and 1 preceding) from one)",
    ],
)
def test_a_statement_that_doubles_at_each_level_is_refused(corners, level):
    nested = "1"
    for _ in range(30):
        nested = level.format(nested)
    with pytest.raises(LimitError, match="repeats over 250,000 terms"):
        Statement(f"select {nested}", models=corners[0])
