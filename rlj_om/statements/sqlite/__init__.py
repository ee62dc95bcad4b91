"""The temporary SQLite database that finishes a statement, and the SQL text that is written for it."""
