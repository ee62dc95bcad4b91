"""What redis-py's errors mean, and the errors that a user gets for them."""

import re
from typing import Any

import hiredis
import redis
from redis import exceptions
from redis.connection import DefaultParser

from rlj_om.errors import RljError, ServerError, UnreachableError

MAX_WAIT_SECONDS = 30.0  # seconds to wait out a restart, a failover, a slot's move or another client's script
OUTCOME_UNKNOWN = " The write was applied whole or not at all; read the row to learn which."
NO_REPLY = object()

_SLOT_MOVING_CODES = ("ASK", "TRYAGAIN", "MOVED")
_TRANSIENT_CODES = (*_SLOT_MOVING_CODES, "CLUSTERDOWN", "MASTERDOWN", "BUSY", "LOADING")
NO_MORE_CLIENTS = "max number of clients reached"
_CODE = re.compile(r"[A-Z][A-Z0-9_]*(?= |$)")
# While a connection logs in, redis-py parses the replies, and before version 8 keeps no code with an error.
_CODES = {kind: code for code, kind in DefaultParser.EXCEPTION_CLASSES.items() if isinstance(kind, type)}
_REFUSED = redis.ResponseError | redis.AuthenticationError
_ADVICE_BY_REFUSAL = {  # by the words of a refusal that shows it
    "undeclared key|passed using the KEYS array": "rlj-om's scripts work out the names of their keys, which this host "
    "forbids, as Dragonfly does. Use Redis or Valkey.",
    "unexpected symbol near .#|invalid flag": "rlj-om's scripts begin with a #!lua line, which this host cannot read, "
    "as Dragonfly cannot. Use Redis 7.0 or later, or Valkey.",
    "unknown command .eval": "rlj-om needs Lua scripts, with EVAL_RO: Redis 7.0 or later, or Valkey.",
    "acl_check_cmd": "A write must be able to check its permissions before it begins, and this host's Lua has no "
    "redis.acl_check_cmd. Use Redis 7.0 or later, or Valkey.",
    "blocking module command|cannot block": "This server does not run searches in scripts. On Redis 8.0 to 8.6, set "
    "search-workers 0, or upgrade to 8.8. With several shards, use the buckets backend.",
}
NO_CLOCK = (
    " Writes and expiring rows need the TIME command. Allow it to this user (+time), or use a host that has it, such "
    "as a node-based ElastiCache in place of a serverless one."
)


def parse_error(reply: str) -> Exception:
    """Turn an error reply into redis-py's error, with the reply's code."""
    error: Any = DefaultParser.parse_error(reply)  # type: ignore[no-untyped-call]
    code = _CODE.match(reply)
    error.status_code = code[0] if code else None
    return error  # type: ignore[no-any-return]


def reply_reader() -> Any:
    """Return a parser that gives an error reply as redis-py's error, and NO_REPLY until a reply is whole."""
    errors: dict[str, Any] = {"protocolError": exceptions.InvalidResponse, "replyError": parse_error}
    return hiredis.Reader(notEnoughData=NO_REPLY, **errors)


def as_redis_error(cause: Exception | None) -> Exception:
    """Convert a socket's error to redis-py's. None stands for an interrupted call."""
    if isinstance(cause, TimeoutError):
        return redis.TimeoutError("Timeout waiting for a reply")
    return redis.ConnectionError(str(cause or "interrupted")) if isinstance(cause, OSError | None) else cause


def ends_connection(reply: Exception) -> bool:
    """Return whether an error reply calls for a new connection, which logs in again and may find a new primary."""
    return isinstance(reply, redis.ReadOnlyError | redis.ConnectionError)


def code_of(error: Exception) -> str:
    """Return the code of a server's error reply, which is its first word, or "" if there is none."""
    return getattr(error, "status_code", None) or _CODES.get(type(error), "")


def code_behind(error: Exception) -> str:
    """Return the code of the server's error reply that has led to an error of ours, if one has."""
    return code_of(error.__cause__) if isinstance(error.__cause__, Exception) else ""


def is_at_maxclients(error: Exception) -> bool:
    """Whether the server has turned a connection away because it is at maxclients."""
    return isinstance(error, redis.ConnectionError) and str(error) == NO_MORE_CLIENTS


