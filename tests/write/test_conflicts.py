"""What save() and update() do when the row is not as it was read."""

import copy
import pickle
from decimal import Decimal

import pytest
import redis_om

import rlj_om
from rlj_om import ConflictError, Field, JsonModel, NotFoundError, QueryError, StorageError
from rlj_om.write import batches
from tests.support.orders import Address, ids


class Pickled(JsonModel):
    id: int = Field(primary_key=True)
    hits: int = 0


def two_copies(row):
    row.save()
    return type(row).get(row.pk), type(row).get(row.pk)


def test_updates_of_different_fields_are_both_kept(shop):
    a, b = two_copies(shop.Order(id=1))
    a.update(status="closed")
    b.update(note="fragile")
    assert shop.Order.get(1) == shop.Order(id=1, status="closed", note="fragile")
    assert ids(shop.Order.find(shop.Order.status == "open")) == []
    with pytest.raises(ConflictError, match="Order 1: status"):
        b.save()


def test_updates_of_one_field_conflict(shop):
    a, b = two_copies(shop.Order(id=1))
    a.update(hits=a.hits + 1)
    with pytest.raises(ConflictError, match="Order 1: hits"):
        b.update(hits=b.hits + 1)
    assert b.hits == 0
    b.update(hits=shop.Order.hits + 1)
    assert b.hits == shop.Order.get(1).hits == 2


def test_force_and_a_new_instance_replace_the_row(shop):
    a, b = two_copies(shop.Order(id=1))
    a.update(note="a")
    b.save(force=True)
    assert shop.Order.get(1).note == ""
    shop.Order(id=1, note="new").save()
    assert shop.Order.get(1).note == "new"


def test_a_model_follows_its_own_writes(shop):
    order = shop.Order(id=1).save()
    order.note = "pending"
    order.update(hits=3)
    assert shop.Order.get(1).note == ""
    order.expire(100)
    order.save()
    order.update(note="again")
    assert shop.Order.get(1) == order == shop.Order(id=1, hits=3, note="again")
    assert order.model_fields_set == {"id", "hits", "note"}


def test_a_list_changed_in_place_is_a_change(shop):
    a, b = two_copies(shop.Client(id=1, tags=["x"]))
    a.tags.append("a")
    a.save()
    b.tags.append("b")
    for write in (b.save, lambda: b.update(tags=b.tags)):
        with pytest.raises(ConflictError, match="tags"):
            write()
    a.tags.append("c")
    a.update(tags=a.tags)
    assert shop.Client.get(1).tags == ["x", "a", "c"]


def test_embedded_fields_conflict_one_by_one(shop):
    a, b = two_copies(shop.Client(id=1))
    a.update(address__city="Oslo")
    a, b = shop.Client.get(1), shop.Client.get(1)
    a.update(address__city="Bergen")
    with pytest.raises(ConflictError, match=r"address\.city"):
        b.update(address__city="Rome")
    b.update(address__street="Main")
    assert shop.Client.get(1).address == Address(city="Bergen", street="Main")
    assert shop.Client.find().update(address__city="Paris") == 1
    assert ids(shop.Client.find(shop.Client.address.city == "Paris")) == [1]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda row: pickle.loads(pickle.dumps(row))])
def test_copies_remember_what_was_read(each_backend, clone):
    row = Pickled(id=1).save()
    stale, fresh = clone(row), clone(row)
    fresh.hits = 1
    fresh.save()
    with pytest.raises(ConflictError):
        stale.save()
    assert Pickled.delete(1) == 1


def test_a_copy_under_another_key_is_a_new_row(lone_shop):
    lone_shop.Order(id=1).save().model_copy(update={"id": 2}).save()
    assert ids(lone_shop.Order.find()) == [1, 2]


def test_a_deleted_row_does_not_come_back(shop):
    a, b = two_copies(shop.Order(id=1))
    assert (shop.Order.delete(a), shop.Order.delete(1)) == (1, 0)
    for write in (b.save, lambda: b.update(note="z"), lambda: b.expire(9), lambda: shop.Order(id=1).update(note="z")):
        with pytest.raises(NotFoundError, match="Order 1"):
            write()
    assert ids(shop.Order.find()) == []
    a.save()  # it was deleted through this model, which is then like a new one
    assert ids(shop.Order.find()) == [1]


def test_nx_and_xx_report_their_outcome(shop):
    Order = shop.Order
    assert Order(id=1).save(xx=True) is None
    first = Order(id=1, note="first")
    assert first.save(nx=True) is first
    assert Order(id=1, note="second").save(nx=True) is None
    assert Order.get(1).note == "first"
    assert Order(id=1, note="third").save(xx=True)
    assert Order.get(1).note == "third"
    with pytest.raises(ValueError, match="both nx and xx"):
        first.save(nx=True, xx=True)


