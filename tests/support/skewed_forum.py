"""A forum whose tenants differ greatly in size, beside the same rows and indexes in SQLite, and drawn queries of it."""

import operator
import sqlite3
from collections import namedtuple
from functools import reduce
from random import Random

from rlj_om import Field, alias, col, desc, exists, func

TENANTS, TAGS = 8, 12
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
STATES = ["open"] * 12 + ["closed"] * 6 + ["held", "spam"]
SCHEMA = """
    create table board (id integer primary key, tenant int, kind int, seen int);
    create table topic (id integer primary key, board int, author int, state text, created int, score int, views int);
    create table label (id integer primary key, topic int, tag text);
    create index board_tenant on board (tenant);
    create index topic_board on topic (board);
    create index topic_author on topic (author);
    create index topic_state on topic (state);
    create index topic_created on topic (created);
    create index topic_score on topic (score);
    create index topic_board_id on topic (board, id);
    create index topic_board_created on topic (board, created);
    create index topic_state_author_created on topic (state, author, created);
    create index label_topic on label (topic);
    create index label_tag on label (tag);
"""

Question = namedtuple("Question", "shape ask sql is_ordered")  # `ask` gives the rows through the Python API
Condition = namedtuple("Condition", "test sql")


def declare(db):
    base = db.base()

    class Board(base, index=True):
        id: int = Field(primary_key=True)
        tenant: int = Field(index=True)
        kind: int
        seen: int | None

        class Meta:
            partitions = db.partitions

    class Topic(base, index=True):
        id: int = Field(primary_key=True)
        board: int = Field(foreign_key="Board.id")
        author: int = Field(index=True)
        state: str = Field(index=True)
        created: int = Field(index=True)
        score: int | None = Field(index=True)
        views: int

        class Meta:
            partitions = db.partitions
            partition_by = "board"
            indexes = [("board", "id"), ("board", "created"), ("state", "author", "created")]

    class Label(base, index=True):
        id: int = Field(primary_key=True)
        topic: int
        tag: str = Field(index=True)

        class Meta:
            indexes = [("topic", "id")]

    return Board, Topic, Label


def sql_of(conditions):
    return " and ".join(condition.sql for condition in conditions) or "1"


def expressions_of(conditions):
    return [condition.test for condition in conditions]


