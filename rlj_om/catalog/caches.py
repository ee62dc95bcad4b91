"""Typed caches for what higher layers derive from tables' records, such as query plans."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Generic, TypeVar

from rlj_om.owned_caches import OwnedCache

Key = TypeVar("Key")
Value = TypeVar("Value")


class CacheKind(Generic[Key, Value]):
    """One kind of cached thing, with the types of its keys and values.

    The module that makes such things declares one instance, and gets each catalog's entries with
    `catalog.caches.of(kind)`. The catalog cannot name those types itself, since it is in a lower layer.
    """


class DerivedCaches:
    """One catalog's cache of each kind. The catalog replaces this object whenever a record changes."""

    def __init__(self) -> None:
        self._by_kind: defaultdict[CacheKind[Any, Any], OwnedCache[Any, Any]] = defaultdict(OwnedCache)

    def of(self, kind: CacheKind[Key, Value]) -> OwnedCache[Key, Value]:
        """Return the entries of one kind, for the caller to read and add to."""
        return self._by_kind[kind]

    def size(self) -> int:
        """Return the number of entries of all kinds."""
        return sum(map(len, list(self._by_kind.values())))  # a copy, since another thread may add a kind

    def clear(self) -> None:
        """Remove every entry."""
        for entries in list(self._by_kind.values()):
            entries.clear()
