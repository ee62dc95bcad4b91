"""Finding models, the forms of results, upkeep, and mistakes."""

from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import get_args

import pydantic
import pytest

from rlj_om import EmbeddedJsonModel, Field
from rlj_om.bulk.values import conventions
from rlj_om.cli import main
from rlj_om.cli.main import rlj as commands
from rlj_om.schema.records.record import Backend
from tests.support.terminal import Terminal


class Address(EmbeddedJsonModel):
    city: str


@pytest.fixture
def rlj(plain_db, terminal):
    class User(plain_db.base(), index=True):
        id: int = Field(primary_key=True)
        name: str | None
        active: bool = True
        owed: Decimal = Decimal("-0.10")
        seen: datetime = datetime(2026, 3, 4, 5, 6)
        token: pydantic.SecretStr = pydantic.SecretStr("hush")
        address: Address = Address(city="Omsk")

    User.add([User(id=1, name="=1+1"), User(id=2, name="東京\x1b[2J\n"), User(id=30, name=None, active=False)])
    return terminal(User)


def test_results_as_csv_and_json_lines(rlj):
    sql = "select *, u.Address.City from user u where active and address.city = 'Omsk' and id = 1"
    assert rlj("sql", sql).splitlines() == [
        "id,name,active,owed,seen,token,address,address.city",
        '1,\'=1+1,true,-0.10,2026-03-04 05:06:00,**********,"{""city"":""Omsk""}",Omsk',
    ]
    assert rlj("sql", "-", "--format", "jsonl", input=sql) == (
        '{"id":1,"name":"=1+1","active":true,"owed":-0.10,"seen":"2026-03-04T05:06:00","token":"**********",'
        '"address":{"city":"Omsk"},"address.city":"Omsk"}\n'
    )
    assert rlj("sql", "select name from user where active is not true") == 'name\n""\n'


def test_status_dump_drop_and_restore(rlj):
    rows = rlj("export", "user")
    assert ": buckets, 3 rows, about " in rlj("status") and "  order index on id" in rlj("status")
    rlj("dump", "all.rlj")
    assert "User already has rows" in rlj("restore", "all.rlj", code=1)
    assert rlj("drop", "user") == "Dropped User.\n"
    assert "no table\n  to do: set up the table" in rlj("status", "user")
    dumped = Path("all.rlj").read_bytes()
    assert "cut short. Nothing was restored" in rlj("restore", "-", input=dumped[:-3], code=1)
    assert "use `rlj load`" in rlj("restore", "-", input=rows, code=1)
    assert rlj("restore", "-", input=dumped) == "Restored 3 rows of 1 table.\n"
    assert sorted(rlj("export", "user").splitlines()) == sorted(rows.splitlines())
    assert "Missing argument" in rlj("drop", code=2)


def test_a_table_lines_up_and_cannot_steer_the_terminal(rlj):
    assert rlj("sql", "select name, id from user order by id", "--format", "table").splitlines() == [
        "name           id",
        "-------------  --",
        "=1+1            1",
        "東京\\x1b[2J\\n   2",
        "NULL           30",
        "(3 rows)",
    ]


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["sql", "select name from user where count(*)"], 1, "misuse of aggregate"),
        (["sql", "delete from user"], 1, "can only read"),
        (
            ["sql", "--timeout", "0.05", "with n as (select 1 union all select 1 from n) select count(*) from n"],
            1,
            "timeout of 0.05",
        ),
        (["sql", "--max-temp-bytes", "0", "select 1"], 1, "above 0"),
        (["export", "users"], 2, "no model named users. Its models are User"),
        (["load", "user", "absent.csv"], 2, "No such file"),
        (["load", "user", "-", "--encoding", "rot13"], 2, "no encoding rot13"),
        (["--url", "localhost", "check"], 1, "A Redis URL looks like"),
        (["convert", "search"], 1, "search"),
    ],
)
def test_a_mistake_gets_a_message_alone(rlj, words, code, message):
    output = rlj(*words, code=code)
    assert message in output and output.startswith(("Error: ", "Usage: "))


def test_no_server(rlj, tmp_path):
    assert "rlj serve" in rlj("--url", f"unix://{tmp_path}/none", "check", code=3)


@pytest.mark.parametrize(
    ("module", "source", "code", "message"),
    [
        ("absent", None, 2, "no module absent in this folder"),
        ("../up.py", None, 2, "a file below here"),
        ("has_none", "", 2, "has no models"),
        ("has_typo", "\nx = (", 1, "SyntaxError"),
        ("./imports_badly.py", "\nimport absent", 1, "imports_badly.py, line 2): ModuleNotFoundError"),
    ],
)
def test_models_that_cannot_be_found(terminal, module, source, code, message):
    if source is not None:
        Path(module).with_suffix(".py").write_text(source)
    assert message in Terminal(module)("check", code=code)


def test_migrate(each_backend, terminal):
    Base = each_backend.base()

    def model(**options):
        class Tag(Base, index=True):
            id: int = Field(primary_key=True)
            name: str = Field(**options)

        return Tag

    Tag = model()
    Tag.add([Tag(id=1, name="a"), Tag(id=2, name="a")])
    rlj = terminal(model(index=True))
    planned = rlj("migrate", "--dry-run")
    assert "Tag: add the" in planned and planned == rlj("migrate", "--dry-run")
    assert rlj("migrate", "tag") == planned.replace("to do", "done")
    assert rlj("migrate") == "Up to date.\n"
    assert "break a new constraint" in terminal(model(unique=True))("migrate", code=1)


def test_convert_check_and_repair(search_db, terminal):
    class Tag(search_db.base(), index=True):
        id: int = Field(primary_key=True)
        name: str = Field(index=True)

    Tag.add([Tag(id=1, name="a"), Tag(id=2, name="b")])
    rlj = terminal(Tag)
    assert rlj("convert", "buckets") == "Moved 2 rows to buckets.\n"
    assert rlj("check") == "No problems.\n"
    with search_db.client() as client:
        keys = search_db.keys()
        [index] = [key for key in keys if "name" in key and client.type(key) == b"zset"]
        client.zpopmin(index)
    assert "1 problem, 0 repaired." in rlj("check", code=1)
    assert "1 problem, 1 repaired." in rlj("check", "--repair")
    assert rlj("check", "tag") == "No problems.\n"


@pytest.mark.parametrize("name", commands.commands)
def test_each_command_has_examples_and_is_in_the_manual(name):
    assert f"  rlj {name}" in Terminal("none")(name, "--help")
    manual = (Path(__file__).parents[2] / "docs/reference/command-line.md").read_text()
    assert f"`rlj {name}" in manual
    assert [
        option
        for item in commands.commands[name].params
        for option in item.opts
        if option[0] == "-" and option not in manual
    ] == []


@pytest.mark.parametrize(
    ("command", "option", "choices"),
    [
        ("load", "format", conventions.Format),
        ("load", "decimal", conventions.DecimalMark),
        ("load", "time_unit", conventions.TimeUnit),
        ("load", "bytes", conventions.BytesForm),
        ("export", "output_format", conventions.Format),
        ("convert", "backend", Backend),
    ],
)
def test_an_option_offers_what_the_library_takes(command, option, choices):
    """The commands list these themselves, so that --help need not load the library."""
    [found] = [param for param in main.rlj.commands[command].params if param.name == option]
    assert tuple(found.type.choices) == get_args(choices)
