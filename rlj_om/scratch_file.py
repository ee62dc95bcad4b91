"""Where work goes that would not fit in memory."""

import sqlite3


def temporary_database(kilobytes: int = 16_000) -> sqlite3.Connection:
    """An empty name is a private file that SQLite makes only when its cache is full, and removes even after a crash."""
    connection = sqlite3.connect("", isolation_level=None, check_same_thread=False)
    connection.executescript(f"pragma journal_mode = off; pragma cache_size = -{kilobytes}; begin")
    return connection
