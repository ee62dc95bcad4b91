"""`paginate`, its cursors, and `Page`."""

import base64
import gzip
import random
import re
import sqlite3
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv6Address
from typing import Any, NewType

import pytest
from msgspec.structs import replace
from pydantic import SecretStr, TypeAdapter
from typing_extensions import TypeAliasType

import rlj_om
from rlj_om import Field, Page, QueryError, asc, bulk, desc, func, trace, transaction, using
from rlj_om.api.connection import catalog_of
from rlj_om.wire.drivers import run
from tests.support.small_shop import ids
from tests.support.tracker import tracker


def walked(query, size):
    """All the results, by following `next`. Following `previous` from the end must give the same pages."""
    pages = [query.paginate(size)]
    assert pages[0].previous is None
    while pages[-1].next:
        assert re.fullmatch(r"[\w-]+", pages[-1].next, re.ASCII) and len(pages[-1].items) == size
        pages.append(query.paginate(size, pages[-1].next))
    page = pages[-1]
    for earlier in reversed(pages[:-1]):
        page = query.paginate(size, page.previous)
        assert page == earlier
    return [item for page in pages for item in page.items]


def test_drawn_orders(db):
    app = tracker(db)
    Issue, draw = app.Issue, app.draw
    keys = [(getattr(Issue, name), name) for name in ("title", "points", "cost", "took", "assigneeid")]
    keys.append((Issue.points * 2 - Issue.id, "points * 2 - id"))
    for _ in range(8):
        order, words = [], []
        for field, name in draw.sample(keys, draw.randrange(3)):
            direction = draw.choice([asc, desc])
            nulls = draw.choice(["first", "last"])
            order.append(getattr(direction(field), f"nulls_{nulls}")())
            words.append(f"{name} {direction.__name__} nulls {nulls}")
        query = Issue.find(Issue.title != "x").sort_by(*order)
        expected = app.sql(f"select id from Issue where title != 'x' order by {', '.join([*words, 'id'])}")
        assert ids(walked(query, draw.randrange(7, 16))) == expected, words


def test_a_page_in_an_indexs_order_reads_only_its_own_rows(any_db):
    class Task(any_db.base()):
        id: int = Field(primary_key=True)
        state: int
        name: str | None

        class Meta:
            indexes = [("state", "-name"), ("name", "-state")]
            partitions = any_db.partitions

    draw, oracle = random.Random(1), sqlite3.connect(":memory:")
    rows = [(n, draw.randrange(2), draw.choice([None, "", "a", "a\1", "ab"])) for n in range(-5, 25)]
    Task.add([Task(id=key, state=state, name=name) for key, state, name in rows])
    oracle.execute("create table Task (id, state, name)")
    oracle.executemany("insert into Task values (?, ?, ?)", rows)
    for query, clauses in [
        (Task.find(), "order by id"),
        (Task.find(Task.id < 20).sort_by("-id"), "where id < 20 order by id desc"),
        (Task.find(Task.state == 1).sort_by("-name"), "where state = 1 order by name desc, id"),
        (Task.find(Task.name > "").sort_by("name", "-state"), "where name > '' order by name, state desc, id"),
        (Task.find().sort_by("-name", "state", "-id"), "order by name desc, state, id desc"),
    ]:
        assert ids(walked(query, 4)) == [key for (key,) in oracle.execute(f"select id from Task {clauses}")]
        cursor = query.paginate(4).next
        with trace() as calls:
            query.paginate(4, cursor)
        assert calls[0].rows_read <= 5 * any_db.partitions, clauses


def test_every_shape_of_result(each_backend):
    app = tracker(each_backend, issues=14)
    Issue, Label, Tagging = app.Issue, app.Label, app.Tagging
    links = Tagging.find(Tagging.issueid == Issue.id).select(func.count()).scalar()
    for query in [
        Issue.find().sort_by("-points").select(Issue.title),
        Issue.find().sort_by("took").values("title"),
        Issue.find().sort_by("cost").only("title"),
        Issue.find().sort_by(links).include(Issue.labels),
        Issue.find().left_join(Issue.labels).sort_by(Label.name),
        Issue.find().group_by(Issue.assigneeid).select(Issue.assigneeid).sort_by(desc(func.avg(Issue.points))),
        Issue.find().select(Issue.title, Issue.points + 1).distinct().sort_by(Issue.points + 1),
        Tagging.find().sort_by("-labelid"),
    ]:
        assert walked(query, 4) == query.all()


