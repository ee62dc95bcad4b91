"""Merges, seeks, sieves, fixpoints and plans that give way answer as SQLite does, whatever happens beside them."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import rlj_om
from rlj_om import alias, col, desc, exists, func
from rlj_om.read import allowance, choosing
from rlj_om.read.snapshot import Snapshot
from tests.support.lookup_tables import stock_model
from tests.support.rewritten_shapes import rewritten_questions
from tests.support.skewed_forum import Forum, Question, expressions_of, is_same, sql_of

ROUNDS = 30 if os.environ.get("RLJ_FAULTS") == "long" else 1


@pytest.fixture(autouse=True)
def _quick_to_give_way(monkeypatch):
    """Plans then give way on small tables too."""
    for module in (allowance, choosing):
        monkeypatch.setattr(module, "TRIAL_ROWS", 4)


def small_forum(db, seed):
    return Forum(db, topics=240, boards=16, seed=seed)


def write_a_topic(forum, model=None):
    """Add, replace or delete a topic, here and in SQLite."""
    model, key = model or forum.Topic, forum.chance.randrange(forum.size + 20)
    if forum.chance.random() < 0.3:
        model.delete(key)
        forum.oracle.execute("delete from topic where id = ?", [key])
    else:
        topic = forum.drawn_topic(key) | {"created": forum.value("created")}
        model(**topic).save()
        forum.mirror(forum.Topic, [topic])


def questions_of(forum):
    """The forum's questions, and more for the operators that they seldom reach."""
    yield from forum.questions()
    yield from rewritten_questions(forum)
    Board, Topic, Label = forum.models
    tag, inner = forum.condition(Label, "tag"), forum.on_topics(0, 1, fields=("state", "views"))
    labelled = Topic.find(Topic.board == Board.id, *expressions_of(inner)).join(Label, on=Label.topic == Topic.id)
    each = f"from topic join label on label.topic = topic.id where board = board.id and {sql_of([tag, *inner])}"
    for shape, test in (
        ("exists", exists(labelled.where(tag.test))),
        ("not exists", ~exists(labelled.where(tag.test))),
    ):
        sql = f"select id from board where {shape}(select 1 {each})"
        yield Question(f"{shape} through a link", Board.find(test).select(Board.id).all, sql, False)

    # A topic's score is often another's key, which makes trees and cycles.
    tree = "with recursive r(id) as (select id from topic where score in ({})"
    tree += " union select topic.id from topic join r on score = r.id) select id from r"
    start = forum.on_topics(1, fields=("board", "author"))
    sql = tree.format(f"select id from topic where {sql_of(start)}")
    below = Topic.find(*expressions_of(start)).descendants(Topic.score)
    yield Question("descendants", below.select(Topic.id).all, sql, False)
    yield Question("recursive SQL", lambda: rlj_om.sql(sql, models=forum.models), sql, False)
    top, author = alias(Topic, "top"), forum.value("author")
    size = Topic.find(Topic.id == top.id).descendants(Topic.score).select(func.count()).scalar()
    sizes = f"select id, (select count(*) from ({tree.format('top.id')})) from topic top where author = {author}"
    yield Question("descendants of each", top.find(top.author == author).select(top.id, size).all, sizes, False)


def compare(forum, ask=lambda question: question()):
    for _ in range(ROUNDS):
        for question in questions_of(forum):
            expected, _ = forum.expected(question.sql)
            assert is_same(question, ask(question.ask), expected), question.sql


@pytest.mark.parametrize("any_db", ["search", "valkey-async", "cluster-partitioned"], indirect=True)
def test_with_expired_rows(any_db):
    forum = small_forum(any_db, seed=1)

    def after_an_expiry(question):
        for key in (-1, 1000):  # the first and the last of a board
            forum.Topic(**forum.drawn_topic(key) | {"board": 0}).save(ttl=0.002, force=True)
        time.sleep(0.004)
        return question()

    compare(forum, after_an_expiry)


@pytest.mark.parametrize("any_db", ["search", "redis8-partitioned"], indirect=True)
def test_with_writes_between_the_steps(any_db, monkeypatch):
    forum, receive, writing = small_forum(any_db, seed=2), Snapshot.receive, []

    def receive_then_write(self, request):
        reply = yield from receive(self, request)
        if writing:
            writing.clear()
            write_a_topic(forum)
            writing.append(True)
        return reply

    def disturbed(question):
        writing.append(True)
        try:
            return question()
        finally:
            writing.clear()

    monkeypatch.setattr(Snapshot, "receive", receive_then_write)
    compare(forum, disturbed)


