"""Every short cut gives SQLite's answer: after writes, expiry and redis-om, and with writes between its steps."""

import operator
import os
import time
from decimal import Decimal
from random import Random

import pytest

import rlj_om
from rlj_om import alias, col, desc, exists, func
from rlj_om.read.snapshot import Snapshot
from tests.support import indexed_sales as sales
from tests.support.indexed_sales import FIELDS, SHOPS, drawn_sale, drawn_value, in_sql
from tests.support.lookup_tables import stock_model

DRAWS = 200 if os.environ.get("RLJ_FAULTS") == "long" else 12
OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "!=": operator.ne}
LAYOUTS = [
    ("state", "made"),
    ("shopid", "made"),
    ("kind", "state", "price"),
    ("units", "price"),
    ("kind", "shopid"),
    *((field,) for field in ("id", "price", "made", "paid")),
]


class Market:
    """The tables, the rows that they should hold, and queries drawn to fit their indexes."""

    def __init__(self, db, seed):
        self.chance = Random(seed)
        self.Shop, self.Sale = sales.declare(db)
        self.shops = {key: "xy"[key % 2] for key in range(SHOPS)}
        self.sales = {key: drawn_sale(self.chance, key) for key in range(-2, 110)}
        self.Shop.add([self.Shop(id=key, city=city) for key, city in self.shops.items()])
        self.Sale.add([self.Sale(**sale) for sale in self.sales.values()])

    def some(self, count):
        return self.chance.sample(sorted(self.sales), count)

    def write(self):
        [key], action = self.some(1), self.chance.randrange(4)
        if action == 0:
            self.Sale.delete(self.sales.pop(key)["id"])
        elif action == 1:
            key = max(self.sales) + 1
            self.sales[key] = drawn_sale(self.chance, key)
            self.Sale(**self.sales[key]).save()
        else:
            fields = self.chance.sample(FIELDS[2:], 2)
            changes = {field: drawn_value(self.chance, field) for field in fields}
            self.Sale.find(self.Sale.id == key).update(**changes)
            self.sales[key] = self.sales[key] | changes

    def condition(self, field, ranged):
        column, value = getattr(self.Sale, field), drawn_value(self.chance, field)
        if field == "units" and self.chance.random() < 0.3:
            value += Decimal("0.5")
        if value is None:
            return (column != None, f"{field} is not null", []) if ranged else (column == None, f"{field} is null", [])
        if ranged and field == "state" and value and self.chance.random() < 0.4:
            return column.startswith(value), "substr(state, 1, ?) = ?", [len(in_sql(value)), in_sql(value)]
        if ranged and self.chance.random() < 0.2 and (other := drawn_value(self.chance, field)) is not None:
            return col(column).not_in([value, other]), f"{field} not in (?, ?)", [in_sql(value), in_sql(other)]
        if ranged:
            name = self.chance.choice(list(OPERATORS))
            return OPERATORS[name](column, value), f"{field} {name} ?", [in_sql(value)]
        if (other := drawn_value(self.chance, field)) is not None and self.chance.random() < 0.2:
            return col(column).in_([value, other]), f"{field} in (?, ?)", [in_sql(value), in_sql(other)]
        return column == value, f"{field} = ?", [in_sql(value)]

    def filter(self, layout):
        """Conditions, as SQL with its values, and the fields of the layout that they leave free."""
        chance = self.chance
        fixed = chance.randint(0, len(layout))
        tests = [self.condition(field, False) for field in layout[:fixed]]
        tests += [self.condition(field, True) for field in layout[fixed : fixed + 1] * chance.choice([0, 0, 1, 2])]
        for field in layout[fixed + 1 :] if chance.random() < 0.4 else ():  # past a field that no equality holds
            tests.append(self.condition(field, chance.random() < 0.7))
        tests += [self.condition(chance.choice(FIELDS), True)] if chance.random() < 0.1 else []
        sql = " and ".join(f"sale.{text}".replace("sale.substr", "substr") for _, text, _ in tests) or "1"
        return [test for test, _, _ in tests], sql, [v for _, _, values in tests for v in values], layout[fixed:]

    def order(self, free):
        fields = list(free[: self.chance.randint(1, 2)]) + (["id"] if self.chance.random() < 0.3 else [])
        signs = [self.chance.choice(["", "-"]) for _ in fields]
        sql = [f"sale.{field} {'desc' * bool(sign)}" for sign, field in zip(signs, fields, strict=True)]
        return list(map(operator.add, signs, fields)), ", ".join([*sql, "sale.id"])

    def aggregates(self, ends):
        """Some aggregates, and the same in SQL. Half the time they include a MIN or MAX of one of the `ends`."""
        Sale, chance = self.Sale, self.chance
        choices = {
            "count(*)": func.count(),
            "count(sale.id)": func.count(Sale.id),
            "count(price)": func.count(Sale.price),
            "sum(price)": func.sum(Sale.price),
            "sum(units)": func.sum(Sale.units),
            "avg(units)": func.avg(Sale.units),
            "sum(shopid)": func.sum(Sale.shopid),
            "count(distinct shopid)": func.count_distinct(Sale.shopid),
            "sum(iif(shopid > 1, price, 0))": func.sum(func.case((Sale.shopid > 1, Sale.price), else_=0)),
            "avg(iif(shopid = 2, 7, units))": func.avg(func.case((Sale.shopid == 2, 7), else_=Sale.units)),
            "count(iif(shopid < 3, price, null))": func.count(func.case((Sale.shopid < 3, Sale.price))),
        }
        names = chance.choice([["count(*)"], chance.sample(list(choices), chance.randint(1, 2))])
        if ends and chance.random() < 0.5:
            pairs = [(chance.choice(["min", "max"]), chance.choice(ends)) for _ in range(chance.randint(1, 2))]
            extremes = {f"{end}(sale.{field})": getattr(func, end)(getattr(Sale, field)) for end, field in pairs}
            choices, names = choices | extremes, chance.choice([[], names]) + list(extremes)
        return [choices[name] for name in names], "\n, ".join(names)

    def questions(self):
        """For each shape: a function that gives rows, its SQL and values, and whether their order counts."""
        chance, Shop, Sale = self.chance, self.Shop, self.Sale
        tests, where, values, free = self.filter(layout := chance.choice(LAYOUTS))
        found, rows = Sale.find(*tests), f"from sale where {where}"
        (keys, order), (selected, names) = self.order(free), self.aggregates(free[:2])
        offset, limit = chance.choice([0, 0, 1, 3, 17, 60, 500]), chance.choice([0, 1, 2, 5, 30])
        page = found.sort_by(*keys).limit(limit)

        def ids(query):
            return lambda: [(row.id,) for row in query.all()]

        yield lambda: [(found.count(),)], f"select count(*) {rows}", values, True
        yield lambda: [(found.exists(),)], f"select exists(select 1 {rows})", values, True
        yield ids(page.offset(offset)), f"select id {rows} order by {order} limit {limit} offset {offset}", values, True
        for last in page.limit(1).offset(offset).all():
            yield (
                ids(page.after(last)),
                f"select id {rows} order by {order} limit {limit} offset {offset + 1}",
                values,
                True,
            )
        yield found.select(*selected).all, f"select {names} {rows}", values, True
        for field in free[:1]:
            column = getattr(Sale, field)
            yield (
                found.select(func.min(column), func.max(column)).all,
                f"select min({field}), max({field}) {rows}",
                values,
                True,
            )
        by = chance.choice([layout[:1], layout[:2], free[:1] or layout])
        columns, group = [getattr(Sale, field) for field in by], ", ".join(by)
        yield (
            found.group_by(*columns).select(*columns, *selected).all,
            f"select {group}, {names} {rows} group by {group}",
            values,
            False,
        )
        yield found.select(*columns).distinct().all, f"select distinct {group} {rows}", values, False

        tests, where, values, free = self.filter(chance.choice([(), (), ("made",), ("kind",)]))
        on, (keys, order) = f"sale.shopid = shop.id and {where}", self.order(free or ("made",))
        selected, names = self.aggregates(["made"])
        for join, word in ((Shop.find().left_join, "left join"), (Shop.find().join, "join")):
            joined, by = join(Sale, *tests), chance.choice(["id", "city"])
            grouped = joined.group_by(getattr(Shop, by)).select(getattr(Shop, by), *selected)
            yield grouped.all, f"select shop.{by}, {names} from shop {word} sale on {on} group by 1", values, False
            yield (
                lambda joined=joined: [(joined.count(),)],
                f"select count(*) from shop {word} sale on {on}",
                values,
                True,
            )
        upward = Sale.find(*tests).join(Shop).group_by(Shop.city).select(Shop.city, *selected)
        yield upward.all, f"select city, {names} from sale join shop on {on} group by 1", values, False
        for test, word in ((exists(Sale, *tests), ""), (~exists(Sale, *tests), "not")):
            yield (
                ids(Shop.find(test)),
                f"select id from shop where {word} exists(select 1 from sale where {on})",
                values,
                False,
            )
        each = Sale.find(Sale.shopid == Shop.id, *tests).select(selected[0]).scalar()
        first = names.partition("\n")[0]
        yield (
            Shop.find().select(Shop.id, each).all,
            f"select id, (select {first} from sale where {on}) from shop",
            values,
            False,
        )
        included = Shop.find().sort_by("id").include(Shop.sales.where(*tests).sort_by(*keys).limit(limit))
        ranked = (
            f"select shopid, id, row_number() over (partition by shopid order by {order}) as n from sale where {where}"
        )
        sql = f"select shopid, id from ({ranked}) where n <= {limit} and shopid is not null order by shopid, n"
        yield lambda: [(shop.id, sale.id) for shop in included.all() for sale in shop.sales], sql, values, True
        yield from self.questions_from_other_rows()

    def questions_from_other_rows(self):
        """Seeks whose bounds come from another sale, and conditions on two indexes at once."""
        chance, Sale, Other = self.chance, self.Sale, alias(self.Sale, "other")
        layout = chance.choice(LAYOUTS[:4])
        fixed, sign = chance.randrange(len(layout)), chance.choice(list(OPERATORS))
        links = [(field, "=") for field in layout[:fixed]] + [(layout[fixed], sign)] * (chance.random() < 0.7)
        tests, where, values, _ = self.filter(chance.choice([(), (), layout[-1:], ("paid",)]))
        tests += [OPERATORS.get(op, operator.eq)(getattr(Sale, field), getattr(Other, field)) for field, op in links]
        rows = " and ".join([f"from sale where {where}", *(f"sale.{field} {op} other.{field}" for field, op in links)])
        field, matches, others = layout[fixed], Sale.find(*tests), Other.find(Other.id < 12).sort_by("id")
        column = getattr(Sale, field)
        for subquery, sql in (
            (matches.select(func.count()), f"select count(*) {rows}"),
            (matches.select(func.min(column)), f"select min({field}) {rows}"),
            (matches.select(func.max(column)), f"select max({field}) {rows}"),
            (
                matches.sort_by(desc(column)).offset(1).select(Sale.id),
                f"select id {rows} order by {field} desc, id limit 1 offset 1",
            ),
        ):
            sql = f"select ({sql}) from sale other where other.id < 12 order by other.id"
            yield others.select(subquery.scalar()).all, sql, values, True
        sql = f"select id from sale other where other.id < 12 and exists(select 1 {rows}) order by id"
        yield others.where(exists(matches)).select(Other.id).all, sql, values, True

        fields = chance.sample(["state", "price", "made", "paid", "shopid"], 2)
        (first, first_sql, values), (second, second_sql, more) = (
            self.condition(field, chance.random() < 0.4) for field in fields
        )
        for test, word in ((first & second, "and"), (first | second, "or")):
            rows = f"from sale where {first_sql} {word} {second_sql}"
            yield lambda test=test: [(Sale.find(test).count(),)], f"select count(*) {rows}", values + more, True
            yield Sale.find(test).select(Sale.id).all, f"select id {rows}", values + more, False

    def compare(self, draws, ask=lambda question: question()):
        for _ in range(draws):
            for question, sql, values, ordered in self.questions():
                self.check(question, sql, values, ordered, sales.oracle(self.shops, self.sales), ask)

    def check(self, question, sql, values, ordered, oracle, ask):
        expected = oracle.execute(sql, values).fetchall()
        oracle.close()
        answer = [tuple(map(in_sql, row)) for row in ask(question)]
        assert answer == expected if ordered else sorted(answer, key=_sortable) == sorted(expected, key=_sortable), (
            sql,
            values,
        )


