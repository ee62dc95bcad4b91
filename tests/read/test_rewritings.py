"""Queries that no index serves as they are written, and that SQLite may scan for, still read few rows."""

from contextlib import nullcontext

import rlj_om
from rlj_om import col, desc, exists
from tests.support.skewed_forum import Forum

TOPICS = 2000


def cases(forum):
    """Yield each query, the same in SQL, and the most rows that it may read."""
    Board, Topic, Label = forum.models
    pairs, ids = Board.find().left_join(Topic).select(Board.id, Topic.id), Topic.find().select(Topic.id)
    joined = "select board.id, topic.id from board left join topic on board = board.id"
    labelled = exists(Label.find(Label.topic == Topic.id, Label.tag == "t11"))
    has_label = "exists(select 1 from label where topic = topic.id and tag = 't11')"

    either = pairs.where((Topic.created == 500) | (Board.id == 40)).sort_by(Board.id, Topic.id)
    yield either, f"{joined} where created = 500 or board.id = 40 order by 1, 2", 250
    either = ids.where((Topic.created == 500) | labelled).sort_by("id")
    yield either, f"select id from topic where created = 500 or {has_label} order by 1", 100
    newest = pairs.sort_by(desc(Topic.created)).limit(10)
    yield newest, f"{joined} order by created desc, 1, 2 limit 10", 150
    yield pairs.sort_by(Topic.created).limit(10), f"{joined} order by created, 1, 2 limit 10", 400
    unused = pairs.where(col(Topic.id).is_null()).sort_by(Board.id)
    yield unused, f"{joined} where topic.id is null order by 1", 250

    in_use = exists(Topic.find(Topic.board == Board.id, exists(Label.find(Label.topic == Topic.id))))
    yield Board.find(Board.id == 0, in_use).select(Board.id), "select 0", 250
    boards = Board.find(~exists(Topic.find(Topic.board == Board.id, labelled))).select(Board.id).sort_by("id").limit(3)
    sql = f"select id from board where not exists(select 1 from topic where board = board.id and {has_label})"
    yield boards, f"{sql} order by 1 limit 3", 400

    rare = ids.where(col(Topic.state).not_in(["open", "closed", "held"])).sort_by("id")
    yield rare, "select id from topic where state = 'spam' order by 1", 150
    page = ids.where(Topic.state != "held").sort_by("state").limit(5)
    yield page, "select id from topic where state != 'held' order by state, id limit 5", 450


def test_they_read_a_small_part_of_their_tables(each_backend):
    forum = Forum(each_backend, TOPICS, boards=48)
    for query, sql, most_rows in cases(forum):
        expected, _ = forum.expected(sql)
        for setting in (nullcontext, rlj_om.transaction):
            with setting(), rlj_om.trace() as calls:
                assert query.all() == expected, sql
            assert calls[0].rows_read <= most_rows, sql
        assert list(query.stream()) == expected, sql
        assert query.count() == len(expected), sql

    either, _, newest, *_ = (query for query, _, _ in cases(forum))
    for analyze in (False, True):
        assert either.explain(analyze=analyze).startswith("First work out")
        assert "Then, if the page is not full" in newest.explain(analyze=analyze)


def test_not_exists_is_not_misled_by_the_padded_rows_of_its_own_left_join(each_backend):
    forum = Forum(each_backend, TOPICS, boards=16)
    Board, Topic, Label = forum.models
    boards = Label.find(Label.tag == "t11").left_join(Board, on=Board.id == Label.topic)
    query = Topic.find(~exists(boards.where(Board.id == Topic.id))).select(Topic.id).sort_by("id")
    inner = "select 1 from label left join board on board.id = label.topic where tag = 't11' and board.id = topic.id"
    assert query.explain().startswith("First work out")
    assert query.all() == forum.expected(f"select id from topic where not exists({inner}) order by 1")[0]


def test_pages_cross_from_the_padded_rows_to_the_others(each_backend):
    forum = Forum(each_backend, topics=400, boards=16)
    Board, Topic, _ = forum.models
    pairs = Topic.find().left_join(Board, on=Topic.score == Board.id).select(Topic.id, Board.tenant)
    for key, order in ((Board.tenant, "tenant"), (desc(Board.tenant), "tenant desc")):
        pages = [pairs.sort_by(key).paginate(30)]
        while pages[-1].next:
            pages.append(pairs.sort_by(key).paginate(30, pages[-1].next))
        sql = f"select topic.id, tenant from topic left join board on score = board.id order by {order}, 1"
        assert [row for page in pages for row in page.items] == forum.expected(sql)[0]
