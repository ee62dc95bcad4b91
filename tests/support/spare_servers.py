"""Empty servers for one test. Maintenance walks all of a server's keys, so others' rows would slow it."""

from contextlib import ExitStack, suppress

import pytest
import redis

import rlj_om
from tests.support import servers
from tests.support.databases import Database, require

PLACES = {
    "search": ("modules", 1),
    "buckets": ("redis7", 1),
    "partitioned": ("valkey", 3),
    "cluster": ("cluster", 3),
}


class Spares:
    """Servers that are handed from test to test, emptied. One that a test has set up otherwise is stopped."""

    def __init__(self):
        self.idle = {}

    def take(self, kind):
        if kind in self.idle:
            return self.idle.pop(kind)
        stopping = ExitStack()
        server = stopping.enter_context(servers.start(kind))
        return server, stopping, _settings(server)

    def give_back(self, server, stopping, settings):
        if server.kind not in self.idle and server.running and _settings(server) == settings:
            server.call("FLUSHALL")
            self.idle[server.kind] = (server, stopping, settings)
        else:
            stopping.close()


def _settings(server):
    with suppress(redis.RedisError):
        pairs = server.call("CONFIG", "GET", "*")
        return server.pid, dict(zip(pairs[::2], pairs[1::2], strict=True)), server.call("ACL", "LIST")


@pytest.fixture(scope="session")
def spares():
    yield (spares := Spares())
    for _, stopping, _ in spares.idle.values():
        stopping.close()


@pytest.fixture
def start(spares):
    """Gives one test an empty server."""
    with ExitStack() as running:

        def started(kind, *options, **settings):
            require(kind)
            if options or settings:
                return running.enter_context(servers.start(kind, *options, **settings))
            running.callback(spares.give_back, *(taken := spares.take(kind)))
            return taken[0]

        yield started


@pytest.fixture
def database(start):
    """Starts a server for one test, and connects to it."""
    with ExitStack() as connections:

        def connected(kind, *options, partitions=1, backend="auto", **settings):
            server = start(kind, *options, **settings)
            connections.enter_context(rlj_om.connected(server.url, backend))
            return Database(server.url, server, False, partitions)

        yield connected


@pytest.fixture(params=list(PLACES))
def place(request, database, shared_server):
    """Each backend, and partitions on a lone server and on a cluster."""
    kind, partitions = PLACES[request.param]
    if kind != "cluster":
        yield database(kind, partitions=partitions)
        return
    cluster = shared_server(kind)
    with rlj_om.connected(cluster.url):
        yield Database(cluster.url, cluster, True, partitions)


@pytest.fixture(params=["modules", "redis8"])
def lone(request, database):
    """Each backend, unpartitioned."""
    return database(request.param)


@pytest.fixture
def modules(database):
    return database("modules")
