"""create, get_or_create, refresh, automatic keys, timestamps and before_save."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

import pydantic
import pytest

import rlj_om
from rlj_om import (
    ConflictError,
    DeletedError,
    Field,
    ForeignKeyError,
    NotFoundError,
    QueryError,
    SchemaError,
    StorageError,
    UniqueError,
    bulk,
    transaction,
)
from tests.support.orders import ids

LONG_AGO = datetime(2001, 2, 3, tzinfo=UTC)


def attributes(refusal):
    error = refusal.value
    return error.model, error.fields, error.key, error.value


def test_errors_name_the_row_and_the_fields(lone_shop):
    Client, Order = lone_shop.Client, lone_shop.Order
    stale = Client.create(id=1, email="a")
    Order.create(id=5, clientid=1)
    Client.get(1).update(tags=["changed"])
    for call, error, expected in [
        (lambda: Client.create(id=1), UniqueError, (Client, ("id",), 1, 1)),
        (lambda: Client.create(id=2, email="a"), UniqueError, (Client, ("email",), 2, "a")),
        (lambda: Order.create(id=6, clientid=9), ForeignKeyError, (Order, ("clientid",), 6, 9)),
        (stale.delete, ForeignKeyError, (Order, ("clientid",), 5, 1)),
        (stale.save, ConflictError, (Client, ("tags",), 1, None)),
        (lambda: Order.get("7"), NotFoundError, (Order, (), 7, None)),
    ]:
        with pytest.raises(error) as refusal:
            call()
        assert attributes(refusal) == expected
    assert pickle.loads(pickle.dumps(UniqueError("taken", fields=("email",)))).fields == ("email",)


def test_a_row_refreshes_deletes_and_tells_its_time_to_live(shop):
    order = shop.Order.create(id=1)
    shop.Order.get(1).update(hits=2)
    order.note = "unsaved"
    order.refresh()
    assert (order.hits, order.note, order.save().ttl()) == (2, "", None)
    order.expire(100)
    assert 90 < order.ttl() <= 101
    assert (shop.Order.get(1).delete(), shop.Order.delete(1)) == (1, 0)
    for call in (order.refresh, order.ttl):
        with pytest.raises(DeletedError):
            call()
    with pytest.raises(QueryError, match="which row"):
        shop.Order.delete()


def test_get_or_create_and_update_or_create(shop):
    Client = shop.Client
    assert Client.get_or_create(email="a", defaults={"id": 1, "address__city": "Oslo"}) == (Client.get(1), True)
    assert Client.get_or_create(address__city="Oslo", defaults={"id": 2}) == (Client.get(1), False)
    assert Client.update_or_create(pk=1, defaults={"tags": ["x"]}) == (Client.get(1), False)
    assert Client.update_or_create(id=2, defaults={"tags": ["y"]}) == (Client(id=2, tags=["y"]), True)
    assert Client.get(1).tags == ["x"]
    with pytest.raises(UniqueError):
        Client.get_or_create(email="b", defaults={"id": 1})
    with pytest.raises(QueryError, match="tgas"):
        Client.get_or_create(id=3, defaults={"tgas": []})


@pytest.mark.parametrize("unique", [True, False])
def test_racing_callers_create_one_row(each_backend, unique):
    class Tag(each_backend.base(), index=True):
        id: int = Field(primary_key=True, auto=True)
        name: str = Field(unique=unique)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda number: Tag.get_or_create(name=str(number // 8)), range(24)))
    assert len({row.id for row, _ in results}) == sum(created for _, created in results) == Tag.find().count() == 3


def numbered(database, base=None, auto=True):
    class Ticket(base or database.base(), index=True):
        id: int = Field(primary_key=True, auto=auto)
        size: int = Field(default=0, ge=0)

        class Meta:
            partitions = database.partitions

    return Ticket


def test_automatic_keys_are_never_ones_that_were_stored(any_db):
    Ticket = numbered(any_db)
    assert (Ticket().id, Ticket().save().id, Ticket.create().id) == (None, 1, 2)
    assert sorted(row.id for row in Ticket.add([Ticket(), Ticket(id=50), Ticket()])) == [50, 51, 52]
    Ticket(id=2**60).save().delete()
    assert Ticket.create().id == 2**60 + 1
    with suppress(ZeroDivisionError), transaction() as tx:
        tx.save(undone := Ticket())
        assert Ticket.get(undone.id) == undone
        raise ZeroDivisionError
    assert (undone.id, undone.save().id) == (None, 2**60 + 3)


def test_automatic_keys_pass_those_of_other_programs(each_backend):
    base = each_backend.base()
    Older, Ticket = numbered(each_backend, base, auto=False), numbered(each_backend, base)
    Older(id=7, size=1).save()
    assert Ticket.create().id == 8
    Older.add([Older(id=number, size=1) for number in range(9, 30)])
    assert Ticket().save().id == 30 and Ticket.find(Ticket.size == 1).count() == 22


def test_racing_inserts_get_different_keys(each_backend):
    Ticket = numbered(each_backend)
    with ThreadPoolExecutor(8) as pool:
        given = list(pool.map(lambda _: Ticket.create().id, range(40)))
    assert sorted(given) == ids(Ticket.find()) == list(range(1, 41))


def test_a_missing_key_is_refused(each_backend):
    class Hero(each_backend.base()):
        id: int | None = Field(default=None, primary_key=True)

    with pytest.raises(StorageError, match="auto=True"):
        Hero().save()


@pytest.fixture
def Post(each_backend):
    class Post(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        title: str = Field(default="", unique=True)
        slug: str = Field(default="", index=True, max_length=10)
        made: datetime = Field(auto_now_add=True)
        edited: datetime = Field(auto_now=True)

        @pydantic.field_validator("title")
        @classmethod
        def trimmed(cls, title):
            return title.strip()

        def before_save(self):
            self.slug = self.title.lower()

    return Post


def test_timestamps_and_before_save_apply_on_every_path(Post):
    def in_a_transaction(title):
        with transaction() as tx:
            tx.update(Post.get(1), title=title)

    def replacing_in_a_transaction(title):
        with transaction():
            post = Post(id=1, title=title).save()
        assert post == Post.get(1)

    def in_a_pipeline(title):
        with Post.db().pipeline() as pipeline:
            Post(id=1, title=title).save(pipeline)
            pipeline.execute()

    first = Post.create(id=1, title="First")
    assert first == Post.get(1) and first.made == first.edited and first.made.tzinfo is not None
    writes = [
        lambda title: Post.get(1).model_copy(update={"title": title}).save(),
        lambda title: Post(id=1, title=title).save(),
        lambda title: Post.add([Post(id=1, title=title, edited=LONG_AGO)]),
        lambda title: Post.get(1).update(title=title),
        lambda title: Post.find().update(title=title),
        lambda title: Post.find().update(use_transaction=False, title=title),
        lambda title: Post.find(Post.title != title).claim(title=title),
        lambda title: Post.update_or_create(id=1, defaults={"title": title}),
        in_a_transaction,
        replacing_in_a_transaction,
        in_a_pipeline,
    ]
    for number, write in enumerate(writes):
        before = datetime.now(UTC)
        write(f"Title {number}")
        post = Post.find(Post.slug == f"title {number}").one()
        assert post.made == first.made and post.edited >= before
    post.update(title="Last")
    assert post == Post.get(1)
    assert Post.create(id=2, made=LONG_AGO).made == LONG_AGO


def test_a_refused_write_leaves_the_model_as_it_was(Post):
    Post.create(id=1, title="Taken")
    post = Post.create(id=2, title="Free")
    for title, error in ((" Taken ", UniqueError), ("Too long for a slug", ValueError)):
        post.title = title
        before = post.model_copy()
        with pytest.raises(error):
            post.save()
        assert post == before


@pytest.mark.parametrize("options", [{"auto": True, "primary_key": True}, {"auto_now": True}, {"auto_now_add": True}])
def test_a_field_of_the_wrong_type_is_refused(options):
    with pytest.raises(SchemaError, match="must be"):

        class Wrong(rlj_om.JsonModel, index=True):
            value: str = Field(**options)


def test_a_file_is_numbered_and_judged_after_before_save(each_backend):
    class Page(each_backend.base(), index=True):
        id: int = Field(primary_key=True, auto=True)
        parentid: int | None = Field(default=None, foreign_key="Page.id")
        title: str
        slug: str = Field(default="", unique=True)
        made: datetime = Field(auto_now_add=True)

        def before_save(self):
            self.slug += self.title.lower()

    with pytest.raises(bulk.FileError, match="slug"):
        bulk.load(Page, io.BytesIO(b"title\nOne\nONE\n"))
    assert bulk.load(Page, io.BytesIO(b"title\nOne\nTwo\n")) == 2
    assert bulk.load(Page, io.BytesIO(b"id,parentid,title\n,9,Child\n9,,Parent\n")) == 2
    rows = Page.find().sort_by("id").select("id", "parentid", "slug").all()
    assert rows == [(1, None, "one"), (2, None, "two"), (9, None, "parent"), (10, 9, "child")]


@pytest.mark.filterwarnings("error")
def test_a_field_may_have_the_name_of_a_method(each_backend):
    class Record(each_backend.base()):
        ttl: int
        refresh: str = ""

    assert Record.create(ttl=5) == Record.find(Record.ttl == 5).one()
