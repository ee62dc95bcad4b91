"""Runs SQLite's SELECT statements over the models' tables.

A statement passes through four stages, each in a folder:

- `syntax` parses the text into a tree.
- `binding` resolves its names to columns, and gives each expression a type (`inference`, `types`, `tables`).
- `pushdown` turns as much of the tree as it can into queries of Redis, and loads their results.
- `sqlite` runs the rest over those results, in a temporary database.

`plans` joins the stages, `limits` bounds a run, and `statement` is the public interface.
"""
