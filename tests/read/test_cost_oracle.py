"""SQLite is the oracle for cost: a query may read 200 rows, and half as many more as SQLite takes steps."""

import os
from contextlib import nullcontext
from functools import partial

import rlj_om
from tests.support.forum_shapes import further_questions, statements
from tests.support.rewritten_shapes import rewritten_questions
from tests.support.skewed_forum import Forum, is_same

IS_LONG = os.environ.get("RLJ_FAULTS") == "long"
TOPICS, ROUNDS = (12_000, 40) if IS_LONG else (3000, 12)
SEED = int(os.environ.get("RLJ_COST_SEED", "1"))
SETTINGS = ("alone", "in a transaction", "alone", "after a write in a transaction")


def rows_and_steps(forum, question, setting, through_sql):
    """The rows that a question reads, and the steps that SQLite takes for the same answer."""
    ask = partial(rlj_om.sql, question.sql, models=forum.models) if through_sql else question.ask
    with nullcontext() if setting == "alone" else rlj_om.transaction():
        if "write" in setting:
            row = forum.drawn_topic(forum.chance.randrange(forum.size))
            forum.Topic(**row).save()
            forum.mirror(forum.Topic, [row])
        expected, steps = forum.expected(question.sql)
        with rlj_om.trace() as calls:
            assert is_same(question, ask(), expected), (setting, question.sql)
    return sum(call.rows_read for call in calls), steps


def test_drawn_queries_read_about_what_sqlite_does(each_backend):
    forum, asked, over = Forum(each_backend, TOPICS, boards=48, seed=SEED), 0, []
    for number in range(ROUNDS):
        setting = SETTINGS[number % len(SETTINGS)]
        for question in (
            *forum.questions(),
            *further_questions(forum),
            *rewritten_questions(forum),
            *statements(forum),
        ):
            through_sql = not question.ask or number % 3 == 2
            rows, steps = rows_and_steps(forum, question, setting, through_sql)
            asked += 1
            if rows > 200 + steps / 2:
                where = f"{' in SQL' * through_sql}, {setting}"
                over.append(f"{question.shape}{where}: {rows} rows, {steps} steps: {question.sql}")
    assert len(over) < asked / 100, f"{len(over)} of {asked}:\n" + "\n".join(sorted(over))
