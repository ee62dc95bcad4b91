"""The usual ways to write a report in SQL read about as few rows as the query API does, and agree with SQLite."""

import sqlite3
from collections import Counter
from contextlib import closing
from decimal import Decimal
from random import Random

import pytest

import rlj_om
from rlj_om import Field, Rollup

METERS, READINGS = 20, 900
OWN = "from reading where meter = m.id"
JOINED = "meter m left join reading r on r.meter = m.id"
KINDS = "with v(k) as (values ('a'), ('b'), ('b'), ('none'), (null), (7))"
# Each statement, with the most rows that it may read. None says that it only looks as if it could be cheap.
UNMATCHED = [
    ("select upper(name) from meter where id not in (select meter from reading where meter is not null)", 100),
    ("select upper(name) from meter where id not in (select meter from reading)", None),
    ("select id from meter where id not in (select meter from reading where at > ?)", None),
    ("select id from meter where twin not in (select id from meter where site = ?)", None),
    ("select id from meter where twin not in (select twin from meter where id > 99)", None),
    ("select id from meter m where id not in (select twin from meter where site = m.site)", None),
    (f"select m.id, r.id from {JOINED} and at < 3 where m.id not in (select r.id from meter where site = 1)", None),
    ("select id from meter except select meter from reading", 2 * METERS),
    ("select twin from meter intersect select meter from reading", 2 * METERS),
    ("select upper(name), twin in (select meter from reading) from meter", 2 * METERS),
    ("select upper(name) from meter where id in (select meter from reading)", 2 * METERS),
    (f"select name from {JOINED} where r.meter is null", 10),
    (f"select upper(name), r.* from {JOINED} where r.id is null", 10),
    (f"select upper(name) from {JOINED} where r.meter is null", 10),
    (f"select upper(name), t.id from {JOINED} and at > ? left join tag t on t.meter = m.id where r.id is null", 120),
    (f"select upper(name), r.id from {JOINED} where r.low is null", None),
    (f"select upper(name), r.id from {JOINED} where r.id is null or at = 5", None),
    (f"select upper(name), t.id from {JOINED} right join tag t on t.meter = m.id where r.id is null", None),
    (f"select upper(name) from tag join meter m on m.id = tag.meter where not exists (select 1 {OWN})", 40),
    (f"select upper(name) from tag left join meter m on m.id = tag.meter where not exists (select 1 {OWN})", None),
]
TOTALS = [
    (f"select id, (select max(at) - min(at) {OWN}) from meter m", 3 * METERS),
    (f"select id, (select coalesce(sum(cost), 0) + count(*) * m.site {OWN}) from meter m", METERS),
    (f"select id, (select round(avg(cost), 2) {OWN}) from meter m where site = ?", METERS),
    (f"select id from meter m where (select count(*) > 40 {OWN} and at > ?)", None),
    (f"select id, (select count(low) - min(low) {OWN} having count(*) > 9) from meter m", None),
    (f"select tag.id, (select count(*) {OWN}) from tag left join meter m on m.id = tag.meter", 2 * METERS),
    ("select id, (select count(*) - 1 from reading where meter = m.id or meter = m.twin) from meter m", None),
    ("select site % 2, sum(cost), count(*) from meter m join reading on meter = m.id group by 1", METERS),
    (f"{KINDS} select k, (select count(*) from reading where kind = k) from v", 10),
    (f"{KINDS} select k, count(*), count(id) from v left join reading on kind = k group by k", 10),
    (f"{KINDS} select k, count(*) from v join reading on kind = k where at > ? group by k", None),
    (f"{KINDS} select k, count(*), sum(low) from v left join reading on kind = k where kind is null group by k", None),
    (f"{KINDS} select k, sum(low is null), avg(at) from v left join reading on kind = k group by k", None),
    (f"{KINDS} select count(*), avg(at) from v join reading on kind = k", None),
    ("select value, (select sum(cost) from reading where meter = value) from json_each('[1, \"2\", 99, null]')", 0),
    ("select id, (select count(*) + 0 from reading where kind = m.id) from meter m", None),
    ("select distinct upper(kind), count(*) over () from reading", None),
    ("select distinct meter % 2, rank() over (order by meter) from reading", None),
]
LATEST = "(select max(at) from reading where meter = r.meter)"
GROUPS = "select meter, max(at) as last from reading group by meter"
LATER = "reading r left join reading s on s.meter = r.meter and s.at > r.at"
PICKS = [
    (f"select r.id from {LATER} where s.id is null and r.meter > 2", 5 * METERS),
    (f"select r.* from {LATER} where s.at is null and r.meter > 2 order by r.at, r.id limit 3", 5 * METERS),
    (f"select count(r.low) from {LATER} where s.id is null and r.meter > 2", 5 * METERS),
    (f"select r.id from {LATER} where s.id is null", None),
    (f"select r.id, s.id from {LATER} where s.id is null and r.meter = 3", None),
    (f"select r.id from {LATER} where s.low is null and r.meter = 3", None),
    (f"select r.id from {LATER} and s.kind = 'a' where s.id is null and r.meter = 3", None),
    (
        f"select r.id from {LATER} where s.id is null and r.meter = 3 and exists (select 1 from tag where id = s.at)",
        None,
    ),
    (f"select id from reading r where at = {LATEST}", 5 * METERS),
    (f"select cost + 1 from reading r where meter in (1, 2, 99) and {LATEST} = at", 10),
    (f"select count(*) from reading r where at = {LATEST} and kind != 'a'", 5 * METERS),
    (f"select id from reading r where at = {LATEST} order by at desc, id limit 3", 5 * METERS),
    (f"select id from reading r where at = {LATEST} or id = 5", None),
    (f"select id from reading r where not at = {LATEST} and id > 880", None),
    ("select id from reading r where low = (select min(low) from reading where meter = r.meter)", 200),
    ("select id from reading r where at = (select max(at) from reading where meter = r.meter and at < ?)", 200),
    ("select id from reading r where at = (select count(*) from reading where meter = r.meter)", None),
    ("select id from reading r where at = (select max(at) from reading where kind = r.kind and meter = r.meter)", None),
    ("select id from reading r where id = (select id from reading where meter = r.meter order by at, id limit 1)", 100),
    ("select id from reading r where not exists (select 1 from reading where kind = r.kind and at > r.at)", None),
    ("select id from reading r where not exists (select 1 from reading where meter = r.meter and at > r.at)", None),
    (
        "select id from reading r where meter > 2"
        " and not exists (select 1 from reading where meter = r.meter and r.at < at)",
        5 * METERS,
    ),
    (
        "select id from reading r where meter > 2"
        " and not exists (select 1 from reading where meter = r.meter and low < r.low)",
        None,
    ),
    (f"select name, r.id from meter m join reading r on r.meter = m.id where site = ? and at = {LATEST}", 30),
    (f"select name, r.id from {JOINED} and at = {LATEST} where site = 3", 30),
    (f"select upper(name), r.id from {JOINED} and at = (select max(at) {OWN}) where site = 3", 30),
    (f"select upper(name), r.id from {JOINED} where site = 3 and (at = {LATEST} or at is null)", None),
    (f"select id from reading where (meter, at) in ({GROUPS})", 6 * METERS),
    (f"select id from reading where (meter, at) not in ({GROUPS}) and id > 880", None),
    (f"select r.id from reading r join ({GROUPS}) g on g.meter = r.meter and last = at", 6 * METERS),
    (f"select r.id, last from reading r left join ({GROUPS}) g on g.meter = r.meter and last = at", None),
    (f"with g as ({GROUPS}) select r.id from reading r, g a, g b where a.meter = r.meter and b.last = at", None),
    (f"select (select count(low + 1) from reading), id from reading where (meter, at) in ({GROUPS})", None),
    (
        "select g.meter, id from (select meter, max(at) as last from reading where at < ? group by meter) g"
        " left join reading r on g.meter = r.meter and last = at",
        None,
    ),
]
NAMED_STEPS = [
    ("with a as (select * from reading where kind = 'a') select count(*) from a", 5),
    ("select m, sum(c) from (select meter as m, cost as c, at from reading) group by m", 0),
    (
        "with a(m, c) as (select meter, cost from reading), b as (select * from a where m > ?)"
        " select m, sum(c) from b group by m",
        0,
    ),
    (
        "with a as (select * from reading where kind = 'a')"
        " select m.id, count(a.id) from meter m left join a on a.meter = m.id group by m.id",
        3 * METERS,
    ),
    (f"select site, count(id) from (select site, r.id from {JOINED} where site < 2) group by site", METERS),
    ("select m.id, t.one from meter m left join (select meter, 1 as one from tag) t on t.meter = m.id", None),
    ("select m.id, t.id from (select * from tag where id > 1) t right join meter m on t.meter = m.id", None),
    (f"select tag.id, j.id from tag left join (select r.* from {JOINED} where at = 3) j on j.meter = tag.meter", None),
    ("with t as (select * from tag where id < 3) select a.id, b.id from t a join t b using (meter)", None),
    (
        "with t as (select * from tag where id > 1) select (select count(*) from t where meter = m.id) from meter m",
        None,
    ),
]


