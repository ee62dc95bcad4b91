"""Annotations that name what is defined later, with no quotes, as Python 3.14 allows."""
# ruff: noqa: F821

import sys
from typing import Annotated, ClassVar

import pytest
import redis_om

from rlj_om import EmbeddedJsonModel, Field, ForeignKeyError, Rel, UniqueError, relation

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")


def test_fields_and_relations_may_name_later_classes(each_backend):
    Base = each_backend.base()

    class Client(Base, index=True):
        id: Annotated[int, Field(primary_key=True)]
        name: Annotated[str, redis_om.Field(index=True)] = ""
        home: Address | None = None
        former: list[Address] = []
        favourite: ClassVar[Order | None] = None
        orders: Rel[list[Order]] = relation()

    class Address(EmbeddedJsonModel):
        city: str = Field(index=True)

    class Order(Base, index=True):
        id: int = Field(primary_key=True)
        clientid: int = Field(foreign_key=Client.id)
        parentid: int | None = Field(default=None, foreign_key="Order.id")
        client: Rel[Client] = relation()
        parent: Rel[Order | None] = relation()

    Client(id=1, home=Address(city="Oslo"), former=[Address(city="Riga")]).save()
    Order.add([Order(id=1, clientid=1), Order(id=2, clientid=1, parentid=1)])
    [client] = Client.find(Client.home.city == "Oslo").include(Client.orders).all()
    assert ([order.id for order in client.orders], client.former[0].city) == ([1, 2], "Riga")
    assert Order.find(Order.id == 2).include(Order.parent).first().parent.id == 1
    assert list(Client.model_fields) == ["id", "name", "home", "former"]


@pytest.mark.filterwarnings("ignore:Field name")
def test_a_mixins_key_and_options_are_kept_beside_a_later_class(each_backend):
    class Keyed:
        code: Annotated[str, Field(primary_key=True)]
        email: str = Field(unique=True)
        rank: int = redis_om.Field(default=0, index=True)
        note: Note | None = None

    class Member(Keyed, each_backend.base(), index=True): ...

    class Note(EmbeddedJsonModel):
        text: str

    Member(code="a", email="a@example.com", note=Note(text="hello")).save()
    assert Member.get("a").note.text == "hello" and "pk" not in Member.model_fields
    with pytest.raises(UniqueError):
        Member(code="b", email="a@example.com").save()


def test_an_option_may_name_a_later_model_without_hiding_the_other_fields_options(each_backend):
    Base = each_backend.base()

    class Pet(Base, index=True):
        id: Annotated[int, Field(primary_key=True)]
        ownerid: Annotated[int, Field(foreign_key=Owner.id)]
        owner: Rel[Owner] = relation()

    class Owner(Base, index=True):
        id: int = Field(primary_key=True)

    Owner(id=1).save()
    Pet(id=5, ownerid=1).save()
    assert Pet.find().include(Pet.owner).first().owner.id == 1 and Pet.get(5).ownerid == 1
    with pytest.raises(ForeignKeyError):
        Pet(id=6, ownerid=2).save()
