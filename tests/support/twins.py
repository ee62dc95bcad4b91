"""Runs a test that was written against the sync API through the async one."""

import asyncio
import inspect
import threading
from contextlib import contextmanager

import pytest

import rlj_om
from rlj_om import Query, RedisModel, Transaction


def twins_of(owner):
    """The names of the calls that have an async twin."""
    return [name for name in dir(owner) if not name.startswith("_") and hasattr(owner, f"a{name}")]


@contextmanager
def async_calls(wanted=True):
    """Within the block, each sync call awaits its twin on one event loop in another thread."""
    if not wanted:
        yield
        return
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def wait(awaitable):
        async def run():
            return await awaitable

        return asyncio.run_coroutine_threadsafe(run(), loop).result()

    def pull(rows):
        try:
            while True:
                yield wait(anext(rows))
        except StopAsyncIteration:
            return
        finally:
            if loop.is_running():
                wait(rows.aclose())

    def redirect(original, twin):
        def call(*args, **options):
            if "pipeline" in options:  # redis-py's pipelines are sync
                return original(*args, **options)
            result = twin(*args, **options)
            return pull(result) if inspect.isasyncgen(result) else wait(result)

        return call

    with pytest.MonkeyPatch.context() as patch:
        classes = [cls for cls in (*RedisModel.__mro__, *Query.__mro__) if cls.__module__.startswith("rlj_om.")]
        for owner in (*classes, rlj_om):
            for name in vars(owner).keys() & twins_of(owner):
                original, twin = vars(owner)[name], vars(owner)[f"a{name}"]
                if isinstance(original, classmethod):
                    patch.setattr(owner, name, type(original)(redirect(original.__func__, twin.__func__)))
                else:
                    patch.setattr(owner, name, redirect(original, twin))
        patch.setattr(Transaction, "__exit__", lambda self, *failure: wait(self.__aexit__(*failure)))
        try:
            yield
        finally:
            wait(loop.shutdown_asyncgens())
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()
