"""`upsert`, `Meta.ttl` and `Unique(where=)`, with SQLite as the oracle."""

import asyncio
import random
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context
from datetime import timedelta

import pytest

import rlj_om
from rlj_om import (
    Field,
    HashModel,
    JsonModel,
    QueryError,
    SchemaError,
    StorageError,
    Unique,
    UniqueError,
    check,
    transaction,
)
from tests.support.proxy import proxy
from tests.support.servers import wait_until


def pages(db, base=JsonModel):
    db.base()

    class Article(base):
        id: int = Field(primary_key=True)
        code: str | None = Field(default=None, unique=True)
        team: int = 0
        slug: str = ""
        deleted: int | None = None
        hits: int = 0

        class Meta:
            global_key_prefix = db.prefix
            unique_together = [Unique("team", "slug", where={"deleted": None})]

    return Article


SCHEMA = """
    create table Article (id primary key, code unique, team, slug, deleted, hits);
    create unique index live on Article (team, slug) where deleted is null"""
TARGETS = {"id": "(id)", "code": "(code)", ("team", "slug"): "(team, slug) where deleted is null"}


@pytest.mark.parametrize("base", [JsonModel, HashModel])
def test_drawn_upserts(each_backend, base):
    Article, draw, oracle = pages(each_backend, base), random.Random(3), sqlite3.connect(":memory:")
    oracle.executescript(SCHEMA)
    names, refused = list(Article.model_fields), 0
    replacing = ", ".join(f"{name} = excluded.{name}" for name in names[1:])
    updates = [
        (None, f"update set {replacing}"),
        ({}, "nothing"),
        ({"hits": Article.hits + 1}, "update set hits = hits + 1"),
        (lambda new: {"hits": Article.hits + new.hits}, "update set hits = hits + excluded.hits"),
    ]
    for _ in range(70):
        on, (update, action) = draw.choice(list(TARGETS)), draw.choice(updates)
        # Rows of one call differ only in what they are matched by, since SQLite judges each row and we the end state.
        code, deleted = draw.choice([None, *"abcdef"]), draw.choice([None, None, 1])
        first = (draw.randrange(12), code, draw.randrange(2), draw.choice("xyz"), deleted, 1)
        rows = [(*first[:-1], draw.randrange(5)) for _ in range(draw.choice([1, 1, 3]))]
        given = [dict(zip(names, row, strict=True)) for row in rows]
        statement = f"insert into Article values (?, ?, ?, ?, ?, ?) on conflict {TARGETS[on]} do {action}"
        try:
            with oracle:
                oracle.executemany(statement, rows)
            outcome = nullcontext()
        except sqlite3.IntegrityError:
            outcome, refused = pytest.raises(UniqueError), refused + 1
        with outcome, draw.choice([nullcontext, nullcontext, transaction])():
            stored = Article.upsert(given, on=on, update=update)
            assert len(stored) == len(rows) and stored[-1] == Article.get(stored[-1].id)
        if draw.random() < 0.3:  # which also outdates what the process remembers of the row
            oracle.execute("delete from Article where id = ?", first[:1])
            oracle.commit()
            Article.delete(first[0])
        found = Article.find().sort_by("id").select(*names).all()
        assert found == oracle.execute("select * from Article order by id").fetchall(), (on, action, rows)
    assert 5 < refused < 50 and check(Article) == []


def rates(db, lifetime=None):
    class Rate(db.base()):
        id: int = Field(primary_key=True, auto=True)
        bucket: str = Field(unique=True)
        hits: int = Field(default=1, ge=0)
        note: str = ""

        class Meta:
            ttl = lifetime

        def before_save(self):
            self.bucket = self.bucket.lower()

    return Rate


def test_only_the_given_fields_replace_stored_ones(each_backend):
    Rate = rates(each_backend)
    first = Rate.upsert(Rate(bucket="A", hits=5, note="kept"), on="bucket")
    again, other = Rate.upsert([{"bucket": "A", "hits": 7}, Rate(bucket="b")], on="bucket")
    assert (again.id, again.bucket, again.hits, again.note) == (first.id, "a", 7, "kept") and other.id != first.id
    again.note = "a returned row can be saved"
    again.save()
    assert Rate.upsert({"bucket": "a", "hits": 8}, on="bucket").note == again.note
    assert len({row.id for row in Rate.upsert([Rate(bucket="c"), Rate(bucket="d")])}) == 2


def test_a_new_row_or_one_that_was_upserted_here_takes_one_round_trip(each_backend):
    Article, trips = pages(each_backend), []
    Article.upsert({"id": 0})
    for on, row in (("id", {"id": 1, "slug": "a"}), ("code", {"id": 2, "slug": "b", "code": "b"})):
        for hits in range(3):
            with rlj_om.trace() as calls:
                assert Article.upsert(row, on=on, update={"hits": Article.hits + 1}).hits == hits
            trips += [call.round_trips for call in calls]
    assert trips == [1] * 6


def test_rows_that_others_keep_writing_are_read_first(each_backend):
    Article = pages(each_backend)
    Article.add([Article(id=number, slug=str(number), hits=number) for number in range(12)])

    def upsert(number):
        return Article.upsert({"id": number, "slug": str(number)}, update={"hits": Article.hits + 1}).hits

    with proxy(each_backend.server, delay=0) as link, rlj_om.connected(link.url):
        assert [upsert(number) for number in range(8)] == list(range(1, 9))
        requests = []
        link.rewrite_request = lambda request: requests.append(request) or request
        assert [upsert(number) for number in range(8, 12)] == list(range(9, 13))
        assert sum(b"places" in request for request in requests) == 4  # a word of each write's log budget
        Article(id=12, slug="12", hits=12).save(ttl=0.001)
        wait_until(lambda: Article.get_many([12]) == [None], "the row to expire")
        assert [upsert(number) for number in (12, 13)] == [0, 0]
        assert upsert(13) == 1
    assert rlj_om.check(Article) == []


