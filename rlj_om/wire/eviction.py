"""Whether a server could evict rows or indexes, and when to ask it again.

A script looks at the policy itself, at no cost in round trips. Where scripts may not call INFO, as on Redis Cloud and
Azure Managed Redis, we ask beside them. Where that fails too, scripts compare the sizes of a table's keys instead.
"""

import time
from collections.abc import Mapping

from rlj_om.errors import ServerError
from rlj_om.wire import failures
from rlj_om.wire.effects import Exchange, Op
from rlj_om.wire.endpoint import Endpoint

# A script is told how things stand by a third key, which never exists. Without one, it must see the policy itself.
ASKED_OUTSIDE, POLICY_UNKNOWN = "rlj:policy-asked", "rlj:policy-unknown"
_ASK_AGAIN_AFTER = 60.0  # seconds, where the server has refused to tell


def refusal(server: object, policy: str) -> ServerError:
    """Return the error for a server whose policy lets it evict any key."""
    return ServerError(
        f"Redis at {server} has a memory limit and maxmemory-policy {policy}, so it could evict rows or "
        "indexes and give wrong answers. Set maxmemory-policy to noeviction or a volatile-* policy."
    )


class EvictionWatch:
    """What is known of a server whose scripts cannot see its eviction policy."""

    def __init__(self) -> None:
        self.state = ""  # or ASKED_OUTSIDE, or POLICY_UNKNOWN
        self._next_check_at = 0.0

    def check(self, node: Endpoint) -> Op[None]:
        """Ask a node for its policy, and raise if that lets it evict any key."""
        if time.monotonic() < self._next_check_at:
            return
        yield (exchange := Exchange(node, ("INFO",)))
        if exchange.error and not failures.is_refusal(exchange.error):  # the script will meet the same trouble
            self.state = self.state or POLICY_UNKNOWN
            return
        facts = {} if exchange.error else _parse_info(exchange.reply)
        if "maxmemory_policy" not in facts:
            facts |= yield from _memory_settings(node)

        policy = facts.get("maxmemory_policy", "")
        has_limit = facts.get("maxmemory") != "0"  # a managed host may have one, and not give it
        if policy.startswith("allkeys") and has_limit:
            raise refusal(node, policy)
        if policy or facts.get("evicted_keys") == "0":
            self.state = ASKED_OUTSIDE
        else:
            self.state, self._next_check_at = POLICY_UNKNOWN, time.monotonic() + _ASK_AGAIN_AFTER


def _parse_info(reply: bytes) -> dict[str, str]:
    """Return the fields of a reply to INFO, by name."""
    lines = (line.partition(":") for line in reply.decode(errors="replace").splitlines())
    return {name: value for name, _, value in lines}


def _memory_settings(node: Endpoint) -> Op[Mapping[str, str]]:
    """Return what CONFIG GET tells, if it is allowed, under the names that INFO uses."""
    yield (exchange := Exchange(node, ("CONFIG", "GET", "maxmemory*")))
    words = [] if exchange.error else [word.decode() for word in exchange.reply]
    return {name.replace("-", "_"): value for name, value in zip(words[::2], words[1::2], strict=True)}
