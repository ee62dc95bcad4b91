"""Passes each row of a table through a function, once, and then migrates the table."""

from typing import Any, Literal

from rlj_om.backends import keys
from rlj_om.catalog.rewrite_history import sample_tenants
from rlj_om.catalog.row_counts import has_rows
from rlj_om.catalog.scans import run_on_shard
from rlj_om.catalog.set_up import new_version
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import ConflictError, IntegrityError, QueryError, SchemaError
from rlj_om.maintenance.migrating import removed_fields
from rlj_om.maintenance.migrating.differences import without
from rlj_om.maintenance.migrating.migrate import Migration, breaks_reads
from rlj_om.maintenance.migrating.rewrite_names import default_name, function_name, inputs_digest, may_be_edited, origin
from rlj_om.maintenance.steps.jobs import Progress, log
from rlj_om.maintenance.steps.row_transforms import RowFunction, RowRewriter, RowUpgrader
from rlj_om.maintenance.steps.walk import transform_rows
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.records.record import TableRecord
from rlj_om.schema.tables.table import Table
from rlj_om.wire.effects import Op

IfUnsure = Literal["refuse", "apply", "skip"]


def rewrite(
    catalog: Catalog,
    table: Table,
    function: RowFunction,
    drop: bool,
    progress: Progress | None,
    name: str | None = None,
    if_unsure: IfUnsure = "refuse",
) -> Op[int]:
    """Pass each row through a function, unless that has been done, and return the number that this call rewrote."""
    job = _Rewrite(catalog, table, function, name, drop, progress)
    yield from catalog.with_retries(lambda: job.settle_doubt(if_unsure))
    if (yield from catalog.with_retries(job.is_finished)):
        if catalog.tenant:  # the call that did it may have been stopped before this
            yield from sample_tenants(catalog.server, table, finished=[job.name])
        log.warning("The rewrite %r of %s has been done, so it is not done again", job.name, table.name)
        return 0
    log.info("Rewriting %s, as %r", table.name, job.name)
    try:
        yield from job.run()
    except (IntegrityError, SchemaError) as error:
        if job.rewritten:
            error.add_note("Every row has been rewritten. What is left is for rlj_om.migrate().")
            yield from catalog.with_retries(job.clear_mark)
            yield from sample_tenants(catalog.server, table, finished=[job.name])
        raise
    yield from sample_tenants(catalog.server, table, finished=[job.name])  # for the tenants that are yet to be set up
    count = job.counter("Rewriting").count
    log.info("Rewrote %d rows of %s", count, table.name)
    return count


