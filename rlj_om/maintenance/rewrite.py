"""Passes each row of a table through a function, once, and then migrates the table."""

from rlj_om.catalog.set_up import stamp
from rlj_om.catalog.tables import Catalog
from rlj_om.errors import ConflictError, IntegrityError, SchemaError
from rlj_om.maintenance.jobs import Progress, log
from rlj_om.maintenance.migrate import Migration, breaks_reads
from rlj_om.maintenance.resaving import Resaving, Rewriting, RowFunction
from rlj_om.maintenance.walk import transform_rows
from rlj_om.schema.fit import Fit
from rlj_om.schema.table import Table
from rlj_om.wire.effects import Op


def rewrite(catalog: Catalog, table: Table, function: RowFunction, drop: bool, progress: Progress | None) -> Op[int]:
    """Returns the number of rows that this call rewrote."""
    job = _Rewrite(catalog, table, function, drop, progress)
    log.info("Rewriting %s", table.name)
    try:
        yield from job.run()
    except (IntegrityError, SchemaError) as error:
        if job.rewritten:  # what is left is for migrate(), and the next rewrite is another one
            error.add_note("Every row has been rewritten. Calling rewrite() again would rewrite them again.")
            yield from catalog.persist(job.forget)
        raise
    count = job.counter("Rewriting").count
    log.info("Rewrote %d rows of %s", count, table.name)
    return count


class _Rewrite(Migration):
    """The record names the one call that may write, so a call that goes on with a rewrite stops any earlier one."""

    call = "rewrite"

    def __init__(
        self, catalog: Catalog, table: Table, function: RowFunction, drop: bool, progress: Progress | None
    ) -> None:
        super().__init__(catalog, table, drop, progress)
        self.function = function
        self.name = stamp()
        self.begun = False
        self.rewritten = False

    def rows(self) -> Op[bool]:
        record, differences = self.store.record, self.differences
        if record.rewriter == self.name:
            self.begun = True
            return (yield from self.ready_for_rows()) or (yield from self._rewrite())
        if self.begun and record.rewriter and not self.rewritten:
            raise ConflictError(f"Another call of rewrite() has taken over {self.table.name}, and will finish it.")
        called = getattr(self.function, "__name__", "").removeprefix("<lambda>")
        if not self.begun and record.rewriting and record.rewritten_by not in ("", called):
            raise SchemaError(
                f"A rewrite of {self.table.name} by {record.rewritten_by}() is unfinished, so another function would "
                "reach only the rows that it has not. Finish it first, with a function of that name."
            )
        if self.begun or (record.rewriting and not record.rewriter):
            self.begun = self.rewritten = True
            return (yield from super().rows())
        fields = differences.begun(rewriting=True)
        change = {"fields": fields, "rewriting": record.rewriting or self.name, "rewriter": self.name}
        change["rewritten_by"] = called
        return (yield from self.change(breaks_reads(differences), **change, **differences.retired(fields)))

    def _rewrite(self) -> Op[bool]:
        store, differences = self.store, self.differences
        transform = Rewriting(store, differences.fit, self.function, only_lacking=False)
        yield from transform_rows(self.catalog, store, store.record.rewriting, transform, self.counter("Rewriting"))
        return (yield from self.change(fields=differences.walked(set()), rewriter=0, job=0, unverified=False))

    def resaving(self, fit: Fit) -> Resaving:
        return Rewriting(self.store, fit, self.function, only_lacking=True)

    def forget(self) -> Op[None]:
        self.catalog.forget(self.table.prefix)
        while (store := (yield from self.catalog.ensure(self.table))).record.rewriting and not store.record.rewriter:
            yield from self.catalog.change(store, rewriting=0)
