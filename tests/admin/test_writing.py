"""Creating, editing and deleting."""

import enum
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from ipaddress import IPv4Address
from typing import Any, Literal
from uuid import UUID

import pydantic

from rlj_om import Coordinates, EmbeddedJsonModel, Field, ForeignKey, HashModel
from tests.support.admin import AdminClient, errors, form_values, words


def test_errors_appear_beside_their_fields_and_nothing_is_written(shop):
    submit = shop.web.submit
    assert errors(submit("Client/create")) == {"name": "This field is required."}
    assert errors(submit("Client/create", name="ANN")) == {"name": "Do not shout."}
    assert errors(submit("Client/create", name="nobody")) == {"row": "Nobody is no client."}
    assert errors(submit("Client/create", id="1", name="Ann")) == {"id": "Another Client has this id."}
    assert errors(submit("Client/edit?pk=2", email="v@example.com")) == {"email": "Another Client has this email."}
    assert errors(submit("Client/edit?pk=2", name="ANN")) == {"name": "Do not shout."}
    assert list(errors(submit("Order/edit?pk=1", clientid="9"))) == ["clientid"]
    assert list(errors(submit("Order/edit?pk=1", total="-1"))) == ["total"]
    refused = submit("Order/create", id="x", clientid="1", total="1,5")
    assert (list(errors(refused)), form_values(refused)["field-total"]) == (["id", "total"], "1,5")
    assert (shop.Client.find().count(), shop.Client.get(2).email, shop.Order.get(1).total) == (2, None, 99)

    assert "was added" in submit("Client/create", name="Ann").text
    assert "was added" in submit("Note/create").text
    assert "was changed" in submit("Client/edit?pk=1", email="").text
    assert shop.Client.find(shop.Client.name == "Ann").count() == 1
    assert (shop.Client.get(1).email, shop.Note.find().count()) == (None, 3)


def test_saving_over_anothers_change_is_a_conflict(shop):
    page = "Client/edit?pk=1"
    form = shop.web.form(page)
    shop.Client.get(1).update(email="new@example.com")
    for _ in range(2):  # the form that comes back is as old as it was
        refused = shop.web.submit(page, form, name="Mine")
        assert errors(refused)["row"].startswith("Conflict")
        assert errors(refused)["email"] == "The stored value is now: new@example.com"
        form = form_values(refused)
    assert shop.Client.get(1).name == "Vasya"


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Address(EmbeddedJsonModel):
    city: str
    since: date | None = None


VALUES = {
    "text": (str, "\n two\r\nlines ", "other\ntext"),
    "blank": (str | None, "", "x"),
    "number": (int, 2**70, -1),
    "ratio": (float, 0.1, 1e300),
    "price": (Decimal, Decimal("1.50"), Decimal("1E+3")),
    "flag": (bool | None, None, False),
    "colour": (Colour, Colour.RED, Colour.BLUE),
    "size": (Literal[1, "m"], "m", 1),
    "at": (datetime, datetime(2026, 3, 4, 5, 6, 7, 8), datetime(2026, 3, 4, tzinfo=timezone(timedelta(hours=3)))),
    "day": (date, date(2026, 3, 4), date(1, 1, 1)),
    "clock": (time, time(1, 2), time(3, 4, 5, 6)),
    "wait": (timedelta, timedelta(seconds=-1), timedelta(days=400, microseconds=1)),
    "blob": (bytes, b"\xff\xfe", b"\xfb\x00"),
    "uuid": (UUID, UUID(int=1), UUID(int=2)),
    "ip": (IPv4Address, IPv4Address("10.0.0.1"), IPv4Address("10.0.0.2")),
    "place": (Coordinates, Coordinates(1, 2), Coordinates(3, 4)),
    "tags": (set[str], {"a", "b"}, set()),
    "address": (Address, Address(city="Omsk"), Address(city="Tver", since=date(2020, 1, 2))),
    "anything": (Any, "1", {"a": [1, None]}),
    "csrftoken": (str, "a", "b"),
}


def test_every_type_survives_a_form(each_backend):
    fields = {name: (annotation, ...) for name, (annotation, *_) in VALUES.items()}
    Thing = pydantic.create_model("Thing", __base__=each_backend.base(), __module__=__name__, **fields)
    first, second = ({name: values[position] for name, values in VALUES.items()} for position in (1, 2))
    Thing.add([Thing(pk="1", **first), Thing(pk="2", **second)])
    with AdminClient(Thing) as web:
        assert errors(web.submit("Thing/edit?pk=1", number="5")) == {}
        assert Thing.get("1") == Thing(pk="1", **first | {"number": 5})
        typed = {name: web.form("Thing/edit?pk=2")[f"field-{name}"] for name in VALUES}
        assert (
            errors(web.submit("Thing/edit?pk=1", **typed)) == errors(web.submit("Thing/create", pk="3", **typed)) == {}
        )
        assert Thing.get_many(["1", "3"]) == [Thing(pk=key, **second) for key in "13"]
        assert web.keys("Thing", q="OTHER") == ["1", "2", "3"]
        for name in VALUES.keys() - {"place", "tags", "address", "anything"}:
            assert web.keys("Thing", filter=f'{name}__eq="{typed[name]}"'.replace("\r", ""), sort=f"{name}__desc") == [
                "3",
                "2",
                "1",
            ]


