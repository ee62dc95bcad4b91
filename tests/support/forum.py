"""A forum whose tenants share tables: its rows, its models, and the queries that its pages make.

Tenant 1 is large and tenant 2 is small. Each tenant's rows depend only on its number and its size, and their keys and
dates are mixed among the other tenants'. So adding tenants changes no answer, and should change no cost.
"""

import random
from datetime import datetime, timedelta

import rlj_om
from rlj_om import Field, exists, func

LARGE_TENANT, SMALL_TENANT = 1, 2
BOARDS_PER_TENANT = 12
SMALL_TENANT_TOPICS = 120
MOST_TENANTS = 1000
STATES = ("open", "answered", "closed", "spam")
TAGS = tuple(f"tag{number}" for number in range(20))
FIRST_DAY = datetime(2026, 1, 1)
REPORT_DAYS = (datetime(2026, 3, 1), datetime(2026, 5, 1))
_THREAD_SIZE = 32  # a tenant's first topics are one thread: a question and 31 replies to it and to each other


def key_of(tenant, number):
    """Return the key of a tenant's row, given its number from 1 among that tenant's rows of its table."""
    return number * MOST_TENANTS + tenant


def rows_of_tenant(tenant, topic_count):
    """Return a tenant's rows as dicts, by the name of their model, with parents before children."""
    chance = random.Random(tenant)
    boards = [key_of(tenant, number) for number in range(1, BOARDS_PER_TENANT + 1)]
    board_weights = [1 / rank for rank in range(1, len(boards) + 1)]
    members = [key_of(tenant, number) for number in range(1, topic_count // 50 + 6)]
    authors = [member for position, member in enumerate(members) if position % 5]
    topics, taggings = [], []
    for number in range(1, topic_count + 1):
        key = key_of(tenant, number)
        topics.append(
            {
                "id": key,
                "tenantid": tenant,
                "boardid": chance.choices(boards, board_weights)[0],
                "authorid": chance.choice(authors),
                "parentid": key_of(tenant, number // 2) if 1 < number <= _THREAD_SIZE else None,
                "state": chance.choices(STATES, (5, 3, 2, 1))[0],
                "made": FIRST_DAY + timedelta(seconds=number * 365 * 86_400 // topic_count),
                "score": chance.randrange(1000),
                "title": f"Topic {number}",
            }
        )
        if chance.random() < 0.2:
            taggings.append({"id": key, "topicid": key, "tag": chance.choices(TAGS, range(len(TAGS), 0, -1))[0]})
    visits = [
        {"id": board, "memberid": members[0], "boardid": board, "seen": key_of(tenant, topic_count * 49 // 50)}
        for board in boards
    ]
    return {
        "Board": [{"id": board, "tenantid": tenant, "name": f"Board {board}"} for board in boards],
        "Member": [{"id": member, "tenantid": tenant, "name": f"Member {member}"} for member in members],
        "Topic": topics,
        "Tagging": taggings,
        "Visit": visits,
    }


def rows_of_tenants(topic_counts):
    """Return the rows of several tenants, given the number of topics of each."""
    tables = {}
    for tenant, topic_count in topic_counts.items():
        for name, rows in rows_of_tenant(tenant, topic_count).items():
            tables.setdefault(name, []).extend(rows)
    return tables


class Forum:
    """The forum's models under one base class. Each of `QUERIES` names a method that returns a query."""

    def __init__(self, base):
        class Board(base, index=True):
            id: int = Field(primary_key=True)
            tenantid: int = Field(index=True)
            name: str

        class Member(base, index=True):
            id: int = Field(primary_key=True)
            tenantid: int = Field(index=True)
            name: str

        class Topic(base, index=True):
            id: int = Field(primary_key=True)
            tenantid: int = Field(index=True)
            boardid: int = Field(foreign_key="Board.id")
            authorid: int = Field(foreign_key="Member.id")
            parentid: int | None = Field(default=None, foreign_key="Topic.id")
            state: str
            made: datetime = Field(index=True)
            score: int
            title: str

            class Meta:
                indexes = TOPIC_INDEXES

        class Tagging(base, index=True):
            id: int = Field(primary_key=True)
            topicid: int = Field(foreign_key="Topic.id")
            tag: str = Field(index=True)

        class Visit(base, index=True):
            id: int = Field(primary_key=True)
            memberid: int = Field(foreign_key="Member.id")
            boardid: int = Field(foreign_key="Board.id")
            seen: int

        self.Board, self.Member, self.Topic, self.Tagging, self.Visit = Board, Member, Topic, Tagging, Visit
        self.models = [Board, Member, Topic, Tagging, Visit]

    def add_tenants(self, topic_counts):
        for name, rows in rows_of_tenants(topic_counts).items():
            model = getattr(self, name)
            for start in range(0, len(rows), 20_000):
                model.add([model(**row) for row in rows[start : start + 20_000]])

    def newest_of_tenant(self):
        Topic, Board = self.Topic, self.Board
        return Topic.find().join(Board).where(Board.tenantid == LARGE_TENANT).sort_by("-made").limit(20).select(Topic)

    def small_report(self):
        Topic, (start, end) = self.Topic, REPORT_DAYS
        topics = Topic.find(Topic.tenantid == SMALL_TENANT, Topic.made >= start, Topic.made < end)
        return topics.group_by(Topic.state).select(Topic.state, func.count(), func.sum(Topic.score)).sort_by("state")

    def two_lists(self):
        Topic = self.Topic
        return Topic.find(Topic.boardid << LISTED_BOARDS, Topic.state << STATES[:2]).sort_by("-made").limit(20)

    def unread(self):
        Topic, Visit = self.Topic, self.Visit
        unread = Topic.find(Topic.boardid == Visit.boardid, Topic.id > Visit.seen).select(func.count()).scalar()
        return Visit.find(Visit.memberid == READER).select(Visit.boardid, unread).sort_by("boardid")

    def last_of_each_board(self):
        Topic, Board = self.Topic, self.Board
        last = Topic.find(Topic.boardid == Board.id).select(func.max(Topic.id)).scalar()
        return Board.find(Board.tenantid == LARGE_TENANT).select(Board.id, last).sort_by("id")

    def newest_with_tag(self):
        Topic, Tagging = self.Topic, self.Tagging
        tagged = Topic.find(Topic.boardid == LISTED_BOARDS[0], exists(Tagging, Tagging.tag == TAGS[0]))
        return tagged.sort_by("-made").limit(20)

    def silent_members(self):
        Member = self.Member
        return Member.find(Member.tenantid == LARGE_TENANT, ~exists(self.Topic)).sort_by("id")

    def thread(self):
        return rlj_om.Statement(THREAD, {"topic": QUESTION}, models=self.models)

    def best_of_each_board(self):
        return rlj_om.Statement(BEST_OF_EACH_BOARD, {"tenant": LARGE_TENANT}, models=self.models)


TOPIC_INDEXES = [("boardid", "id"), ("boardid", "made"), ("boardid", "score"), ("boardid", "state", "made")]
LISTED_BOARDS = [key_of(LARGE_TENANT, number) for number in (2, 3, 5)]
READER = QUESTION = key_of(LARGE_TENANT, 1)

THREAD = """
    with recursive replies(id, title, depth) as (
        select id, title, 1 from topic where parentid = :topic
        union all
        select t.id, t.title, depth + 1 from topic t join replies r on t.parentid = r.id
    )
    select id, title, depth from replies order by id
"""
BEST_OF_EACH_BOARD = """
    select boardid, id, score from (
        select t.boardid, t.id, t.score,
            row_number() over (partition by t.boardid order by t.score desc, t.id desc) as place
        from topic t join board b on b.id = t.boardid where b.tenantid = :tenant
    ) ranked where place <= 3 order by boardid, place
"""
QUERIES = {
    "newest_of_tenant": "A tenant's newest 20, through a join to its 12 boards",
    "small_report": "A small tenant's report, with a date range that has an index",
    "two_lists": "Two IN lists on a compound index, newest 20",
    "unread": "Unread in each board: a correlated count with `id > seen`",
    "last_of_each_board": "The last id in each board",
    "newest_with_tag": "A board's newest 20 with a tag",
    "silent_members": "Parents with no child",
    "thread": "31 descendants, by a recursive CTE",
    "best_of_each_board": "The top 3 of each board, by `row_number()`",
}


def plain(results):
    """Return results as tuples of values, with each model's key in place of the model."""
    rows = [row if hasattr(row, "_fields") else (row,) for row in results]
    return [tuple(getattr(value, "id", value) for value in row) for row in rows]
