"""Hooks, the feed and watchers, where they meet other kinds of model, query and upkeep."""

import asyncio
import io
import itertools
import json
import time
from contextlib import aclosing, closing, contextmanager
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
import redis
import redis.asyncio
from pydantic import SecretStr

import rlj_om
from rlj_om import Field, HashModel, SnapshotError, Statement, bulk, func, transaction
from tests.support import servers
from tests.support.changing_shop import declare, next_within
from tests.support.maintenance import at_step, convert_stepwise, hash_base, model, prefix_of, stored_row
from tests.support.proxy import proxy

DAY = timedelta(days=1)


def codes_in_feed(Model):
    return [(change.old and change.old.code, change.new and change.new.code) for change in rlj_om.feed(Model)]


def logins(db, **settings):
    db.base()
    return model(hash_base(db), meta={"exclusive": True} | settings, code=(str | None, None), tries=(int, 0))


def let_code_expire(Login):
    Login.get(1).expire_field("code", 0.02)
    servers.wait_until(lambda: Login.get(1).code is None, "the field to expire")
    time.sleep(0.005)


@pytest.mark.parametrize("then", ["sweep", "update", "set again", "delete", "restore"])
def test_a_field_that_expires_is_one_update_in_its_place(place, then):
    Login = logins(place, feed=DAY, partitions=place.partitions)
    Login.create(id=1, code="a")
    let_code_expire(Login)
    later = {"update": [(None, None)], "set again": [(None, "b")], "delete": [(None, None)]}.get(then, [])
    if then == "update":
        Login.find().update(tries=1)
    elif then == "set again":
        Login(id=1, code="b").save()
    elif then == "delete":
        Login.delete(1)
    elif then == "restore":
        bulk.dump(backup := io.BytesIO(), Login)
        rlj_om.drop(Login)
        bulk.restore(io.BytesIO(backup.getvalue()), Login)
    for _ in range(2):
        rlj_om.sweep(Login)
        assert codes_in_feed(Login) == [(None, "a"), ("a", None), *later]
    assert not [key for key in place.keys() if key.startswith(prefix_of(Login)) and key.endswith(":fields")]  # noqa: SIM118


def test_a_field_that_is_older_than_the_feed_has_its_expiry_there(lone):
    Before = logins(lone)
    Before(id=1, code="a").save(field_expirations={"code": 600})
    Login = model(Before.__base__, meta={"exclusive": True, "feed": DAY}, code=(str | None, None), tries=(int, 0))
    rlj_om.migrate(Login)
    assert [key for key in lone.keys() if key == prefix_of(Login) + "rlj:feed:fields"]  # noqa: SIM118
    let_code_expire(Login)
    rlj_om.sweep(Login)
    assert codes_in_feed(Login) == [("a", None)]


@pytest.mark.parametrize("target", ["buckets", "search"])
def test_a_field_that_expires_at_any_step_of_a_conversion_is_one_update(modules, target):
    for step in itertools.count(1, 4):
        Login = logins(modules, feed=DAY)
        Login.create(id=1, code="a")
        rlj_om.convert("search" if target == "buckets" else "buckets", Login)
        Login.get(1).expire_field("code", 0.06)

        def wait(Login=Login):
            servers.wait_until(lambda: Login.get(1).code is None, "the field to expire")
            time.sleep(0.005)

        convert_stepwise(modules, target, Login, between := at_step(step, wait), writes_only=False)
        wait()
        rlj_om.sweep(Login)
        assert codes_in_feed(Login) == [(None, "a"), ("a", None)], step
        if not between.reached:
            break


def test_later_calls_remove_an_expired_value_from_the_server(database):
    Login = logins(db := database("redis8"))
    Login.create(id=1, code="4711 a secret")
    let_code_expire(Login)
    servers.wait_until(lambda: Login(id=2).save() and stored_row(db, Login, 1) == {"id": 1, "tries": 0}, "a sweep")


