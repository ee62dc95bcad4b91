"""The tracker on this library. Each call is a query or a write, which `work` runs with or without asyncio."""

from datetime import timedelta

import rlj_om
from benchmarks.application.data import PAGE
from rlj_om import Field, ForeignKey, JsonModel, Rel, Unique, func, relation


class Base(JsonModel):
    class Meta:
        exclusive = True


class Person(Base):
    id: int = Field(primary_key=True)
    name: str = Field(unique=True)


class Label(Base):
    id: int = Field(primary_key=True)
    name: str = Field(unique=True)


class Issue(Base):
    id: int = Field(primary_key=True)
    assigneeid: int = Field(foreign_key="Person.id")
    score: int
    took: timedelta
    tags: list[str]
    assignee: Rel[Person] = relation()
    labels: Rel[list[Label]] = relation(through="Tagging")

    class Meta:
        indexes = [("-score",)]


class Tagging(Base):
    issueid: int = Field(foreign_key="Issue.id")
    labelid: int = Field(foreign_key="Label.id")

    class Meta:
        composite_key = ("issueid", "labelid")


class Note(Base):
    id: int = Field(primary_key=True)
    issueid: int
    labelid: int

    class Meta:
        foreign_keys = [ForeignKey("issueid", "labelid", to=Tagging)]


class Project(Base):
    id: int = Field(primary_key=True)
    slug: str
    deleted: bool = False

    class Meta:
        unique_together = [Unique("slug", where={"deleted": False})]


class Rate(Base):
    bucket: str = Field(primary_key=True)
    hits: int = 1


class Login(Base):
    id: int = Field(primary_key=True)

    class Meta:
        ttl = 3600


def _ids(rows):
    return sorted(row.id for row in rows)


def _done(_result):
    return None


class Contestant:
    """Each method returns an object, the name of its method to call, its arguments, and what makes the answer."""

    def __init__(self, url):
        rlj_om.connect(url)

    def load(self, name, rows):
        model = globals()[name]
        model.add([model(**row) for row in rows])

    def write(self, number):
        Issue.find(Issue.id == 0).update(tags=[str(number)])

    def run(self, call):
        owner, method, arguments, answer = call
        return answer(getattr(owner, method)(**arguments))

    async def arun(self, call):
        owner, method, arguments, answer = call
        return answer(await getattr(owner, f"a{method}")(**arguments))

    def page(self, cursor):
        query = Issue.find().sort_by("-score")
        return query, "paginate", {"size": PAGE, "cursor": cursor}, lambda page: (_ids(page.items), page.next)

    def hit(self, bucket):
        arguments = {"rows": Rate(bucket=bucket), "update": {"hits": Rate.hits + 1}}
        return Rate, "upsert", arguments, lambda row: row.hits

    def hits(self, buckets):
        arguments = {"rows": [{"bucket": bucket} for bucket in buckets], "update": {"hits": Rate.hits + 1}}
        return Rate, "upsert", arguments, lambda rows: sum(row.hits for row in rows)

    def any(self, person):
        return Issue.find(Issue.assigneeid == person, Issue.labels.any(Label.name == "label 0")), "all", {}, _ids

    def has(self, person):
        return Issue.find(Issue.assignee.has(Person.name == f"person {person}")), "all", {}, _ids

    def join(self, person):
        return Issue.find(Issue.assigneeid == person).join(Issue.labels), "all", {}, len

    def percentiles(self, person):
        values = func.median(Issue.took), func.percentile(Issue.took, 0.75), func.sum(Issue.took)
        return Issue.find(Issue.assigneeid == person).select(*values), "one", {}, tuple

    def append(self, issue):
        return Issue.find(Issue.id == issue), "update", {"tags": func.append(Issue.tags, "seen")}, _done

    def login(self, number):
        return Login, "create", {"id": number}, _done

    def project(self, number):
        return Project, "create", {"id": number, "slug": f"project {number}"}, _done

    def note(self, fields):
        return Note, "create", fields, _done
