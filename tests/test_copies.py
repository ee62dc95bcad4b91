"""Where a rule is stated twice, for speed or because Lua needs it too, the two statements agree."""

import io
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import get_args

import pytest

import rlj_om
from rlj_om import Field, JsonModel
from rlj_om.bulk import dump, restore
from rlj_om.bulk.values.conventions import BytesForm, DecimalMark, Format, TimeUnit
from rlj_om.cli.main import rlj
from rlj_om.cli.project import UserProject
from rlj_om.expr import nodes
from rlj_om.schema.records import document, entries, record
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.record import Backend, Index, Path
from rlj_om.schema.values import kinds
from rlj_om.scripts import sources
from rlj_om.statements.tables import TableDirectory
from rlj_om.write import ordinary
from tests.support.written_sales import ROWS, sales


class Sample(JsonModel):
    id: int = Field(primary_key=True)
    name: str = ""
    done: bool = False
    total: Decimal | None = None
    weight: float = 0
    due: date | None = None
    made: datetime | None = None


SAMPLES = [
    Sample(id=0),
    Sample(id=-7, name='a"~":', done=True, total="19.90", weight=0.1, due=date(1969, 1, 31)),
    Sample(id=2**70, name="Я\0", total="1E+30", weight=-1e22, made=datetime(2024, 2, 29, 1, 2, 3, 4)),
    Sample(id=10, name="rlj:a", total=5, due=date(2100, 3, 1), made=datetime(2026, 1, 1, 0, 0, 0, 5, UTC)),
]


def in_lua(database, file, call, *arguments):
    with database.client() as client:
        return client.eval(f"{sources._assemble(file, set())}\nreturn {call}", 0, *arguments)


def test_both_write_scripts_leave_the_same_rows_and_indexes(each_backend, monkeypatch):
    def stored():
        _, Sale = sales(each_backend.base())
        for number, values in enumerate(ROWS):
            Sale(id=number % 4, **values).save()
        Sale.get(1).update(total=Sale.total + 1, shopid="c")
        Sale.delete(2)
        readings = {"zset": ("ZRANGE", 0, -1), "hash": ("HGETALL",), "ReJSON-RL": ("JSON.GET",)}
        found, names = {}, each_backend.keys()
        with each_backend.client(decode_responses=True) as client:
            for key in names:
                if ".Sale:" in key and not key.endswith((":meta", ":log", ":writers")):
                    command, *rest = readings[client.type(key)]
                    found[key.removeprefix(each_backend.prefix)] = client.execute_command(command, key, *rest)
        return found

    def declined(catalog, related, intent, turn):
        yield from ()
        return {}, turn

    by_row = stored()
    monkeypatch.setattr(ordinary, "write", declined)
    assert len(by_row) > 5
    assert stored() == by_row


def test_a_restore_notes_wide_rows_and_status_counts_rows_as_the_scripts_do(each_backend):
    class Note(each_backend.base()):
        id: int = Field(primary_key=True)
        text: str = ""

    def widest():
        with each_backend.client() as client:
            return int(client.hget(f"{Note.__table__.prefix}rlj:meta", "widest"))

    for number, size in enumerate((50_000, 200_000, 1)):
        Note(id=number, text="x" * size).save()
    assert rlj_om.status(Note)[0].rows == Note.find().count() == 3
    written, file = widest(), io.BytesIO()
    dump(file, Note)
    rlj_om.drop(Note)
    restore(io.BytesIO(file.getvalue()), Note)
    assert 50_000 < widest() == written < 51_000


@pytest.mark.parametrize("form", ["exact", "shared"])
def test_a_projection_reads_what_a_model_does(form, monkeypatch):
    codec = Sample.__table__.codec
    pages = [doc.text for doc in codec.encode(SAMPLES, form) if document.TEXT_COPY_MARK not in doc.text]
    models = codec.parse(document.join_page(pages), form)
    monkeypatch.setattr(codec, "parse", None)
    for name in Sample.model_fields:
        rows = codec.projection({name}, form)(document.join_page(pages))
        assert [str(getattr(row, name)) for row in rows] == [str(getattr(row, name)) for row in models]
    assert len(pages) >= 2


@pytest.mark.parametrize("kind", ["int", "text", "decimal", "date"])
@pytest.mark.parametrize("options", [{}, {"fold": True}, {"defaults": ("1",)}])
def test_a_column_is_read_and_indexed_as_its_rows_are(kind, options):
    path = Path(("a",), kind, **(options if kind == "text" or "defaults" in options else {}))
    index, read, token = Index("order", (path,)), record.value_reader(path), record.tokenizer(path)
    for values in ([1, -20], ["1.50", "7"], ["A", "b\0"], [1, None], ["2026-01-02", 1, [], True]):
        for rows in ([{"a": value} for value in values], [*({"a": value} for value in values), {}]):
            assert record.column(path, rows) == [record.read_or_none(read, row) for row in rows]
            if None not in (plain := record.column(path, rows)):
                names = list(map(str, range(len(rows))))
                wanted = [f"{token(value)}\0{name}" for value, name in zip(plain, names, strict=True)]
                assert entries.members_of(index, names, rows) == wanted
                assert [
                    entries.members(entries.tokens_of(index), *row)[0] for row in zip(names, rows, strict=True)
                ] == wanted


def test_the_usual_constants_become_parameters_as_any_other():
    for tree in (((Sample.id >= 1)._node,), ((Sample.id + 1)._term,)):
        ours, theirs = [], []
        assert (nodes.parametrize(tree, ours, None), ours) == (nodes.parametrize(tree, theirs, {}), theirs)


def test_lua_makes_the_same_number_tokens(each_backend):
    for text in ("0", "-0.0", "1", "1200", "-1200", "0.005", "-19.90", "1e40", "1.5E-40", "9" * 25):
        assert in_lua(each_backend, "write/number_token", "number_token(ARGV[1])", text).decode() == kinds.number_token(
            Decimal(text)
        )


def test_lua_takes_the_same_rows_and_fields_for_expired(each_backend):
    values = {"a": '",}{', "b": {"a": [1, {"b": 2}]}, "c": 0.1, document.EXPIRES: 20}
    doc = document.with_field_deadlines(Doc(document.dumps(values)), {"a": 10, "b": 20})
    for now in (9, 10, 19, 20):
        left = document.without_fields(doc, [name for name, at in doc.field_deadlines.items() if at <= now])
        assert (
            in_lua(each_backend, "lookups/expired_fields", f"without_expired_fields(ARGV[1], {now})", doc.text)
            == left.text
        )
        assert bool(
            in_lua(each_backend, "transactions/recheck", f"has_expired({{}}, ARGV[1], {now})", doc.text)
        ) == doc.has_expired(now)


def test_the_command_line_offers_the_librarys_choices():
    listed = {"format": Format, "output_format": Format, "decimal": DecimalMark, "time_unit": TimeUnit}
    listed |= {"bytes": BytesForm, "backend": Backend}
    options = [option for name in ("load", "export", "convert") for option in rlj.commands[name].params]
    offered = {option.name: tuple(option.type.choices) for option in options if hasattr(option.type, "choices")}
    assert offered == {name: get_args(choices) for name, choices in listed.items()}


def test_the_command_line_finds_a_model_as_sql_does():
    class SAMPLE(JsonModel): ...

    class Other(JsonModel): ...

    project = UserProject("models", None)
    project.classes = project.models = [Sample, SAMPLE, Other]
    for name in ("Sample", "SAMPLE", "oTHER"):
        assert project.model(name) is TableDirectory(project.models).find(name).model
