"""The servers that a whole run shares, and the fixtures, such as `db`, that run a test on each."""

import itertools
import os
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import pytest
import redis

import rlj_om
from tests.support import servers
from tests.support.twins import async_calls

# name: server, whether each sync call is made through its async twin, partitions
TARGETS = {
    "search": ("modules", False, 1),
    "search-async": ("modules", True, 1),
    "redis8": ("redis8", False, 1),
    "redis7": ("redis7", False, 1),
    "valkey-async": ("valkey", True, 1),
    "cluster": ("cluster", False, 1),
}
TARGETS |= {f"external{number}": (url, False, 1) for number, url in enumerate(servers.external())}
PARTITIONED = {"cluster-partitioned": ("cluster", True, 6), "redis8-partitioned": ("redis8", False, 3)}

if chosen := os.environ.get("RLJ_TEST_TARGETS"):  # such as search,redis8, for a quick run
    EVERYWHERE = [name for name in (*TARGETS, *PARTITIONED) if name in chosen.split(",")]
else:
    EVERYWHERE = [*TARGETS, *PARTITIONED]

_prefixes = (f"t{os.urandom(3).hex()}x{number}" for number in itertools.count())
# Setting a table up, and checking it, walk all of a server's keys, so more would slow each later test.
_MOST_KEYS = 1000
_crowded_servers = ExitStack()


@dataclass
class Database:
    """Where a test's models live."""

    url: str
    server: Any  # None if someone else runs it
    cluster: bool
    partitions: int  # what models that can be partitioned should ask for
    prefix: str = ""

    def base(self):
        """A base class whose models' tables are empty, and theirs alone."""
        self.prefix = prefix = next(_prefixes)

        class Base(rlj_om.JsonModel):
            class Meta:
                global_key_prefix = prefix

        return Base

    def client(self, **options):
        return (redis.RedisCluster if self.cluster else redis.Redis).from_url(self.url, **options)

    @property
    def backend(self):
        if self.server is None:
            with self.client() as client:
                modules = {module[b"name"] for module in ([] if self.cluster else client.module_list())}
                return "search" if b"search" in modules else "buckets"
        return "search" if getattr(self.server, "kind", "") == "modules" else "buckets"

    def keys(self):
        """The keys under the prefix of the latest `base()`."""
        with self.client(decode_responses=True) as client:
            return sorted(client.scan_iter(f"{self.prefix}:*", count=1000))


def require(kind):
    """Skips the test where this kind of server cannot run."""
    if not servers.available(kind):
        pytest.skip(f"{kind} has no build for this platform")


@pytest.fixture(scope="module", params=["modules", "redis8"])
def own_server(request):
    """A server for each backend that one module has to itself, and whose settings it may change."""
    require(request.param)
    with servers.start(request.param) as server:
        yield server


@pytest.fixture(scope="module", autouse=True)
def _stop_crowded_servers():
    """Stops them after the module, whose fixtures may have rows there. Hundreds of idle ones would slow the run."""
    with _crowded_servers:
        yield


@pytest.fixture(scope="session")
def shared_server():
    """Gives a shared server, or cluster, of a kind. A test that changes its settings starts its own."""
    started, stopping = {}, {}
    with ExitStack() as running:

        def get(kind):
            if kind == "cluster":
                return cluster()
            require(kind)
            if kind in started and started[kind].call("DBSIZE") > _MOST_KEYS:
                _crowded_servers.push(stopping[kind])
                del started[kind]
            if kind not in started:
                stopping[kind] = running.enter_context(ExitStack())
                started[kind] = stopping[kind].enter_context(servers.start(kind))
            return started[kind]

        def cluster():
            """A new one takes two seconds, so a crowded one is emptied: its rows last for one test."""
            require("redis8")
            if "cluster" not in started:
                started["cluster"] = running.enter_context(servers.start_cluster())
            elif sum(node.call("DBSIZE") for node in started["cluster"].nodes) > _MOST_KEYS:
                for node in started["cluster"].nodes:
                    node.call("FLUSHALL")
            return started["cluster"]

        yield get


def _database(name, shared_server):
    kind, twins, partitions = (TARGETS | PARTITIONED)[name]
    if "://" in kind:
        with redis.Redis.from_url(kind) as client:
            database = Database(kind, None, bool(client.info("cluster")["cluster_enabled"]), partitions)
    else:
        server = shared_server(kind)
        database = Database(server.url, server, kind == "cluster", partitions)
    with rlj_om.connected(database.url), async_calls(twins):
        yield database


@pytest.fixture(params=[name for name in EVERYWHERE if name in TARGETS])
def db(request, shared_server):
    """Every server, some through the async API."""
    yield from _database(request.param, shared_server)


@pytest.fixture(params=EVERYWHERE)
def any_db(request, shared_server):
    """As `db`, and also with `partitions` above 1."""
    yield from _database(request.param, shared_server)


@pytest.fixture(params=["search", "redis8"])
def each_backend(request, shared_server):
    """One server for each backend, for tests that are slow or that need a lone server."""
    yield from _database(request.param, shared_server)


@pytest.fixture
def search_db(shared_server):
    yield from _database("search", shared_server)


@pytest.fixture
def plain_db(shared_server):
    """One server, for tests of files, where the backend makes no difference."""
    yield from _database("redis8", shared_server)
