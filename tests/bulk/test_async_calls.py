"""`aload` and `aexport` do what `load` and `export` do, without holding up the event loop."""

import asyncio
import io
import threading

import pytest

import rlj_om
from rlj_om import Field, bulk


@pytest.fixture
def item(each_backend):
    class Item(each_backend.base(), index=True):
        id: int = Field(primary_key=True)

    return Item


def test_rows_are_loaded_and_exported_for_the_tenant_in_force(item, each_backend):
    async def copy():
        output = io.BytesIO()
        with rlj_om.using(prefix=each_backend.prefix):
            assert await bulk.aload(item, io.BytesIO(b"id\n7\n")) == 1
            assert await bulk.aexport(item, output, format="jsonl") == 1
        return output.getvalue()

    assert asyncio.run(copy()) == b'{"id":7}\n'
    assert item.find().count() == 0


def test_a_load_joins_the_open_transaction(item):
    async def load_and_fail():
        async with rlj_om.transaction():
            await bulk.aload(item, io.BytesIO(b"id\n7\n"))
            assert await item.find().acount() == 1
            raise KeyError

    with pytest.raises(KeyError):
        asyncio.run(load_and_fail())
    assert item.find().count() == 0


def test_a_load_that_is_cancelled_while_it_checks_writes_nothing(item):
    async def cancel():
        loop, checking, resume = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

        def progress(what, rows):
            loop.call_soon_threadsafe(checking.set)
            resume.wait(10)

        file = io.BytesIO("\n".join(["id", *map(str, range(100))]).encode())
        loading = asyncio.create_task(bulk.aload(item, file, progress=progress))
        await checking.wait()
        loading.cancel()
        await asyncio.sleep(0)
        resume.set()
        await loading

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel())
    assert item.find().count() == 0