class Forum:
    """The tables, their copy in SQLite, and the questions."""

    def __init__(self, db, topics, boards, seed=1):
        self.chance, self.size, self.boards = Random(seed), topics, boards
        self.models = self.Board, self.Topic, self.Label = declare(db)
        self.oracle = sqlite3.connect(":memory:", check_same_thread=False)
        self.oracle.executescript(SCHEMA)
        chance = self.chance
        seen = [None, topics // 2, *range(topics - 30, topics, 3)]
        self.add(
            self.Board,
            [
                {"id": key, "tenant": key * TENANTS // boards, "kind": key % 5, "seen": chance.choice(seen)}
                for key in range(boards)
            ],
        )
        self.add(self.Topic, [self.drawn_topic(key) for key in range(topics)])
        labelled = [chance.randrange(topics) for _ in range(topics // 2)]
        self.add(
            self.Label, [{"id": n, "topic": key, "tag": f"t{self.skewed(TAGS)}"} for n, key in enumerate(labelled)]
        )
        self.oracle.execute("analyze")

    def skewed(self, count):
        """A number below `count`. The low ones are much the most common."""
        return int(count * self.chance.random() ** 4)

    def drawn_topic(self, key):
        chance = self.chance
        return {
            "id": key,
            "board": self.skewed(self.boards - 3),  # the last boards stay empty
            "author": self.skewed(40),
            "state": chance.choice(STATES),
            "created": (key + chance.randrange(40)) // 2,
            "score": None if chance.random() < 0.1 else self.skewed(200),
            "views": chance.randrange(100),
        }

    def add(self, model, rows):
        model.add([model(**row) for row in rows])
        self.mirror(model, rows)

    def mirror(self, model, rows):
        """Store the rows in SQLite alone."""
        places = ", ".join(f":{name}" for name in rows[0])
        self.oracle.executemany(f"replace into {model.__name__.lower()} values ({places})", rows)

    def expected(self, sql):
        """SQLite's rows, and the steps that it took to find them."""
        steps = []
        self.oracle.set_progress_handler(lambda: steps.append(None), 10)
        rows = self.oracle.execute(sql).fetchall()
        self.oracle.set_progress_handler(None, 0)
        return rows, 10 * len(steps)

    # Conditions

    def value(self, field):
        chance = self.chance
        if field == "state":
            return chance.choice(sorted(set(STATES)))
        if field == "tag":
            return f"t{chance.randrange(TAGS)}"
        ends = {"board": self.boards, "author": 40, "created": self.size // 2, "score": 200, "id": self.size}
        end = (ends | {"views": 100, "tenant": TENANTS, "kind": 5})[field]
        return chance.choice([self.skewed(end), chance.randrange(end), end - 1 - self.skewed(end)])

    def condition(self, model, field, form=None):
        column, name = getattr(model, field), f"{model.__name__.lower()}.{field}"
        is_ranged = field in ("created", "score", "views", "id")
        form = form or self.chance.choice(list(COMPARISONS) if is_ranged else ["=", "=", "in"])
        if form == "in":
            values = [self.value(field) for _ in range(self.chance.randint(2, 6))]
            return Condition(col(column).in_(values), f"{name} in ({', '.join(map(repr, values))})")
        value = self.value(field)
        return Condition(COMPARISONS.get(form, operator.eq)(column, value), f"{name} {form} {value!r}")

    def on_topics(self, *counts, fields=("board", "author", "state", "created", "score", "views")):
        return [self.condition(self.Topic, field) for field in self.chance.sample(fields, self.chance.choice(counts))]

    def on_boards(self):
        fields = self.chance.choice([["tenant"], ["tenant"], ["tenant"], ["tenant", "kind"], ["kind"], []])
        return [self.condition(self.Board, field) for field in fields]

    def either(self):
        first, second = self.on_topics(2, fields=("board", "author", "state", "created", "score"))
        return Condition(first.test | second.test, f"({first.sql} or {second.sql})")

    def page(self, query, fields=("created", "created", "id", "score")):
        """The query's first topics in a drawn order, and the same in SQL."""
        field, descending, limit = (
            self.chance.choice(fields),
            self.chance.random() < 0.7,
            self.chance.choice([1, 5, 20]),
        )
        column, offset = getattr(self.Topic, field), self.chance.choice([0, 0, 0, 7])
        query = query.sort_by(desc(column) if descending else column, self.Topic.id).offset(offset).limit(limit)
        return query, f"order by topic.{field} {'desc' * descending}, topic.id limit {limit} offset {offset}"

    # Questions

    def questions(self):
        """One question of each shape."""
        yield from self.of_one_table()
        yield from self.of_joins()
        yield from self.for_each_board()
        yield from self.of_longer_chains()

    def of_one_table(self):
        Topic = self.Topic
        lists = [self.condition(Topic, "state", "in"), self.condition(Topic, "author", "in")]
        filters = {
            "filter": self.on_topics(1, 2, 2, 3),
            "or": [self.either(), *self.on_topics(0, 0, 1)],
            "lists": lists,
        }
        for name, conditions in filters.items():
            found, rows = Topic.find(*expressions_of(conditions)), f"from topic where {sql_of(conditions)}"
            yield Question(name, found.select(Topic.id, Topic.views).all, f"select id, views {rows}", False)
            yield Question(f"count of {name}", lambda q=found: [(q.count(),)], f"select count(*) {rows}", True)
            page, order = self.page(found.select(Topic.id, Topic.views))
            yield Question(f"page of {name}", page.all, f"select id, views {rows} {order}", True)
            yield self.about_ends(name, found, rows)

    def about_ends(self, name, found, rows):
        """A least or greatest value of some topics: alone or with their count, in all or for each board."""
        Topic, chance = self.Topic, self.chance
        name_of_end, field = chance.choice(["min", "max"]), chance.choice(["created", "id", "score"])
        selected = {f"{name_of_end}({field})": getattr(func, name_of_end)(getattr(Topic, field))}
        shape, group = f"end of {name}", ""
        if chance.random() < 0.3:
            shape, selected = f"{shape} with a count", selected | {"count(*)": func.count()}
        if chance.random() < 0.3:
            shape, selected = f"{shape} by board", selected | {"board": Topic.board}
            found, group = found.group_by(Topic.board), "group by board"
        return Question(
            shape, found.select(*selected.values()).all, f"select {', '.join(selected)} {rows} {group}", False
        )

    def about_a_page_of_boards(self):
        """Aggregates of the topics of the first few boards, in the order of one of the boards' own fields."""
        Board, Topic, chance, outer = self.Board, self.Topic, self.chance, self.on_boards()
        choices = {
            "count(topic.id)": func.count(Topic.id),
            "max(created)": func.max(Topic.created),
            "min(topic.id)": func.min(Topic.id),
            "sum(case state when 'open' then views end)": func.sum(func.case((Topic.state == "open", Topic.views))),
        }
        names, field = chance.sample(list(choices), chance.randint(1, 2)), chance.choice(["tenant", "tenant", "seen"])
        boards, limit, offset = Board.find(*expressions_of(outer)), chance.choice([1, 5]), chance.choice([0, 0, 2])
        joined, word = chance.choice([(boards.left_join(Topic), "left join")] * 2 + [(boards.join(Topic), "join")])
        groups = joined.group_by(Board.id).select(Board.id, *map(choices.get, names))
        page = groups.sort_by(desc(getattr(Board, field))).offset(offset).limit(limit)
        rows = f"from board {word} topic on topic.board = board.id where {sql_of(outer)} group by board.id"
        sql = (
            f"select board.id, {', '.join(names)} {rows} order by {field} desc, board.id limit {limit} offset {offset}"
        )
        return Question("page of boards with aggregates", page.all, sql, True)

    def of_joins(self):
        Board, Topic, Label = self.models
        conditions = self.on_boards() + self.on_topics(0, 1, 1, fields=("author", "state", "created", "score", "views"))
        joined = Board.find().join(Topic).where(*expressions_of(conditions))
        rows = f"from board join topic on topic.board = board.id where {sql_of(conditions)}"
        page, order = self.page(joined.select(Board.kind, Topic.id))
        yield Question("page of a join", page.all, f"select board.kind, topic.id {rows} {order}", True)
        report = joined.group_by(Board.id).select(Board.id, func.count(), func.sum(Topic.views))
        yield Question("report", report.all, f"select board.id, count(*), sum(views) {rows} group by board.id", False)
        yield self.about_a_page_of_boards()
        page = joined.select(Board.id, Topic.id).sort_by(Board.id, desc(Topic.id)).limit(5)
        order = "order by board.id, topic.id desc limit 5"
        yield Question("page by parent", page.all, f"select board.id, topic.id {rows} {order}", True)

        conditions = [self.condition(Label, "tag"), *self.on_topics(1, fields=("board", "board", "author", "created"))]
        labelled = Topic.find().join(Label, on=Label.topic == Topic.id).where(*expressions_of(conditions))
        page, order = self.page(labelled.select(Topic.id, Topic.views))
        rows = f"from topic join label on label.topic = topic.id where {sql_of(conditions)}"
        yield Question("page with a tag", page.all, f"select topic.id, views {rows} {order}", True)
        tag, own = conditions
        has_tag = exists(Label.find(Label.topic == Topic.id, tag.test))
        page, order = self.page(Topic.find(own.test, has_tag).select(Topic.id, Topic.views))
        rows = f"from topic where {own.sql} and exists(select 1 from label where topic = topic.id and {tag.sql})"
        yield Question("page where a tag exists", page.all, f"select id, views {rows} {order}", True)

        limit = self.chance.choice([1, 3, 8])
        every = Topic.find().join(Label, on=Label.id >= 0).select(Topic.id, Label.id).sort_by(Topic.id, Label.id)
        sql = f"select topic.id, label.id from topic cross join label where topic.id < {limit} and label.id < {limit}"
        yield Question("page of a product", every.limit(limit).all, f"{sql} order by 1, 2 limit {limit}", True)

    def for_each_board(self):
        Board, Topic, _ = self.models
        chance, outer = self.chance, self.on_boards()
        inner = [Condition(Topic.board == Board.id, "topic.board = board.id")]
        if chance.random() < 0.6:
            form = chance.choice([">", ">", ">=", "<"])
            inner.append(Condition(COMPARISONS[form](Topic.id, Board.seen), f"topic.id {form} board.seen"))
        inner += self.on_topics(0, 0, 1, fields=("state", "created", "views"))
        boards, topics = Board.find(*expressions_of(outer)), Topic.find(*expressions_of(inner))
        rows, each = f"from board where {sql_of(outer)}", f"from topic where {sql_of(inner)}"

        field = chance.choice(["id", "created"])
        column = getattr(Topic, field)
        for shape, subquery, sql in (
            ("count", topics.select(func.count()), f"select count(*) {each}"),
            ("sum", topics.select(func.sum(Topic.views)), f"select sum(views) {each}"),
            ("last", topics.select(func.max(column)), f"select max(topic.{field}) {each}"),
            ("first", topics.select(func.min(column)), f"select min(topic.{field}) {each}"),
            (
                "newest",
                topics.sort_by(desc(column)).select(Topic.views),
                f"select views {each} order by topic.{field} desc, topic.id limit 1",
            ),
        ):
            query = boards.select(Board.id, subquery.scalar())
            yield Question(f"{shape} for each", query.all, f"select id, ({sql}) {rows}", False)
        for shape, test in (("exists", exists(topics)), ("not exists", ~exists(topics))):
            query = boards.where(test).select(Board.id, Board.kind)
            yield Question(shape, query.all, f"select id, kind {rows} and {shape}(select 1 {each})", False)
        joined = boards.left_join(Topic, on=reduce(operator.and_, expressions_of(inner)))
        sql = f"select board.id, topic.id from board left join topic on {sql_of(inner)} where {sql_of(outer)}"
        yield Question("left join with bounds", joined.select(Board.id, Topic.id).all, sql, False)

    def of_longer_chains(self):
        Board, Topic, Label = self.models
        tag, outer, inner = self.condition(Label, "tag"), self.on_boards(), self.on_topics(0, 1)
        conditions = [*outer, *inner, *self.chance.choice([[], [tag]])]
        joined = Label.find().join(Topic, on=Label.topic == Topic.id).join(Board).where(*expressions_of(conditions))
        rows = "from label join topic on label.topic = topic.id join board on topic.board = board.id"
        rows += f" where {sql_of(conditions)}"
        yield Question("three tables", joined.select(Label.id, Board.kind).all, f"select label.id, kind {rows}", False)
        page, order = self.page(joined.select(Topic.id, Board.kind), fields=("created", "id"))
        yield Question("page of three tables", page.all, f"select topic.id, kind {rows} {order}", True)

        boards = Board.find(*expressions_of(outer))
        listed = Topic.find(col(Topic.board).in_(boards.select(Board.id)), *expressions_of(inner))
        page, order = self.page(listed.select(Topic.id, Topic.views))
        rows = f"from topic where board in (select id from board where {sql_of(outer)}) and {sql_of(inner)}"
        yield Question("page of a listed subquery", page.all, f"select id, views {rows} {order}", True)
        newest = boards.join(Topic).where(*expressions_of(inner)).select(func.max(Topic.created))
        rows = f"from board join topic on topic.board = board.id where {sql_of(outer + inner)}"
        yield Question("end of a join", newest.all, f"select max(created) {rows}", True)

        Earlier, own = alias(Topic, "earlier"), [self.condition(Topic, "author"), self.condition(Topic, "state", "=")]
        before = Earlier.find(Earlier.board == Topic.board, Earlier.created < Topic.created)
        previous = before.sort_by(desc(Earlier.created)).select(Earlier.id).scalar()
        page, order = self.page(Topic.find(*expressions_of(own)).select(Topic.id, previous), fields=("created",))
        sql = "select e.id from topic e where e.board = topic.board and e.created < topic.created"
        sql = f"select id, ({sql} order by e.created desc, e.id limit 1) from topic where {sql_of(own)} {order}"
        yield Question("previous row", page.all, sql, True)

        unlabelled = Topic.find(*expressions_of(inner), ~exists(Label.find(Label.topic == Topic.id)))
        page, order = self.page(unlabelled.select(Topic.id, Topic.views))
        rows = f"from topic where {sql_of(inner)} and not exists(select 1 from label where topic = topic.id)"
        yield Question("page with no child", page.all, f"select id, views {rows} {order}", True)


def is_same(question, answer, expected):
    answer = list(map(tuple, answer))
    return answer == expected if question.is_ordered else sorted(answer, key=repr) == sorted(expected, key=repr)
