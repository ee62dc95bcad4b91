"""A model class is freed once the program no longer refers to it, whatever it has been used for."""

import gc
import weakref
from contextlib import suppress
from enum import Enum

import rlj_om
from rlj_om import EmbeddedJsonModel, Field, JsonModel, Rel, func, relation
from rlj_om.owned_caches import OwnedCache


def use_models(db):
    """Put some models through each kind of call, and return weak references to them."""
    base = db.base()

    class State(Enum):
        NEW = "new"
        DONE = "done"

    class Address(EmbeddedJsonModel):
        city: str = Field(index=True)

    class Client(base, index=True):
        id: int = Field(primary_key=True, auto=True)
        email: str = Field(unique=True)
        address: Address | None = None
        orders: Rel[list["Order"]] = relation()

    class Order(base, index=True):
        id: int = Field(primary_key=True)
        clientid: int = Field(foreign_key="Client.id", on_delete="cascade")
        total: int = Field(index=True, default=0)
        state: State = Field(index=True, default=State.NEW)

    client, _ = Client.get_or_create(email="a@example.com", defaults={"address": Address(city="Oslo")})
    Order.add([Order(id=number, clientid=client.id) for number in range(3)])
    Order(id=3, clientid=client.id).save()
    Order.get(1).update(total=Order.total + 1)
    with rlj_om.transaction():
        Order.get(2).update(total=5)
    with suppress(rlj_om.UniqueError):
        Client.create(email="a@example.com")
    with rlj_om.using(prefix=db.prefix):
        assert Order.find().count() == 0
    by_total = Order.find(Order.total >= 0).sort_by("total")
    assert len(by_total.after(by_total.first()).all()) == 3
    assert len(Client.find(Client.address.city == "Oslo").include(Client.orders).one().orders) == 4
    assert Client.find(Client.orders.any()).join(Client.orders).paginate(2).next
    assert [Client.upsert({"email": client.email}, on="email").id for _ in range(2)] == [client.id] * 2
    assert Order.find().join(Client).select(func.sum(Order.total)).all() == [(6,)]
    assert len(Order.find(Order.state == State.NEW).limit(1).claim(state=State.DONE)) == 1
    assert rlj_om.sql('select count(*) from "Order"', models=[Order]) == [(4,)]
    assert rlj_om.migrate(Client, Order) == rlj_om.check(Client, Order) == []
    Order.find(Order.id == 3).delete()
    return [weakref.ref(model) for model in (base, Address, Client, Order)]


def test_models_are_freed_while_their_connection_stays_open(db):
    references = use_models(db)
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_a_model_that_is_made_by_a_call_is_freed_alone():
    kept, dropped = (type(name, (JsonModel,), {"__module__": __name__}, index=True) for name in ("Kept", "Dropped"))
    reference = weakref.ref(dropped)
    del dropped
    gc.collect()
    assert reference() is None
    assert kept in rlj_om.all_models()


def test_a_model_keeps_those_that_were_defined_with_it(each_backend):
    def define():
        base = each_backend.base()

        class Order(base, index=True):
            clientid: int = Field(foreign_key="Client.id")
            client: Rel["Client"] = relation()

        class Client(base, index=True):
            id: int = Field(primary_key=True)

        return Order

    order_model = define()
    gc.collect()
    assert order_model.find().include(order_model.client).all() == []


def test_a_cache_that_is_freed_leaves_nothing_on_its_owners():
    class Owner: ...

    owner, value, cache = Owner(), Owner(), OwnedCache()
    cache[owner, 1] = value
    assert (cache[owner, 1], cache.get((owner, 2)), len(cache)) == (value, None, 1)
    reference, cycle = weakref.ref(value), [cache]
    cycle.append(cycle)
    del value, cache, cycle
    gc.collect()
    assert reference() is None
