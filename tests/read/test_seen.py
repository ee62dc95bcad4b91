"""The ledger gives the same answers in memory and in its file."""

import random
from datetime import date

import pytest

from rlj_om.read.seen import SeenKeys


@pytest.mark.parametrize("in_memory", [3, 40, 10_000])
@pytest.mark.parametrize("spelt", [int, str, lambda n: 2**70 + n])
def test_a_row_keeps_its_first_value(in_memory, spelt):
    chance, ledger, first = random.Random(in_memory), SeenKeys(in_memory), {}
    for _ in range(200):
        keys, sure = [spelt(n) for n in chance.sample(range(900), 8)], chance.random() < 0.9
        values = [first[key] if sure and key in first else chance.randrange(3) for key in keys]
        steady = [key for key, value in zip(keys, values, strict=True) if first.setdefault(key, value) == value]
        assert ledger.only_consistent(keys, keys, values, sure) == steady


@pytest.mark.parametrize("in_memory", [3, 40, 10_000])
@pytest.mark.parametrize("spelt", [int, lambda n: (n, "a"), date.fromordinal])
@pytest.mark.parametrize("last", [False, True])
def test_noted_keys_are_not_fresh(in_memory, spelt, last):
    seen = SeenKeys(in_memory)
    for start in range(1, 100, 10):
        seen.note([spelt(n) for n in range(start, start + 10)])
    keys = [spelt(n) for n in (1, 200, 55, 100, 200, 101)]
    seen.enter_noted(keys if last else None)
    assert seen.only_new(keys, keys) == [spelt(200), spelt(101)]