@pytest.mark.parametrize("by_query", [False, True])
def test_each_update_of_a_hot_row_is_a_change(each_backend, by_query):
    Login = logins(each_backend, feed=DAY)
    row = Login.create(id=1)

    async def main():
        targets = [Login.find(Login.id == 1) if by_query else row.model_copy() for _ in range(10)]
        await asyncio.gather(*(target.aupdate(tries=Login.tries + 1) for target in targets))

    asyncio.run(main())
    changes = list(rlj_om.feed(Login))
    assert [(change.old and change.old.tries, change.new.tries) for change in changes] == list(
        itertools.pairwise([None, *range(11)])
    )
    assert list(rlj_om.feed(Login, since=changes[4].cursor)) == changes[5:]


def counters(db, **settings):
    return model(db.base(), meta={"exclusive": True, "feed": DAY} | settings, hits=(int, 0), room=(int, 0))


def update_at_once(query, changes):
    async def main():
        await asyncio.gather(*(query.aupdate(**fields) for fields in changes))

    asyncio.run(main())


def test_updates_of_a_hot_row_with_a_feed_share_a_write(db):
    Counter = counters(db, ttl=DAY)
    Counter.create(id=1)
    steps = [1, -1, 0, 5, -5] * 20  # which leave the row as it was
    with rlj_om.trace() as trace:
        update_at_once(Counter.find(Counter.id == 1), [{"hits": Counter.hits + step} for step in steps])
    assert sum(call.round_trips for call in trace) < 20
    changes = list(rlj_om.feed(Counter))[1:]
    assert [change.new.hits - change.old.hits for change in changes] == [step for step in steps if step]


def test_the_feed_has_each_callers_rows_together(db):
    Counter = counters(db)
    Counter.add([Counter(id=1), Counter(id=2)])
    update_at_once(Counter.find(), [{"hits": Counter.hits + 1}] * 10)
    assert [change.new.hits for change in rlj_om.feed(Counter)] == sorted([*range(11)] * 2)


@pytest.mark.parametrize("field", ["hits", "room"])
def test_the_feed_follows_a_hot_row_through_partitions(each_backend, field):
    Counter = counters(each_backend, partitions=4, partition_by="room")
    Counter.create(id=1)
    update_at_once(Counter.find(Counter.id == 1), [{field: getattr(Counter, field) + 1}] * 10)
    found = [(change.kind, getattr(change.new, field)) for change in rlj_om.feed(Counter)]
    assert found == [("insert", 0), *(("update", n) for n in range(1, 11))]


def test_a_hash_model_with_an_expiring_field(db):
    seen = []

    class Session(HashModel):
        id: int = Field(primary_key=True)
        code: str | None = None

        class Meta:
            global_key_prefix, exclusive, feed = db.base().Meta.global_key_prefix, True, DAY

        def on_write(self, change):
            seen.append((change.kind, change.fields))

    session = Session.create(id=1, code="a")
    with closing(Session.find().values("code").watch()) as answers:
        assert next(answers) == [{"code": "a"}]
        session.update(code="b")
        assert next_within(answers) == [{"code": "b"}]
        session.expire_field("code", 0.3)
        assert next_within(answers) == [{"code": None}]
    assert seen == [("insert", ("id", "code")), ("update", ("code",))]
    servers.wait_until(lambda: rlj_om.sweep(Session) or len(codes_in_feed(Session)) == 3, "the field to be swept")
    assert codes_in_feed(Session) == [(None, "a"), ("a", "b"), ("b", None)]


def test_exact_values_outlast_a_conversion(search_db):
    class Sale(declare(search_db).Base):
        id: int = Field(primary_key=True)
        price: Decimal = Field(index=True)
        made: datetime
        due: date
        card: SecretStr

        class Meta:
            feed = DAY

    values = {"price": "19.90", "made": "2020-01-02T09:00:00+03:00", "due": "2020-02-01", "card": "4242x"}
    sales = [Sale.create(id=1, **values), Sale.create(id=2, **values | {"made": datetime(2020, 1, 1, tzinfo=UTC)})]
    with closing(Sale.find().watch()) as answers:
        next(answers)
        for backend in ("buckets", "search"):
            rlj_om.convert(backend, Sale)
            sales.append(Sale.create(id=len(sales) + 1, **values))
            assert next_within(answers, lambda rows: len(rows) == len(sales))
            changes = list(rlj_om.feed(Sale))
            assert [change.new.model_dump_json() for change in changes] == [sale.model_dump_json() for sale in sales]
    assert rlj_om.changed_fields(Sale.get(2)) == {}


