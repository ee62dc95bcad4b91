"""Tells which recorded fields an index or a constraint reads, and whether it reads them as the rows have them."""

from rlj_om.schema.records.defaults import indexed_default
from rlj_om.schema.records.record import (
    EACH,
    Fields,
    Index,
    Names,
    Path,
    Rule,
    StoredField,
)


def type_at(path: Path) -> str:
    """Return the type, as a record names it, that a path expects its field to have."""
    # The step `EACH` stands for every item of a list, and `kind` is then the type of the items.
    return f"list[{path.kind}]" if path.steps[-1] == EACH else path.kind


def expects_type(path: Path, type_name: str) -> bool:
    """Tell whether a path expects a field of this type. A path goes into one list, and sees no kind in a second."""
    return type_at(path) == ("list[any]" if type_name.startswith("list[list[") else type_name)


def matches_fields(item: Index | Rule, fields: Fields, defaults: bool = True) -> bool:
    """Tell whether an index or a constraint reads the rows with these fields' names, types and, if asked, defaults."""
    by_names = {field.names: field for field in fields}
    return all(_path_matches(part, by_names, defaults) for path in item.paths for part in path.parts)


def _path_matches(path: Path, by_names: dict[Names, StoredField], compare_defaults: bool) -> bool:
    """Tell whether each step of a path is a stored field, and the last has the type that the path expects.

    A path's `defaults` are the JSON that it reads, at each step, in a row that lacks the field. With
    `compare_defaults`, they must also be the record's, for each field that some rows may lack.
    """
    names: Names = ()
    for step, default in zip(path.steps, path.defaults or ("null",) * len(path.steps), strict=True):
        if step == EACH:
            continue
        names += (step,)
        field = by_names.get(names)
        if field is None:
            return False
        if compare_defaults and field.may_lack and default != indexed_default(field):
            return False
    last = by_names[names]
    return expects_type(path, last.changing_to_type or last.type)  # during a migration, the new type counts


def misses_older_rows(item: Index | Rule, fields: Fields) -> bool:
    """Tell whether an index or a constraint matches the fields in all but the value it gives rows that lack one."""
    return matches_fields(item, fields, defaults=False) and not matches_fields(item, fields)


def reads_field(item: Index | Rule, field: StoredField) -> bool:
    """Tell whether an index or a constraint reads the field, or one that is embedded in it."""
    fields_read = [part.names for path in item.paths for part in path.parts]
    return any(names[: len(field.names)] == field.names for names in fields_read)
