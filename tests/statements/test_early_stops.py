"""A limit, or a bound on `row_number()` or on a depth, keeps a statement from reading rows that it cannot use."""

import sqlite3
from contextlib import closing
from random import Random

import pytest

import rlj_om
from rlj_om import Field
from tests.support.statements import same_as_sqlite

POSTS = 600
SOME_BOARDS = "select id from board where size = 1"
NUMBERED = "select * from (select p.id, row_number() over ({}) n from post p {}) where {} order by id"

# Each statement, after the most rows that it may read.
FEW_ROWS = [
    (9, "select a.id from post a, post b, post c limit 3"),
    (15, "select count(*) from (select 1 from post a, board b, post c where a.score > 5 limit 4)"),
    (20, "select id, score from post union all select id, size from board order by 1 desc, 2 limit 3 offset 2"),
    (10, "select id from post union select id from board order by 1 desc limit 4"),
    (20, "select id, 1 + (select max(score) from post where boardid = b.id) from board b where size = 1"),
    (10, "select id from post union all select id from post limit 4"),
    (10, "select id + 1 from (select id, score from post) order by id desc limit 4"),
    (10, "with p as (select id from post order by id desc) select * from p limit 4 -- in order"),
    (60, "select id from post where score % 2 = 0 order by id desc limit 4"),
    (60, "select distinct score % 3 from post limit 2"),
    (70, "select p.id from post p join board b on b.id = boardid where (score + size) % 2 order by p.id limit 3"),
    (45, NUMBERED.format("partition by boardid order by score desc, id desc", "where boardid > 0", "n <= 2")),
    (
        30,
        NUMBERED.format(
            "partition by b.id order by score, p.id", "join board b on b.id = boardid and size = 1", "n = 1"
        ),
    ),
    (10, NUMBERED.format("order by id desc", "", "n between 2 and 5")),
    (25, "select id, rank() over (order by score desc) r from post where boardid = 2 order by r, id limit 4"),
    (25, "select id, dense_rank() over (order by parentid) from post order by 2, 1 desc limit 4"),
    (25, "select id, row_number() over (order by id desc) n from post order by n limit 4"),
    (12, f"select score from post where boardid in ({SOME_BOARDS}) order by score desc limit 4"),
    (12, f"select score + 1 from post where boardid in ({SOME_BOARDS}) order by score limit 4"),
    (3, f"select count(*) from post where boardid in ({SOME_BOARDS})"),
    (3, "select count(*) from post where boardid = 2 and (select score from post where id = 7) < score"),
    (3, "select count(*) from post where boardid = 2 and score < (select max(score) from post where boardid = 3)"),
    (3, "select count(*) from post where parentid > (select parentid from post order by id desc limit 1)"),
    (
        6,
        "with recursive r(id, d) as (select 1, 0 union all "
        "select p.id, d + 1 from post p, r where parentid = r.id and d < 2) select * from r",
    ),
]
NEARLY_ALIKE = [
    "select max(parentid) from post where score < 0 order by 1 limit 1",
    "select min(parentid) from post where score > 500 order by 1 limit 1",
    "select boardid, id from post union select size, id from board order by 2 desc, 1 limit 5",
    "select id / 9 from post union select id from board order by 1 desc limit 5",
    "select id, 1 + (select min(score) from post where boardid = b.id and score > 300) from board b",
    "select id, 1 + (select max(score) from post where boardid = b.id and score < b.size * 400) from board b",
    "select id, (select max(score) - min(score) from post where boardid = b.id) from board b",
    "select id, (select max(score) || id from post where boardid = b.id and score % 2) from board b",
    "select id, 1 + (select score from post where boardid = b.size order by score limit 1 offset 2) from board b",
    "select id from post p where score = (select max(score) from post where boardid = p.boardid) + 0",
    "select id from post where score % 97 = 0 order by id limit 5",
    "select id from post where score % 7 = 0 limit 30 offset 20",
    "select id from post where score + 0 < 0 limit 3",
    "select score from post union select size from board order by 1 limit 9",
    "select id from post union all select 'x' from board order by 1 desc limit 8",
    "select id from post except select id from board order by 1 limit 3",
    "select * from (select id from post) where id % 50 = 0 order by id limit 3",
    "select count(*) from (select a.id from board a, post b where b.score % 100 = 0 limit 20)",
    "select count(*) from (select distinct a.size, b.boardid from board a, post b limit 20)",
    "select id from post a where id + 0 > (select max(id) - 3 from post) order by id limit 2",
    "select b.id, p.id from board b left join post p on boardid = b.id and score % 200 = 1 order by p.id, 1 limit 4",
    NUMBERED.format("partition by boardid order by score, id", "", "3 > n"),
    NUMBERED.format("partition by boardid order by score, id", "", "n > 95"),
    NUMBERED.format("partition by boardid order by score, id", "where score % 2", "n <= 2"),
    NUMBERED.format("partition by boardid order by score, id", "where score > 500", "n <= 2 and id > 100"),
    NUMBERED.format("partition by boardid order by score, p.id", "join board b on b.id = p.score % 20", "n <= 2"),
    NUMBERED.format("partition by boardid order by score, p.id", "join board b on b.id = p.parentid", "n <= 2"),
    NUMBERED.format("partition by size order by score, p.id", "join board b on b.id = boardid", "n <= 2"),
    NUMBERED.format(
        "partition by b.id order by score, p.id", "left join board b on b.id = boardid and size = 1", "n < 3"
    ),
    "select * from (select id, count(*) over (), row_number() over (order by id) n from post) where n < 3",
    "select * from (select boardid, id, rank() over (partition by boardid order by id) from post) where boardid = 2",
    "select id, rank() over (order by parentid) r from post order by r desc, id limit 4",
    "select id, rank() over (partition by boardid order by id) r from post order by r, id limit 9",
    "select id, rank() over (order by boardid desc nulls first) r from post order by r, id limit 4",
    "select score from post where boardid in (select boardid from post where parentid = 3) order by score limit 4",
    "select count(*) from post where boardid in (select id from board where size = 9)",
    "select count(*) from post where not score > (select max(score) from post where id < 0)",
    "select count(*) from post where boardid != (select boardid from post order by boardid limit 1)",
    "select count(*) from post where score > (select score from post where parentid = 9)",
]


