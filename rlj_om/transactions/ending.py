"""Ends a transaction: commits it with what its `on_write` hooks write, or judges the error that it has raised."""

import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from rlj_om.errors import ConflictError, RljError, ServerError
from rlj_om.transactions import scope
from rlj_om.transactions.block import Block, Savepoint, Subject, for_tenant_of
from rlj_om.transactions.commit import Attachment
from rlj_om.transactions.contention import Loss
from rlj_om.transactions.history import NO_WRITES, WriteHistory
from rlj_om.transactions.hook_calls import HookCalls, tables_with_hooks
from rlj_om.transactions.session import Session, SiblingSession
from rlj_om.wire import tracing
from rlj_om.wire.effects import Op
from rlj_om.wire.server import MAX_WAIT_SECONDS
from rlj_om.write.intents import Save
from rlj_om.write.origins import origin_of
from rlj_om.write.updates import Update


class Ending:
    """The end of a block, which is either `commit` or `fail`."""

    def __init__(self, block: Block) -> None:
        self._block = block

    def commit(self) -> Op[None]:
        """Recheck the reads of every session, and apply the writes. After an error, roll everything back."""
        writing = self._block.writing_session if self._block.all_writes.length else None
        try:
            if writing and (yield from self._note_model_and_find_hooks(writing)):
                yield from self._commit_with_hooks(writing)
            else:
                yield from self._commit_sessions()
        except Exception as error:
            self._block.roll_back(Savepoint())
            if not isinstance(error, ServerError):
                yield from self._block.contender.reservation.release()
            raise
        self._tell_next_caller(self._block.all_writes)
        yield from self._block.contender.reservation.release()

    def _note_model_and_find_hooks(self, writing: Session) -> Op[bool]:
        """Name the first written model in the trace, and return whether any write may call an `on_write` hook."""
        intents = yield from self._block.all_writes.all_intents()
        tracing.note_model(intents[0].table.name)
        return bool((yield from for_tenant_of(writing, tables_with_hooks(writing, intents))))

    def _commit_sessions(self) -> Op[None]:
        """Recheck the sessions that have only read, and then commit the one that has written."""
        writing = self._block.writing_session if self._block.all_writes.length or self._block.attachments else None
        for session in self._block.sessions.values():
            if session is not writing and (writing or self._needs_recheck(session)):
                yield from self._commit_session(session, NO_WRITES)
        if writing:
            yield from self._commit_session(writing, self._block.all_writes, self._block.attachments)

    def _commit_with_hooks(self, writing: Session) -> Op[None]:
        """Call the `on_write` hooks and commit, and do both again for as long as only the hooks' reads conflict."""
        before_hooks, deadline = self._block.savepoint(), time.monotonic() + MAX_WAIT_SECONDS
        sessions = self._block.sessions.values()
        read_counts_before_hooks = Counter({session: len(session.reads) for session in sessions})
        # A FastAPI dependency forbids writes after its `yield`, but that does not apply to the hooks.
        self._block.late_dependency = None
        # A hook that waited would keep a thread from the call ahead of it.
        self._block.contender.wait_only_after_losses()
        with ExitStack() as after_reruns:
            while True:
                began = time.monotonic()
                try:
                    return (yield from self._call_hooks_and_commit(writing))
                except ConflictError:
                    hook_read_conflicted = any(
                        session.lost_read in session.reads[read_counts_before_hooks[session] :] for session in sessions
                    )
                    if not (hook_read_conflicted and self._block.loss) or time.monotonic() > deadline:
                        raise
                self._block.roll_back(before_hooks)
                loss, self._block.loss = self._block.loss, None
                # Queue behind this process's other callers that lost the same read, and leave the queue at the end.
                after_reruns.callback(self._block.contender.leave)
                yield from self._block.contender.after_loss(loss, time.monotonic() - began)
                for session in sessions:
                    yield from for_tenant_of(session, session.forget_reads_after(read_counts_before_hooks[session]))

    def _call_hooks_and_commit(self, writing: Session) -> Op[None]:
        """Call the hooks once, and commit. If a hook raises, first confirm the reads that its error may rest on."""
        calls = HookCalls(writing, lambda: self._block.all_writes, self._block.hook_contexts, self._scope_for_hook)
        try:
            yield from for_tenant_of(writing, calls.run())
        except ServerError:
            raise
        except Exception:  # a refusal stands only if what it rests on does
            yield from self._commit_session(writing, NO_WRITES)
            raise
        yield from self._commit_sessions()
        calls.update_callers_models()

    @contextmanager
    def _scope_for_hook(self) -> Iterator[None]:
        """Make the calls of an `on_write` hook join the block, whose own scope has ended by now."""
        call = scope.TransactionScope(self._block, None, is_call=True)
        try:
            with scope.within(call):
                yield
        finally:
            call.end()

    def _needs_recheck(self, session: Session) -> bool:
        """Return whether a block with no writes must confirm a session's reads. One fresh read is from one instant."""
        # An implicit block is one call of ours. A row that was handed on by another caller was never read from Redis.
        reads_needing_no_recheck = 1 if self._block.is_implicit else 0
        return len(session.reads) > reads_needing_no_recheck or self._block.contender.was_handed_row

    def _tell_next_caller(self, writes: WriteHistory) -> None:
        """Say what has become of the contended read for which this process's calls are queuing, if there is one."""
        subject = self._block.contender.queued_for
        if not isinstance(subject, Subject):
            return
        own = [
            intent
            for intent in writes.intents()
            if intent.table is subject.table and (intent.primary_key == subject.which or not subject.is_row)
        ]
        is_row_known = bool(own) and subject.is_row and isinstance(own[-1], Save | Update)
        self._block.contender.note_commit(bool(own), origin_of(own[-1].model) if is_row_known else None)

    def fail(self, error: Exception) -> Op[None]:
        """Raise ConflictError if the block's error may come of reads that were never true together."""
        reads = sum(len(session.reads) for session in self._block.sessions.values())
        may_be_misled = reads > 1 or isinstance(error, RljError) or self._block.contender.was_handed_row
        try:
            if may_be_misled and not isinstance(error, ServerError):
                for session in self._block.sessions.values():
                    yield from self._commit_session(session, NO_WRITES)
        except ConflictError as conflict:
            yield from self._block.contender.reservation.release()
            raise conflict from error
        except RljError:  # the block's own error says more
            return
        yield from self._block.contender.reservation.release()

    def _commit_session(
        self, session: Session, writes: WriteHistory, attachments: Sequence[Attachment] = ()
    ) -> Op[None]:
        """Commit one session with these writes, which may be none. On a conflict, note in `loss` what was lost."""
        siblings = [
            SiblingSession(other, partial(self._commit_session, other, NO_WRITES))
            for other in self._block.sessions.values()
            if writes.length and other is not session and other.catalog.server is session.catalog.server
        ]
        try:
            yield from for_tenant_of(session, session.commit(writes, self._block.is_implicit, siblings, attachments))
        except ConflictError as conflict:
            # A `stale` conflict is about an outdated model of the caller's, not about a read of this block.
            if not (conflict.stale or self._block.loss):
                every = [check for other in self._block.sessions.values() for check in other.checks()]
                self._block.loss = Loss(_lost_subject(session), session.failed_checks, every)
            raise


def _lost_subject(session: Session) -> Hashable:
    """Return the row or query whose change made a session's commit fail, if that is known."""
    read = session.lost_read
    if read is None:
        return None
    if isinstance(read.subject, Subject):
        return read.subject
    table, key = read.table_and_key
    return Subject(session.catalog, table, is_row=key is not None, which=key)
