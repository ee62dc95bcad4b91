"""`descendants`, `ancestors` and recursive SQL give SQLite's answers, and read only the rows that they reach."""

import sqlite3
import time
import uuid
from contextlib import closing, nullcontext
from datetime import timedelta
from random import Random

import pytest

import rlj_om
from rlj_om import ConflictError, Field, ForeignKey, QueryError, alias, exists, func
from tests.support.accounts import elsewhere
from tests.support.statements import same_as_sqlite

BELOW = """with recursive r(id) as (select id from node where parentid in ({})
    union select n.id from node n join r on n.parentid = r.id) select id from r order by id"""
ABOVE = """with recursive r(id) as (select parentid from node where id in ({})
    union select parentid from node, r where node.id = r.id) select id from node join r using (id) order by id"""
OTHER_RECURSIONS = """
select 3, 0 union all select n.id, d + 1 from r join node n on n.parentid = r.id where d < 3
values (1, 0), (7, 0), (null, 0) union select n.id, n.kind from node n, r where r.id = n.parentid and n.kind < 2
select id, parentid from node where kind = 0 and id < 9 union select n.id, n.parentid from node n join r on n.id = r.d
select id, 0 from node where abs(id) = 4 union select n.id, 1 from r left join node n on n.parentid = r.id
select max(id), 0 from node union select n.parentid, 0 from r join node n on n.id = r.id
select '3', 0 union select n.id, 0 from r join node n on n.parentid = r.id
select 3, 0 union select n.id + 1, 0 from r join node n on n.parentid = r.id
select 3, 0 union select n.id, p.kind from r, node n, node p where n.parentid = r.id and p.id = r.id and p.kind > 0
select 3, 0 union select n.id, 0 from r, node n where n.parentid = r.id union select parentid, 0 from r join node using (id)
"""  # noqa: E501


def declare(db):
    class Node(db.base(), index=True):
        id: int = Field(primary_key=True)
        parentid: int | None = Field(default=None, index=True)
        kind: int = Field(default=0, index=True)
        copied_from: int | None = None

        class Meta:
            partitions = db.partitions

    return Node


def keys(query):
    return [row.id for row in query.sort_by("id")]


def rows_read(work):
    with rlj_om.trace() as calls:
        work()
    return sum(call.rows_read for call in calls)


def test_drawn_graphs_with_cycles_and_missing_parents(any_db):
    Node, random = declare(any_db), Random(1)
    rows = [(key, random.choice([None, *random.sample(range(1, 45), 9)]), random.randrange(3)) for key in range(1, 41)]
    Node.add(Node(id=key, parentid=parent, kind=kind) for key, parent, kind in rows)
    with closing(sqlite3.connect(":memory:")) as sqlite:
        sqlite.execute("create table node (id integer primary key, parentid integer, kind integer)")
        sqlite.executemany("insert into node values (?, ?, ?)", rows)
        for size in (0, 1, 1, 2, 5):
            start = random.sample(range(1, 41), size)
            query, listed = Node.find(Node.id << start), ", ".join(map(str, start))
            for found, text in ((query.descendants(Node.parentid), BELOW), (query.ancestors("parentid"), ABOVE)):
                assert keys(found) == [key for (key,) in same_as_sqlite(text.format(listed), [Node], sqlite)]
        for body in OTHER_RECURSIONS.strip().splitlines():
            same_as_sqlite(
                f"with recursive r(id, d) as ({body}) select r.*, parentid, kind from r left join node using (id)",
                [Node],
                sqlite,
            )


@pytest.mark.parametrize("parent", ["parentid", "copied_from"])
def test_each_row_can_start_from_its_own(any_db, parent):
    Node, random = declare(any_db), Random(2)
    rows = [(key, random.choice([None, *random.sample(range(1, 35), 9)]), random.randrange(3)) for key in range(1, 31)]
    Node.add(Node(id=key, kind=kind, **{parent: link}) for key, link, kind in rows)
    outer = alias(Node)
    starts = {
        "select o.id": Node.find(Node.id == outer.id),
        "select id from node where kind = o.kind and id < o.id": Node.find(Node.kind == outer.kind, Node.id < outer.id),
        "select id from node where id > o.id order by id limit 2": Node.find(Node.id > outer.id).sort_by("id").limit(2),
    }
    with closing(sqlite3.connect(":memory:")) as sqlite:
        sqlite.execute("create table node (id integer primary key, parentid integer, kind integer)")
        sqlite.executemany("insert into node values (?, ?, ?)", rows)

        def assert_same(query, text):
            assert query.sort_by(outer.id).all() == sqlite.execute(f"{text} order by id").fetchall(), text

        for start_text, start in starts.items():
            for found, text in ((start.descendants(parent), BELOW), (start.ancestors(parent), ABOVE)):
                each = f"from node where id in ({text.format(start_text)})"
                totals = [found.select(total).scalar() for total in (func.count(), func.sum(Node.kind))]
                text = f"select id, (select count(*) {each}), (select sum(kind) {each}) from node o"
                assert_same(outer.find().select(outer.id, *totals), text)
                text = f"select id from node o where not exists(select 1 {each} and kind = o.kind)"
                assert_same(outer.find(~exists(found.where(Node.kind == outer.kind))).select(outer.id), text)
                text = f"select id from node o where id in (select id {each})"  # it is in a cycle
                assert_same(outer.find(outer.id << found.select(Node.id)).select(outer.id), text)


