"""The estimate that `max_bytes` limits is near what a cached table really takes."""

import gc
import tracemalloc
from decimal import Decimal
from uuid import UUID

import pytest

from rlj_om import Cache, Field
from rlj_om.cache import mirror
from tests.cache.test_kept_in_memory import copy_of
from tests.support.lookup_tables import model
from tests.support.servers import wait_until

ROWS = 1500
SHAPES = {  # the type of an indexed field, and its value in each row
    "decimals": (Decimal, Decimal),
    "uuids": (UUID, lambda n: UUID(int=n << 100)),
    "pairs of equal values": (int, lambda n: n // 2),
    "long lists": (list[str], lambda n: [f"{n}x{item}" for item in range(20)]),
    "one wide character": (str, lambda n: "x" * 200 + f"😀{n % 5}"),
}


def memory_of_a_new_copy(Row):
    for each in list(mirror._mirrors.values()):
        each.clear()
    tracemalloc.start()
    try:
        Row.get(0)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", SHAPES)
def test_the_estimate_follows_the_rows(plain_db, shape):
    annotation, value_of = SHAPES[shape]
    Row = model(plain_db, plain_db.base(), meta={"cache": Cache()}, value=(annotation, Field(index=True)))
    Row.add([Row(id=n, value=value_of(n)) for n in range(ROWS)])
    Row.get(0)  # so that only the copy is new when it is measured
    used = min(memory_of_a_new_copy(Row) for _ in range(2))  # one of Python's own tables may grow during a load
    assert 0.75 < sum(shard.size for shard in copy_of(Row).shards) / used < 1.6

    Row.find().delete()
    wait_until(lambda: not Row.find().all() and not any(s.texts for s in copy_of(Row).shards), "the copy to empty")
    assert sum(shard.size for shard in copy_of(Row).shards) == 0
