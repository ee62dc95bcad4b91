import pytest

from tests.instants.conftest import small_pages  # noqa: F401
from tests.instants.shop import using


@pytest.fixture
def cluster(shared_server):
    """Three primaries, and six partitions for the models that ask."""
    with using(shared_server("cluster"), partitions=6) as db:
        yield db
