"""Reads a PostgreSQL database from its own catalog, with each value as the server's text.

A `relation` is a row of pg_class: a table, a partition, a view or a sequence. It is `visible` if the search path has
it. A partition's `root` is the table that its rows are read through, and a table's `heirs` inherit from it.
A `kind` is PostgreSQL's own letter, such as "p" for a partitioned table, "d" for a domain and "e" for an enum.
"""

from collections import Counter
from typing import Any

import sqlalchemy as sa

from rlj_om.importer import postgresql_catalog as catalog
from rlj_om.importer import text_types, types
from rlj_om.importer.server_database import ServerDatabase, named_column
from rlj_om.importer.source import SqlColumn, SqlForeignKey, SqlIndex, SqlTable

_BUILT_IN = {
    "bool": text_types.BOOL,
    **dict.fromkeys(("int2", "int4", "int8", "oid"), text_types.INT),
    **dict.fromkeys(("float4", "float8"), text_types.FLOAT),
    "numeric": text_types.DECIMAL,
    **dict.fromkeys(("text", "varchar", "bpchar", "name", "char"), types.STR),
    "bytea": types.BYTES,
    "date": types.DATE,
    **dict.fromkeys(("timestamp", "timestamptz"), types.DATETIME),
    **dict.fromkeys(("time", "timetz"), types.TIME),
    "interval": text_types.DURATION,
    "uuid": text_types.UNIQUE_ID,
    **dict.fromkeys(("json", "jsonb"), text_types.JSON),
}
_ALTERNATIVES = {text_types.FLOAT: [text_types.ANY_FLOAT], text_types.DECIMAL: [text_types.ANY_DECIMAL]}
_ACTIONS = {"a": "NO ACTION", "r": "RESTRICT", "c": "CASCADE", "n": "SET NULL", "d": "SET DEFAULT"}
_NOT_TABLES = {"v": "The view {}.", "m": "The view {}.", "f": "The foreign table {}, with its rows."}
_TABLE_KINDS = ("r", "p")  # ordinary and partitioned
_DESCENDING = 1  # a bit in the options of an index's column
_LENGTH_HEADER = 4  # what PostgreSQL adds to a declared length in a type's modifier


