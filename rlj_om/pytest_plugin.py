"""The `rlj_db` fixture. pytest loads this in every run, so the library is imported only when a test asks for it."""

from collections.abc import Iterator

import pytest


@pytest.fixture(scope="session")
def _rlj_server() -> Iterator[str]:
    """Run one private server for the whole test session, and yield its URL."""
    from rlj_om.private_server.context import private_server

    with private_server() as server:
        yield server.url


@pytest.fixture
def rlj_db(_rlj_server: str, monkeypatch: pytest.MonkeyPatch) -> Iterator[str]:
    """Connect every model without a Meta.database to a private server with empty tables, and yield its URL."""
    import redis

    from rlj_om import connected

    with redis.Redis.from_url(_rlj_server) as client:
        client.flushall()
    monkeypatch.setenv("REDIS_OM_URL", _rlj_server)  # for the programs that the test starts
    monkeypatch.delenv("RLJ_BACKEND", raising=False)
    with connected(_rlj_server):
        yield _rlj_server
