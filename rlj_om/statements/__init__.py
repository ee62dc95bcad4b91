"""SQLite's SELECT over the models' tables.

A statement is parsed (`parser`) into a tree (`nodes`, searched by `tree`). Its names and types are resolved
(`binder`), and it is split (`split`, `pushdown`): the query planner runs what it can (`translate`), and the standard
library's SQLite runs the rest (`render`) over the rows that those queries give (`loading`, `database`), within
`limits`. What the parser cannot follow may be handed to SQLite as it is (`verbatim`).
"""
