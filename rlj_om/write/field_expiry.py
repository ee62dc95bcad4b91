"""Setting and clearing the time to live of one field of a HashModel's row."""

from typing import Any

from rlj_om.schema.documents.codec import Codec
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc
from rlj_om.schema.tables.table import Table
from rlj_om.write.draft import Draft
from rlj_om.write.intents import Intent

# What Redis's commands for the fields of a hash answer, and so redis-om's methods.
NO_FIELD, NO_DEADLINE, NOT_MET, DONE, REMOVED = -2, -1, 0, 1, 2


def members_holding(codec: Codec, doc: Doc, name: str) -> list[str]:
    """Return the names of the document's members that hold a value of this field."""
    return [member for member in codec.stored_names(name) if doc.data.get(member) is not None]


def _is_met(condition: str | None, old: int | None, new: int) -> bool:
    """Return whether HEXPIRE's condition (nx, xx, gt or lt) allows the new deadline in place of the old."""
    if old is None:
        return condition not in ("xx", "gt")
    return {"nx": False, "gt": new > old, "lt": new < old}.get(condition or "", True)


class ExpireField(Intent):
    """The intent to set one field's time to live, or with `seconds` None to clear it.

    `condition` is nx, xx, gt or lt, as for HEXPIRE.
    """

    __slots__ = ("condition", "name", "seconds")

    def __init__(self, table: Table, model: Any, name: str, seconds: float | None, condition: str | None) -> None:
        super().__init__(table, table.key.of(model), model)
        self.name, self.seconds, self.condition = name, seconds, condition

    def apply(self, draft: Draft) -> None:
        """Change the field's deadline in the draft, and set `result` to what Redis's own command would answer."""
        current = draft.get(self.store, self.key)
        members = members_holding(self.codec, current, self.name) if current else []
        if not (current and members):
            self.result = NO_FIELD
            return
        self._check_is_same_row(draft)
        self._check_has_not_lapsed(draft, current)
        old_deadline = current.field_deadlines.get(members[0])
        others = {name: deadline for name, deadline in current.field_deadlines.items() if name not in members}
        if self.seconds is None:
            self.result = DONE if old_deadline else NO_DEADLINE
            doc = document.with_field_deadlines(current, others)
        else:
            deadline = draft.deadline_in(self.seconds)
            if not _is_met(self.condition, old_deadline, deadline):
                self.result = NOT_MET
                return
            if self.seconds <= 0:
                self.result = REMOVED
                doc = document.without_fields(current, members)
            else:
                self.result = DONE
                doc = document.with_field_deadlines(current, others | dict.fromkeys(members, deadline))
        if self.result != NO_DEADLINE:
            draft.put(self.store, self.key, doc)
