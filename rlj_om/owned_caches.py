"""Caches that do not keep model classes alive.

A cached plan or validator refers to its model, so even a dict with weak keys would keep that model for good. These
caches store each entry on the object that the entry is about, its owner, and the two are freed together. An owner is
a model class, a table, a source, a column or a shard. A tuple, such as a query, has the owner of its first item.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, wraps
from typing import Any, Generic, TypeVar, cast
from weakref import WeakSet, finalize

K = TypeVar("K")
V = TypeVar("V")
F = TypeVar("F", bound=Callable[..., Any])

_ATTRIBUTE = "__rlj_caches__"  # of an owner: a dict with its part of each cache
_MISSING: Any = object()


def _caches_of(key: Any) -> dict[Any, Any]:
    """Return the dict in which the key's owner keeps its part of each cache."""
    while isinstance(key, tuple):
        key = key[0]
    caches: dict[Any, Any] | None = key.__dict__.get(_ATTRIBUTE)  # getattr would find a base class's
    if caches is None:
        caches = _Caches()
        setattr(key, _ATTRIBUTE, caches)
    return caches


class _Caches(dict[Any, Any]):
    """One owner's part of each cache. Unlike a plain dict, it can be put in a WeakSet."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


def cached_on_owner(maxsize: int = 256, argument: int = 0) -> Callable[[F], F]:
    """Cache a function's latest results, as `lru_cache` does, on the owner of the positional argument given."""

    def decorate(function: F) -> F:
        @wraps(function)
        def lookup(*arguments: Any, **options: Any) -> Any:
            caches = _caches_of(arguments[argument])
            cached = caches.get(function) or caches.setdefault(function, lru_cache(maxsize)(function))
            return cached(*arguments, **options)

        return cast(F, lookup)

    return decorate


def _remove_entries(token: object, owners_caches: WeakSet[Any]) -> None:
    with suppress(KeyError):  # the set is empty. Another thread may add to it, so it is not iterated
        while True:
            owners_caches.pop().pop(token, None)


class OwnedCache(Generic[K, V]):
    """A mapping whose entries last only as long as both the mapping and the owners of their keys.

    A value must not refer to the mapping or to what holds it, or the owner would keep that alive.
    """

    __slots__ = ("__weakref__", "_added", "_owners_caches", "_token")

    def __init__(self) -> None:
        self._token = object()  # stands for this mapping in each owner, which must not refer to the mapping itself
        self._owners_caches: WeakSet[Any] = WeakSet()
        self._added = 0
        finalize(self, _remove_entries, self._token, self._owners_caches)

    def get(self, key: K, default: Any = None) -> V | None:
        """Return the value for the key, or the default."""
        owner: Any = key
        while isinstance(owner, tuple):
            owner = owner[0]
        try:  # this may find a base class's caches, but those have no such key
            value: V = owner.__rlj_caches__[self._token][key]
        except (AttributeError, KeyError):
            return default  # type: ignore[no-any-return]
        return value

    def setdefault(self, key: K, value: V) -> V:
        """Store the value unless the key has one, and return the key's value."""
        stored: V = self._entries_for_writing(key).setdefault(key, value)
        return stored

    def clear(self) -> None:
        """Remove every entry from its owner."""
        self._added = 0
        _remove_entries(self._token, self._owners_caches)

    def _entries_for_writing(self, key: K) -> dict[K, V]:
        """Return this cache's dict among those that the key's owner holds, or a new one. Count a new key."""
        caches = _caches_of(key)
        entries: dict[K, V] | None = caches.get(self._token)
        if entries is None:
            entries = caches.setdefault(self._token, {})
            self._owners_caches.add(caches)
        if key not in entries:
            self._added += 1
        return entries

    def __getitem__(self, key: K) -> V:
        value = self.get(key, _MISSING)
        if value is _MISSING:
            raise KeyError(key)
        return cast(V, value)

    def __setitem__(self, key: K, value: V) -> None:
        self._entries_for_writing(key)[key] = value

    def __contains__(self, key: K) -> bool:
        return self.get(key, _MISSING) is not _MISSING

    def __len__(self) -> int:
        """Count the keys added since the last `clear`, also those whose owners have been freed."""
        return self._added
