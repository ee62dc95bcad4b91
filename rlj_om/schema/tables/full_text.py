"""Finds the columns of a table that full-text search looks in."""

from rlj_om.schema.tables.table import Column, Table
from rlj_om.schema.values import kinds


def full_text_columns(table: Table) -> list[Column]:
    """List the text columns that have `full_text_search`. They go by name, so that moving a field changes no index."""
    found = [column for column in table.columns if column.options.full_text_search and column.kind is kinds.TEXT]
    return sorted(found, key=lambda column: column.names)
