"""Drawn statements give the same rows with the planner, without it, and in SQLite."""

import os
import sqlite3
from collections import Counter
from contextlib import closing
from random import Random

from tests.support import drawn_corners, drawn_statements
from tests.support.drawn_reports import ReportDrawer
from tests.support.statements import parsed_plan, same_as_sqlite

SEEDS = range(20 if os.environ.get("RLJ_FAULTS") == "long" else 1)
STATEMENTS, REPORTS = 120, 45


def test_drawn_statements(each_backend):
    seen = Counter()
    for seed in SEEDS:
        random = Random(f"{each_backend.backend} {seed}")
        models, sqlite = drawn_statements.tables(each_backend, random)
        with closing(sqlite):
            for _ in range(STATEMENTS):
                statement = drawn_statements.Drawer(random).statement()
                try:
                    sqlite.execute(statement)
                except sqlite3.OperationalError:  # such as HAVING with no aggregate among the results
                    continue
                seen["with rows"] += bool(same_as_sqlite(statement, models, sqlite))
                seen[type(parsed_plan(statement, models)).__name__] += 1
    assert min(seen["with rows"] / 3, seen["SingleQueryPlan"], seen["SqlitePlan"]) > STATEMENTS / 10


def test_drawn_corners(each_backend):
    with_rows = 0
    for seed in SEEDS:
        random = Random(f"{each_backend.backend} {seed}")
        models, sqlite = drawn_corners.tables(each_backend, random)
        with closing(sqlite):
            for _ in range(STATEMENTS):
                with_rows += bool(same_as_sqlite(drawn_corners.Drawer(random).statement(), models, sqlite))
    assert with_rows > STATEMENTS / 2


def test_drawn_reports(each_backend):
    with_rows = 0
    for seed in SEEDS:
        random = Random(f"{each_backend.backend} {seed}")
        models, sqlite = drawn_statements.tables(each_backend, random)
        with closing(sqlite):
            for _ in range(REPORTS):
                with_rows += bool(same_as_sqlite(ReportDrawer(random).statement(), models, sqlite))
    assert with_rows > REPORTS / 2
