"""Queries that no index serves as they are written, and that SQLite may scan for, still read few rows."""

import sqlite3
from contextlib import nullcontext

import pytest

import rlj_om
from rlj_om import Field, Rollup, col, desc, exists, func
from tests.support.accounts import elsewhere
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


def test_a_page_under_exists_merges_the_ranges_that_it_leads_to(each_backend):
    base = each_backend.base()

    class Member(base, index=True):
        user: int = Field(index=True)
        room: int | None

    class Post(base, index=True):
        id: int = Field(primary_key=True)
        room: int | None
        made: int

        class Meta:
            indexes = [("room", "made")]

    rooms = [0, 1, 2, None]
    Member.add(Member(user=user, room=room) for user, room in [(7, 0), (7, 0), (7, 2), (7, None), (8, 1)])
    Post.add(Post(id=n, room=rooms[n % 4], made=n) for n in range(1200))
    mine = Post.find(exists(Member, Member.room == Post.room, Member.user == 7)).select(Post.id)
    for setting in (nullcontext, rlj_om.transaction):
        with setting(), rlj_om.trace() as calls:
            assert mine.sort_by("-made").offset(1).limit(4).all() == [(1196,), (1194,), (1192,), (1190,)]
        assert calls[0].rows_read <= 200


def test_exclusions_beside_an_equality_use_the_compound_index(each_backend):
    class Task(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        team: int
        state: str | None
        made: int
        size: int = Field(index=True)

        class Meta:
            indexes = [("team", "-state", "made")]

    states = ["new"] * 4 + [None] * 3 + ["open", "held", "done"]
    tasks = [(n, n % 7 // 6, states[n % 10], n // 3, n % 4) for n in range(1200)]
    Task.add(Task(**dict(zip(("id", "team", "state", "made", "size"), task, strict=True))) for task in tasks)
    oracle = sqlite3.connect(":memory:")
    oracle.execute("create table task (id primary key, team, state, made, size)")
    oracle.executemany("insert into task values (?, ?, ?, ?, ?)", tasks)
    mine, many = Task.find(Task.team == 0).select(Task.id), ["new", *map(str, range(300))]
    exclusions = [
        (Task.state != "new", "state != 'new'"),
        (Task.state != None, "state is not null"),
        (col(Task.state).not_in(["new", "open"]), "state not in ('new', 'open')"),
        (col(Task.state).not_in(["new", "open", "held", "done"]), "state not in ('new', 'open', 'held', 'done')"),
        (col(Task.state).not_in(many), "state != 'new'"),
    ]

    def assert_right_and_cheap():
        for test, sql in exclusions:
            found, rows = mine.where(test), f"select id from task where team = 0 and {sql}"
            for query, text in [
                (found.sort_by("-made").offset(2).limit(5), f"{rows} order by made desc, id limit 5 offset 2"),
                (found.where(Task.made > 390).sort_by("id"), f"{rows} and made > 390 order by id"),
            ]:
                with rlj_om.trace() as calls:
                    assert query.all() == oracle.execute(text).fetchall(), text
                assert calls[0].rows_read <= 250, text
                assert list(query.stream()) == oracle.execute(text).fetchall(), text
            assert found.count() == len(oracle.execute(rows).fetchall()), sql
            other_sizes = found.where(col(Task.size).not_in([0, 1]))
            assert other_sizes.count() == len(oracle.execute(f"{rows} and size > 1").fetchall()), sql

    assert_right_and_cheap()
    with rlj_om.trace() as calls:
        count = mine.where(col(Task.state).not_in(["new", "open"]), col(Task.size).not_in([0])).count()
    assert [(count,)] == oracle.execute("select count(*) from task where not team and state < 'i' and size").fetchall()
    assert calls[0].rows_read == 0
    with rlj_om.transaction():
        Task.create(id=2000, team=0, state="late", made=398, size=3)  # a state that the index lacks
        Task.get(1199).update(state="new")
        oracle.execute("insert into task values (2000, 0, 'late', 398, 3)")
        oracle.execute("update task set state = 'new' where id = 1199")
        assert_right_and_cheap()

    newest = mine.where(Task.state != "new").sort_by("-made").limit(1)
    with pytest.raises(rlj_om.ConflictError), rlj_om.transaction():
        newest.all()
        elsewhere(lambda: Task.create(id=2001, team=0, state="urgent", made=900, size=0))
        Task.create(id=2002, team=1, state=None, made=0, size=0)
    oracle.close()


def test_totals_under_exists_come_from_the_indexes(each_backend):
    base = each_backend.base()

    class Appeal(base, index=True):
        cause: int = Field(index=True)
        fund: int | None

    class Gift(base, index=True):
        id: int = Field(primary_key=True)
        fund: int | None = Field(index=True)
        amount: int

        class Meta:
            rollups = [Rollup(by="fund", sum="amount")]

    appeals = [(7, 0), (7, 0), (7, 2), (7, None), (7, 9), (8, 1), (9, None)]
    gifts = [(n, [0, 1, 2, None][n % 4], n % 13) for n in range(2400)]
    Appeal.add(Appeal(cause=cause, fund=fund) for cause, fund in appeals)
    Gift.add(Gift(id=n, fund=fund, amount=amount) for n, fund, amount in gifts)
    oracle = sqlite3.connect(":memory:")
    oracle.executescript("create table appeal (cause, fund); create table gift (id, fund, amount)")
    oracle.executemany("insert into appeal values (?, ?)", appeals)
    oracle.executemany("insert into gift values (?, ?, ?)", gifts)

    for cause in (7, 8, 9, 10):
        given = Gift.find(exists(Appeal, Appeal.fund == Gift.fund, Appeal.cause == cause))
        rows = f"from gift where exists(select 1 from appeal where appeal.fund = gift.fund and cause = {cause})"
        total = given.select(func.sum(Gift.amount))
        by_fund = given.group_by(Gift.fund).select(Gift.fund, func.count()).sort_by("fund")
        expected = [
            oracle.execute(f"select sum(amount) {rows}").fetchall(),
            oracle.execute(f"select fund, count(*) {rows} group by 1 order by 1").fetchall(),
            oracle.execute(f"select count(*) {rows}").fetchone()[0],
        ]
        with rlj_om.trace() as calls:
            assert [total.all(), by_fund.all(), given.count()] == expected
        assert max(call.rows_read for call in calls) <= 300
        with rlj_om.transaction():
            assert [total.all(), by_fund.all(), given.count()] == expected

    of_cause = exists(Appeal, Appeal.fund == Gift.fund, Appeal.cause == 7)
    of_late_fund = exists(Appeal, Appeal.fund == Gift.fund, Appeal.fund > 0)  # which no index serves
    rows = "from gift {} where gift.fund in (select fund from appeal where cause = 7)"
    both = f"{rows.format('')} and fund in (select fund from appeal where fund > 0)"
    joined = Gift.find(of_cause).join(Appeal, on=Appeal.fund == Gift.fund).group_by(Appeal.cause)
    for query, sql in [
        (Gift.find(of_cause, of_late_fund).select(func.sum(Gift.amount)), f"select sum(amount) {both}"),
        (Gift.find(of_cause, of_late_fund).select(func.count()), f"select count(*) {both}"),
        (
            joined.select(Appeal.cause, func.sum(Gift.amount)),
            f"select cause, sum(amount) {rows.format('join appeal using (fund)')} group by 1",
        ),
    ]:
        for setting in (nullcontext, rlj_om.transaction):
            with setting(), rlj_om.trace() as calls:
                assert query.all() == oracle.execute(sql).fetchall(), sql
            assert calls[0].rows_read <= 300, sql
    oracle.close()


def test_a_page_of_groups_by_a_composite_or_unique_key_reads_only_its_own_rows(each_backend):
    base = each_backend.base()

    class Seat(base, index=True):
        course: int
        student: int
        room: int
        desk: int

        class Meta:
            composite_key = ("course", "student")
            unique_together = [("room", "desk")]

    class Essay(base, index=True):
        id: int = Field(primary_key=True)
        course: int
        student: int

        class Meta:
            indexes = [("course", "student")]

    seats = [(course, student, course, -student) for course in (1, 2) for student in range(300)]
    essays = [(n, 1 + n % 3 // 2, n % 250 + 3) for n in range(700)]
    Seat.add(Seat(course=course, student=student, room=room, desk=desk) for course, student, room, desk in seats)
    Essay.add(Essay(id=n, course=course, student=student) for n, course, student in essays)
    oracle = sqlite3.connect(":memory:")
    oracle.executescript("create table seat (course, student, room, desk); create table essay (id, course, student)")
    oracle.executemany("insert into seat values (?, ?, ?, ?)", seats)
    oracle.executemany("insert into essay values (?, ?, ?)", essays)

    on = (Essay.course == Seat.course) & (Essay.student == Seat.student)
    for condition, where, names, is_cheap in [
        (Seat.course == 1, "seat.course = 1", ["student"], True),
        (Seat.course == 1, "seat.course = 1", ["student", "course"], True),
        (Seat.course >= 1, "seat.course >= 1", ["course", "student"], True),
        (Seat.room == 2, "room = 2", ["desk"], True),
        (col(Seat.course) << [1, 2], "seat.course in (1, 2)", ["student"], False),  # two seats in each group
    ]:
        fields, columns = [getattr(Seat, name) for name in names], ", ".join(f"seat.{name}" for name in names)
        for join, word in ((Seat.find(condition).left_join, "left join"), (Seat.find(condition).join, "join")):
            groups = join(Essay, on=on).group_by(*fields).select(*fields, func.count(Essay.id))
            rows = f"from seat {word} essay using (course, student) where {where} group by {columns}"
            sql = f"select {columns}, count(id) {rows} order by {columns} limit 5 offset 2"
            with rlj_om.trace() as calls:
                assert groups.sort_by(fields[0]).offset(2).limit(5).all() == oracle.execute(sql).fetchall(), sql
            if is_cheap and word == "left join":
                assert calls[0].rows_read <= 40, sql
    oracle.close()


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
