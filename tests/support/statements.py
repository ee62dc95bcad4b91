"""Running a statement each way that it can be run."""

import sys
from datetime import date, datetime, time
from decimal import Decimal

from rlj_om.statements import plans
from rlj_om.statements.tables import TableDirectory
from rlj_om.wire.drivers import run


def both_ways(statement, models, parameters=()):
    """Its rows, having seen that they have the same digits and types with the planner as without."""
    with_planner, without = (run(parsed_plan(statement, models, parameters, way).rows()) for way in (True, False))
    assert _ordered(statement, with_planner) == _ordered(statement, without), statement
    return with_planner


def parsed_plan(statement, models, parameters=(), planner=True):
    """Its plan, which must not be the last resort of handing SQLite the text as it is."""
    return plans.parsed_plan(statement, parameters, TableDirectory(models), planner)


def same_as_sqlite(statement, models, sqlite, parameters=(), digits=11):
    found = both_ways(statement, models, parameters)
    expected = sqlite.execute(statement, parameters).fetchall()

    def plain(rows):
        return _ordered(statement, [tuple(_as_in_sqlite(value, digits) for value in row) for row in rows])

    assert plain(found) == plain(expected), statement
    return found


def _ordered(statement, rows):
    texts = [repr([str(value) if isinstance(value, datetime | time) else value for value in row]) for row in rows]
    return (
        texts
        if "order by" in statement.lower().rpartition(")")[2] or statement.endswith("-- in order")
        else sorted(texts)
    )


def _as_in_sqlite(value, digits):
    """SQLite has floats for Decimals, and stores the whole ones of a NUMERIC column as integers."""
    if isinstance(value, Decimal | float):
        value = float(f"{float(value):.{digits}g}")
        return int(value) if abs(value) < sys.maxsize and value == int(value) else value
    return str(value) if isinstance(value, date | datetime) else int(value) if isinstance(value, bool) else value
