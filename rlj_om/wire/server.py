"""A server or a cluster: routing a script to its node, and trying again when that is safe."""

import binascii
import time
from collections.abc import Callable
from typing import Any

import redis
from redis import exceptions

from rlj_om.errors import RljError, ServerError, SnapshotError, UnreachableError
from rlj_om.wire.effects import Exchange, Op, Sleep
from rlj_om.wire.endpoint import Endpoint
from rlj_om.wire.scripts import Script

SLOTS = 16384
PATIENCE = 30.0  # seconds to wait out a restart, a failover, a slot's move or another client's script
_PASSING = ("ASK", "TRYAGAIN", "MOVED", "CLUSTERDOWN", "MASTERDOWN", "BUSY", "LOADING")
_CLOCK_AGE = 10.0
_AUDIT_EVERY = 1.0


def slot_of(key: str) -> int:
    tag, closed, _ = key.partition("{")[2].partition("}")
    return binascii.crc_hqx((tag if tag and closed else key).encode(), 0) % SLOTS


class Call:
    """A script to run where the keys that start with `home` live."""

    __slots__ = ("args", "exchange", "home", "repeatable", "script")

    def __init__(self, script: Script, home: str, args: list[Any], repeatable: bool = True) -> None:
        self.script = script
        self.home = home
        self.args = args
        self.repeatable = repeatable  # False if it advances a cursor
        self.exchange: Exchange | None = None

    def command(self, by_source: bool = False) -> tuple[Any, ...]:
        script = self.script
        head = (script.by_source, script.source) if by_source else (script.by_sha, script.sha)
        # Two keys that never exist make a moving slot refuse the script, not run it on half the keys.
        return (*head, 2, self.home + "rlj:a", self.home + "rlj:b", *self.args)


