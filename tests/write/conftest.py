import pytest

import rlj_om
from rlj_om.write import limits
from tests.support.orders import declare


def _checked_afterwards(db):
    tables = declare(db.base())
    tables.db = db
    yield tables
    assert rlj_om.check(*tables.models) == []


@pytest.fixture
def shop(db):
    """Empty tables on every server. Their indexes must be sound when the test ends."""
    yield from _checked_afterwards(db)


@pytest.fixture
def lone_shop(each_backend):
    """The same, on one lone server for each backend."""
    yield from _checked_afterwards(each_backend)


@pytest.fixture
def limit(monkeypatch):
    monkeypatch.setattr(limits, "MOST_ROWS", 500)
    return 500


@pytest.fixture
def own_shop(own_server):
    """Tables on a server whose settings a test may change."""

    class Base(rlj_om.JsonModel):
        class Meta:
            global_key_prefix = "own"

    own_server.call("FLUSHALL")
    with rlj_om.connected(own_server.url):
        yield declare(Base)
    own_server.call("CONFIG", "SET", "maxmemory", 0)