class PostgreSqlDatabase(ServerDatabase):
    """The tables on a PostgreSQL database's search path. Making one reads the catalog."""

    def __init__(self, connection: sa.Connection) -> None:
        super().__init__(connection)
        self.fetch_all(catalog.SETTINGS)
        self.relations = self.fetch_all(catalog.RELATIONS)
        self.types = {row.oid: row for row in self.fetch_all(catalog.TYPES)}
        self.sequences = {row.oid: row for row in self.fetch_all(catalog.SEQUENCES)}
        self.columns = self.fetch_by_table(catalog.COLUMNS)
        self.constraints = self.fetch_by_table(catalog.CONSTRAINTS)
        self.indexes = self.fetch_by_table(catalog.INDEXES)
        self.extras = self.fetch_by_table(catalog.TABLE_EXTRAS)
        top_level = [relation for relation in self.relations if relation.visible and not relation.root]
        tables = [relation for relation in top_level if relation.kind in _TABLE_KINDS]
        self.inherited_from = {table.name for table in tables if table.heirs}
        self.sequence_users = Counter(column.sequence for table in tables for column in self.columns[table.oid])
        for table in tables:
            if self.columns[table.oid]:
                self.tables.append(self._table(table))
            else:
                self.left_out.append(f"The table {table.name}, which has no columns.")
        self._note_other_objects(top_level)

    def is_inherited_from(self, table: str) -> bool:
        return table in self.inherited_from

    def _note_other_objects(self, top_level: list[Any]) -> None:
        """Report the views, sequences, schemas, functions and other things that are not imported."""
        for relation in top_level:
            if relation.kind in _NOT_TABLES:
                self.left_out.append(_NOT_TABLES[relation.kind].format(relation.name))
            elif relation.kind == "S" and relation.oid not in self.sequence_users:
                self.left_out.append(f"The sequence {relation.name}.")
        schemas = {
            relation.schema
            for relation in self.relations
            if relation.kind in _TABLE_KINDS and not (relation.visible or relation.root)
        }
        self.left_out += [f"The schema {name}, with its tables." for name in sorted(schemas)]
        self.left_out += [f"The function {name}." for (name,) in self.fetch_all(catalog.ROUTINES)]
        if not self.connection.scalar(sa.text(catalog.SORTS_BY_CODE_POINT)):
            self.left_out.append("The database's collation. Text sorts by code point, so B comes before a.")
        if self.connection.scalar(sa.text(catalog.HAS_LARGE_OBJECTS)):
            self.left_out.append("The large objects. A column that refers to one has only its number.")

    def _table(self, relation: Any) -> SqlTable:
        """Describe a table from its row of the catalog, and report what it loses."""
        table = SqlTable(relation.name, [], [])
        table.columns = [self._column(table.name, column) for column in self.columns[relation.oid]]
        table.key = next((index.columns for index in self.indexes[relation.oid] if index.is_key), [])
        table.foreign_keys = self._foreign_keys(relation)
        table.indexes = self._indexes(table.name, [index for index in self.indexes[relation.oid] if not index.is_key])
        self._note_rules(relation)
        if relation.kind == "p":
            self._add_partitions(table, [found for found in self.relations if found.root == relation.oid])
        if relation.heirs:
            heirs = ", ".join(relation.heirs)
            self.left_out.append(f"{table.name}: its inheritance by {heirs}. Each table has only its own rows.")
        if relation.hides_rows:
            self.left_out.append(f"{table.name}: any rows that row security hides from this user.")
        return table

    def _note_rules(self, relation: Any) -> None:
        """Report a table's checks, exclusion constraints, triggers, rules and policies."""
        kinds = {"c": "CHECK constraint", "x": "exclusion constraint"}
        rules = [(kinds[rule.kind], rule.name) for rule in self.constraints[relation.oid] if rule.kind in kinds]
        rules += [(extra.kind, extra.name) for extra in self.extras[relation.oid]]
        self.left_out += [f"{relation.name}: the {kind} {name}." for kind, name in rules]

    def _foreign_keys(self, relation: Any) -> list[SqlForeignKey]:
        """Return the foreign keys that a table or a partition declares itself."""
        return [
            SqlForeignKey(key.columns, key.parent, key.parent_columns, _ACTIONS[key.on_delete], _ACTIONS[key.on_update])
            for key in self.constraints[relation.oid]
            if key.kind == "f"
        ]

    def _indexes(self, table: str, index_rows: list[Any]) -> list[SqlIndex]:
        """Return the plain ones among a table's indexes, and report the others."""
        kept = []
        for index in index_rows:
            what = f"{'unique index' if index.is_unique else 'index'} {index.name}"
            if not index.is_plain:
                self.left_out.append(f"{table}: the {what}, which has a condition, an expression or a method.")
                continue
            for clause in ("NULLS NOT DISTINCT", "COLLATE"):
                if index.is_unique and f" {clause}" in index.definition:
                    self.left_out.append(f"{table}: {clause} in the {what}.")
            descending = [
                column for column, option in zip(index.columns, index.options, strict=True) if option & _DESCENDING
            ]
            kept.append(SqlIndex(index.columns, index.is_unique, descending))
        return kept

    def _add_partitions(self, table: SqlTable, partitions: list[Any]) -> None:
        """Give a table the rules that all its partitions share, and report those that held for only some rows."""
        self.left_out.append(f"{table.name}: its partitions and their bounds. Their rows are in the one model.")
        keys_of_leaves = [self._foreign_keys(partition) for partition in partitions if partition.kind != "p"]
        required = {column.name for column in table.columns if not column.nullable}
        for partition in partitions:
            self._note_rules(partition)
            for key in self._foreign_keys(partition):
                if not (keys_of_leaves and all(key in keys for keys in keys_of_leaves)):
                    what = f"the foreign key to {key.parent}, since other partitions of {table.name} lack it"
                    self.note_columns(partition.name, key.columns, what)
                    table.indexes.append(SqlIndex(key.columns))
                elif key not in table.foreign_keys:
                    table.foreign_keys.append(key)
            for index in self._indexes(partition.name, self.indexes[partition.oid]):
                if index.unique:
                    self.note_columns(partition.name, index.columns, "the unique rule, which held in one partition")
                table.indexes.append(SqlIndex(index.columns, descending=index.descending))
            stricter = [
                column.name for column in self.columns[partition.oid] if column.required and column.name not in required
            ]
            self.note_columns(partition.name, stricter, "NOT NULL, which held in one partition")

    def _column(self, table: str, column_row: Any) -> SqlColumn:
        """Describe a column from its row of the catalog, and note how its values are selected."""
        default = None if column_row.generated else column_row.default
        column = SqlColumn(column_row.name, [], not column_row.required, default, generated=column_row.generated)
        domains, base = self._unwrap_domains(table, column, column_row.type)
        modifier = domains[-1].modifier if domains else column_row.modifier
        for domain in domains:
            column.nullable &= not domain.required
            column.default = column.default or domain.default
        if base.element:  # an array
            _, element = self._unwrap_domains(table, column, base.element)
            item = self._value_type(table, column_row, element)
            column.types = text_types.arrays_of(text_types.HEX_BYTES if item is types.BYTES else item)
        else:
            column.types = [self._value_type(table, column_row, base)]
            column.alternatives = _ALTERNATIVES.get(column.types[0], [])
            column.ignores_case = base.name == "citext"
        self.selected[table, column.name] = _as_text(column)
        if modifier >= 0:  # it is -1 for a type that was declared with no size
            self._add_size(table, column, base.name, modifier)
        if column_row.collation:
            self.note_columns(table, [column.name], f"its collation, {column_row.collation}")
        if column_row.sequence:
            self._add_sequence(table, column, self.sequences[column_row.sequence])
        return column

    def _unwrap_domains(self, table: str, column: SqlColumn, type_id: int) -> tuple[list[Any], Any]:
        """Return the domains that a type is made of, outermost first, and the type beneath. Report their checks."""
        domains, found = [], self.types[type_id]
        while found.kind == "d":
            for check in found.checks:
                self.note_columns(table, [column.name], f"the CHECK constraint {check} of its domain, {found.name}")
            domains.append(found)
            found = self.types[found.base]
        return domains, found

    def _value_type(self, table: str, column: Any, declared: Any) -> types.ValueType:
        """Return the Python type for a declared type that is no array or domain. An unknown one stays text."""
        if declared.built_in and declared.name in _BUILT_IN:
            return _BUILT_IN[declared.name]
        if declared.kind == "e":
            self.note_order_of_enum(table, column.name, declared.labels)
            return types.one_of(declared.labels)
        is_array = column.declared.endswith("[]")
        if declared.name != "citext" or is_array:
            self.note_columns(table, [column.name], f"its type, {column.declared}. Its values are PostgreSQL's text")
        return types.STR

    def _add_size(self, table: str, column: SqlColumn, type_name: str, modifier: int) -> None:
        """Carry over a declared length, as in varchar(20), and report a size that no field can enforce."""
        if type_name in ("varchar", "bpchar"):
            column.max_length = modifier - _LENGTH_HEADER
        elif type_name in ("numeric", "_numeric"):
            self.note_columns(table, [column.name], "the rounding of new values to its declared digits")
        elif type_name in ("_varchar", "_bpchar"):
            self.note_columns(table, [column.name], "the limit on the length of its items")
        if type_name == "bpchar":
            is_padded = self.selected[table, column.name].like("% ")
            if self.connection.scalar(self.select(table, sa.true()).where(is_padded).limit(1)):
                self.note_columns(table, [column.name], "CHAR's comparison. The spaces that pad its values now count")

    def _add_sequence(self, table: str, column: SqlColumn, sequence: Any) -> None:
        """Make a column automatic from where its sequence stands, and report how the numbering will differ."""
        column.auto, column.default, column.last_number = True, None, 0
        what = f"the sequence {sequence.quoted_name}"
        if sequence.readable:
            position: sa.Select[Any, Any] = sa.select(sa.column("last_value"), sa.column("is_called"))
            source = sa.text(sequence.quoted_name.replace(":", r"\:"))
            number, was_given = self.connection.execute(position.select_from(source)).one()
            column.last_number = number if was_given else number - 1
        else:
            self.note_columns(table, [column.name], f"the position of {what}, which this user may not read")
        if not sequence.counts_by_one:
            self.note_columns(table, [column.name], f"the step or cycle of {what}. New keys go up by one")
        if self.sequence_users[sequence.oid] > 1:
            self.note_columns(table, [column.name], f"the sharing of {what}. Each model counts on its own")


def _as_text(column: SqlColumn) -> sa.ColumnElement[Any]:
    """Select a column as psql would show it. A cast to text would trim a CHAR, and add a mask to an address."""
    value = named_column(column.name)
    if column.types == [types.BYTES]:
        return value
    # IS NULL would also hold for a composite value whose fields are all NULL.
    return sa.case((sa.func.num_nulls(value) == 0, sa.func.concat(value)))
