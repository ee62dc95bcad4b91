import datetime as dt
import uuid
from decimal import Decimal

import pydantic
import pytest
import sqlalchemy as sa

import rlj_om
from tests.support import chinook, servers
from tests.support.postgres import postgres


@pytest.fixture(scope="module")
def server():
    with postgres() as url:
        yield sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)


@pytest.mark.filterwarnings("ignore::sqlalchemy.exc.SAWarning")
def test_chinook_equals_its_database_row_for_row(imported, engine):
    original, tables = sa.create_engine(f"sqlite:///file:{chinook.file()}?mode=ro&uri=true"), sa.MetaData()
    sa.event.listen(tables, "column_reflect", lambda _, __, column: column.update(type=_portable(column["type"])))
    tables.reflect(original)
    tables.create_all(engine)
    with original.connect() as source, engine.begin() as target:
        for table in tables.sorted_tables:
            target.execute(table.insert(), source.execute(table.select()).mappings().all())

    result = imported(engine.url)
    assert result.output.startswith("Imported 15,607 rows into 11 tables.")
    assert [note for note in result.notes if "the rounding of new values" not in note] == []
    with engine.connect() as source:
        for table in tables.sorted_tables:
            expected = source.execute(table.select().order_by(*table.primary_key)).all()
            assert repr(result.rows(table.name)) == repr(list(map(tuple, expected)))


def _portable(declared):
    return sa.String(declared.length) if isinstance(declared, sa.String) else declared.as_generic()


def test_postgresql_types_and_rules_come_over(imported, engine):
    with engine.begin() as connection:
        connection.exec_driver_sql("""
            create type mood as enum ('sad', 'it''s "ok"');
            create table thing (
                id bigint generated always as identity primary key, token uuid unique, mood mood default 'sad',
                tags text[], extra jsonb, photo bytea, seen timestamptz default now(), took interval,
                price numeric check (price > 0), odd numeric, address inet, code varchar(3), shown boolean default true
            );
            create index by_mood on thing (mood, seen desc);
            create index by_code on thing (lower(code));
            create table log (thing_id bigint references thing on delete set null, day date) partition by range (day);
            create table log_2026 partition of log for values from ('2026-01-01') to ('2027-01-01');
            create view codes as select code from thing;
            create schema other; create table other.hidden (id int);
            insert into thing (token, mood, tags, extra, photo, seen, took, price, odd, address, code) values (
                '00000000-0000-0000-0000-000000000001', 'it''s "ok"', '{a,b}', '{"a": [1, null]}', '\\x00ff',
                '2026-03-04 15:30+00', '90 minutes', 12345678901234567890.10, 'NaN', '10.0.0.1', 'abc');
            insert into log values (1, '2026-03-04');
        """)
    result = imported(engine.url)
    seen, price = dt.datetime(2026, 3, 4, 15, 30, tzinfo=dt.UTC), Decimal("12345678901234567890.10")
    start = (1, uuid.UUID(int=1), 'it\'s "ok"', ["a", "b"], {"a": [1, None]}, b"\0\xff", seen, dt.timedelta(minutes=90))
    assert result.rows("Thing") == [(*start, price, "NaN", "10.0.0.1", "abc", True)]
    assert result.rows("Log") == [(1, dt.date(2026, 3, 4), 1)]
    assert result.output.startswith("Imported 2 rows into 2 tables.")
    for named in ("view codes", "schema other", "thing_price_check", "by_code", "thing.odd", "thing.address"):
        assert named in result.output
    assert 'indexes = [("mood", "-seen")]' in result.code

    Thing, Log = result.models.Thing, result.models.Log
    new = Thing().save()
    assert (new.id, new.mood, new.shown) == (2, "sad", True)
    with pytest.raises(pydantic.ValidationError):
        Thing(code="abcd")
    Thing.delete(1)
    assert Log.get(1).thing_id is None
    assert rlj_om.check(Thing, Log) == []


@pytest.mark.parametrize("scheme", ["postgresql+psycopg", "nothing"])
def test_a_refusal_shows_no_password(imported, server, scheme):
    assert "hunter2" not in imported(f"{scheme}://nobody:hunter2@{servers.HOST}:{server.url.port}/absent", code=1)


