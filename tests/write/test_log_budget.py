"""The change logs share one budget, and are never why Redis evicts a row or refuses a write."""

import os
import time

import pytest

import rlj_om
from rlj_om import Field, JsonModel

MB = 2**20
SECONDS = 60 if os.environ.get("RLJ_FAULTS") == "long" else 0  # for which the updates are kept up


@pytest.fixture
def small(own_server):
    """Gives the server a limit of so many more bytes than it uses, and a policy."""

    def limit(room, policy="noeviction"):
        own_server.call("CONFIG", "SET", "maxmemory", used(own_server) + room, "maxmemory-policy", policy)

    own_server.call("FLUSHALL")
    own_server.call("CONFIG", "RESETSTAT")
    with rlj_om.connected(own_server.url):
        yield limit
    own_server.call("CONFIG", "SET", "maxmemory", 0)


def used(server):
    with server.client() as client:
        return client.info("memory")["used_memory"]


def logged(server):
    with server.client() as client:
        return sum(client.memory_usage(key, samples=0) for key in client.keys("*rlj:log"))


def table(name, prefix="app"):
    class Page(JsonModel):
        id: int = Field(primary_key=True)
        hits: int = 0
        text: str = ""

        class Meta:
            global_key_prefix, model_key_prefix = prefix, name

    return Page


def churn(pages, rounds):
    for _ in range(rounds):
        for page in pages:
            page.update(hits=page.hits + 1)


@pytest.mark.parametrize("policy", ["volatile-lru", "noeviction"])
def test_updates_of_large_rows_evict_nothing_and_are_not_refused(own_server, small, policy):
    small(126 * MB if SECONDS else 10 * MB, policy)
    Session = table("session")
    with rlj_om.transaction():
        for n in range(200):
            Session(id=n).save(ttl=600)
    pages = [table(f"page{n}")(id=1, text="x" * 50_000).save() for n in range(20)]
    end = time.monotonic() + SECONDS
    churn(pages, 20)
    while time.monotonic() < end:
        churn(pages, 1)
    with own_server.client() as client:
        assert (client.info("stats")["evicted_keys"], Session.find().count()) == (0, 200)
        assert 0 < logged(own_server) < client.info("memory")["maxmemory"] / 15


def test_an_idle_tables_log_gives_way_to_data(own_server, small):
    small(12 * MB)
    churn([table("idle")(id=1, text="x" * 50_000).save()], 30)
    assert logged(own_server) > 400_000
    Data = table("data")
    with pytest.raises(rlj_om.ServerError, match="out of memory"):
        for n in range(1000):
            Data(id=n, text=f"{n:30000}").save()
    assert logged(own_server) < 40_000


def test_a_write_gets_the_room_that_the_logs_held(own_server, small):
    page = table("page")(id=1, text="x" * 50_000).save()
    other = table("other")(id=1).save()
    churn([page], 100)
    small(-2 * MB)  # as when another program has filled the server
    assert other.save()
    assert logged(own_server) < MB


def test_a_row_larger_than_the_budget_is_not_logged(own_server, small):
    small(60 * MB)
    page = table("page")(id=1, text="x" * 4 * MB).save()
    before = used(own_server)
    churn([page], 8)
    assert logged(own_server) < MB
    assert used(own_server) < before + 8 * MB


def test_a_user_who_is_kept_to_a_prefix_has_a_budget_there(own_server, small):
    small(10 * MB)
    own_server.call("ACL", "SETUSER", "app", "reset", "on", ">secret", "~app:*", "+@all")
    with rlj_om.connected(own_server.url.replace("//", "//app:secret@")):
        churn([table(f"page{n}")(id=1, text="x" * 50_000).save() for n in range(10)], 5)
    assert 0 < logged(own_server) < MB
    assert all(key.startswith("app:") for key in own_server.call("KEYS", "*"))


def test_the_log_is_trimmed_after_the_clock_is_set_back(own_server, small):
    page = table("page")(id=1).save()
    churn([page], 3)
    meta, log = "app:page:rlj:meta", "app:page:rlj:log"
    ahead = int(own_server.call("TIME")[0]) * 1000 + 3_600_000  # what writes left when the clock was an hour ahead
    own_server.call("XADD", log, f"{ahead}-1000", "after", "0-0", "rows", "old")
    own_server.call("HSET", meta, "log", f"{ahead}-1000", "log_reviewed", ahead)
    own_server.call("DEL", "rlj:logged")
    own_server.call("ZADD", "rlj:logged", 1000, f"1000 {ahead} {ahead}-1001 {log}")
    own_server.call("PEXPIREAT", log, ahead + 60_000)
    churn([page], 1)
    assert (own_server.call("XLEN", log), own_server.call("PTTL", log) <= 60_000) == (1, True)
