import datetime as dt
import uuid
from decimal import Decimal

import pydantic
import pytest
import sqlalchemy as sa

import rlj_om
from tests.support.mariadb import mariadb

pytestmark = pytest.mark.mariadb


@pytest.fixture(scope="module")
def server():
    with mariadb() as url:
        yield sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)


def test_each_value_is_exact_or_is_the_servers_own_text(imported_script):
    duration = dt.timedelta
    # The type, the values to insert, the values expected, and whether the column is in the report.
    columns = [
        ("double", "2e-11", "0.30000000000000004e0", [2e-11, 0.1 + 0.2], False),
        ("double(10, 2)", "1.25", "-3", [1.25, -3.0], False),
        ("float", "0.1", "16777216", [0.1, 16777216.0], False),
        ("decimal(40, 20)", "0.12345678901234567891", "1", [Decimal("0.12345678901234567891"), 1], True),
        ("bigint unsigned", "18446744073709551615", "0", [2**64 - 1, 0], False),
        ("int(5) zerofill", "42", "null", [42, None], False),
        ("bit(64)", "~0", "b'101'", [2**64 - 1, 5], False),
        ("boolean", "true", "2", [1, 2], False),
        ("year", "2026", "0", [2026, 0], False),
        ("time", "'25:30:00'", "'-01:00:00'", [duration(hours=25.5), duration(hours=-1)], False),
        ("time(6)", "'-00:00:00.5'", "'838:00:00'", [duration(seconds=-0.5), duration(hours=838)], False),
        ("time(3)", "'10:00:00.5'", "'00:00'", [dt.time(10, 0, 0, 500_000), dt.time()], False),
        ("date", "'0000-00-00'", "'2026-03-00'", ["0000-00-00", "2026-03-00"], True),
        ("datetime(6)", "'2026-03-04 1:2:3.000004'", "null", [dt.datetime(2026, 3, 4, 1, 2, 3, 4), None], False),
        ("set('b', 'a')", "'a,b'", "''", ["b,a", ""], True),
        (r"enum('a''s', 'b\\,')", "1", "2", ["a's", "b\\,"], False),
        ("enum('a', 'b😀')", "1", "1", ["a", "a"], True),
        ("varchar(1) default '😀'", "default", "''", ["😀", ""], True),
        ("enum('a', 'b')", "'other'", "'a'", ["", "a"], True),
        ("enum('small', 'large')", "1", "2", ["small", "large"], True),
        ("text", r"'😀\0 '", "''", ["😀\0 ", ""], False),
        ("varbinary(4)", "x'00ff'", "'on'", [b"\0\xff", b"on"], False),
        ("uuid", f"'{uuid.UUID(int=1)}'", "null", [uuid.UUID(int=1), None], False),
        ("inet6", "'::1'", "null", ["::1", None], True),
        ("point", "point(0, 0)", "null", [bytes(4) + b"\1\1" + bytes(19), None], True),
    ]
    declared = ", ".join(f"c{number} {column[0]}" for number, column in enumerate(columns))
    first, second = (", ".join(column[row] for column in columns) for row in (1, 2))
    script = f"""
        set sql_mode = '';
        create table t (id int primary key, {declared}) collate utf8mb4_nopad_bin;
        insert into t values (1, {first}), (2, {second});
    """
    result = imported_script(script, query={"charset": "latin1"})
    for number, (declared, *_, expected, is_reported) in enumerate(columns):
        assert result.values("T", f"c{number}") == expected, declared
        assert (f"t.c{number}:" in result.output) == is_reported, declared