def test_each_value_is_exact_or_is_the_servers_own_text(imported_script, engine):
    day, duration = dt.date, dt.timedelta
    # The type, the values to insert, the values expected, and whether the column is in the report.
    columns = [
        ("date", ["infinity", "2026-03-04"], None, True),
        ("date", ["0044-03-15 BC", "12026-01-01"], None, True),
        ("date", ["0001-01-01", "9999-12-31"], [day.min, day.max], False),
        ("timestamp", ["-infinity", "2026-03-04 10:00:00.5"], None, True),
        ("timestamptz", ["1800-01-01 00:00+00", None], [dt.datetime(1800, 1, 1, tzinfo=dt.UTC), None], False),
        ("time", ["24:00:00", "01:00:00"], None, True),
        ("timetz", ["01:00:00+05:30", None], [dt.time.fromisoformat("01:00+05:30"), None], False),
        ("interval", ["1 mon", "1 year 2 days"], None, True),
        ("interval", ["-1 days +02:00", "-100:00:00.000001"], [duration(hours=-22), -duration(0, 360000, 1)], False),
        ("interval", ["2000000000 days", "00:00:00"], None, True),
        ("float8", ["0.30000000000000004", "1e23"], [0.1 + 0.2, 1e23], False),
        ("float8", ["1.5", "-Infinity"], [1.5, "-Infinity"], True),
        ("real", ["0.1", "16777216"], [0.1, 16777216.0], False),
        ("numeric", ["1.10", "NaN"], [Decimal("1.10"), "NaN"], True),
        ("jsonb", ['{"a": 0.12345678901234567890}', '"b"'], None, True),
        ("jsonb", ['{"a": [1.5, null, 100000000000000000001]}', '"5"'], [{"a": [1.5, None, 10**20 + 1]}, "5"], False),
        ("jsonb", ["null", "[]"], [None, []], True),
        ("jsonb", ["[" * 130 + "]" * 130, "1"], None, True),
        ("json", ['{"a": 1, "a": 2}', "1e999"], None, True),
        ("json", [r'"\ud800"', "1"], None, True),
        ("text[]", [r'{"a,\"\\","NULL",NULL,""}', "{}"], [['a,"\\', "NULL", None, ""], []], False),
        ("int[]", ["{{1,2},{3,4}}", None], [[[1, 2], [3, 4]], None], False),
        ("int[]", ["[0:1]={1,2}", "{3}"], None, True),
        ("date[]", ["{2026-03-04}", "{}"], [[day(2026, 3, 4)], []], False),
        ("bytea[]", [r'{"\\x00ff"}', "{}"], [[b"\0\xff"], []], False),
        ("jsonb[]", ['{"[1]","true"}', "{}"], [[[1], True], []], False),
        ("box[]", ["{(1,1),(0,0);(2,2),(0,0)}", "{}"], None, True),
        ("char(3)", ["a  ", "abc"], None, True),
        ("char(3)", ["xyz", "abc"], None, False),
        ("int4range", ["[1,5)", "empty"], None, True),
        ("inet", ["10.0.0.1", "10.0.0.0/8"], None, True),
        ("bit(4)", ["0101", "0000"], None, True),
        ("pair", ["(,)", '(1,"a b")'], None, True),
    ]
    declared = ", ".join(f"c{number} {column[0]}" for number, column in enumerate(columns))
    rows = [[f"'{column[1][row]}'" if column[1][row] else "null" for column in columns] for row in (0, 1)]
    settings = ["datestyle = 'German'", "timezone = 'Europe/Amsterdam'", "intervalstyle = 'iso_8601'"]
    settings += ["extra_float_digits = -5", "bytea_output = 'escape'"]
    result = imported_script(f"""
        create type pair as (a int, b text); create table t (id int primary key, {declared});
        insert into t values (1, {", ".join(rows[0])}), (2, {", ".join(rows[1])});
        {"".join(f"alter database {engine.url.database} set {setting}; " for setting in settings)}
    """)
    for number, (declared, given, expected, is_reported) in enumerate(columns):
        assert result.values("T", f"c{number}") == (expected or given), (declared, given)
        assert (f"t.c{number}:" in result.output) == is_reported, (declared, given)


