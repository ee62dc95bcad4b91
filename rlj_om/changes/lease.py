"""The lease that makes one of several consumers with a name the active one, and lets it move their position."""

import secrets
import threading
from contextlib import suppress
from contextvars import Context
from typing import NamedTuple

from rlj_om.catalog.tables import Catalog
from rlj_om.errors import RljError
from rlj_om.scripts import sources
from rlj_om.scripts.calls import Retryable, run_script
from rlj_om.wire import blocking
from rlj_om.wire.effects import Op
from rlj_om.wire.server import ScriptCall

LEASE_SECONDS = 5.0  # how long after the active consumer's death another takes over


class PositionMove(NamedTuple):
    """A move of a consumer's position, which is made only if the stored position is `before`."""

    before: str
    after: str
    required_entry: str = ""  # the id of a feed's entry that a failover or a restore must not have taken away


_NO_MOVE = PositionMove("", "")


class Lease:
    """A consumer's claim to be the active one. A thread renews it, however long the consumer takes over a change."""

    def __init__(self, catalog: Catalog, home: str, name: str) -> None:
        """Prepare a lease without taking it. `home` starts the table's keys, and `name` is the consumer's."""
        self._catalog = catalog
        self._home = home
        self._name = name
        self._token = secrets.token_hex(12)  # tells this holder from other consumers with the name
        self._ended = threading.Event()
        self._renewer: threading.Thread | None = None

    def _call(self, seconds: float, move: PositionMove = _NO_MOVE) -> Op[str | None]:
        """Do as `hold` does, once, with a lease of this many seconds. With 0, give the lease up."""
        arguments = (self._home, self._name, self._token, round(seconds * 1000), *move)
        call = ScriptCall(sources.CONSUMER, self._home, arguments)
        _, is_held, position = yield from run_script(self._catalog.server, call)
        return position.decode() if is_held else None

    def hold(self, move: PositionMove = _NO_MOVE) -> Op[str | None]:
        """Take or renew the lease, and make the move if its conditions hold.

        Return the stored position, which is empty for a new consumer, or None if another has the lease.
        """
        position = yield from self._call(LEASE_SECONDS, move)
        if position is not None and not self._renewer:
            # An empty Context keeps the thread out of the caller's transaction and `using()` blocks.
            self._renewer = threading.Thread(
                target=Context().run, args=(self._renew,), name="rlj-om lease", daemon=True
            )
            self._renewer.start()
        return position

    @property
    def is_from_parent_process(self) -> bool:
        return self._renewer is not None and not self._renewer.is_alive()

    def release(self) -> Op[None]:
        """Give the lease up now."""
        self.end()
        yield from self._call(0)

    def end(self) -> None:
        """Have the lease given up, without waiting for that."""
        self._ended.set()

    def _renew(self) -> None:
        while not self._ended.wait(LEASE_SECONDS / 5):
            self._try(LEASE_SECONDS)
        self._try(0)

    def _try(self, seconds: float) -> None:
        with suppress(RljError, Retryable):  # the consumer's own calls report what is wrong
            blocking.advance(self._call(seconds))
