"""Gives SQLite each value of a foreign key once, in place of its table's rows, where repeats make no difference.

That is so after IN, and after EXCEPT or INTERSECT. An index can list the values without reading a row. A step that
cannot be translated raises QueryError (see `require`), and SQLite gets the rows.

A core is one SELECT of a compound statement, and a read is the query that fetches a table's rows from Redis for SQLite.
"""

from dataclasses import replace

from rlj_om.statements.pushdown import split
from rlj_om.statements.pushdown.split import RedisRead
from rlj_om.statements.pushdown.translate import require
from rlj_om.statements.syntax.nodes import Select, SelectCore, SubqueryRows
from rlj_om.statements.syntax.tree import column_of, walk


def cores_used_as_sets(statement: Select) -> set[SelectCore]:
    """Return the cores in whose results repeats make no difference: those after IN, EXCEPT or INTERSECT."""
    cores = set()
    for item in walk(statement):
        match item:
            case SubqueryRows(Select([core]) as select) if not (select.limit or select.order):
                cores.add(core)
            case Select([_, *later], operators):
                cores |= {core for core, word in zip(later, operators, strict=True) if word in ("EXCEPT", "INTERSECT")}
    return cores


def drops_repeats_of(select: Select, core: SelectCore) -> bool:
    """Say whether a compound drops the repeats of one of its cores, by a UNION, EXCEPT or INTERSECT.

    Operators apply from left to right, so those that count are the one just before the core and all after it.
    """
    first_operator = max(select.cores.index(core) - 1, 0)
    return any(word != "UNION ALL" for word in select.operators[first_operator:])


def each_value_once(core: SelectCore) -> RedisRead:
    """Return a read of the values of a core that selects just a foreign key, and make the core select from that."""
    # With a filter the rows may be few, and their number tells which of the statement's tables to read first.
    require(len(core.sources) == len(core.results) == 1 and not (core.where or core.grouped))
    result = core.results[0].node
    column = column_of(result)
    field = column.table_column if column else None
    # A foreign key has a `parent`. A unique one has no repeats, and grouping by a type with a `key` function would
    # merge values that are spelt apart, such as 1.0 and 1.00.
    require(field and field.parent and not (field.unique or field.type.key))
    grouped = replace(core, group=[result])
    read = split.push_down_core(grouped, [], wanted=None)
    core.sources = grouped.sources
    # The field tells whether the values may be NULL, which matters when they narrow another read.
    read.source.columns[0].table_column = field
    return read
