"""Names a table's keys, and places its partitions in a cluster."""

import itertools
import zlib
from functools import lru_cache
from typing import Any

from rlj_om.schema.values.kinds import IP, Kind
from rlj_om.scripts.constants import ESCAPED
from rlj_om.scripts.constants import LARGE as LARGE
from rlj_om.scripts.constants import LOG as LOG
from rlj_om.scripts.constants import META as META
from rlj_om.scripts.constants import POSTINGS as POSTINGS
from rlj_om.scripts.constants import ROWS as ROWS
from rlj_om.scripts.constants import TERMS as TERMS
from rlj_om.scripts.constants import TOTALS as TOTALS
from rlj_om.wire.server import SLOTS, slot_of

CLAIMS = "rlj:claims"

ESCAPE = "rlj:key:"  # begins the text of a primary key that cannot be stored as it is spelt
_OURS, *_REDIS_OM_KEYS = ESCAPED


def row_key(kind: Kind, names: dict[str, str], value: Any) -> str:
    """Return a primary key's text, kept clear of our own keys and of NUL, which RediSearch cannot list.

    `names` has the texts that redis-om gives the members of an enum.
    """
    if value.__class__ is int and not names:  # as is the plain value of an IP address
        return str(value)
    key = kind.text(value)
    if names:
        key = names.get(key, key)
    if key.startswith(_OURS) or "\0" in key or key in _REDIS_OM_KEYS:
        return ESCAPE + key.encode().hex()
    return key


def value_of_row_key(kind: Kind, names: dict[str, str], key: str) -> Any:
    """Return the primary key from which `row_key` made this text, or None if it cannot have."""
    try:
        if key.startswith(ESCAPE):
            key = bytes.fromhex(key.removeprefix(ESCAPE)).decode()
        elif key.startswith(_OURS):
            return None
        if kind is IP and not names:
            return int(key)
        return kind.parse(next((text for text, name in names.items() if name == key), key))
    except (ValueError, TypeError, ArithmeticError, SyntaxError):
        return None


def home(prefix: str, cluster: bool) -> str:
    """Return how the keys of an unpartitioned table start. On a cluster all such tables share a slot."""
    return prefix + "{rlj}" if cluster else prefix


def partition_of(text: str, count: int) -> int:
    """Return which of `count` partitions holds the rows whose partition key has this text."""
    return zlib.crc32(text.encode()) % count


@lru_cache
def partition_tags(count: int) -> list[str]:
    """Return for each partition a hash tag whose slot is near the middle of its equal share of the slots."""

    def tag(number: int) -> str:
        middle = (2 * number + 1) * SLOTS // (2 * count)
        candidates = (f"{{p{number}.{attempt}}}" for attempt in itertools.count())
        return next(name for name in candidates if abs(slot_of(name) - middle) <= SLOTS // (8 * count))

    return [tag(number) for number in range(count)]
