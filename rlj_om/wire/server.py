"""A server or a cluster: routing a script to its node, and trying again when that is safe."""

import binascii
import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import redis

from rlj_om.compat import redis_py
from rlj_om.wire import failures, horizon
from rlj_om.wire.effects import Exchange, Op, Sleep, TextCommand
from rlj_om.wire.endpoint import Endpoint
from rlj_om.wire.eviction import EvictionWatch
from rlj_om.wire.failures import MAX_WAIT_SECONDS as MAX_WAIT_SECONDS

SLOTS = 16384
_RESTART_WAIT_SECONDS = 5.0  # seconds to wait for a lone server that went down while it had a write
_RESEND_WINDOW_SECONDS = 300.0  # seconds for which a write may be sent again; the server knows it for twice as long
_MAX_CLOCK_AGE_SECONDS = 10.0
_EVICTION_CHECK_SECONDS = 1.0
_TAGS_FOR_EVERY_SLOT = 110_000  # the numbers below this, as hash tags, reach all the slots

log = logging.getLogger("rlj_om.wire")
log.addHandler(logging.NullHandler())


def hash_tag(key: str) -> str:
    """Return the text in a key's first pair of braces, or "" if there is none."""
    tag, closed, _ = key.partition("{")[2].partition("}")
    return tag if closed else ""


@lru_cache(maxsize=4096)
def slot_of(key: str) -> int:
    """Return the cluster slot of a key."""
    return binascii.crc_hqx((hash_tag(key) or key).encode(), 0) % SLOTS


class Script:
    """A Lua script's source and hash, and the commands that run it."""

    def __init__(self, body: str, flags: str) -> None:
        self.source = f"#!lua flags={flags}\n{body}"
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()
        self.writes = flags != "no-writes"
        self.by_sha, self.by_source = ("EVALSHA", "EVAL") if self.writes else ("EVALSHA_RO", "EVAL_RO")


class ScriptCall:
    """A script to run where the keys that start with `home` live."""

    __slots__ = ("args", "checks_eviction", "exchange", "home", "is_brief", "script")

    def __init__(
        self, script: Script, home: str, args: Sequence[Any], brief: bool = True, checks_eviction: bool = False
    ) -> None:
        self.script = script
        self.home = home
        self.args = args
        self.is_brief = brief  # False if it may keep the server busy for milliseconds
        self.checks_eviction = checks_eviction  # it looks at the eviction policy
        self.exchange: Exchange | None = None

    def command(self, by_source: bool = False, eviction_state: str = "") -> tuple[Any, ...]:
        """Return the command that runs the script, by its hash or with its whole source.

        An `eviction_state` goes as a third key, and tells the script what is known of the server's eviction policy.
        """
        script = self.script
        head = (script.by_source, script.source) if by_source else (script.by_sha, script.sha)
        # Two keys that never exist make a moving slot refuse the script, not run it on half the keys.
        command = (*head, b"2", self.home + "rlj:a", self.home + "rlj:b", *self.args)
        if eviction_state:
            command = (*head, b"3", *command[3:5], self.home + eviction_state, *self.args)
        return TextCommand(command) if self.args.__class__ is TextCommand else command


