"""Cached tables, each with a twin that is not cached and whose writes pass for another process's."""

from contextlib import contextmanager
from types import SimpleNamespace

import rlj_om
from rlj_om import Cache, Field
from rlj_om.wire import horizon

HOUR = 3600


def cache_every_table(db, monkeypatch, max_lag):
    """Gives a cache to every model that derives from a later `db.base()`."""
    plain = db.base

    def base():
        Base = plain()
        Base.Meta.exclusive, Base.Meta.cache = True, Cache(max_lag=max_lag)
        return Base

    monkeypatch.setattr(db, "base", base)


def _models(prefix, client_cache, order_cache, partitions):
    class Base(rlj_om.JsonModel):
        class Meta:
            global_key_prefix = prefix
            exclusive = True

    class Client(Base):
        id: int = Field(primary_key=True)
        credit: int = 0
        tags: list[str] = []

        class Meta:
            cache = client_cache

    count = partitions

    class Order(Base):
        id: int = Field(primary_key=True)
        clientid: int = Field(default=1, index=True)
        total: int = 0

        class Meta:
            cache = order_cache
            partitions = count

    return SimpleNamespace(Client=Client, Order=Order)


def declare(db, client_cache, order_cache):
    """The cached models, and the uncached ones for the same empty tables."""
    db.base()
    return _models(db.prefix, client_cache, order_cache, db.partitions), _models(db.prefix, None, None, db.partitions)


@contextmanager
def as_another_process():
    """Hides the writes of its block from this process's caches. No cached table may be read in it."""
    marker = horizon.marker
    yield
    horizon.marker = marker


def traffic_of(read):
    """The read's result, its round trips, and the rows that came from the server."""
    with rlj_om.trace() as calls:
        result = read()
    return result, sum(call.round_trips for call in calls), sum(call.rows_read for call in calls)
