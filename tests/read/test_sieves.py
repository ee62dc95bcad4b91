"""An exists() that the script tests on keys gives SQLite's answer, whatever the keys and whoever else writes."""

import operator
import sqlite3
import time
from contextlib import closing
from datetime import date
from decimal import Decimal
from random import Random

import pytest

import rlj_om
from rlj_om import Field, col, exists
from rlj_om.read import snapshot
from rlj_om.read.snapshot import Snapshot
from tests.support.lookup_tables import stock_model

KEYS = {
    int: [*range(-2, 40), 100, 1200, 10**15, 2**53, 2**53 + 1],
    str: [*(f"k{number}" for number in range(36)), "K1", "k1 ", 'q"', "b\\", "\1", "é", "a,b", "7", "rlj:rows"],
}
VALUES = {"size": [0, 1, 2, -3, 2**53 + 1], "word": ["a", "A", "é/", 'q"', "\1"], "flag": [True, False]}
VALUES["day"] = [date(1, 1, 1), date(1969, 12, 31), date(1970, 1, 1), date(2020, 2, 1), date(9999, 12, 31)]
VALUES["price"] = [Decimal(0), Decimal("1.50")]
OPERATORS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, ">=": operator.ge}
LINKS = ("by_index", "by_order", "by_compound", "by_day", "by_foreign_key")  # each holds a post's key
MARKS, TAGS = 70, 6
SCHEMA = f"""
    create table post (id primary key, rank);
    create table mark (id primary key, {", ".join(LINKS)}, tagid, size, word, flag, day, price);
    create table tag (id primary key, size, word, flag, day, price);
"""


def for_sqlite(value):
    return str(value) if isinstance(value, date | Decimal) else value


