"""An overridden `save` runs once wherever a whole model is saved, and `before_save` on every write."""

import asyncio
from contextlib import nullcontext
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

import rlj_om
from rlj_om import Field, QueryError, Rel, UniqueError, relation, transaction
from tests.support.hash_models import base as hash_base


@pytest.fixture(params=["save", "both"])
def blog(each_backend, request):
    """Its overrides take no options. `saved` has each row as it was once `super()` had returned."""
    saved = []

    class Counting(each_backend.base()):
        saves: int = 0

        def save(self):
            self.saves += 1
            saved.append(super().save().model_copy())
            return self

        if request.param == "both":

            async def asave(self):
                self.saves += 1
                saved.append((await super().asave()).model_copy())
                return self

    class Author(Counting):
        id: int = Field(primary_key=True, auto=True)

    class Post(Counting):
        id: int = Field(primary_key=True, auto=True)
        title: str = ""
        authorid: int | None = Field(default=None, foreign_key=Author.id)
        author: Rel[Author | None] = relation()
        comments: Rel[list["Comment"]] = relation()

    class Comment(Counting):
        id: int = Field(primary_key=True, auto=True)
        postid: int = Field(default=None, foreign_key=Post.id)
        text: str | None = Field(default=None, unique=True)

    yield SimpleNamespace(Author=Author, Post=Post, Comment=Comment, saved=saved)
    assert rlj_om.check(Author, Post, Comment) == []


def in_a_transaction(write):
    with transaction() as tx:
        write(tx)


WAYS = {
    "save": lambda Post, values: Post(**values).save(),
    "asave": lambda Post, values: Post(**values).asave(),
    "create": lambda Post, values: Post.create(**values, ttl=None),
    "acreate": lambda Post, values: Post.acreate(**values),
    "add": lambda Post, values: Post.add([Post(**values)]),
    "aadd": lambda Post, values: Post.aadd(iter([Post(**values)])),
    "get_or_create": lambda Post, values: Post.get_or_create(values, title="a"),
    "aupdate_or_create": lambda Post, values: Post.aupdate_or_create(values, title="a"),
    "tx.save": lambda Post, values: in_a_transaction(lambda tx: tx.save(Post(**values))),
    "tx.add": lambda Post, values: in_a_transaction(lambda tx: tx.add([Post(**values)])),
}


def finish(result):
    return asyncio.run(result) if asyncio.iscoroutine(result) else result


def test_every_way_to_save_a_model_calls_its_override_once(blog):
    Post = blog.Post
    for way, write in WAYS.items():
        finish(write(Post, {}))
        assert (way, Post.find().select("saves").all(), len(blog.saved)) == (way, [(1,)], 1)
        assert blog.saved.pop() == Post.find().one()
        Post.find().delete()


def test_and_those_of_its_new_related_rows_which_are_written_with_it_or_not_at_all(blog):
    Post, Comment, models = blog.Post, blog.Comment, (blog.Comment, blog.Post, blog.Author)
    for way, write in WAYS.items():
        with pytest.raises(UniqueError):
            finish(write(Post, {"author": blog.Author(), "comments": [Comment(text="a"), Comment(text="a")]}))
        assert [model.find().count() for model in models] == [0, 0, 0]
        blog.saved.clear()
        finish(write(Post, {"author": blog.Author(), "comments": [Comment()]}))
        comment, post, author = stored = [model.find().one() for model in models]
        assert (way, comment.postid, post.authorid) == (way, post.id, author.id)
        assert [(row.saves, blog.saved.count(row)) for row in stored] == [(1, 1)] * 3
        for row in stored:
            row.delete()


def test_overrides_join_the_block_of_their_caller(blog):
    Post = blog.Post
    rlj_om.migrate(blog.Author, Post, blog.Comment)

    async def main():
        async with transaction():
            found = await asyncio.gather(*(Post.aget_or_create(title="a") for _ in range(3)))
            await asyncio.gather(Post().asave(), Post.acreate(comments=[blog.Comment()]))
            assert ([made for _, made in found].count(True), await Post.find().acount()) == (1, 3)
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        asyncio.run(main())
    assert Post.find().count() == blog.Comment.find().count() == 0


