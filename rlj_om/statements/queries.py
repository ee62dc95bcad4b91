"""Running queries inside an operation: alone, several at one instant, or in the transaction that is open.

The rest of the package builds its queries with the public API, and reaches the engine only through this module.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

from rlj_om.api.connection import shared_catalog
from rlj_om.api.expressions.sources import table_of
from rlj_om.api.expressions.terms import Condition
from rlj_om.api.queries.query import Rows
from rlj_om.expr import logic, nodes
from rlj_om.expr.arithmetic import OPERATORS as OPERATORS
from rlj_om.expr.nodes import SWAPPED_OPERATORS as SWAPPED_OPERATORS
from rlj_om.read import answers
from rlj_om.read.execution import Sink as Sink
from rlj_om.read.execution import TooManyRows as TooManyRows
from rlj_om.read.execution import collector as collector
from rlj_om.read.snapshot import Snapshot
from rlj_om.statements.syntax.nodes import Conjunction, Disjunction, Expression
from rlj_om.statements.syntax.tree import same
from rlj_om.transactions.answers import as_multiset, comparable_copy
from rlj_om.transactions.block import Block as Block
from rlj_om.transactions.block import current as current
from rlj_om.wire.effects import Emit, Op

_CONNECTIVES: dict[type[Expression], type[nodes.And | nodes.Or]] = {Conjunction: nodes.And, Disjunction: nodes.Or}
MAX_ROWS_IN_MEMORY = 250_000  # rows that the planner may sort, group or join in memory. SQLite has files for more

Instant = Snapshot | None
Parameters = Sequence[Any] | Mapping[str, Any]


def check(query: Rows[Any]) -> None:
    """Raises the QueryError that running it would."""
    query._bound_query()


def rejects_null(condition: Condition) -> bool:
    """Whether it cannot be true where all of its fields are NULL."""
    return any(logic.rejects_null(condition._node, source) for source in nodes.sources_in(condition._node))


def _skeleton(node: Expression) -> Any:
    """Its ANDs and ORs as the planner has them, round its other conditions as they are."""
    kind = _CONNECTIVES.get(type(node))
    return logic.combine(kind, map(_skeleton, node.operands)) if kind else node


def in_every_arm(node: Expression) -> list[Expression]:
    """The plain conditions that all the arms of an OR have."""
    return [part for part in logic.common_conjuncts(_skeleton(node), same) if isinstance(part, Expression)]


def implied(node: Expression, usable: Callable[[Expression], Condition | None]) -> Condition | None:
    """A condition that holds wherever the node does, made only of what `usable` gives for its parts."""
    found = logic.implied_predicate(_skeleton(node), lambda part: None if (own := usable(part)) is None else own._node)
    return None if found is None else Condition(found)


def size(model: Any) -> Op[int]:
    """It only guides a plan, so a transaction does not depend on it."""
    return answers.count(*model.find()._bound_query(counting=True))


def explain(query: Rows[Any]) -> Op[str]:
    return answers.explain(*query._bound_query())


def all_rows(query: Rows[Any], instant: Instant, on_batch: Callable[[list[Any]], list[Any]]) -> Op[list[Any]]:
    """Return the results as plain tuples. Each batch passes through `on_batch` as it is found."""
    catalog, question = query._bound_query()
    return answers.rows(catalog, question._replace(snapshot=instant, shape=on_batch, most_held=MAX_ROWS_IN_MEMORY))


def feed(query: Rows[Any], sink: Sink, instant: Instant) -> Op[None]:
    """Hand the results to `sink` as plain tuples, a page at a time."""
    catalog, question = query._bound_query()
    question = question._replace(snapshot=instant, shape=None, most_held=MAX_ROWS_IN_MEMORY)
    with closing(answers.stream(catalog, question)) as stream:
        for effect in stream:
            yield from sink(effect.rows) if isinstance(effect, Emit) else (effect,)


def at_one_instant(models: Iterable[Any], instant: Instant, read: Callable[[Instant], Op[None]]) -> Op[None]:
    """Runs `read` on the instant that is given, or on a new one of these models. It may be run again from its start."""
    tables = [table_of(model) for model in dict.fromkeys(models)]
    return read(instant) if instant or not tables else answers.at_one_instant(shared_catalog(tables), tables, read)


def in_block(block: Block, models: list[Any], read: Callable[[Instant], Op[Any]], ordered: bool) -> Op[Any]:
    """`read` sees the transaction's writes, and its commit fails if the answer would then differ."""
    tables = [table_of(model) for model in dict.fromkeys(models)]
    return block.query(shared_catalog(tables), tables, read, comparable_copy if ordered else as_multiset)
