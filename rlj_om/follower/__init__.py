"""Follows the change logs, so that a process learns of every commit to the tables that it cares about.

- `log.read_changes` asks once what has happened since some positions. It keeps no state.
- `following.subscribe` has the process's follower do that whenever there is news, and call a function with it.

To keep a copy of a table: subscribe, then read the table, and apply each `ShardChanges.rows` that comes. Start over
after one that has `has_gap` set.
"""
