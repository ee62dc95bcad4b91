"""Finds a test of one field by which the script can drop most of a long scan's rows, in place of sending them.

A plan's root is the step that reads its first table. A plan is cached without the query's constants, and each run
supplies them as `params`. A `Restriction` tests one column against the parameter of that `number`.
lua/read/screen.lua has the script's half.
"""

from collections.abc import Iterable, Sequence

from rlj_om.expr import full_text
from rlj_om.expr.compile import Params
from rlj_om.expr.logic import conjuncts
from rlj_om.expr.nodes import Or, Predicate, walk
from rlj_om.plan.restrictions import Restriction, restrictions
from rlj_om.plan.sieves import is_exact_in_lua
from rlj_om.plan.steps import ReadStep
from rlj_om.schema.tables.table import Column
from rlj_om.scripts.read_protocol import Screen

_MOST_VALUES = 200  # since they travel with every page


def screening_tests(root: ReadStep) -> list[Restriction]:
    """Return equalities on one field, of which each wanted row meets at least one. There are none if none will do."""
    store, table = root.store, root.source.table
    if not store.reads_as_indexed(table) or table.hashes or store.new_names or root.access.ranked_parts:
        return []
    if full_text.searches_in(walk(root.conditions)):
        return []
    unserved = [condition for condition in root.conditions if condition not in root.access.serves]
    usable = [tests for column, tests in _equalities_by_column(unserved).items() if _is_read_as_spelt(root, column)]
    return min(usable, key=lambda tests: (any(test.op == "in" for test in tests), len(tests)), default=[])


def _equalities_by_column(conditions: Iterable[Predicate]) -> dict[Column, list[Restriction]]:
    """Return each column that the conditions hold to some given values, with the tests that give those."""
    found: dict[Column, list[Restriction]] = {}
    for condition in conjuncts(conditions):
        if isinstance(condition, Or):
            first, *others = [_equalities_by_column([branch]) for branch in condition.parts]
            for column in first:
                if all(column in other for other in others):
                    found.setdefault(column, [test for branch in (first, *others) for test in branch[column]])
        for test in restrictions([condition], "==", "in"):
            found.setdefault(test.column, [test])
    return found


def _is_read_as_spelt(root: ReadStep, column: Column) -> bool:
    """Tell whether a column is a top-level `int` or `str` whose stored text no validator or folding changes."""
    name = column.names[0]
    is_plain = len(column.path.steps) == 1 and column.type.python in (int, str) and not column.path.fold
    is_validated = name not in root.store.codec(root.source.table).simple_fields
    return is_plain and name.isascii() and not (is_validated or column.separator or column.path.composite)


def screen_for_script(tests: Sequence[Restriction], params: Params) -> Screen | None:
    """Return the screen with this run's constants, or None if the script could not compare them exactly."""
    column = tests[0].column
    values = [value for test in tests for value in test.values()(params, None)]
    are_exact = all(is_exact_in_lua(value, column) for value in values)
    if not are_exact or len(values) > _MOST_VALUES:
        return None
    return Screen(
        column.names[0],
        [f'"{value}"' if isinstance(value, str) else str(value) for value in values],
        column.type.python is str,
    )
