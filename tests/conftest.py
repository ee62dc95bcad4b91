"""Settings for the whole run. The fixtures that several folders share are in tests/support."""

import gc

import pytest
from hypothesis import HealthCheck, settings

from rlj_om.api import registry
from rlj_om.wire import pool

pytest.register_assert_rewrite("tests.support")
pytest_plugins = [
    "tests.support.databases",
    "tests.support.spare_servers",
    "tests.support.terminal",
    "tests.support.traffic",
]

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # what importing makes is no garbage
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Models are never freed. Unless they are set aside, each full collection walks those of all earlier tests."""
    gc.collect()
    for survivor in pool._pools:  # once set aside, it would keep its sockets for good
        if survivor.idle:
            survivor.close_idle()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _local_models():
    """Setting a table up looks at every known model, so those that a module's tests declared are forgotten after it."""
    before = set(registry._scopes)
    yield
    for place in set(registry._scopes) - before:
        if "<locals>" in place:
            del registry._scopes[place]
