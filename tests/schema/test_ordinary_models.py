"""Models as pydantic's users write them: each reads back equal, or the refusal gives the true reason."""

import asyncio
import functools
import math
import re
import uuid
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

import pydantic
import pytest
import redis_om

from rlj_om import (
    Coordinates,
    EmbeddedJsonModel,
    Field,
    JsonModel,
    QueryError,
    Rel,
    SchemaError,
    StorageError,
    UniqueError,
    relation,
)


@pytest.fixture
def Base(each_backend):
    class Base(each_backend.base()):
        id: int = Field(default=1, primary_key=True)

    return Base


class Shape(EmbeddedJsonModel):
    name: str = ""


class Circle(Shape):
    radius: float = 1


class Login(EmbeddedJsonModel):
    password: str = Field(default="", exclude=True)


def test_a_models_own_init_runs_on_exact_values(Base):
    class Price(EmbeddedJsonModel):
        amount: Decimal = Field(alias="sum")

        def __init__(self, **data):
            super().__init__(**data)

    class Entry(Base):
        total: Decimal = Field(alias="Total")
        at: datetime
        price: Price
        _made: bool = False

        def __init__(self, **data):
            super().__init__(**data)
            self._made = True

    saved = Entry(Total="19.90", at=datetime(2026, 3, 4, 15, 30), price=Price(sum="1.10")).save()
    assert repr(Entry.get(1)) == repr(saved)
    assert Entry.get(1)._made


@pytest.mark.parametrize(
    ("annotation", "given", "held"),
    [
        (pydantic.Json, '{"a": "1"}', {"a": "1"}),
        (pydantic.Json, '"1"', "1"),
        (pydantic.Json[list[Decimal]] | None, '["1.10"]', [Decimal("1.10")]),
        (pydantic.Base64Bytes, b"/2hlbGxv", b"\xffhello"),
        (list[pydantic.Base64Str], ["YUdrPQ=="], ["aGk="]),
        (re.Pattern, "^a+$", re.compile("^a+$")),
        (dict[str, re.Pattern], {"a": "b"}, {"a": re.compile("b")}),
        (Fraction, "1/3", Fraction(1, 3)),
        (complex, "1+2j", 1 + 2j),
        (ZoneInfo, "Europe/Oslo", ZoneInfo("Europe/Oslo")),
        (pydantic.NameEmail, "Bo <bo@example.com>", pydantic.NameEmail("Bo", "bo@example.com")),
    ],
)
def test_types_that_pydantic_decodes(Base, annotation, given, held):
    class Message(Base):
        body: annotation
        total: Decimal = Decimal("1.50")

    Message(body=given).save()
    Message.get(1).update(total=Message.total + 1)
    assert (Message.get(1).body, str(Message.get(1).total)) == (held, "2.50")


def test_a_value_assigned_in_an_embedded_model_is_converted_or_refused(Base):
    class Price(EmbeddedJsonModel):
        exact: Decimal
        rough: float = Field(ge=0)

    class Item(Base):
        prices: dict[str, list[Price]]

    item = Item(prices={"a": [Price(exact=1, rough=1)]}).save()
    [price] = item.prices["a"]
    price.exact, price.rough = "2.10", Decimal("2.10")
    assert (
        repr(item.save()) == repr(Item.get(1)) == "Item(id=1, prices={'a': [Price(exact=Decimal('2.10'), rough=2.1)]})"
    )
    price.rough = -1
    with pytest.raises(StorageError, match=r"prices\.a\.0\.rough.*greater than"):
        item.save()


def test_excluded_fields_say_whether_they_are_stored(Base):
    class Token(EmbeddedJsonModel):
        text: str = Field(exclude=True, stored=True)

    class User(Base):
        password: str = Field(exclude=True, stored=True, unique=True)
        token: Token
        cache: str = Field(default="", stored=False)
        plain: str = Field(default="", exclude=True)
        count: int = Field(default=1, exclude_if=lambda count: count == 0)

    User(password="p", token=Token(text="t"), cache="gone", count=0).save()
    user = User.find(User.password == "p").first()
    assert (user.password, user.token.text, user.count) == ("p", "t", 0)
    assert user.model_dump() == {"id": 1, "token": {}, "cache": ""}


def stamp(_):
    return datetime.now(UTC)