class _RetryState:
    """The failures of one call so far, which decide whether and when it is sent again."""

    def __init__(self, endpoint: Endpoint, fails_over: bool) -> None:
        self.endpoint = endpoint
        self.fails_over = fails_over  # another node will take the place of one that is down
        self.in_doubt = False  # a write may have been run, and only sending it again can tell
        self._started = time.monotonic()
        self._failures = 0
        self._connection_failures = 0  # since the server last answered
        self._logged = ""

    def pause(self, node: Endpoint, error: Exception) -> Sleep | None:
        """Note a failure, and return the pause before the next attempt, or None if there is to be none."""
        kind = failures.code_of(error).replace("ERR", "") or type(error).__name__  # its text may quote a value
        self._failures += 1
        self._connection_failures = self._connection_failures + 1 if failures.is_connection_failure(error) else 0
        seconds = min(0.002 * (2 ** min(self._failures, 8) - 2), 0.25)
        retry = self.endpoint.retry
        if retry and self._connection_failures and self._client_wants_retry(retry, error):
            seconds = redis_py.backoff_seconds(retry, self._connection_failures)
        elif not self._allows_another(error):
            if not failures.is_refusal(error):
                log.warning("Giving up on Redis at %s after %d attempts: %s", node, self._failures, kind)
            return None
        if kind != self._logged:
            self._logged = kind
            log.warning("A command to Redis at %s failed, and will be sent again: %s", node, kind)
        return Sleep(seconds)

    def succeeded(self, node: Endpoint) -> None:
        if self._failures:
            log.info("A command to Redis at %s went through at attempt %d", node, self._failures + 1)

    def _client_wants_retry(self, retry: Any, error: Exception) -> bool:
        """Whether the client's own `retry` asks for another attempt."""
        if self.in_doubt and time.monotonic() - self._started > _RESEND_WINDOW_SECONDS:
            return False
        are_retries_used_up = 0 <= retry.get_retries() < self._connection_failures  # a negative number means no limit
        return redis_py.is_retried(retry, error) and not are_retries_used_up

    def _allows_another(self, error: Exception) -> bool:
        """Return whether our own rules allow another attempt after this error."""
        waited = time.monotonic() - self._started
        if failures.is_transient(error):
            return waited < MAX_WAIT_SECONDS
        if failures.code_of(error) == "READONLY":  # after a failover, a new connection may lead elsewhere
            return self._failures < 2
        if not self._connection_failures:
            return False
        timed_out = isinstance(error, redis.TimeoutError)
        if self.fails_over or (self.in_doubt and timed_out):
            return waited < MAX_WAIT_SECONDS
        if self.in_doubt:
            return waited < _RESTART_WAIT_SECONDS
        if timed_out:
            # A server says that it is busy with a script only after 5 seconds, which is also the usual timeout.
            return self._connection_failures < 2 and waited < MAX_WAIT_SECONDS and not self.endpoint.has_short_timeout
        # An idle connection may have been closed, so try a new one. A lone server that is down is soon reported.
        return self._connection_failures < 3


