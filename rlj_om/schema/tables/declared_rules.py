"""Checks the unique and no-overlap constraints that a model declares, and turns them into rules.

The tables and columns that it is given are those of table.py, which imports this module.
"""

from typing import Any

from rlj_om.errors import SchemaError
from rlj_om.schema.records.record import Path, Rule
from rlj_om.schema.tables.constraints import Unique, condition_path
from rlj_om.schema.values import kinds

_INTERVAL_KINDS = (*kinds.NUMBERS, kinds.DATE, kinds.DATETIME, kinds.TIME, kinds.TIMEDELTA, kinds.IP)


def unique_rules(table: Any) -> list[Rule]:
    """List the constraints of `unique=True` and of `Meta.unique_together`."""
    groups: list[tuple[tuple[str, ...], ...]] = [
        (column.names,)
        for column in table.columns
        if column.options.unique and not table.in_other_table(column) and column is not table.source.key
    ]
    declared = table.meta.unique_together
    if isinstance(declared, Unique):
        raise SchemaError(f"{table.name}.Meta.unique_together is a list, as in [Unique('a', 'b')].")
    groups += _field_groups(table, "unique_together", [item for item in declared if not isinstance(item, Unique)])
    rules = [Rule("unique", _rule_paths(table, group, "unique")) for group in groups]
    return rules + [_conditional_rule(table, item) for item in declared if isinstance(item, Unique)]


def _conditional_rule(table: Any, unique: Unique) -> Rule:
    """Return the constraint of a `Unique`, with a path for each of its conditions after those of its fields."""
    [group] = _field_groups(table, "unique_together", [unique.fields])
    conditions = []
    for name, value in sorted(unique.where.items()):
        column = table.simple_column(name, "in Unique(where=...)")
        if column.fields[0] in table.key.names and not table.key.composite:
            raise SchemaError(f"{column} is the primary key, so Unique(where=...) would apply to one row.")
        conditions.append(condition_path(table.name, column.path, column.type, column.nullable, value))
    return Rule("unique", (*_rule_paths(table, group, "unique"), *conditions))


def no_overlap_rules(table: Any) -> list[Rule]:
    """List the constraints of `Meta.no_overlap`."""
    rules = []
    for group in _field_groups(table, "no_overlap", table.meta.no_overlap):
        group_kinds = {table.source.column(*names).kind for names in group}
        if len(group) != 2 or len(group_kinds) != 1 or group_kinds.pop() not in _INTERVAL_KINDS:
            raise SchemaError(
                f"{table.name}.Meta.no_overlap takes pairs of fields of one type: numbers, dates or addresses. "
                "It covers the whole table. To keep intervals apart within each group, query for a clash in @atomic."
            )
        if table.shape.partitions > 1:
            raise SchemaError(
                f"{table.name}.Meta.no_overlap cannot be checked atomically across partitions. "
                "Leave the table unpartitioned."
            )
        rules.append(Rule("no_overlap", _rule_paths(table, group, "no_overlap")))
    return rules


def _field_groups(table: Any, option: str, groups: Any) -> list[tuple[tuple[str, ...], ...]]:
    """Check an option of `Meta` that lists tuples of fields, and return each field's names."""
    if any(isinstance(group, str) or not group for group in groups):
        raise SchemaError(f"{table.name}.Meta.{option} is a list of tuples, as in [('a', 'b')].")
    return [tuple(table.simple_column(name, f"in {option}").names for name in group) for group in groups]


def _rule_paths(table: Any, group: tuple[tuple[str, ...], ...], rule: str) -> tuple[Path, ...]:
    """Return the paths of a constraint's fields, which in a partitioned table must include the partition key."""
    columns = [table.simple_column("__".join(names), rule) for names in group]
    if table.shape.partitions > 1 and table.partition_key not in columns:
        names = (str(table.partition_key.path), *(str(column.path) for column in columns))
        raise SchemaError(
            f"{columns[0]} cannot be kept unique atomically across partitions. Partition by it, use "
            f"Meta.unique_together = [{names}], or leave the table unpartitioned."
        )
    return tuple(column.path for column in columns)
