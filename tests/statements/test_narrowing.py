"""Narrowing a statement's reads leaves its answer as SQLite's, also where it only looks as if it could be narrowed."""

import pytest

import rlj_om
from tests.support.skewed_forum import Forum
from tests.support.statements import same_as_sqlite

OPERATORS = ("=", "!=", "<", "<=", ">", ">=")
CONSTANTS = ("'many'", "''", "'7x'", "' 7 '", "'7.0'", "'.5'", "'7e0'", "'1e999'", "'0x7'", "'2020-01-01'", "'-'")
TESTS = [
    *(f"score {operator} {constant}" for operator in OPERATORS for constant in CONSTANTS),
    *(f"(score, created) {operator} (3, 150)" for operator in OPERATORS),
    *(f"(created, score, id) {operator} (100, null, 5)" for operator in OPERATORS),
    *(f"score in ({members})" for members in ("", "'x'", "null", "'x', null", "1, '2', 3.0, 'x'", "1, null")),
    "score > 3 or (score = 3 and id < 200)",
    "score > 3 or (score = 1 and id < 200)",
    "score < 3 or (score = 9 and id < 200)",
    "1 = 0 or score = 3",
    "null = 1 or score = 3",
    "2 > 1 or score = 3",
    *(f"state glob '{pattern}'" for pattern in ("sp*", "SP*", "s?*", "[s]*", "*", "spam", "s*m")),
    *(f"substr(state, {numbers}) = 'pe'" for numbers in ("2, 2", "-3, 2", "4, -2", "0, 3", "2", "'2', 2")),
    "substr(state, 1, 1) > 5",
]
STATEMENTS = [
    # Values that SQLite works out first
    "select id from topic where created > (select avg(created) from topic where score > 50)",
    "select id from topic where created <= (select min(score) from topic where id < 0)",
    "select id from topic where created < (select 'many')",
    "select id from topic where created < (select '12')",
    "select id from topic where state > (select 5)",
    "select id from topic where state = (select max(tag) from label) or state = (select min(state) from topic)",
    "select id from topic where (select max(id) - 290 from label) >= created",
    "select id from topic where created between (select min(seen) from board) - 99 and (select 250)",
    "select id from topic where not created > (select max(created) from topic) - 9",
    "select id from topic where id = (select topic from label order by tag desc, id limit 1 offset 3)",
    "select id from topic where id in (select topic from label order by id % 7, id limit 5)",
    "select id from topic where id in (values (1), ('2'), (3.0), (null), (4.5))",
    "select id from topic where id in (select value from json_each('[1, 2, 600]'))",
    "select id from topic where id not in (select 1 union select 2)",
    "select id from topic where score in (select seen from board union select id from board except select 3)",
    "select id from topic where id in (select id + 1 from topic where score = 3)",
    "select a.id, b.id from topic a left join topic b on b.id = a.score * 2 where a.author = 9",
    "select a.id, b.id from topic a left join topic b on a.id = b.score + 1 where a.author = 9",
    "select t.id from board b left join label l on l.id = b.id * 99 join topic t on t.id = coalesce(l.topic, 5)",
    "select b.id, t.id from board b left join topic t on t.id > b.seen + 1 and t.created <= b.seen where kind = 1",
    "select b.id, t.id from board b left join topic t on t.id = b.id where t.score < b.id * 2 or t.id is null",
    "select id from board where not exists(select 1 from topic where id >= seen and views % 2)",
    "select count(*), sum(x) from (select distinct score % 7 x from topic where views > 3)",
    "select b.id, t.id from board b join topic t on t.id = b.id or t.id = b.seen",
    "select b.id, t.id from board b join topic t on t.id = b.id or t.score = b.id + 90",
    "with v(n) as (values (1), (9999)) select n, views from v left join topic on id = n",
    "with v(n) as (values (1), (9999)) select n, id from v right join topic on id = n",
    "with a(n) as (select 3), b as (select n + 1 m from a) select id from topic, b where id = m",
    "with recursive r(n) as (select 1 union all select n + 1 from r) select views from r "
    "cross join topic where id = n limit 3",
    "with recursive r(n) as (select 1 union select score from r, topic where id = n + 1) select * from r",
    "select id from board where exists(select 1 from topic where id = board.id + 1 and views % 2)",
    # A recursive step that goes on from a second table
    *(
        f"with recursive r(a, id) as (select 0, 5 union select {results} from r join label l on l.id = r.id {join}) "
        "select r.*, views from r left join topic on topic.id = r.id"
        for results in ("t.id, t.id", "l.topic, t.id", "r.id, t.id", "t.id, t.score")
        for join in ("join topic t on t.id = l.topic", "left join topic t on t.id = l.topic and views < 80")
    ),
    # IN outside a WHERE's own conditions, and IN of a row of values
    "select id, id in (select topic from label) from topic where author = 9",
    "select id, id in (select score from topic) from board where kind = 1",
    "select id, score in (select topic from label where id < 0), score in (select topic from label) from topic",
    "select id in (select topic from label), count(*) from topic where id < 0",
    "select b.id, t.id in (select topic from label) from board b left join topic t on t.id = b.id * 99",
    "select id from topic where author = 9 and (id not in (select topic from label) or views % 2)",
    "select id, id in (select topic from label order by tag, id limit 99) from topic where author = 9",
    "select id from topic where created = 7 or score in (select seen - 500 from board union select 3)",
    "select id from topic where created = 7 or score in (select score from topic where author = 9)",
    "select id from topic where not (created > 7 and score not in (select score from topic where author = 9))",
    "select id from topic where not (created = 7 or id in (select score from topic where author = 9))",
    "select id from topic where (board, score) in (select id, kind from board where tenant < 3)",
    "select id from topic where (board, score + 1) in (select id, kind from board union select 1, 1)",
    "select id from topic where (board, score) not in (select id, seen from board where tenant < 3)",
    # Left joins whose padded rows are dropped, or only seem to be
    *(
        f"select b.id, t.id from board b left join topic t on t.id = b.id * 99 where {test}"
        for test in (
            "t.views % 2 = 0",
            "t.views % 2 = 0 or kind = 1",
            "t.id not in (select 1 where 0)",
            "t.id not between kind and null",
            "not (t.id > 3 and kind = 1)",
            "(kind, t.id) > (1, 5)",
            "(t.id > 3) is not 1",
            "kind in (1, t.id)",
            "coalesce(t.views, 0) + 1 > 0",
        )
    ),
    # The end of an index, where only SQLite can tell which rows count
    *(
        f"select {end}({column}) from topic where {test}"
        for end in ("min", "max")
        for column in ("score", "state")
        for test in ("views % 2 = 0", "id % 599 = 300", "id % 2 = 2", "id % 7 = (select count(*) % 5 from topic)")
    ),
    "select max(t.created) from board b left join topic t on t.board = b.id and t.views % 9 = 0",
    "select min(created) filter (where views % 50 = 7) from topic join label on label.topic = topic.id",
    "select max(score) from topic where views % 2 and not exists(select 1 from label where topic = topic.id)",
    *(
        f"select exists(select 1 from topic {join} where {test})"
        for join in ("", "left join label on label.topic = topic.id")
        for test in (
            "views % 2",
            "topic.id % 600 = 599",
            "views % 2 = 2",
            "topic.id % 999 > (select count(*) from topic)",
        )
    ),
    # A field of one row
    *(
        f"select id from topic where {negation} score {operator} (select seen from board where id = {key})"
        for negation in ("", "not")
        for operator in ("=", "<")
        for key in (1, 99)
    ),
    "select id from topic where author = (select author from topic where id = 7 and views > 50) or id = 3",
    "select id from topic where state = (select id from topic where id = 7)",
    # Joins on a subquery's value
    "select b.id, t.id from board b left join topic t on (select max(id) from topic where board = b.id) = t.id",
    "select b.id, t.id from topic t, board b where t.id = (select max(score) from topic where board = b.id)",
    "select b.id, t.id from board b left join topic t on t.id = (select min(id) from topic where board = b.id) "
    "and t.views > 50",
    "select count(*) from board b join topic t on not t.id = (select max(id) from topic where board = b.id)",
    # Subqueries that the planner runs for each row
    "select id, typeof(exists(select 1 from topic where board = board.id)) from board",
    "select id from board where (select max(score) from topic where board = board.id) = '5' or kind = 1",
    "select id from board where (select score from topic where board = board.id order by id limit 1) = '0'",
    "select id from board where not exists(select 1 from topic where board = board.id and score > 150) or kind = 1",
    "select kind, sum((select count(*) from topic where board = board.id)) from board group by kind",
    "select id, 1 + (select count(*) from label where topic = topic.id) n from topic where n > 2 order by n, id",
    "select exists(select 1 from topic where views % 100 = 101), exists(select count(*) from topic where id < 0)",
    "select exists(select 1 from topic group by author having count(*) > 50), exists(select 1 from topic limit 0)",
    "select count(distinct score), count(distinct score % 3), max(score) from topic where views > 5",
    "select count(distinct score), count(*) from topic",
    "select score, count(*) from topic group by score having score is null",
    "select score, count(*) from topic group by score having score < 3 and count(*) > 30",
    "select b.id, count(t.id) from board b left join topic t on t.board = b.id group by b.id, t.score "
    "having t.score is null",
    # Limited subqueries that are read in batches
    *(
        f"with p as (select id from topic where {test} order by created desc, id limit 4 offset 1) "
        "select p.id, tag, (select count(*) from topic where views % 2) from p left join label on topic = p.id"
        for test in (
            "views % 2",
            "views % 50 = 1 and state = 'open'",
            "id % 300 = 1",
            "(views % 2 and id < 9) or id = 90",
        )
    ),
    "select exists(select 1 from topic where id % 599 = 598), exists(select 1 from topic where views % 2 = 2)",
    "select (select id from topic where views % 40 = 1 order by score desc, id), (select min(id) from board)",
    "select id from topic where views % 30 = 1 union all select id from label where topic % 30 = 1 order by 1 limit 9",
    # Compounds
    "select score from topic where id < 40 except select seen from board",
    "select seen from board except select score from topic",
    "select seen from board where seen is null intersect select score from topic",
    "values (null), (3) intersect select score from topic",
    "values ('SPAM') except select 'x' collate nocase except select state from topic",
    "select score from topic where author = 0 except select score from topic where author = 1",
    "select score from topic where author = 9 intersect select seen from board",
    "select t.id from board b left join topic t on t.id = b.seen * 2 intersect select score from topic",
    "select id from board except select t.id from board b left join topic t on t.id = b.id * 2",
    "select id from topic where id < 3 union select id from board intersect select topic from label",
    "select id from topic where author = 9 except select topic from label union select id from board",
    "select * from (select id from topic union all select tag from label) where id = '7'",
    "select * from (select id from topic except select topic from label) where id < 20",
    "select * from (select id from topic union all select id from label order by 1 limit 9) where id > 2",
    "select * from (select score from topic union all select count(*) from label) where score > 190",
]
PAGES = [
    "select id from topic except select topic from label order by 1 {}",
    "select score from topic except select id from board order by 1 {}",
    "select author, state from topic intersect select id, 'spam' from board order by 1 {}, 2",
    "select distinct score, views % 2 from topic order by 1 {}, 2",
    "select created, sum(views % 7) from topic group by created order by 1 {}",
    "select author, sum(views % 7) from topic group by author order by 1 {}",
    "select created, count(*) from topic group by created having sum(views % 2) > 1 order by 1 {}",
    "select created, count(*) from topic group by created order by 1 {}",
    "select created, sum(views) from topic where state = 'open' group by created order by 1 {}",
    "select score, count(*) from topic group by score order by 1 {}",
    "select distinct board, created from topic order by 1 {}, 2",
    "select distinct board, created from topic where board in (0, 1, 5) order by 2 {}, 1",
    "select distinct state from topic where views > 90 order by 1 {}",
    "select created, count(*) from topic join label on topic = topic.id group by created order by 1 {}",
    "select * from (select created, count(*) n from topic where views % 2 group by created) where n > 1 order by 1 {}",
    "select id, sum(views) over (order by created) from topic order by created {}, id",
    "select id, sum(views) over (order by created desc, id) from topic order by created {}, id",
    "select id, lead(id, 70) over (order by id) from topic order by id {}",
    "select id, lag(id, 70, 0) over (order by id), lead(id) over (order by id desc) from topic order by id {}",
    "select id, lead(id, -70) over (order by id), lag(id, views) over (order by id) from topic order by id {}",
    "select id, lead(id, 9) over (order by score, id desc) from topic where views % 2 order by score {}, id",
    "select id, lag(id) over (partition by author order by id) from topic order by id {}",
    "select id, lead(id, 9) over (order by created, id) n from topic order by created {}, n, id",
    "select distinct created, lead(created, 20) over (order by created) from topic order by 1 {}, 2",
    "select id, sum(views) over (order by id rows 2 preceding) from topic order by id {}",
    *(
        f"select {key}, count(*) from topic {join} group by {key} having {test} order by {order} {{}}, 1"
        for key, join, order in (
            ("created", "", "created"),
            ("topic.id", "left join label on topic = topic.id", "score"),
        )
        for test in ("count(*) > 1", "count(*) > 3 and created > 40", "sum(views % 2) > 1 or created < 3")
    ),
    "select id, count(*) over (order by id rows between current row and 99 following) from topic order by id {}",
    "select id, count(*) over (partition by author) from topic order by id {}",
    "select * from (select t.id from board b left join topic t on t.id = b.seen * 2) where 1 % 2 order by id {}",
    "select a.id from topic a join topic b on b.id = a.score where a.views % 2 order by a.created {}, b.views, a.id",
    "select id from topic order by score {} nulls last, id",
    "select id from topic where views % 2 order by score {} nulls first, id",
]