class _Rewrite(Migration):
    """A migration whose pass over the rows goes through the user's function.

    The record names the one call that may write, so a call that goes on with a rewrite stops any earlier one.
    """

    call = "rewrite"

    def __init__(
        self,
        catalog: Catalog,
        table: Table,
        function: RowFunction,
        name: str | None,
        drop: bool,
        progress: Progress | None,
    ) -> None:
        super().__init__(catalog, table, drop, progress)
        self.function = function
        self.name = name or default_name(function)
        # Without a given name, a rewrite is known by its function and by the values that the function uses.
        inputs = "" if name else inputs_digest(function)
        self.name_with_inputs = f"{self.name}~{inputs}" if inputs else ""
        self.defined_as = "" if name else function_name(function)
        self.origin = "" if name else origin(function)
        self.number = new_version()  # this call's id in the record
        self.begun = False
        self.rewritten = False

    def settle_doubt(self, if_unsure: IfUnsure) -> Op[None]:
        """If a tenant's rows may be older or newer than this rewrite, record which the caller says, or else refuse.

        A rewrite that a restored table has missed is applied, unless the caller says to skip it.
        """
        if not self.catalog.tenant:
            return
        self.catalog.forget(self.table.prefix)
        # Each change is followed by another look, since another process may have changed the record first.
        while store := (yield from self.catalog.load(self.table.prefix)):
            record = store.record
            # Skipping one that has begun would leave the rows in two forms.
            has_begun = record.rewriting_call_id and self._is_same_rewrite(record)
            skips_missed = if_unsure == "skip" and self.name in record.overdue_rewrites and not has_begun
            if not (skips_missed or self.name in record.unsure_rewrites):
                return
            if if_unsure == "refuse" and (yield from has_rows(store)):
                raise SchemaError(
                    f"The table at {self.table.prefix}* was set up while the rewrite {self.name!r} had reached only "
                    "some tenants, or by another model than theirs, so its rows may be in the new form already. "
                    "Nothing was changed. Look at them, and call rewrite() for this tenant with if_unsure='apply' or "
                    "if_unsure='skip'."
                )
            finished = (*record.rewrites, self.name) if if_unsure == "skip" else record.rewrites
            unsure = without(record.unsure_rewrites, [self.name])
            yield from self.catalog.change_record(store, rewrites=finished, unsure_rewrites=unsure)

    def is_finished(self) -> Op[bool]:
        """Return whether the table has already had this rewrite, and refuse it if its code or inputs have changed.

        The model is not looked at, since a script that is run again may have one that the table has outgrown.
        """
        self.catalog.forget(self.table.prefix)
        store = yield from self.catalog.load(self.table.prefix)
        if store is None:
            return False
        if self.name not in store.record.rewrites:
            self._refuse_if_edited(store.record)
            return False
        earlier_inputs = [name for name in store.record.rewrites if name.startswith(f"{self.name}~")]
        if earlier_inputs and self.name_with_inputs not in earlier_inputs:
            raise QueryError(
                f"This function has rewritten {self.table.name} before, but the lists, dicts or global values that it "
                f"reads have changed since. Pass a new name= to rewrite again, or name={self.name!r} to skip it."
            )
        return not (store.record.unfinished_rewrite_id and store.record.rewritten_by == self.name)

    def _refuse_if_edited(self, record: TableRecord) -> None:
        """Raise QueryError if this rewrite has no name, and may be a finished one whose function has been edited."""
        has_begun = record.unfinished_rewrite_id and self._is_same_rewrite(record)
        recorded = (*record.rewrites, *record.unsure_rewrites)
        # `origin` is the function's file and a digest of its source. It is empty if the caller gave a name.
        if self.origin and not has_begun and may_be_edited(self.function, recorded):
            # Beside its name, an unnamed rewrite is recorded as `file#source_digest` and as `name~inputs_digest`.
            earlier = [name for name in recorded if "#" not in name and "~" not in name]
            raise QueryError(
                f"A function from this one's file has rewritten {self.table.name}, and has been edited or removed "
                "since. Pass a new name= to rewrite the rows again, or that rewrite's name to skip it. The table has "
                f"had {', '.join(map(repr, earlier))}."
            )

    def upgrade_rows(self) -> Op[bool]:
        """Do the next step of the rewrite: make this call the table's rewriter, or pass over the rows."""
        record = self.store.record
        # In the record, `rewrites` names the finished rewrites, and `rewritten_by` the unfinished one.
        # `rewriting_call_id` is the id of the call that may write, or 0 once every row is done.
        if self.name in record.rewrites:
            self.begun = self.rewritten = True
            return (yield from super().upgrade_rows())
        if record.rewriting_call_id == self.number:
            self.begun = True
            return (
                (yield from self._record_own_name())
                or (yield from self.prepare_indexes_for_new_types())
                or (yield from self._rewrite_rows())
            )
        if self.begun:
            raise ConflictError(f"Another call of rewrite() has taken over {self.table.name}, and will finish it.")
        if record.unfinished_rewrite_id and not record.rewriting_call_id and self._is_same_rewrite(record):
            return (yield from self.change(rewritten_by=self.name, rewrites=(*record.rewrites, self.name)))
        if record.rewriting_call_id:
            yield from self._refuse_another_rewrite()
            walk = {"unfinished_rewrite_id": record.unfinished_rewrite_id, "rewritten_by": record.rewritten_by}
        else:
            walk = {"unfinished_rewrite_id": self.number, "rewritten_by": self.name}
        fields = self.differences.fields_during_pass(rewriting=True)
        change = {
            "fields": fields,
            "rewriting_call_id": self.number,
            **walk,
            **self.differences.without_retyped_indexes(fields),
        }
        return (yield from self.change(breaks_reads(self.differences), **change))

    def _is_same_rewrite(self, record: TableRecord) -> bool:
        """Return whether the unfinished rewrite is this one, perhaps from before its function was corrected."""
        if record.rewritten_by in (self.name, ""):  # 0.2.0 gave no name to the rewrite of a lambda
            return True
        # A default name starts with the function's own name and a colon.
        return bool(self.defined_as) and record.rewritten_by.partition(":")[0] == self.defined_as

    def _refuse_another_rewrite(self) -> Op[None]:
        """Raise SchemaError if a different, unfinished rewrite has already stored a row."""
        record = self.store.record
        if self._is_same_rewrite(record):
            return
        for shard in self.store.shards:
            # A pass over the rows notes its id, a space and its place here, in the same write as its first rows.
            [place] = yield from run_on_shard(shard, [("HGET", shard.prefix + keys.META, "transformed")])
            if place and place.startswith(b"%d " % record.unfinished_rewrite_id):
                raise SchemaError(
                    f"The rewrite {record.rewritten_by!r} of {self.table.name} is unfinished, so another function "
                    "would reach only the rows that it has not. Finish it first. If this is its corrected function, "
                    f"pass name={record.rewritten_by!r}."
                )

    def _record_own_name(self) -> Op[bool]:
        """Record this rewrite's name in place of that of another one which stored no row.

        This waits until the call has taken over, since up to then an earlier call may store more rows.
        """
        if self._is_same_rewrite(self.store.record):
            return False
        yield from self._refuse_another_rewrite()
        return (yield from self.change(rewritten_by=self.name))

    def _rewrite_rows(self) -> Op[bool]:
        """Pass the rows through the function, and record the rewrite as done."""
        store, record, differences = self.store, self.store.record, self.differences
        transform = RowRewriter(store, differences.comparison, self.function, only_lacking=False)
        yield from transform_rows(
            self.catalog, store, record.unfinished_rewrite_id, transform, self.counter("Rewriting")
        )
        # One change ends the walk and remembers it, so no stop can come between. A corrected function leaves two names.
        own = (self.origin, record.rewritten_by, self.name, self.name_with_inputs)
        names = tuple(dict.fromkeys(filter(None, (*record.rewrites, *own))))
        # The ids of the call and of the pass that are under way become 0, which means none.
        done: dict[str, Any] = {"rewrites": names, "rewritten_by": self.name, "rewriting_call_id": 0, "row_pass_id": 0}
        return (
            yield from self.change(fields=differences.fields_after_pass(set()), has_unverified_fields=False, **done)
        )

    def dry_run_rows(self) -> Op[None]:
        """Do nothing, since the rows are not expected to fit the model before the function has seen them."""
        yield from ()

    def row_transform(self, comparison: SchemaComparison) -> RowUpgrader:
        """Return the transform for later passes, which calls the function only for rows that lack its new fields."""
        return RowRewriter(self.store, comparison, self.function, only_lacking=True)

    def finish(self) -> Op[bool]:
        """Forget the fields that the function removed from every row, and then clear the rewrite's mark."""
        record = self.store.record
        if record.unfinished_rewrite_id and (
            gone := (yield from removed_fields.rewritten_away(self.store, self.differences.comparison))
        ):
            return (yield from self.change(**removed_fields.changes_to_forget(record, gone)))
        return (yield from super().finish())

    def clear_mark(self) -> Op[None]:
        """Clear the rewrite's mark, when every row is done but the rest of the migration has failed."""
        self.catalog.forget(self.table.prefix)
        while True:
            store = yield from self.catalog.ensure_table(self.table)
            if store.record.rewriting_call_id or not store.record.unfinished_rewrite_id:
                return
            yield from self.catalog.change_record(store, unfinished_rewrite_id=0)
