"""Makes a write that calls `on_write` in a transaction of its own, where the caller has opened none."""

from collections.abc import Sequence
from functools import partial

from rlj_om.api.blocks.transaction import run_callbacks
from rlj_om.catalog.tables import Catalog
from rlj_om.transactions.block import Block
from rlj_om.transactions.contention import Contender
from rlj_om.transactions.ending import Ending
from rlj_om.wire.effects import Compute, Op
from rlj_om.write import hooks
from rlj_om.write.commit import PipelineRunner
from rlj_om.write.intents import Intent
from rlj_om.write.reservations import RowReservation


def write_in_transaction(
    catalog: Catalog, intents: Sequence[Intent], carrier: PipelineRunner | None, reservation: RowReservation | None
) -> Op[None]:
    """Commit intents together with what their hooks write. They keep the meaning that they have outside a block."""
    contender = Contender()
    contender.reservation = reservation or contender.reservation
    block = Block(contender)
    block.is_implicit = True
    block.adopt(catalog, intents, carrier)
    try:
        yield from Ending(block).commit()
    finally:
        contender.leave()
        block.close()
    if block.callbacks:
        yield Compute(partial(run_callbacks, block.callbacks))


hooks.write_in_transaction = write_in_transaction
