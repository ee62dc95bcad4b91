"""Statements give SQLite's answers."""

import re

import pytest

import rlj_om
from tests.support import chinook
from tests.support import statements as support
from tests.support.terminal import Terminal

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

BEYOND_THE_PLANNER = """
select 1, -2.5, 'a''b', x'00ff', null, 0x10, -9223372036854775808, 9223372036854775808, 1e400, true, 7 / 2, 7 % -4
values (1, 'a'), (2.5, null)
select 1 + 2 * 3 || 4, 1 < 2 = 1, not 1 = 2, 5 & 3 | 8 << 1, ~5, - - 3, 2 between 1 and 3 and 0, 1 in (1) + 1, 1 + not 0
select 2 is true, 0 is not false, null is distinct from 1, null isnull, 1 notnull, 1 not null, 'a' = 'A' collate nocase
select upper(name), length(name), substr(name, 2, 3), instr(name, 'o'), printf('%5d', genreid) from main.genre
select "Rock" = name, name glob 'R*', cast(genreid as varchar(5)), rowid, genre.oid, 1 as 'one' from genre not indexed
select count(*) from track indexed by IFK_TrackAlbumId where albumid < 3
select case when genreid < 3 then name end, case genreid when 1 then 'one' when 2 then 2 else null end from genre
select round(sum(total), 1), round(avg(total)), total(total), abs(min(-total)), sum(distinct total) from invoice
select strftime('%Y-%m', invoicedate) month, sum(total), count(*) filter (where total > 5) from invoice group by month
select billingcountry, round(100.0 * sum(total) / (select sum(total) from invoice), 2) from invoice group by 1
select max(total), invoiceid, total || '', typeof(total), cast(total as integer), total % 2 from invoice
select invoiceid, coalesce(nullif(total, 1.98), 0), iif(total > 5, total, 'small'), min(total, 2.5) from invoice
select date(invoicedate, '+1 month'), julianday(invoicedate) - julianday('2021-01-01') from invoice where invoiceid < 9
select count(*) from invoice where invoicedate < datetime('now', '+50 years') and current_date = date()
select name from genre union select name from playlist order by name desc limit 7 offset 2
select country from customer intersect select country from employee union all select 'x' except select 'y'
select total from invoice union select unitprice from track union select 3 union select 0.990 order by total
select genreid a from genre union all select mediatypeid b from mediatype order by b, 1
with top(id, spent) as (select customerid, sum(total) from invoice group by 1) select lastname, spent from customer
    join top on id = customerid where spent = (select max(spent) from top)
with b as (select * from a where genreid < 3), a as materialized (select * from genre), c as (select * from nothing_)
    select * from b
with genre as (select 1 as one) select * from genre, (with genre as (select 2 two) select * from genre)
with recursive chain(id, depth) as (select employeeid, 0 from employee where reportsto is null
    union all select employeeid, depth + 1 from employee join chain on reportsto = id) select * from chain
with recursive n(i) as (values (1) union all select i + 1 from n limit 5) select i, name from n, genre
    where i = genreid
with recursive owed(id, sum) as (select 0, 0 union all select invoiceid, sum + total from owed, invoice
    where invoiceid = id + 1 and id < 20) select * from owed
select invoiceid, sum(total) over (partition by customerid order by invoicedate, invoiceid), lag(total, 1, 0) over w,
    rank() over (order by total desc), max(total) over (w rows 2 preceding) from invoice
    window w as (order by invoiceid)
select sum(total) over (order by invoiceid rows between 2 preceding and 1 preceding),
    avg(total) filter (where total > 5) over (order by invoiceid),
    sum(total) over (order by invoiceid groups between current row and 1 following exclude current row),
    count(*) over (order by total range between 0.5 preceding and 1.5 following) from invoice
select country, count(*), rank() over (order by count(*) desc) from customer group by country order by 3, 1 limit 4
select * from (select *, row_number() over (partition by albumid order by bytes) n from track)
    where n = 1 and genreid = 2
select r.name, a.title from album a right join artist r using (artistid) where r.artistid > 20 and r.artistid < 30
select * from genre full join playlist using (name)
select genre.*, name from genre full outer join playlist using (name) where playlistid is null or genreid is null
select * from artist natural join album natural left join genre where albumid < 5
select r.name, t.name from artist r left join (album a join track t on t.albumid = a.albumid and t.bytes > 1e9)
    on a.artistid = r.artistid where r.artistid between 140 and 150
select x.title from (album join artist using (artistid)) x where x.name = 'Queen'
select * from (select a.name, b.name from genre a, mediatype b where a.genreid = b.mediatypeid)
select name, (select count(*) from album where artistid = a.artistid) n from artist a order by name limit 6
select name from track t where albumid < 9 and bytes = (select max(bytes) from track where albumid = t.albumid)
select (select max(g.genreid) + count(*) from mediatype) from genre g
select invoiceid from invoice where (customerid, total) in (select customerid, max(total) from invoice group by 1)
select invoiceid from invoice where (total, invoiceid) > (21.86, 100) or (total, 1) = (select 0.99, invoiceid)
select a.invoiceid, b.invoiceid from invoice a join invoice b using (total) where upper(a.billingcity) = 'PRAGUE'
    and b.total > 15
with few as (select 1 union select 3) select name from genre where genreid in few
select name from genre where genreid in (select genreid from track group by genreid having count(*) > 300)
select name from genre where genreid in (select genreid from track order by bytes desc limit 150) and genreid > 19
select name, count(*) from track where albumid = 1 having count(*) > 1 and max(trackid)
select composer, trackid from track where albumid = 41 order by composer nulls last, trackid desc limit 9
select name from artist order by name collate nocase desc limit 1 + 2
select 5 n, name from genre group by n, 2 order by n, 2 desc limit 2
select group_concat(name, '; '), json_group_array(genreid), json_object('a', min(name)) ->> '$.a' from genre
select g.name, j.value from genre g, json_each(json_array(1, g.genreid)) j where g.genreid < 3
select * from json_each('{"a": 1}')
select upper(t.name) from track t, album a where (t.albumid = a.albumid and a.title = 'Facelift' and t.bytes > 9e6)
    or (t.albumid = a.albumid and a.albumid = 3)
select upper(r.name), a.title from artist r left join album a on a.artistid = r.artistid
    where a.title is null or a.title like 'B%'
select lastname, n from customer left join (select customerid c, count(*) n from invoice where total > 15 group by 1)
    on c = customerid where country = 'USA'
select count(*), 1 from genre, mediatype where 0
select sum(total) filter (where total > 1) over (w rows between unbounded preceding and 1 preceding),
    sum(total) over (w rows between 1 following and unbounded following) from invoice
    window w as (partition by customerid order by invoiceid)
select g.name, b.invoiceid, (select count(*) from invoice c where c.total = b.total) from genre g
    full join invoice b on g.genreid = b.total where b.total > 15
select a.invoiceid, count(*) from invoice a, invoice b where a.total = b.total and a.invoiceid < 9
    and (b.invoiceid % 7 = 0 or b.billingcity > 'S') group by 1
select replace(name, 'o', '0') "end", like('r%', name), glob('R*', name) from genre order by +1 desc limit 9
select invoiceid from invoice where (customerid, total) in (values (2, 1.98), (4, 3.96)) or (invoiceid, 1) in ((9, 1))
"""


@pytest.fixture(scope="module", params=["modules", "redis8"], ids=["search", "redis8"])
def server(request, shared_server):
    """One for the whole file, so that the rows are loaded once."""
    return shared_server(request.param)


@pytest.fixture
def each_backend(server):
    with rlj_om.connected(server.url):
        yield


def same_as_sqlite(sql):
    return len(support.same_as_sqlite(sql, chinook.MODELS, chinook.load()))


@pytest.mark.parametrize("sql", LEFT_JOINS, ids=range(len(LEFT_JOINS)))
def test_left_joins(each_backend, sql):
    assert same_as_sqlite(sql) == LEFT_JOINS[sql]


@pytest.mark.parametrize(
    "sql", re.split(r"\n(?=\S)", TYPICAL.strip() + BEYOND_THE_PLANNER.rstrip()), ids=lambda sql: sql[:60]
)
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
