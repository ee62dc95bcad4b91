"""Keeps the tables that have `Meta.cache` in this process's memory, and lets queries read them there.

`shard_copy` holds documents, with their parsed fields (`shared_rows`) and totals (`groups`). `mirror` keeps a catalog's
copies at one instant, `memory_store` offers them to the planner, `snapshot` gives their rows to the evaluator, and
`reading` decides which reads use them.
"""
