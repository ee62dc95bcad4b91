"""Large cascades: in short steps, children first, and atomically beside a writer. SQLite says what must remain."""

import contextvars
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest

import rlj_om
from rlj_om import Field, ForeignKeyError, exists
from rlj_om.write import batches, cascades, limits
from tests.support.lookup_tables import id_set, model

SCHEMA = """
pragma foreign_keys = on;
create table Project (id integer primary key);
create table Task (id integer primary key, project references Project on delete cascade,
                   parent references Task on delete cascade);
create table Note (id integer primary key, task references Task on delete cascade, answers references Note);
create table Link (id integer primary key, task references Task on delete set null);
"""


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(batches, "BATCH", 5)


def refers_to(name, on_delete):
    return (int | None, Field(default=None, foreign_key=f"{name}.id", on_delete=on_delete))


def tables(db):
    Base = db.base()
    return (
        model(db, Base, "Project", meta={}),
        model(db, Base, "Task", meta={}, project=refers_to("Project", "cascade"), parent=refers_to("Task", "cascade")),
        model(db, Base, "Note", meta={}, task=refers_to("Task", "cascade"), answers=refers_to("Note", "restrict")),
        model(db, Base, "Link", meta={}, task=refers_to("Task", "set_null")),
    )


def two_projects(db, tasks=12):
    """Project 0 has the tasks, each with two notes."""
    Project, Task, Note, Link = tables(db)
    Project.add([Project(id=0), Project(id=1)])
    Task.add([Task(id=n, project=0) for n in range(tasks)])
    Note.add([Note(id=n, task=n // 2) for n in range(2 * tasks)])
    return Project, Task, Note, Link


def after_first(monkeypatch, owner, name, action):
    """Has another caller act once the first call of an operation has ended."""
    operation, pending = getattr(owner, name), [action]

    def watched(*arguments):
        result = yield from operation(*arguments)
        while pending:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(contextvars.copy_context().run, pending.pop()).result()
        return result

    monkeypatch.setattr(owner, name, watched)


@pytest.mark.parametrize("seed", range(6))
def test_the_steps_leave_what_one_delete_would(db, seed):
    chance, models, oracle = random.Random(seed), tables(db), sqlite3.connect(":memory:")
    oracle.executescript(SCHEMA)
    tasks = [(n, chance.choice([0, 0, 1, None]), chance.choice([None, chance.randrange(n + 1)])) for n in range(20)]
    tasks[0], tasks[1] = (0, 0, 1), (1, None, 0)  # a cycle
    notes = [(n, n // 2, n - 1 if n % 2 else None) for n in range(40)]
    notes += [(40, None, chance.randrange(40))] if seed % 2 else []  # it may forbid the whole delete
    links = [(n, chance.randrange(20)) for n in range(10)]
    with rlj_om.transaction():
        for each, rows in zip(models, ([(0,), (1,)], tasks, notes, links), strict=True):
            fields = [name for name in each.model_fields if name != "pk"]
            each.add([each(**dict(zip(fields, row, strict=True))) for row in rows])
            oracle.execute(f"insert into {each.__name__} values {', '.join(map(values_in_sql, rows))}")
    query = models[0].find(models[0].id == 0)
    try:
        oracle.execute("delete from Project where id = 0")
    except sqlite3.IntegrityError:
        with pytest.raises(ForeignKeyError, match="such as Note 40"):
            query.delete(use_transaction=False)
    else:
        assert query.delete(use_transaction=False) == 1
    for each in models:
        stored = [tuple(row.model_dump().values()) for row in each.find().sort_by("id")]
        assert stored == oracle.execute(f"select * from {each.__name__} order by id").fetchall()
    assert rlj_om.check(*models) == []


def values_in_sql(row):
    return f"({', '.join('null' if value is None else str(value) for value in row)})"


def test_steps_go_past_the_limit_of_one_write_though_the_parent_ceases_to_match(db, monkeypatch):
    Project, Task, Note, _ = two_projects(db)
    monkeypatch.setattr(limits, "MOST_ROWS", 8)
    with pytest.raises(rlj_om.LimitError):
        Project.delete(0)
    assert Project.find(exists(Task)).delete(use_transaction=False) == 1
    assert (id_set(Project.find()), Task.find().count(), Note.find().count()) == ([1], 0, 0)


def test_a_row_that_is_moved_away_between_steps_keeps_its_children(each_backend, monkeypatch):
    Project, Task, Note, _ = two_projects(each_backend)
    spared = []

    def move_and_add():
        spared.append(next(n for n in range(12) if Note.find(Note.task == n).count() == 2))
        Task.get(spared[0]).update(project=1)
        Task(id=50, project=0).save()

    after_first(monkeypatch, batches, "write_many_rows", move_and_add)
    assert Project.find(Project.id == 0).delete(use_transaction=False) == 1
    assert (id_set(Task.find()), [note.task for note in Note.find()]) == (spared, spared * 2)
    assert rlj_om.check(Project, Task, Note) == []


def test_partitioned_tables_cascade_in_steps(db):
    Base = db.base()
    Project = model(db, Base, "Project")
    meta = {"partitions": db.partitions, "partition_by": "project"}
    Task = model(db, Base, "Task", meta=meta, project=(int, Field(foreign_key=Project.id, on_delete="cascade")))
    Project.add([Project(id=n) for n in range(4)])
    Task.add([Task(id=n, project=n % 4) for n in range(48)])
    assert Project.find(Project.id > 0).delete(use_transaction=False) == 3
    assert (id_set(Task.find()), rlj_om.check(Project, Task)) == (list(range(0, 48, 4)), [])


def test_an_atomic_cascade_takes_a_row_that_was_added_after_it_had_looked(each_backend, monkeypatch):
    Project, Task, Note, _ = two_projects(each_backend, tasks=210)
    after_first(monkeypatch, cascades, "explore", lambda: Note(id=1000, task=7).save())
    Project.delete(0)
    assert (Task.find().count(), Note.find().count()) == (0, 0)


def test_each_step_calls_on_write_for_its_rows(db):
    Base, deleted = db.base(), []
    Project = model(db, Base, "Project", meta={})
    Task = model(db, Base, "Task", meta={}, project=refers_to("Project", "cascade"))

    class Note(Base, index=True):
        id: int = Field(primary_key=True)
        task: int = Field(foreign_key=Task.id, on_delete="cascade")

        def on_write(self, change):
            if change.new is None:
                deleted.append(self.id)

    Project(id=0).save()
    Task.add([Task(id=n, project=0) for n in range(6)])
    Note.add([Note(id=n, task=n // 2) for n in range(12)])
    assert Project.find().delete(use_transaction=False) == 1
    assert (sorted(deleted), Task.find().count(), Note.find().count()) == (list(range(12)), 0, 0)


def test_steps_follow_a_composite_key_to_hashes_in_one_tenant(db):
    Base = db.base()

    class Seat(Base, index=True):
        row: str
        number: int

        class Meta:
            composite_key = ("row", "number")

    class Ticket(rlj_om.HashModel, index=True):
        id: int = Field(primary_key=True)
        row: str
        number: int

        class Meta:
            global_key_prefix = db.prefix
            foreign_keys = [rlj_om.ForeignKey("row", "number", to=Seat, on_delete="cascade")]

    for tenant in ("kept", "emptied"):
        with rlj_om.using(prefix=tenant):
            Seat.add([Seat(row="A:1", number=n) for n in range(2)])
            Ticket.add([Ticket(id=n, row="A:1", number=n % 2) for n in range(24)])
    with rlj_om.using(prefix="emptied"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MOST_ROWS", 8)
        assert Seat.find(Seat.number == 0).delete(use_transaction=False) == 1
        assert id_set(Ticket.find()) == list(range(1, 24, 2))
    with rlj_om.using(prefix="kept"):
        assert Ticket.find().count() == 24