def test_encoded_fields_are_typed_decoded(plain_db):
    class Message(plain_db.base(), index=True):
        sender: pydantic.EmailStr
        body: pydantic.Base64Str
        counts: pydantic.Json[dict[str, int]]
        sizes: pydantic.Json[list[int]] | None = None

    with AdminClient(Message) as web:
        for page, body, number in [("Message/create", "abcd", 1), ("Message/edit?pk=1", "efgh", 2)]:
            typed = {"body": body, "counts": f'{{"a": {number}}}', "sizes": f"[{number}]"}
            assert errors(web.submit(page, pk="1", sender="ann@example.com", **typed)) == {}
            row = Message.get("1")
            assert (row.body, row.counts, row.sizes) == (body, {"a": number}, [number])
        assert web.keys("Message", q="ANN@") == web.keys("Message", filter="sender__startswith=ann") == ["1"]


def test_an_edit_keeps_a_rows_deadline_and_calls_its_own_methods(each_backend):
    each_backend.base()

    class Session(HashModel, index=True):
        user: str = Field(alias="userName")
        saves: int = 0
        changed: datetime = Field(auto_now=True)

        class Meta:
            global_key_prefix = each_backend.prefix

        def save(self, *arguments, **options):
            self.saves += 1
            return super().save(*arguments, **options)

        def delete(self):
            self.update(user="gone")

    before = Session.create(pk="s", user="ann", ttl=500)
    with AdminClient(Session) as web:
        assert errors(web.submit("Session/edit?pk=s", user="bob")) == {}
        after = Session.get("s")
        assert (after.user, after.saves, after.changed > before.changed, after.ttl() > 400) == ("bob", 2, True, True)
        web.submit("Session/delete?pk=s")
        assert Session.get("s").user == "gone"


def test_a_delete_first_says_what_it_will_reach(shop):
    page = "Client/delete?pk=1"
    asked = shop.web.get(page)
    assert (
        "3 rows of Line will be deleted too, by orderid. 15 rows of Order will be deleted too, by clientid. "
        "1 row of Note will have orderid set to null."
    ) in words(asked)
    shop.Line.create(orderid=6, sku="new")
    asked_again = shop.web.submit(page, form_values(asked))
    assert (asked_again.status_code, "4 rows of Line" in asked_again.text, shop.Order.find().count()) == (409, True, 30)
    assert "Deleted Client 1: Vasya." in shop.web.submit(page, form_values(asked_again)).text
    assert (shop.Order.find().count(), shop.Line.find().count(), shop.Note.get("n1").orderid) == (15, 0, None)

    refused = shop.web.submit("Client/delete?pk=2")
    assert "1 row of Note must be deleted or changed first" in words(refused)
    assert shop.Client.find().count() == 1


def test_selected_rows_are_deleted_only_after_the_question(shop):
    token = {"csrftoken": shop.web.form("Order/create")["csrftoken"]}
    assert shop.web.post("_api/Order/row-action?name=delete&pk=2", data=token).status_code == 400
    parameters = {"name": "delete", "all": "1", "_list_query": "?filter=clientid__eq=1"}
    asked = shop.web.post("_api/Order/action", params=parameters, data=token)
    assert ("Delete 15 rows of Order?" in asked.text, shop.Order.find().count()) == (True, 30)
    shop.web.post("Order/delete", data=form_values(asked))
    assert {order.clientid for order in shop.Order.find()} == {2}


def test_a_delete_follows_keys_of_several_fields_and_circles(each_backend):
    class Seat(each_backend.base(), index=True):
        row: int
        letter: str

        class Meta:
            composite_key = ("row", "letter")

    class Ticket(Seat.__base__, index=True):
        id: int = Field(primary_key=True)
        row: int | None = None
        letter: str | None = None
        companion: int | None = Field(default=None, foreign_key="Ticket.id", on_delete="cascade")

        class Meta:
            foreign_keys = [ForeignKey("row", "letter", to="Seat", on_delete="cascade")]

    Seat.add(Seat(row=row, letter=letter) for row in (1, 2) for letter in "ab")
    Ticket.add([Ticket(id=1, row=1, letter="a"), Ticket(id=2, row=1, letter="b"), Ticket(id=3, companion=1)])
    Ticket.get(1).update(companion=3)
    with AdminClient(Seat, Ticket) as web:
        assert "Ticket (1) by row, letter" in words(web.get("Seat/detail?pk=1,a"))
        assert "Seat 1, a by row, letter" in words(web.get("Ticket/detail?pk=1"))
        asked = web.get("Seat/delete?pk=1,a&pk=2,b")
        assert words(asked).count("1 row of Ticket will be deleted too") == 2
        web.post("Seat/delete", data=form_values(asked))
    assert [ticket.id for ticket in Ticket.find()] == [2]
