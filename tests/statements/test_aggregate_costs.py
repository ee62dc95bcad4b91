"""An aggregate that an index or a rollup can answer reads about as many rows as it returns, and agrees with SQLite."""

import sqlite3
from contextlib import closing
from decimal import Decimal
from random import Random

import pytest

import rlj_om
from rlj_om import Field, Rollup, func
from rlj_om.statements import queries

LOTS, BIDS = 40, 800
PARENTS = "from lot left join bid on bid.lot = lot.id"
# Each statement, with the most rows that it may read. `?` is a status.
STATEMENTS = [
    ("select lot, max(amount) from bid group by lot", LOTS),
    ("select lot, min(amount), count(*) from bid where lot in (3, 5, 99) group by lot", 4),
    (f"select lot.id, max(amount), count(bid.id) {PARENTS} where lot.id < 5 group by lot.id", 10),
    ("select min(amount), max(amount), count(*) from bid where lot = 3", 2),
    ("select min(id), max(amount), count(*), sum(amount) from bid", 2),
    ("select buyer, max(amount) from bid where lot = 3", 1),
    ("select buyer, min(amount) + 1 from bid where lot = 3 order by min(amount)", 3),
    ("select buyer, max(amount) from bid where lot = 99", 0),
    ("select lot, buyer, max(amount) from bid group by lot", 3 * LOTS),
    (f"select lot.*, count(bid.id) {PARENTS} group by lot.id order by starts limit 10", 11),
    (f"select lot.id, count(distinct buyer) {PARENTS} group by lot.id order by starts desc limit 1 offset 1", 350),
    (f"select lot.id, sum(buyer) {PARENTS} where lot.id % 2 = 0 group by lot.id order by starts limit 2", 330),
    (f"select lot.id, sum(buyer) {PARENTS} group by lot.id order by reserve, lot.id limit 2", LOTS + 60),
    ("select lot.id, sum(buyer) from lot join bid on bid.lot = lot.id group by 1 order by starts desc limit 2", 100),
    ("select sum(case when status = ? then amount end), count(*) filter (where status = 'lost') from bid", 0),
    ("select lot, sum(iif(status = ?, amount, 0)), sum(status != 'won') from bid group by lot", 0),
    ("select avg(case status when ? then amount when 'won' then 1 end) + 1 from bid where lot = 3", 0),
    ("select lot from bid group by lot order by sum(amount) filter (where status = ?) desc, lot limit 3", 0),
    (f"select lot.id, count(amount) filter (where status = ?) {PARENTS} group by lot.id", LOTS),
    (f"select lot.id, sum(iif(status = ?, amount, 0)) {PARENTS} group by lot.id order by starts limit 5", 6),
    ("select case when status = ? then 'a' else 'b' end as k, count(*), avg(amount) from bid group by k order by k", 0),
    ("select lot % 3, count(amount), sum(amount) from bid where status = ? group by 1 having avg(amount) > 9", 0),
    ("select lot / 7, min(amount), max(amount), 1.0 * count(*) / sum(count(*)) over () from bid group by 1", 2 * LOTS),
    ("select length(status), count(*) filter (where lot > 4) from bid where lot % 2 group by 1 order by 2 limit 1", 0),
    ("select upper(status), count(*), avg(amount) from bid where lot = 99 group by 1", 0),
    ("select distinct lot / 10, coalesce(status, '') > 'm' from bid order by 1, 2", 0),
    ("select reserve, status = ?, count(*) from bid join lot on lot.id = bid.lot group by 1, 2", LOTS),
    (f"select reserve / 2, status is null, count(*), count(amount), avg(amount) {PARENTS} group by 1, 2", LOTS),
    ("select lot > 4 as late, lot % 2, count(*) from bid where late group by 1, 2", 0),
    (f"select status = ? as won, count(*) {PARENTS} and won where won group by 1", BIDS),
    ("select lot % 3, buyer, max(amount) from bid group by 1", BIDS),
    ("select count(*), count(status) from (select distinct status from bid where lot = 3)", 0),
    ("select count(*) from (select distinct lot, amount from bid where lot = 99)", 0),
    ("with seen as (select distinct lot, status from bid) select count(*) from seen a, seen b where a.lot = b.lot", 0),
    ("select id from lot where id + 1 in (select distinct lot from bid where status = ?) order by 1", LOTS),
    ("select distinct lot from bid where status = ? except select id from lot where id = 3 order by 1", 1),
    ("select status from bid where lot = 3 union select status from bid where lot = 4 order by 1", 0),
    ("select lot from bid where status = ? intersect select lot from bid where status is null order by 1", 0),
    ("select status from bid where lot = 3 union all select 'won' except select 'lost' order by 1", 0),
    ("select 'won' union select 'lost' union all select status from bid where lot = 3 order by 1", 22),
    ("select count(*) over () from bid where lot = 3 union select 0 order by 1", 22),
    ("select id from lot where id = 3 intersect select lot from bid where amount > 0", 2),
    ("select count(distinct lot), sum(distinct lot), avg(distinct lot / 2) from bid where status = ?", 0),
    ("select count(distinct status), count(*), sum(distinct lot) from bid where lot = 99", 0),
    ("select lot, count(distinct status), count(status), count(*), avg(amount) from bid group by lot", 0),
    ("select status, count(distinct lot) filter (where lot > 4) from bid group by 1 having count(distinct lot) > 1", 0),
    ("select id, (select count(distinct status) from bid where lot = lot.id) from lot order by 1", LOTS),
]


