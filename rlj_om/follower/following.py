"""The follower: one thread for each server, which waits for commits and tells the subscribers of them.

It waits in a blocking XREAD, on one connection of its own, and reads the changes through the server's pool. Logs in
several cluster slots cannot be waited for in one command, so those are polled. It ends with its last subscription.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextvars import Context

import redis

from rlj_om.backends import keys
from rlj_om.backends.store import Shard
from rlj_om.errors import RljError, ServerError
from rlj_om.follower.log import Position, ShardChanges, read_changes
from rlj_om.scripts.calls import Retryable
from rlj_om.wire import awaiting, blocking, failures
from rlj_om.wire.effects import Exchange, Op, Sleep
from rlj_om.wire.endpoint import Endpoint
from rlj_om.wire.forks import after_fork
from rlj_om.wire.server import Server

Listener = Callable[[list[ShardChanges]], None]

_BLOCK_MS = 50  # a new subscription is taken up when the present wait ends
_REVIEW_SECONDS = 0.25  # between looks at every shard, since a migration or a write too large to log wakes nobody
_SHORTEST_POLL, _LONGEST_POLL = 0.004, 0.05  # seconds. Polls grow rarer while nothing is written
_PAUSE_AFTER_FAILURE = 0.25

log = logging.getLogger("rlj_om.follower")


class Subscription:
    """A listener's interest in some shards, with how far it has been told of each."""

    def __init__(self, server: Server, positions: dict[Shard, Position], listener: Listener) -> None:
        self.server = server
        self.positions = positions
        self.listener = listener
        self.is_active = True  # False once it is closed or outdated, and in a forked child
        self.is_behind = False  # more commits are known to be waiting

    def close(self) -> None:
        """Stop the calls to the listener, except for one that is under way. It does no I/O, and never waits."""
        self.is_active = False

    def tell(self, changes: list[ShardChanges]) -> None:
        """Move the positions on, and call the listener if there is any news."""
        self.positions.update((change.shard, change.position) for change in changes)
        self.is_behind = not all(change.is_current for change in changes)
        news = [change for change in changes if change.has_gap or change.old_rows]
        if not (news and self.is_active):
            return
        if any(change.has_new_record for change in news):
            self.close()
        try:
            self.listener(news)
        except Exception:  # the other subscribers must still be served
            log.exception("A subscriber failed to take in some changes")

    def tell_missed(self) -> None:
        """Tell the listener that anything may have changed."""
        self.tell([ShardChanges(shard, position, has_gap=True) for shard, position in self.positions.items()])