def test_a_load_calls_the_hook_and_a_rewrite_is_in_the_feed(each_backend):
    seen = []

    class Item(declare(each_backend).Base):
        id: int = Field(primary_key=True)
        size: int

        class Meta:
            feed = DAY

        def on_write(self, change):
            seen.append(change.key)

    bulk.load(Item, io.BytesIO(b"id,size\n1,5\n2,6\n"))
    rlj_om.rewrite(Item, lambda row: {**row, "size": row["size"] * 10}, name="tenfold")
    assert seen == [1, 2]
    assert [change.new.size for change in rlj_om.feed(Item)] == [5, 6, 50, 60]


def test_trees_searches_and_subqueries_stay_live(each_backend):
    class Issue(declare(each_backend).Base):
        id: int = Field(primary_key=True)
        parentid: int | None = Field(default=None, foreign_key="Issue.id")
        text: str = Field(default="", full_text_search=True)

    Issue.create(id=1, text="crash")
    tree = (
        "with recursive t(id) as (select 1 union select i.id from Issue i join t on parentid = t.id) select id from t"
    )
    queries = [
        Issue.find(Issue.id == 1).descendants(Issue.parentid).sort_by("id"),
        Issue.find().search("crash"),
        Issue.find(Issue.text % "crash").sort_by("id"),
        Issue.find(Issue.id == Issue.find().select(func.max(Issue.id)).scalar()),
        Statement(f"{tree} order by id", models=[Issue]),
    ]
    watched = [query.watch() for query in queries]
    for answers in watched:
        next(answers)
    for number in (2, 3, 4):
        Issue.create(id=number, parentid=number - 1, text="crash on start")
        assert [next_within(answers) for answers in watched] == [query.all() for query in queries]
    for answers in watched:
        answers.close()


@contextmanager
def primary_and_replica():
    with servers.start("redis8") as primary, servers.start("redis8") as replica:
        primary.call("CONFIG", "SET", "repl-diskless-sync-delay", 0)
        replica.call("REPLICAOF", servers.HOST, primary.port)
        servers.wait_until(lambda: replica.call("ROLE")[3] == "connected", "the replica")
        yield primary, replica


def test_a_failover_that_loses_a_write(plain_db):
    with primary_and_replica() as (primary, replica), proxy(primary, delay=0) as address:  # noqa: SIM117
        with rlj_om.connected(address.url):
            Order = declare(plain_db, feed=DAY).Order
            Order.create(id=1)
            feed_key = Order.__table__.prefix + "rlj:feed"
            servers.wait_until(lambda: replica.call("EXISTS", feed_key), "the first write")
            replica.call("REPLICAOF", "NO", "ONE")
            Order.create(id=2)
            answers, changes = Order.find().watch(), rlj_om.consume(Order, "mailer")
            with closing(answers), closing(changes):
                assert len(next(answers)) == 2
                lost = [next(changes), next(changes)][-1]
                address.lead_to(replica)
                primary.kill()
                assert [order.id for order in next_within(answers)] == [1]
                Order.create(id=3)
                assert [next_within(changes).key for _ in range(2)] == [1, 3]
            with pytest.raises(SnapshotError):
                list(rlj_om.feed(Order, lost.cursor))


@pytest.mark.parametrize("acknowledging", ["in a transaction", "alone", "by going on"])
def test_a_change_that_a_restore_has_taken_away_is_not_acknowledged(db, acknowledging):
    Base = db.base()
    Gift, Letter = model(Base, meta={"exclusive": True, "feed": DAY}), model(Base, "Letter")
    Gift.create(id=1)
    assert len(list(rlj_om.consume(Gift, "mailer", follow=False))) == 1
    bulk.dump(backup := io.BytesIO(), Gift)
    Gift.create(id=2)
    with closing(rlj_om.consume(Gift, "mailer", follow=False)) as changes:
        lost = next(changes)
        rlj_om.drop(Gift)
        bulk.restore(io.BytesIO(backup.getvalue()), Gift)
        if acknowledging == "alone":
            with pytest.raises(rlj_om.ConflictError):
                lost.ack()
        elif acknowledging == "in a transaction":
            with pytest.raises(rlj_om.ConflictError), transaction():
                Letter.create(id=lost.key)
                lost.ack()
        Gift.create(id=3)
        assert [change.key for change in changes] == [3] and Letter.find().count() == 0