def nested(levels):
    return [nested(levels - 1)] if levels else []


@pytest.mark.parametrize(
    ("annotation", "given", "reason"),
    [
        (list[Circle], [Circle(radius=math.inf)], r"value\.0\.radius is inf, and numbers must be finite"),
        (list[Shape], [Circle()], r"value\.0 .* a Circle, .* only Shape.*discriminator"),
        (dict[str, Any], {"a": (1, 2)}, r"value\.a .* from tuple to list"),
        (dict, {1: 2}, r"value .* keys"),
        (Any, "\ud800", "value holds a lone surrogate"),
        (Any, object(), "value has no form in JSON"),
        (Any, nested(130), "nested more than 120"),
        (re.Pattern, re.compile("a", re.IGNORECASE), "value .* loses a part of the Pattern"),
        (Annotated[float, pydantic.PlainSerializer(round)], 1.5, "value .* serializer"),
        (Annotated[int, pydantic.PlainSerializer(hex)], 15, "refused on reading.*value: .*valid integer"),
        (Annotated[datetime | None, pydantic.AfterValidator(stamp)], None, "value .* validator .*auto_now"),
        (Annotated[str, pydantic.AfterValidator(lambda text: text + "!")], "", "value .* validator .*before_save"),
        (Annotated[list[str], pydantic.BeforeValidator(lambda t: t.split())], "a b", "value: its validator raised"),
        (Annotated[str, Field(exclude=True)], "secret", "value is not stored, and has no default"),
        (Annotated[str, Field(default="", exclude=True)], "secret", "value .*exclude=True.*stored=True"),
        (Login, Login(password="secret"), r"value\.password .*stored=True"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(Base, annotation, given, reason):
    class Holder(Base):
        value: annotation

    with pytest.raises(StorageError, match=reason) as refusal:
        Holder(value=given).save()
    assert "secret" not in str(refusal.value)
    assert Holder.find().count() == 0


def test_an_excluded_field_may_not_be_made_up_at_each_read(Base):
    class Invite(Base):
        token: str = Field(default_factory=lambda: uuid.uuid4().hex, exclude=True)

    with pytest.raises(StorageError, match=r"token .*stored=True"):
        Invite().save()


def test_a_computed_field_may_read_a_relation(Base):
    class Invoice(Base):
        lines: Rel[list["Line"]] = relation()

        @pydantic.computed_field
        @property
        def total(self) -> int:
            return sum(line.amount for line in self.lines)

    class Line(Base):
        invoiceid: int = Field(foreign_key="Invoice.id")
        amount: int

    Invoice.add([Invoice(id=1), Invoice(id=2)])
    Line(invoiceid=1, amount=5).save()
    invoice = Invoice.find(Invoice.id == 1).include(Invoice.lines).first()
    assert invoice.save().model_dump()["total"] == 5
    with pytest.raises(QueryError, match=r"include\(Invoice.lines\)"):
        _ = Invoice.get(1).total
    assert (repr(invoice), repr(Invoice.get(1))) == ("Invoice(id=1, total=5)", "Invoice(id=1)")


def test_a_relation_that_was_not_included_is_an_absent_attribute(Base):
    class Client(Base): ...

    class Order(Base):
        clientid: int = Field(foreign_key="Client.id")
        client: Rel[Client | None] = relation()

    class OrderOut(pydantic.BaseModel, from_attributes=True):
        id: int
        client: Client | None = None

    assert not hasattr(Order(clientid=1), "client")
    assert OrderOut.model_validate(Order(clientid=1)) == OrderOut(id=1)


def test_floats_survive_a_server_that_packs_their_array(search_db):
    class Series(search_db.base()):
        points: list[list[float]]

    series = Series(points=[[299.75, 1.0], [0.5]]).save()
    with search_db.client() as client:  # as RedisJSON 8.8 gives it back
        client.execute_command("JSON.SET", series.key(), "$.points[0]", "[299.8, 1.0]")
    assert Series.get(series.pk).points == [[299.75, 1.0], [0.5]]


def test_add_calls_an_overridden_save(Base):
    class Post(Base):
        title: str = Field(unique=True)
        revision: int = 0

        def save(self, *args, **options):
            self.revision += 1
            return super().save(*args, **options)

        async def asave(self):
            self.revision += 10
            return await super().asave()

    with pytest.raises(UniqueError) as refusal:
        Post.add([Post(id=1, title="a"), Post(id=2, title="a")])
    assert [post.id for post in refusal.value.written] == [1]
    with Post.db().pipeline() as pipeline:
        Post.add([Post(id=2, title="b")], pipeline)
        assert Post.find().count() == 1
        pipeline.execute()
    asyncio.run(Post.aadd([Post(id=3, title="c")]))
    assert [post.revision for post in Post.find().sort_by("id")] == [1, 1, 10]


def test_update_refreshes_a_derived_field(Base):
    class Post(Base):
        title: str
        slug: str = ""

        @pydantic.model_validator(mode="after")
        def derive(self):
            self.slug = self.title.lower()
            return self

    post = Post(title="Old").save()
    post.update(title="New")
    assert (post.slug, Post.get(1).slug) == ("new", "new")
    assert post.save() == Post.get(1)


def test_a_computed_field_can_be_queried(Base):
    class Line(Base):
        price: Decimal
        quantity: int

        @pydantic.computed_field
        @property
        def total(self) -> Decimal:
            return self.price * self.quantity

        @total.setter
        def total(self, total):
            self.price = total / self.quantity

    class Boxed(Line):
        @pydantic.computed_field
        @functools.cached_property
        def boxes(self) -> int:
            return self.quantity // 2

    Boxed.add([Boxed(id=n, price="1.50", quantity=n) for n in (1, 2, 4)])
    assert Boxed.find(Boxed.total > 2).sort_by("-boxes").select(Boxed.id, Boxed.total).all() == [(4, 6), (2, 3)]
    line = Boxed.get(2)
    line.total = Decimal(5)
    assert line.save().model_dump() == {"id": 2, "price": 2.5, "quantity": 2, "total": 5, "boxes": 1}
    with pytest.raises(QueryError, match="is computed"):
        line.update(total=1)


@pytest.mark.parametrize(("annotation", "key"), [(int, 0), (str, ""), (bool, False)])
def test_a_key_named_pk_keeps_a_false_value(each_backend, annotation, key):
    class Floor(each_backend.base()):
        pk: annotation = Field(primary_key=True)

    Floor(pk=key).save()
    assert [floor.pk for floor in Floor.find()] == [key] == [Floor.get(key).pk]


def test_an_embedded_model_has_no_key():
    assert (Shape().pk, Shape().model_dump()) == (None, {"name": ""})


def test_options_are_never_lost_to_another_librarys_field_or_model():
    class Mixin(pydantic.BaseModel):
        code: int = redis_om.Field(primary_key=True, gt=0)

    class Item(Mixin, JsonModel): ...

    assert Item(code=7).pk == 7
    with pytest.raises(pydantic.ValidationError):
        Item(code=0)

    with pytest.raises(SchemaError, match="Old derives from a model of redis-om's"):

        class Old(redis_om.JsonModel, index=True):
            name: str = Field(index=True)

    with pytest.raises(SchemaError, match=r"User\.email gives unique to pydantic's"), pytest.deprecated_call():

        class User(JsonModel):
            email: str = pydantic.Field(unique=True)


def test_the_fields_of_a_unions_members_can_be_queried(Base):
    class Card(EmbeddedJsonModel):
        kind: Literal["card"] = "card"
        digits: int = Field(index=True)

    class Cash(EmbeddedJsonModel):
        kind: Literal["cash"] = "cash"

    class Payment(Base):
        method: Card | Cash = Field(discriminator="kind")
        earlier: list[Card | Cash] = []

    Payment.add([Payment(id=1, method=Card(digits=7)), Payment(id=2, method=Cash(), earlier=[Cash(), Card(digits=7)])])
    conditions = (Payment.method.kind == "card", Payment.method.digits == None, Payment.earlier.digits == 7)
    assert [[row.id for row in Payment.find(condition)] for condition in conditions] == [[1], [2], [2]]
    assert Payment.find().sort_by("id").select(Payment.method.digits).all() == [(7,), (None,)]


def test_a_model_may_have_two_points(Base):
    class Ride(Base):
        start: Coordinates
        end: Coordinates | None

    ride = Ride(start=(55.75, 37.62), end=(59.93, 30.31)).save()
    assert (Ride.get(1), ride.end.longitude) == (ride, 30.31)
