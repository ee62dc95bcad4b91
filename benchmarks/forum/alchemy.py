"""The forum on SQLAlchemy's ORM, with the same indexes and a session for each unit of work."""

from datetime import datetime

from sqlalchemy import BigInteger, ForeignKey, Index, create_engine, exists, func, select, text, update
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from tests.support import forum
from tests.support.forum import LARGE_TENANT, LISTED_BOARDS, SMALL_TENANT


class Base(DeclarativeBase):
    type_annotation_map = {int: BigInteger}
    id: Mapped[int] = mapped_column(primary_key=True)


class Board(Base):
    __tablename__ = "board"
    tenantid: Mapped[int] = mapped_column(index=True)
    name: Mapped[str]


class Member(Base):
    __tablename__ = "member"
    tenantid: Mapped[int] = mapped_column(index=True)
    name: Mapped[str]


class Topic(Base):
    __tablename__ = "topic"
    __table_args__ = tuple(Index("_".join(names), *names) for names in forum.TOPIC_INDEXES)
    tenantid: Mapped[int] = mapped_column(index=True)
    boardid: Mapped[int] = mapped_column(ForeignKey("board.id"), index=True)
    authorid: Mapped[int] = mapped_column(ForeignKey("member.id"), index=True)
    parentid: Mapped[int | None] = mapped_column(ForeignKey("topic.id"), index=True)
    state: Mapped[str]
    made: Mapped[datetime] = mapped_column(index=True)
    score: Mapped[int]
    title: Mapped[str]


class Tagging(Base):
    __tablename__ = "tagging"
    topicid: Mapped[int] = mapped_column(ForeignKey("topic.id"), index=True)
    tag: Mapped[str] = mapped_column(index=True)


class Visit(Base):
    __tablename__ = "visit"
    memberid: Mapped[int] = mapped_column(ForeignKey("member.id"), index=True)
    boardid: Mapped[int] = mapped_column(ForeignKey("board.id"), index=True)
    seen: Mapped[int]


class Queries:
    """The same queries as `forum.Forum` has, under the same names."""

    def newest_of_tenant(self):
        return select(Topic).join(Board).where(Board.tenantid == LARGE_TENANT).order_by(Topic.made.desc()).limit(20)

    def small_report(self):
        start, end = forum.REPORT_DAYS
        totals = select(Topic.state, func.count(), func.sum(Topic.score))
        totals = totals.where(Topic.tenantid == SMALL_TENANT, Topic.made >= start, Topic.made < end)
        return totals.group_by(Topic.state).order_by(Topic.state)

    def two_lists(self):
        topics = select(Topic).where(Topic.boardid.in_(LISTED_BOARDS), Topic.state.in_(forum.STATES[:2]))
        return topics.order_by(Topic.made.desc()).limit(20)

    def unread(self):
        unread = select(func.count()).where(Topic.boardid == Visit.boardid, Topic.id > Visit.seen).scalar_subquery()
        return select(Visit.boardid, unread).where(Visit.memberid == forum.READER).order_by(Visit.boardid)

    def last_of_each_board(self):
        last = select(func.max(Topic.id)).where(Topic.boardid == Board.id).scalar_subquery()
        return select(Board.id, last).where(Board.tenantid == LARGE_TENANT).order_by(Board.id)

    def newest_with_tag(self):
        has_tag = exists().where(Tagging.topicid == Topic.id, Tagging.tag == forum.TAGS[0])
        return select(Topic).where(Topic.boardid == LISTED_BOARDS[0], has_tag).order_by(Topic.made.desc()).limit(20)

    def silent_members(self):
        has_topic = exists().where(Topic.authorid == Member.id)
        return select(Member).where(Member.tenantid == LARGE_TENANT, ~has_topic).order_by(Member.id)

    def thread(self):
        return text(forum.THREAD).bindparams(topic=forum.QUESTION)

    def best_of_each_board(self):
        return text(forum.BEST_OF_EACH_BOARD).bindparams(tenant=LARGE_TENANT)


class Contestant:
    def __init__(self, url):
        self.engine, self.async_engine = create_engine(url), create_async_engine(url)
        self.queries = Queries()
        Base.metadata.create_all(self.engine)

    def add_tenants(self, topic_counts):
        with self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            for name, rows in forum.rows_of_tenants(topic_counts).items():
                with connection.connection.cursor().copy(f"copy {name} ({', '.join(rows[0])}) from stdin") as copy:
                    for row in rows:
                        copy.write_row(list(row.values()))
                connection.exec_driver_sql(f"vacuum analyze {name}")  # which lets it answer from indexes alone

    def write(self, title):
        with Session(self.engine) as session, session.begin():
            session.execute(update(Topic).where(Topic.id == forum.key_of(SMALL_TENANT, 1)).values(title=title))

    def run(self, name):
        with Session(self.engine) as session:
            return session.execute(getattr(self.queries, name)()).all()

    async def arun(self, name):
        async with AsyncSession(self.async_engine) as session:
            return (await session.execute(getattr(self.queries, name)())).all()
