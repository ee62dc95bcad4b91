"""Lists the values of an index's field that a query leaves free, so that the query can go on to the index's next field.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T. A `FieldSkip` is what
`plan/free_fields.py` has found. Its `listing` is a step whose summary gives a row for each of the field's values.
After a miss, which is a listing that failed or went unused, its `notes` have the plan's next runs do without it.
The query is given the values in the test `AMONG`.
"""

from typing import Any

from rlj_om.expr.functions import AMONG
from rlj_om.plan.plans import FieldSkip, PhysicalPlan
from rlj_om.plan.restrictions import restrictions
from rlj_om.read import summaries
from rlj_om.read.execution import Execution
from rlj_om.read.executor import Executor
from rlj_om.wire.effects import Op
from rlj_om.write import late_values

_MOST_VALUES = 200
_ROWS_FOR_A_VALUE = 16  # that the query must otherwise read, for each value that it is worth listing


def listed_values(skip: FieldSkip, execution: Execution, rival_cost: float) -> Op[frozenset[Any] | None]:
    """Return the field's values, with None for NULL. Return None if they are too many, or the index cannot tell.

    `rival_cost` is the rows that the query would read without them.
    """
    listing, column = skip.listing, skip.column
    # Such an index has NULL for some rows in which the model reads another value.
    is_index_incomplete = late_values.indexed_too_early(listing.store, column.source.table, column.fields)
    if is_index_incomplete or not execution.snapshot.may_summarize:
        return None
    lister = Executor(execution.lookups, execution.params)
    lister.may_sweep = execution.may_sweep
    lister.most_groups = int(min(rival_cost / _ROWS_FOR_A_VALUE, _MOST_VALUES))
    groups = yield from summaries.fetch_all_groups(lister, listing)
    if groups is None:
        skip.notes.note_miss()
        return None
    return skip.values_of(groups)


def note_outcome(skip: FieldSkip, finished: PhysicalPlan | None) -> None:
    """Count a miss if the plan that answered the query had no use for the values. With None, it gave way in turn."""
    if finished and not restrictions(finished.root.access.serves, AMONG, on=skip.column):
        skip.notes.note_miss()
    else:
        skip.notes.last_pause = 0