def test_every_kind_of_sort_value(plain_db):
    samples = {
        "number": (float, [-1e300, 0.1, 1 / 3]),
        "big": (int, [-(10**30), 0, 10**30]),
        "exact": (Decimal, ["-0.10", "1E+3", "1000.01"]),
        "text": (str, ["", "a\0,%", "é/+"]),
        "blob": (bytes, [b"", b"\0'", b"\xff"]),
        "moment": (datetime, [datetime(1900, 1, 1), "2020-01-01T00:00:00.000001+05:00", datetime.now(UTC)]),
        "day": (date, [date.min, date(2020, 1, 1), date.max]),
        "clock": (time, [time(0), time(1, 2, 3, 4), time(23)]),
        "span": (timedelta, [timedelta(microseconds=-1), timedelta(0), timedelta(400, 1, 1)]),
        "address": (IPv6Address, ["::", "::1", "ffff::"]),
        "mixed": (Any, [1.5, "a", {"b": 1}]),
        "tags": (list[int], [[1], [2], [3]]),
    }
    annotations = {name: kind for name, (kind, _) in samples.items()}
    Sample = type("Sample", (plain_db.base(),), {"__annotations__": annotations, "__module__": __name__})
    rows = Sample.add([Sample(**{name: values[n] for name, (_, values) in samples.items()}) for n in (2, 1, 0)])
    for name in samples:
        assert [row.pk for row in walked(Sample.find().sort_by(name), 1)] == [row.pk for row in rows[::-1]], name


def test_writes_between_pages_skip_and_repeat_nothing(each_backend):
    class Note(each_backend.base()):
        id: int = Field(primary_key=True)

    Note.add([Note(id=n) for n in (1, 2, 4, 5)])
    first = Note.find().paginate(2)
    with transaction():
        Note.delete(2), Note.create(id=0), Note.create(id=3)
        second = Note.find().paginate(2, first.next)
    assert ids(second.items) == [3, 4]
    Note.delete(5)
    empty = Note.find().paginate(2, second.next)
    assert (empty.items, empty.next) == ([], None)
    assert ids(Note.find().paginate(2, empty.previous).items) == [3, 4]


def test_a_damaged_cursor_or_another_querys_is_refused(plain_db):
    app = tracker(plain_db, issues=9)
    Issue = app.Issue
    query = Issue.find(Issue.id > 0).sort_by("title")
    cursor = query.paginate(2).next
    changed = [cursor[:n] + ("B" if cursor[n] == "A" else "A") + cursor[n + 1 :] for n in range(len(cursor))]
    attempts = [(query, bad) for bad in (*changed, cursor[:-1], cursor + "A", cursor + "\n", "é", 5, b"x")]
    others = (query.sort_by("-title"), Issue.find(Issue.id > 1).sort_by("title"), app.User.find().sort_by("name"))
    for other, bad in [*attempts, *((other, cursor) for other in others)]:
        with pytest.raises(QueryError, match="damaged, or belongs to another"):
            other.paginate(2, bad)
    with using(prefix="another"), pytest.raises(QueryError, match="damaged"):
        query.paginate(2, cursor)
    for mistake in (lambda: query.paginate(0), lambda: query.limit(5).paginate(2)):
        with pytest.raises(QueryError, match="paginate"):
            mistake()


def test_no_cursor_holds_an_excluded_field_or_a_secret(each_backend):
    class Person(each_backend.base()):
        id: int = Field(primary_key=True)
        salary: int = Field(exclude=True, stored=True)
        token: SecretStr

    Person.add([Person(id=n, salary=77700 - n, token=f"hush{9 - n}") for n in range(5)])
    for order in ("salary", "token", Person.salary + 1):
        query = Person.find().sort_by(order)
        assert ids(walked(query, 2)) == [4, 3, 2, 1, 0]
        assert not re.search(rb"776|hush", base64.urlsafe_b64decode(query.paginate(2).next + "=="))
    by_salary = Person.find().group_by(Person.salary)
    assert walked(by_salary, 2) == [(77696 + n,) for n in range(5)]
    assert b"776" not in base64.urlsafe_b64decode(by_salary.paginate(2).next + "==")

    response = TypeAdapter(Page[Person])  # as FastAPI treats a response model
    body = response.dump_python(response.validate_python(query.paginate(1), from_attributes=True), mode="json")
    assert body == {"items": [{"id": 4, "token": "**********"}], "next": query.paginate(1).next, "previous": None}


def people(db):
    class Person(db.base()):
        id: int = Field(primary_key=True)
        salary: int = Field(exclude=True, stored=True)
        token: SecretStr = "a"

    Person.add([Person(id=n, salary=10 * n) for n in range(6)])
    return Person


@pytest.mark.parametrize("salary", [-1, 45, None])
def test_a_hidden_order_goes_on_from_where_its_last_row_was(each_backend, salary):
    Person = people(each_backend)
    query = Person.find().sort_by("salary")
    cursor = query.paginate(2).next
    Person.delete(1) if salary is None else Person.get(1).update(salary=salary)
    assert ids(query.paginate(3, cursor).items) == [2, 3, 4]


def test_an_encrypted_cursor_tells_nothing_and_cannot_be_changed(plain_db):
    Person = people(plain_db)
    query = Person.find(Person.id < 2).sort_by("-token")
    short = query.paginate(1).next
    Person.get(0).update(token="b" * 50)
    assert len(query.paginate(1).next) == len(short)
    changed = [short[:n] + ("B" if short[n] == "A" else "A") + short[n + 1 :] for n in range(0, len(short), 9)]
    for other, bad in [*((query, bad) for bad in (*changed, short[:-1], "é", 5)), (query.sort_by("token"), short)]:
        with pytest.raises(QueryError, match="damaged, or belongs to another"):
            other.paginate(1, bad)


