"""What a tenant's queries read does not grow with the rows of other tenants."""

import rlj_om
from tests.support.forum import LARGE_TENANT, QUERIES, SMALL_TENANT, SMALL_TENANT_TOPICS, Forum, plain


def answers_and_rows_read(forum):
    answers, rows_read = {}, {}
    for name in QUERIES:
        query = getattr(forum, name)()
        query.all()  # a first run may try a plan that later ones skip
        with rlj_om.trace() as calls:
            answers[name] = plain(query.all())
        rows_read[name] = calls[0].rows_read
    return answers, rows_read


def test_other_tenants_change_neither_answers_nor_costs(each_backend):
    forum = Forum(each_backend.base())
    forum.add_tenants({LARGE_TENANT: 1000, SMALL_TENANT: SMALL_TENANT_TOPICS} | dict.fromkeys(range(3, 6), 100))
    answers, before = answers_and_rows_read(forum)
    forum.add_tenants(dict.fromkeys(range(6, 16), 150))
    later_answers, after = answers_and_rows_read(forum)
    assert all(answers.values())
    assert later_answers == answers
    assert max(after.values()) < 200
    assert not {name: (before[name], rows) for name, rows in after.items() if rows > 1.2 * before[name] + 20}
