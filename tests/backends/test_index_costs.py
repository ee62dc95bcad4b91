"""What an index or a rollup answers alone costs one step, and reads only the rows that it returns."""

import re
import time
from datetime import date
from decimal import Decimal
from pathlib import Path
from random import Random
from uuid import UUID

import pytest

import rlj_om
from rlj_om import Field, HashModel, Rollup, col, exists, func, transaction
from tests.support import indexed_sales as sales
from tests.support.indexed_sales import Kind
from tests.support.lookup_tables import ids, model, stock_model

ROOT = Path(__file__).parents[2]
ROWS = 600


@pytest.fixture
def each_backend(alone):
    return alone


@pytest.fixture
def market(each_backend):
    """Sale n is shop n % 5's, and was made on day n // 50."""
    Shop, Sale = sales.declare(each_backend)
    Shop.add([Shop(id=n, city="xy"[n % 2]) for n in range(6)])
    day, chance = sales.START.replace(day=2) - sales.START, Random(1)
    rows = [{"shopid": n % 5, "state": "ab"[n % 2], "made": sales.START + n // 50 * day} for n in range(ROWS)]
    Sale.add([Sale(**sales.drawn_sale(chance, n) | row | {"price": n}) for n, row in enumerate(rows)])
    return Shop, Sale


def cost(traffic, call):
    """The answer, the scripts that it took, and the rows that they read."""
    traffic.scripts = traffic.rows = 0
    return call(), traffic.scripts, traffic.rows


def test_counts_pages_and_ends(market, traffic):
    _, Sale = market
    of_a, late = Sale.find(Sale.state == "a"), Sale.made >= sales.START.replace(day=12)
    for count, expected in [
        (of_a.count, 300),
        (of_a.where(late).count, 25),
        (of_a.exists, True),
        (Sale.find(Sale.state != "a").count, 300),
        (Sale.find(Sale.price >= 10, Sale.price < 19.5).count, 10),
        (Sale.find(col(Sale.shopid).in_([1, 2, 9])).count, 240),
    ]:
        assert cost(traffic, count) == (expected, 1, 0)
    for page, expected in [
        (of_a.sort_by("-made").limit(3), [550, 552, 554]),  # read backwards, but ties by rising key
        (of_a.sort_by("-made").offset(224).limit(3), [198, 100, 102]),
        (Sale.find().sort_by("state", "made").offset(301).limit(2), [3, 5]),
        (Sale.find(Sale.shopid == 3).sort_by("made").limit(2), [3, 8]),
        (Sale.find(Sale.state.startswith("b")).sort_by("state", "made").limit(1), [1]),
        (Sale.find().sort_by("price").offset(590).limit(2), [590, 591]),
    ]:
        assert cost(traffic, lambda page=page: ids(page)) == (expected, 1, len(expected))
    ends = Sale.find(Sale.price > 5).select(func.min(Sale.price), func.max(Sale.price))
    assert cost(traffic, ends.all) == ([(6, 599)], 1, 2)


def test_keyset_paging_starts_inside_a_tie(market, traffic):
    _, Sale = market
    last, query = Sale.get(590), Sale.find().sort_by("state", "made").limit(3)
    assert cost(traffic, lambda: ids(query.after(last))) == ([592, 594, 596], 1, 3)


def test_groups_and_joins_read_no_children(market, traffic):
    Shop, Sale = market
    sums = {shop: sum(range(shop, ROWS, 5)) for shop in range(5)}
    for query, expected, scripts, rows in [
        (Sale.find().group_by(Sale.state).select(Sale.state, func.count()), {"a": 300, "b": 300}, 1, 0),
        (Sale.find().group_by(Sale.shopid).select(Sale.shopid, func.sum(Sale.price)), sums, 1, 0),
        (Shop.find().left_join(Sale).group_by(Shop.id).select(Shop.id, func.sum(Sale.price)), sums | {5: None}, 2, 6),
        (Shop.find().join(Sale).group_by(Shop.city).select(Shop.city, func.count()), {"x": 360, "y": 240}, 2, 6),
        (Sale.find().join(Shop).group_by(Shop.city).select(Shop.city, func.count()), {"x": 360, "y": 240}, 2, 5),
        (Shop.find(~exists(Sale, Sale.made > sales.START)).select(Shop.id, Shop.city), {5: "y"}, 2, 6),
    ]:
        assert cost(traffic, lambda query=query: dict(query.all())) == (expected, scripts, rows)
    units = Shop.find().join(Sale).group_by(Shop.id).select(func.sum(Sale.units))
    assert "from the rollup by shopid that sums price, units" in units.explain()


def test_a_range_on_a_later_field_is_counted_in_each_group(market, traffic):
    _, Sale = market
    late = Sale.find(Sale.made >= sales.START.replace(day=11))
    by_state = late.group_by(Sale.state).select(Sale.state, func.count()).sort_by("-state")
    by_shop = late.where(Sale.made != sales.START.replace(day=12)).group_by(Sale.shopid).select(func.count())
    for call, expected, most_rows in [
        (by_state.all, [("b", 50), ("a", 50)], 2),
        (by_state.limit(1).all, [("b", 50)], 1),
        (by_shop.all, [(10,)] * 5, 5),
        (late.where(Sale.state != "a").count, 50, 1),
        (late.select(Sale.state).distinct().sort_by("state").all, [("a",), ("b",)], 2),
    ]:
        with rlj_om.trace() as calls:
            assert cost(traffic, call)[:2] == (expected, 1)
        assert calls[0].rows_read <= most_rows
    with transaction():
        Sale.get(500).update(made=sales.START)
        Sale.get(1).update(made=sales.START.replace(day=12), state="c")
        with rlj_om.trace() as calls:
            assert by_state.all() == [("c", 1), ("b", 50), ("a", 49)]
        assert calls[0].rows_read <= 6


def test_rows_are_counted_by_the_items_of_a_list(each_backend):
    tags, sizes = (list[str], Field(index=True)), (list[int], Field([], index=True))
    Row = model(each_backend, each_backend.base(), tags=tags, sizes=sizes, side=(int, Field(index=True)))
    rows = {n: (["a", "b", "a", "a\0"][n % 3 : n % 5], [n % 2, n % 3, 7][: n % 4], n % 2) for n in range(120)}

    def save(*keys):
        Row.add(Row(id=key, **dict(zip(("tags", "sizes", "side"), rows[key], strict=True))) for key in keys)

    def assert_counts(most_rows):
        most_rows_by_text = most_rows if each_backend.backend == "buckets" else 2 * len(rows)
        for tests, passes, allowed in [
            ([Row.sizes == 1], lambda _, sizes, side: 1 in sizes, most_rows),
            ([Row.sizes << [0, 1, 9]], lambda _, sizes, side: {0, 1} & {*sizes}, most_rows),
            ([Row.tags == "a"], lambda tags, *_: "a" in tags, most_rows_by_text),
            ([Row.tags << ["a", "b"]], lambda tags, *_: {"a", "b"} & {*tags}, most_rows_by_text),
            ([Row.tags == "a", Row.tags == "b"], lambda tags, *_: {"a", "b"} <= {*tags}, most_rows_by_text),
            ([Row.tags == "b", Row.side == 1], lambda tags, _, side: "b" in tags and side, most_rows_by_text),
        ]:
            expected = [key for key, row in sorted(rows.items()) if passes(*row)]
            with rlj_om.trace() as calls:
                assert Row.find(*tests).count() == len(expected)
                assert Row.find(*tests).select(func.count()).all() == [(len(expected),)]
            assert max(call.rows_read for call in calls) <= allowed
            assert sorted(ids(Row.find(*tests))) == expected

    save(*rows)
    assert_counts(most_rows=0)
    with transaction():
        rows[500] = ["b", "a", "a"], [1, 1, 0], 1
        save(500)
        Row.delete(3)
        del rows[3]
        assert_counts(most_rows=4)
    Row.get(500).expire(0.001)
    del rows[500]
    time.sleep(0.006)
    assert_counts(most_rows=2 * len(rows))


def test_the_ends_of_groups_cost_a_row_each(market, traffic):
    Shop, Sale = market
    first, last = sales.START, sales.START.replace(day=12)
    least, greatest = func.min(Sale.made), func.max(Sale.made)
    by_shop, of_shops = Sale.find().group_by(Sale.shopid), Shop.find().left_join(Sale).group_by(Shop.id)
    sums = [sum(range(shop, ROWS, 5)) for shop in range(5)]
    for query, expected, scripts, rows in [
        (by_shop.select(greatest), [(last,)] * 5, 1, 5),
        (by_shop.where(col(Sale.shopid).in_([1, 3, 9])).select(least, greatest), [(first, last)] * 2, 1, 4),
        (by_shop.select(Sale.shopid, greatest).sort_by("-shopid").limit(2), [(4, last), (3, last)], 1, 2),
        (by_shop.select(func.sum(Sale.price), greatest).sort_by("shopid"), [(n, last) for n in sums], 1, 5),
        (of_shops.select(greatest).sort_by("id"), [(last,)] * 5 + [(None,)], 2, 11),
        (of_shops.select(func.count(Sale.id), least).sort_by("id"), [(120, first)] * 5 + [(0, None)], 2, 11),
        (Sale.find(Sale.state == "a").select(least, greatest, func.count()), [(first, last, 300)], 1, 2),
        (Sale.find().select(func.max(Sale.id), func.min(Sale.price), func.count()), [(599, 0, ROWS)], 1, 2),
        (Sale.find().select(func.sum(Sale.price), func.max(Sale.price)), [(sum(sums), 599)], 1, 1),
    ]:
        with rlj_om.trace() as calls:
            assert cost(traffic, query.all)[:2] == (expected, scripts)
        assert calls[0].rows_read == rows, query.explain()


def test_an_include_reads_only_the_first_of_each(market, traffic):
    Shop, _ = market
    query = Shop.find().sort_by("id").include(Shop.sales.sort_by("-made").limit(2))
    latest = [[550 + shop, 555 + shop] for shop in range(5)]
    assert cost(traffic, lambda: [ids(shop.sales) for shop in query]) == ([*latest, []], 2, 16)


def test_expired_rows_are_cleared_away_and_not_read(market, traffic):
    _, Sale = market
    for key, query in enumerate([Sale.find(Sale.state == "a").count, Sale.find().select(func.count()).first]):
        Sale.get(2 * key).expire(0.001)
        time.sleep(0.006)
        answer, _, rows = cost(traffic, query)
        assert (answer, rows) == ([299, (598,)][key], 0)


def test_a_transaction_counts_its_own_writes(market):
    Shop, Sale = market
    with transaction():
        Sale.find(Sale.id == 599).update(state="a", shopid=5)
        assert Sale.find(Sale.state == "a").count() == 301
        assert ids(Sale.find(Sale.state == "b").sort_by("-made", "-id").offset(1).limit(1)) == [595]
        assert Sale.find(Sale.shopid == 5).select(func.sum(Sale.price)).all() == [(599,)]
        assert ids(Shop.find(Shop.id == 5).include(Shop.sales.sort_by("-made").limit(1)).first().sales) == [599]


def test_unique_together_is_a_compound_index(each_backend, traffic):
    for maybe in (int, int | None):
        Seat = model(each_backend, each_backend.base(), meta={"unique_together": [("hall", "at")]}, hall=str, at=maybe)
        Seat.add([Seat(id=n, hall="ab"[n % 2], at=n) for n in range(40)])
        in_b = Seat.find(Seat.hall == "b")
        assert cost(traffic, in_b.count) == (20, 1, 0)
        assert cost(traffic, lambda in_b=in_b: ids(in_b.sort_by("-at").limit(2))) == ([39, 37], 1, 2)
    Seat(id=40, hall="b", at=None).save()
    assert ids(in_b.sort_by("at").limit(2)) == [40, 1]


def test_a_rollup_gives_the_values_and_digits_that_the_rows_would(each_backend, traffic):
    fields = {"kind": Kind, "owner": UUID, "day": date, "price": Decimal | None, "weight": float, "big": int}
    meta = {"rollups": [Rollup(by=("kind", "owner", "day"), sum=("price", "weight", "big"))]}
    Row, chance = model(each_backend, each_backend.base(), meta=meta, **fields), Random(1)
    by = (Row.kind, Row.owner, Row.day)
    figures = [f(column) for column in (Row.price, Row.weight, Row.big) for f in (func.sum, func.avg, func.count)]
    query = Row.find().group_by(*by).select(*by, *figures).sort_by(*by)
    for _ in range(40):
        price = Decimal(f"{chance.randint(-(10**30), 10**30) // 10 ** chance.randrange(30)}E{chance.randint(-20, 2)}")
        values = {"kind": chance.choice(list(Kind)), "owner": UUID(int=1), "day": date(2020, 1, 1)}
        values |= {
            "price": chance.choice([None, price, price]),
            "weight": chance.uniform(-1, 1) * 10 ** chance.randint(-9, 20),
        }
        Row(id=chance.randrange(6), big=chance.randint(-(10**25), 10**25), **values).save(force=True)
        Row.delete(chance.randrange(18))
        with transaction():
            from_rows = query.all()
        assert cost(traffic, lambda: repr(query.all())) == (repr(from_rows), 1, 0)


def test_a_hash_model_has_them_too(each_backend, traffic):
    prefix = each_backend.base().Meta.global_key_prefix

    class Visit(HashModel, index=True):
        page: str
        seconds: int

        class Meta:
            global_key_prefix = prefix
            indexes = [("page", "seconds")]
            rollups = [Rollup(by="page", sum="seconds")]

    Visit.add([Visit(page="ab"[n % 2], seconds=n) for n in range(20)])
    of_a = Visit.find(Visit.page == "a")
    assert cost(traffic, of_a.count)[::2] == (10, 0)
    assert cost(traffic, of_a.count) == (10, 1, 0)
    assert cost(traffic, of_a.select(func.sum(Visit.seconds)).all) == ([(90,)], 1, 0)
    assert cost(traffic, lambda: of_a.sort_by("-seconds").first().seconds) == (18, 1, 1)


def test_the_search_index_is_inspected_only_for_answers_that_rest_on_it(empty_search):
    Row = model(empty_search, empty_search.base(), email=(str, Field(unique=True)), level=(int, Field(index=True)))

    def inspections(call):
        empty_search.server.call("CONFIG", "RESETSTAT")
        call()
        return "cmdstat_FT.INFO" in empty_search.server.call("INFO", "commandstats")

    for key in range(2):
        Row(id=key, email=f"{key}@example.com", level=1).save()
        assert not inspections(lambda: Row.get(0))
        assert not inspections(Row.find(Row.email == "0@example.com").first)
        assert inspections(Row.find(Row.level == 1).count)
    empty_search.server.call("JSON.SET", Row.make_primary_key(5), "$", '{"id": 5, "email": "e", "level": "1"}')
    with pytest.raises(rlj_om.SchemaError, match="wrong type"):
        Row.find(Row.level == 1).count()


def test_the_manuals_read_only_user_can_use_them(market, each_backend, traffic):
    Shop, Sale = market
    rules = (ROOT / "docs/how-it-works/guarantees.md").read_text().splitlines()
    lines = [line for line in rules if line.startswith(("| Always |", f"| On `{each_backend.backend}` |"))]
    commands = re.findall(r"\+[a-z_.]+(?=[ `])", " ".join(lines))
    each_backend.server.call(
        "ACL", "SETUSER", "counter", "reset", "on", ">secret", f"~{each_backend.prefix}:*", *commands
    )
    with rlj_om.connected(each_backend.url.replace("//", "//counter:secret@")):
        assert cost(traffic, Sale.find().count)[::2] == (ROWS, 0)
        assert cost(traffic, Sale.find(Sale.state == "a").count) == (300, 1, 0)
        assert cost(traffic, lambda: ids(Sale.find().sort_by("-price").page(9, 1))) == ([590], 1, 1)
        assert cost(traffic, Sale.find().select(func.sum(Sale.price)).first) == ((sum(range(ROWS)),), 1, 0)
        assert cost(traffic, Shop.find().join(Sale).count) == (ROWS, 2, 6)
    each_backend.server.call("ACL", "DELUSER", "counter")


@pytest.mark.parametrize("values", [["", "a", "a b", "a\\,b", "a,b", "c\0b", "$v}", "*"], [0, -1, 2**53, 2**53 + 1]])
def test_a_unique_field_finds_its_row_or_none_in_one_step(each_backend, traffic, values):
    Row = model(each_backend, each_backend.base(), code=(type(values[0]), Field(unique=True)))
    for key, value in enumerate(values):
        assert cost(traffic, Row.find(Row.code == value).all)[:2] == ([], 1)
        Row(id=key, code=value).save()
    for key, value in enumerate(values):
        assert cost(traffic, lambda value=value: ids(Row.find(Row.code == value)))[:2] == ([key], 1)
    Row.get(0).expire(0.001)
    time.sleep(0.005)
    assert Row.find(Row.code == values[0]).all() == []


def test_rows_that_redis_om_gave_one_unique_value_are_all_found(search_db):
    Row = model(search_db, search_db.base(), code=(str, Field(unique=True)))
    Row(id=0, code="a").save()
    stock_model(search_db, Row)(id=1, code="a").save()
    assert sorted(ids(Row.find(Row.code == "a"))) == [0, 1]