def test_each_row_reads_only_its_own_branch(each_backend):
    Node = declare(each_backend)
    Node.add(Node(id=key, parentid=key // 2 or None) for key in range(1, 512))
    outer = alias(Node)
    size = Node.find(Node.id == outer.id).descendants(Node.parentid).select(func.count()).scalar()
    sizes = outer.find(outer.id << [32, 33, 100]).select(size)
    assert sorted(sizes.all()) == [(6,), (14,), (14,)]
    assert rows_read(sizes.all) <= 2 * 3 + 34
    assert "Follow the links" in sizes.explain()


TOTALS_OVER_A_TREE = """
select sum(size), count(*), count(size), avg(size) from file where nodeid in (select id from r)
select count(*) from file where nodeid in (select id from r where depth = 1) and nodeid in (select id from r)
select sum(size), count(*) from file where nodeid in (select id from r where depth > 9)
select sum(size) from file where exists (select 1 from r where r.id = nodeid)
select nodeid, sum(size) from file where nodeid in (select id from r) group by 1 order by 2 desc, 1 limit 3
select sum(size), count(*) from file join r on nodeid = r.id
select depth, count(*), sum(size) from r left join file on nodeid = r.id group by depth
select r.id, sum(size) from r join file on nodeid = r.id group by 1 order by 2 desc, 1 limit 3 offset 1
select r.id, count(size) from r left join file on nodeid = r.id group by 1 order by 1 limit 4
select nodeid, count(*) from file join r on nodeid = r.id group by 1 having count(*) > 1 order by 1 limit 2
select kind, sum(size) from r join node using (id) join file on nodeid = node.id group by kind
select node.id, sum(size) from node join r using (id) join file on nodeid = r.id group by 1 order by 1 limit 5
select r.id, (select sum(size) from file where nodeid = r.id) from r
select max(nodeid) from file where nodeid in (select id from r)
"""


def test_totals_over_a_recursive_table_come_from_a_rollup(each_backend):
    Node, random = declare(each_backend), Random(4)

    class File(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        nodeid: int | None = Field(default=None, index=True)
        size: int | None = None

        class Meta:
            rollups = [rlj_om.Rollup(by="nodeid", sum="size")]

    nodes = [(key, key // 2 or None, key % 3) for key in range(1, 64)]
    files = [(key, random.choice([None, 3, 4, 8, 9, 17, 19]), random.choice([None, 1, 7, 30])) for key in range(400)]
    Node.add(Node(id=key, parentid=parent, kind=kind) for key, parent, kind in nodes)
    File.add(File(id=key, nodeid=node, size=size) for key, node, size in files)
    tree = """with recursive r(id, depth) as (values (4, 0), (9, 0)
        union all select node.id, depth + 1 from node join r on parentid = r.id)"""  # it has some rows twice
    with closing(sqlite3.connect(":memory:")) as sqlite:
        sqlite.execute("create table node (id integer primary key, parentid integer, kind integer)")
        sqlite.execute("create table file (id integer primary key, nodeid integer, size integer)")
        sqlite.executemany("insert into node values (?, ?, ?)", nodes)
        sqlite.executemany("insert into file values (?, ?, ?)", files)

        def assert_same_from_few_rows():
            for text in TOTALS_OVER_A_TREE.strip().splitlines():
                with rlj_om.trace() as calls:
                    found = rlj_om.sql(f"{tree} {text}", models=[Node, File])
                expected = sqlite.execute(f"{tree} {text}").fetchall()
                assert sorted(map(tuple, found)) == sorted(expected), text
                assert calls[0].rows_read < 150, text  # the tree has about twice as many files

        assert_same_from_few_rows()
        with rlj_om.transaction():
            Node.get(3).update(parentid=18)
            File(id=400, nodeid=16, size=5).save()
            sqlite.executescript("update node set parentid = 18 where id = 3; insert into file values (400, 16, 5)")
            assert_same_from_few_rows()


def test_a_composite_key(db):
    class Task(db.base(), index=True):
        project: str
        number: int
        parent: int | None = None
        copied_from: int | None = None

        class Meta:
            composite_key = ("project", "number")
            foreign_keys = [ForeignKey("project", "parent", to="Task")]

    for project, size in (("a", 3), ("b", 7)):
        for n in range(1, size + 1):
            Task(project=project, number=n, parent=n // 2 or None, copied_from=n // 2 or None).save()

    def numbers(query):
        return sorted(f"{task.project}{task.number}" for task in query)

    outer = alias(Task)
    for link in (Task.parent, (Task.project, Task.parent), ["project", "copied_from"]):
        assert numbers(Task.find(Task.project == "a", Task.number == 1).descendants(link)) == ["a2", "a3"]
        assert numbers(Task.find(Task.number == 2).descendants(link)) == ["b4", "b5"]
        assert numbers(Task.find(Task.number == 7).ancestors(link)) == ["b1", "b3"]
        own = Task.find(Task.project == outer.project, Task.number == outer.number)
        assert numbers(outer.find(exists(own.descendants(link)), exists(own.ancestors(link)))) == ["b2", "b3"]
    for link in (Task.copied_from, (Task.parent, Task.project), (Task.project, Task.number), "pk"):
        with pytest.raises(QueryError):
            Task.find().descendants(link)


def test_it_is_a_query_like_any_other(db):
    Node = declare(db)
    Node.add(Node(id=key, parentid=key // 2 or None, kind=key % 2) for key in range(1, 16))
    below = Node.find(Node.id == 2).descendants(Node.parentid)
    assert keys(below.where(Node.kind == 1)) == [5, 9, 11]
    assert below.count() == 6
    assert below.select(func.sum(Node.id)).one() == (47,)
    assert keys(below.ancestors(Node.parentid)) == [1, 2, 4, 5]
    assert keys(Node.find().sort_by("-id").limit(1).ancestors(Node.parentid)) == [1, 3, 7]
    assert keys(Node.find(Node.id == 8, Node.id << below.select(Node.id))) == [8]
    assert keys(below.where(Node.id == 8)) == [8]
    other = alias(Node)
    assert keys(
        Node.find(exists(other.find(other.id == 3).descendants(other.parentid), other.parentid == Node.id))
    ) == [3, 6, 7]
    assert "a level at a time" in below.explain()
    assert below.update(kind=7) == below.delete() == 6
    assert Node.find().count() == 9


def test_only_the_rows_reached_are_read(each_backend):
    Node = declare(each_backend)
    Node.add(Node(id=key, parentid=key // 2 or None) for key in range(1, 512))
    assert rows_read(Node.find(Node.id == 32).descendants(Node.parentid).all) == 1 + 14
    assert rows_read(Node.find(Node.id == 300).ancestors(Node.parentid).all) == 2 + 8
    assert rows_read(lambda: rlj_om.sql(BELOW.format(32), models=[Node])) <= 14
    assert rows_read(lambda: rlj_om.sql(ABOVE.format(300), models=[Node])) <= 1 + 2 * 8


def test_the_trees_between_its_keys_are_not_followed(each_backend):
    Node = declare(each_backend)
    Node.add(Node(id=10 * n + tree, parentid=n // 2 and 10 * (n // 2) + tree) for n in range(1, 64) for tree in (1, 5))
    assert rows_read(lambda: rlj_om.sql(BELOW.format(11), models=[Node])) == 62


def test_a_small_tree_takes_no_round_trip_for_each_level(each_backend):
    Node = declare(each_backend)
    Node.add(Node(id=key, parentid=key - 1 or None) for key in range(1, 21))
    for read, most_trips in (
        (Node.find(Node.id == 1).descendants(Node.parentid).all, 2),
        (Node.find(Node.id == 20).ancestors(Node.parentid).all, 2),
        (lambda: rlj_om.sql(BELOW.format(1), models=[Node]), 2),
    ):
        read()
        with rlj_om.trace() as calls:
            assert len(read()) == 19
        assert calls[0].round_trips <= most_trips


def test_a_long_chain_gives_way_to_one_scan(each_backend):
    Node = declare(each_backend)
    Node.add(Node(id=key, parentid=key - 1 or None) for key in range(1, 301))
    with rlj_om.trace() as calls:
        assert Node.find(Node.id == 1).descendants(Node.parentid).count() == 299
        assert len(rlj_om.sql(ABOVE.format(300), models=[Node])) == 299
    assert max(call.round_trips for call in calls) < 40


def test_keys_of_other_types_and_a_field_with_no_index(db):
    class Folder(db.base(), index=True):
        id: uuid.UUID = Field(primary_key=True)
        parentid: uuid.UUID | None = Field(default=None, foreign_key="Folder.id")
        copied_from: uuid.UUID | None = None

    top, middle, bottom = (uuid.UUID(int=number) for number in range(3))
    Folder.add(
        Folder(id=key, parentid=parent, copied_from=parent)
        for key, parent in ((top, None), (middle, top), (bottom, middle))
    )
    for field in (Folder.parentid, Folder.copied_from):
        assert keys(Folder.find(Folder.id == top).descendants(field)) == [middle, bottom]
        assert keys(Folder.find(Folder.id == bottom).ancestors(field)) == [top, middle]


def test_a_transaction_sees_its_own_rows_and_rechecks_the_tree(each_backend):
    Node = declare(each_backend)
    Node.add(Node(id=key, parentid=key - 1 or None) for key in range(1, 4))
    below = Node.find(Node.id == 1).descendants(Node.parentid)
    for read in (lambda: keys(below), lambda: [key for (key,) in rlj_om.sql(BELOW.format(1), models=[Node])]):
        with pytest.raises(ConflictError), rlj_om.transaction():
            Node(id=4, parentid=3).save()
            assert read() == [2, 3, 4]
            elsewhere(Node(id=5, parentid=2).save)
        Node.delete(5)


def test_an_expired_row_cuts_its_branch_off(each_backend):
    Node = declare(each_backend)
    Node.add(Node(id=key, parentid=key // 2 or None) for key in range(1, 8))
    Node.get(2).expire(timedelta(milliseconds=1))
    time.sleep(0.01)
    assert keys(Node.find(Node.id == 1).descendants(Node.parentid)) == [3, 6, 7]
    assert rlj_om.sql(BELOW.format(1), models=[Node]) == [(3,), (6,), (7,)]
    assert keys(Node.find(Node.id == 4).ancestors(Node.parentid)) == []


def test_each_tenant_has_its_own_tree(each_backend):
    Node = declare(each_backend)
    for size in (2, 4):
        with rlj_om.using(prefix=f"{each_backend.prefix}size{size}"):
            Node.add(Node(id=key, parentid=key - 1) for key in range(1, size + 1))
            assert Node.find(Node.id == 1).descendants(Node.parentid).count() == size - 1
            assert len(rlj_om.sql(BELOW.format(1), models=[Node])) == size - 1


def test_rows_that_another_library_wrote_are_part_of_the_tree(search_db):
    Node = declare(search_db)
    Node.add([Node(id=1), Node(id=3, parentid=2)])
    with search_db.client() as client:
        client.json().set(Node.make_primary_key(2), "$", {"id": 2, "parentid": 1, "kind": 0})
    assert keys(Node.find(Node.id == 1).descendants(Node.parentid)) == [2, 3]
    assert rlj_om.sql(ABOVE.format(3), models=[Node]) == [(1,), (2,)]


def test_hashes_with_generated_keys(db):
    class Comment(rlj_om.HashModel, index=True):
        parentid: str | None = Field(default=None, index=True)

        class Meta:
            global_key_prefix = db.base().Meta.global_key_prefix

    first = Comment().save()
    reply = Comment(parentid=Comment(parentid=first.pk).save().pk).save()
    assert Comment.find(Comment.pk == first.pk).descendants(Comment.parentid).count() == 2
    assert Comment.find(Comment.pk == reply.pk).ancestors(Comment.parentid).count() == 2


def test_mistakes(plain_db):
    base = plain_db.base()

    class Owner(base, index=True):
        id: int = Field(primary_key=True)

    class Page(base, index=True):
        id: int = Field(primary_key=True)
        parentid: int | None = Field(default=None, foreign_key="Page.id")
        ownerid: int = Field(foreign_key=Owner.id)
        title: str

    for field in (Page.id, Page.ownerid, Page.title, Owner.id, Page.parentid + 1, "nothing"):
        with pytest.raises(QueryError):
            Page.find().descendants(field)
    for fields in ((), (Page.parentid, Page.ownerid)):
        with pytest.raises(QueryError, match=r"The key of Page is \(id\)"):
            Page.find().descendants(fields)


def scattered_forest(Node):
    """Store three trees whose keys are mixed, and return the first one's root and the keys below it."""
    random = Random(3)
    trees = [[1], [2], [3]]
    parents = dict.fromkeys((1, 2, 3))
    for key in range(4, 400):
        tree = random.choice(trees)
        parents[key] = random.choice(tree)
        tree.append(key)
    Node.add(Node(id=key, parentid=parent, kind=key % 2) for key, parent in parents.items())
    return Node.find(Node.id == 1), trees[0][1:]


def test_each_row_is_read_once_and_a_transaction_costs_no_more(each_backend):
    Node = declare(each_backend)
    root, expected = scattered_forest(Node)
    below = root.descendants(Node.parentid)
    children = Node.find(Node.parentid << expected)
    for block in (nullcontext, rlj_om.transaction):
        for read, answer in (
            (lambda: keys(below), expected),
            (below.count, len(expected)),
            (below.sort_by("id").select(Node.id).all, [(key,) for key in expected]),
            (lambda: keys(below.where(Node.kind == 1).limit(3)), [key for key in expected if key % 2][:3]),
        ):
            with rlj_om.trace() as calls, block():
                assert read() == answer
            assert sum(call.rows_read for call in calls) == 1 + len(expected)
            assert calls[0].round_trips <= 3
        with rlj_om.trace() as calls, block():
            found = children.all()
        assert sum(call.rows_read for call in calls) == len(found)  # and none whose parent lies between those


def test_a_commit_rechecks_the_levels_that_the_script_went_on_to(each_backend):
    Node = declare(each_backend)
    root, expected = scattered_forest(Node)
    last = expected[-1]
    below, above = root.descendants(Node.parentid), Node.find(Node.id == last).ancestors(Node.parentid)
    for query, change in (
        (below, Node(id=500, parentid=last).save),
        (below, lambda: Node.get(last).update(copied_from=1)),  # which is neither a link nor a key
        (above, lambda: Node.get(1).update(copied_from=1)),
        (above, lambda: Node.get(1).update(parentid=2)),
        (below, lambda: Node.delete(last)),
    ):
        with pytest.raises(ConflictError), rlj_om.transaction():
            query.all()
            elsewhere(change)
            Node(id=600).save()
    with rlj_om.trace() as calls, rlj_om.transaction():
        below.all()
        elsewhere(Node(id=501, parentid=3).save)
        Node(id=600).save()
    assert calls[-1].rows_read == 0


def test_a_transaction_moves_changes_and_deletes_branches(any_db):
    Node = declare(any_db)
    Node.add(Node(id=key, parentid=key // 2 or None) for key in range(1, 16))
    below = Node.find(Node.id == 2).descendants(Node.parentid)
    with pytest.raises(InterruptedError), rlj_om.transaction():
        Node.get(4).update(parentid=3)
        Node.get(7).update(parentid=10)
        Node.get(14).update(kind=5)
        Node.delete(11)
        assert [(row.id, row.kind) for row in below.sort_by("id")] == [(5, 0), (7, 0), (10, 0), (14, 5), (15, 0)]
        assert keys(Node.find(Node.id == 15).ancestors(Node.parentid)) == [1, 2, 5, 7, 10]
        assert rlj_om.sql(BELOW.format(2), models=[Node]) == [(5,), (7,), (10,), (14,), (15,)]
        raise InterruptedError  # since a commit cannot span a cluster's partitions


def test_scattered_keys_are_looked_up_over_several_pages(each_backend, monkeypatch):
    Node = declare(each_backend)
    Node.add(Node(id=key, parentid=key % 100 - 20) for key in range(1, 401))
    monkeypatch.setattr("rlj_om.read.lookup.BUDGET", 10)
    for wanted in (range(0, 80, 7), range(0, 80, 2), range(-20, 80, 7)):
        with rlj_om.trace() as calls:
            found = keys(Node.find(Node.parentid << list(wanted)))
        assert found == [key for key in range(1, 401) if key % 100 - 20 in wanted]
        assert calls[0].round_trips > 2
        assert calls[0].rows_read == len(found) or wanted[0] < 0


def test_a_list_is_found_by_any_of_its_numbers_among_scattered_keys(each_backend):
    class Post(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        tags: list[int] = Field(index=True)

    Post.add(Post(id=key, tags=[key, key + 5]) for key in range(1, 70))
    wanted = list(range(10, 70, 10))
    assert keys(Post.find(Post.tags << wanted)) == sorted(key - back for key in wanted for back in (0, 5))
