"""Declaring models: pydantic's and redis-om's options are honoured, or refused by name."""

import copy
import pickle
import subprocess
import sys
from datetime import date
from decimal import Decimal
from typing import Annotated, Generic, Literal, TypeVar

import pydantic
import pytest
import redis_om

from rlj_om import EmbeddedJsonModel, Field, JsonModel, NotFoundError, SchemaError, StorageError


class Ticket(JsonModel, index=True):
    id: int = Field(primary_key=True)


class Letter(JsonModel, index=True):
    id: int = Field(primary_key=True)
    stamp: "Stamp | None" = None


class Parcel(JsonModel, index=True):
    id: int = Field(primary_key=True)
    stamp: "Stamp | None" = None


class Stamp(EmbeddedJsonModel):
    price: Decimal = Field(index=True)


def test_a_model_is_one_of_redis_oms():
    assert issubclass(JsonModel, redis_om.JsonModel)
    assert issubclass(NotFoundError, redis_om.NotFoundError)


def test_models_and_queries_are_built_with_no_server():
    script = """
import socket
socket.socket.connect = None
from rlj_om import *
class Place(EmbeddedJsonModel): city: str
class Client(JsonModel, index=True): place: Place
Client.find(Client.place.city == "x").sort_by("pk")
print(len(Client(place=Place(city="x")).pk))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "26\n"


def test_the_default_key_is_a_ulid(each_backend):
    class Note(each_backend.base(), index=True):
        text: str

    notes = Note.add([Note(text="a"), Note(text="b"), Note(pk="mine", text="c")])
    assert [len(note.pk) for note in notes] == [26, 26, 4]
    assert Note.get_many([note.pk for note in notes]) == notes
    assert Note.find(Note.pk == "mine").all() == notes[2:]
    assert sorted(Note.all_pks()) == sorted(note.pk for note in notes)


def test_a_custom_key_leaves_no_stray_pk():
    ticket = Ticket.model_validate({"id": 0, "pk": "from a request"})
    assert (ticket.pk, ticket.model_dump()) == (0, {"id": 0})
    assert list(Ticket.model_json_schema()["properties"]) == ["id"]


def test_options_in_annotated_and_in_redis_oms_field(each_backend):
    class Item(each_backend.base(), index=True):
        id: Annotated[int, Field(primary_key=True)]
        a: Annotated[int, Field(index=True, gt=0)] = 1
        b: int = redis_om.Field(default=2, index=True, lt=10)
        c: Annotated[int, redis_om.Field(index=True)] = 3

    item = Item(id=5).save()
    assert item.model_dump() == {"id": 5, "a": 1, "b": 2, "c": 3}
    for query in (Item.find(Item.a == 1), Item.find(Item.b == 2), Item.find(Item.c == 3)):
        assert query.all() == [item]
        assert "scan of every row" not in query.explain()
    for bad in ({"a": 0}, {"b": 10}):
        with pytest.raises(pydantic.ValidationError):
            Item(id=6, **bad)


def test_a_key_declared_through_a_type_alias(each_backend):
    Key = Annotated[int, Field(primary_key=True)]

    class Item(each_backend.base(), index=True):
        id: Key

    class Quoted(each_backend.base(), index=True):
        id: "Key"

    for model in (Item, Quoted):
        assert model(id=5).save().model_dump() == {"id": 5}
        assert model.get(5).pk == 5


def test_class_keywords_are_honoured(each_backend):
    class Fixed(each_backend.base(), index=True, frozen=True, extra="forbid", strict=True):
        id: int = Field(primary_key=True)
        day: date
        price: Decimal

    saved = Fixed(id=1, day=date(2024, 1, 2), price=Decimal("1.50")).save()
    assert {Fixed.get(1)} == {saved}
    for bad in ({"other": 1}, {"id": "1"}):
        with pytest.raises(pydantic.ValidationError):
            Fixed(**saved.model_dump() | bad)
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        saved.day = date.max


def test_extra_fields_are_kept_where_allowed(each_backend):
    class Open(each_backend.base(), index=True, extra="allow"):
        id: int = Field(primary_key=True)
        price: Decimal

    Open(id=1, price="1.50", colour="red", ratio=0.1 + 0.2).save()
    assert Open.get(1).model_dump() == {"id": 1, "price": Decimal("1.50"), "colour": "red", "ratio": 0.1 + 0.2}


def test_aliases_are_for_users_and_names_for_storage(each_backend):
    class Place(EmbeddedJsonModel):
        zip_code: str = Field(alias="zip", index=True)

    class Person(each_backend.base(), index=True):
        id: int = Field(primary_key=True, alias="ID")
        full_name: str = Field(alias="fullName", index=True)
        place: Place

    data = {"ID": 1, "fullName": "Bo", "place": {"zip": "x"}}
    Person(**data).save()
    found = Person.find(Person.full_name == "Bo", Person.place.zip_code == "x").first()
    assert found.model_dump(by_alias=True) == data
    assert found.model_dump() == {"id": 1, "full_name": "Bo", "place": {"zip_code": "x"}}


def test_strict_and_context_reach_validators():
    class Checked(JsonModel):
        n: int

        @pydantic.field_validator("n")
        @classmethod
        def scaled(cls, value, info):
            return value * info.context["by"]

    assert Checked.model_validate_json('{"n": 2}', context={"by": 3}).n == 6
    with pytest.raises(pydantic.ValidationError):
        Checked.model_validate_json('{"n": "2"}', strict=True, context={"by": 3})


def test_validators_serializers_and_computed_fields(each_backend):
    class Post(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        title: Annotated[str, pydantic.AfterValidator(str.lower)] = Field(index=True)
        day: date = Field(index=True)
        draft: str = Field(default="", exclude=True, stored=False)
        _seen: int = pydantic.PrivateAttr(default=0)

        @pydantic.field_serializer("day")
        def as_text(self, day):
            return day.isoformat()

        @pydantic.computed_field
        @property
        def length(self) -> int:
            return len(self.title)

    Post(id=1, title="HELLO", day=date(2024, 1, 2), draft="not stored").save()
    found = Post.find(Post.title == "hello", Post.day > date(2024, 1, 1)).first()
    assert (found.model_dump(), found.draft) == ({"id": 1, "title": "hello", "day": "2024-01-02", "length": 5}, "")


def test_a_validator_that_changes_its_own_output_is_refused(each_backend):
    class Doubled(each_backend.base(), index=True):
        n: Annotated[int, pydantic.AfterValidator(lambda n: 2 * n)]

    with pytest.raises(StorageError, match="n would not read back equal"):
        Doubled(n=1).save()


def test_unions_generics_and_recursive_models(each_backend):
    T = TypeVar("T")

    class Cat(EmbeddedJsonModel):
        kind: Literal["cat"] = "cat"

    class Dog(EmbeddedJsonModel):
        kind: Literal["dog"] = "dog"
        weight: Decimal

    class Box(EmbeddedJsonModel, Generic[T]):
        item: T

    class Tree(EmbeddedJsonModel):
        name: str
        below: list["Tree"] = []

    class Home(each_backend.base(), index=True):
        pet: Cat | Dog = Field(discriminator="kind")
        box: Box[date]
        tree: Tree

    home = Home(pet=Dog(weight="1.50"), box={"item": date.max}, tree=Tree(name="a", below=[Tree(name="b")])).save()
    assert Home.find(Home.box.item == date.max, Home.tree.below.name == "b").all() == [home]


def test_a_model_may_name_one_that_is_defined_later(each_backend):
    assert Letter.find(Letter.stamp.price > 1).all() == []
    assert Parcel.get_many([1]) == [None]


def test_subclasses_have_their_own_tables(each_backend):
    class Keyed(each_backend.base()):
        id: int = Field(primary_key=True)

    class Animal(Keyed, index=True):
        name: str = Field(index=True)

    class Dog(Animal, index=True):
        tricks: int = 0

    animal, dog = Animal(id=1, name="a").save(), Dog(id=1, name="d").save()
    assert (Animal.find().all(), Dog.find(Dog.name == "d").all()) == ([animal], [dog])
    assert dog.model_dump() == {"id": 1, "name": "d", "tricks": 0}
    with pytest.raises(pydantic.ValidationError, match="name"):
        Dog(id=2)


def test_a_key_may_come_from_a_mixin(each_backend):
    class Identified(pydantic.BaseModel):
        id: int = Field(primary_key=True)

    class Numbered:
        id: Annotated[int, Field(primary_key=True)]

    for mixin in (Identified, Numbered):

        class Item(mixin, each_backend.base(), index=True): ...

        Item(id=1).save()
        assert Item.get(1).model_dump() == {"id": 1}


def test_an_inherited_key_cannot_be_dropped():
    with pytest.raises(SchemaError, match="primary_key=True"):

        class Unkeyed(Ticket):
            id: str


@pytest.mark.filterwarnings("ignore:Field name .* shadows")
def test_a_field_may_have_a_methods_name(each_backend):
    class Setting(each_backend.base(), index=True):
        key: str = Field(primary_key=True)
        db: int

    class Secret(Setting, index=True): ...

    for model in (Setting, Secret):
        saved = model(key="a", db=1).save()
        assert model.find(model.key == "a", model.db == 1).all() == [saved]
        with pytest.raises(pydantic.ValidationError, match="db"):
            model(key="b")


def test_models_that_inherit_one_meta_keep_apart(each_backend):
    Base = each_backend.base()

    class One(Base, index=True):
        class Meta(Base.Meta): ...

    class Two(Base, index=True):
        class Meta(Base.Meta): ...

    one = One(pk="1").save()
    assert (One.find().all(), Two.find().all()) == ([one], [])
    assert one.key() == f"{each_backend.prefix}:{__name__}.One:1"


def test_key_prefix_and_pattern(each_backend):
    class Item(each_backend.base(), index=True):
        id: int = Field(primary_key=True)

        class Meta:
            model_key_prefix = "item"
            primary_key_pattern = "id-{pk}"

    item = Item(id=7).save()
    assert (Item.get(7), Item.get("7"), Item.find(Item.id > 1).all()) == (item, item, [item])
    assert (list(Item.all_pks()), item.key()) == (["7"], f"{each_backend.prefix}:item:id-7")


def test_keys_that_look_like_the_librarys_own(each_backend):
    class Page(each_backend.base(), index=True):
        name: str = Field(primary_key=True)

    names = ["", "*", "index", "index:hash", "index:schema", "rlj:log", "rlj:rows", "rlj:table", "{x}"]
    Page.add([Page(name=name) for name in names])
    assert sorted(Page.all_pks()) == names
    assert [Page.delete(name) for name in names] == [1] * len(names)
    assert Page.find().all() == []


def test_copies_and_pickles_are_equal():
    letter = Letter(id=1, stamp={"price": "1.50"})
    assert letter == copy.copy(letter) == copy.deepcopy(letter) == pickle.loads(pickle.dumps(letter))


def test_a_row_that_no_longer_fits_is_named(each_backend):
    Base = each_backend.base()

    class Item(Base, index=True):
        id: int = Field(primary_key=True)

    Item(id=41).save()

    class Item(Base, index=True):
        id: int = Field(primary_key=True)
        colour: str

    for read in (Item.find().all, Item.find().select(Item.colour).all, lambda: Item.get(41)):
        with pytest.raises(SchemaError, match=rf"(?=.*{each_backend.prefix}:).*41.*colour.*default"):
            read()


def test_old_rows_take_a_new_fields_default(each_backend):
    Base = each_backend.base()

    class Item(Base, index=True):
        id: int = Field(primary_key=True)

    Item(id=1).save()

    class Item(Base, index=True):
        id: int = Field(primary_key=True)
        colour: str = "red"

    assert Item.find(Item.colour == "red").select(Item.id, Item.colour).all() == [(1, "red")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expire": 1}, "ttl"),
        ({"on_delete": "cascade"}, "needs foreign_key"),
        ({"foreign_key": "Ticket.id", "on_delete": "ignore"}, "'restrict', 'cascade' or 'set_null'"),
        ({"foreign_key": Ticket.id, "on_delete": "set_null"}, "must allow None"),
        ({"foreign_key": Ticket}, "names a primary key"),
        ({"foreign_key": "Tickett.id"}, "no model named Tickett"),
        ({"foreign_key": "Ticket.number"}, "must refer to the primary key"),
        ({"primary_key": True}, "several primary keys"),
    ],
)
def test_a_field_that_makes_no_sense_is_refused(each_backend, options, message):
    with pytest.raises(SchemaError, match=message):

        class Wrong(each_backend.base(), index=True):
            id: int = Field(primary_key=True)
            n: int = Field(**options)

        Wrong(id=1, n=1).save()
    assert each_backend.keys() == []
