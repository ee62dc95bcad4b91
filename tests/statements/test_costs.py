"""Statements whose tests involve NULL read no more than they need."""

import rlj_om
from tests.support.skewed_forum import Forum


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
