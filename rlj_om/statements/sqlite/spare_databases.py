"""Keeps a few emptied databases, since making one and its tables costs more than running a small statement does."""

import atexit
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress

from rlj_om.statements.limits import StatementBudget
from rlj_om.statements.sqlite.database import Database

_MOST_SPARE = 16

_spare: dict[Hashable, Database] = {}  # the oldest first. Taking or adding one is a single step, so it needs no lock


@atexit.register
def _close_oldest(keep: int = 0) -> None:
    """Close the spare databases, except the newest few."""
    for plan_key in list(_spare)[::-1][keep:]:
        with suppress(KeyError):  # another thread has taken it
            _spare.pop(plan_key).close()


@contextmanager
def borrowed_database(plan_key: Hashable, budget: StatementBudget) -> Iterator[Database]:
    """Lend an empty database for a run of a plan. It has that plan's tables if an earlier run has left it."""
    database = _spare.pop(plan_key, None) or Database()
    database.budget = budget
    is_kept = False
    try:
        yield database
        is_kept = database.empty_if_small() and _spare.setdefault(plan_key, database) is database
    finally:
        if not is_kept:
            database.close()
    _close_oldest(keep=_MOST_SPARE)
