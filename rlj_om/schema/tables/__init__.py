"""A model as a table: its columns, keys and triggers."""
