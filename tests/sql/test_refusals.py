"""What has no translation is refused by name, before anything is sent."""

import pytest

from rlj_om import QueryError
from rlj_om.sql import translate
from tests.support import chinook

REFUSED = {
    "insert into genre values (1, 'x')": "INSERT",
    "delete from genre": "DELETE",
    "explain update genre set name = 'x'": "UPDATE",
    "pragma table_info(genre)": "PRAGMA",
    "with g as (select * from genre) select * from g": "WITH",
    "select name from genre union select name from artist": "UNION",
    "select name from genre except select name from artist": "EXCEPT",
    "select name from genre; select name from artist": "one SELECT statement, not 2",
    "": "not 0",
    "select 1": "without FROM",
    "select from genre": "Syntax error",
    "select 1 from genre": "constant",
    "select * from (select * from genre)": "in FROM",
    "select * from main.genre": "schema",
    "select * from genre indexed by i": "INDEXED BY",
    "select * from genre g(a, b)": "COLUMNS",
    "select * from genre right join track on 1": "RIGHT JOIN",
    "select * from genre full outer join track on 1": "FULL OUTER JOIN",
    "select * from genre natural join track": "NATURAL JOIN",
    "select * from genre semi join track on 1": "SEMI JOIN",
    "select * except (name) from genre": "EXCEPT",
    "select genre.* except (name) from genre": "EXCEPT",
    "select distinct on (name) name from genre": "ON after DISTINCT",
    "select upper(name) from genre": "UPPER",
    "select round(total) from invoice": "ROUND",
    "select frobnicate(name) from genre": "FROBNICATE",
    "select cast(genreid as text) from genre": "CAST",
    "select case when genreid = 1 then name end from genre": "CASE",
    "select genreid % 2 from genre": "% operator",
    "select genreid > 2 from genre": "condition as a value",
    "select name + name from genre": "Arithmetic",
    "select name || genreid from genre": "||",
    "select min(genreid, 2) from genre": "MIN",
    "select sum(distinct total) from invoice": "DISTINCT in SUM",
    "select count(distinct name, genreid) from genre": "More than one argument",
    "select count(*) filter (where genreid > 1) from genre": "FILTER",
    "select count(*) over () from genre": "window",
    "select (select max(total) from invoice) from genre": "subquery",
    "select name from genre where name glob 'R*'": "GLOB",
    "select name from genre where name ilike 'r%'": "ILIKE",
    "select name from genre where name like name": "LIKE pattern",
    "select name from genre where name like 'a' escape 'ab'": "ESCAPE",
    "select name from genre where name = 'rock' collate nocase": "COLLATE",
    "select name from genre where genreid = ?": "parameter",
    "select name from genre where name": "as a condition",
    "select name from genre where genreid is true": "IS TRUE",
    "select name from genre where genreid = 'x'": "Give a number",
    "select total from invoice where invoicedate > '03/04/2026'": "ISO",
    "select name from genre where exists (select count(*) from track)": "aggregate in a subquery",
    "select name from genre where exists (select 1 from track limit 0)": "LIMIT in a subquery",
    "select name from genre where exists (select 1 from track group by name)": "GROUP BY in a subquery",
    "select name from genre where exists (select 1 from track left join album on 1)": "LEFT JOIN in a subquery",
    "select name from genre where genreid in (select * from track)": "one column",
    "select name from genre group by name with rollup": "ROLLUP",
    "select name from genre order by name nulls last": "NULLS LAST",
    "select name from genre order by 2": "no result column 2",
    "select name from genre limit 1.5": "whole number",
    "select name from genre limit 5 percent": "not supported",
    "select name from genre fetch first 2 rows only": "FETCH",
    "select name from genre for update": "not supported",
    "select name into other from genre": "INTO",
    "select name from genres": "no table genres. The tables are Album, Artist",
    "select nme from genre": "no column nme: genre has GenreId, Name",
    'select name from genre where name = "Rock"': "single quotes",
    "select genre.* from genre g": "alias",
    "select name from genre, artist": "genre.name or artist.name",
    "select name from genre where exists (select t.* from track)": "names no table",
    "select name from genre where genreid + 0 = '2'": "text with a number",
    "select name from genre where name || '' in (10)": "text with a number",
    "select name from genre group by name having count(*) > '0'": "text with a number",
    "select name from genre where '2' in (genreid)": "text with a number",
    "select * from genre, genre": "twice",
    "select * from genre join artist using (genreid)": "USING (genreid)",
    "select * from genre where": "Syntax error near 'where', at line 1",
    "select * from genre where name = 'x": "not closed",
    "select genreid" + " + 1" * 3000 + " from genre": "nested too deeply",
}


@pytest.mark.parametrize("sql", REFUSED, ids=lambda sql: sql[:70])
def test_refused_by_name(sql):
    with pytest.raises(QueryError) as refusal:
        translate(sql, chinook.MODELS)
    assert REFUSED[sql] in str(refusal.value)


def test_comments_may_come_before_explain():
    assert translate("-- why\n/* so\nslow */ explain select name from genre", chinook.MODELS).explain
    assert not translate("-- explain\nselect name from genre", chinook.MODELS).explain


def test_no_two_results_have_one_name():
    sql = "select g.*, t.Name, count(*), t.bytes AS Size, t.bytes Size from genre g, track t"
    assert translate(sql, chinook.MODELS).names == ["GenreId", "g.Name", "t.Name", "COUNT(*)", "Size", "Size:2"]