@pytest.fixture
def auction(each_backend):
    """The models, and the same rows in SQLite. No two amounts are equal, and the last lots have no bids."""
    base, chance = each_backend.base(), Random(1)

    class Lot(base, index=True):
        id: int = Field(primary_key=True)
        starts: int = Field(index=True)
        reserve: int

    class Bid(base, index=True):
        id: int = Field(primary_key=True)
        lot: int = Field(foreign_key=Lot.id)
        buyer: int
        status: str | None
        amount: int | None = Field(index=True)

        class Meta:
            indexes = [("lot", "amount")]
            rollups = [Rollup(by=("lot", "status"), sum="amount")]

    lots = [(key, starts, key % 7) for key, starts in enumerate(chance.sample(range(1000), LOTS))]
    bids = [
        (key, key % (LOTS - 3), chance.randrange(50), chance.choice(["won", "lost", None]), amount if key % 9 else None)
        for key, amount in enumerate(chance.sample(range(10_000), BIDS))
    ]
    with closing(sqlite3.connect(":memory:")) as oracle:
        for model, names, rows in ((Lot, "id starts reserve", lots), (Bid, "id lot buyer status amount", bids)):
            fields = names.split()
            model.add(model(**dict(zip(fields, row, strict=True))) for row in rows)
            oracle.execute(f"create table {model.__name__} ({', '.join(fields)})")
            oracle.executemany(f"insert into {model.__name__} values ({', '.join('?' * len(fields))})", rows)
        yield (Lot, Bid), oracle


def test_statements_read_about_what_they_return(auction):
    models, oracle = auction
    for text, most_rows in STATEMENTS:
        for parameters in (["won"], ["lost"]) if "?" in text else ([],):  # the second runs the first's plan
            with rlj_om.trace() as calls:
                answer = rlj_om.sql(text, parameters, models=models)
            assert answer == oracle.execute(text, parameters).fetchall(), text
            assert calls[0].rows_read <= most_rows, text


def test_regrouping_keeps_a_collation_and_exact_means(each_backend):
    class Fee(each_backend.base(), index=True):
        kind: str
        name: str = Field(case_sensitive=False)
        price: Decimal
        stamp: int

        class Meta:
            indexes = [("kind", "name")]
            rollups = [Rollup(by="kind", sum=("price", "stamp"))]

    fees = [("x", "B", "0.10"), ("X", "a", "0.20"), ("X", "C", "0.60"), ("X", "c", "0.10")]
    Fee.add(Fee(kind=kind, name=name, price=price, stamp=2**62) for kind, name, price in fees)
    assert rlj_om.sql("select min(name) from fee group by upper(kind)", models=[Fee]) == [("a",)]
    with rlj_om.trace() as calls:
        means = rlj_om.sql("select avg(price), avg(stamp) from fee group by upper(kind)", models=[Fee])
    assert (means, calls[0].rows_read) == ([(Decimal("0.25"), 2.0**62)], 0)


def test_a_last_distinct_keeps_to_its_own_select_under_a_collation(each_backend):
    class Tag(each_backend.base(), index=True):
        name: str

    Tag.add(Tag(name=name) for name in "aab")
    text = "select name collate nocase from tag union select 'a' union all select distinct name from tag order by 1"
    assert rlj_om.sql(text, models=[Tag]) == [("a",), ("a",), ("b",), ("b",)]


def test_a_page_of_parents_reads_only_their_children(auction):
    (Lot, Bid), oracle = auction
    page = Lot.find().left_join(Bid).group_by(Lot.id).select(Lot, func.sum(Bid.buyer)).sort_by("starts").limit(3)
    expected = oracle.execute(f"select lot.id, sum(buyer), count(bid.id) {PARENTS} group by 1 order by starts limit 3")
    keys, sums, children = zip(*expected, strict=True)
    with rlj_om.trace() as calls:
        assert [(lot.id, total) for lot, total in page.all()] == list(zip(keys, sums, strict=True))
    assert calls[0].rows_read <= len(keys) + 1 + sum(children)


def test_many_small_groups_are_read_whole(auction, monkeypatch):
    models, oracle = auction
    monkeypatch.setattr(queries, "_FEW_GROUPS", 3)
    monkeypatch.setattr(queries, "_ROWS_WORTH_A_SEEK", BIDS)
    text = "select lot, buyer, max(amount) from bid group by lot"
    with rlj_om.trace() as calls:
        assert rlj_om.sql(text, models=models) == oracle.execute(text).fetchall()
    assert BIDS <= calls[0].rows_read <= BIDS + 20


def test_the_ends_of_many_tiny_groups_are_not_sought(each_backend):
    class Bid(each_backend.base(), index=True):
        lot: int
        amount: int

        class Meta:
            indexes = [("lot", "amount")]

    Bid.add(Bid(lot=amount // 2, amount=amount) for amount in range(200))
    ends = Bid.find().group_by(Bid.lot).select(func.min(Bid.amount), func.max(Bid.amount), func.count())
    with rlj_om.trace() as calls:
        assert ends.sort_by("lot").all() == [(2 * lot, 2 * lot + 1, 2) for lot in range(100)]
    assert calls[0].rows_read == 200  # the seeks would fetch three for each group


def test_a_conditional_sum_of_floats_is_rounded_only_once(each_backend):
    class Reading(each_backend.base(), index=True):
        sensor: int
        value: float

        class Meta:
            rollups = [Rollup(by="sensor", sum="value")]

    Reading.add(Reading(sensor=sensor, value=value) for sensor, value in [(1, 1e17), (1, 1), (2, -1e17), (3, 5)])
    total = Reading.find().select(func.sum(func.case((Reading.sensor < 3, Reading.value), else_=0)))
    assert "rollup" in total.explain()
    assert total.all() == [(1.0,)]
