"""SQLite files as people have them: in use, copied, cut short or read-only."""

import os
import shutil
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from rlj_om.importer import from_sqlite
from rlj_om.importer.source import SourceError
from tests.support.sqlite_files import sqlite_file

ROWS = [(1, "Жé😀" * 2000)]
NOTES = f"create table note (id integer primary key, body text); insert into note values {ROWS[0]};"
WAL = "pragma journal_mode = wal;"


@pytest.fixture(autouse=True)
def folder(monkeypatch):
    with tempfile.TemporaryDirectory() as name:  # another user cannot reach pytest's own
        monkeypatch.chdir(name)
        yield Path(name)


def rows_of(name):
    with from_sqlite.opened(Path(name)) as source:
        return list(source.rows("note", ["id", "body"]))


def copy_while_open(script, *endings):
    with closing(sqlite3.connect("live.db")) as database:
        database.executescript(script)
        for ending in ("", *endings):
            shutil.copy(f"live.db{ending}", f"copy.db{ending}")
    return "copy.db"


@contextmanager
def read_only(folder):
    folder.chmod(0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may write anywhere
    try:
        yield
    finally:
        os.seteuid(user)
        folder.chmod(0o700)


@pytest.mark.parametrize("setting", ["encoding = 'utf-16le'", "encoding = 'utf-16be'", "page_size = 65536"])
def test_how_it_is_stored_makes_no_difference(setting):
    assert rows_of(sqlite_file(f"pragma {setting}; {NOTES}")) == ROWS


def test_rows_that_are_only_in_the_wal_file():
    assert rows_of(copy_while_open(WAL + NOTES, "-wal")) == ROWS


def test_a_copy_without_its_wal_file():
    with pytest.raises(SourceError, match="copy its -wal file too"):
        rows_of(copy_while_open(WAL + NOTES))


def test_an_interrupted_write():
    unfinished = "pragma cache_size = 1; begin; update note set body = zeroblob(200000);"
    with pytest.raises(SourceError, match="a write that was interrupted"):
        rows_of(copy_while_open(NOTES + unfinished, "-journal"))


@pytest.mark.parametrize("lost", [1, 3000, 4096, 9000])
def test_a_file_that_is_cut_short(lost):
    name = sqlite_file(NOTES)
    os.truncate(name, os.path.getsize(name) - lost)
    with pytest.raises(SourceError, match="cut short"):
        rows_of(name)


def test_a_read_only_folder(folder):
    plain, merged = sqlite_file(NOTES), sqlite_file(WAL + NOTES, "merged.db")
    unmerged = copy_while_open(WAL + NOTES, "-wal")
    with read_only(folder):
        assert rows_of(plain) == ROWS
        for name in (merged, unmerged):
            with pytest.raises(SourceError, match="to a folder that you may write to"):
                rows_of(name)


def test_a_file_that_may_not_be_read(folder):
    os.chmod(name := sqlite_file(NOTES), 0)
    with read_only(folder), pytest.raises(SourceError, match="no permission"):
        rows_of(name)


def test_a_url_that_names_a_driver(imported):
    assert imported(f"sqlite+aiosqlite:///{sqlite_file(NOTES)}").rows("Note") == ROWS
    assert "There is no file" in imported("sqlite+pysqlite:///missing.db", code=1)
    assert not Path("missing.db").exists()
