"""Keeps the rows that a fixpoint reads to follow their links, so that its query need not fetch them again by key.

A `Shard` is one partition of a table, or all of an unpartitioned one. A lookup is a list of parts, each a dict that
tells the read script one way to find rows.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rlj_om.backends.lookups import Part, by_key_text
from rlj_om.backends.store import Shard

_MOST_BYTES = 16_000_000  # any further rows are fetched again


class KeptRows:
    """Documents that one run of a query has been sent, each held until it is asked for by its primary key."""

    __slots__ = ("_bytes", "_is_collecting", "texts")

    def __init__(self) -> None:
        self.texts: dict[Shard, dict[str, bytes]] = {}  # by the text of each row's key
        self._bytes = 0
        self._is_collecting = False

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Turn `wants_rows` on inside the block, so that the reader passes the rows that it fetches to `add`."""
        self._is_collecting = True
        try:
            yield
        finally:
            self._is_collecting = False

    @property
    def wants_rows(self) -> bool:
        return self._is_collecting and self._bytes < _MOST_BYTES

    def add(self, shard: Shard, keys_and_texts: Iterable[tuple[str, bytes]]) -> None:
        """Keep some documents of a shard."""
        new = dict(keys_and_texts)
        self.texts.setdefault(shard, {}).update(new)
        self._bytes += sum(map(len, new.values()))

    def take(self, shard: Shard, parts: list[Part]) -> tuple[list[bytes], list[Part]]:
        """Give up the documents that a lookup names by key. Return them, and the lookup of its other rows."""
        kept = self.texts.get(shard)
        # A "get" part lists primary keys, unless it is "named", when it lists whole Redis keys from RediSearch.
        if not (kept and all(part["op"] == "get" and not part.get("named") for part in parts)):
            return [], parts
        keys = [key for part in parts for key in part["keys"]]
        missing = [key for key in keys if key not in kept]
        texts = [kept.pop(key) for key in keys if key in kept]
        self._bytes -= sum(map(len, texts))
        return texts, by_key_text(missing)

    def clear(self) -> None:
        self.texts, self._bytes = {}, 0
