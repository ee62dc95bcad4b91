"""The intent to insert a row or, if its key or unique values are taken, to update the row that has them."""

from rlj_om.backends.store import Store
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import Rule
from rlj_om.schema.records.rules import values_of
from rlj_om.write.draft import Draft
from rlj_om.write.intents import Save
from rlj_om.write.updates import Assignments, Update


class InsertOrUpdate(Save):
    """An insert that becomes an update once the draft knows of a row that is in its way.

    That row has the same values of `rule` or, with no rule, the same primary key. The insert's own checks find it.
    """

    def __init__(self, insert: Save, rule: Rule | None, assignments: Assignments) -> None:
        super().__init__(insert.table, insert.model, insert.validated_copy)
        self.changes, self.insert_time_fields, self.ttl = insert.changes, insert.insert_time_fields, insert.ttl
        self.nx = self.raise_if_skipped = True
        self.rule = rule
        self.assignments = assignments
        self.stored: Doc  # the row as the write leaves it

    def bind(self, store: Store) -> None:
        """Attach the intent to a store, and make the document of the row that it would insert."""
        super().bind(store)
        [self.doc] = self.codec.encode([self.validated_copy], store.document_form)

    def belief(self) -> Doc | None:
        return None

    def apply(self, draft: Draft) -> None:
        """Put the new row into the draft, or the updated one. `result` is the model only if it was inserted."""
        self.result = None
        current = self._row_in_the_way(draft)
        if current is None:
            super().apply(draft)
            self.stored = self.written
        elif self.assignments:
            update = Update(self.table, self._parse(current), self.assignments, ())
            update.bind(self.store)
            update.origin = None  # the draft's row is the one to compute from, and no model remembers it
            update.apply(draft)
            self.stored = update.doc
        else:
            self.stored = current

    def _row_in_the_way(self, draft: Draft) -> Doc | None:
        if self.rule is None:
            return draft.get(self.store, self.key)
        rule = (
            SchemaComparison(self.table, self.store.record).stored(self.rule) if self.codec.adapts_rows else self.rule
        )
        wanted = values_of(rule, self.doc)
        if wanted is None:
            return None
        return next((doc for _, doc in draft.every(self.store) if values_of(rule, doc) == wanted), None)
