"""In a transaction too, counts, groups and the ends of an index come from the indexes, and the commit checks them."""

from contextlib import nullcontext

import pytest

import rlj_om
from rlj_om import ConflictError, Field, Rollup, transaction
from tests.support.accounts import elsewhere

ROWS = 400
# Each statement, with a row that changes its answer. That row takes the place of the one with its key.
STATEMENTS = [
    ("select count(*) from sale", {"id": 900}),
    ("select count(*) from sale where day >= 50", {"id": 399, "day": 0}),
    ("select distinct shop from sale order by 1", {"id": 900, "shop": 7}),
    ("select shop, count(*) from sale group by shop order by 1", {"id": 0, "shop": 1}),
    ("select day, count(*) from sale group by day order by 1 desc limit 2", {"id": 399, "day": 5}),
    ("select min(day), max(day) from sale", {"id": 900, "day": 500}),
    ("select min(day), max(id), count(*) from sale", {"id": 1, "day": -1}),
    ("select shop, max(day), count(*) from sale group by shop order by 1", {"id": 1, "shop": 1, "day": 700}),
    ("select id, (select count(*) from sale where shop = shop.id) from shop order by 1", {"id": 900, "shop": 2}),
    ("select state, sum(price) from sale group by state order by 1", {"id": 0, "price": 5}),
]


@pytest.fixture
def models(each_backend):
    base = each_backend.base()

    class Shop(base, index=True):
        id: int = Field(primary_key=True)

    class Sale(base, index=True):
        id: int = Field(primary_key=True)
        shop: int = Field(0, index=True)
        day: int = Field(0, index=True)
        state: str = "paid"
        price: int = 1
        note: str = ""

        class Meta:
            indexes = [("shop", "day")]
            rollups = [Rollup(by="state", sum="price")]

    Shop.add(Shop(id=key) for key in range(4))
    Sale.add(Sale(id=key, shop=key % 4, day=key // 4) for key in range(ROWS))
    return Shop, Sale


def answer_and_rows_read(statement, models):
    with rlj_om.trace() as calls:
        answer = rlj_om.sql(statement, models=models)
    return answer, calls[0].rows_read


@pytest.mark.parametrize("writes", [True, False])
def test_only_a_changed_answer_is_a_conflict(models, writes):
    Shop, Sale = models
    for number, (statement, changed) in enumerate(STATEMENTS):
        annotated = Sale.get(4).model_copy(update={"note": str(number)})
        for row, outcome in ((annotated, nullcontext()), (Sale(**changed), pytest.raises(ConflictError))):
            expected, before = rlj_om.sql(statement, models=models), Sale.get_many([row.id])
            with outcome, transaction():
                answer, rows_read = answer_and_rows_read(statement, models)
                assert answer == expected
                assert rows_read < 30, statement
                elsewhere(lambda row=row: row.save(force=True))
                if writes:
                    Shop(id=0).save()
            Sale.delete(row.id)
            Sale.add(Sale(**old.model_dump()) for old in before if old)


def test_they_include_the_transactions_own_writes(models):
    _, Sale = models
    for number, (statement, changed) in enumerate(STATEMENTS):
        with transaction():
            Sale(**changed).save()
            for key in range(ROWS - 4 * number - 8, ROWS - 4 * number - 4):  # all the rows of one late day
                Sale.delete(key)
            answer, rows_read = answer_and_rows_read(statement, models)
        assert answer == rlj_om.sql(statement, models=models), statement
        assert rows_read < 50, statement


def test_a_row_that_will_expire_is_counted(models):
    _, Sale = models
    Sale.get(0).expire(1000)
    with transaction():
        assert rlj_om.sql("select count(*) from sale", models=models) == [(ROWS,)]
