"""Servers of this folder's own: maintenance walks all of a server's keys, so others' rows would slow it."""

from contextlib import ExitStack

import pytest

import rlj_om
from tests.conftest import Database
from tests.support import servers

PLACES = {
    "search": ("modules", 1),
    "buckets": ("redis7", 1),
    "partitioned": ("valkey", 3),
    "cluster": ("cluster", 3),
}


@pytest.fixture
def start():
    """Starts a server for one test."""
    with ExitStack() as running:

        def started(kind, *options, **settings):
            if not servers.available(kind):
                pytest.skip(f"{kind} has no build for this platform")
            return running.enter_context(servers.start(kind, *options, **settings))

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
