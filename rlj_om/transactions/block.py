"""An open transaction: its writes, its savepoints, and what it has done to the caller's models."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import Context
from copy import copy
from functools import partial
from typing import Any, NamedTuple, TypeVar

from rlj_om.backends.commands import KEYS_IN_A_PART, chunks
from rlj_om.catalog.tables import Catalog
from rlj_om.compat.pydantic_classes import copy_state
from rlj_om.errors import NotFoundError, QueryError, ServerError, UniqueError
from rlj_om.schema import tenants
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.table_identity import NO_TABLE
from rlj_om.schema.tables.table import Table
from rlj_om.transactions import scope
from rlj_om.transactions.commit import Attachment
from rlj_om.transactions.contention import Contender, Loss
from rlj_om.transactions.frameworks import LateDependency
from rlj_om.transactions.history import NO_WRITES, WriteHistory
from rlj_om.transactions.model_undo import Undo, forget_dropped_parent_keys, show_with_undo
from rlj_om.transactions.reruns import ModelChanges
from rlj_om.transactions.session import Query, Session
from rlj_om.transactions.spare_keys import SpareKeys
from rlj_om.wire import collector
from rlj_om.wire.effects import YIELD_TO_LOOP, Op, resumed_through
from rlj_om.wire.generator_blocks import context_of_call
from rlj_om.write import batches, limits
from rlj_om.write.commit import PipelineRunner
from rlj_om.write.draft import Draft
from rlj_om.write.intents import Delete, Intent, Save
from rlj_om.write.origins import origin_of
from rlj_om.write.updates import Update

T = TypeVar("T")

_FAILED_CONDITION_ERRORS = (UniqueError, NotFoundError)  # from a failed nx or xx, which stays to stop the commit


def current() -> "Block | None":
    """Return the open block that covers the running code, if any."""
    covering = scope.current()
    return covering.block if covering else None


class Subject(NamedTuple):
    """What a read is of: one row, or a query of a table. It is equal for callers that make the same read."""

    catalog: Catalog
    table: Table
    is_row: bool
    which: Hashable  # the row's key, or the query with its constants


class Callback(NamedTuple):
    """A function to call after the commit."""

    function: Callable[[], Any]
    place: AbstractContextManager[None]  # the server and tenant for which it was given


class Savepoint(NamedTuple):
    """A moment in a block to which it can roll back: its writes, and how many undo steps and callbacks it had."""

    writes: WriteHistory = NO_WRITES
    undos: int = 0
    callbacks: int = 0


class _Refresh(Intent):
    """The intent that records a refresh of a model which the block has written, so its next write starts afresh."""

    __slots__ = ("doc",)

    def apply(self, draft: Draft) -> None:
        # The draft has the rows as the earlier writes leave them. It also has the row that each model last saw.
        self.doc = draft.rows_seen_by_models[id(self.model), self.key] = draft.get(self.store, self.key)

    def settle(self) -> None:
        """After the commit, have the model remember that document as the one that it was read from."""
        if self.doc:
            self.table.codec.remember(self.model, self.doc.text, self.store.identity)


class Block:
    """An open transaction. It queues writes, and sends reads through a session for each database."""

    def __init__(self, contender: Contender, model_changes: ModelChanges | None = None) -> None:
        self.may_await_callbacks = False  # its callbacks may be async
        self.is_implicit = False  # it is one call of ours, for which a lone read needs no recheck
        self.late_dependency: LateDependency | None = None
        self.loss: Loss | None = None  # set if it has failed because a read would now answer differently
        self.callbacks: list[Callback] = []
        self.contender = contender
        self._model_changes = model_changes
        self.all_writes = NO_WRITES
        self._bytes = 0  # that their rows take at least, with those of writes that were dropped since
        self._written: Counter[int] = Counter()  # by the id of a model, how many of them are its
        self._insert_times: dict[int, dict[str, Any]] = {}  # the times of insert that new models have been given
        self._undos: list[Undo] = []
        self.hook_contexts: dict[Intent, Context] = {}  # the caller's variables at each write that may call `on_write`
        self.attachments: list[Attachment] = []
        self.sessions: dict[Catalog, Session] = {}
        self.writing_session: Session | None = None
        self.spare_keys: dict[tuple[Catalog, str], SpareKeys] = {}  # by a table's database and prefix
        self._before_hook: WriteHistory | None = None  # while an update's `before_save` runs, the writes before that
        self._collector_settings: ExitStack | None = None

    def _session(self, catalog: Catalog) -> Session:
        """Return the block's session for a database and prefix, starting one if need be."""
        if catalog not in self.sessions:
            self.sessions[catalog] = Session(catalog, self.contender.reservation, self._hook_scope)
        return self.sessions[catalog]

    def _writes(self, session: Session) -> WriteHistory:
        """Return the writes that a read in this session must see."""
        return (self._before_hook or self.all_writes) if session is self.writing_session else NO_WRITES

    @contextmanager
    def _hook_scope(self, earlier: WriteHistory) -> Iterator[None]:
        """Make what an update's `before_save` reads a read of the block, even where the commit runs the hook."""
        self._before_hook = earlier
        call = scope.TransactionScope(self, scope.innermost.get(), is_call=True)
        try:
            with scope.within(None if self.is_implicit else call):  # a lone call runs it as any update does
                yield
        finally:
            self._before_hook = None
            call.end()

    def has_written(self, model: Any) -> bool:
        """Tell whether the block has a write of this model instance."""
        return self._written[id(model)] > 0

    def _is_as_read(self, model: Any) -> bool:
        """Tell whether the model was loaded from a stored row, and the block has not written it."""
        return bool(origin_of(model)) and not self.has_written(model)

    # Reading

    def get(self, catalog: Catalog, table: Table, key: Any) -> Op[Sequence[Any]]:
        """Return the row with this key, as a list of at most one."""
        session, subject = self._session(catalog), Subject(catalog, table, is_row=True, which=key)
        yield from self.contender.before_reading(subject)
        # The contender makes transactions that compete for a row take turns. The previous one may have handed it on.
        guess = self.contender.handed_row(subject)
        rows = yield from session.get(self._writes(session), table, key, guess)
        self.contender.note_fetched(subject, origin_of(rows[0]) if rows else None)
        if self._model_changes:
            self._model_changes.note_read(rows)
        return rows

    def query(
        self,
        catalog: Catalog,
        tables: Sequence[Table],
        query: Query,
        summary: Callable[[Any], Any],
        identity: Hashable = None,
    ) -> Op[Any]:
        """Run a query on a snapshot that shows the block's writes. The commit may run it again, and compare summaries.

        `identity` is equal for the same query with the same constants.
        """

        def read() -> Op[Any]:
            session, subject = self._session(catalog), Subject(catalog, tables[0], is_row=False, which=identity)
            if identity:
                yield from self.contender.before_reading(subject)
            result = yield from session.query(self._writes(session), tables, query, summary, subject)
            if self._model_changes:
                self._model_changes.note_read(result)
            return result

        return (yield from scope.run_as_one_call(self, read()))

    def reads_made(self) -> Hashable:
        """Return a value that changes whenever the block has read rows from a server."""
        return tuple(session.reads_made for session in [*self.sessions.values()])

    def check_constraints(self) -> Op[None]:
        """Raise the error that committing would raise now for a constraint."""
        if self.writing_session and self.all_writes.length:
            yield from for_tenant_of(
                self.writing_session, self.writing_session.check_constraints(self._writes(self.writing_session))
            )

    def refresh(self, catalog: Catalog, table: Table, model: Any, fresh: Any) -> None:
        """Give a model the state of a freshly read copy, in a way that a rollback undoes."""
        before = copy(model)
        self._undos.append(lambda: copy_state(model, before))
        # This is the document that the model was read from, and the table that had it.
        origin = origin_of(model), getattr(model, "_birth", NO_TABLE)
        copy_state(model, fresh)
        if self._model_changes:
            self._model_changes.note_refresh(model)
        if self.has_written(model):  # those writes are still to be judged by the row as it was first read
            table.codec.remember(model, *origin)
            self.queue(catalog, [_Refresh(table, model.pk, model)])

    # Writing

    def expect_rows(self, count: int) -> None:
        """Make garbage collections rarer until `close`, if this many more rows make the block a large one."""
        if self._collector_settings is None and self.all_writes.length + count > batches.BATCH:
            self._collector_settings = ExitStack()
            self._collector_settings.enter_context(collector.fewer_collections())

    def free_in_chunks(self) -> Op[None]:
        """Free an ended block's rows a few at a time, since freeing many at once would hold an event loop."""
        sessions, self.sessions, self.writing_session = self.sessions, {}, None  # they refer to the block
        for session in sessions.values():
            yield from session.forget_reads()
        if not self._collector_settings:
            return
        yield YIELD_TO_LOOP  # the commit has just freed its own copies of the rows
        for session in sessions.values():
            yield from session.workspace.free_in_chunks()
        self.hook_contexts.clear()
        yield from self.all_writes.free_in_chunks()
        yield from batches.free_in_chunks(self._undos)

    def close(self) -> None:
        """Put the garbage collector's settings back, if the block has changed them."""
        if self._collector_settings:
            self._collector_settings.close()

    def queue(self, catalog: Catalog, intents: Sequence[Intent]) -> None:
        """Add writes, with no I/O. A saved model takes its new values at once."""
        self.admit(catalog, intents)()

    def admit(self, catalog: Catalog, intents: Sequence[Intent]) -> Callable[[], None]:
        """Check new writes and give their models the new values. Return a function that adds them to the block.

        That function must be run when no other call is using the block.
        """
        session = self._session(catalog)
        self._refuse_if_not_allowed(session, intents)
        self.expect_rows(len(intents))
        self.writing_session = session
        self._note_hook_contexts(intents)
        undos = []
        for intent in intents:
            self._written[id(intent.model)] += 1
            if isinstance(intent, Delete):
                intent.raise_if_changed = True
            elif isinstance(intent, Save):
                intent.raise_if_skipped, intent.result = True, intent.model
                undos += show_with_undo(intent)
                if intent.table.triggers.at_insert and not intent.nx:
                    self._note_provisional_insert_times(intent)
        return partial(self._append, intents, undos)

    def adopt(self, catalog: Catalog, intents: Sequence[Intent], carrier: PipelineRunner | None) -> None:
        """Add writes that were made outside any block. Their models are left as they are until the commit."""
        limits.check_size(len(intents))
        self.writing_session = self._session(catalog)
        self.writing_session.pipeline_runner = carrier
        self._written.update(id(intent.model) for intent in intents)
        self._note_hook_contexts(intents)
        self._append(intents, [])

    def _note_hook_contexts(self, intents: Sequence[Intent]) -> None:
        """Keep the caller's context variables for the hooks, which run after its using() block may have ended."""
        for intent in intents:
            if intent.table.triggers.on_write or isinstance(intent, Delete):  # which may reach a child that has one
                # One write may serve several callers, as of `claim`. Its updates then know their own callers.
                own = intent.context if isinstance(intent, Update) else None
                self.hook_contexts[intent] = context_of_call() if own is None else own

    def attach(self, catalog: Catalog, attachment: Attachment) -> None:
        """Have the commit make a change that is no row's, such as a consumer's acknowledgement."""
        session = self._session(catalog)
        if self._written and session is not self.writing_session:
            raise QueryError("This transaction has written rows in another database, or under another prefix.")
        if attachment in self.attachments:
            return

        def detach() -> None:
            self.attachments.remove(attachment)
            del self._written[id(attachment)]

        self.writing_session, self._written[id(attachment)] = session, 1
        self.attachments.append(attachment)
        self._undos.append(detach)

    def _append(self, intents: Sequence[Intent], undos: list[Undo]) -> None:
        """Add writes to the block's history, with the steps that undo their changes to the caller's models."""
        for intent in intents:
            self.all_writes = self.all_writes.followed_by(intent)
        self._undos += undos

    def _refuse_if_not_allowed(self, session: Session, intents: Sequence[Intent]) -> None:
        """Raise if the block cannot take these writes now, in this database, or at this size."""
        if self.late_dependency:
            self.late_dependency.refuse_write_after_yield()
        if self._before_hook:
            raise QueryError(
                "before_save cannot write rows during an update in a transaction, which may run it again at the "
                "commit. Write them in the block itself."
            )
        if self._written and session is not self.writing_session:
            raise QueryError(
                "This transaction has written rows, and cannot also write in another database, or under another "
                f"prefix, as {intents[0].table.name} would. Give the models the same Meta.database, or use two "
                "transactions."
            )
        limits.check_size(self.all_writes.length + len(intents))
        if size := _minimum_size(intents):
            self._count_bytes(size)
        if self._model_changes:
            for intent in intents:
                self._model_changes.check_write(intent)

    def _count_bytes(self, size: int) -> None:
        """Count the bytes of new writes, and refuse too many now, before they can fill the memory."""
        if self._bytes + size > limits.MOST_BYTES:
            self._bytes = _minimum_size(self.all_writes.intents())
            if self._bytes + size > limits.MOST_BYTES:
                raise limits.too_many_bytes()
        self._bytes += size

    def _note_provisional_insert_times(self, save: Save) -> None:
        """Note which of a save's insert times are provisional: if it replaces a row, it takes that row's times."""
        # `save.insert_time_fields` names the model's fields that got the time of the insert.
        stamps = self._insert_times.setdefault(id(save.model), {})
        stamps |= {name: getattr(save.validated_copy, name) for name in save.insert_time_fields}
        save.insert_time_fields = [
            name for name, moment in stamps.items() if getattr(save.validated_copy, name) == moment
        ]
        if save.insert_time_fields:
            save.changes, save.model_has_changes = None, False

    def write(self, catalog: Catalog, intents: Sequence[Intent], picked: bool = False) -> Op[None]:
        """Add writes, and give them their results. `picked` rows were read by a query, and are not the caller's."""
        session, before = self._session(catalog), self.savepoint()
        limits.check_size(self.all_writes.length + len(intents))
        if len(intents) == 1 and isinstance(intents[0], Update) and not picked:
            row = Subject(catalog, intents[0].table, is_row=True, which=intents[0].primary_key)
            yield from self.contender.before_reading(row)
        fetched = session.workspace.bytes_fetched
        try:
            for some in chunks(intents):
                yield from self._write(session, some, picked)
                if len(intents) > KEYS_IN_A_PART:
                    if session.workspace.bytes_fetched - fetched > limits.MOST_BYTES:
                        raise limits.too_many_bytes()
                    yield YIELD_TO_LOOP
        except BaseException as error:  # a call leaves all of its writes or none, also if it is cancelled
            is_failed_condition = isinstance(error, _FAILED_CONDITION_ERRORS) and any(
                isinstance(intent, Save) for intent in intents
            )
            if not is_failed_condition:  # that stays, and stops the commit too
                self.roll_back(before)
            raise

    def _write(self, session: Session, intents: Sequence[Intent], picked: bool) -> Op[None]:
        """Queue some writes, try those whose outcome depends on the rows, and count the rows that are deleted."""
        deletes = [intent for intent in intents if isinstance(intent, Delete)]
        # Whether these rows exist must be read. Of several deletes of one row, only the first counts it.
        unread = {
            (delete.table, delete.primary_key): delete
            for delete in reversed(deletes)
            if not (picked or self._is_as_read(delete.model))
        }
        earlier = self._writes(session)
        docs = (yield from session.rows(earlier, list(unread), _present)) if unread else []
        counted = {id(intent): int(bool(doc)) for intent, doc in zip(unread.values(), docs, strict=True)}
        self.queue(session.catalog, intents)
        if not all(map(_has_known_result, intents)):
            yield from self._apply_in_workspace(session, earlier, intents, picked)
        for intent in deletes:
            is_repeat = (intent.table, intent.primary_key) in unread
            intent.result = counted.get(id(intent), 0 if is_repeat else 1)

    def _apply_in_workspace(
        self, session: Session, earlier: WriteHistory, intents: Sequence[Intent], picked: bool
    ) -> Op[None]:
        """Apply the writes in the workspace, so that the caller hears now what comes of them."""
        writes = self._writes(session)
        try:
            yield from session.workspace.rows(writes)
        except Exception as error:
            if not (picked or isinstance(error, ServerError)):  # the refusal has told the caller of the rows
                yield from session.rows(earlier, [(intent.table, intent.primary_key) for intent in intents])
            raise
        if picked:
            return
        for intent in intents:
            if isinstance(intent, Update):
                session.note_update(writes, intent)
                self._undos += show_with_undo(intent)

    # Savepoints

    def savepoint(self) -> Savepoint:
        """Return the present moment in the block, for `roll_back`."""
        return Savepoint(self.all_writes, len(self._undos), len(self.callbacks))

    def roll_back(self, savepoint: Savepoint) -> None:
        """Drop all that was done since a savepoint, except its reads: the caller may have acted on those."""
        dropped, self.all_writes = self.all_writes.intents(savepoint.writes.length), savepoint.writes
        del self.callbacks[savepoint.callbacks :]
        while len(self._undos) > savepoint.undos:
            self._undos.pop()()
        for intent in dropped:
            self.hook_contexts.pop(intent, None)
            self._written[id(intent.model)] -= 1
            if not self._written[id(intent.model)]:
                del self._written[id(intent.model)]
            if isinstance(intent, Save):
                forget_dropped_parent_keys(intent.model)


def for_tenant_of(session: Session, op: Op[T]) -> Op[T]:
    """Run an operation under the session's prefix and server, whose using() block may have ended."""
    if session.tenant == tenants.current.get() and session.connection is tenants.connection.get():
        return op
    context = context_of_call()
    context.run(tenants.current.set, session.tenant)
    context.run(tenants.connection.set, session.connection)
    return resumed_through(op, context.run)


def _minimum_size(intents: Sequence[Intent]) -> int:
    """Return the bytes that the rows saved by these writes take at least."""
    return sum([limits.minimum_size(intent.validated_copy) for intent in intents if isinstance(intent, Save)])


def _present(docs: list[Doc | None]) -> list[bool]:
    return list(map(bool, docs))


def _has_known_result(intent: Intent) -> bool:
    """Return whether a write's result is known without reading its row, unless it stops the whole transaction."""
    if isinstance(intent, Save):
        # `xx` saves only if the row exists, and `nx` only if it does not. A key that was just generated is new.
        numbered = intent.table.triggers.auto_key in (intent.changes or ())
        return not (intent.xx or (intent.nx and not numbered))
    return isinstance(intent, Delete)
