"""Servers that evict, block commands, refuse us or hold something else, and the errors that they lead to."""

import socket
import traceback

import pytest

import rlj_om
from rlj_om import SchemaError, ServerError, UniqueError, UnreachableError
from tests.support.databases import Database
from tests.support.hosts import shop, uses
from tests.support.maintenance import dump, prefix_of, put_json
from tests.support.servers import HOST, wait_until

PASSWORD = "correct-horse"


def refusal(kind, use):
    """The error's message, once its whole traceback has been seen to hold no password."""
    with pytest.raises(kind) as caught:
        use()
    assert PASSWORD not in "".join(traceback.format_exception(caught.value)) + repr(caught.value)
    return str(caught.value)


@pytest.fixture(params=["modules", "redis8"])
def guarded(request, start):
    """A server that asks for a password."""
    server = start(request.param)
    server.call("ACL", "SETUSER", "app", "on", f">{PASSWORD}", "~*", "+@all")
    with rlj_om.connected(server.url.replace("//", f"//app:{PASSWORD}@")):
        yield Database(server.url, server, False, 1)


@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-lfu", "allkeys-random"])
def test_a_server_that_evicts_any_key_is_refused_by_name(lone, policy):
    lone.server.call("CONFIG", "SET", "maxmemory", "100mb", "maxmemory-policy", policy)
    for use in uses(shop(lone)[0]):
        assert f"maxmemory-policy {policy}" in refusal(ServerError, use)
    assert lone.server.call("DBSIZE") == 0


