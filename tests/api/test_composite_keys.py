"""A primary key of several fields works wherever a key does."""

from types import SimpleNamespace

import pytest

import rlj_om
from rlj_om import Field, NotFoundError, QueryError, Rel, SchemaError, col, relation


@pytest.fixture
def films(any_db):
    Base = any_db.base()

    class Film(Base, index=True):
        id: int = Field(primary_key=True)
        roles: Rel[list["Role"]] = relation()

        class Meta:
            partitions = any_db.partitions

    class Role(Base, index=True):
        filmid: int = Field(foreign_key="Film.id", on_delete="cascade")
        actor: str
        fee: int = 0
        film: Rel[Film | None] = relation()

        class Meta:
            composite_key = ("filmid", "actor")
            partitions, partition_by = any_db.partitions, "filmid"

    keys = [(film, actor) for film in (1, 2, 10) for actor in ("", "a", "a\0", "a,b", "a%2Cb")]
    Film.add([Film(id=n) for n in (1, 2, 10)])
    Role.add([Role(filmid=film, actor=actor) for film, actor in keys])
    yield SimpleNamespace(Film=Film, Role=Role, keys=sorted(keys))
    assert rlj_om.check(Film, Role) == []


def test_reading(films):
    Film, Role, keys = films.Film, films.Role, films.keys
    assert [Role.get(key).pk for key in keys] == keys
    assert sorted(Role.get(text).pk for text in Role.all_pks()) == keys
    assert [role and role.pk for role in Role.get_many([(2, "a"), (3, "a")])] == [(2, "a"), None]
    assert Role.find(col(Role.pk).in_([(1, "a"), (1, "z")])).select(Role.pk).all() == [((1, "a"),)]
    assert Film.find().join(Role).count() == len(keys)
    assert [role.pk for role in Film.find(Film.id == 2).include(Film.roles).first().roles] == keys[5:10]
    paged = []
    while page := Role.find().after(paged[-1] if paged else None).limit(2).all():
        paged += page
    assert [role.pk for role in paged] == keys


def test_writing(films):
    Film, Role = films.Film, films.Role
    Role.get((1, "a")).update(fee=Role.fee + 5, actor="a")
    assert Role.find(Role.filmid == 1).update(use_transaction=False, fee=Role.fee + 1) == 5
    assert Role.get((1, "a")).fee == 6
    assert Role(filmid=1, actor="a").save(nx=True) is None
    with pytest.raises(QueryError, match="primary key"):
        Role.get((1, "a")).update(actor="b")
    with pytest.raises(QueryError, match="filmid, actor"):
        Role.get(1)
    assert (Role.delete((2, "a,b")), Film.delete(10), Role.find().count()) == (1, 1, 9)
    with pytest.raises(NotFoundError):
        Role.get((2, "a,b"))


def test_rows_relations_and_transactions(films):
    Film, Role = films.Film, films.Role
    with rlj_om.transaction():
        role = Role.create(film=Film(id=3), actor="a,b")
        assert Role.get_or_create(pk=(3, "a,b")) == (Role.get((3, "a,b")), False)
        assert Role.find(Role.filmid == 3).include(Role.film).one().film.id == 3
    assert Role.update_or_create(filmid=3, actor="a,b", defaults={"fee": 4})[0].fee == 4
    role.refresh()
    assert (role.fee, role.ttl()) == (4, None)
    with pytest.raises(rlj_om.UniqueError) as refusal:
        Role.create(filmid=3, actor="a,b")
    assert (refusal.value.key, refusal.value.fields) == ((3, "a,b"), ("filmid", "actor"))
    due = Role.find(Role.fee == 0).sort_by("-pk")
    assert [row.pk for row in due.after(Role.get((2, ""))).limit(2).claim(fee=1)] == films.keys[4:2:-1]
    assert (role.delete(), Role.delete_many([(1, ""), "1,a", (3, "a,b")])) == (1, 2)


def test_the_command_line(films, terminal):
    Film, Role, rlj = films.Film, films.Role, terminal(films.Film, films.Role)
    rows, exported = Role.find().sort_by("pk").all(), rlj("export", "role", "--format", "jsonl")
    Role.find().delete(use_transaction=False)
    assert "line 2" in rlj.load(Role, "filmid,actor\n1,a\n1,a\n", code=1)
    rlj.load(Role, exported)
    rlj("dump", "backup")
    rlj_om.drop(Role, Film)
    rlj("restore", "backup")
    assert Role.find().sort_by("pk").all() == rows
    assert rlj("sql", "select count(*) as n from role where filmid = 1 and actor = 'a,b'").split() == ["n", "1"]


@pytest.mark.parametrize("names", ["ab", ("a",), ("a", "a"), ("a", "z"), ("a", "maybe")])
def test_a_senseless_key_is_refused(names):
    with pytest.raises(SchemaError, match=r"composite_key|None"):

        class Pair(rlj_om.JsonModel, index=True):
            a: int
            b: int
            maybe: int | None

            class Meta:
                composite_key = names
