"""Checks the constraints in the middle of a transaction, for `tx.check()`. It looks only at what has changed since."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any

from rlj_om.backends.store import Shard, Store
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import Rule
from rlj_om.schema.records.rules import Values, values_of
from rlj_om.transactions.history import WriteHistory
from rlj_om.transactions.undoable import UndoableDraft
from rlj_om.transactions.workspace import Workspace
from rlj_om.wire.effects import Op
from rlj_om.write.constraints import Conditions, no_parent


class _IndexedConditions(Conditions):
    """The commit's own rules, with an index in place of a pass through every row that the transaction knows."""

    draft: UndoableDraft

    def possible_rivals(self, store: Store, rule: Rule, wanted: Collection[Values]) -> Iterable[tuple[str, Doc]]:
        """Return the key and document of each known row that may clash with the `wanted` values under a rule."""
        if rule.kind != "unique":
            return super().possible_rivals(store, rule, wanted)
        draft = self.draft
        index = draft.index(store, rule, lambda keys: [values_of(rule, draft.get(store, key)) for key in keys])
        return [(key, doc) for key in chain.from_iterable(index.groups(wanted)) if (doc := draft.get(store, key))]


def check_constraints(workspace: Workspace, writes: WriteHistory) -> Op[None]:
    """Raise the error that committing these writes would raise now."""
    yield from workspace.rows(writes)
    conditions = _check_known_rows(workspace.draft)
    # `guards` are the lookups of the stored rows that could break a constraint. With those, the check is repeated.
    yield from workspace.fetch(conditions.guards)
    yield from workspace.fetch_by_key(_unfetched_parents(workspace, conditions))
    conditions = _check_known_rows(workspace.draft)
    for shard, parents in conditions.parents.items():
        for key, (child_store, rule, child) in parents.items():
            parent = workspace.row(shard.store, key)
            if parent is None or parent.deadline:
                raise no_parent(child_store, rule, child, shard.store, key)
    workspace.draft.note_constraints_hold()


def _check_known_rows(draft: UndoableDraft) -> Conditions:
    """Check the changes since the last check against the known rows. Return what must still be looked up."""
    conditions = _IndexedConditions(draft)
    draft.removed_parents = {}
    for store, changes in draft.unchecked_changes().items():
        conditions.check(store, changes)
        for _, old, new in changes:
            # `end` notes a row that is deleted or will expire, and so may not be left with children.
            if new and new.deadline:
                draft.end(store, new)
            elif old and not new:
                draft.end(store, old)
    conditions.check_removed_parents()
    return conditions


def _unfetched_parents(workspace: Workspace, conditions: Conditions) -> dict[Shard, dict[str, Any]]:
    """Return, by shard and key, the primary keys of the needed parents that have not been fetched."""
    unfetched: dict[Shard, dict[str, Any]] = defaultdict(dict)
    for shard, parents in conditions.parents.items():
        for key, (_, rule, child) in parents.items():
            if key not in workspace.known[shard.store.record.prefix]:
                [unfetched[shard][key]] = values_of(rule, child) or ()
    return unfetched