class _Follower:
    """The loop that serves all of this process's subscriptions on one server."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.subscriptions: list[Subscription] = []
        self._own_endpoint: Endpoint | None = None
        self._can_block = (server.seed.settings.get("socket_timeout") or 1) >= 1
        self._last_news = time.monotonic()
        self._next_review = 0.0
        self._was_cut_off = False

    def start(self) -> None:
        """Run the loop in a thread. An async Sentinel client works only in its event loop, so it gets a task."""
        try:
            self.server.seed.connection(redis)
        except ServerError:
            self._task = asyncio.get_running_loop().create_task(awaiting.advance(self._run()), context=Context())
            self._task.add_done_callback(lambda _: self._end())
        else:
            threading.Thread(target=self._run_in_thread, name="rlj-om follower", daemon=True).start()

    def _run_in_thread(self) -> None:
        try:
            Context().run(blocking.advance, self._run())
        finally:
            self._end()

    def _end(self) -> None:
        """Free the connection. If the loop was cut short, tell the subscribers that they must subscribe again."""
        with _lock:
            if _followers.get(self.server) is self:
                del _followers[self.server]
        for subscription in self.subscriptions:
            positions = subscription.positions.items()
            subscription.tell([ShardChanges(*place, has_gap=True, has_new_record=True) for place in positions])
        if self._own_endpoint:
            self._own_endpoint.pool.close_idle()

    def _active_subscriptions(self) -> list[Subscription]:
        """Return the subscriptions to serve. If there are none, the next one starts another follower."""
        with _lock:
            self.subscriptions = [subscription for subscription in self.subscriptions if subscription.is_active]
            if not self.subscriptions:
                del _followers[self.server]
            return list(self.subscriptions)

    def _run(self) -> Op[None]:
        """Wait for news and pass it on, for as long as there are subscriptions."""
        while subscriptions := self._active_subscriptions():
            try:
                due = yield from self._wait_for_news(subscriptions)
                if self._was_cut_off or time.monotonic() >= self._next_review:
                    due, self._next_review = subscriptions, time.monotonic() + _REVIEW_SECONDS
                yield from self._serve(due)
            except (RljError, Retryable, redis.RedisError) as error:
                if not self._was_cut_off:
                    log.warning("Cannot follow the changes on Redis at %s: %s", self.server, type(error).__name__)
                self._was_cut_off = True
                for subscription in subscriptions:  # their own reads will meet the error, if it concerns them
                    subscription.tell_missed()
                yield Sleep(_PAUSE_AFTER_FAILURE)

    def _serve(self, subscriptions: Sequence[Subscription]) -> Op[None]:
        """Read the changes that these subscriptions have not been told of, and tell them."""
        wanted = _distinct_places(subscriptions)
        changes = dict(zip(wanted, (yield from read_changes(self.server, wanted, distrust_resends=True)), strict=True))
        for subscription in subscriptions:
            own = [changes[place] for place in subscription.positions.items()]
            if any(change.old_rows for change in own):
                self._last_news = time.monotonic()
            if self._was_cut_off:  # a failover may have undone a write that the subscriber saw, and we did not
                own = [change._replace(has_gap=True) for change in own]
            subscription.tell(own)
        self._was_cut_off = False

    def _wait_for_news(self, subscriptions: list[Subscription]) -> Op[list[Subscription]]:
        """Wait briefly for a commit, and return the subscriptions that may have news."""
        if any(subscription.is_behind for subscription in subscriptions):
            return subscriptions
        slots = {shard.slot for subscription in subscriptions for shard in subscription.positions}
        if self._can_block and len(slots) == 1:
            logs = yield from self._logs_with_news(subscriptions)
            if logs is not None:
                return [one for one in subscriptions if not logs.isdisjoint(map(_log_key, one.positions))]
        quiet_seconds = time.monotonic() - self._last_news
        yield Sleep(min(max(quiet_seconds / 50, _SHORTEST_POLL), _LONGEST_POLL))
        return subscriptions

    def _logs_with_news(self, subscriptions: list[Subscription]) -> Op[set[str] | None]:
        """Block until one of the logs grows or the wait ends, and name those that have. Return None on a failure."""
        places = _distinct_places(subscriptions)
        logs = [_log_key(shard) for shard, _ in places]
        command = ("XREAD", "COUNT", 1, "BLOCK", _BLOCK_MS, "STREAMS", *logs, *(position for _, position in places))
        exchange = Exchange(self._endpoint_beside(self.server.owner(logs[0])), command)
        yield exchange
        if not exchange.error:
            return {name.decode() for name, _ in exchange.reply or ()}
        if failures.is_connection_failure(exchange.error):
            self._was_cut_off |= exchange.sent
        elif failures.code_of(exchange.error) in ("NOPERM", "ERR"):  # this user or proxy has no blocking reads
            self._can_block = False
        return None

    def _endpoint_beside(self, node: Endpoint) -> Endpoint:
        """Return an endpoint for the node with a pool of its own, so that waiting takes no caller's connection."""
        if not self._own_endpoint or self._own_endpoint.address != node.address:
            self._own_endpoint = node.at(*node.address)
        return self._own_endpoint


def _distinct_places(subscriptions: Iterable[Subscription]) -> list[tuple[Shard, Position]]:
    """List each shard and position once, so that subscribers who are level with each other share a read."""
    return list(dict.fromkeys(place for subscription in subscriptions for place in subscription.positions.items()))


def _log_key(shard: Shard) -> str:
    return shard.prefix + keys.LOG


_lock = threading.RLock()
_followers: dict[Server, _Follower] = {}


def subscribe(server: Server, shards: Iterable[Shard], listener: Listener) -> Op[Subscription]:
    """Have `listener` told of every commit to these shards from now on, until the subscription is closed.

    The listener is called in the follower's thread, so it must be quick and do no I/O. Each call brings, in commit
    order, what has happened since the last; the shards of one slot are as of one instant once all are `is_current`.
    After a change with `has_gap` set, read the rows again. After one with `has_new_record` set, or once `is_active` is
    False as in a forked child, also have the catalog forget the table, and subscribe again.

    Raises Retryable if a shard is outdated already, so run it under `Catalog.with_retries`.
    """
    starts = yield from read_changes(server, [(shard, None) for shard in shards])
    for start in starts:
        if start.has_new_record:
            raise Retryable("outdated", start.shard.prefix)
    subscription = Subscription(server, {start.shard: start.position for start in starts}, listener)
    with _lock:
        follower = _followers.get(server) or _Follower(server)
        follower.subscriptions.append(subscription)
        if server not in _followers:
            follower.start()
            _followers[server] = follower
    return subscription


def _forget_parents_followers() -> None:
    """End, in a forked child, the subscriptions whose thread has stayed in the parent."""
    global _lock
    _lock = threading.RLock()
    for follower in _followers.values():
        for subscription in follower.subscriptions:
            subscription.close()
    _followers.clear()


after_fork(_forget_parents_followers)
