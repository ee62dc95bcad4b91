"""The values of expressions that depend on no row. SQLite works them out, so that both paths have the same."""

from contextlib import closing
from functools import lru_cache
from typing import Any

from rlj_om.statements.database import Database
from rlj_om.statements.inference import literal_value
from rlj_om.statements.render import Renderer
from rlj_om.statements.tree import Node


@lru_cache(maxsize=1024, typed=True)
def _selected(text: str, *parameters: Any) -> Any:
    with closing(Database()) as database:
        [(value,)] = database.all(text, parameters)
    return value


def evaluate(node: Node) -> Any:
    if node.op == "constant":
        return node.value
    if node.op == "literal" and node.type.kind != "float":
        return literal_value(node.value)
    renderer = Renderer()
    sql = renderer.finished(f"SELECT {renderer.value(node)}")
    value = _selected(sql.text, *sql.parameters)
    return node.type.restore(value) if node.type.restore and value is not None else value