def test_updated_values_are_coerced_before_they_are_stored(db):
    class Sale(db.base(), index=True):
        count: int = Field(index=True)
        total: Decimal = Field(index=True)

    sale = Sale(count=1, total=1).save()
    sale.update(count="42")
    assert Sale.find().update(total="9.90") == 1
    found = Sale.find(Sale.count == 42, Sale.total == Decimal("9.9")).first()
    assert (sale.count, str(found.total)) == (42, "9.90")
    found.count = "43"
    found.save()
    assert found.count == Sale.find(Sale.count == 43).first().count == 43


def test_bad_updates_change_nothing(lone_shop):
    Order = lone_shop.Order
    order, _ = Order.add([Order(id=6), Order(id=7, note="seven")])
    for target in (order, Order.find(Order.id == 6)):
        for fields, error, words in [
            ({"id": 7}, QueryError, "primary key"),
            ({"pk": 7}, QueryError, "primary key"),
            ({"nope": 1}, QueryError, "no field nope"),
            ({"hits": "many"}, StorageError, "hits"),
            ({"hits": None}, StorageError, "hits"),
            ({"hits": lone_shop.Client.id + 1}, QueryError, "own fields"),
        ]:
            with pytest.raises(error, match=words):
                target.update(note="x", **fields)
    with pytest.raises(QueryError):
        Order.find(lone_shop.Client.id == 1).delete()
    assert Order.find().sort_by("id").all() == [order, Order(id=7, note="seven")]


def test_expressions_all_see_the_row_as_it_was(lone_shop):
    Order = lone_shop.Order
    Order(id=1, status="a", note="b").save().update(status=Order.note, note=Order.status)
    assert Order.get(1) == Order(id=1, status="b", note="a")


def test_fields_that_the_model_lacks_are_kept(db):
    base = db.base()

    class Newer(base):
        id: int = Field(primary_key=True)
        hits: int = 0
        total: Decimal = Decimal(0)

        class Meta:
            model_key_prefix = "row"

    class Older(base):
        id: int = Field(primary_key=True)
        hits: int = 0

        class Meta:
            model_key_prefix = "row"

    Newer(id=1, total="12345678901234567.80").save()
    older = Older.get(1)
    older.hits = 1
    older.save()
    older.update(hits=2)
    Older.find().update(hits=Older.hits + 1)
    assert (Newer.get(1).hits, str(Newer.get(1).total)) == (3, "12345678901234567.80")


@pytest.mark.parametrize("verb", ["update", "delete"])
def test_a_write_between_the_read_and_the_write_of_a_query_is_kept(lone_shop, monkeypatch, verb):
    Order, atomically = lone_shop.Order, batches.write_atomically
    Order.add([Order(id=n) for n in (1, 2, 3)])

    def interrupted(*args, **options):
        monkeypatch.undo()
        Order.get(1).update(hits=7)
        Order.get(2).update(status="paid")
        return atomically(*args, **options)

    monkeypatch.setattr(batches, "write_atomically", interrupted)
    query = Order.find(Order.status == "open")
    assert (query.update(note="x") if verb == "update" else query.delete()) == 2
    updated = [Order(id=1, hits=7, note="x"), Order(id=3, note="x")] if verb == "update" else []
    assert Order.find().sort_by("status", "id").all() == [*updated, Order(id=2, status="paid")]


def test_a_stock_writer_in_between(search_db):
    class User(search_db.base(), index=True):
        id: int = Field(primary_key=True)
        email: str = Field(unique=True, case_sensitive=False)
        hits: int = Field(default=0, index=True)

        class Meta:
            model_key_prefix = "user"

    class Stock(redis_om.JsonModel, index=True):
        id: int = redis_om.Field(primary_key=True)
        email: str
        hits: int = 0

        class Meta:
            global_key_prefix, model_key_prefix = search_db.prefix, "user"
            database = search_db.client(decode_responses=True)

    user = User(id=1, email="a").save()
    Stock.get(1).save()
    user.save()  # the same values in another spelling are no conflict
    Stock(id=1, email="a", hits=5).save()
    with pytest.raises(ConflictError, match="hits"):
        user.save()
    user.update(hits=User.hits + 1)
    assert Stock.get(1).hits == 6
    Stock(id=2, email="B").save()
    with pytest.raises(rlj_om.UniqueError):
        user.update(email="b")
    Stock.delete(1)
    with pytest.raises(NotFoundError):
        user.update(email="c")
    assert User(id=3, email="A").save()
