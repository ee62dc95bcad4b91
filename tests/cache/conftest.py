import pytest

from rlj_om.cache import mirror


@pytest.fixture(autouse=True)
def _forget_copies():
    """Ends the follower, which later tests do not expect."""
    yield
    for held in list(mirror._mirrors.values()):
        held.clear()
