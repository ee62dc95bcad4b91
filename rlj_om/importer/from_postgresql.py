"""Reading a PostgreSQL database from its own catalog, with each value as the server's text."""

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
_LENGTH_HEADER = 4  # what PostgreSQL adds to a declared length in a type's modifier


class PostgreSqlDatabase(ServerDatabase):
    def __init__(self, connection: sa.Connection) -> None:
        super().__init__(connection)
        self.ask(catalog.SETTINGS)
        self.relations = self.ask(catalog.RELATIONS)
        self.types = {row.oid: row for row in self.ask(catalog.TYPES)}
        self.sequences = {row.oid: row for row in self.ask(catalog.SEQUENCES)}
        self.columns = self.ask_by_table(catalog.COLUMNS)
        self.constraints = self.ask_by_table(catalog.CONSTRAINTS)
        self.indexes = self.ask_by_table(catalog.INDEXES)
        self.extras = self.ask_by_table(catalog.TABLE_EXTRAS)
        own = [found for found in self.relations if found.visible and not found.root]
        tables = [found for found in own if found.kind in "rp"]
        self.inherited_from = {table.name for table in tables if table.heirs}
        self.sequence_users = Counter(column.sequence for table in tables for column in self.columns[table.oid])
        for table in tables:
            if self.columns[table.oid]:
                self.tables.append(self._table(table))
            else:
                self.left_out.append(f"The table {table.name}, which has no columns.")
        self._note_other_objects(own)

    def is_inherited_from(self, table: str) -> bool:
        return table in self.inherited_from

    def _note_other_objects(self, own: list[Any]) -> None:
        for found in own:
            if found.kind in _NOT_TABLES:
                self.left_out.append(_NOT_TABLES[found.kind].format(found.name))
            elif found.kind == "S" and found.oid not in self.sequence_users:
                self.left_out.append(f"The sequence {found.name}.")
        schemas = {found.schema for found in self.relations if found.kind in "rp" and not (found.visible or found.root)}
        self.left_out += [f"The schema {name}, with its tables." for name in sorted(schemas)]
        self.left_out += [f"The function {name}." for (name,) in self.ask(catalog.ROUTINES)]
        if not self.connection.scalar(sa.text(catalog.SORTS_BY_CODE_POINT)):
            self.left_out.append("The database's collation. Text sorts by code point, so B comes before a.")
        if self.connection.scalar(sa.text(catalog.HAS_LARGE_OBJECTS)):
            self.left_out.append("The large objects. A column that refers to one has only its number.")

    def _table(self, relation: Any) -> SqlTable:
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
        kinds = {"c": "CHECK constraint", "x": "exclusion constraint"}
        rules = [(kinds[rule.kind], rule.name) for rule in self.constraints[relation.oid] if rule.kind in kinds]
        rules += [(extra.kind, extra.name) for extra in self.extras[relation.oid]]
        self.left_out += [f"{relation.name}: the {kind} {name}." for kind, name in rules]

    def _foreign_keys(self, relation: Any) -> list[SqlForeignKey]:
        return [
            SqlForeignKey(key.columns, key.parent, key.parent_columns, _ACTIONS[key.on_delete], _ACTIONS[key.on_update])
            for key in self.constraints[relation.oid]
            if key.kind == "f"
        ]

    def _indexes(self, table: str, found: list[Any]) -> list[SqlIndex]:
        kept = []
        for index in found:
            what = f"{'unique index' if index.is_unique else 'index'} {index.name}"
            if not index.is_plain:
                self.left_out.append(f"{table}: the {what}, which has a condition, an expression or a method.")
                continue
            for clause in ("NULLS NOT DISTINCT", "COLLATE") if index.is_unique else ():
                if f" {clause}" in index.definition:
                    self.left_out.append(f"{table}: {clause} in the {what}.")
            descending = [column for column, option in zip(index.columns, index.options, strict=True) if option & 1]
            kept.append(SqlIndex(index.columns, index.is_unique, descending))
        return kept

    def _add_partitions(self, table: SqlTable, partitions: list[Any]) -> None:
        """Gives a table the rules that all its partitions share, and notes those that held for only some rows."""
        self.left_out.append(f"{table.name}: its partitions and their bounds. Their rows are in the one model.")
        leaves = [self._foreign_keys(partition) for partition in partitions if partition.kind != "p"]
        required = {column.name for column in table.columns if not column.nullable}
        for partition in partitions:
            self._note_rules(partition)
            for key in self._foreign_keys(partition):
                if not (leaves and all(key in keys for keys in leaves)):
                    what = f"the foreign key to {key.parent}, since other partitions of {table.name} lack it"
                    self.note_columns(partition.name, key.columns, what)
                    table.indexes.append(SqlIndex(key.columns))
                elif key not in table.foreign_keys:
                    table.foreign_keys.append(key)
            for index in self._indexes(partition.name, self.indexes[partition.oid]):
                if index.unique:
                    self.note_columns(partition.name, index.columns, "the unique rule, which held in one partition")
                table.indexes.append(SqlIndex(index.columns, descending=index.descending))
            stricter = [c.name for c in self.columns[partition.oid] if c.required and c.name not in required]
            self.note_columns(partition.name, stricter, "NOT NULL, which held in one partition")

    def _column(self, table: str, found: Any) -> SqlColumn:
        default = None if found.generated else found.default
        column = SqlColumn(found.name, [], not found.required, default, generated=found.generated)
        domains, base = self._under_domains(table, column, found.type)
        modifier = domains[-1].modifier if domains else found.modifier
        for domain in domains:
            column.nullable &= not domain.required
            column.default = column.default or domain.default
        if base.element:
            _, element = self._under_domains(table, column, base.element)
            item = self._value_type(table, found, element)
            column.types = text_types.arrays_of(text_types.HEX_BYTES if item is types.BYTES else item)
        else:
            column.types = [self._value_type(table, found, base)]
            column.alternatives = _ALTERNATIVES.get(column.types[0], [])
            column.ignores_case = base.name == "citext"
        self.selected[table, column.name] = _as_text(column)
        if modifier >= 0:
            self._add_size(table, column, base.name, modifier)
        if found.collation:
            self.note_columns(table, [column.name], f"its collation, {found.collation}")
        if found.sequence:
            self._add_sequence(table, column, self.sequences[found.sequence])
        return column

    def _under_domains(self, table: str, column: SqlColumn, type_id: int) -> tuple[list[Any], Any]:
        """Finds the domains that a type is made of, outermost first, and the type beneath. Notes their checks."""
        domains, found = [], self.types[type_id]
        while found.kind == "d":
            for check in found.checks:
                self.note_columns(table, [column.name], f"the CHECK constraint {check} of its domain, {found.name}")
            domains.append(found)
            found = self.types[found.base]
        return domains, found

    def _value_type(self, table: str, column: Any, declared: Any) -> types.ValueType:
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
    """Selects a column as psql would show it. A cast to text would trim a CHAR, and add a mask to an address."""
    value = named_column(column.name)
    if column.types == [types.BYTES]:
        return value
    # IS NULL would also hold for a composite value whose fields are all NULL.
    return sa.case((sa.func.num_nulls(value) == 0, sa.func.concat(value)))