@pytest.fixture
def posts(each_backend):
    base, random = each_backend.base(), Random(1)

    class Board(base, index=True):
        id: int = Field(primary_key=True)
        size: int = Field(index=True)

    class Post(base, index=True):
        id: int = Field(primary_key=True)
        boardid: int | None = Field(foreign_key=Board.id)
        parentid: int = Field(index=True)
        score: int

        class Meta:
            indexes = [("boardid", "score")]

    boards = [(key, key % 3) for key in range(1, 7)]
    rows = [(key, random.randrange(7) or None, key // 2, random.randrange(1000)) for key in range(1, POSTS + 1)]
    Board.add(Board(id=key, size=size) for key, size in boards)
    Post.add(Post(**dict(zip(("id", "boardid", "parentid", "score"), row, strict=True))) for row in rows)
    with closing(sqlite3.connect(":memory:")) as sqlite:
        sqlite.execute("create table board (id integer primary key, size integer)")
        sqlite.execute("create table post (id integer primary key, boardid integer, parentid integer, score integer)")
        sqlite.executemany("insert into board values (?, ?)", boards)
        sqlite.executemany("insert into post values (?, ?, ?, ?)", rows)
        yield [Board, Post], sqlite


def test_few_rows_are_read(posts):
    models, sqlite = posts
    too_many = {}
    for most, statement in FEW_ROWS:
        assert same_as_sqlite(statement, models, sqlite)
        with rlj_om.trace() as calls:
            rlj_om.sql(statement, models=models)
        if calls[0].rows_read > most:
            too_many[statement] = calls[0].rows_read
    assert not too_many


def test_a_rank_by_a_composite_key_is_counted_in_the_index(each_backend):
    class Score(each_backend.base(), index=True):
        course: int
        student: int
        points: int

        class Meta:
            composite_key = ("course", "student")
            indexes = [("course", "points")]

    Score.add(Score(course=course, student=n, points=n * course) for course in (1, 2) for n in range(50))
    own = "select points from score where course = 1 and student = ?"
    for student, ahead in ((7, 42), (40, 9), (99, 0)):
        with rlj_om.trace() as calls:
            text = f"select count(*) from score where course = 1 and points > ({own})"
            assert rlj_om.sql(text, [student], models=[Score]) == [(ahead,)]
        assert calls[0].rows_read <= 1


def test_statements_that_need_more_rows_get_them(posts):
    for statement in NEARLY_ALIKE:
        same_as_sqlite(statement, *posts)


def test_a_transaction_sees_its_own_rows_among_the_first(posts):
    (Board, Post), sqlite = posts
    sqlite.execute("insert into post values (1000, 1, 1, 2000)")
    sqlite.execute("delete from post where id = 2")
    with rlj_om.transaction():
        Post(id=1000, boardid=1, parentid=1, score=2000).save()
        Post.delete(2)
        for _, statement in FEW_ROWS[2:]:
            assert sorted(rlj_om.sql(statement, models=[Board, Post])) == sorted(sqlite.execute(statement)), statement
