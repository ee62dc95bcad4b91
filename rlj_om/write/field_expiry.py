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
    """Those of a row's members that have a value of this field."""
    return [member for member in codec.stored_names(name) if doc.data.get(member) is not None]


def _is_met(condition: str | None, old: int | None, new: int) -> bool:
    if old is None:
        return condition not in ("xx", "gt")
    return {"nx": False, "gt": new > old, "lt": new < old}.get(condition or "", True)


class ExpireField(Intent):
    """With `seconds` None it clears the time to live. `condition` is nx, xx, gt or lt, as for HEXPIRE."""

    __slots__ = ("condition", "name", "seconds")

    def __init__(self, table: Table, model: Any, name: str, seconds: float | None, condition: str | None) -> None:
        super().__init__(table, table.key.of(model), model)
        self.name, self.seconds, self.condition = name, seconds, condition

    def apply(self, draft: Draft) -> None:
        current = draft.get(self.store, self.key)
        if not (current and (held := members_holding(self.codec, current, self.name))):
            self.result = NO_FIELD
            return
        self._check_is_same_row(draft)
        deadlines = current.field_deadlines
        old, others = deadlines.get(held[0]), {name: at for name, at in deadlines.items() if name not in held}
        if self.seconds is None:
            self.result, doc = DONE if old else NO_DEADLINE, document.with_field_deadlines(current, others)
        elif not _is_met(self.condition, old, deadline := draft.deadline_in(self.seconds)):
            self.result = NOT_MET
        elif self.seconds <= 0:
            self.result, doc = REMOVED, document.without_fields(current, held)
        else:
            self.result, doc = DONE, document.with_field_deadlines(current, others | dict.fromkeys(held, deadline))
        if self.result >= DONE:
            draft.put(self.store, self.key, doc)