def test_an_allkeys_policy_is_harmless_until_a_limit_is_set_and_is_then_noticed(lone):
    lone.server.call("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    Client, _ = shop(lone)
    Client(id=1, name="a").save()
    lone.server.call("CONFIG", "SET", "maxmemory", "100mb")

    def refused():
        try:
            Client.get(1)
        except ServerError:
            return True

    wait_until(refused, "the policy to be noticed")
    for use in uses(Client):
        assert "allkeys-lru" in refusal(ServerError, use)
    lone.server.call("CONFIG", "SET", "maxmemory-policy", "noeviction")
    assert Client.get(1).name == "a"


def test_volatile_eviction_takes_only_rows_that_were_to_expire(lone):
    Client, Order = shop(lone)
    Client.add([Client(id=n, name=str(n)) for n in range(10)])
    Order.add([Order(id=n, clientid=n % 10) for n in range(100)])
    for n in range(100, 120):
        Order(id=n, clientid=n % 10).save(ttl=600)
    lone.server.call("CONFIG", "SET", "maxmemory-policy", "volatile-lru", "maxmemory", 1)
    wait_until(lambda: "expires=0" in lone.server.call("INFO", "keyspace"), "the keys to be evicted")
    lone.server.call("CONFIG", "SET", "maxmemory", "100mb")
    left = 100 if lone.backend == "search" else 120  # on buckets a row is not a key
    assert sorted(order.id for _, order in Client.find().join(Order)) == list(range(left))
    assert Order.find().count() == len(Order.find().sort_by("id").limit(200).all()) == left
    Order(id=100, clientid=3).save()
    assert rlj_om.check(Client, Order) == []


@pytest.mark.parametrize("kind", ["modules", "redis7"])
@pytest.mark.parametrize("how", ["renamed", "denied"])
def test_a_host_may_block_administrative_commands(database, kind, how):
    blocked = ["CONFIG", "MODULE", "CLUSTER", "KEYS", "SCRIPT", "CLIENT"]
    renames = [word for command in blocked for word in ("--rename-command", command, f"hidden-{command}")]
    db = database(kind, *(renames if how == "renamed" else ()))
    db.server.call("ACL", "SETUSER", "default", "-INFO", *(f"-{command}" for command in blocked if how == "denied"))
    Client, Order = shop(db)
    Client(id=1, name="a").save()
    Order(id=1, clientid=1).save()
    with pytest.raises(UniqueError):
        Client(id=2, name="a").save()
    assert Client.find().join(Order).count() == 1
    assert Client.find(Client.name == "nobody").all() == []
    assert f"({db.backend})" in Client.find().explain()
    assert rlj_om.migrate(Client, Order) == rlj_om.check(Client, Order) == []


def test_an_unreachable_server_is_named_without_its_password():
    with socket.socket() as reserved:  # bound, so that nothing else can listen there
        reserved.bind((HOST, 0))
        address = f"{HOST}:{reserved.getsockname()[1]}"
        url = f"redis://:{PASSWORD}@{address}"
        with rlj_om.connected(url):
            Client, _ = shop(Database(url, None, False, 1))
            for use in [*uses(Client), lambda: rlj_om.migrate(Client), lambda: rlj_om.check(Client)]:
                message = refusal(UnreachableError, use)
                assert f"Cannot reach Redis at {address}" in message and prefix_of(Client) in message


def test_a_server_that_goes_away_is_named_with_the_keys(guarded):
    Client, _ = shop(guarded)
    Client(id=1, name="a").save()
    guarded.server.kill()
    for use in uses(Client):
        message = refusal(UnreachableError, use)
        assert f"{HOST}:{guarded.server.port}" in message and prefix_of(Client) in message


def test_a_wrong_password_is_named_but_not_shown(guarded):
    guarded.server.call("ACL", "SETUSER", "app", "resetpass", ">another")
    for use in uses(shop(guarded)[0]):
        assert "refused the user name or password" in refusal(ServerError, use)


def test_a_key_of_the_wrong_type_is_named_and_nothing_is_half_written(guarded):
    Client, Order = shop(guarded)
    Client(id=1, name="a").save()
    Order(id=1, clientid=1).save(ttl=600)
    Order(id=2, clientid=1).save()
    client = guarded.client()
    for key in [key for key in guarded.keys() if key.startswith(prefix_of(Order))]:  # noqa: SIM118
        saved, deadline = client.dump(key), max(0, client.pexpiretime(key))
        client.set(key, "someone else's")
        before = dump(guarded)

        def write():
            with rlj_om.transaction() as tx:
                tx.save(Order(id=1, clientid=1, note="changed"), ttl=500)
                tx.save(Order(id=2, clientid=1, note="changed"))
                tx.save(Order(id=3, clientid=1))
                tx.save(Client(id=5, name="new"))

        assert f"The key {key} holds a string" in refusal(SchemaError, write)
        assert dump(guarded) == before
        client.restore(key, deadline, saved, replace=True, absttl=True)
    assert rlj_om.check(Client, Order) == []


def test_a_row_under_a_key_of_the_wrong_type_is_not_taken_for_a_missing_one(guarded):
    Client, _ = shop(guarded)
    Client(id=1, name="a").save()
    key = prefix_of(Client) + ("1" if guarded.backend == "search" else "rlj:rows")
    guarded.server.call("SET", key, "someone else's")
    assert f"The key {key} holds a string" in refusal(SchemaError, lambda: Client.get(1))


def test_a_row_that_no_longer_fits_is_named_and_can_be_replaced(guarded):
    Client, _ = shop(guarded)
    client = Client(id=1, name="a").save()
    if guarded.backend == "search":
        put_json(guarded, Client, 1, {"id": 1, "secret": PASSWORD})
        where = prefix_of(Client) + "1"
    else:
        guarded.server.call("HSET", prefix_of(Client) + "rlj:rows", 1, f'{{"id":1,"secret":"{PASSWORD}"}}')
        where = f"field '1' of {prefix_of(Client)}rlj:rows"
    before = dump(guarded)
    for use in (lambda: Client.get(1), Client.find().all, lambda: client.update(name="b")):
        assert f"The row at {where} no longer fits Client: name: Field required" in refusal(SchemaError, use)
    assert dump(guarded) == before
    client.save(force=True)
    assert Client.find().all() == [client]
