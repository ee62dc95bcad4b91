"""`using()`: a server or a key prefix for one thread or task."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context

import pytest
from fastapi import Depends, FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

import rlj_om
from rlj_om import Field, ForeignKeyError, QueryError, UniqueError, bulk, using
from rlj_om.api import connection
from rlj_om.api.expressions.sources import table_of
from tests.support import servers
from tests.support.busy_shop import connections


def notes(db):
    base = db.base()

    class Author(base, index=True):
        id: int = Field(primary_key=True)
        name: str = Field(unique=True)

    class Note(base, index=True):
        id: int = Field(primary_key=True)
        authorid: int = Field(foreign_key="Author.id", on_delete="cascade")

    return Author, Note


def test_tenants_have_their_own_rows_and_constraints(db):
    Author, Note = notes(db)
    query = Author.find().join(Note).select(Author.name, Note.id)
    with using(prefix="acme"):
        Author(id=1, name="Ann").save()
        Note(id=1, authorid=1).save()
    with using(prefix="acme2*"):
        with pytest.raises(ForeignKeyError):
            Note(id=2, authorid=1).save()
        Author.add([Author(id=1, name="Bob"), Author(id=2, name="Ann")])
        with pytest.raises(UniqueError):
            Author(id=3, name="Bob").save()
        Note(id=2, authorid=1).save()
        assert query.all() == [("Bob", 2)]
        Author.delete(1)
        assert Note.find().count() == 0
        assert Author.get(2).key() == f"acme2*:{db.prefix}:{Author.Meta.model_key_prefix}:2"
    with using(prefix="acme"):
        assert query.all() == [("Ann", 1)]
        assert rlj_om.check(Author, Note) == rlj_om.migrate(Author, Note) == []
    assert db.keys() == []
    assert query.all() == []


def test_every_feature_keeps_to_its_tenant(each_backend, tmp_path):
    base = each_backend.base()

    class Shelf(base, index=True):
        id: int = Field(primary_key=True)

    class Jar(base, index=True):
        id: int = Field(primary_key=True, auto=True)
        shelfid: int = Field(foreign_key=Shelf.id)
        grams: int

        class Meta:
            table_name = f"jars_{each_backend.prefix}"
            rollups = [rlj_om.Rollup(by="shelfid", sum="grams")]

    def state():
        summed = Jar.find().group_by(Jar.shelfid).select(rlj_om.func.sum(Jar.grams)).all()
        assert summed == rlj_om.sql(f"select total(grams) from {Jar.Meta.table_name} group by shelfid")
        return [(jar.id, jar.grams) for jar in Jar.find().sort_by("id")]

    async def fill(tenant, grams):
        with using(prefix=tenant):
            async with rlj_om.transaction():
                await Shelf(id=1).asave()
                jar = await Jar(shelfid=1, grams=0).asave()
            await asyncio.gather(*(jar.model_copy().aupdate(grams=Jar.grams + grams) for _ in range(10)))

    async def main():
        await asyncio.gather(fill("a", 1), fill("b", 100))

    asyncio.run(main())
    with using(prefix="a"):
        assert state() == [(1, 10)]
        bulk.dump(tmp_path / "a.dump", Shelf, Jar)
        rlj_om.rewrite(Jar, lambda old: {**old, "grams": 7})
        assert state() == [(1, 7)]
        rlj_om.drop(Jar, Shelf)
    with using(prefix="c"):
        bulk.restore(tmp_path / "a.dump", Shelf, Jar)
        Jar(shelfid=1, grams=5).save()
        assert state() == [(1, 10), (2, 5)]
        with pytest.raises(ForeignKeyError):
            Shelf.delete(1)
    with using(prefix="b"):
        assert state() == [(1, 1000)]
        assert rlj_om.check(Shelf, Jar) == []
    assert each_backend.keys() == []


def test_threads_and_tasks_keep_their_own(each_backend):
    Author, _ = notes(each_backend)
    together = threading.Barrier(4)

    def in_thread(name):
        with using(prefix=name):
            together.wait(10)
            Author(id=1, name=name).save()
            together.wait(10)
            return Author.get(1).name

    async def in_task(name):
        with using(prefix=name):
            await asyncio.sleep(0)
            return (await asyncio.create_task(Author.aget(1))).name

    async def main():
        return await asyncio.gather(*map(in_task, "abcd"))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(in_thread, "abcd")) == asyncio.run(main()) == list("abcd")


def test_work_that_outlives_its_block_keeps_its_tenant(each_backend):
    Author, _ = notes(each_backend)
    with each_backend.client() as client:
        pipeline = client.pipeline()
        with using(prefix="a"):
            Author(id=1, name="Ann").save()
            stream = Author.find().stream()
            Author(id=2, name="Amy").save(pipeline=pipeline)
        with using(prefix="b"):
            assert [author.name for author in stream] == ["Ann"]
            with pytest.raises(QueryError, match="using"):
                Author(id=3, name="Bob").save(pipeline=pipeline)
            pipeline.execute()
            assert Author.find().all() == []
    with using(prefix="a"):
        assert Author.find().count() == 2


def test_a_catalog_never_learns_another_tenants_table(each_backend):
    table = table_of(notes(each_backend)[0])
    with using(prefix="a"):
        binding = connection.catalog_of(table).bind(table)
    with using(prefix="b"), pytest.raises(QueryError, match="using"):
        next(binding)


def test_a_server_for_one_block(db, shared_server):
    Author, _ = notes(db)
    other = shared_server("valkey")
    with using(other.url + "/3"):
        Author(id=1, name="there").save()
        with using(prefix="a"):
            Author(id=1, name="there too").save()
            assert Author.db().get_connection_kwargs()["db"] == 3
        assert Author.get(1).name == "there"
    with using(prefix="a"):
        assert Author.find().count() == 0
    assert Author.find().count() == 0


@pytest.mark.parametrize("prefix", [None, "", "a:b", "{a}", "a\0", "\ud800", 7, "a" * 201])
def test_prefixes_that_could_mix_tenants_are_refused(prefix):
    with pytest.raises(QueryError, match="prefix"), using(prefix=prefix):
        pass


def test_a_block_that_ends_in_another_context_says_so():
    block = using(prefix="a")
    copy_context().run(block.__enter__)
    with pytest.raises(QueryError, match="async def"):
        block.__exit__(None, None, None)


def test_a_generator_that_a_thread_pool_steps_is_refused_before_the_handler_runs():
    app, reached = FastAPI(), []

    def tenant():
        with using(prefix="a"):
            yield "row"

    app.get("/dependency", dependencies=[Depends(tenant)])(lambda: reached.append(True))
    app.get("/stream")(lambda: StreamingResponse(tenant()))
    app.get("/whole")(lambda: list(tenant()))
    with TestClient(app) as http:
        for path in ("/dependency", "/stream"):
            with pytest.raises(QueryError, match="cannot last"):
                http.get(path)
        assert (reached, http.get("/whole").json()) == ([], ["row"])
    assert not callable(using(prefix="a"))  # it would not cover an async function


@pytest.mark.parametrize(("there", "here"), [("acme", "globex"), ("acme", None), (None, "acme")])
@pytest.mark.parametrize("name_here", ["theirs", "ours", None])
def test_a_model_is_refused_under_another_tenant(each_backend, there, here, name_here):
    Author, _ = notes(each_backend)
    with using(prefix=there) if there else nullcontext():
        Author.create(id=1, name="theirs")
        theirs, [partial] = Author.get(1), Author.find().only("id", "name").stream()

    def in_transaction():
        with rlj_om.transaction() as tx:
            tx.update(theirs, name="changed")

    calls = [theirs.save, theirs.update, theirs.delete, theirs.refresh, theirs.ttl, theirs.persist, in_transaction]
    calls += [lambda: theirs.expire(1), lambda: Author.add([theirs]), lambda: Author.delete_many([theirs])]
    calls += [lambda: partial.update(name="changed"), lambda: asyncio.run(theirs.model_copy().arefresh())]
    with using(prefix=here) if here else nullcontext():
        ours = [Author.create(id=1, name=name_here)] if name_here else []
        for call in calls:
            with pytest.raises(rlj_om.ConflictError, match="tenant in force"):
                call()
        assert (Author.find().all(), theirs.name) == (ours, "theirs")
        assert [row.ttl() for row in ours] == [None] * len(ours)
        theirs.save(force=bool(ours), nx=not ours).update(name="copied")
        assert Author.get(1).name == "copied"


def test_a_relation_cannot_hold_another_tenants_row(each_backend):
    base = each_backend.base()

    class Team(base):
        id: int = Field(primary_key=True)

    class Player(base):
        id: int = Field(primary_key=True)
        teamid: int | None = Field(default=None, foreign_key=Team.id)
        team: rlj_om.Rel[Team | None] = rlj_om.relation()

    with using(prefix="acme"):
        theirs = Team.create(id=1)
    Team.create(id=1)
    for call in (Player(id=1, team=theirs).save, lambda: Player.create(id=2).update(team=theirs)):
        with pytest.raises(rlj_om.ConflictError, match="tenant in force"):
            call()
    assert Player.find().select("id", "teamid").all() == [(2, None)]


def test_a_model_is_not_refreshed_from_another_server(each_backend, shared_server):
    Author, _ = notes(each_backend)
    ours = Author.create(id=1, name="ours")
    with using(shared_server("valkey").url + "/3"):
        Author.create(id=1, name="theirs")
        with pytest.raises(rlj_om.ConflictError, match="server in force"):
            ours.refresh()
    rlj_om.drop(Author)
    Author.create(id=1, name="restored")
    ours.refresh()
    assert ours.name == "restored"


@pytest.mark.parametrize("name_here", ["theirs", "ours", None])
def test_nor_is_it_written_there_unless_a_copy_is_asked_for(each_backend, shared_server, name_here):
    Author, _ = notes(each_backend)
    with using(shared_server("valkey").url + "/3"):
        Author.create(id=1, name="theirs")
        theirs, [partial] = Author.get(1), Author.find().only("id").all()
    ours = [Author.create(id=1, name=name_here)] if name_here else []
    calls = [theirs.save, theirs.delete, theirs.persist, lambda: theirs.update(name="changed")]
    calls += [lambda: Author.add([theirs, Author(id=2, name="new")]), rlj_om.atomic(lambda: theirs.save())]
    for call in calls:
        with pytest.raises(rlj_om.ConflictError, match="server in force"):
            call()
    with pytest.raises(rlj_om.ConflictError):
        partial.update(name="changed")
    assert Author.find().all() == ours
    theirs.save(force=bool(ours), nx=not ours).update(name="copied")
    assert Author.get(1).name == "copied"


def test_a_model_that_an_earlier_version_pickled_can_be_saved(each_backend):
    Author, _ = notes(each_backend)
    state = Author.create(id=1, name="old").__getstate__()
    state["rlj_memory"]["_birth"] = state["rlj_memory"]["_birth"].table_id
    (row := Author.__new__(Author)).__setstate__(state)
    row.save().refresh()


def test_a_callback_runs_for_the_tenant_that_gave_it(each_backend):
    Author, _ = notes(each_backend)
    with rlj_om.transaction() as tx, using(prefix="acme"):
        tx.on_commit(Author(id=1, name="a").save)
    assert Author.find().count() == 0
    with using(prefix="acme"):
        assert Author.get(1).name == "a"


def test_many_tenants_cost_bounded_memory_and_connections(monkeypatch):
    monkeypatch.setattr(connection, "_MOST_TENANTS", 20)
    monkeypatch.setattr(connection, "_MOST_CONNECTIONS", 5)
    with servers.start("redis8", "--databases", "30") as server, rlj_om.connected(server.url):

        class Visit(rlj_om.JsonModel):
            id: int = Field(primary_key=True)

        catalogs = weakref.WeakSet()
        for number in range(160):
            with using(f"{server.url}/{number // 14}", prefix=f"t{number}"):
                Visit(id=number).save()
                assert [visit.id for visit in Visit.find()] == [number]
                catalogs.add(connection.catalog_of(table_of(Visit)))
        servers.wait_until(lambda: connections(server) <= 5 + 1, "all to close but those and the default", 5)
        gc.collect()
        assert len(catalogs) < 90  # the cache is trimmed at every 200th call, and a tenant here makes three
        with using(f"{server.url}/0", prefix="t3"):
            assert Visit.get(3).id == 3


def test_connected_refuses_to_move_another_thread_or_task(shared_server):
    one, two = (f"{shared_server('redis8').url}/{number}" for number in (1, 2))

    def visit(url):
        with rlj_om.connected(url):
            return connection.default_client().get_connection_kwargs()["db"]

    async def nested(url):
        return visit(url)

    async def beside():
        with rlj_om.connected(one):
            return await asyncio.create_task(nested(two))

    with rlj_om.connected(one), ThreadPoolExecutor(1) as pool:
        with pytest.raises(QueryError, match="using"):
            pool.submit(visit, two).result()
        assert pool.submit(visit, one).result() == 1
        assert asyncio.run(nested(two)) == visit(two) == 2
    with pytest.raises(QueryError, match="using"):
        asyncio.run(beside())


def test_connected_blocks_may_end_in_any_order(shared_server):
    url = f"{shared_server('redis8').url}/4"
    first, second = rlj_om.connected(url), rlj_om.connected(url)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert connection.default_client().get_connection_kwargs()["db"] == 4
    second.__exit__(None, None, None)
    assert connection._default is None