def test_the_callers_options_hold_though_the_override_takes_none(blog):
    Post = blog.Post
    assert Post.create(id=1, title="a", ttl=600).ttl() > 500
    for create in (Post.create, Post.acreate):
        with pytest.raises(UniqueError):
            finish(create(id=1))
    assert Post.update_or_create({"title": "b"}, id=1)[1] is False
    assert (Post.find().select("title", "saves").all(), len(blog.saved)) == ([("b", 1)], 1)


def test_get_or_create_finds_the_value_that_an_override_would_store(each_backend):
    welcomed = []

    class User(each_backend.base()):
        email: str

        def save(self, **options):
            self.email = self.email.lower()
            super().save(**options)
            welcomed.append(self.email)

    made = [User.get_or_create(email="Ann")[1], asyncio.run(User.aget_or_create(email="ANN"))[1]]
    assert (made, User.find().count(), welcomed) == ([True, False], 1, ["ann"])


def test_update_or_create_outlasts_an_overrides_own_transaction(each_backend):
    class User(each_backend.base()):
        email: str
        visits: int = 0

        def save(self):
            self.email = self.email.lower()
            with transaction():
                return super().save()

    assert [User.update_or_create({"visits": n}, email="Ann")[1] for n in (1, 2)] == [True, False]
    assert User.find().select("email", "visits").all() == [("ann", 2)]


def test_a_plain_parent_brings_rows_that_have_an_override(each_backend):
    Base = each_backend.base()

    class Order(Base):
        id: int = Field(primary_key=True)
        lines: Rel[list["Line"]] = relation()

    class Line(Base):
        orderid: int = Field(default=None, foreign_key=Order.id)
        is_seen: bool = False

        def save(self, **options):
            self.is_seen = True
            return super().save(**options)

    Order.add([Order(id=1), Order(id=2, lines=[Line()]), Order(id=3)])
    assert Order(id=1, lines=[Line()]).save(nx=True) is None
    with pytest.raises(QueryError, match="pipeline"):
        Order(id=4, lines=[Line()]).save(pipeline=Order.db().pipeline())
    assert (Order.find().count(), Line.find().select("orderid", "is_seen").all()) == (3, [(2, True)])


@pytest.mark.parametrize(("block", "hashes"), [(nullcontext, False), (transaction, False), (nullcontext, True)])
def test_set_null_is_an_update_of_the_child(db, block, hashes):
    Base, long_ago = hash_base(db) if hashes else db.base(), datetime(2000, 1, 1, tzinfo=UTC)

    class Person(Base):
        id: int = Field(primary_key=True)

    class Task(Base):
        id: int = Field(primary_key=True)
        ownerid: int | None = Field(foreign_key=Person.id, on_delete="set_null")
        state: str = Field(default="", index=True)
        needs_owner: bool = False
        edited: datetime = Field(auto_now=True)

        def before_save(self):
            if self.needs_owner and not self.ownerid:
                raise PermissionError
            self.state = "taken" if self.ownerid else "free"

    Person.add([Person(id=1), Person(id=2)])
    Task.add([Task(id=2, ownerid=2, needs_owner=True)])
    Task.create(id=1, ownerid=1, ttl=600).update(edited=long_ago)
    with pytest.raises(PermissionError), block():
        Person.delete(2)
    with block():
        Person.delete(1)
        task = Task.find(Task.state == "free").one()
        assert (task.id, task.ownerid, task.edited > long_ago) == (1, None, True)
        task.save()  # what was read in the block is what its commit makes
    assert (Task.get(1).ttl() > 500, Task.get(2).ownerid, rlj_om.check(Person, Task)) == (True, 2, [])
