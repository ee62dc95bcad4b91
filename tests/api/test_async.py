"""Each call that does I/O has an async twin. Other tests run through the twins by the `db` fixture."""

import asyncio
import inspect

import pytest

import rlj_om
from rlj_om import JsonModel, Rows
from tests.support.small_shop import ids, stocked

CALLS = {
    JsonModel: "get get_many all_pks save update add delete delete_many expire persist",
    Rows: "all execute stream first one one_or_none exists count page get_item explain update delete",
    rlj_om: "migrate check convert",
}
SYNC_ONLY = ("pipeline", "pipeline_verifier")  # redis-py's pipelines are sync


@pytest.mark.parametrize(("owner", "name"), [(owner, name) for owner in CALLS for name in CALLS[owner].split()])
def test_a_twin_takes_the_same_arguments(owner, name):
    call, twin = inspect.signature(getattr(owner, name)), inspect.signature(getattr(owner, f"a{name}"))
    shared = [p for p in call.parameters.values() if p.name not in SYNC_ONLY]
    if name == "save":  # without `pipeline` the places would differ, so the twin takes only names
        shared[1:] = [p.replace(kind=p.KEYWORD_ONLY) for p in shared[1:]]
    assert shared == list(twin.parameters.values())
    if name not in ("stream", "all_pks"):
        assert inspect.iscoroutinefunction(getattr(owner, f"a{name}"))
        assert call.return_annotation == twin.return_annotation


def test_one_query_in_two_event_loops(each_backend):
    shop = stocked(each_backend)
    query = shop.Client.find().left_join(shop.Order).sort_by("id")

    async def ask():
        together = await asyncio.gather(*(query.aall() for _ in range(5)))
        return [*together, [row async for row in query], [row async for row in query.astream()]]

    for _ in range(2):
        assert list(map(ids, asyncio.run(ask()))) == [[(1, 10), (2, 11), (2, 12), (3, None)]] * 7
