"""`rlj sql` gives SQLite's answers."""

import json
import re

import pytest

from tests.cli.support import Terminal
from tests.support import chinook

rlj = Terminal(chinook.__name__)

LEFT_JOINS = {
    "select * from artist left join album on album.artistid = artist.artistid": 418,
    """select ar.name, al.title, t.name from artist ar left join album al on al.artistid = ar.artistid
       left join track t on t.albumid = al.albumid""": 3574,
    "select t.trackid, l.invoicelineid from track t left join invoiceline l on l.trackid = t.trackid": 3759,
    "select p.*, pt.trackid from playlist p left outer join playlisttrack pt on pt.playlistid = p.playlistid": 8719,
    "select e.*, m.lastname from employee e left join employee m on e.reportsto = m.employeeid": 8,
    "select e.lastname, c.email from employee e left join customer c on c.supportrepid = e.employeeid": 64,
    "select c.email, i.* from customer c left join invoice i on i.customerid = c.customerid and i.total > 20": 59,
    "select c.email, i.* from customer c left join invoice i on i.customerid = c.customerid where i.total > 20": 4,
    "select a.customerid, b.customerid from customer a left join customer b on a.state = b.state": 73,
}

TYPICAL = """
SELECT Name FROM Genre;
select [Name], "GenreId", `genreid` g from [GENRE] where 1 = 1 -- all of them
select name from artist ar left join album al using (artistid) where al.albumid is null
select * from artist join album using (artistid) where artistid < 5
select count(*) from track where composer is null
select count(*), count(1), count(composer), count(distinct composer) from track
select name from track where name like '%love%' and composer not like 'b%'
select name from track where name like '%!%%' escape '!' or name like '%\\%' or name like '%?'
select name from track where name like '_a_'
select name from track where not (name like '%e%' or milliseconds > 200000)
select name from track where milliseconds between 200000 and 201000
select invoiceid from invoice where total not between 0.99 and 15.86
select email from customer where country in ('Brazil', 'Canada') and state not in ('SP', 'ON')
select email from customer where state not in ('SP', null) or state in ()
select email from customer where state <> 'CA' or company != 'x'
select email from customer where state = null or not state = null
select email from customer where state is not 'CA' and fax is phone or company is not null
select email from customer where 'Paris' in (city, state)
select name from artist where name = 'Guns N'' Roses' or name = 'ac/dc' or 'Y' < name
select distinct country from customer order by country
select distinct country, state from customer order by 2 desc, 1
select country, count(*) n from customer group by country having n > 2 order by n desc, country
select billingcountry, sum(total), avg(total), min(total), max(total) from invoice group by 1
select billingstate s, count(*) from invoice group by s order by s
select sum(total), max(invoicedate), count(*) from invoice where total < 0
select sum(unitprice * quantity) from invoiceline
select sum(total) / count(*), max(total) - min(total) from invoice
select name, milliseconds / 1000, milliseconds / 60000.0, -bytes, bytes / 0 from track where albumid = 1
select name from track where milliseconds > 80 * 60 * 1000 or bytes < 1e5 or milliseconds < 7 / 2 * 2000
select firstname || ' ' || lastname as name, company || '!' from customer order by name limit 5
select name from track order by milliseconds desc, trackid limit 5 offset 3
select name from track order by trackid limit 3, 2
select name from genre order by genreid limit -1 offset 20
select name from genre limit 0
select name from genre order by genreid limit 9223372036854775807 offset 24
select composer, trackid from track where albumid < 10 order by composer desc, trackid
select -genreid as genreid from genre where genreid < 4 order by genreid
select total * 2 as twice from invoice where twice > 40
select invoiceid from invoice where invoicedate >= '2023-01-01' and invoicedate < '2023-02-01 00:00:00'
select name from genre where genreid = '3' or genreid in ('4', 5.0)
select email from customer where postalcode = 14700
select name from artist a where exists (select 1 from album where artistid = a.artistid and title like 'the%')
select name from artist where not exists (select * from album where album.artistid = artist.artistid)
select name from genre where exists (select 1 from invoice where total > 25)
select title from employee where exists (select 1 from employee e where e.reportsto = employee.employeeid)
select name from artist where artistid in (select artistid from album where title like '%live%')
select lastname from employee where employeeid not in (select reportsto from employee)
select lastname from employee where employeeid not in (select reportsto from employee where reportsto > 0)
select email from customer where state not in (select state from employee)
select email from customer where not state in (select state from employee where employeeid < 0)
select g.name from genre g where exists (select 1 from track t
    join invoiceline l on l.trackid = t.trackid where t.genreid = g.genreid and l.unitprice > 1)
select name from artist a where exists (select 1 from album al where al.artistid = a.artistid
    and not exists (select 1 from track t where t.albumid = al.albumid and t.composer is not null))
select g.name, count(t.trackid) from genre g left join track t on t.genreid = g.genreid
    and t.milliseconds > 600000 group by g.genreid
select c.firstname, c.lastname, sum(i.total) spent from customer c inner join invoice i on i.customerid = c.customerid
    group by c.customerid having sum(i.total) > 45 order by c.lastname
select ar.name, count(*) sold from artist ar join album al on al.artistid = ar.artistid
    join track t on t.albumid = al.albumid join invoiceline l on l.trackid = t.trackid
    group by ar.name order by count(*) desc, ar.name limit 10
select a.title, t.name from album a, track t, genre g where a.albumid = t.albumid and g.genreid = t.genreid
    and g.name = 'Jazz'
select g.name, m.name from genre g cross join mediatype m
select g.name, m.name from genre g left join mediatype m on 1 = 0
select g.name, m.name from genre g left join mediatype m on m.mediatypeid > 4 where g.genreid < 3
select g.name, m.name from genre g left join mediatype m where m.mediatypeid = g.genreid
select a.title, r.name from album a join artist r on a.albumid < 3 and r.artistid < 3
select a.lastname, b.lastname from employee a join employee b on a.hiredate < b.hiredate
select e.lastname, c.email from employee e left join customer c on c.city = e.city or c.state = e.state
select e.lastname, m.lastname, t.lastname from employee e left join employee m on m.employeeid = e.reportsto
    left join employee t on t.employeeid = m.reportsto
select name from genre where genreid - 1 and null is null and not false
"""


