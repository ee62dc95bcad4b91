"""Sends what has been paid for: `python -m models.worker [SHOP...]`. Any number of workers can run at once."""

import logging
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import UTC, datetime, timedelta

from models.sales import Shipment
from rlj_om import ConflictError, using

LEASE = timedelta(minutes=5)  # after which a shipment's worker is taken for dead

_log = logging.getLogger(__name__)


def work(send: Callable[[Shipment], None], batch: int = 5) -> int:
    """Send some shipments, and return how many were taken. One whose worker fails or dies is taken again later."""
    Shipment.find(Shipment.state == "packing", Shipment.changed < datetime.now(UTC) - LEASE).update(state="due")
    due = Shipment.find(Shipment.state == "due").sort_by("changed").include(Shipment.order)
    shipments = due.limit(batch).claim(state="packing", tries=Shipment.tries + 1)
    for shipment in shipments:
        try:
            send(shipment)
        except Exception:
            _log.exception("Shipment %s failed", shipment.id)
            continue
        shipment.state = "sent"
        with suppress(ConflictError):  # the lease ran out, and the shipment is another worker's now
            shipment.save()
    return len(shipments)


def main(shops: list[str]) -> None:
    """Send the shipments of these shops, or of the default one, until the process is stopped."""
    while True:
        taken = 0
        for shop in shops or [""]:
            with using(prefix=shop) if shop else nullcontext():
                taken += work(lambda shipment: print("Sent", shipment.order, flush=True))
        time.sleep(0 if taken else 0.5)


if __name__ == "__main__":
    main(sys.argv[1:])
