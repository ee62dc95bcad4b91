"""Names a table's keys, and places its partitions in a cluster."""

import itertools
import zlib
from functools import lru_cache
from typing import Any

from rlj_om.schema.values.kinds import Kind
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

_ESCAPE = "rlj:key:"
_OURS, *_REDIS_OM_KEYS = ESCAPED


def row_key(kind: Kind, names: dict[str, str], value: Any) -> str:
    """Return a primary key's text, kept clear of our own keys and of NUL, which RediSearch cannot list.

    `names` has the texts that redis-om gives the members of an enum.
    """
    key = kind.text(value)
    key = names.get(key, key)
    if key.startswith(_OURS) or "\0" in key or key in _REDIS_OM_KEYS:
        return _ESCAPE + key.encode().hex()
    return key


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
