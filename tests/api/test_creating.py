"""The keywords of `create` and `get_or_create`, and the options of the other writes."""

import asyncio
from datetime import timedelta
from enum import Enum
from typing import Annotated

import pydantic
import pytest

from rlj_om import EmbeddedJsonModel, Field, QueryError, Rel, StorageError, exists, relation, transaction


class Address(EmbeddedJsonModel):
    city: Annotated[str, pydantic.AfterValidator(str.title)] = ""


def test_create_takes_a_time_to_live(db):
    Base = db.base()

    class Session(Base):
        token: str = Field(primary_key=True)

    class Record(Base):
        ttl: int = 0

    assert 500 < Session.create(token="a", ttl=600).ttl() <= 601
    with transaction():
        Session.create(token="b", ttl=timedelta(minutes=10))
    assert 500 < Session.get("b").ttl() <= 601 and Session.create(token="c", ttl=None).ttl() is None
    assert Record.get(Record.create(ttl=1).pk).ttl == 1


def test_create_drops_no_keyword(db):
    Base = db.base()

    class Issue(Base):
        id: int = Field(primary_key=True, auto=True)
        title: str = Field(default="x", alias="Title", min_length=1)
        address: Address | None = None

    class Loose(Base, extra="allow"):
        pass

    for keyword in ("titel", "pipeline", "nx", "address__town"):
        with pytest.raises(QueryError, match="has no field"):
            Issue.create(**{keyword: 1})
    with pytest.raises(StorageError, match="title") as refusal:
        Issue.create(id=3, title="")
    assert isinstance(refusal.value, pydantic.ValidationError)
    assert (refusal.value.model, refusal.value.key, refusal.value.fields) == (Issue, 3, ("title",))
    with pytest.raises(StorageError):
        Issue.get_or_create(title="")
    assert Issue.find().count() == 0
    Issue.create(pk=7, Title="a", address__city="oslo")
    assert Issue.get(7).model_dump() == {"id": 7, "title": "a", "address": {"city": "Oslo"}}
    assert Loose.get(Loose.create(colour="red").pk).colour == "red"


def test_create_passes_on_the_parameters_of_a_constructor(each_backend):
    class User(each_backend.base()):
        size: int = 0

        def __init__(self, password=None, **values):
            super().__init__(**values | ({"size": len(password)} if password else {}))

    assert User.get(User.create(password="four").pk).size == 4


def test_a_positional_argument_is_not_taken_for_an_option(each_backend):
    class Tag(each_backend.base()):
        uses: int = 0

    tag, pipeline = Tag.create(), Tag.db().pipeline()
    for mistake in (
        lambda: asyncio.run(tag.asave(pipeline)),
        lambda: asyncio.run(tag.adelete(pipeline)),
        lambda: Tag.find().delete(pipeline),
        lambda: asyncio.run(Tag.find().adelete(Tag.uses == 5)),
        lambda: Tag.find().update({"pk": "a"}, uses=1),
    ):
        with pytest.raises(TypeError):
            mistake()
    assert Tag.find().all() == [tag]


class Size(Enum):
    SMALL = "s"


@pytest.mark.parametrize(
    "fields",
    [
        {"code": "osl"},
        {"code": "OSL", "name": "  Oslo "},
        {"number": "5", "size": "s"},
        {"address__city": "oslo"},
        {"region": "North"},
        {"email": "Ann@Example.com"},
        {"site": "https://EXAMPLE.com"},
    ],
    ids=lambda fields: "+".join(fields),
)
def test_get_or_create_looks_for_the_values_that_would_be_stored(each_backend, fields):
    class Town(each_backend.base(), str_strip_whitespace=True):
        id: int = Field(primary_key=True, auto=True)
        people: int
        code: Annotated[str, pydantic.AfterValidator(str.upper)] = Field(default="", index=True)
        name: str = ""
        number: int = 0
        size: Size | None = None
        address: Address | None = None
        region: str = ""
        email: str = ""
        site: pydantic.HttpUrl | None = None

        @pydantic.model_validator(mode="after")
        def lower_region(self):
            self.region = self.region.lower()
            return self

        def before_save(self):
            self.email = self.email.lower()

    assert [Town.get_or_create({"people": n}, **fields)[1] for n in (1, 2)] == [True, False]
    assert asyncio.run(Town.aupdate_or_create({"people": 3}, **fields))[1] is False
    assert Town.find().select(Town.id, Town.people).all() == [(1, 3)]
    if fields.keys() <= {"code", "name", "number", "size", "site"}:  # their own validators are enough to find it
        assert Town.get_or_create(**fields)[0].id == 1


def test_a_relation_in_place_of_a_model_is_explained(each_backend):
    Base = each_backend.base()

    class Person(Base):
        pass

    class Task(Base):
        ownerid: str = Field(foreign_key=Person.pk)
        owner: Rel[Person] = relation()

    with pytest.raises(QueryError, match=r"Task\.owner is a relation.*Give Person"):
        exists(Task.owner)