def _sortable(row):
    return [(value is not None, value) for value in row]


@pytest.mark.parametrize("any_db", ["search", "valkey-async", "cluster-partitioned"], indirect=True)
def test_after_writes_and_expiry(any_db):
    market = Market(any_db, seed=1)
    market.compare(DRAWS // 2)
    for _ in range(30):
        market.write()
    market.Shop.delete(0)
    del market.shops[0]
    market.sales = {key: sale for key, sale in market.sales.items() if sale["shopid"] != 0}
    market.compare(DRAWS // 4)
    for _ in range(DRAWS // 6):
        for key in market.some(2):
            market.Sale(**market.sales.pop(key)).save(ttl=0.005, force=True)
            market.sales[key + 1000] = drawn_sale(market.chance, key + 1000) | {"shopid": 1}
            market.Sale(**market.sales[key + 1000]).save(ttl=600)
        time.sleep(0.01)
        questions = list(market.questions())
        market.chance.shuffle(questions)  # the first one clears the expired rows away
        for question in questions[:4]:
            market.check(*question, sales.oracle(market.shops, market.sales), lambda ask: ask())
    assert rlj_om.check(market.Sale) == []


@pytest.mark.parametrize("action", ["insert", "overwrite", "delete", "delete and insert", "overwrite twice"])
def test_beside_redis_om(search_db, action):
    market = Market(search_db, seed=action)
    Stock, [key] = stock_model(search_db, market.Sale), market.some(1)
    market.compare(1)  # so that what is remembered of the index is now out of date
    if "delete" in action:
        Stock.delete(market.sales.pop(key)["id"])
    if "insert" in action:
        key = 500
    if action != "delete":
        market.sales[key] = drawn_sale(market.chance, key)
        Stock(**market.sales[key]).save()
    if "twice" in action:
        market.sales[key] = drawn_sale(market.chance, key)
        market.Sale(**market.sales[key]).save()
    market.compare(DRAWS // 8)
    rlj_om.migrate(market.Sale)
    market.compare(DRAWS // 12)
    rlj_om.check(market.Sale, repair=True)
    market.compare(DRAWS // 12)


@pytest.mark.parametrize("any_db", ["search", "redis8-partitioned"], indirect=True)
def test_with_writes_between_the_steps(any_db, monkeypatch):
    market, receive, writing = Market(any_db, seed=2), Snapshot.receive, []

    def receive_then_write(self, request):
        reply = yield from receive(self, request)
        if writing:
            writing.clear()
            market.write()
            writing.append(True)
        return reply

    def disturbed(question):
        writing.append(True)
        try:
            return question()
        finally:
            writing.clear()

    monkeypatch.setattr(Snapshot, "receive", receive_then_write)
    market.compare(DRAWS // 5, disturbed)
