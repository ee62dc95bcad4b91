"""Applies a part of a cascade as a write of its own, ahead of the parents' deletion."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from rlj_om.backends.commands import chunks
from rlj_om.backends.store import Shard
from rlj_om.catalog.scans import run_on_shard
from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import Rule, read_or_none, value_reader
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op
from rlj_om.write import batches, hooks, limits
from rlj_om.write.draft import Draft, Rows
from rlj_om.write.intents import Delete

RowName = tuple[str, str]  # its table's key prefix, and its key

_ROWS_PER_FETCH = 100


class Link(NamedTuple):
    """A row's reference to a parent that is to be deleted."""

    row: RowName
    key: Any  # the value of its primary key
    shard: int  # the number of the row's shard
    rule: Rule
    parent: Any  # the value of the foreign key
    parent_row: RowName
    above: Link | None = None  # the link by which the cascade reached that parent, unless it began there


def _with_links_above(links: Sequence[Link]) -> list[Link]:
    """Return the links and all those that lead to them, each once, and after the one above it."""
    found: dict[int, Link] = {}
    for link in links:
        chain: list[Link] = []
        step: Link | None = link
        while step and id(step) not in found:
            chain.append(step)
            step = step.above
        found |= {id(each): each for each in reversed(chain)}
    return list(found.values())


def _keys_by_shard(related: RelatedStores, links: Sequence[Link]) -> dict[Shard, dict[str, Any]]:
    """Group the keys of the links' rows by shard. A table that has since gone, or been converted, may be left out."""
    keys: dict[Shard, dict[str, Any]] = defaultdict(dict)
    for link in links:
        prefix, key = link.row
        if prefix in related and link.shard < len(related[prefix].shards):
            keys[related[prefix].shards[link.shard]][key] = link.key
    return keys


class CascadeStep(Delete):
    """The intent to apply `on_delete` to some rows below a parent, and to leave that parent itself for later.

    A row is spared if it, or any row between it and the parent, has been moved elsewhere since it was listed.
    """

    __slots__ = ("links",)

    def __init__(self, table: Table, parent: Any, links: Sequence[Link]) -> None:
        super().__init__(table, parent)
        self.links = links

    def rows_needed(self, related: RelatedStores) -> dict[Shard, dict[str, Any]]:
        """Return the keys, as texts and values, of the rows that the step changes or confirms."""
        return _keys_by_shard(related, _with_links_above(self.links))

    def apply(self, draft: Draft) -> None:
        """Delete the rows in the draft, or clear their foreign keys."""
        intact = set()
        for link in _with_links_above(self.links):
            prefix, key = link.row
            store = draft.related.get(prefix)
            doc = draft.get(store, key) if store and link.rule in store.record.rules else None
            still_refers = doc and read_or_none(value_reader(link.rule.paths[0]), doc.data) == link.parent
            if still_refers and (link.above is None or id(link.above) in intact):
                intact.add(id(link))
        for link in (link for link in self.links if id(link) in intact):
            prefix, key = link.row
            if link.rule.on_delete == "cascade":
                draft.delete(draft.related[prefix], key, self.orphans.cleared)
            else:
                draft.orphan(draft.related[prefix], link.rule, link.parent, self.orphans.cleared)


def _fetch_rows(catalog: Catalog, table: Table, links: Sequence[Link], most_bytes: int) -> Op[Rows]:
    """Read the rows of these links, which spares the write an attempt. Raise LimitError past `most_bytes`."""
    related: RelatedStores = yield from catalog.related(table)
    known: Rows = defaultdict(dict)
    for shard, keys in _keys_by_shard(related, links).items():
        for some in chunks(list(keys), _ROWS_PER_FETCH):
            [texts] = yield from run_on_shard(shard, [shard.store.fetch_rows_command(shard, some)])
            known[shard.store] |= {key: Doc(text) for key, text in zip(some, texts, strict=True) if text}
            most_bytes -= sum(map(len, filter(None, texts)))
            if most_bytes < 0:
                raise limits.too_many_bytes()
    return known


def write_steps(catalog: Catalog, table: Table, parent: Any, links: Sequence[Link]) -> Op[None]:
    """Act on the links in their order, a batch at a time. `parent` is the key of any of the rows that they lead to."""

    def write(part: Sequence[Link], most_bytes: int) -> Op[None]:
        step = [CascadeStep(table, parent, part)]
        if hooks.hooked_tables((yield from catalog.with_retries(partial(catalog.related, table))), step):
            return (yield from hooks.write_in_transaction(catalog, step, None, None))
        known = yield from catalog.with_retries(partial(_fetch_rows, catalog, table, part, most_bytes))
        # The rows above are only confirmed. A smaller part would need them too, so their size does not count.
        own = set(map(id, part))
        above = [link for link in _with_links_above(part) if id(link) not in own]
        confirmed = yield from catalog.with_retries(partial(_fetch_rows, catalog, table, above, limits.MOST_BYTES))
        for store, rows in confirmed.items():
            known[store] |= rows
            most_bytes += sum(len(doc.text) for doc in rows.values() if doc)
        yield from batches.write_many_rows(catalog, step, known, None, None, most_bytes)

    writer = batches.AdaptiveBatchWriter()
    for batch in chunks(links, batches.BATCH):
        yield from writer.write(batch, write)