class Blog:
    """Posts, the marks that refer to them and those marks' tags, with a copy in SQLite."""

    def __init__(self, db, key_type, oracle, model=rlj_om.JsonModel):
        prefix = db.base().Meta.global_key_prefix

        class Base(model):
            class Meta:
                global_key_prefix = prefix

        class Post(Base, index=True):
            id: key_type = Field(primary_key=True)
            rank: int = Field(index=True)

            class Meta:
                partitions = db.partitions

        class Tag(Base, index=True):
            id: int = Field(primary_key=True)
            size: int | None = None
            word: str | None = None
            flag: bool | None = None
            day: date | None = None
            price: Decimal | None = None

        class Mark(Base, index=True):
            id: int = Field(primary_key=True)
            by_index: key_type | None = Field(default=None, index=True)
            by_order: key_type | None = Field(default=None, sortable=True)
            by_compound: key_type | None = None
            by_day: key_type | None = Field(default=None, index=True)
            by_foreign_key: key_type | None = Field(default=None, foreign_key="Post.id" if db.partitions == 1 else None)
            tagid: int | None = None
            size: int | None = Field(default=None, index=True)
            word: str | None = Field(default=None, index=True)
            flag: bool | None = None
            day: date | None = None
            price: Decimal | None = None

            class Meta:
                indexes = [("by_compound", "size"), ("by_day", "-day", "flag")]

        self.Post, self.Mark, self.Tag = Post, Mark, Tag
        self.oracle, self.chance, self.keys = oracle, Random(3), KEYS[key_type]
        oracle.executescript(SCHEMA)
        self.add(Post, [{"id": key, "rank": self.chance.randrange(9)} for key in self.keys])
        self.add(Tag, [{"id": key, **self.drawn_values()} for key in range(TAGS)])
        self.add(Mark, [self.drawn_mark(key) for key in range(MARKS)])

    def drawn_values(self):
        return {name: self.chance.choice([None, *values]) for name, values in VALUES.items()}

    def drawn_mark(self, key):
        links = {name: self.chance.choice([None, *self.keys]) for name in LINKS}
        return {"id": key, **links, "tagid": self.chance.choice([None, -1, *range(TAGS + 1)]), **self.drawn_values()}

    def add(self, model, rows, writer=None):
        for row in rows:
            (writer or model)(**row).save()
        places = ", ".join(f":{name}" for name in rows[0])
        plain_rows = [{name: for_sqlite(value) for name, value in row.items()} for row in rows]
        self.oracle.executemany(f"replace into {model.__name__.lower()} values ({places})", plain_rows)

    def write_a_mark(self, writer=None):
        key = self.chance.randrange(MARKS + 10)
        if self.chance.random() < 0.3:
            (writer or self.Mark).delete(key)
            self.oracle.execute("delete from mark where id = ?", [key])
        else:
            self.add(self.Mark, [self.drawn_mark(key)], writer)

    def drawn_tests(self, model):
        """Yield a few conditions on a mark or a tag, each with its SQL and that SQL's parameters."""
        for name in self.chance.sample(list(VALUES), self.chance.choice([0, 0, 1, 1, 2])):
            column, sql = col(getattr(model, name)), f"{model.__name__}.{name}"
            is_ordered = name in ("size", "day")
            form = self.chance.choice(["=", "=", "!=", "in", "null", "not null", *["<", ">="] * is_ordered])
            values = self.chance.sample(VALUES[name], 2)
            if form == "in":
                yield column.in_(values), f"{sql} in (?, ?)", values
            elif form in OPERATORS:
                yield OPERATORS[form](column, values[0]), f"{sql} {form} ?", values[:1]
            else:
                yield (operator.eq if form == "null" else operator.ne)(column, None), f"{sql} is {form}", []

    def drawn_exists(self):
        Post, Mark, Tag, link = self.Post, self.Mark, self.Tag, self.chance.choice(LINKS)
        marks, tables, tests = Mark.find(getattr(Mark, link) == Post.id), "mark", list(self.drawn_tests(Mark))
        if self.chance.random() < 0.3:
            marks, tables = marks.join(Tag, on=Tag.id == Mark.tagid), "mark join tag on tag.id = tagid"
            tests += self.drawn_tests(Tag)
        condition = exists(marks.where(*(test for test, _, _ in tests)))
        sql = " and ".join([f"{link} = post.id", *(text for _, text, _ in tests)])
        sql, values = f"exists(select 1 from {tables} where {sql})", [v for _, _, some in tests for v in some]
        return (~condition, f"not {sql}", values) if self.chance.random() < 0.5 else (condition, sql, values)

    def compare(self, count, ask=lambda query: query.all()):
        Post = self.Post
        for _ in range(count):
            tests = [self.drawn_exists() for _ in range(self.chance.choice([1, 1, 1, 2]))]
            tests += self.chance.choice([[], [(Post.rank >= 2, "rank >= 2", [])], [(Post.rank == 2, "rank = 2", [])]])
            limit = self.chance.choice([3, 100])
            query = Post.find(*(test for test, _, _ in tests)).select(Post.id).sort_by("-rank", "id").limit(limit)
            sql = f"select id from post where {' and '.join(text for _, text, _ in tests)}"
            sql, values = f"{sql} order by rank desc, id limit {limit}", [v for _, _, some in tests for v in some]
            expected = self.oracle.execute(sql, list(map(for_sqlite, values))).fetchall()
            assert ask(query) == expected, (sql, values)


@pytest.fixture
def oracle():
    with closing(sqlite3.connect(":memory:")) as connection:
        yield connection


@pytest.mark.parametrize("key_type", [int, str])
def test_drawn_conditions(any_db, oracle, key_type, request):
    blog = Blog(any_db, key_type, oracle)
    blog.chance.seed(request.node.name)  # so that each server is asked other questions
    blog.compare(30)


def test_hashes(each_backend, oracle):
    Blog(each_backend, int, oracle, rlj_om.HashModel).compare(60)


def test_with_rows_that_have_expired(each_backend, oracle):
    blog = Blog(each_backend, int, oracle)

    def after_an_expiry(query):
        for key in range(1000, 1008):
            blog.Mark(**blog.drawn_mark(key)).save(ttl=0.001, force=True)
        time.sleep(0.004)
        return query.all()

    blog.compare(40, after_an_expiry)


def test_with_writes_between_the_pages(each_backend, oracle, monkeypatch):
    blog, receive, writing = Blog(each_backend, int, oracle), Snapshot.receive, []

    def receive_then_write(self, request):
        reply = yield from receive(self, request)
        if writing:
            writing.clear()
            for _ in range(3):
                blog.write_a_mark()
            writing.append(True)
        return reply

    def disturbed(query):
        writing.append(True)
        try:
            return query.all()
        finally:
            writing.clear()

    monkeypatch.setattr(snapshot, "BUDGET", 20)
    monkeypatch.setattr(Snapshot, "receive", receive_then_write)
    blog.compare(40, disturbed)