@pytest.mark.parametrize("size", [1, 3])
def test_racing_upserts_lose_no_count(each_backend, size):
    Rate = rates(each_backend)

    def count(number):
        rows = [{"bucket": f"{number // 8}-{n}"} for n in range(size)]
        return Rate.upsert(rows, on="bucket", update={"hits": Rate.hits + 1})[0].hits

    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(copy_context().run, count, number) for number in range(32)]
    assert sorted(call.result() for call in calls) == sorted([*range(1, 9)] * 4)
    assert [rate.hits for rate in Rate.find()] == [8] * 4 * size


def test_many_batches_on_partitions(any_db):
    class Counter(any_db.base()):
        id: int = Field(primary_key=True)
        hits: int = 1

        class Meta:
            partitions = any_db.partitions

    Counter.add([Counter(id=n) for n in range(0, 500, 2)])
    stored = Counter.upsert([{"id": n % 500} for n in range(600)], update={"hits": Counter.hits + 1})
    assert [row.hits for row in stored] == [1 + (n % 2 == 0) + (n >= 500) for n in range(600)]
    assert Counter.find().select(rlj_om.func.sum(Counter.hits)).one() == (850,)


def test_on_write_hears_of_what_was_done(each_backend):
    Base = each_backend.base()

    class Entry(Base):
        text: str

    class Member(Base):
        id: int = Field(primary_key=True)
        email: str = Field(unique=True)
        visits: int = 0

        def on_write(self, change):
            Entry.create(text=f"{change.kind} {change.key}")

    for number in (1, 2):
        Member.upsert({"id": number, "email": "a"}, on="email", update={"visits": Member.visits + 1})
    assert sorted(entry.text for entry in Entry.find()) == ["insert 1", "update 1"]


def test_mistakes_change_nothing(plain_db):
    Rate = rates(plain_db)
    for rows, options, error in [
        ([{"bucket": "a"}], {"on": "hits"}, QueryError),
        ([{"bucket": "a"}], {"update": {"hist": 1}}, QueryError),
        ([{"bucket": "a"}], {"ttl": 0}, QueryError),
        ([{"bucket": "a"}, {"bucket": "b", "hist": 1}], {}, QueryError),
        ([{"bucket": "a"}, {"bucket": "b", "hits": -1}], {}, StorageError),
        (["a"], {}, QueryError),
        (None, {}, QueryError),
    ]:
        with pytest.raises(error):
            Rate.upsert(rows, **options)
    assert Rate.upsert([]) == Rate.find().all() == []


def test_meta_ttl_is_for_each_new_row_that_is_given_none(db):
    Rate = rates(db, timedelta(hours=1))
    with transaction():
        in_block = Rate.create(bucket="a")
    rows = [in_block, Rate(bucket="b").save(), *Rate.add([Rate(bucket="c"), Rate(bucket="d")])]
    rows += [Rate.get_or_create(bucket="e")[0], Rate.upsert({"bucket": "f"}, on="bucket")]
    assert all(3500 < row.ttl() <= 3601 for row in rows)
    short = Rate.create(bucket="g", ttl=60)
    rows[1].persist()
    for row in (short, rows[1]):
        row.hits += 1
        row.save()
    assert short.ttl() <= 61 and rows[1].ttl() is None
    for wrong in (0, "60", True):
        with pytest.raises(SchemaError, match=r"Meta\.ttl"):
            rates(db, wrong)


def test_an_expired_row_starts_again(each_backend):
    Rate = rates(each_backend, 3600)

    def hit():
        return Rate.upsert({"bucket": "a"}, on="bucket", update={"hits": Rate.hits + 1})

    assert hit().hits == 1
    hit().expire(0.01)
    while Rate.find().count():
        time.sleep(0.01)
    assert hit().hits == 1 and check(Rate) == []


def test_nothing_that_a_row_was_given_is_dropped(plain_db):
    class Post(plain_db.base(), extra="allow"):
        id: int = Field(primary_key=True)
        tags: list[str] = []
        marks: dict[str, int] = Field(default_factory=dict)

    Post.create(id=1, tags=["old"], colour="red")
    edited = Post(id=1)
    edited.marks["a"] = 1
    assert Post.upsert(edited) == Post(id=1, tags=["old"], marks={"a": 1}, colour="red")
    edited.tags.append("new")
    assert Post.upsert([edited, Post(id=2)])[0].tags == ["new"]
    with pytest.raises(QueryError, match="cannot replace colour"):
        Post.upsert([{"id": 3}, {"id": 1, "colour": "blue"}])
    assert (Post.find().count(), Post.get(1).colour) == (2, "red")


def test_a_field_named_save_is_no_override(plain_db):
    class Game(plain_db.base()):
        id: int = Field(primary_key=True)
        save: int = 0
        asave: int = 0

    Game.create(id=1, save=1), asyncio.run(Game.acreate(id=2, save=2)), Game.add([Game(id=3)])
    Game.get_or_create(id=4, save=4), Game.upsert({"id": 3, "save": 3})
    with transaction() as tx:
        tx.add([Game(id=5, save=5)])
    assert [game.save for game in Game.find().sort_by("id")] == [1, 2, 3, 4, 5]