@pytest.fixture
def forum(each_backend):
    return Forum(each_backend, 600, boards=12)


def test_conditions_and_their_opposites(forum):
    for test in TESTS:
        for condition in (test, f"not ({test})"):
            statement = f"select count(*), sum(id) from topic where {condition}"
            assert rlj_om.sql(statement, models=forum.models) == forum.oracle.execute(statement).fetchall(), statement


def test_subqueries_and_compounds(forum):
    for statement in STATEMENTS:
        same_as_sqlite(statement, forum.models, forum.oracle)


def test_pages(forum):
    for number, page in enumerate(PAGES):
        for direction in ("asc", "desc"):
            limit = ("limit 3", "limit 20 offset 4")[(number + (direction == "asc")) % 2]
            same_as_sqlite(f"{page.format(direction)} {limit}", forum.models, forum.oracle)


def test_a_cached_plan_takes_other_constants(forum):
    for template in (
        "select id from topic where ?1 is null or score = ?1",
        "select id from topic where score in (select value from json_each(json_array(?1, 150)))",
        "select id from topic where (board, score) in (values (0, ?1), (?1, 0))",
        "select id from topic where (board, score) in ((0, ?1), (?1, 0)) and views % 2",
        "select ?1 intersect select id from topic",
        "select id from topic where score = coalesce(?1, score)",
        "select * from (select id from topic where views % 10 = ?1 order by id desc limit 3), (select 1)",
        "select created from topic group by created having count(*) >= ?1 order by 1 limit 4",
        "select id from topic where score > ?1 or (score = 3 and id < 300)",
        "select id from topic where created > (select max(created) from topic where score = ?1) - ?1",
        "select id from topic where id in (select ?1 union select id from board where kind = ?1)",
        "select id, 1 + (select count(*) from topic where board = board.id and score = ?1) from board",
        "select id from topic where created = ?1 or board in (select id from board where kind = ?1)",
        "select t.id from board b join topic t on t.id = (select max(id) from topic where board = b.id and score = ?1)",
    ):
        for value in (3, 1, None, 9, "3", "many", 3):
            expected = forum.oracle.execute(template, [value]).fetchall()
            assert sorted(rlj_om.sql(template, [value], models=forum.models)) == sorted(expected), (template, value)


def test_substr_ends_at_a_nul_as_in_sqlite(forum):
    forum.add(forum.Label, [{"id": 9999, "topic": 1, "tag": "a\0b"}])
    assert same_as_sqlite("select id from label where substr(tag, 1, 3) = 'a'", forum.models, forum.oracle)
