"""Runs an import: survey the source, design the models, copy and compare the rows, and write the file."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

import rlj_om
from rlj_om.api.expressions.sources import table_of
from rlj_om.api.writes import sequences
from rlj_om.bulk import FileError
from rlj_om.bulk.progress import ProgressReporter, ignore_progress
from rlj_om.importer import code, from_sqlite, survey
from rlj_om.importer.design import Designer, FieldDesign, ForeignKeyDesign, ModelDesign
from rlj_om.importer.names import identifier
from rlj_om.importer.relations import relations_of
from rlj_om.importer.source import SourceDatabase, SourceError
from rlj_om.importer.verification import CopyVerifier
from rlj_om.scratch_file import temporary_database
from rlj_om.wire.drivers import run

_modules = (f"_imported_models_{number}" for number in count())


@dataclass(frozen=True)
class Imported:
    """What `import_database` copied, and what it could not."""

    rows: dict[str, int]
    """How many rows each model got, by its name."""
    left_out: list[str]
    """What could not be carried over, a sentence each."""


def import_database(
    source: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    prefix: str | None = None,
    progress: ProgressReporter = ignore_progress,
) -> Imported:
    """Write models for a SQLite file or a SQLAlchemy URL to a new file, and copy the rows from one instant.

    Each row is read back and compared with the source, and `left_out` names any column whose values differ.
    The tables' keys start with `prefix`, or with the database's name. An import that fails leaves nothing.
    """
    with (
        _new_file(Path(file)) as path,
        _opened(os.fspath(source)) as database,
        closing(temporary_database()) as scratch,
    ):
        if not database.tables:
            raise SourceError(f"{database.name} has no tables.")
        surveyed = [(table, survey.contents_of(database, table, progress)) for table in database.tables]
        designer = Designer(surveyed, survey.ValueSets(database, scratch))
        designs, unlinked = _parents_first(list(designer.models.values()))
        prefix = identifier(database.name) if prefix is None else prefix
        text = code.module(prefix, designs, relations_of(designs))
        left_out = database.left_out + designer.left_out
        # Foreign keys that close a cycle are added once every row is there.
        with _new_tables(_execute_models(code.module(prefix, designs, {}, unlinked), designs)) as models:
            for design, model in zip(designs, models, strict=True):
                left_out += _copy(database, design, model, progress)
            models[:] = _execute_models(text, designs)
            rlj_om.migrate(*models, progress=progress)
            path.write_text(text, encoding="utf-8")
    return Imported({design.name: design.contents.rows for design in designs}, left_out)


def _opened(source: str) -> AbstractContextManager[SourceDatabase]:
    """Open a SQLite file or a database's URL with the reader that suits it."""
    source = re.sub(r"^sqlite(\+\w+)?:///", "", source)  # SQLAlchemy's drivers would not read it from one instant
    if "://" not in source:
        return from_sqlite.opened(Path(source))
    if not find_spec("sqlalchemy"):
        raise SourceError("Importing from a URL needs the import extra: pip install 'rlj-om[import]'")
    from rlj_om.importer import from_url

    return from_url.opened(source)


@contextmanager
def _new_file(path: Path) -> Iterator[Path]:
    """Create a file that must not exist yet, and remove it if the block fails."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise FileError(f"{path} exists, and is not overwritten. Name a new file.") from None
    try:
        yield path
    except BaseException:
        path.unlink()
        raise


@contextmanager
def _new_tables(models: list[Any]) -> Iterator[list[Any]]:
    """Refuse models whose tables exist already, and drop the tables if the block fails."""
    if taken := [table.prefix for table in rlj_om.status(*models) if table.exists]:
        raise rlj_om.SchemaError(
            f"There is a table at {taken[0]} already, and it is not overwritten. Give another --prefix."
        )
    try:
        yield models
    except BaseException:
        rlj_om.drop(*models)
        raise


def _parents_first(designs: list[ModelDesign]) -> tuple[list[ModelDesign], set[ForeignKeyDesign]]:
    """Return an order in which to copy the tables, and the foreign keys that close a cycle and so must wait."""
    unlinked: set[ForeignKeyDesign] = set()
    while True:
        parents = {design: [key.parent for key in design.foreign_keys if key not in unlinked] for design in designs}
        try:
            return list(TopologicalSorter(parents).static_order()), unlinked
        except CycleError as cycle:
            parent, child = cycle.args[1][:2]
            unlinked.update(key for key in child.foreign_keys if key.parent is parent)


def _execute_models(text: str, designs: list[ModelDesign]) -> list[Any]:
    """Run the written code and return its models, so that the very models that will read the rows store them."""
    module = ModuleType(next(_modules))
    sys.modules[module.__name__] = module  # where pydantic looks for names
    exec(compile(text, "<models>", "exec"), vars(module))
    return [getattr(module, design.name) for design in designs]


def _converted(item: FieldDesign, value: Any) -> tuple[str, Any]:
    """Return a field's name, and a value from the source as that field's type."""
    return item.name, value if value is None else item.type.convert(value)


def _copy(source: SourceDatabase, design: ModelDesign, model: Any, report: ProgressReporter) -> list[str]:
    """Copy a table's rows and its sequence. Return a note for each column whose stored values differ."""
    # A table with no usable key was given one as its last field, which has no column. It takes the source's own
    # row numbers (`rowid`) if there are any, and otherwise the rows are numbered from 1.
    columns = [design.table.rowid if item.column is None else item.column for item in design.fields]
    rows = source.rows(design.table.name, [name for name in columns if name is not None])
    if None in columns:
        rows = ((*row, number) for number, row in enumerate(rows, 1))
    done, verifier = 0, CopyVerifier(design, source.compares_times_as_text)
    for batch in survey.batches(rows):
        made = [model(**dict(map(_converted, design.fields, row))) for row in batch]
        model.add(made)
        verifier.compare(batch, model.get_many(row.pk for row in made))
        done += len(batch)
        report(f"Copying {design.table.name}", done, design.contents.rows)
    verifier.compare_count(model.find().count())
    if design.last_number > 0:
        # Reserving no keys only moves the model's counter past the source's sequence.
        run(sequences.reserve(table_of(model), above=design.last_number, count=0))
    return verifier.differences()
