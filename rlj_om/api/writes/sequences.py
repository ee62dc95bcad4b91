"""Automatic keys. A table's sequence stays above every key that was saved, whether it gave that key or not."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from rlj_om.api.connection import catalog_of, with_store
from rlj_om.backends.store import Store
from rlj_om.read import answers
from rlj_om.schema.tables.table import Table
from rlj_om.scripts import sources
from rlj_om.scripts.calls import run_script
from rlj_om.scripts.write_protocol import SequenceArguments, SequenceReply
from rlj_om.wire.effects import Op
from rlj_om.wire.server import ScriptCall

UNNUMBERED = 1  # passes validation in place of a key that its row is yet to be given
_LARGEST = 2**63 - 1
_TRUSTED = 5.0  # seconds before the table is again searched for keys that other programs have stored

_reached: WeakKeyDictionary[Store, tuple[int, float]] = WeakKeyDictionary()  # the sequence, and until when


def numbers(table: Table, given: Sequence[Any]) -> Op[list[int | None]]:
    """For each key that is None, a new one; for each other, None."""
    wanted = sum(key is None for key in given)
    highest = max((number for key in given if (number := _whole(key)) < _LARGEST), default=0)
    new = iter((yield from reserve(table, highest, wanted)))
    return [next(new) if key is None else None for key in given]


def reserve(table: Table, above: int, count: int) -> Op[range]:
    last = yield from with_store(table, lambda store: _advance(table, store, above, count))
    return range(last - count + 1, last + 1)


def distrust(table: Table) -> None:
    """A number turned out to be taken."""
    if store := catalog_of(table).bound.get(table):
        _reached.pop(store, None)


def _whole(key: Any) -> int:
    try:
        return int(key)
    except (TypeError, ValueError, OverflowError):  # validation will refuse it
        return 0


def _advance(table: Table, store: Store, floor: int, count: int) -> Op[int]:
    reached, until = _reached.get(store, (0, 0.0))
    if time.monotonic() >= until:
        floor, until = max(floor, (yield from _highest_stored(table))), time.monotonic() + _TRUSTED
    elif not count and floor <= reached:
        return reached
    args = SequenceArguments(prefix=store.home, version=store.record.version, floor=max(floor, 0), wanted=count)
    last = int(
        SequenceReply._make((yield from run_script(store.server, ScriptCall(sources.SEQUENCE, store.home, args)))).last
    )
    _reached[store] = (last, until)
    return last


def _highest_stored(table: Table) -> Op[int]:
    model: Any = table.model
    query = model.find(model.pk < _LARGEST).select(model.pk).sort_by("-" + table.key.names[0]).limit(1)
    return max((key for (key,) in (yield from answers.rows(*query._bound_query()))), default=0)