def test_sequences_go_on_from_where_they_were(imported_script):
    result = imported_script("""
        create table used (id serial primary key); insert into used select from generate_series(1, 3);
        delete from used where id > 1;
        create table fresh (id int generated by default as identity (start with 500) primary key);
        create table behind (id serial primary key); insert into behind values (9);
        create sequence "a:b %" start 70 increment 10; create sequence invoices;
        create table one (id int primary key default nextval('"a:b %"'), place int generated always as identity);
        create table two (id int primary key default nextval('"a:b %"')); insert into two default values;
    """)
    models = result.models
    assert [model().save().id for model in (models.Used, models.Fresh, models.Behind, models.Two)] == [4, 500, 10, 71]
    assert models.One(place=1).save().id == 71
    for said in ("sequence invoices", "one.place: its sequence", "one.id: the step", "two.id: the sharing"):
        assert said in result.output


def test_partitions_and_heirs_are_copied_once_and_their_rules_are_kept_or_listed(imported_script):
    result = imported_script("""
        create table payer (id int primary key); insert into payer values (1);
        create table bill (id int primary key, payer_id int, agent_id int, code text) partition by range (id);
        create table low partition of bill for values from (0) to (10);
        create schema old; create table old.high partition of bill for values from (10) to (20);
        alter table low add foreign key (payer_id) references payer, add foreign key (agent_id) references payer;
        alter table old.high add foreign key (payer_id) references payer, add unique (code), add check (id <> 13);
        create table line (id int primary key, bill_id int references bill);
        insert into bill values (1, 1), (11, 1);
        create table town (id int primary key); create table port (berths int) inherits (town);
        insert into town values (1); insert into port values (1, 4);
    """)
    assert [len(result.rows(name)) for name in ("Bill", "Town", "Port")] == [2, 1, 1]
    for orphan in (result.models.Bill(id=2, payer_id=9), result.models.Line(id=1, bill_id=9)):
        with pytest.raises(rlj_om.ForeignKeyError):
            orphan.save()
    assert result.notes == [
        "bill: its partitions and their bounds. Their rows are in the one model.",
        "high: the CHECK constraint high_id_check.",
        "high.code: the unique rule, which held in one partition.",
        "low.agent_id: the foreign key to payer, since other partitions of bill lack it.",
        "town: its inheritance by port. Each table has only its own rows.",
    ]


def test_rules_of_domains_types_and_indexes_are_kept_or_listed(imported_script, engine):
    reader = f"reader_of_{engine.url.database}"
    script = f"""
        create extension citext; create domain short as varchar(3) not null default 'x' check (value <> '');
        create domain code as short; create type size as enum ('small', 'large');
        create table "a:b %" (
            id serial primary key, "m:n %" citext unique, code code, size size, price numeric(5, 2) default 0.10,
            up int references "a:b %" on update cascade, one int unique nulls not distinct, span int4range,
            constraint apart exclude using gist (span with &&), name text collate "unicode"
        );
        create unique index covering on "a:b %" (name) include (one);
        insert into "a:b %" ("m:n %", one) values ('Al@x', 1), ('hidden', 2);
        create function noop() returns trigger language plpgsql as 'begin return new; end';
        create trigger emptied before truncate on "a:b %" execute function noop();
        create rule kept as on delete to "a:b %" do instead nothing;
        alter table "a:b %" enable row level security; create policy own on "a:b %" using (one = 1);
        create user {reader}; grant select on "a:b %" to {reader};
    """
    result = imported_script(script, username=reader)
    Model = result.models.AB
    assert Model.find(Model.m_n == "al@X").count() == 1
    assert (Model().code, repr(Model().price)) == ("x", "Decimal('0.10')")
    Model(name="a", one=3).save()
    for repeated in (Model(m_n="AL@x"), Model(name="a", one=4)):
        with pytest.raises(rlj_om.UniqueError):
            repeated.save()
    for code in (None, "abcd"):
        with pytest.raises(pydantic.ValidationError):
            Model(code=code)
    listed = ["short_check of its domain", "order of its enum", "rounding", "ON UPDATE CASCADE", "NULLS NOT DISTINCT"]
    listed += ["exclusion constraint apart", "collation, unicode", "function noop", "trigger emptied", "rule kept"]
    listed += ["policy own", "row security hides", "this user may not read", "its type, int4range"]
    assert [said for said in listed if said not in result.output] == []
    assert len(result.notes) == len(listed)