def test_keys_defaults_and_case_come_over(imported_script):
    result = imported_script(r"""
        create table `a:b %` (
            id int unsigned auto_increment primary key, mail varchar(9) not null unique, age tinyint unsigned default 3,
            note varchar(9) default 'a''\\\n', made datetime default now(), flag bit default 1, hidden int invisible
        );
        create table child (id int auto_increment primary key,
            up int unsigned references `a:b %` (id) on delete cascade) auto_increment = 70;
        insert into `a:b %` (mail, hidden) values ('Al@x', 5), ('b', 6), ('c', 7);
        delete from `a:b %` where id > 1;
    """)
    Parent, Child = result.models.AB, result.models.Child
    new = Parent(mail="d").save()
    assert (new.id, new.age, new.note, new.flag, type(new.made)) == (4, 3, "a'\\\n", 1, dt.datetime)
    assert Parent.find(Parent.mail == "al@X").one().hidden == 5
    with pytest.raises(rlj_om.UniqueError):
        Parent(mail="AL@x").save()
    for wrong in ({"mail": "x" * 10}, {"mail": "e", "age": -1}):
        with pytest.raises(pydantic.ValidationError):
            Parent(**wrong)
    assert Child(up=1).save().id == 70
    Parent.delete(1)
    assert Child.find().count() == 0
    [note] = result.notes
    assert note.startswith("a:b % (mail, note): the collation utf8mb4_")


def test_rules_that_models_cannot_say_are_listed(imported_script):
    result = imported_script("""
        create table t (
            id int primary key, n int check (n > 0), body text, twice int as (n * 2), up int,
            changed datetime on update now(), unique key start (body(3)), fulltext key words (body),
            foreign key (up) references t (id) on update cascade
        ) collate utf8mb4_nopad_bin;
        create table past (id int primary key) with system versioning;
        insert into past values (1), (2);
        delete from past where id = 2;
        create table plain (id int primary key) engine MyISAM;
        create table parts (id int primary key) partition by hash (id) partitions 2;
        create table stay (id int primary key, room int, since date, till date, period for nights (since, till),
            unique (room, nights without overlaps));
        create view seen as select id from t;
        create sequence numbers;
        create trigger noted before insert on t for each row set new.n = 1;
        create procedure tidy() select 1;
        create event nightly on schedule every 1 day do select 1;
    """)
    assert result.rows("Past") == [(1,)]
    listed = ["CHECK constraint n", "t.twice: the expression", "ON UPDATE CURRENT_TIMESTAMP", "prefix length"]
    listed += ["index words", "ON UPDATE CASCADE", "past: its history", "MyISAM", "parts: its partitions", "view seen"]
    listed += ["sequence numbers", "trigger noted", "procedure tidy", "event nightly"]
    listed += ["stay: the period nights", "WITHOUT OVERLAPS on nights"]
    assert [said for said in listed if said not in result.output] == []
    assert len(result.notes) == len(listed)


def test_a_user_who_may_only_read_gets_the_same_rules(imported_script, engine):
    reader = f"reader_of_{engine.url.database}"
    script = f"""
        create table t (id int primary key, up int, n int check (n > 0), constraint small check (id < 9),
            foreign key (up) references t (id) on delete set null);
        create user {reader}@'{engine.url.host}';
        grant select on {engine.url.database}.* to {reader}@'{engine.url.host}';
    """
    result = imported_script(script, username=reader)
    assert 'on_delete="set_null"' in result.code
    assert result.notes == [
        "t: the CHECK constraint n.",
        "t: the CHECK constraint small.",
        "Any triggers, routines and events that this user may not see.",
    ]


def test_the_report_says_that_tables_may_be_hidden_from_the_user(imported_script, engine):
    user = f"guest_of_{engine.url.database}"
    script = f"""
        create table seen (id int primary key);
        create table hidden (id int primary key);
        create user {user}@'{engine.url.host}';
        grant select on seen to {user}@'{engine.url.host}';
    """
    notes = imported_script(script, username=user).notes
    assert "Any tables and columns that this user may not see, with their rows." in notes


def test_a_timestamp_is_in_utc_whatever_the_sessions_zone(imported_script):
    script = """
        create table t (id int primary key, at timestamp null);
        insert into t values (1, from_unixtime(3600));
    """
    result = imported_script(script, query={"init_command": "set time_zone = '+05:00'"})
    assert result.rows("T") == [(1, dt.datetime(1970, 1, 1, 1))]
    assert result.notes == ["t.at: the server's time zone. Its times are in UTC."]
