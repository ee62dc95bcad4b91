import importlib.util
import itertools
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import pytest
import sqlalchemy as sa

from tests.support.terminal import Terminal

_numbers = itertools.count()


@dataclass
class Result:
    output: str
    code: str
    models: ModuleType

    @property
    def notes(self):
        """The lines of the report."""
        return [line.strip() for line in self.output.splitlines()[2:]]

    def values(self, model, field):
        return [getattr(row, field) for row in sorted(getattr(self.models, model).find(), key=lambda row: row.pk)]

    def rows(self, name):
        """In the order of their keys, with the fields in the order of the source's columns."""
        return [tuple(vars(row).values()) for row in sorted(getattr(self.models, name).find(), key=lambda row: row.pk)]


@pytest.fixture
def engine(server):
    """Gives an empty database on the module's `server`."""
    name = f"source{next(_numbers)}"
    with server.connect() as connection:
        connection.exec_driver_sql(f"create database {name}")
    return sa.create_engine(server.url.set(database=name), poolclass=sa.NullPool)


@pytest.fixture
def imported_script(imported, engine):
    """Gives a function that runs statements, each of which ends a line with a semicolon, and imports the result."""

    def run(script, **url_parts):
        with engine.begin() as connection:
            for statement in filter(str.strip, script.split(";\n")):
                connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
        return imported(engine.url.set(**url_parts))

    return run


@pytest.fixture
def imported(each_backend, tmp_path, monkeypatch):
    """Gives a function that runs `rlj import` in an empty folder, and then imports the file that it wrote."""
    monkeypatch.chdir(tmp_path)
    each_backend.base()

    def run(source, code=0):
        name = f"imported{next(_numbers)}"
        words = ["import", str(source), "--write-models", f"{name}.py", "--prefix", each_backend.prefix]
        output = Terminal("none")(*words, code=code)
        if code:
            assert not Path(f"{name}.py").exists()
            return output
        spec = importlib.util.spec_from_file_location(name, f"{name}.py")
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return Result(output, Path(f"{name}.py").read_text(encoding="utf-8"), module)

    return run
