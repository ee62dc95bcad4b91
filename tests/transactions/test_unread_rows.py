"""A transaction may answer without reading every row that the answer rests on, and its commit still checks them all."""

import sqlite3
import time
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

import rlj_om
from rlj_om import ConflictError, Field, Rel, Rollup, func, relation, transaction
from rlj_om.transactions import checks, footprints, session
from rlj_om.wire.effects import Sleep
from tests.support.accounts import elsewhere

POSTS = 240


@pytest.fixture(params=["small", "large", "many"])
def blog(request, each_backend, monkeypatch):
    """Each post has a reply, but for one in forty. Large reads, and many small ones, go by the change log."""
    base, size = each_backend.base(), request.param

    class Post(base, index=True):
        id: int = Field(primary_key=True)
        topic: int = Field(0, index=True)
        rank: int = Field(0, sortable=True)
        text: str = Field("", full_text_search=True)
        note: str = ""
        replies: Rel[list["Reply"]] = relation()

        class Meta:
            rollups, exclusive = [Rollup(by="topic", sum="rank")], size == "large"

    class Reply(base, index=True):
        id: int = Field(primary_key=True)
        post: int = Field(foreign_key="Post.id")
        votes: int = 0

        class Meta:
            exclusive = size == "large"

    class Mark(base):
        id: int = Field(primary_key=True)

    Post.add(Post(id=key, topic=key % 3, rank=key // 4, text=["red fox", "red hen"][key % 2]) for key in range(POSTS))
    Reply.add(Reply(id=key, post=key, votes=key % 50) for key in range(POSTS) if key % 40)
    if size == "large":
        monkeypatch.setattr(footprints, "MOST_ROWS", 50)
        monkeypatch.setattr(footprints, "_MOST_BYTES", 1000)
    elif size == "many":
        monkeypatch.setattr(session, "MOST_WORK", -100)
    return SimpleNamespace(Post=Post, Reply=Reply, Mark=Mark, database=each_backend)


def keys(query):
    return lambda: [(row.id,) for row in query.all()]


def questions(Post, Reply):
    """Each with its SQL, and a new or changed row that changes its answer."""
    posts, no_reply = Post.find().sort_by("id"), "not exists (select 1 from reply where post = post.id)"
    liked = Post.replies.any(Reply.votes == 7)
    return [
        (
            lambda: [(Post.find().search("red -hen").count(),)],
            "select count(*) from post where text like '%red%' and text not like '%hen%'",
            Post(id=900, text="red"),
        ),
        (
            lambda: sorted(Post.find().facets(Post.topic)["topic"].items()),
            "select topic, count(*) from post group by 1 order by 1",
            Post(id=900, topic=1),
        ),
        (
            Post.find(Post.topic == 1).select(func.sum(Post.rank)).all,
            "select sum(rank) from post where topic = 1",
            Post(id=900, topic=1, rank=3),
        ),
        (keys(posts.offset(200).limit(3)), "select id from post order by id limit 3 offset 200", Post(id=-1)),
        (
            keys(Post.find().sort_by("rank", "-id").offset(201).limit(2)),
            "select id from post order by rank, id desc limit 2 offset 201",
            Post(id=900, rank=1),
        ),
        (
            keys(posts.where(~Post.replies.any())),
            f"select id from post where {no_reply} order by id",
            Reply(id=900, post=80),
        ),
        (keys(posts.where(~Post.replies.any())), f"select id from post where {no_reply} order by id", Post(id=900)),
        (
            keys(posts.where(~Post.replies.any()).limit(4)),
            f"select id from post where {no_reply} order by id limit 4",
            Reply(id=5, post=6),
        ),
        (
            keys(posts.where(liked)),
            "select id from post where id in (select post from reply where votes = 7) order by id",
            Reply(id=3, post=3, votes=7),
        ),
    ]


def in_sqlite(blog, statement):
    with closing(sqlite3.connect(":memory:")) as database:
        for name, model, fields in (("post", blog.Post, "id topic rank text"), ("reply", blog.Reply, "id post votes")):
            names = fields.split()
            database.execute(f"create table {name} ({', '.join(names)})")
            rows = model.find().select(*[getattr(model, field) for field in names]).all()
            database.executemany(f"insert into {name} values ({', '.join('?' * len(names))})", rows)
        return database.execute(statement).fetchall()


def rows_read(calls):
    return sum(call.rows_read for call in calls)


def test_few_rows_are_read_and_only_a_changed_answer_is_a_conflict(blog):
    Post, Reply = blog.Post, blog.Reply
    if not Post.__table__.exclusive:
        Post(id=40, topic=1, rank=10, text="red fox").save(ttl=1000)
    for number, (ask, statement, changed) in enumerate(questions(Post, Reply)):
        expected, model = in_sqlite(blog, statement), type(changed)
        with rlj_om.trace() as calls, transaction():
            assert ask() == expected
            blog.Mark(id=number).save()
        assert rows_read(calls) < 40, statement

        with transaction():
            ask()
            elsewhere(lambda note=str(number): Post.get(9).update(note=note))
            elsewhere(Reply(id=1000 + number, post=9).save)

        [before] = model.get_many([changed.id]) or [None]
        with pytest.raises(ConflictError), transaction():
            ask()
            elsewhere(changed.model_copy().save)
            if number % 2:
                blog.Mark(id=number).save()
        if before:
            model(**before.model_dump()).save()
        else:
            model.delete(changed.id)

        with suppress(ZeroDivisionError), transaction():
            changed.model_copy().save()
            with rlj_om.trace() as calls:
                answer = ask()
            assert answer == in_sqlite(blog, statement) != expected
            assert rows_read(calls) < 40, statement
            raise ZeroDivisionError


@pytest.mark.parametrize("blog", ["small"], indirect=True)
def test_the_blocks_deletes_move_a_page_and_bring_a_parent_in(blog):
    with transaction():
        blog.Reply.delete(2)
        blog.Reply.delete(4)
        blog.Post.delete(4)
        for ask, statement, _ in questions(blog.Post, blog.Reply):
            assert ask() == in_sqlite(blog, statement), statement


@pytest.mark.parametrize("blog", ["large", "many"], indirect=True)
def test_an_unread_row_that_expires_is_a_change(blog, monkeypatch):
    def fit_and_wait(*arguments, fit=checks.fit_in_one_script):
        fitted = yield from fit(*arguments)
        yield Sleep(max(later - time.monotonic(), 0))  # until just before the commit's own script
        return fitted

    monkeypatch.setattr(checks, "fit_in_one_script", fit_and_wait)
    Post, Reply = blog.Post, blog.Reply
    fox_count, _, total, page, _, unanswered, *_ = (ask for ask, _, _ in questions(Post, Reply))
    for ask, row in [
        *[(ask, Post(id=-1, topic=1, rank=5, text="red")) for ask in (fox_count, total, page)],
        (unanswered, Reply(id=900, post=80)),
    ]:
        row.save(ttl=0.03)
        later = time.monotonic() + 0.035
        with suppress(ConflictError):
            with transaction():
                answer = ask()
            assert answer == ask()  # a slow machine has asked only after the row had expired


@pytest.mark.parametrize("blog", ["small"], indirect=True)
def test_a_change_just_before_a_page_of_ties_is_a_conflict(blog):
    """The same tied rows are fetched both times, so only the number that were skipped tells the pages apart."""
    page = blog.Post.find().sort_by("rank", "note", "id").offset(201).limit(2)
    with pytest.raises(ConflictError), transaction():
        assert keys(page)() == [(201,), (202,)]
        elsewhere(blog.Post.delete, 0)


@pytest.mark.parametrize("blog", ["small"], indirect=True)
def test_an_unread_row_that_another_library_deletes_is_a_change(blog):
    fox_count, _, _, page, _, unanswered, *_ = (ask for ask, _, _ in questions(blog.Post, blog.Reply))
    for ask, model in ((fox_count, blog.Post), (page, blog.Post), (unanswered, blog.Reply)):
        row = model.get(2)
        with blog.database.client() as client:
            if not client.exists(row.key()):  # on `buckets` no other library can reach the rows
                return
            with pytest.raises(ConflictError), transaction():
                ask()
                client.delete(row.key())
        model(**row.model_dump()).save()
        rlj_om.check(model, repair=True)


@pytest.mark.parametrize("blog", ["small"], indirect=True)
def test_a_parent_that_moves_from_one_exists_to_another_is_a_change(blog):
    """The same parents are fetched both times, and none of their children."""
    having = "select count(*) from post where exists (select 1 from reply where post = post.id and votes = {})"
    statement = f"select ({having.format(7)}), ({having.format(8)})"
    expected = in_sqlite(blog, statement)
    with pytest.raises(ConflictError), transaction():
        assert rlj_om.sql(statement, models=[blog.Post, blog.Reply]) == expected
        elsewhere(blog.Reply(id=7, post=7, votes=8).save)


@pytest.mark.parametrize("blog", ["small"], indirect=True)
def test_random_beside_unread_rows_is_no_conflict(blog, monkeypatch):
    """On `search` a large read is run again at the commit, and its two runs must be seen to have the same input."""
    monkeypatch.setattr(footprints, "MOST_ROWS", 0)
    blog.Post.get(40).expire(1000)
    for subquery in (
        "select sum(rank) from post where topic = 1",
        "select id from post order by id limit 1 offset 200",
        "select count(*) from post where not exists (select 1 from reply where post = post.id)",
    ):
        with transaction():
            rlj_om.sql(f"select random(), ({subquery}) from reply where id < 5", models=[blog.Post, blog.Reply])
            blog.Mark(id=1).save()


@pytest.mark.parametrize("size", ["large", "many"])
def test_a_field_that_expires_just_before_the_commit_is_a_change(each_backend, monkeypatch, size):
    class Base(rlj_om.HashModel):
        class Meta:
            global_key_prefix, exclusive = each_backend.base().Meta.global_key_prefix, True

    class Post(Base, index=True):
        id: int = Field(primary_key=True)
        state: str = ""

    class Reply(Base, index=True):
        id: int = Field(primary_key=True)
        post: int = Field(foreign_key="Post.id")
        state: str = ""

    Post.add(Post(id=key, state="new") for key in range(POSTS))
    Reply.add(Reply(id=key, post=key, state="old" if key % 40 else "new") for key in range(POSTS))

    def fit_and_wait(*arguments, fit=checks.fit_in_one_script):
        fitted = yield from fit(*arguments)
        yield Sleep(max(later - time.monotonic(), 0))  # until just before the commit's own script
        return fitted

    monkeypatch.setattr(checks, "fit_in_one_script", fit_and_wait)
    monkeypatch.setattr(*((footprints, "MOST_ROWS", 50) if size == "large" else (session, "MOST_WORK", -100)))
    posts = Post.find().sort_by("id").select(Post.id, Post.state)
    for query, row in [
        (posts.where(rlj_om.exists(Reply, Reply.post == Post.id, Reply.state == "new")), Reply.get(80)),
        (posts.where(rlj_om.exists(Reply, Reply.post == Post.id, Reply.state == "")), Reply.get(81)),
        (posts.offset(200).limit(2), Post.get(200)),
    ]:
        query.all()  # so that its plan is ready
        row.expire_field("state", 0.03)
        later = time.monotonic() + 0.035
        with suppress(ConflictError):
            with transaction():
                answer = query.all()
            assert answer == query.all()  # a slow machine has asked only after the field had expired
