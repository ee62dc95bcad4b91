"""The limit on one atomic write, and the batched ways round it."""

from contextlib import nullcontext

import pytest

from rlj_om import Field, ForeignKeyError, LimitError, StorageError, UniqueError, transaction
from tests.support.orders import ids


def test_a_write_at_the_limit_works_and_one_past_it_changes_nothing(lone_shop, limit):
    Order = lone_shop.Order
    with pytest.raises(LimitError, match="add"), transaction() as tx:
        tx.add(Order(id=n) for n in range(10**9))
    with transaction() as tx:
        tx.add(Order(id=n) for n in range(limit))
    assert Order.find().update(hits=1) == limit
    Order(id=limit, hits=1).save()
    for write in (Order.find().delete, lambda: Order.find().update(hits=2)):
        with pytest.raises(LimitError, match="use_transaction=False"):
            write()
    assert Order.find().update(use_transaction=False, hits=Order.hits + 1) == limit + 1
    assert Order.find(Order.hits == 2).delete(use_transaction=False) == limit + 1
    assert Order.find().count() == 0


@pytest.mark.parametrize("chained", [False, True])
def test_a_cascade_counts_towards_the_limit(lone_shop, limit, chained):
    Order, Line = lone_shop.Order, lone_shop.Line
    Order(id=1).save()
    Line.add(Line(id=n, follows=n - 1) if chained and n else Line(id=n, orderid=1) for n in range(limit))
    with pytest.raises(LimitError, match="cascade"):
        Order.delete(1)
    assert Line.find().count() == limit
    Line.delete(limit - 1)
    assert Order.delete(1) == 1
    assert Line.find().count() == 0


def test_a_large_cascade_spares_what_was_moved_away(lone_shop):
    Order, Line = lone_shop.Order, lone_shop.Line
    Order.add([Order(id=1), Order(id=2)])
    Line.add(Line(id=n, orderid=1) if n < 300 else Line(id=n, follows=n - 300) for n in range(600))
    with transaction() as tx:
        tx.update(Line(id=7), orderid=2)
        tx.delete(Order, 1)
    assert ids(Line.find()) == [7, 307]


def test_restrict_is_a_refusal_however_many_children(lone_shop, limit):
    lone_shop.Client(id=1).save()
    lone_shop.Order.add(lone_shop.Order(id=n, clientid=1) for n in range(4 * limit))
    with pytest.raises(ForeignKeyError):
        lone_shop.Client.delete(1)


def test_writes_by_query_pass_the_servers_result_cap(each_backend):
    class Row(each_backend.base()):
        id: int = Field(primary_key=True)
        done: bool = Field(default=False, index=True)

    Row.add(Row(id=n) for n in range(10_050))
    assert Row.find(Row.done == False).update(done=True) == 10_050
    assert Row.find(Row.done == True, Row.id >> [1, 2, 3]).delete() == 10_047
    assert ids(Row.find()) == [1, 2, 3]


def test_add_says_which_rows_were_written(shop):
    clients = [shop.Client(id=n, email=str(n % 700)) for n in range(1100)]
    with pytest.raises(UniqueError, match="written") as caught:
        shop.Client.add(clients)
    written = caught.value.written
    assert 0 < len(written) <= 700
    assert written == clients[: len(written)] == shop.Client.find().sort_by("id").all()


def test_add_validates_a_list_before_it_writes(lone_shop):
    orders = [lone_shop.Order(id=n) for n in range(1000)]
    orders[-1].hits = "many"
    with pytest.raises(StorageError, match="Order 999") as caught:
        lone_shop.Order.add(orders)
    assert len(caught.value.written) == lone_shop.Order.find().count() == 0
    with pytest.raises(StorageError) as caught:
        lone_shop.Order.add(iter(orders))
    assert len(caught.value.written) == lone_shop.Order.find().count() > 0


def test_an_error_from_the_callers_generator_gets_a_note(lone_shop):
    with pytest.raises(ZeroDivisionError) as caught:
        lone_shop.Order.add(lone_shop.Order(id=n, hits=1 // (900 - n)) for n in range(1000))
    assert caught.value.__notes__ == [f"{lone_shop.Order.find().count()} rows were written before this."]


def test_add_takes_a_read_model_more_than_once(lone_shop):
    Order = lone_shop.Order
    order = Order(id=0).save()
    order.note = "changed"
    assert len(Order.add([order, *(Order(id=n) for n in range(1, 300)), order])) == 301
    assert Order.delete_many([order, 1, 1, 999]) == 2


def test_a_batched_write_by_query_says_how_far_it_got(lone_shop):
    Client = lone_shop.Client
    Client.add(Client(id=n) for n in range(600))
    lone_shop.Order(id=1, clientid=599).save()
    with pytest.raises(ForeignKeyError) as caught:
        Client.find().sort_by("id").delete(use_transaction=False)
    assert caught.value.written
    assert [*caught.value.written, *ids(Client.find())] == list(range(600))


def test_a_long_update_that_fails_in_a_transaction_leaves_none_of_its_writes(each_backend):
    class Row(each_backend.base()):
        id: int = Field(primary_key=True)
        stock: int = Field(ge=0)

    Row.add(Row(id=n, stock=int(n < 1100)) for n in range(1101))
    with transaction():
        with pytest.raises(StorageError):
            Row.find().sort_by("id").update(stock=Row.stock - 1)
        Row(id=-1, stock=1).save()
    assert Row.find(Row.stock == 1).count() == 1101


@pytest.mark.parametrize("on_delete", ["cascade", "restrict"])
def test_many_parents_whose_children_share_their_keys(each_backend, on_delete):
    Base = each_backend.base()

    class User(Base):
        id: int = Field(primary_key=True)

    class Badge(Base):
        userid: int = Field(primary_key=True, foreign_key=User.id, on_delete=on_delete)

    User.add(User(id=n) for n in range(1200))
    Badge.add(Badge(userid=n) for n in range(1200))
    with pytest.raises(ForeignKeyError) if on_delete == "restrict" else nullcontext():
        User.find().delete()
    assert User.find().count() == Badge.find().count() == (1200 if on_delete == "restrict" else 0)