def test_beside_redis_om(search_db):
    forum = small_forum(search_db, seed=3)
    Stock = stock_model(search_db, forum.Topic)
    for number in range(45):
        write_a_topic(forum, Stock if number % 3 else None)
    compare(forum)


@pytest.mark.parametrize("any_db", ["search", "redis8-partitioned"], indirect=True)
def test_a_transaction_sees_its_own_writes(any_db):
    forum = small_forum(any_db, seed=4)
    with pytest.raises(InterruptedError), rlj_om.transaction():
        for _ in range(30):
            write_a_topic(forum)
        compare(forum)
        raise InterruptedError  # its writes are in several partitions, so it could not commit


def commits_of(forum, meanwhile, before=lambda: None, rounds=ROUNDS):
    """Ask each question in a transaction, which must commit just if its answer still holds. Return which did."""
    outcomes = set()
    with ThreadPoolExecutor(1) as elsewhere:
        for question in (question for _ in range(rounds) for question in questions_of(forum)):
            before()
            try:
                with rlj_om.transaction():
                    answer = question.ask()
                    elsewhere.submit(meanwhile).result()
                    forum.Label(id=-1, topic=-1, tag=str(forum.chance.random())).save()  # no question reads it
                has_committed = True
            except rlj_om.ConflictError:
                has_committed = False
            assert has_committed == is_same(question, answer, forum.expected(question.sql)[0]), question.sql
            outcomes.add(has_committed)
    return outcomes


def test_a_commit_fails_just_when_an_answer_has_changed(each_backend):
    forum = small_forum(each_backend, seed=5)
    assert commits_of(forum, lambda: [write_a_topic(forum) for _ in range(4)], rounds=2 * ROUNDS) == {True, False}


def test_so_does_one_whose_rows_expire_before_it(each_backend):
    """On a slow machine they expire before or during the read, and the same must hold."""
    forum, life = small_forum(each_backend, seed=7), 0.04

    def add_short_lived_topics():
        for key in (-1, *range(1000, 1005)):
            forum.Topic(**forum.drawn_topic(key) | {"created": forum.value("created")}).save(ttl=life, force=True)

    commits_of(forum, lambda: time.sleep(life + 0.003), before=add_short_lived_topics)


def test_so_does_one_that_reads_what_redis_om_has_written(search_db):
    forum = small_forum(search_db, seed=8)
    Stock = stock_model(search_db, forum.Topic)
    outcomes = commits_of(
        forum,
        lambda: [write_a_topic(forum) for _ in range(4)],
        before=lambda: [write_a_topic(forum, Stock) for _ in range(2)],
    )
    assert outcomes == {True, False}


def test_lists_with_too_many_combinations_for_spans(each_backend):
    forum = small_forum(each_backend, seed=6)
    Topic = forum.Topic
    states = ["open", "spam", *map(str, range(200))]
    found = Topic.find(col(Topic.state).in_(states), col(Topic.author).in_(range(1, 100)), Topic.created > 9)
    rows = "from topic where state in ('open', 'spam') and author > 0 and created > 9"
    for query, sql in (
        (found.select(func.count()), f"select count(*) {rows}"),
        (found.select(func.max(Topic.created)), f"select max(created) {rows}"),
        (
            found.sort_by(desc(Topic.created)).select(Topic.id).limit(9),
            f"select id {rows} order by created desc, id limit 9",
        ),
    ):
        assert query.all() == forum.expected(sql)[0]


def test_rows_that_tie_past_the_page_stay_in_redis(each_backend):
    forum = Forum(each_backend, topics=1500, boards=8)
    Topic = forum.Topic
    for key, sql in ((Topic.state, "state"), (desc(Topic.state), "state desc"), (Topic.score, "score")):
        page = Topic.find(Topic.views != 1).sort_by(key).select(Topic.id).limit(5)
        with rlj_om.trace() as calls:
            assert page.all() == forum.expected(f"select id from topic where views != 1 order by {sql}, id limit 5")[0]
        assert calls[0].rows_read < 100


def test_a_plan_that_proves_wrong_gives_way(each_backend):
    """The newest topics are read first, since many are old. But none of those is near the end of the index."""
    forum = Forum(each_backend, topics=1500, boards=8)
    Topic = forum.Topic
    page = Topic.find(Topic.created < 100).sort_by(desc(Topic.id)).select(Topic.id).limit(2)
    assert "the primary key, in order" in page.explain()
    with rlj_om.trace() as calls:
        assert page.all() == forum.expected("select id from topic where created < 100 order by id desc limit 2")[0]
        assert list(page.stream()) == page.all()
    assert all(call.rows_read < 500 for call in calls)