def same_as_sqlite(sql):
    def rounded(row):
        return tuple(float(f"{value:.11g}") if isinstance(value, float) else value for value in row)

    expected = [rounded(row) for row in chinook.load().execute(sql)]
    output = re.sub(r"(\d{4}-\d\d-\d\d)T", r"\1 ", rlj("sql", sql, "--format", "jsonl"))
    found = [rounded(json.loads(line).values()) for line in output.splitlines()]
    if "order by" not in sql:
        found, expected = (sorted(rows, key=repr) for rows in (found, expected))
    assert found == expected
    return len(found)


@pytest.mark.parametrize("sql", LEFT_JOINS, ids=range(len(LEFT_JOINS)))
def test_left_joins(each_backend, sql):
    assert same_as_sqlite(sql) == LEFT_JOINS[sql]


@pytest.mark.parametrize("sql", re.split(r"\n(?=\S)", TYPICAL.strip()), ids=lambda sql: sql[:60])
def test_typical_queries(each_backend, sql):
    same_as_sqlite(sql)


def test_explain_names_the_index(each_backend):
    chinook.load()
    plan = chinook.Track.find(chinook.Track.Milliseconds > 5).select(chinook.Track.Name).explain()
    for word in ("explain", "EXPLAIN QUERY PLAN"):
        assert rlj("sql", f"{word} select name from track where milliseconds > 5") == plan + "\n"


def test_a_join_written_in_where_has_the_same_plan(each_backend):
    chinook.load()
    in_on = rlj("sql", "explain select title from album a join track t on t.albumid = a.albumid")
    assert rlj("sql", "explain select title from album a, track t where t.albumid = a.albumid") == in_on
