"""A statement that is wrong, or that does more than read, is refused before anything is sent."""

import sqlite3
from contextlib import closing

import pytest

from rlj_om import QueryError, Statement
from tests.support import chinook

with closing(sqlite3.connect(":memory:")) as database:
    DEEPEST_EXPRESSION = database.getlimit(sqlite3.SQLITE_LIMIT_EXPR_DEPTH)  # 1,000 or 10,000, by the build

REFUSED = {
    "insert into genre values (1, 'x')": "INSERT",
    "delete from genre": "DELETE",
    "explain update genre set name = 'x'": "UPDATE",
    "with g as (select 1) delete from genre": "DELETE",
    "with g as (select 1) insert into genre select 1, 'x' returning *": "INSERT",
    "pragma table_info(genre)": "PRAGMA",
    "attach ':memory:' as other": "ATTACH",
    "vacuum": "VACUUM",
    "create table t as select 1": "CREATE",
    "select * from sqlite_master": "no table sqlite_master",
    "select count(*) from sqlite_schema": "no table sqlite_schema",
    "select * from pragma_table_info('genre')": "no table-valued function",
    "select * from pragma_database_list": "no table pragma_database_list",
    "select * from dbstat": "no table dbstat",
    "select load_extension('x')": "not authorized",
    "select name from genre; select name from artist": "one SELECT statement, not 2",
    "select 1; drop table genre": "one SELECT statement, not 2",
    "": "not 0",
    "select from genre": "Syntax error",
    "select * from order": "needs brackets, as in [order]",
    "select * from genre indexed i": "Syntax error near 'indexed'",
    "select rowid from playlisttrack": "There is no column rowid",
    "select * from genre g(a, b)": "Syntax error",
    "select * except (name) from genre": "Syntax error",
    "select distinct on (name) name from genre": "Syntax error",
    "select frobnicate(name) from genre": "no such function: frobnicate",
    "select round() from genre": "wrong number of arguments",
    "select count(distinct name, genreid) from genre": "wrong number of arguments",
    "select name from genre where count(*) > 1": "misuse of aggregate",
    "select name from genre where name ilike 'r%'": "Syntax error near 'ilike'",
    "select name from genre where genreid = ?": "takes 1 parameter, and was given 0",
    "select name from genre where genreid in (select * from track)": "columns",
    "select name from genre union select 1, 2": "same number of columns",
    "select name from genre union select name from artist order by genreid": "name or the number of a result",
    "with a as (select * from a) select * from a": "refers to itself",
    "select count(*) over w from genre": "no window w",
    "select name from genre order by 2": "no result column 2",
    "select name from genre limit 5 percent": "Syntax error",
    "select name from genre for update": "Syntax error",
    "select name into other from genre": "Syntax error near 'into'",
    "select name from genres": "no table genres. The tables are Album, Artist",
    "select nme from genre": "no column nme: genre has GenreId, Name",
    "select genre.* from genre g": "alias",
    "select name from genre, artist": "genre.name or artist.name",
    "select name from genre where exists (select t.* from track)": "names no table",
    "select genre.name from genre, genre": "its own alias",
    "select * from genre join artist using (genreid)": "USING (genreid)",
    "select *\nfrom genre where": "Syntax error near 'where', at line 2, column 12",
    "select * from genre where name = 'x": "not closed",
    "select 'a\0b' || name from genre": "null character",
    "select genreid" + " + 1" * (DEEPEST_EXPRESSION + 2000) + " from genre": "too large",
    "select total" + " + 1" * 990 + " from invoice": "misread the column Total",
    "select " + "(" * 3000 + "1" + ")" * 3000: "SQLite refuses",
}


@pytest.mark.parametrize("sql", REFUSED, ids=lambda sql: sql[:70].replace("\0", ""))
def test_refused_by_name(sql):
    with pytest.raises(QueryError) as refusal:
        Statement(sql, models=chinook.MODELS)
    assert REFUSED[sql] in str(refusal.value)


@pytest.mark.parametrize(
    ("sql", "parameters", "message"),
    [
        ("select ?", "a", "write [value]"),
        ("select ?, ?3", [1, 2], "takes 3 parameters"),
        ("select ?", {"a": 1}, "Give a list"),
        ("select :a, :b", {"a": 1}, "no value for :b"),
        ("select ?", [object()], "cannot be a object"),
        ("select ?", ["\ud800"], "surrogates"),
    ],
)
def test_wrong_parameters(sql, parameters, message):
    with pytest.raises(QueryError) as refusal:
        Statement(sql, parameters, models=[])
    assert message in str(refusal.value)


def test_comments_may_come_before_explain():
    assert Statement("-- why\n/* so\nslow */ explain select name from genre", models=chinook.MODELS).explains
    assert not Statement("-- explain\nselect name from genre", models=chinook.MODELS).explains


def test_no_two_results_have_one_name():
    sql = "select g.*, t.Name, count(*), t.bytes AS Size, t.bytes Size from genre g, track t"
    assert Statement(sql, models=chinook.MODELS).columns == [
        "GenreId",
        "g.Name",
        "t.Name",
        "count(*)",
        "Size",
        "Size:2",
    ]
