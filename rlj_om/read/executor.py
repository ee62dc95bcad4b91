"""Pushes batches of rows through a plan's steps, each to its operator.

An `Op[T]` is a generator that yields its I/O for a sync or async driver to do, and returns a T.

A sink takes the batches that come out. Yielding YIELD_TO_LOOP lets an event loop run other tasks.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from rlj_om.plan import steps as plan
from rlj_om.plan.steps import ReadStep, Step
from rlj_om.read import fixpoint, joins, nested, operators
from rlj_om.read.execution import Execution, Row, Sink
from rlj_om.read.snapshot import BUDGET
from rlj_om.wire.effects import YIELD_TO_LOOP, Op

_PLAIN_OPERATORS: dict[type, Callable[..., list[Row]]] = {
    plan.FilterStep: operators.keep,
    plan.NarrowStep: operators.narrow,
    plan.UnnestStep: fixpoint.unnest,
    plan.CutoffStep: operators.note_cutoff,
    plan.GroupStep: operators.group,
    plan.DistinctStep: operators.distinct,
    plan.ProjectStep: operators.project,
}
_YIELDING_OPERATORS: dict[type, Callable[..., Op[list[Row]]]] = {
    plan.SortStep: operators.sort,
    plan.SemiJoinStep: nested.semi_join,
    plan.NestedLeftJoinStep: nested.left_join,
    plan.SubqueryStep: nested.subselect,
    plan.FixpointStep: fixpoint.reach_from_each,
    plan.IncludeStep: nested.include,
}
_STEPS_WITH_STATE = (plan.GroupStep, plan.SortStep, plan.DistinctStep)


class Executor(Execution):
    """Runs a plan's steps by calling the operator for each step's type."""

    def push(self, steps: Sequence[Step], rows: list[Row], sink: Sink) -> Op[None]:
        """Run a batch through the steps, and give the sink what comes out. A join runs the later steps itself."""
        for number, step in enumerate(steps, 1):
            if not rows:
                return
            if operator := _PLAIN_OPERATORS.get(step.__class__):
                rows = operator(self, step, rows)
            elif isinstance(step, plan.JoinStep):  # its matches may come in many pages
                rest = steps[number:]
                yield from joins.join(self, step, rows, (lambda out: self.push(rest, out, sink)) if rest else sink)  # noqa: B023
                return
            else:
                rows = yield from _YIELDING_OPERATORS[step.__class__](self, step, rows)
        if rows:
            yield from sink(rows)

    def finish(self, steps: Sequence[Step], started_from: list[Row], sink: Sink) -> Op[None]:
        """Send on, through the later steps, the rows that each sort or grouping has held back."""
        for number, step in enumerate(steps, 1):
            if isinstance(step, _STEPS_WITH_STATE):
                rows = yield from self._release(step, started_from)
                while rows:
                    batch, rows[:BUDGET] = rows[:BUDGET], ()  # so that they are freed a batch at a time
                    yield from self.push(steps[number:], batch, sink)
                    if rows:
                        yield YIELD_TO_LOOP

    _release = operators.release


class TimingExecutor(Executor):
    """An executor that also counts each step's rows and time. The rest of the time is the root's."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._rows: Counter[Step] = Counter()
        self._seconds: defaultdict[Step | None, float] = defaultdict(float)
        self._running: Step | None = None
        self._since = perf_counter()

    def _switch(self, step: Step | None) -> None:
        """Charge the time since the last switch to the running step, and start timing another."""
        now = perf_counter()
        self._seconds[self._running] += now - self._since
        self._running, self._since = step, now

    @contextmanager
    def _timing(self, step: Step) -> Iterator[None]:
        """Charge the time inside the block to this step."""
        caller = self._running
        self._switch(step)
        yield
        self._switch(caller)

    def begin(self, root: ReadStep, steps: Sequence[Step], found: list[Any], sink: Sink) -> Op[None]:
        self._rows[root] += len(found)
        return super().begin(root, steps, found, sink)

    def push(self, steps: Sequence[Step], rows: list[Row], sink: Sink) -> Op[None]:
        """Run a batch through the steps one at a time, to count and time each."""

        def onward(out: list[Row]) -> Op[None]:
            self._rows[steps[0]] += len(out)
            return self.push(steps[1:], out, sink)

        if steps:
            with self._timing(steps[0]):
                yield from super().push(steps[:1], rows, onward)
        elif rows:
            yield from sink(rows)

    def _release(
        self, step: plan.GroupStep | plan.SortStep | plan.DistinctStep, started_from: list[Row]
    ) -> Op[list[Row]]:
        """Return the rows that the step held back, and count and time them."""
        with self._timing(step):
            rows = yield from operators.release(self, step, started_from)
        self._rows[step] += len(rows)
        return rows

    def stop(self, results: int) -> str:
        """Stop timing, and return the note on the whole run's rows and time."""
        self._switch(None)
        return _note(results, sum(self._seconds.values()))

    def note(self, step: Step) -> str:
        """Return the note on one step's rows and time."""
        return _note(self._rows[step], self._seconds[None if step.__class__ is ReadStep else step])


def _note(rows: int, seconds: float) -> str:
    """Return the text that `explain()` adds to a line, such as " [3 rows, 0.25 ms]"."""
    noun = "row" if rows == 1 else "rows"
    return f" [{rows:,} {noun}, {seconds * 1000:.2f} ms]"
