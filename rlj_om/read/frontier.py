"""Lets the script that reads one level of a fixpoint go on to the next levels, which saves a round trip for each.

The fixpoint reads a level by an ordinary query, for the rows whose `origin` column is in a set of values. A plan's root
is the step that reads its first table, and `access.serves` lists the conditions that its index answers.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from rlj_om.backends.lookups import Part
from rlj_om.expr.nodes import In
from rlj_om.plan.pipeline import is_lookup_key
from rlj_om.plan.steps import ReadStep
from rlj_om.schema.tables.table import Column
from rlj_om.schema.values import kinds
from rlj_om.scripts.read_protocol import RepeatedJoin

_MOST_VALUES = 200  # a level with more is worth a round trip of its own
_MOST_ROWS = 1000
_MOST_ROWS_BEFORE_A_FILTER = 128  # the script also follows the rows that a condition will drop


class Frontier:
    """The values whose rows a query is to give. The query's own parameter is the set `values`, which may grow.

    The script looks up the `destination` of each row that it finds, and so on. Each value whose rows it has brought is
    added to the set before the query's conditions are applied, so that those rows are results too.
    """

    def __init__(self, values: Iterable[Any], origin: Column, destination: Column, further_levels: int | None) -> None:
        self.values = set(values)
        self.origin = origin
        self._destination = destination
        self._further_levels = further_levels
        self._part: Part = {}  # with which the script was last asked to look values up

    def request_for(self, root: ReadStep) -> RepeatedJoin | None:
        """Return what has the script go on from the root's rows, or None if it cannot or had better not."""
        origin, store = self.origin, root.store
        is_by_values = any(isinstance(test, In) and test.term is origin for test in root.access.serves)
        if not is_by_values or root.access.names_rows_once or len(store.shards) > 1 or len(self.values) > _MOST_VALUES:
            return None
        part = store.prefetch_part(origin.path)
        if not (part and is_lookup_key(origin) and is_lookup_key(self._destination)) or self._further_levels == 0:
            return None
        most_rows = _MOST_ROWS if len(root.conditions) == 1 else _MOST_ROWS_BEFORE_A_FILTER
        self._part = {**part, "text": origin.kind is kinds.TEXT}
        levels = self._further_levels or most_rows
        return RepeatedJoin(self._destination.names[0], self._part, list(map(str, self.values)), levels, most_rows)

    def add(self, followed: bytes) -> Part:
        """Add the values that the script has looked up, which it gives as a JSON list of texts.

        Return the part that finds their rows again, as a transaction's commit has to.
        """
        keys = msgspec.json.decode(followed)
        self.values.update(keys if self.origin.kind is kinds.TEXT else map(int, keys))
        return {**self._part, "keys": keys}
