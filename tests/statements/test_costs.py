"""SQLite is the oracle for the cost of statements too: here, of those that no query of the API could ask."""

import os

import rlj_om
from tests.support.skewed_forum import Forum, Question, is_same, sql_of

IS_LONG = os.environ.get("RLJ_FAULTS") == "long"
TOPICS, ROUNDS = (12_000, 40) if IS_LONG else (3000, 10)


def statements(forum):
    """Yield the shape and the text of one statement of each kind that only SQL has, and whether it is in order."""
    chance, topics, boards = forum.chance, sql_of(forum.on_topics(1, 2)), sql_of(forum.on_boards())
    limit, direction = chance.choice([1, 5, 20]), chance.choice(["", "desc"])
    order = f"order by {chance.choice(['created', 'id'])} {direction}, id, created limit {limit}"
    rows = f"select id, created from topic where {topics}"
    yield "union all", f"{rows} union all select id, kind from board {order}", True
    yield "union", f"{rows} union select id, created from topic where {sql_of(forum.on_topics(1))} {order}", True
    yield "page of a subquery", f"select id + 1, created from ({rows}) {order}", True
    yield "page under a function", f"select id, abs(views) from topic where {topics} {order}", True
    yield "page with a function's test", f"{rows} and views % 3 = 0 {order}", True
    yield "cross join", f"select count(*) from (select 1 from topic, board, label limit {limit})", True
    last = "select max(created) from topic where board = board.id"
    yield "subquery under a function", f"select id, 1 + ({last}) from board where {boards}", False
    yield "subquery in a condition", f"select id from board where {boards} and ({last}) > 100", False
    place = f"row_number() over (partition by board order by created {direction}, topic.id {direction})"
    numbered = f"select topic.id, {place} n from topic join board on board.id = board where {boards}"
    yield "first of each", f"select * from ({numbered}) where n <= 3", False
    step = "select topic.id from topic join r on topic.created = r.id"
    yield "recursion", f"with recursive r(id) as (select {chance.randrange(99)} union {step}) select * from r", False


def test_drawn_statements_read_about_what_sqlite_does(each_backend):
    forum, asked, over = Forum(each_backend, TOPICS, boards=48), 0, []
    for _ in range(ROUNDS):
        for shape, text, is_ordered in statements(forum):
            expected, steps = forum.expected(text)
            with rlj_om.trace() as calls:
                answer = rlj_om.sql(text, models=forum.models)
            assert is_same(Question(shape, None, text, is_ordered), answer, expected), text
            asked, rows = asked + 1, calls[0].rows_read
            if rows > 200 + steps / 2:
                over.append(f"{shape}: {rows} rows, {steps} steps: {text}")
    assert len(over) <= asked / 100, f"{len(over)} of {asked}:\n" + "\n".join(sorted(over))


def test_is_and_comparisons_with_null_do_not_read_the_table(each_backend):
    forum = Forum(each_backend, 600, boards=12)
    [(score,)], _ = forum.expected("select max(score) from topic")
    for template in ("score is {}", "{} is score", "score = {}", "score > {} or id = 7"):
        for value in (score, None, score - 1):
            for negation in ("", "not"):
                text = f"select id from topic where {negation} ({template}) order by id"
                expected, _ = forum.expected(text.format("null" if value is None else value))
                with rlj_om.trace() as calls:
                    assert rlj_om.sql(text.format("?"), [value], models=forum.models) == expected, (text, value)
                assert negation or calls[0].rows_read <= 2 * len(expected) + 50, (text, value)
