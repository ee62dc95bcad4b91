"""Settings for the whole run. The fixtures that several folders share are in tests/support."""

import gc

import pytest
from hypothesis import HealthCheck, settings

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
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _free_earlier_models():
    gc.collect()  # or a call that covers every model would meet those of earlier modules' tests
