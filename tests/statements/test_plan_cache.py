"""A statement is planned once for all its constants, and a cached plan gives what a new one would."""

import re
import time
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal
from random import Random

import pytest

import rlj_om
from rlj_om import Field, QueryError
from rlj_om.statements import plans
from rlj_om.statements.tables import TableDirectory
from rlj_om.wire.drivers import run
from tests.support import drawn_statements

VALUES = [1, 2, 2.0, 2.5, float("inf"), None, "2", "two", "now", "2026-01-02", "%w%", Decimal("2.50"), date(2026, 1, 3)]
STATEMENTS = """
select id from item where id = :a or name = :b order by id
select id, :a from item where made >= :b and price < :a order by id
select id from item where id in (:a, :b) or name like :a order by id limit 3
select id from item where id > 0 order by id limit coalesce(abs(cast(:a as int) % 5), 1) offset :b is null
select name, sum(price * :a) s from item where price + :b > 2 group by name having s > :b order by 1
select upper(name), count(*) c from item group by name having c >= :a order by 1
select upper(name), count(*) filter (where id > :a), sum(iif(name = :b, price, 0)) from item group by name order by 1, 2
select id from item where (id = :a and price > 1) or (id = :b and name > '') order by id
select id, date(:a) is null from item where date(made) >= date(:b, '-1 day') order by id
select a.id, b.id from item a join item b on b.parentid = a.id where abs(a.id) = :a or a.name = :b order by 1, 2
with recursive r(id) as (select :a union select i.id from item i, r where parentid = r.id) select * from r order by 1
"""


@pytest.fixture
def Item(each_backend):
    class Item(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        parentid: int | None = Field(index=True)
        name: str = Field(index=True)
        price: Decimal = Field(index=True)
        made: datetime = Field(index=True)

    Item.add(
        Item(id=key, parentid=key // 2, name=name, price=Decimal(key) / 2, made=datetime(2026, 1, key))
        for key, name in enumerate(["one", "two", "2", "two", "now", "six"], 1)
    )
    return Item


@pytest.fixture
def planned(monkeypatch):
    """The statements that have been planned anew."""
    texts, plan = [], plans.plan
    monkeypatch.setattr(plans, "plan", lambda text, *rest: texts.append(text) or plan(text, *rest))
    return texts


def assert_as_without_cache(text, parameters, models):
    def outcome(work):
        try:
            rows = [repr(tuple(row)) for row in work()]
        except QueryError as error:
            return str(error)
        return rows if "order by" in text.rpartition(")")[2] else sorted(rows)

    expected = outcome(lambda: run(plans.plan(text, parameters, TableDirectory(models)).rows()))
    assert outcome(lambda: rlj_om.sql(text, parameters, models=models)) == expected, (text, parameters)


def test_parameters_of_changing_types_and_values(Item):
    random = Random(1)
    for text in STATEMENTS.strip().splitlines():
        for _ in range(8):
            first, second = random.choices(VALUES, k=2)
            alike = [value for value in VALUES if type(value) is type(first)]
            for value in (first, random.choice(alike)):
                assert_as_without_cache(text, {"a": value, "b": second}, [Item])


def test_drawn_statements_with_other_literals(each_backend, planned):
    random = Random(each_backend.backend)
    models, sqlite = drawn_statements.tables(each_backend, random)

    def other_number(found):
        return found[0] if random.random() < 0.3 else f"{found[1]}{random.randrange(6)}"

    with closing(sqlite):
        for _ in range(40):
            text = drawn_statements.Drawer(random).statement()
            for variant in (text, re.sub(r"([<>=] |in \(|between )\d+\b(?!\.)", other_number, text)):
                assert_as_without_cache(variant, (), models)
    assert len(planned) < 80 + 55


def test_constants_do_not_cause_planning(Item, planned):
    for key in range(1, 5):
        assert rlj_om.sql(f"select id from item where id = {key} and name != 'x{key}'", models=[Item]) == [(key,)]
        assert rlj_om.sql("select id + 0 from item where made = ?", [f"2026-01-0{key}"], models=[Item]) == [(key,)]
        assert rlj_om.sql("select id from item order by id limit ? offset ?", [1, key - 1], models=[Item]) == [(key,)]
    assert len(planned) == 3


def test_literals_that_are_part_of_the_statement(Item):
    for number in (1, 2):
        text = f"select (select count(*) from item where id > {number})"
        assert rlj_om.Statement(text, models=[Item]).columns == [text.removeprefix("select ")]
        [row] = rlj_om.sql(f"select id, -id from item order by {number} limit 1", models=[Item])
        assert row.id == (1 if number == 1 else 6)


def test_each_call_has_its_own_time_and_its_own_values(Item, planned):
    text = "select julianday('now'), id from item where id = ?"
    first = rlj_om.Statement(text, [1], models=[Item])
    time.sleep(0.003)
    [(later, second_key)], [(earlier, first_key)] = rlj_om.sql(text, [2], models=[Item]), first.all()
    assert (first_key, second_key, len(planned)) == (1, 2, 1)
    assert earlier < later


def test_a_list_that_the_caller_changes_between_calls(Item):
    keys = []
    for key in (1, 2, 3):
        keys.append(key)
        found = rlj_om.sql("select id from item order by id + 0 limit json_array_length(?)", [keys], models=[Item])
        assert [row.id for row in found] == keys


def test_a_name_may_come_to_mean_another_model(each_backend):
    for key in (1, 2):

        class Thing(each_backend.base(), index=True):
            id: int = Field(primary_key=True)

        Thing(id=key).save()
        assert rlj_om.sql("select id from thing", models=[Thing]) == [(key,)]