def as_multiset(rows):
    """SQLite has floats for Decimals."""
    return Counter(tuple(round(float(x), 9) if isinstance(x, Decimal | float) else x for x in row) for row in rows)


class Meters:
    """Three tables, and the same rows in SQLite. The last meters have no readings, and some readings no meter."""

    def __init__(self, db, oracle):
        base, chance = db.base(), Random(1)

        class Meter(base, index=True):
            id: int = Field(primary_key=True)
            name: str
            site: int = Field(index=True)
            twin: int | None = Field(index=True)

        class Tag(base, index=True):
            id: int = Field(primary_key=True)
            meter: int | None = Field(foreign_key=Meter.id)

        class Reading(base, index=True):
            id: int = Field(primary_key=True)
            meter: int | None = Field(foreign_key=Meter.id)
            kind: str = Field(index=True)
            at: int
            low: int | None
            cost: Decimal

            class Meta:
                indexes = [("meter", "at"), ("meter", "low"), ("kind", "meter", "at")]
                rollups = [Rollup(by="meter", sum="cost")]

        self.models, self.oracle = (Meter, Tag, Reading), oracle
        oracle.executescript(
            """create table meter (id integer, name text, site integer, twin integer);
            create table tag (id integer, meter integer);
            create table reading (id integer, meter integer, kind text, at integer, low integer, cost numeric);
            create index by_meter on reading (meter, at)"""
        )
        meters = [*range(METERS - 3), None]
        self.add(Meter, [(key, f"m{key}", key % 4, key + 2 if key % 3 else None) for key in range(METERS)])
        self.add(Tag, enumerate([0, 1, 1, METERS - 1, None]))
        readings = []
        for key in range(READINGS):
            meter, kind = chance.choice(meters), chance.choice(["a", "b", "7", "07"])
            low = None if meter == 3 else chance.choice([None, *range(20)])
            readings.append((key, meter, kind, key // 12, low, chance.choice(["0.25", "1.5", "3"])))
        self.add(Reading, readings)

    def add(self, model, rows):
        rows, fields = list(rows), [name for name in model.model_fields if name != "pk"]
        model.add(model(**dict(zip(fields, row, strict=True))) for row in rows)
        self.oracle.executemany(f"insert into {model.__name__} values ({', '.join('?' * len(fields))})", rows)

    def check(self, text, most_rows):
        """Compare a statement's answer with SQLite's. One with a parameter is run again, on the first's plan."""
        for parameters in ([1], [70]) if "?" in text else ([],):
            with rlj_om.trace() as calls:
                answer = rlj_om.sql(text, parameters, models=self.models)
            assert as_multiset(answer) == as_multiset(self.oracle.execute(text, parameters)), text
            assert most_rows is None or calls[0].rows_read <= most_rows, text


@pytest.fixture
def meters(each_backend):
    with closing(sqlite3.connect(":memory:")) as oracle:
        yield Meters(each_backend, oracle)


def test_idioms_read_about_what_they_return(meters):
    for text, most_rows in (*UNMATCHED, *TOTALS, *PICKS, *NAMED_STEPS):
        meters.check(text, most_rows)


def test_the_latest_rows_are_those_that_a_transaction_sees(meters):
    _, _, Reading = meters.models
    other = rlj_om.alias(Reading)
    last = other.find(other.meter == Reading.meter).select(rlj_om.func.max(other.at)).scalar()
    latest = Reading.find(Reading.at == last).sort_by("id")
    text = f"select id from reading r where at = {LATEST} order by id"
    assert latest.explain().startswith("First work out")
    with rlj_om.transaction():
        Reading.get(READINGS - 1).update(at=0)
        Reading.get(5).update(at=999)
        meters.oracle.execute(f"update reading set at = iif(id = 5, 999, 0) where id in (5, {READINGS - 1})")
        meters.add(Reading, [(READINGS, METERS - 1, "a", 1, None, "3")])  # the first of its group
        with rlj_om.trace() as calls:
            assert [(reading.id,) for reading in latest.all()] == meters.oracle.execute(text).fetchall()
        assert calls[0].rows_read <= READINGS / 4
    assert [(reading.id,) for reading in latest.stream()] == meters.oracle.execute(text).fetchall()
