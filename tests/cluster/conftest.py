import pytest

from tests.support.busy_shop import using


@pytest.fixture
def cluster(shared_server):
    """Three primaries, and six partitions for the models that ask."""
    with using(shared_server("cluster"), partitions=6) as db:
        yield db
