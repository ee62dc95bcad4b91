"""SQLite is the oracle for cost: a query may read 200 rows, and half as many more as SQLite takes steps."""

import os
from functools import partial

import rlj_om
from tests.support.skewed_forum import Forum, is_same

IS_LONG = os.environ.get("RLJ_FAULTS") == "long"
TOPICS, ROUNDS = (12_000, 40) if IS_LONG else (3000, 8)


def test_drawn_queries_read_about_what_sqlite_does(each_backend):
    forum, asked, over = Forum(each_backend, TOPICS, boards=48), 0, []
    for number in range(ROUNDS):
        for question in forum.questions():
            expected, steps = forum.expected(question.sql)
            through_sql = number % 4 == 3
            ask = partial(rlj_om.sql, question.sql, models=forum.models) if through_sql else question.ask
            with rlj_om.trace() as calls:
                assert is_same(question, ask(), expected), question.sql
            asked, rows = asked + 1, sum(call.rows_read for call in calls)
            if rows > 200 + steps / 2:
                over.append(f"{question.shape}{' in SQL' * through_sql}: {rows} rows, {steps} steps: {question.sql}")
    assert len(over) < asked / 100, f"{len(over)} of {asked}:\n" + "\n".join(sorted(over))
