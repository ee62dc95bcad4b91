"""The drawn transactions at length."""

import os

import pytest

from rlj_om.transactions import footprints
from tests.support.drawn_transactions import interleaved, play, racing


@pytest.mark.skipif(os.environ.get("RLJ_FAULTS") != "long", reason="`make faults` runs it")
@pytest.mark.parametrize("run", [interleaved, racing])
@pytest.mark.parametrize("small", [1000, 0], ids=["by lookups", "by the log"])
def test_concurrent_transactions_are_serializable(each_backend, run, small, monkeypatch):
    monkeypatch.setattr(footprints, "MOST_ROWS", small)
    play(each_backend, run, rounds=400)
