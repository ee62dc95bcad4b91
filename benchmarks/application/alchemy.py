"""The tracker on SQLAlchemy's ORM, with a session for each call. Each call is a statement and what makes its answer."""

from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy import func, select
from sqlalchemy.dialects.postgresql import ARRAY, insert
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship

from benchmarks.application.data import PAGE


class Base(DeclarativeBase):
    pass


class Person(Base):
    __tablename__ = "person"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)


class Label(Base):
    __tablename__ = "label"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)


class Issue(Base):
    __tablename__ = "issue"
    id: Mapped[int] = mapped_column(primary_key=True)
    assigneeid: Mapped[int] = mapped_column(sa.ForeignKey("person.id"), index=True)
    score: Mapped[int]
    took: Mapped[timedelta]
    tags: Mapped[list[str]] = mapped_column(ARRAY(sa.Text))
    assignee: Mapped[Person] = relationship()
    labels: Mapped[list[Label]] = relationship(secondary="tagging")
    __table_args__ = (sa.Index("by_score", sa.text("score desc"), "id"),)


class Tagging(Base):
    __tablename__ = "tagging"
    issueid: Mapped[int] = mapped_column(sa.ForeignKey("issue.id"), primary_key=True)
    labelid: Mapped[int] = mapped_column(sa.ForeignKey("label.id"), primary_key=True, index=True)


class Note(Base):
    __tablename__ = "note"
    id: Mapped[int] = mapped_column(primary_key=True)
    issueid: Mapped[int]
    labelid: Mapped[int]
    __table_args__ = (
        sa.ForeignKeyConstraint(["issueid", "labelid"], ["tagging.issueid", "tagging.labelid"]),
        sa.Index("by_tagging", "issueid", "labelid"),
    )


class Project(Base):
    __tablename__ = "project"
    id: Mapped[int] = mapped_column(primary_key=True)
    slug: Mapped[str]
    deleted: Mapped[bool] = mapped_column(default=False)
    __table_args__ = (sa.Index("live", "slug", unique=True, postgresql_where=sa.text("not deleted")),)


class Rate(Base):
    __tablename__ = "rate"
    bucket: Mapped[str] = mapped_column(primary_key=True)
    hits: Mapped[int] = mapped_column(default=1)


class Login(Base):
    __tablename__ = "login"
    id: Mapped[int] = mapped_column(primary_key=True)
    expires = mapped_column(sa.DateTime, index=True, server_default=sa.text("now() + interval '1 hour'"))


def _ids(result):
    return sorted(row.id for row in result.scalars())


def _done(_result):
    return None


def _page(result):
    rows = result.scalars().all()[:PAGE]
    return sorted(row.id for row in rows), (rows[-1].score, rows[-1].id)


def _upsert():
    return insert(Rate).on_conflict_do_update(index_elements=["bucket"], set_={"hits": Rate.hits + 1}).returning(Rate)


class Contestant:
    """Each method returns a statement, its parameters, and what makes the answer."""

    def __init__(self, url):
        # One statement needs no BEGIN and COMMIT, which would be two more round trips.
        options = {"isolation_level": "AUTOCOMMIT"}
        self.engine, self.async_engine = sa.create_engine(url, **options), create_async_engine(url, **options)
        Base.metadata.create_all(self.engine)

    def load(self, name, rows):
        self.run((insert(globals()[name]), rows, _done))
        self.run((sa.text("vacuum analyze"), None, _done))

    def write(self, number):
        self.run((sa.update(Issue).where(Issue.id == 0).values(tags=[str(number)]), None, _done))

    def run(self, call):
        statement, parameters, answer = call
        with Session(self.engine) as session:
            return answer(session.execute(statement, parameters))

    async def arun(self, call):
        statement, parameters, answer = call
        async with AsyncSession(self.async_engine) as session:
            return answer(await session.execute(statement, parameters))

    def page(self, cursor):
        query = select(Issue).order_by(Issue.score.desc(), Issue.id).limit(PAGE + 1)
        if cursor:
            score, key = cursor
            query = query.where(Issue.score <= score, (Issue.score < score) | (Issue.id > key))
        return query, None, _page

    def hit(self, bucket):
        return _upsert().values(bucket=bucket), None, lambda result: result.scalar_one().hits

    def hits(self, buckets):
        rows = [{"bucket": bucket} for bucket in buckets]
        return _upsert(), rows, lambda result: sum(row.hits for row in result.scalars())

    def any(self, person):
        return select(Issue).where(Issue.assigneeid == person, Issue.labels.any(Label.name == "label 0")), None, _ids

    def has(self, person):
        return select(Issue).where(Issue.assignee.has(Person.name == f"person {person}")), None, _ids

    def join(self, person):
        query = select(Issue, Label).join(Issue.labels).where(Issue.assigneeid == person)
        return query, None, lambda result: len(result.all())

    def percentiles(self, person):
        values = [func.percentile_cont(fraction).within_group(Issue.took) for fraction in (0.5, 0.75)]
        query = select(*values, func.sum(Issue.took)).where(Issue.assigneeid == person)
        return query, None, lambda result: tuple(result.one())

    def append(self, issue):
        return sa.update(Issue).where(Issue.id == issue).values(tags=func.array_append(Issue.tags, "seen")), None, _done

    def login(self, number):
        return insert(Login).values(id=number), None, _done

    def project(self, number):
        return insert(Project).values(id=number, slug=f"project {number}"), None, _done

    def note(self, fields):
        return insert(Note).values(**fields), None, _done