class Server:
    """A Redis server or cluster, which routes each script to its node and sends it again when that is safe."""

    def __init__(self, seeds: list[Endpoint], remap: Callable[[Any], Any] | None = None) -> None:
        self.seed = seeds[0]
        self.database = f"{self.seed}/{self.seed.db}"  # the address and number, as an error names them
        self.cluster = False  # the keys of a script must share a slot
        self.routes_to_nodes = False  # and it is we who pick the node, not a proxy
        self.known = False
        self.eviction = EvictionWatch()
        self.may_track_keys_from = 0.0  # the monotonic time before which not to try client tracking, once it has failed
        self.allows_multi = True  # until it has refused one of this user's
        self.is_empty_search_sure = False  # its RediSearch answers queries even when memory is full
        self._remap = remap
        self._nodes = {seed.address: seed for seed in seeds}
        self._owners: list[Endpoint] = []
        self._discovery_attempts = -1
        self._clock = (0, -_MAX_CLOCK_AGE_SECONDS)  # the server's milliseconds, and our monotonic seconds then
        self._next_eviction_check: dict[int, float] = {}

    def __str__(self) -> str:
        return str(self.seed)

    def close_idle(self) -> None:
        for node in list(self._nodes.values()):
            node.pool.close_idle()

    def slot(self, key: str) -> int:
        """Return a key's slot, or 0 if the server is not sharded. Keys of one slot can be used in one script."""
        return slot_of(key) if self.cluster else 0

    def owner(self, key: str) -> Endpoint:
        """Return the node that has a key, as far as is known."""
        return self._owners[slot_of(key)] if self.routes_to_nodes else self.seed

    def key_on_each_node(self, prefix: str) -> list[str]:
        """Return a key that starts with the prefix for each node that could hold such keys."""
        found: dict[Endpoint, str] = {}
        nodes = len(set(self._owners)) if self.routes_to_nodes and not hash_tag(prefix) else 1
        for number in range(_TAGS_FOR_EVERY_SLOT):
            if len(found) == nodes:
                break
            key = f"{prefix}{{{number}}}"
            found.setdefault(self.owner(key), key)
        return list(found.values())

    def is_eviction_check_due(self, slot: int) -> bool:
        """Whether the next script should look at the eviction policy, which can change at any time."""
        return time.monotonic() >= self._next_eviction_check.get(slot, 0.0)

    def begin_eviction_check(self, slot: int) -> bool:
        """Return whether a script that is sure to be sent should check the eviction policy.

        If the slot's last check passed, the scripts that are sent meanwhile are spared it.
        """
        if time.monotonic() < self._next_eviction_check.get(slot, 0.0):
            return False
        if slot in self._next_eviction_check:
            self.note_eviction_check_passed(slot)
        return True

    def note_eviction_check_passed(self, slot: int) -> None:
        """Put off the next check of the eviction policy in a slot."""
        self._next_eviction_check[slot] = time.monotonic() + _EVICTION_CHECK_SECONDS

    def forget_eviction_checks(self) -> None:
        """Make the next script in every slot check the eviction policy."""
        self._next_eviction_check.clear()

    def set_clock(self, milliseconds: int) -> None:
        """Note the server's time, as a script has just reported it."""
        self._clock = (milliseconds, time.monotonic())

    def now(self) -> int | None:
        """Return an estimate of the server's time in milliseconds, or None if it has not been heard lately."""
        age = time.monotonic() - self._clock[1]
        return self._clock[0] + int(age * 1000) if age < _MAX_CLOCK_AGE_SECONDS else None

    def _discover(self, home: str = "") -> Op[Exchange]:
        """Learn whether this is a cluster, and who owns each slot. Return the last node's answer."""
        nodes = list(self._nodes.values())
        for _ in nodes:
            self._discovery_attempts += 1  # so that a node that is down, or has a stale view, is not always asked first
            exchange = Exchange(nodes[self._discovery_attempts % len(nodes)], ("CLUSTER", "SLOTS"))
            yield exchange
            if not exchange.error:
                self._owners = self._slot_owners(exchange.endpoint, exchange.reply)
                self.cluster = self.routes_to_nodes = self.known = True
                break
            if exchange.sent and failures.is_refusal(exchange.error) and not self.routes_to_nodes:
                # A proxy in front of shards may name no slots, and yet refuse keys of two slots in one script.
                exchange = Exchange(exchange.endpoint, ("EVAL_RO", "return 0", 2, home + "rlj:a", home + "rlj:b"))
                yield exchange
                if not exchange.error or failures.is_refusal(exchange.error):
                    self.cluster, self.known = failures.crosses_slots(exchange.error), True
                break
        return exchange

    def _slot_owners(self, asked: Endpoint, ranges: list[Any]) -> list[Endpoint]:
        """Return the node of each slot, from the reply that the node `asked` gave to CLUSTER SLOTS."""
        owners = [asked] * SLOTS
        for first, last, (host, port, *_), *_ in ranges:
            address = (host.decode() if host and host != b"?" else asked.address[0], port)
            address = self._remap(address) if self._remap else address
            if address not in self._nodes:
                self._nodes[address] = self.seed.at(*address)
            owners[first : last + 1] = [self._nodes[address]] * (last + 1 - first)
        return owners

    def _repeat(
        self, ask: Callable[[], Op[Exchange]], is_final: Callable[[Exception], bool], home: str
    ) -> Op[Exchange]:
        """Call `ask` until its exchange succeeds or has an error that `is_final` accepts, and return that exchange."""
        attempts = _RetryState(self.seed, self.seed.sentinel)
        while True:
            exchange = yield from ask()
            if not exchange.error or is_final(exchange.error):
                return exchange
            pause = attempts.pause(exchange.endpoint, exchange.error)
            if pause is None:
                raise self.explain(exchange.endpoint, exchange.error, home, unsure=False)
            yield pause

    def open(self, home: str = "") -> Op[None]:
        """Learn what kind of server this is. `home` names the keys that are wanted, for an error."""
        yield from self._repeat(lambda: self._discover(home), lambda _: self.known, home)

    def direct(self, *command: Any) -> Op[Exchange]:
        """Send a command outside any script, to a lone server or a proxy. A refusal is left in the exchange."""

        def ask() -> Op[Exchange]:
            yield (exchange := Exchange(self.seed, command))
            return exchange

        return self._repeat(ask, failures.is_refusal, "")

    def _exchange(self, call: ScriptCall, wait: bool, by_source: bool = False) -> Exchange:
        """Make a new exchange for a call, addressed to the node that has its keys."""
        node = self.owner(call.home)
        call.exchange = Exchange(node, call.command(by_source, self.eviction.state), wait, call.is_brief)
        return call.exchange

    def start(self, call: ScriptCall) -> Op[None]:
        """Send a call without waiting, so that the server works while we do."""
        yield self._exchange(call, wait=False)

    def start_several(self, calls: Sequence[ScriptCall]) -> Op[None]:
        """Send calls without waiting, so that their nodes work at once. A lone call is left for `finish` to send."""
        if len(calls) > 1:
            for call in calls:
                yield from self.start(call)

    def finish(self, call: ScriptCall) -> Op[Any]:
        """Return the reply to a call, which is sent now if it was not started, and again if it fails."""
        exchange = call.exchange or self._exchange(call, wait=True)
        try:
            if not exchange.done:
                exchange.wait = True
                yield exchange
            return (yield from self._recover(call, exchange)) if exchange.error else exchange.reply
        finally:
            if call.script.writes:
                horizon.advance()

    def _recover(self, call: ScriptCall, exchange: Exchange) -> Op[Any]:
        """Send a failed call again until it succeeds, and return its reply. Raise once it is time to give up."""
        attempts = _RetryState(self.seed, self.routes_to_nodes or self.seed.sentinel)
        while exchange.error:
            is_script_unknown = failures.code_of(exchange.error) == "NOSCRIPT"  # nothing ran, so send its source
            if not is_script_unknown:
                yield from self._wait_or_give_up(call, exchange, exchange.error, attempts)
            exchange = self._exchange(call, wait=True, by_source=is_script_unknown)
            yield exchange
        attempts.succeeded(exchange.endpoint)
        return exchange.reply

    def _wait_or_give_up(
        self, call: ScriptCall, exchange: Exchange, error: Exception, attempts: _RetryState
    ) -> Op[None]:
        """Pause before the next attempt and refresh the slots' owners, or raise the error that the user is to get."""
        if exchange.sent and failures.is_connection_failure(error):
            attempts.in_doubt = call.script.writes
        cannot_follow_redirection = failures.code_of(error) == "MOVED" and not self.routes_to_nodes
        pause = None if cannot_follow_redirection else attempts.pause(exchange.endpoint, error)
        if pause is None:
            problem = self.explain(exchange.endpoint, error, call.home, attempts.in_doubt, self.routes_to_nodes)
            if "user_script" in str(error) and (yield from self._lacks_clock(exchange.endpoint, call.home)):
                problem.args = (f"{problem}{failures.NO_CLOCK}",)
            raise problem
        yield pause
        if self.routes_to_nodes:
            yield from self._discover()

    def _lacks_clock(self, node: Endpoint, home: str) -> Op[bool]:
        """Return whether scripts cannot call TIME here. A script's own error does not name the missing command."""
        exchange = Exchange(node, ("EVAL_RO", "return redis.pcall('TIME').err ~= nil", 1, home + "rlj:a"))
        yield exchange
        return bool(exchange.reply)

    explain = staticmethod(failures.explain)