class Server:
    def __init__(self, seeds: list[Endpoint], remap: Callable[[Any], Any] | None = None) -> None:
        self.seed = seeds[0]
        self.cluster = False
        self.known = False
        self._remap = remap
        self._nodes = {seed.address: seed for seed in seeds}
        self._owners: list[Endpoint] = []
        self._clock = (0, -_CLOCK_AGE)  # the server's milliseconds, and our monotonic seconds then
        self._audited: dict[int, float] = {}

    def __str__(self) -> str:
        return str(self.seed)

    def slot(self, key: str) -> int:
        """Keys with the same number can be used in one script."""
        return slot_of(key) if self.cluster else 0

    def audit_due(self, slot: int) -> bool:
        """Whether the next script should look at the eviction policy, which can change at any time."""
        return time.monotonic() >= self._audited.get(slot, 0.0)

    def audited(self, slot: int) -> None:
        self._audited[slot] = time.monotonic() + _AUDIT_EVERY

    def set_clock(self, milliseconds: int) -> None:
        self._clock = (milliseconds, time.monotonic())

    def now(self) -> int | None:
        """The server's time in milliseconds, if it has been heard lately."""
        age = time.monotonic() - self._clock[1]
        return self._clock[0] + int(age * 1000) if age < _CLOCK_AGE else None

    def discover(self) -> Op[Exception | None]:
        """Learns whether this is a cluster, and who owns each slot. Returns the error if no node answers."""
        error = None
        for node in list(self._nodes.values()):
            exchange = Exchange(node, ("CLUSTER", "SLOTS"))
            yield exchange
            error = exchange.error
            if isinstance(error, redis.ResponseError) and exchange.sent and not self.cluster:
                self.known = True
                return None
            if not error:
                owners = [node] * SLOTS
                for first, last, (host, port, *_), *_ in exchange.reply:
                    address = (host.decode() if host and host != b"?" else node.address[0], port)
                    address = self._remap(address) if self._remap else address
                    if address not in self._nodes:
                        self._nodes[address] = self.seed.at(*address)
                    owners[first : last + 1] = [self._nodes[address]] * (last + 1 - first)
                self._owners, self.cluster, self.known = owners, True, True
                return None
            self._nodes[node.address] = self._nodes.pop(node.address)  # ask it last next time
        return error

    def open(self) -> Op[None]:
        for attempt in range(3):
            error = yield from self.discover()
            if error is None or isinstance(error, exceptions.BusyLoadingError):
                self.known = error is None or not self.cluster
                return
            if isinstance(error, exceptions.TimeoutError):
                break
            yield Sleep(0.02 * attempt)
        assert error
        raise self.explain(self.seed, error, "", unsure=False)

    def _exchange(self, call: Call, wait: bool, by_source: bool = False) -> Exchange:
        node = self._owners[slot_of(call.home)] if self.cluster else self.seed
        call.exchange = Exchange(node, call.command(by_source), wait)
        return call.exchange

    def start(self, call: Call) -> Op[None]:
        """Sends a call without waiting, so that the server works while we do."""
        yield self._exchange(call, wait=False)

    def finish(self, call: Call) -> Op[Any]:
        """The reply to a call, which is sent now if it was not started."""
        exchange = call.exchange or self._exchange(call, wait=True)
        if not exchange.done:
            exchange.wait = True
            yield exchange
        return (yield from self._recover(call, exchange)) if exchange.error else exchange.reply

    def _recover(self, call: Call, exchange: Exchange) -> Op[Any]:
        deadline = time.monotonic() + PATIENCE
        unsure = False  # an attempt may have been run
        failures = 0
        while error := exchange.error:
            code = getattr(error, "status_code", None) or str(error).partition(" ")[0]
            if code != "NOSCRIPT":
                failures += 1
                broken = code not in _PASSING and not isinstance(error, redis.ResponseError)
                unsure |= broken and exchange.sent
                if unsure and not call.repeatable:
                    raise SnapshotError(f"The connection to {exchange.endpoint} broke during a long read.")
                if isinstance(error, exceptions.AuthenticationError):
                    again = False
                elif broken:  # a lone server that is down is reported at once, unless a write is in doubt
                    again = self.cluster or (unsure and call.script.writes and self._in_doubt(error, failures))
                    again |= failures < 3 and not isinstance(error, exceptions.TimeoutError)
                elif code == "READONLY":  # after a failover the name may lead elsewhere
                    exchange.endpoint.idle = []
                    again = failures < 2 and call.script.writes
                else:
                    again = code in _PASSING
                if not again or time.monotonic() > deadline:
                    raise self.explain(exchange.endpoint, error, call.home, unsure and call.script.writes)
                yield Sleep(min(0.002 * (2 ** min(failures, 8) - 2), 0.25))
                if self.cluster or code == "MOVED":
                    yield from self.discover()
            # NOSCRIPT means that nothing ran, so sending the source is safe.
            exchange = self._exchange(call, wait=True, by_source=code == "NOSCRIPT")
            yield exchange
        return exchange.reply

    @staticmethod
    def _in_doubt(error: Exception, failures: int) -> bool:
        """Whether to go on asking what became of a write: for about five seconds if the server is down."""
        return failures < 25 or isinstance(error, exceptions.TimeoutError)

    def explain(self, node: Endpoint, error: Exception, home: str, unsure: bool) -> RljError:
        about = f" (keys {home}*)" if home else ""
        outcome = " The write was applied whole or not at all; read the row to learn which." if unsure else ""
        detail = str(error).partition(" script: ")[0]
        if password := node.settings.get("password"):
            detail = detail.replace(str(password), "***") if len(str(password)) > 3 else detail
        problem: RljError
        if isinstance(error, exceptions.AuthenticationError):
            problem = ServerError(f"Redis at {node} refused the user name or password: {detail}")
        elif isinstance(error, exceptions.OutOfMemoryError):
            problem = ServerError(f"Redis at {node} is out of memory{about}. Delete rows or raise maxmemory.")
        elif isinstance(error, redis.ResponseError):
            problem = ServerError(f"Redis at {node} refused a command{about}: {detail}{outcome}")
        else:
            problem = UnreachableError(
                f"Cannot reach Redis at {node}{about}: {detail} Check that it is running, and the URL in "
                f"REDIS_OM_URL or rlj_om.connect().{outcome}"
            )
        problem.__cause__ = error
        return problem
