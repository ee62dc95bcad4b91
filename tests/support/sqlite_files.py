"""Makes the SQLite files that the importer's tests read."""

import sqlite3
from contextlib import closing


def sqlite_file(script, name="source.db"):
    with closing(sqlite3.connect(name)) as database:
        database.executescript(script)
    return name
