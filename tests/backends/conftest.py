import pytest

import rlj_om
from tests.support import servers
from tests.support.databases import Database, require


@pytest.fixture(scope="module")
def _own_modules():
    require("modules")
    with servers.start("modules", "--enable-debug-command", "local") as server:
        yield server


@pytest.fixture
def empty_search(_own_modules):
    """An empty search server, whose counters and settings a test may change."""
    _own_modules.call("FLUSHALL")
    _own_modules.call("CONFIG", "RESETSTAT")
    with rlj_om.connected(_own_modules.url):
        yield Database(_own_modules.url, _own_modules, False, 1)


@pytest.fixture
def alone(own_server):
    """As `each_backend`, but empty. On `search`, reads cost more while other tests' keys have a time to live."""
    own_server.call("FLUSHALL")
    with rlj_om.connected(own_server.url):
        yield Database(own_server.url, own_server, False, 1)
