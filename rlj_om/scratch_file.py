"""Provides a temporary database for work that would not fit in memory."""

import sqlite3


def temporary_database(kilobytes: int = 16_000) -> sqlite3.Connection:
    """Open a private SQLite database that holds this much in memory, and the rest in a file.

    SQLite makes the file only when the cache is full, and removes it even after a crash.
    """
    connection = sqlite3.connect("", isolation_level=None, check_same_thread=False)
    connection.executescript(f"pragma journal_mode = off; pragma cache_size = -{kilobytes}; begin")
    return connection
