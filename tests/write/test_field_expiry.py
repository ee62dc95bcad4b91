"""A HashModel's field can expire by itself, and then reads as its default."""

import asyncio
import re
import time
from decimal import Decimal
from typing import Optional

import pytest
import redis_om

import rlj_om
from rlj_om import (
    ConflictError,
    Field,
    HashModel,
    JsonModel,
    QueryError,
    Rel,
    Rollup,
    SchemaError,
    bulk,
    func,
    relation,
)
from rlj_om.schema.records.document import Doc
from rlj_om.write.origins import origin_of
from tests.support.hash_models import base, stock_twin

MOMENT = 0.01  # seconds


def sessions(db):
    Base = base(db)

    class User(Base):
        id: int = Field(primary_key=True)
        sessions: Rel[list["Session"]] = relation()

    class Session(Base):
        userid: int = Field(foreign_key="User.id")
        token: str = Field(expire=60, max_length=40)
        credit: Decimal = Decimal(0)
        note: str | None = None

    User(id=1).save()
    return User, Session


def lapse(row, *names):
    for name in names:
        assert row.expire_field(name, MOMENT) == 1
    while any(row.field_ttl(name) != -2 for name in names):
        time.sleep(MOMENT)


def test_a_field_that_is_read_in_its_last_millisecond_still_has_its_deadline(search_db):
    """Without it, a dump or a conversion at that moment would keep the field for ever."""
    _, Session = sessions(search_db)
    for _ in range(20):
        Session(pk="a", userid=1, token="t", note="brief").save(force=True).expire_field("note", MOMENT)
        while (row := Session.get("a")).note:
            assert "note" in Doc(origin_of(row)).field_deadlines


def test_an_expired_field_reads_as_its_default_everywhere(any_db):
    User, Session = sessions(any_db)
    tricky = 'a\\","token":{[x,'
    old = Session(pk="a", userid=1, token=tricky, credit="19.90", note=tricky).save()
    Session(pk="b", userid=1, token="kept", credit=1).save()
    lapse(old, "token", "credit")

    bare = Session(pk="a", userid=1, note=tricky)
    assert Session.get("a") == Session.find(Session.token == None).one() == bare
    assert Session.find(Session.token == tricky).count() == 0
    assert [s.token for s in User.find().include(User.sessions.sort_by("pk")).one().sessions] == [None, "kept"]
    assert User.find().join(Session).select(func.sum(Session.credit)).one() == (1,)
    assert rlj_om.check(User, Session) == rlj_om.migrate(User, Session) == []
    with pytest.raises(ConflictError, match="token"):  # it would bring the value back
        old.save()
    assert old.expire_field("token", 60) == old.persist_field("token") == -2
    old.update(note="later")
    Session.get("a").save()
    assert (Session.get("a").token, old.field_ttl("token")) == (None, -2)
    Session.get("a").update(token="new")
    assert (Session.get("a").token, 55 < old.field_ttl("token") <= 60) == ("new", True)


def test_every_write_keeps_the_deadlines(each_backend):
    _, Session = sessions(each_backend)
    [row] = Session.add([Session(pk="a", userid=1, token="t", note="n")])
    assert (55 < row.field_ttl("token") <= 60, row.field_ttl("note"), row.field_ttl("absent")) == (True, -1, -2)
    row.save(field_expirations={"token": 500, "note": 200}, ttl=900)
    for write in (
        row.save,
        lambda: row.update(token="u"),
        lambda: Session.find().update(credit=Session.credit + 1),
        Session(pk="a", userid=1, token="v", note="m").save,
        lambda: row.expire(900),
        lambda: rlj_om.rewrite(Session, lambda values: values | {"note": "rewritten"}),
    ):
        write()
        assert (490 < row.field_ttl("token") <= 500, 190 < row.field_ttl("note") <= 200, row.ttl() > 800) == (1, 1, 1)
    row.persist()
    assert (row.persist_field("note"), row.persist_field("note"), row.field_ttl("token") > 490) == (1, -1, True)


def test_a_row_that_is_replaced_unread_keeps_them(each_backend):
    class Note(base(each_backend)):
        text: str | None = None

    Note(pk="a", text="x").save(field_expirations={"text": 100})
    assert Note(pk="a", text="y").save().field_ttl("text") > 90
    assert Note(pk="a").save().field_ttl("text") == -2
    assert Note(pk="a", text="z").save().field_ttl("text") == -1


def test_conditions_and_answers_are_those_of_redis(each_backend):
    _, Session = sessions(each_backend)
    row = Session(userid=1, note="n").save()
    asked = [(50, "xx"), (50, "gt"), (50, "nx"), (90, "nx"), (90, "lt"), (20, "gt"), (90, "gt"), (70, "lt"), (80, "xx")]
    assert [row.expire_field("note", seconds, **{how: True}) for seconds, how in asked] == [0, 0, 1, 0, 0, 0, 1, 1, 1]

    async def others():
        return await row.afield_ttl("note") > 70, await row.apersist_field("note"), await row.aexpire_field("note", 0)

    assert (asyncio.run(others()), Session.get(row.pk).note) == ((True, 1, 2), None)
    row.delete()
    assert row.expire_field("note", 5) == row.field_ttl("note") == -2


