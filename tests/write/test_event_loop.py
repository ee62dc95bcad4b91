"""Large writes leave an event loop free, and the collector on."""

import asyncio
import gc
import os
import threading
import time

import pytest

from rlj_om import ConflictError, Field, transaction


def rows(db, noted):
    class Row(db.base()):
        id: int = Field(primary_key=True)
        hits: int = Field(default=0, index=True)

        def before_save(self):
            noted.add((threading.current_thread() is threading.main_thread(), gc.isenabled()))

    return Row


def test_a_large_write_is_worked_out_in_a_thread(each_backend):
    noted, thresholds = set(), gc.get_threshold()
    Row = rows(each_backend, noted)

    def made():
        for n in range(1000):
            noted.add((True, gc.isenabled()))
            yield Row(id=n)

    Row.add(made())
    asyncio.run(Row.find(Row.id < 5).aupdate(hits=1))
    assert noted == {(True, True)}
    noted.clear()
    assert asyncio.run(Row.find().aupdate(hits=Row.hits + 1)) == 1000
    assert noted == {(False, True)}
    assert (Row.find(Row.hits == 1).count(), gc.get_threshold()) == (995, thresholds)


def test_a_large_transaction_still_rechecks_its_reads(each_backend):
    Row = rows(each_backend, set())
    Row(id=-1).save()
    with pytest.raises(ConflictError), transaction():
        assert Row.find(Row.hits == 7).count() == 0
        rival = threading.Thread(target=Row(id=-1, hits=7).save)
        rival.start()
        rival.join()
        Row.add([Row(id=n) for n in range(1000)])
    assert Row.find().count() == 1


@pytest.mark.skipif(os.environ.get("RLJ_FAULTS") != "long", reason="it takes half a minute")
def test_no_turn_of_the_loop_waits_long_for_the_largest_update(each_backend):
    Row = rows(each_backend, set())
    Row.add(Row(id=n) for n in range(99_000))

    async def longest_wait():
        task, longest = asyncio.ensure_future(Row.find().aupdate(hits=Row.hits + 1)), 0
        while not task.done():
            before = time.process_time()
            await asyncio.sleep(0.001)
            longest = max(longest, time.process_time() - before)
        assert await task == 99_000
        return longest

    assert asyncio.run(longest_wait()) < 0.05
