"""A page that ends among rows which tie in an index reads about its own rows, and has the rows that SQLite gives."""

import random
import sqlite3
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import rlj_om
from rlj_om import Field, Rel, relation

SIZE, ROUNDS = 600, 8
KEYS = {
    "numbers": lambda n: 2**62 + n if n % 50 == 9 else (n - 20) * 7,
    "texts": lambda n: f"{n * 37 % 1000:x}" + "é" * (n % 2),
    "escaped texts": lambda n: f"index:schema{n}" * (n % 300 == 7) or f"{'az'[n % 2]}{n}" + "\0" * (n % 100 == 2),
}


def make_shop(db, keys):
    """Return the models of stalls and their sales, with a copy in SQLite."""
    Base, key_of, draw = db.base(), KEYS[keys], random.Random(3)

    class Stall(Base):
        id: int = Field(primary_key=True)
        town: int = Field(index=True)
        sales: Rel[list["Sale"]] = relation()

        class Meta:
            partitions = db.partitions

    class Sale(Base):
        id: type(key_of(0)) = Field(primary_key=True)
        stallid: int = Field(foreign_key=Stall.id)
        day: int | None = Field(sortable=True)
        till: int
        week: int
        paid: bool = Field(index=True)
        price: int

        class Meta:
            indexes = [("till", "week")]
            partitions, partition_by = db.partitions, "stallid" if db.partitions > 1 else None

    def drawn_sale(number):
        # The later rows are those of the later stalls, so a read in the order of all keys would come to them late.
        stallid, day = number * 4 // SIZE, draw.choice([None, 1, 2, 2])
        others = {"till": draw.randrange(3), "week": draw.randrange(2), "price": draw.randrange(10)}
        return {"id": key_of(number), "stallid": stallid, "day": day, "paid": draw.random() < 0.5, **others}

    oracle = sqlite3.connect(":memory:")
    oracle.execute("create table sale (id primary key, stallid, day, paid, till, week, price)")

    def save(sales):
        Sale.add([Sale(**sale) for sale in sales])
        oracle.executemany("replace into sale values (:id, :stallid, :day, :paid, :till, :week, :price)", sales)

    def ids(where, order, limit=-1, offset=0):
        statement = f"select id from sale where {where} order by {order} limit {limit} offset {offset}"
        return [key for (key,) in oracle.execute(statement)]

    Stall.add([Stall(id=number, town=number % 2) for number in range(5)])
    save([drawn_sale(number) for number in range(SIZE)])
    return SimpleNamespace(Stall=Stall, Sale=Sale, save=save, ids=ids, drawn_sale=drawn_sale, oracle=oracle)


def in_sql(order):
    return ", ".join(f"{name[1:]} desc" if name[0] == "-" else name for name in (*order, "id"))


def filters_of(Sale):
    return {
        "true": [],
        "stallid = 0": [Sale.stallid == 0],
        "stallid = 3": [Sale.stallid == 3],
        "till = 1": [Sale.till == 1],
        "till in (0, 2)": [Sale.till << [0, 2]],
        "paid": [Sale.paid == True],
        "price = 4": [Sale.price == 4],
        "stallid = 2 and price < 2": [Sale.stallid == 2, Sale.price < 2],
        "till in (1, 2) and price > 7": [Sale.till << [1, 2], Sale.price > 7],
    }


def check_drawn_page(shop, draw):
    """Compare a drawn page of sales, the one after its cursor, and each stall's first sales with SQLite's."""
    Stall, Sale = shop.Stall, shop.Sale
    where, conditions = draw.choice(list(filters_of(Sale).items()))
    order = [
        *draw.choice(["", "", "day", "-day", "week", "-week", "paid", "-paid"]).split(),
        *draw.choice([[], ["-id"]]),
    ]
    limit, offset = draw.choice([1, 5, 70]), draw.choice([0, 0, 3, 210])
    query = Sale.find(*conditions).sort_by(*order or ["id"])
    if draw.random() < 0.5:
        query, where = query.join(Stall).where(Stall.town == 1).select(Sale), f"{where} and stallid % 2"
    expected = shop.ids(where, in_sql(order))

    def ids(rows):
        return [(row[0] if isinstance(row, tuple) else row).id for row in rows]

    assert ids(query.page(offset, limit)) == expected[offset:][:limit], (where, order, limit, offset)
    if cursor := query.paginate(limit).next:
        assert ids(query.paginate(limit, cursor).items) == expected[limit:][:limit], (where, order, limit)
    by_key = draw.choice(["id", "-id"])
    stalls = Stall.find().sort_by("id").include(Stall.sales.sort_by(by_key).limit(limit))
    firsts = [shop.ids(f"stallid = {number}", in_sql([by_key]), limit) for number in range(5)]
    assert [ids(stall.sales) for stall in stalls] == firsts, (by_key, limit)


def check_rows_read(shop):
    """Check that pages which end among many ties read few rows."""
    Stall, Sale = shop.Stall, shop.Sale
    for where, order in [
        ("true", "-day"),
        ("till = 1", "-week"),
        ("till in (0, 2)", "-week"),
        ("true", "paid"),
        ("true", "-paid"),
        ("stallid = 3", "id"),
        ("stallid = 0", "-id"),
    ]:
        query = Sale.find(*filters_of(Sale)[where]).sort_by(order).limit(5)
        expected = shop.ids(where, in_sql([order]), 5)
        with rlj_om.trace() as calls:
            assert [sale.id for sale in query] == expected
            assert [sale.id for sale, _ in query.join(Stall)] == expected
        assert max(call.rows_read for call in calls) <= 30, (where, order)
    with rlj_om.trace() as calls:
        stalls = Stall.find().sort_by("id").include(Stall.sales.limit(3)).all()
        last = Sale.find(Sale.stallid == Stall.id).sort_by("-id").select(Sale.id).scalar()
        lasts = Stall.find(Stall.id < 4).sort_by("id").select(last).all()
    assert [[sale.id for sale in stall.sales] for stall in stalls] == [
        shop.ids(f"stallid = {n}", "id", 3) for n in range(5)
    ]
    assert lasts == [tuple(shop.ids(f"stallid = {number}", "id desc", 1)) for number in range(4)]
    assert max(call.rows_read for call in calls) == 5 + 4 * 3


@pytest.mark.parametrize("keys", KEYS)
def test_pages_are_those_of_sqlite_and_read_few_rows(any_db, keys):
    shop, draw = make_shop(any_db, keys), random.Random(keys)
    if any_db.partitions == 1 and keys != "escaped texts":
        check_rows_read(shop)
    for round_number in range(ROUNDS):
        is_in_transaction = round_number % 4 == 3 and any_db.partitions == 1
        with rlj_om.transaction() if is_in_transaction else nullcontext():
            if is_in_transaction:
                shop.save([shop.drawn_sale(draw.randrange(30)), shop.drawn_sale(SIZE + round_number)])
            check_drawn_page(shop, draw)
    shop.oracle.close()
