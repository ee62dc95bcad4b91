"""Calls the `on_write` hooks for what a transaction has changed, just before it commits.

The hooks run in the transaction, so their writes join it, and may call for further hooks. The stored rows that they
were shown count as a read. If only that or a hook's own read turns out stale, the block runs the hooks again.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import Context
from functools import partial
from typing import Any

from rlj_om.backends.pages import parse_page
from rlj_om.backends.store import Store
from rlj_om.errors import QueryError
from rlj_om.schema.records.document import Doc
from rlj_om.schema.tables.table import Table
from rlj_om.schema.tables.triggers import now
from rlj_om.transactions.history import WriteHistory
from rlj_om.transactions.session import RecordedRead, Session
from rlj_om.wire.effects import Compute, Op
from rlj_om.wire.generator_blocks import context_of_call
from rlj_om.write import batches
from rlj_om.write.hooks import hooked_tables
from rlj_om.write.intents import Intent, assign
from rlj_om.write.origins import origin_of
from rlj_om.write.row_changes import change_between, differing_values

_MOST_ROUNDS = 100  # of hooks whose writes call for further hooks

RowName = tuple[str, str]  # a table's key prefix, and a row's key
_RowChange = tuple[Table, Store, Doc | None, Doc | None, Context]


def tables_with_hooks(session: Session, intents: list[Intent]) -> Op[dict[str, Table]]:
    """Return, by key prefix, the tables whose `on_write` these writes may call."""
    catalog = session.catalog
    if not intents:
        return {}
    return hooked_tables((yield from catalog.with_retries(partial(batches.related_stores, catalog, intents))), intents)


class HookCalls:
    """One run of a transaction's hooks.

    `writes` gives the block's writes so far, and `contexts` has their callers' context variables. `in_block` gives a
    context manager inside which calls join the block.
    """

    def __init__(
        self,
        session: Session,
        writes: Callable[[], WriteHistory],
        contexts: Mapping[Intent, Context],
        in_block: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._session = session
        self._writes = writes
        self._contexts = contexts
        self._in_block = in_block
        self._shown: dict[RowName, Doc | None] = {}  # each row as a hook was last told of it
        self._callers_writes = writes()
        self._before_hooks_wrote: dict[RowName, Doc] = {}  # the rows that a hook has changed, as it found them

    def run(self) -> Op[None]:
        """Call the hooks, round after round, until a round has written nothing."""
        for _ in range(_MOST_ROUNDS):
            writes = self._writes()
            tables = yield from tables_with_hooks(self._session, (yield from writes.all_intents()))
            yield from self._read_changed_rows(writes, tables)
            changes = self._new_changes(writes, tables)
            if changes:  # off an event loop, since a hook's calls block
                yield Compute(partial(self._call_hooks, changes))
            if self._writes() is writes:
                return
        names = " and ".join(sorted({f"{table.name}.on_write" for table, *_ in changes}))
        raise QueryError(
            f"{names} kept being called by the hooks' own writes, {_MOST_ROUNDS} times over, so nothing was written. "
            "Have the hook look at change.fields, and return when only the fields that it sets have changed."
        )

    def update_callers_models(self) -> None:
        """After the commit, give each model that the caller wrote what the hooks have changed in its row."""
        for intent in self._callers_writes.intents() if self._before_hooks_wrote else ():
            name = (intent.table.prefix, intent.key)
            before, after = self._before_hooks_wrote.get(name), self._shown.get(name)
            if before and after and origin_of(intent.model):
                _catch_up(intent, before, after)

    def _read_changed_rows(self, writes: WriteHistory, tables: dict[str, Table]) -> Op[None]:
        """Apply the writes in the workspace, and record as a read which stored rows of these tables they change."""
        session = self._session

        def stored_rows(_: RecordedRead) -> Op[dict[RowName, bytes | None]]:
            yield from session.workspace.rows(writes)
            return {name: stored.text if stored else None for name, _, stored, _ in self._changed_rows(tables)}

        read = RecordedRead(writes, (writes.last.table, None), stored_rows)
        read.answer = yield from stored_rows(read)
        session.reads.append(read)

    def _changed_rows(self, tables: dict[str, Table]) -> list[tuple[RowName, Store, Doc | None, Doc | None]]:
        """List the rows of these tables that the workspace has written, each as stored and as it is now."""
        workspace = self._session.workspace
        return [
            ((prefix, key), store, workspace.known[prefix].get(key), doc)
            for prefix, store in workspace.draft.related.items()
            if prefix in tables
            for key, doc in workspace.draft.rows[store].items()
        ]

    def _new_changes(self, writes: WriteHistory, tables: dict[str, Table]) -> list[_RowChange]:
        """Return the changes of which no hook has been told, in the order of the writes that made them."""
        written = dict.fromkeys((intent.table.prefix, intent.key) for intent in writes.intents())
        order = {name: number for number, name in enumerate(written)}
        causes, changes = self._session.workspace.last_writes(), []
        for name, store, stored, new in sorted(self._changed_rows(tables), key=lambda row: order.get(row[0], -1)):
            was_shown = name in self._shown
            old, self._shown[name] = self._shown.get(name, stored), new
            if (old and old.text) != (new and new.text):
                if was_shown and old:
                    self._before_hooks_wrote.setdefault(name, old)
                cause = causes.get(name)
                context = self._contexts[cause] if cause and cause in self._contexts else context_of_call()
                changes.append((tables[name[0]], store, old, new, context))
        return changes

    def _call_hooks(self, changes: list[_RowChange]) -> None:
        """Call the hook for each change, in a copy of the context of the caller that made it."""
        for table, store, old, new, context in changes:
            context.copy().run(self._call_hook, table, store, old, new)

    def _call_hook(self, table: Table, store: Store, old: Doc | None, new: Doc | None) -> None:
        """Call a table's hook for one row, unless no field has changed."""
        change = change_between(table, _model(table, store, old), _model(table, store, new), now())
        if change and table.triggers.on_write:
            with self._in_block():
                table.triggers.on_write(change.old if change.new is None else change.new, change)


def _catch_up(intent: Intent, before: Doc, after: Doc) -> None:
    """Bring a write's model from one version of its row to the next, and keep its unsaved assignments.

    A model that was outdated already is left as it is, so that saving it still conflicts.
    """
    table, store, model = intent.table, intent.store, intent.model
    # A model's origin is its row as it last read or wrote it.
    remembered, old, new = (
        table.codec.values(_model(table, store, doc)) for doc in (Doc(origin_of(model) or b""), before, after)
    )
    if not differing_values(remembered, old):
        unsaved = differing_values(old, table.codec.values(model))
        assign(model, {name: new[name] for name in differing_values(old, new) if name not in unsaved})
        table.codec.remember(model, after.text, store.identity)


def _model(table: Table, store: Store, doc: Doc | None) -> Any:
    """Return the model for a document, which can be changed and saved as one that was read."""
    if doc is None:
        return None
    codec = store.codec(table).with_factory_defaults
    return parse_page(store, doc.text, lambda page: codec.load(page, store.document_form, store.identity))[0]
