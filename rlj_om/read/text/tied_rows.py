"""Puts the rows that tie in a search's score into the order of their primary keys, without fetching any of them.

The index knows each row by a number, and can tell its key. An `Op[T]` is a generator that yields its I/O for a sync or
async driver to do, and returns a T.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rlj_om.backends.commands import chunks
from rlj_om.backends.keys import value_of_row_key
from rlj_om.backends.store import Shard, Store
from rlj_om.backends.text_lookups import TextIndex
from rlj_om.read.snapshot import Snapshot
from rlj_om.read.text.postings import read_labelled_parts
from rlj_om.schema.tables.table import Column
from rlj_om.schema.text.search import TextSearch
from rlj_om.schema.values import kinds
from rlj_om.wire.effects import Op

_KEYS_IN_A_PART = 1000
_KEYS_LABEL = 0  # under which the script's reply lists the keys, in the order in which they were asked for
_PARTS_IN_A_REQUEST = 8  # about what one script gets through


class TiedRow(NamedTuple):
    """A row of the index, by its primary key's value."""

    key: Any
    shard_prefix: str
    number: int


def can_order_ties(store: Store, key: Column, search: TextSearch) -> bool:
    """Tell whether the index's keys give the order of this primary key, and no score is rounded above its bound."""
    # A key's text does not give its order if a serializer has `reshaped` it, if it ignores case (`fold`), or if it is
    # an enum whose rows are named after its members (`key_names`).
    is_spelt_plainly = key.kind in (kinds.INT, kinds.TEXT) and not (key.reshaped or key.path.fold)
    # A score and its bound may add up the weighted fields in different orders. That can change the rounding only with
    # three or more fields, and not if the weights are whole quarters, which floats hold exactly.
    has_exact_sums = len(search.fields) < 3 or all(field.weight % 0.25 == 0 for field in search.fields)
    return is_spelt_plainly and not store.record.key_names and has_exact_sums


def in_key_order(snapshot: Snapshot, index: TextIndex, numbers: Mapping[Shard, list[int]]) -> Op[list[TiedRow]]:
    """Return the rows with these numbers, sorted by key. Any that has gone is among the snapshot's old versions."""
    parts = {
        shard: [index.keys_of(list(some), _KEYS_LABEL) for some in chunks(own, _KEYS_IN_A_PART)]
        for shard, own in numbers.items()
    }
    replies, _ = yield from read_labelled_parts(snapshot, parts, most_at_once=_PARTS_IN_A_REQUEST)
    return sorted(
        TiedRow(value_of_row_key(index.store.key_kind, names={}, key=key.decode()), shard.prefix, number)
        for shard, own in numbers.items()
        for key, number in zip(replies[shard][_KEYS_LABEL], own, strict=True)
        if isinstance(key, bytes)  # a row that has gone has no key
    )
