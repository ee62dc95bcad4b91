"""Sorting in steps gives what one stable sort does."""

import random
from operator import itemgetter

import pytest

from rlj_om.read import sorting


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("values", [1, 3, 10**6])
@pytest.mark.parametrize("count", [64, 65, 128, 1000])
def test_it_is_stable(monkeypatch, count, values, descending):
    monkeypatch.setattr(sorting, "RUN_LENGTH", 64)
    draw = random.Random(count).randrange
    rows = [(draw(values), number) for number in range(count)]
    expected = sorted(rows, key=itemgetter(0), reverse=descending)
    turns = list(sorting.sort(rows, [(itemgetter(0), descending)]))
    assert rows == expected
    assert len(turns) >= (count - 1) // 64
