"""Finds the writes that may call an `on_write` hook. Those are made in a transaction, which the hook's writes join."""

from collections.abc import Callable, Sequence

from rlj_om.catalog.tables import Catalog, RelatedStores
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op
from rlj_om.write.commit import PipelineRunner
from rlj_om.write.intents import Intent
from rlj_om.write.reservations import RowReservation

# Transactions are built on this package, so api/blocks/hooked_writes.py supplies the function.
write_in_transaction: Callable[[Catalog, Sequence[Intent], PipelineRunner | None, RowReservation | None], Op[None]]


def hooked_tables(related: RelatedStores, intents: Sequence[Intent]) -> dict[str, Table]:
    """Return, by key prefix, the tables with an `on_write` hook whose rows these writes may change."""
    hooked, may_cascade = {}, False
    for intent in intents:
        may_cascade = may_cascade or not intent.may_need_memory
        if intent.table.triggers.on_write:
            hooked[intent.table.prefix] = intent.table
    if may_cascade:
        for prefix, store in related.items():
            table = getattr(store.model, "__table__", None)
            if table and table.triggers.on_write and any(rule.on_delete != "restrict" for rule in store.record.rules):
                hooked.setdefault(prefix, table)
    return hooked