@pytest.mark.parametrize("read", [lambda model: model.get("a"), lambda model: model.find(model.token == None).count()])
def test_a_transaction_notices_that_a_field_has_gone(each_backend, read):
    User, Session = sessions(each_backend)
    with rlj_om.transaction():
        row = Session(pk="a", userid=1, token="t").save()
        assert (row.expire_field("token", 30), 25 < row.field_ttl("token") <= 30) == (1, True)
    while True:
        row.save(force=True, field_expirations={"token": 0.2})
        try:
            with rlj_om.transaction():
                read(Session)
                User(id=2).save()
                time.sleep(0.25)
        except ConflictError:
            break
        User.delete(2)  # on a slow machine it had gone before the read
    assert User.find().count() == 1


@pytest.mark.parametrize(
    ("model", "options", "meta", "reason"),
    [
        (JsonModel, {}, {}, "only the fields of a HashModel"),
        (rlj_om.EmbeddedJsonModel, {}, {}, "only the fields of a HashModel"),
        (HashModel, {"index": True}, {}, "an index"),
        (HashModel, {"unique": True}, {}, "an index"),
        (HashModel, {}, {"rollups": [Rollup(by="code")]}, "an index"),
        (HashModel, {"default_factory": time.ctime}, {}, "constant"),
        (HashModel, {"expire": 0}, {}, "above 0"),
    ],
)
def test_a_declaration_that_could_not_be_kept_is_refused(model, options, meta, reason):
    with pytest.raises(SchemaError, match=reason):

        class Wrong(model):
            code: str = Field(**{"expire": 5, **options})
            Meta = type("Meta", (), meta)


def test_a_field_that_the_row_needs_or_an_index_reads_cannot_expire(each_backend):
    Base = base(each_backend)

    class Note(Base):
        title: str
        text: str | None = None

    row = Note(pk="a", title="t", text="x").save(field_expirations={"text": 100})
    for call in (lambda: row.expire_field("title", 5), lambda: row.save(field_expirations={"title": 5})):
        with pytest.raises(QueryError, match=r"Note\.title cannot expire.*default"):
            call()

    class Note(Base):
        title: str
        text: str | None = Field(default=None, index=True)

    with pytest.raises(SchemaError, match="indexed, so it cannot expire"):
        rlj_om.migrate(Note)
    row.persist_field("text")
    rlj_om.migrate(Note)
    with pytest.raises(SchemaError, match="indexed, so it cannot expire"):  # from a program that lacks the index
        row.expire_field("text", 5)
    assert Note.find(Note.text == "x").one().field_ttl("text") == -1


def test_deadlines_outlast_a_rename_a_conversion_and_a_restore(search_db, tmp_path):
    Base = base(search_db)

    class Note(Base):
        text: str | None = None

    Note(pk="a", text="x").save(field_expirations={"text": 100})
    for backend in ("buckets", "search"):
        lapse(Note(pk="b", text="y").save(), "text")
        rlj_om.convert(backend, Note)
        bulk.dump(tmp_path / backend, Note)
        rlj_om.drop(Note)
        bulk.restore(tmp_path / backend, Note)
        assert [(note.text, note.field_ttl("text") > 90) for note in Note.find().sort_by("pk")] == [("x", 1), (None, 0)]

    class Note(Base):
        body: str | None = Field(default=None, was="text")

    assert Note.get("a").field_ttl("body") > 90
    rlj_om.migrate(Note)
    assert (Note.get("a").body, Note.get("a").field_ttl("body") > 90) == ("x", True)


@pytest.mark.parametrize("backend", ["search", "buckets"])
def test_those_that_redis_om_gave_are_kept(search_db, backend):
    class Login(base(search_db)):
        name: str = Field(index=True)
        code: str | None = None

    Stock = stock_twin(search_db, Login, name=(str, redis_om.Field(index=True)), code=(Optional[str], None))  # noqa: UP045
    theirs = Stock(pk="a", name="Bo", code="1").save(field_expirations={"code": 100})
    with rlj_om.connected(search_db.url, backend=backend):
        rlj_om.migrate(Login)
        Login.get("a").update(code="2")
        assert 90 < Login.get("a").field_ttl("code") <= 100
        if backend == "search":
            theirs.expire_field("code", 50)
            Login.get("a").update(code="3")
            assert 40 < theirs.field_ttl("code") <= 50
            lapse(Login.get("a"), "code")
            assert Stock.get("a").code is Login.find(Login.name == "Bo").one().code is None


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_an_export_keeps_the_deadlines(each_backend, tmp_path, name):
    _, Session = sessions(each_backend)
    lasting = Session(userid=1, token="a", note="n").save(ttl=900, field_expirations={"token": 20, "note": 500})
    brief = Session(userid=1, token="b", note="n").save(field_expirations={"note": 300})
    bulk.export(Session, file := tmp_path / name)
    Session.find().delete()
    past = re.sub(rf"({brief.pk}.*note=)\d{{4}}", r"\g<1>2001", file.read_text())
    file.write_text(past.replace("note=", "userid="))
    with pytest.raises(bulk.FileError, match="userid cannot expire"):
        bulk.load(Session, file)
    file.write_text(past)
    assert bulk.load(Session, file) == 2
    lasting = Session.get(lasting.pk)
    assert 10 < lasting.field_ttl("token") <= 21 < 490 < lasting.field_ttl("note") <= 501 < 890 < lasting.ttl()
    assert (Session.get(brief.pk).note, Session.get(brief.pk).ttl()) == (None, None)
