"""Describes a query to the code that keeps it live."""

from collections.abc import Callable
from typing import Any

from rlj_om.api.queries.reads import identity_of
from rlj_om.catalog.tables import Catalog
from rlj_om.changes.live_queries import WatchedRead
from rlj_om.changes.watchers import Watcher
from rlj_om.plan.resolve import tables_in
from rlj_om.read import answers
from rlj_om.read.answers import BoundQuery
from rlj_om.read.snapshot import Snapshot
from rlj_om.wire.effects import Op


def watcher_of(bind: Callable[[], tuple[Catalog, BoundQuery]]) -> Watcher:
    """Return the source of the answers to the query that `bind` gives."""

    def describe() -> WatchedRead:
        catalog, query = bind()

        def read(snapshot: Snapshot) -> Op[list[Any]]:
            return answers.rows(catalog, query._replace(snapshot=snapshot, shape=None))

        identity = identity_of(query)
        spelling = repr(query.params)  # 1 equals 1.0, yet they may give different results
        return WatchedRead(
            catalog,
            tables_in(query.spec),
            read,
            bool(query.spec.order),
            identity and (identity, query.gives_single_items, spelling),
        )

    return Watcher(describe, bind()[1].shape)