def test_the_key_of_a_table_that_had_none_or_was_made_anew(each_backend):
    Person = people(each_backend)
    query, catalog = Person.find().sort_by("salary"), catalog_of(Person.__table__)
    before, old = query.paginate(2).next, catalog.bound_stores[Person.__table__].record
    stale = vars(catalog).copy()
    assert run(catalog._write_record(replace(old, version=old.version + 1, secret=""), old.version))
    cursor = query.paginate(2).next
    vars(catalog).update(stale)  # as another process would be
    assert cursor != before and ids(query.paginate(2, cursor).items) == [2, 3]


def test_a_reader_cannot_give_an_older_table_its_key_but_migrate_does(database):
    db = database("redis8")
    Person = people(db)
    query, catalog = Person.find().sort_by("salary"), catalog_of(Person.__table__)
    old = run(catalog.bind(Person.__table__)).record
    assert run(catalog._write_record(replace(old, version=old.version + 1, secret=""), old.version))
    db.server.call("ACL", "SETUSER", "reader", "on", ">word", "~*", "+@all", "-@write")
    with rlj_om.connected(db.url.replace("//", "//reader:word@")):
        with pytest.raises(rlj_om.SchemaError, match="no key yet"):
            query.paginate(2)
        with rlj_om.connected(db.url):
            rlj_om.migrate(Person)
        assert ids(walked(query, 2)) == list(range(6))


def test_the_key_is_in_no_report_log_or_backup(each_backend, tmp_path, caplog):
    caplog.set_level("DEBUG")
    Person = people(each_backend)
    query, path = Person.find().sort_by("salary"), tmp_path / "people.rlj"
    with trace() as calls:
        cursor = query.paginate(2).next
        reports = [rlj_om.status(Person), rlj_om.migrate(Person), rlj_om.check(Person), bulk.dump(path, Person)]
    secret = run(catalog_of(Person.__table__).bind(Person.__table__)).record.secret
    assert secret not in repr([reports, calls, query.explain(), caplog.text, gzip.decompress(path.read_bytes())])
    rlj_om.drop(Person)
    bulk.restore(path, Person)
    with pytest.raises(QueryError, match="first page"):
        query.paginate(2, cursor)
    assert ids(walked(query, 2)) == list(range(6))


def test_no_cursor_holds_a_secret_under_another_name(plain_db):
    class Login(plain_db.base()):
        id: int = Field(primary_key=True)
        renamed: NewType("Token", SecretStr)
        aliased: TypeAliasType("Password", SecretStr | None)

    Login.add([Login(id=n, renamed=f"hush{9 - n}", aliased=f"hush{9 - n}") for n in range(3)])
    for name in ("renamed", "aliased"):
        query = Login.find().sort_by(name)
        assert ids(walked(query, 1)) == [2, 1, 0]
        assert b"hush" not in base64.urlsafe_b64decode(query.paginate(1).next + "==")


def test_no_cursor_holds_a_field_that_is_excluded_for_some_values(plain_db):
    class Person(plain_db.base()):
        id: int = Field(primary_key=True)
        salary: int = Field(default=0, exclude_if=lambda salary: salary == 0)

    Person.add([Person(id=n, salary=77700 - n) for n in range(3)])
    query = Person.find().sort_by("salary")
    assert ids(walked(query, 1)) == [2, 1, 0]
    assert b"776" not in base64.urlsafe_b64decode(query.paginate(1).next + "==")
    assert rlj_om.describe(Person).fields["salary"].secret


def test_only_a_moment_that_bounds_a_range_may_change_between_pages(plain_db):
    class Visit(plain_db.base()):
        id: int = Field(primary_key=True)
        room: int
        at: datetime

    start, day = datetime(2020, 1, 1, tzinfo=UTC), timedelta(days=1)
    Visit.add([Visit(id=n, room=n % 3, at=start + n // 2 * day) for n in range(8)])
    cursor = Visit.find(Visit.at >= start).paginate(3).next
    assert ids(Visit.find(Visit.at >= start + day).paginate(3, cursor).items) == [3, 4, 5]
    for query_at in [
        lambda moment: Visit.find().sort_by(Visit.at - moment),
        lambda moment: Visit.find(Visit.at >= moment).select(Visit.id).sort_by(Visit.at - moment),
        lambda moment: Visit.find(Visit.at == moment),
        lambda moment: Visit.find(Visit.at << [moment]),
        lambda moment: Visit.find(Visit.at >= moment).group_by(Visit.room).sort_by(func.count()),
    ]:
        assert walked(query_at(start), 1) == query_at(start).all()
        with pytest.raises(QueryError, match="belongs to another"):
            query_at(start + day).paginate(1, query_at(start).paginate(1).next)
    low, high = (Visit.find().group_by(Visit.room).sort_by(func.percentile(Visit.id, share)) for share in (0.1, 0.9))
    with pytest.raises(QueryError, match="belongs to another"):
        high.paginate(1, low.paginate(1).next)
