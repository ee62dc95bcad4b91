"""Builds the condition for `search()`."""

from rlj_om.errors import QueryError
from rlj_om.expr import full_text
from rlj_om.expr.nodes import Test, Value
from rlj_om.schema.tables.table import Source
from rlj_om.schema.text.search import SearchedField, TextSearch
from rlj_om.schema.text.search_box import parse_search


def search_condition(source: Source, text: str, prefix: bool, fuzzy: bool) -> Test:
    """Return the condition that a row's full-text fields match what someone has typed."""
    columns = full_text.searched_columns(source)
    if not columns:
        raise QueryError(f"{source.name} has no field to search. Declare one with Field(full_text_search=True).")
    if not isinstance(text, str):
        raise QueryError(f"search() takes a text, not {type(text).__name__}.")
    fields = tuple(SearchedField(column.options.language, column.options.weight) for column in columns)
    return full_text.search_test(columns, Value(TextSearch(parse_search(text, bool(prefix), bool(fuzzy)), fields)))