@pytest.mark.parametrize("key_type", [int, str])
def test_beside_redis_om(search_db, oracle, key_type):
    blog = Blog(search_db, key_type, oracle)
    Stock = stock_model(search_db, blog.Mark)
    with search_db.client() as client:  # rows that it lets expire stay in the sorted sets, and look like any others
        for key in range(0, MARKS, 3):
            client.pexpire(blog.Mark.make_primary_key(key), 1)
            oracle.execute("delete from mark where id = ?", [key])
    time.sleep(0.004)
    unmarked = blog.Post.find(~exists(blog.Mark.find(blog.Mark.by_order == blog.Post.id))).select("id").sort_by("id")
    sql = "select id from post where not exists(select 1 from mark where by_order = post.id) order by id"
    assert unmarked.all() == oracle.execute(sql).fetchall()
    blog.compare(40)
    for number in range(40):
        blog.write_a_mark(Stock if number % 3 else None)
        blog.compare(2)


def test_the_rows_that_fail_stay_in_redis(each_backend, oracle):
    blog = Blog(each_backend, int, oracle)
    Post, Mark, Tag = blog.Post, blog.Mark, blog.Tag
    Post.add(Post(id=key, rank=key) for key in range(2000, 2600))
    Mark.add(Mark(id=key, by_foreign_key=key, tagid=key % 50, flag=key % 50 == 0) for key in range(2003, 2600))
    Tag(id=7, word="rare").save()
    marks = Mark.find(Mark.by_foreign_key == Post.id)
    tagged = marks.join(Tag, on=Tag.id == Mark.tagid).where(Tag.word == "rare")
    for condition, keys in (
        (exists(marks.where(Mark.flag == True)), [2550, 2500, 2450]),
        (exists(tagged), [2557, 2507, 2457]),
        (~exists(marks), [2002, 2001, 2000]),
    ):
        page = Post.find(Post.rank >= 2000, condition).sort_by("-rank").limit(3)
        with rlj_om.trace() as calls:
            assert [post.id for post in page.all()] == keys
        assert calls[0].rows_read < 20


@pytest.mark.parametrize("key_type", [int, str])
def test_dates_and_nulls_are_tested_in_redis(each_backend, oracle, key_type):
    blog = Blog(each_backend, key_type, oracle)
    Post, Mark = blog.Post, blog.Mark
    tests = [(Mark.price == None, "price is null"), (Mark.day == None, "day is null")]
    tests += [(Mark.day != None, "day is not null")]
    for day in VALUES["day"]:
        tests += [(compare(Mark.day, day), f"day {sign} '{day}'") for sign, compare in OPERATORS.items()]
        tests += [((Mark.day == day) & (Mark.flag == True), f"day = '{day}' and flag")]
    for link in ("by_day", "by_foreign_key"):  # the first has an index for the tests
        for test, sql in tests:
            query = Post.find(exists(Mark.find(getattr(Mark, link) == Post.id, test))).select("id").sort_by("id")
            sql = f"select id from post where exists(select 1 from mark where {link} = post.id and {sql}) order by id"
            with rlj_om.trace() as calls:
                assert query.all() == (expected := oracle.execute(sql).fetchall()), sql
            if key_type is int and link == "by_day":  # a few keys are too long for the script
                assert calls[0].rows_read <= len(expected) + 15, sql


def test_an_index_spares_the_sieve_a_parents_many_children(each_backend, oracle):
    blog = Blog(each_backend, int, oracle)
    Post, Mark = blog.Post, blog.Mark
    Post.add(Post(id=key, rank=key) for key in range(2000, 2100))
    months = [(key, month) for key in range(2000, 2100) for month in range(1, 12 if key == 2050 else 13)]
    Mark.add(Mark(id=20 * key + month, by_day=key, day=date(2026, month, 1)) for key, month in months)
    unbilled = Post.find(Post.rank >= 2000, ~exists(Mark.find(Mark.by_day == Post.id, Mark.day == date(2026, 12, 1))))
    with rlj_om.trace() as calls:
        assert [post.id for post in unbilled.all()] == [2050]
    assert calls[0].rows_read < 5
    with rlj_om.transaction():
        Mark.delete(20 * 2007 + 12)
        Mark(id=999, by_day=2050, day=date(2026, 12, 1)).save()
        assert [post.id for post in unbilled.all()] == [2007]
