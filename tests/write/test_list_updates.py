"""`func.append` and `func.remove`."""

import json
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from decimal import Decimal

import pytest

from rlj_om import Field, QueryError, StorageError, check, func, transaction
from tests.support.small_shop import Address, Status


def declare(db):
    class Post(db.base()):
        id: int = Field(primary_key=True)
        tags: list[str] = Field(default=[], index=True)
        prices: list[Decimal] | None = None
        states: set[Status] = set()
        places: list[Address] = []

    return Post


def test_drawn_changes(db):
    Post, draw, oracle = declare(db), random.Random(1), sqlite3.connect(":memory:")
    Post.add([Post(id=n) for n in range(3)])
    oracle.executescript("create table Post (id, tags); insert into Post values (0, '[]'), (1, '[]'), (2, '[]')")
    changes = [
        (func.append, "json_insert(tags, '$[#]', ?)"),
        (func.remove, "(select json_group_array(value) from json_each(tags) where value != ?)"),
    ]
    for _ in range(20):
        (function, sql), tag, least = draw.choice(changes), draw.choice("abc"), draw.randrange(3)
        Post.find(Post.id >= least).update(tags=function(Post.tags, tag))
        oracle.execute(f"update Post set tags = {sql} where id >= ?", (tag, least))
        expected = [json.loads(tags) for (tags,) in oracle.execute("select tags from Post order by id")]
        assert [post.tags for post in Post.find().sort_by("id")] == expected
    assert check(Post) == []


def test_items_of_other_types(each_backend):
    Post = declare(each_backend)
    post = Post.create(id=1)
    post.update(prices=func.remove(Post.prices, 1))
    assert post.prices is None
    post.update(
        prices=func.append(Post.prices, "1.50", 2, Post.id),
        states=func.append(Post.states, "new", Status.NEW, Status.PAID),
        places=func.append(Post.places, Address(city="Oslo"), {"city": "Tver"}),
    )
    with transaction():
        post.update(
            prices=func.append(func.remove(Post.prices, 1.5), 3),
            states=func.remove(Post.states, "paid"),
            places=func.remove(Post.places, Address(city="Oslo")),
        )
    assert Post.get(1) == Post(id=1, prices=[2, 1, 3], states={Status.NEW}, places=[Address(city="Tver")])
    with pytest.raises(StorageError):
        post.update(prices=func.append(Post.prices, "much"))
    with pytest.raises(QueryError, match="takes a list field"):
        func.append(Post.id, 1)


def test_appends_never_conflict(each_backend):
    Post = declare(each_backend)
    Post.create(id=1)

    def append(tag):
        return Post.find(Post.id == 1).update(tags=func.append(Post.tags, tag))

    tags = [f"t{n:02}" for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(copy_context().run, append, tag) for tag in tags]
    assert [call.result() for call in calls] == [1] * 40 and sorted(Post.get(1).tags) == tags
