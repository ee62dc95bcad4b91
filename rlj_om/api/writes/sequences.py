"""Hands out automatic keys. A table's sequence stays above every key that was saved, even one it did not give."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from rlj_om.api.connection import catalog_of, with_store
from rlj_om.backends.store import Store
from rlj_om.read import answers
from rlj_om.schema.tables.table import Table
from rlj_om.scripts import sources
from rlj_om.scripts.calls import run_script
from rlj_om.scripts.write_protocol import SequenceArguments, SequenceReply
from rlj_om.transactions.block import Block, current
from rlj_om.transactions.spare_keys import SpareKeys
from rlj_om.wire.effects import Op
from rlj_om.wire.server import ScriptCall

UNNUMBERED = 1  # passes validation in place of a key that its row is yet to be given
_LARGEST = 2**63 - 1
_SECONDS_TRUSTED = 5.0  # seconds before the table is again searched for keys that other programs have stored

_known_positions: WeakKeyDictionary[Store, tuple[int, float]] = WeakKeyDictionary()  # the sequence, and until when
# The numbers that the sequence will give if no other process takes any, or None once one has.
_next_numbers: WeakKeyDictionary[Store, Iterator[int] | None] = WeakKeyDictionary()


def guess_next_key(store: Store) -> int | None:
    """Return the key that the sequence is likely to give next, or None if the server must be asked for one.

    The write that uses it confirms the guess and moves the sequence, so the key costs no round trip of its own.
    """
    numbers, (_, until) = _next_numbers.get(store), _known_positions.get(store, (0, 0.0))
    is_beside_rows = store.shards[0].prefix == store.home_prefix  # else no one script has both the sequence and the row
    if not (numbers and is_beside_rows and time.monotonic() < until):
        return None
    number = next(numbers)
    return number if number < _LARGEST else None


def stop_guessing(store: Store) -> None:
    """Ask the server for the table's keys for the next few seconds, since a guess has failed."""
    _next_numbers[store] = None


def new_keys(table: Table, given: Sequence[Any]) -> Op[list[int | None]]:
    """Return a new key for each given key that is None, and None for each other. Move the sequence past those."""
    wanted = sum(key is None for key in given)
    highest = max((number for number in map(_as_int, given) if number < _LARGEST), default=0)
    block = current()
    numbers = _take_in_block(block, table, highest, wanted) if block else reserve(table, highest, wanted)
    new = iter((yield from numbers))
    return [next(new) if key is None else None for key in given]


def _take_in_block(block: Block, table: Table, above: int, count: int) -> Op[Sequence[int]]:
    """Take `count` rising numbers greater than `above`. A transaction that keeps asking reserves ever more ahead."""
    name, reads_made = (catalog_of(table), table.prefix), block.reads_made()
    spare = block.spare_keys.pop(name, None)  # so that no other thread of the block is given the same numbers
    # A read may have shown another writer's keys, which later ones must exceed, so it makes the spare ones useless.
    if spare is None or spare.reads_made != reads_made:
        spare = SpareKeys(reads_made)
    usable = spare.above(above)
    taken, left = [*usable[:count]], usable[count:]
    missing = count - len(taken)
    if missing or not usable:  # even if no number is wanted, the sequence may have to move past `above`
        has_room_to_spare = max(above, spare.numbers.stop) < _LARGEST // 2
        ahead = spare.how_many_more if missing and has_room_to_spare else 0
        reserved = yield from reserve(table, above, missing + ahead)
        taken, left = [*taken, *reserved[:missing]], reserved[missing:]
    block.spare_keys[name] = SpareKeys(reads_made, left, spare.requests + bool(count))
    return taken


def reserve(table: Table, above: int, count: int) -> Op[range]:
    """Take `count` consecutive numbers from the table's sequence, all greater than `above`."""
    last = yield from with_store(table, lambda store: _advance(table, store, above, count))
    return range(last - count + 1, last + 1)


def forget_position(table: Table) -> None:
    """Forget how far the sequence has got, since a number was taken. The next call looks at the stored keys."""
    if store := catalog_of(table).bound_stores.get(table):
        _known_positions.pop(store, None)
    if block := current():
        block.spare_keys.pop((catalog_of(table), table.prefix), None)


def _as_int(key: Any) -> int:
    """Return the key as an int, or 0 if it is not one."""
    try:
        return int(key)
    except (TypeError, ValueError, OverflowError):  # validation will refuse it
        return 0


def _advance(table: Table, store: Store, floor: int, count: int) -> Op[int]:
    """Raise the sequence to at least `floor`, add `count`, and return its value. Send nothing if it is there."""
    reached, until = _known_positions.get(store, (0, 0.0))
    if time.monotonic() >= until:
        _next_numbers.pop(store, None)
        floor, until = max(floor, (yield from _highest_stored(table))), time.monotonic() + _SECONDS_TRUSTED
    elif not count and floor <= reached:
        return reached
    args = SequenceArguments(prefix=store.home_prefix, version=store.record.version, floor=max(floor, 0), wanted=count)
    last = int(
        SequenceReply._make(
            (yield from run_script(store.server, ScriptCall(sources.SEQUENCE, store.home_prefix, args)))
        ).last
    )
    _known_positions[store] = (last, until)
    if _next_numbers.get(store, True):
        _next_numbers[store] = itertools.count(last + 1)
    return last


def _highest_stored(table: Table) -> Op[int]:
    """Return the greatest primary key in the table, or 0."""
    model: Any = table.model
    query = model.find(model.pk < _LARGEST).select(model.pk).sort_by("-" + table.key.names[0]).limit(1)
    return max((key for (key,) in (yield from answers.rows(*query._bound_query()))), default=0)
