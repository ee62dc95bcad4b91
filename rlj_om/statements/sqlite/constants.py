"""Evaluates expressions that depend on no row. SQLite does it, so that Redis and SQLite get the same value."""

from contextlib import closing
from functools import lru_cache
from typing import Any

from rlj_om.statements.inference import literal_value
from rlj_om.statements.sqlite.database import Database
from rlj_om.statements.sqlite.render import Renderer
from rlj_om.statements.syntax import nodes
from rlj_om.statements.syntax.nodes import Expression


@lru_cache(maxsize=1024, typed=True)
def _selected(text: str, *parameters: Any) -> Any:
    """Run a SELECT of one value in an empty database, and return the value."""
    with closing(Database()) as database:
        [(value,)] = database.all(text, parameters)
    return value


def evaluate(node: Expression) -> Any:
    """Return the Python value of a constant expression."""
    if isinstance(node, nodes.BoundValue):
        return node.value
    if isinstance(node, nodes.LiteralValue) and node.type.kind != "float":
        return literal_value(node.text)
    renderer = Renderer()
    sql = renderer.with_parameters(f"SELECT {renderer.stored_value(node)}")
    value = _selected(sql.text, *sql.parameters)
    return node.type.restore(value) if node.type.restore and value is not None else value
