"""A page whose order begins with a join's key, or with a field that has a list of values, stops when it is full."""

import random
import sqlite3
from contextlib import closing

import rlj_om
from rlj_om import Field, desc

DRAWN_QUERIES = 20


def declare(db):
    Base = db.base()

    class Doc(Base):
        id: int = Field(primary_key=True)
        project: int = Field(index=True)

    class Line(Base):
        docid: int = Field(foreign_key=Doc.id) if db.partitions == 1 else Field(index=True)
        pos: int
        state: int

        class Meta:
            composite_key = ("docid", "pos")
            indexes = [("docid", "state", "pos")]
            partitions = db.partitions

    class Note(Base):
        id: int = Field(primary_key=True)
        docid: int | None = Field(sortable=True)
        pos: int | None
        state: int

        class Meta:
            indexes = [("docid", "pos"), ("state", "-docid", "pos")]
            partitions = db.partitions

    return Doc, Line, Note


def draw_query(draw, Doc, Child):
    """Return a sorted query of the children of some documents, and SQL that selects the same children's keys."""
    project, listed = draw.randrange(3), draw.choices(range(-3, 30), k=draw.choice([1, 2, 5, 25]))
    docs, on = Doc.find(Doc.project == project), Doc.id == Child.docid
    query, tables, test = draw.choice(
        [
            (Child.find().join(Doc, on).where(Doc.project == project), "join doc d on d.id = docid", "project = {}"),
            (Child.find().join(Doc, on).where(Doc.project != project), "join doc d on d.id = docid", "project != {}"),
            (Child.find(Child.docid << docs.select(Doc.id)), "", "docid in (select id from doc where project = {})"),
            (Child.find(Child.docid << listed), "", f"docid in ({', '.join(map(str, listed))})"),
        ]
    )
    tests = [test.format(project)]
    further = {"state = 1": Child.state == 1, "state in (0, 2)": Child.state << [0, 2], "pos > 3": Child.pos > 3}
    further |= {"pos != 2": Child.pos != 2, "docid > 4": Child.docid > 4}
    for text in draw.sample(list(further), draw.choice([0, 0, 1, 1, 2])):
        query, tests = query.where(further[text]), [*tests, text]
    columns = {"docid": Child.docid, "d.id": Doc.id, "pos": Child.pos, "state": Child.state}
    first = draw.choice(["docid", "d.id"]) if tables else "docid"
    names = draw.choice([[first], [first, "pos"], [first, "pos"], [first, "state", "pos"], ["state", first, "pos"]])
    descending = draw.choice([[], names, draw.sample(names, 1)])
    query = query.sort_by(*(desc(columns[name]) if name in descending else columns[name] for name in names))
    order = ", ".join(f"{name} desc" if name in descending else name for name in names)
    key = "c.id" if "id" in Child.model_fields else "docid, pos"
    return query, f"select {key} from {Child.__name__} c {tables} where {' and '.join(tests)} order by {order}, {key}"


def keys_of(results):
    children = [result[0] if isinstance(result, tuple) else result for result in results]
    return [(child.id,) if hasattr(child, "id") else (child.docid, child.pos) for child in children]


def test_pages_are_those_of_sqlite(any_db):
    Doc, Line, Note = declare(any_db)
    draw = random.Random(3)
    docs = [(number, draw.randrange(3)) for number in range(-2, 28)]
    lines = [(docid, pos, draw.randrange(3)) for docid, _ in docs for pos in range(draw.choice([0, 1, 5, 12, 70]))]
    places = [(draw.choice([docid] * 9 + [None]), draw.choice([None, *range(6)]), state) for docid, _, state in lines]
    notes = [(number, *place) for number, place in enumerate(draw.sample(places, len(places)))]
    with closing(sqlite3.connect(":memory:")) as oracle:
        for model, fields, rows in [
            (Doc, ["id", "project"], docs),
            (Line, ["docid", "pos", "state"], lines),
            (Note, ["id", "docid", "pos", "state"], notes),
        ]:
            model.add([model(**dict(zip(fields, row, strict=True))) for row in rows])
            oracle.execute(f"create table {model.__name__} ({', '.join(fields)})")
            oracle.executemany(f"insert into {model.__name__} values ({', '.join('?' * len(fields))})", rows)

        def check_drawn_query():
            query, statement = draw_query(draw, Doc, draw.choice([Line, Note]))
            expected, offset, limit = oracle.execute(statement).fetchall(), draw.choice([0, 7]), draw.choice([1, 4, 30])
            assert keys_of(query.offset(offset).limit(limit).all()) == expected[offset : offset + limit], statement
            page = query.paginate(limit)
            assert keys_of(page.items) == expected[:limit], statement
            if page.next:
                later = query.paginate(limit, page.next)
                assert keys_of(later.items) == expected[limit : 2 * limit], statement
                assert query.paginate(limit, later.previous).items == page.items, statement

        for _ in range(DRAWN_QUERIES):
            check_drawn_query()
        if any_db.partitions == 1:
            with rlj_om.transaction():
                Doc.find(Doc.id < 1).update(project=1)
                Line.find(Line.pos == 1).delete()
                Note.find(Note.pos == 2).update(docid=0)
                oracle.executescript(
                    "update doc set project = 1 where id < 1; delete from line where pos = 1;"
                    "update note set docid = 0 where pos = 2"
                )
                for _ in range(DRAWN_QUERIES // 5):
                    check_drawn_query()


def test_a_page_reads_few_rows(db):
    Doc, Line, _ = declare(db)
    own = range(20, 60)  # the documents at both ends are long, and of another project
    Doc.add([Doc(id=number, project=int(number in own)) for number in range(80)])
    sizes = {0: 600, 79: 600} | dict.fromkeys(own, 10)
    Line.add([Line(docid=docid, pos=pos, state=0) for docid, size in sizes.items() for pos in range(size)])
    in_order = [(docid, pos) for docid in own for pos in range(10)]
    for query, most_rows in [
        (Line.find().join(Doc).where(Doc.project == 1), 300),  # with the trial of another plan
        (Line.find(Line.docid << Doc.find(Doc.project == 1).select(Doc.id)), 70),
        (Line.find(Line.docid << list(own)), 30),
    ]:
        for order, expected in [(("docid", "pos"), in_order[:5]), (("-docid", "-pos"), in_order[:-6:-1])]:
            with rlj_om.trace() as calls:
                assert keys_of(query.sort_by(*order).limit(5).all()) == expected
            assert calls[-1].rows_read <= most_rows