def test_an_async_sentinel_client(plain_db, tmp_path):
    async def watch_one_insert(port):
        sentinel = redis.asyncio.Sentinel([(servers.HOST, port)])
        with rlj_om.using(sentinel.master_for("shop")):
            Client = declare(plain_db).Client
            async with aclosing(Client.find().awatch()) as answers:
                await anext(answers)
                await Client.acreate(id=1)
                rows = await asyncio.wait_for(anext(answers), 20)
        await sentinel.sentinels[0].aclose()
        return len(rows)

    with primary_and_replica() as (primary, _), servers.start_sentinel(primary, "shop", tmp_path) as port:
        assert asyncio.run(watch_one_insert(port)) == 1


def test_rows_that_do_not_match_a_search_can_change_its_order(each_backend):
    class Issue(declare(each_backend).Base):
        id: int = Field(primary_key=True)
        project: int = Field(default=1, index=True)
        text: str = Field(full_text_search=True)

    Issue.add([Issue(id=1, text="crash"), Issue(id=2, text="freeze"), Issue(id=3, project=2, text="freeze")])
    with closing(Issue.find(Issue.project == 1).search("crash or freeze").watch()) as answers:
        assert [issue.id for issue in next(answers)] == [1, 2]
        Issue.add(Issue(id=number, project=2, text="crash") for number in range(4, 9))
        assert [issue.id for issue in next_within(answers)] == [2, 1]


def test_tail_and_status(plain_db, terminal):
    class Card(plain_db.base()):
        id: int = Field(primary_key=True)
        number: SecretStr

        class Meta:
            feed = DAY

    rlj = terminal(Card)
    Card.create(id=1, number="4242x").delete()
    insert, delete = map(json.loads, rlj("tail", "card").splitlines())
    assert (insert["kind"], insert["old"], insert["new"]) == ("insert", None, {"id": 1, "number": "**********"})
    assert json.loads(rlj("tail", "card", "--since", insert["cursor"])) == delete
    assert "not a cursor" in rlj("tail", "card", "--since", "yesterday", code=1)
    list(rlj_om.consume(Card, "mailer", follow=False))
    assert all(fact in rlj("status") for fact in ("2 writes in its feed", "consumer mailer: up to date"))


def test_a_user_who_may_only_read_and_not_block(plain_db):
    with servers.start("redis8") as server, rlj_om.connected(server.url):
        Order = declare(plain_db, feed=DAY).Order
        Order.create(id=1)
        rights = ("+@read", "+@connection", "+eval_ro", "+evalsha_ro", "+time", "+info", "-xread")
        server.call("ACL", "SETUSER", "reader", "on", ">word", "~*", *rights)
        with rlj_om.using(server.url.replace("//", "//reader:word@")):
            answers, changes = Order.find().watch(), rlj_om.feed(Order, follow=True)
        with closing(answers), closing(changes):
            assert (len(next(answers)), next(changes).key) == (1, 1)
            Order.create(id=2)
            assert (len(next_within(answers)), next_within(changes).key) == (2, 2)


@pytest.mark.parametrize("target", ["buckets", "search"])
def test_a_row_that_expires_at_any_step_of_a_conversion_is_one_delete(modules, target):
    for step in itertools.count(1, 3):
        Ticket = model(modules.base(), meta={"exclusive": True, "feed": DAY}, seat=(int, Field(0, index=True)))
        Ticket.create(id=1)
        rlj_om.convert("search" if target == "buckets" else "buckets", Ticket)
        Ticket.create(id=2, ttl=0.05)

        def wait_and_sweep(Ticket=Ticket):
            servers.wait_until(lambda: not Ticket.find(Ticket.id == 2).exists(), "the row to expire")
            time.sleep(0.005)
            rlj_om.sweep(Ticket)

        convert_stepwise(modules, target, Ticket, between := at_step(step, wait_and_sweep), writes_only=False)
        wait_and_sweep()
        changes = [(change.kind, change.key) for change in rlj_om.feed(Ticket)]
        assert changes == [("insert", 1), ("insert", 2), ("delete", 2)], step
        assert rlj_om.check(Ticket) == []
        if not between.reached:
            break