def safe_message(error: Exception) -> str:
    """Return an error's text without the arguments that a server quotes from an unknown command, as a password."""
    return str(error).partition(", with args beginning with")[0]


def mentions_code(error: Exception, *codes: str) -> bool:
    """Whether a reply, or an error of ours about one, has any of these codes, if only inside a script's message."""
    cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
    return not set(codes).isdisjoint(re.findall(r"\w+", f"{code_of(cause)} {safe_message(error)}"))


def is_transient(error: Exception) -> bool:
    """Return whether the command was not run, and will be if it is sent again later."""
    return code_of(error) in _TRANSIENT_CODES or is_at_maxclients(error)


def may_be_at_maxclients(error: Exception) -> bool:
    """Whether connecting failed as it does at maxclients, where the server often hangs up before it is heard."""
    unheard = type(error) is redis.ConnectionError and not isinstance(error.__context__, ConnectionRefusedError)
    return unheard or is_at_maxclients(error)


def is_refusal(error: Exception) -> bool:
    """Return whether the server has answered with an error, and would answer the same again."""
    return isinstance(error, redis.ResponseError) and not is_transient(error)


def is_connection_failure(error: Exception) -> bool:
    """Return whether no answer came, so that a command which was sent may have been run."""
    return not (isinstance(error, _REFUSED) or is_transient(error))


def is_out_of_memory(error: ServerError) -> bool:
    """Whether the server has refused a write for want of memory."""
    return isinstance(error.__cause__, redis.OutOfMemoryError)


def crosses_slots(error: Exception | None) -> bool:
    """Return whether a command was refused because its keys are in different cluster slots."""
    return error is not None and (code_of(error) == "CROSSSLOT" or "same slot" in str(error))


def remedy(refusal: str) -> str:
    """Return advice for a refusal which shows that the host lacks a feature, or "" for any other refusal."""
    return next(
        (f" {advice}" for sign, advice in _ADVICE_BY_REFUSAL.items() if re.search(sign, refusal, re.IGNORECASE)), ""
    )


def explain(node: object, error: Exception, home: str, unsure: bool, routed: bool = True) -> RljError:
    """Return the error that a user gets for one of redis-py's, with its cause and what to do about it.

    `home` is the prefix of the keys concerned. `unsure` says that a write may have been applied. `routed` says that the
    client knows which cluster node has each slot.
    """
    about = f" (keys {home}*)" if home else ""
    detail, code = safe_message(error).partition(" script: ")[0].rstrip("."), code_of(error)
    kind = ServerError
    if isinstance(error, exceptions.AuthenticationError):
        message = f"Redis at {node} refused the user name or password: {detail}."
    elif isinstance(error, exceptions.OutOfMemoryError):
        message = f"Redis at {node} is out of memory{about}. Delete rows or raise maxmemory."
    elif is_at_maxclients(error):
        message = f"Redis at {node} takes no more clients. Raise its maxclients, or lower the clients' max_connections."
    elif crosses_slots(error):
        message = (
            f"Redis at {node} is sharded, and the keys {home}* do not share a slot. Keep braces out of key prefixes. "
            "If it was sharded after its tables were made, dump them from a copy that is not, and restore them."
        )
    elif code == "MOVED" and not routed:
        message = (
            f"Redis at {node} is a cluster node, and another has the slot{about}. Allow this user "
            "CLUSTER SLOTS (+cluster|slots), by which it is found."
        )
    elif code in _SLOT_MOVING_CODES:
        message = (
            f"Redis at {node} does not serve the slot{about}: {code} {detail}. If the slot is being moved, try "
            "again when that is done; `redis-cli --cluster fix` finishes a move that was interrupted."
        )
    elif isinstance(error, redis.ResponseError):
        message = f"Redis at {node} refused a command{about}: {detail}.{remedy(detail)}"
    else:
        kind = UnreachableError
        message = (
            f"Cannot reach Redis at {node}{about}: {detail}. Check that it is running, and the URL in "
            "REDIS_OM_URL or rlj_om.connect()."
        )
    problem = kind(message + OUTCOME_UNKNOWN if unsure else message)
    problem.__cause__ = error if safe_message(error) == str(error) else None
    return problem
