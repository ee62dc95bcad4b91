"""The importer compares what it stored with the source, so even a fault in a conversion is reported."""

import datetime as dt
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest
import sqlalchemy as sa

from rlj_om.importer import from_sqlalchemy, import_database, importing, verification
from rlj_om.importer.source import SourceError
from tests.support.sqlite_files import sqlite_file

PRICES = "create table item (id integer primary key, price real); insert into item values (1, 0.125), (2, 3), (3, .001)"


def test_a_conversion_that_rounds_is_reported(imported, monkeypatch):
    monkeypatch.setattr(importing, "_converted", lambda item, value: (item.name, round(value, 2)))
    assert imported(sqlite_file(PRICES)).notes == ["item.price: the exact form of 2 of its values. 0.125 is now 0.12."]


def test_rows_that_overwrite_each_other_undo_the_import(imported, each_backend, monkeypatch):
    monkeypatch.setattr(importing, "_converted", lambda item, value: (item.name, 1))
    with pytest.raises(SourceError, match="does not hold the 3 rows"):
        import_database(sqlite_file(PRICES), "new.py", prefix=each_backend.prefix)
    assert not Path("new.py").exists()


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("2e-11", 2e-11, 0.0),
        ("1.005", Decimal("1.005"), Decimal("1.00")),
        ("9007199254740993", 2**53 + 1, 2**53),
        ("f", False, True),
        ("25:30:00", dt.timedelta(hours=25.5), dt.time(1, 30)),
        ("-01:00:00", dt.timedelta(hours=-1), dt.timedelta(hours=23)),
        ("30 days", dt.timedelta(30), dt.timedelta(31)),
        ("2026-03-04", dt.date(2026, 3, 4), dt.datetime(2026, 3, 4)),
        ("2026-03-04 10:00:00+00", dt.datetime(2026, 3, 4, 10, tzinfo=dt.UTC), dt.datetime(2026, 3, 4, 10)),
        ("10:00:00.5", dt.time(10, 0, 0, 500_000), dt.time(10)),
        (str(UUID(int=1)), UUID(int=1), UUID(int=2)),
        ("{1,NULL}", [1, None], [1]),
        ('{"a": 9007199254740993}', {"a": 2**53 + 1}, {"a": float(2**53)}),
        ("a,b", "a,b", "{'a', 'b'}"),
        ("on", "on", b"on"),
    ],
)
def test_a_text_agrees_only_with_its_own_value(text, right, wrong):
    agrees = verification._comparison_for(
        {list: "list[int | None]", dict: "Any"}.get(type(right), type(right).__name__)
    )
    assert agrees(text, right)
    assert not agrees(text, wrong)


def test_a_database_with_no_reader_of_its_own_is_reflected(tmp_path):
    source = sqlite_file(f"{PRICES}; alter table item add cost numeric(5, 2) default 0.005", tmp_path / "other.db")
    with sa.create_engine(f"sqlite:///{source}", poolclass=sa.NullPool).connect() as connection:
        database = from_sqlalchemy.ReflectedDatabase(connection)
        assert [(table.name, table.key) for table in database.tables] == [("item", ["id"])]
        assert list(database.rows("item", ["price", "cost"])) == [(0.125, 0.005), (3.0, 0.005), (0.001, 0.005)]
    assert "sequences' positions" in database.left_out[-1]
