"""Tells apart the tables that one model can be read from: those of tenants, of servers, and of earlier times."""

from typing import NamedTuple

Defaults = tuple[tuple[tuple[str, ...], str], ...]  # the path of each field, with its default as JSON


class TableIdentity(NamedTuple):
    """The table that a model was read from or saved in. Models are pickled with it."""

    table_id: int
    prefix: str = ""  # which includes the tenant's. It is empty where that is not known
    database: str = ""  # the server's address, and the database's number
    defaults: Defaults = ()  # what stood in, at that time, for the fields that a row lacked


NO_TABLE = TableIdentity(0)
