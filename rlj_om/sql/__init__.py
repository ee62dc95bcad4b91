"""SQLite's SELECT, translated into queries. It needs the `sql` extra."""

from rlj_om.sql.select import Statement, translate

__all__ = ["Statement", "translate"]
