"""An open transaction: its writes, its savepoints, and what it has done to the caller's models."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import copy_context
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from rlj_om.backends.commands import KEYS_IN_A_PART, chunks
from rlj_om.catalog.tables import Catalog
from rlj_om.compat.pydantic_classes import take_state
from rlj_om.errors import ConflictError, NotFoundError, QueryError, RljError, ServerError, UniqueError
from rlj_om.schema import tenants
from rlj_om.schema.document import Doc
from rlj_om.schema.table import Table
from rlj_om.scripts.constants import WHOLE_TABLE
from rlj_om.transactions import scope
from rlj_om.transactions.session import Neighbour, Query, Session
from rlj_om.transactions.workspace import Writes
from rlj_om.wire import collector, tracing
from rlj_om.wire.effects import TURN, Op, stepping
from rlj_om.write import batches, limits
from rlj_om.write.draft import Draft
from rlj_om.write.intents import Delete, Intent, Save, origin_of
from rlj_om.write.turns import Turn, release
from rlj_om.write.updates import Update

_UNMET = (UniqueError, NotFoundError)  # from a failed nx or xx, which stays to stop the commit


def current() -> "Block | None":
    block: Block | None = scope.inherited.get()
    return block if block is not None and block.is_open and block.owner.is_calling() else None


class Callback(NamedTuple):
    function: Callable[[], Any]
    place: AbstractContextManager[None]  # the server and tenant for which it was given


class Savepoint(NamedTuple):
    writes: int = 0
    undos: int = 0
    callbacks: int = 0


class _Refresh(Intent):
    """A model that has been written to in the block is read again. Its next write starts from the row as it is."""

    __slots__ = ("doc",)

    def apply(self, draft: Draft) -> None:
        self.doc = draft.seen[id(self.model), self.key] = draft.get(self.store, self.key)

    def settle(self) -> None:
        if self.doc:
            self.table.codec.remember(self.model, self.doc.text, self.store.record.birth)


class Block:
    def __init__(self, turn: Turn, owner: scope.Owner) -> None:
        self.owner = owner
        self.is_open = True
        self.awaits = False  # its callbacks may be async
        self.is_brief = False  # it is one call of ours, for which a lone read needs no recheck
        self.overtaken = False  # it has failed because a read would now answer differently
        self.callbacks: list[Callback] = []
        self.turn = turn
        self._intents: list[Intent] = []
        self._bytes = 0  # that their rows take at least, with those of writes that were dropped since
        self._written: set[int] = set()  # their models
        self._stamps: dict[int, dict[str, Any]] = {}  # the times of insert that new models have been given
        self._undos: list[Callable[[], None]] = []
        self._sessions: dict[Catalog, Session] = {}
        self._writing: Session | None = None
        self._before_hook: Writes | None = None  # while an update's `before_save` runs, the writes before that
        self._large: ExitStack | None = None

    def _session(self, catalog: Catalog) -> Session:
        if not self.is_open:
            raise QueryError("The transaction ended while this call was running. Await it inside the block.")
        if catalog not in self._sessions:
            self._sessions[catalog] = Session(catalog, self.turn, tenants.current.get(), self._hook_scope)
        return self._sessions[catalog]

    def _writes(self, session: Session) -> Writes:
        if session is not self._writing:
            return Writes((), 0)
        return self._before_hook or Writes(self._intents, len(self._intents))

    @contextmanager
    def _hook_scope(self, earlier: Writes) -> Iterator[None]:
        """What an update's `before_save` reads is read by the block, even where the commit runs it."""
        was_open, self.is_open, self._before_hook = self.is_open, True, earlier
        try:
            with scope.within(None if self.is_brief else self):  # a lone call runs it as any update does
                yield
        finally:
            self.is_open, self._before_hook = was_open, None

    def has_written(self, model: Any) -> bool:
        return id(model) in self._written

    def _is_as_read(self, model: Any) -> bool:
        return bool(origin_of(model)) and not self.has_written(model)

    # Reading

    def get(self, catalog: Catalog, table: Table, key: Any) -> Op[Sequence[Any]]:
        """The row with this key, as a list of at most one."""
        session = self._session(catalog)
        return session.get(self._writes(session), table, key)

    def query(self, catalog: Catalog, tables: Sequence[Table], query: Query, summary: Callable[[Any], Any]) -> Op[Any]:
        """Runs it on a snapshot that shows the block's writes. The commit may run it again, and compare summaries."""
        session = self._session(catalog)
        return session.query(self._writes(session), tables, query, summary)

    def refresh(self, catalog: Catalog, table: Table, model: Any, fresh: Any) -> None:
        before = copy(model)
        self._undos.append(lambda: take_state(model, before))
        origin = origin_of(model), getattr(model, "_birth", 0)
        take_state(model, fresh)
        if self.has_written(model):  # those writes are still to be judged by the row as it was first read
            table.codec.remember(model, *origin)
            self.queue(catalog, [_Refresh(table, model.pk, model)])

    # Writing

    def expect_rows(self, count: int) -> None:
        """Once it holds many rows, the collector spares them until `close`."""
        if self._large is None and len(self._intents) + count > batches.BATCH:
            self._large = ExitStack()
            self._large.enter_context(collector.sparing())

    def let_go(self) -> Op[None]:
        """Once it has ended. Freeing many rows at once would hold an event loop."""
        sessions, self._sessions, self._writing = self._sessions, {}, None  # they refer to the block
        if not self._large:
            return
        for session in sessions.values():
            yield from session.workspace.let_go()
        yield from batches.let_go(self._intents)
        yield from batches.let_go(self._undos)

    def close(self) -> None:
        if self._large:
            self._large.close()

    def queue(self, catalog: Catalog, intents: Sequence[Intent]) -> None:
        """Adds writes, with no I/O. A saved model takes its new values at once."""
        session = self._session(catalog)
        self.owner.check_may_write()
        if self._before_hook:
            raise QueryError(
                "before_save cannot write rows during an update in a transaction, which may run it again at the "
                "commit. Write them in the block itself."
            )
        if self._intents and session is not self._writing:
            raise QueryError(
                f"This transaction has written {self._intents[0].table.name} rows, and cannot also write in another "
                "database, or under another prefix. Give the models the same Meta.database, or use two transactions."
            )
        limits.check_size(len(self._intents) + len(intents))
        if size := _least_bytes(intents):
            self._weigh(size)
        self.expect_rows(len(intents))
        self._writing = session
        self._intents += intents
        for intent in intents:
            self._written.add(id(intent.model))
            if isinstance(intent, Delete):
                intent.insist = True
            elif isinstance(intent, Save):
                intent.insist, intent.result = True, intent.model
                self._show(intent)
                if intent.table.triggers.at_insert and not intent.nx:
                    self._leave_times_open(intent)

    def _weigh(self, size: int) -> None:
        """The commit would refuse so many bytes too, but by then they could have filled the memory."""
        if self._bytes + size > limits.MOST_BYTES:
            self._bytes = _least_bytes(self._intents)
            if self._bytes + size > limits.MOST_BYTES:
                raise limits.too_many_bytes()
        self._bytes += size

    def _leave_times_open(self, save: Save) -> None:
        """A new model may turn out to replace a row, whose times of insert it then takes, however often it is saved."""
        stamps = self._stamps.setdefault(id(save.model), {})
        stamps |= {name: getattr(save.checked, name) for name in save.inserted}
        save.inserted = [name for name, moment in stamps.items() if getattr(save.checked, name) == moment]
        if save.inserted:
            save.changes, save.shown = None, False

    def write(self, catalog: Catalog, intents: Sequence[Intent], picked: bool = False) -> Op[None]:
        """Adds writes, and gives them their results. `picked` rows were read by a query, and are not the caller's."""
        session = self._session(catalog)
        if len(intents) <= KEYS_IN_A_PART:
            yield from self._write(session, intents, picked)
            return
        limits.check_size(len(self._intents) + len(intents))
        fetched = session.workspace.bytes_fetched
        try:
            for some in chunks(intents):
                yield from self._write(session, some, picked)
                if session.workspace.bytes_fetched - fetched > limits.MOST_BYTES:
                    raise limits.too_many_bytes()
                yield TURN
        except BaseException as error:  # a call leaves all of its writes or none
            if not (isinstance(error, _UNMET) and isinstance(intents[0], Save)):
                self._drop(intents)
            raise

    def _write(self, session: Session, intents: Sequence[Intent], picked: bool) -> Op[None]:
        deletes = [i for i in intents if isinstance(i, Delete)]
        blind = {(i.table, i.value): i for i in reversed(deletes) if not (picked or self._is_as_read(i.model))}
        docs = (yield from session.rows(self._writes(session), list(blind), _present)) if blind else []
        counted = {id(intent): int(bool(doc)) for intent, doc in zip(blind.values(), docs, strict=True)}
        self.queue(session.catalog, intents)
        if not all(map(_is_foregone, intents)):
            yield from self._try_out(session, intents, picked)
        for intent in deletes:
            intent.result = counted.get(id(intent), int((intent.table, intent.value) not in blind))

    def _try_out(self, session: Session, intents: Sequence[Intent], picked: bool) -> Op[None]:
        """Applies the writes in the workspace, so that the caller hears now what comes of them."""
        writes = self._writes(session)
        try:
            yield from session.workspace.rows(writes)
        except Exception as error:
            earlier = writes._replace(length=writes.length - len(intents))
            if isinstance(error, ServerError) or not any(isinstance(intent, Save) for intent in intents):
                # A failed nx or xx stays, and stops the commit too.
                self._drop(intents)
            if not (picked or isinstance(error, ServerError)):  # the refusal has told the caller of the rows
                yield from session.rows(earlier, [(intent.table, intent.value) for intent in intents])
            raise
        for intent in () if picked else intents:
            if isinstance(intent, Update):
                session.note_update(writes, intent)
                self._show(intent)

    def _show(self, intent: Intent) -> None:
        if intent.changes:
            state, given = intent.model.__dict__, intent.model.__pydantic_fields_set__
            old, unset = {name: state[name] for name in intent.changes if name in state}, intent.changes.keys() - given

            def undo() -> None:
                intent.model.__dict__.update(old)
                intent.model.__pydantic_fields_set__ -= unset

            self._undos.append(undo)
        intent.show()

    def _drop(self, intents: Sequence[Intent]) -> None:
        dropped = set(intents)
        self._keep([intent for intent in self._intents if intent not in dropped])

    def _keep(self, intents: list[Intent]) -> None:
        self._intents = intents  # a new list: reads remember the old one
        self._written = {id(intent.model) for intent in self._intents}

    # Ending

    def savepoint(self) -> Savepoint:
        return Savepoint(len(self._intents), len(self._undos), len(self.callbacks))

    def roll_back(self, savepoint: Savepoint) -> None:
        """What was read since is still rechecked: the caller may have acted on it."""
        self._keep(self._intents[: savepoint.writes])
        del self.callbacks[savepoint.callbacks :]
        while len(self._undos) > savepoint.undos:
            self._undos.pop()()

    def commit(self, retrying: bool) -> Op[None]:
        """With `retrying`, a conflict leaves it its turn at the rows."""
        writing = self._writing if self._intents else None
        if writing:
            tracing.note_model(self._intents[0].table.name)
        try:
            for session in self._sessions.values():
                if session is not writing and (writing or len(session.reads) > self.is_brief):
                    yield from self._settle(session, ())
            if writing:
                yield from self._settle(writing, self._intents)
        except Exception as error:
            self.roll_back(Savepoint())
            if not isinstance(error, ServerError):
                yield from self._give_up_turn(keep_rows=retrying and self.overtaken)
            raise
        if not writing:
            yield from self._give_up_turn(keep_rows=False)

    def fail(self, error: Exception, retrying: bool) -> Op[None]:
        """Raises ConflictError if the block's error may come of reads that were never true together."""
        reads = sum(len(session.reads) for session in self._sessions.values())
        try:
            if (reads > 1 or isinstance(error, RljError)) and not isinstance(error, ServerError):
                for session in self._sessions.values():
                    yield from self._settle(session, ())
        except ConflictError as conflict:
            yield from self._give_up_turn(keep_rows=retrying)
            raise conflict from error
        except RljError:  # the block's own error says more
            return
        yield from self._give_up_turn(keep_rows=False)

    def _settle(self, session: Session, intents: Sequence[Intent]) -> Op[None]:
        beside = [
            Neighbour(other, partial(self._settle, other, ()))
            for other in (self._sessions.values() if intents else ())
            if other is not session and other.catalog.server is session.catalog.server
        ]
        op = session.commit(intents, self.is_brief, beside)
        if session.tenant != tenants.current.get():  # it was used in a using() block that has ended
            context = copy_context()
            context.run(tenants.current.set, session.tenant)
            op = stepping(op, context.run)
        try:
            yield from op
        except ConflictError as conflict:
            self.overtaken = not conflict.stale
            raise

    def _give_up_turn(self, keep_rows: bool) -> Op[None]:
        """Other writers are not kept from a whole table while the caller's code runs."""
        turn, ticket = self.turn, self.turn.ticket()
        if ticket is None:
            return
        ended = [prefix for prefix, keys in turn.wanted.items() if WHOLE_TABLE in keys or not keep_rows]
        for prefix in ended:
            del turn.wanted[prefix]
        for session in self._sessions.values() if turn.losses > 1 and ended else ():
            yield from release(session.catalog.server, ended, ticket)


def _least_bytes(intents: Sequence[Intent]) -> int:
    return sum([limits.least_bytes(intent.checked) for intent in intents if isinstance(intent, Save)])


def _present(docs: list[Doc | None]) -> list[bool]:
    return list(map(bool, docs))


def _is_foregone(intent: Intent) -> bool:
    """Whether its result is known without a look at the row, unless it stops the whole transaction."""
    if isinstance(intent, Save):
        numbered = intent.table.triggers.auto_key in (intent.changes or ())
        return not (intent.xx or (intent.nx and not numbered))
    return isinstance(intent, Delete)
