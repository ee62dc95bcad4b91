"""Random writes give the rows and the refusals that SQLite gives under the same constraints.

`make faults` gives it a long run.
"""

import os
import sqlite3
from functools import partial

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import rlj_om
from rlj_om import ConflictError, DeletedError, Field, ForeignKeyError, NotFoundError, RljError, UniqueError

SCHEMA = """
pragma foreign_keys = on;
create table Team (id integer primary key, hits, name,
    captainid references Player on delete set null deferrable initially deferred);
create table Player (id integer primary key, hits, number,
    teamid references Team on delete cascade deferrable initially deferred,
    mentorid references Player on delete cascade deferrable initially deferred);
create table Goal (id integer primary key, hits, minute,
    scorerid references Player on delete cascade deferrable initially deferred,
    assistid references Player deferrable initially deferred);
"""
# SQLite cannot defer these, so they are made afresh over each end state.
UNIQUE = ("Team (name)", "Player (teamid, number)", "Goal (minute)")

ids = st.integers(1, 5)
references = st.none() | ids
FIELDS = {
    "Team": {"hits": ids, "name": st.sampled_from([None, "", "a", "A", "a ", "a|b"]), "captainid": references},
    "Player": {"hits": ids, "number": st.none() | st.integers(1, 3), "teamid": references, "mentorid": references},
    "Goal": {"hits": ids, "minute": references, "scorerid": references, "assistid": references},
}
COUNTERS = {"Team": ["hits"], "Player": ["hits", "number", "teamid"], "Goal": ["hits", "minute"]}


LONG = os.environ.get("RLJ_FAULTS") == "long"
CHECK_EVERY = 1 if LONG else 6  # steps. check() takes longer than all else


def for_a_table(parts):
    return st.one_of([st.tuples(st.just(table), *parts(table)) for table in FIELDS])


def assignments(table):
    """Values by field. A tuple holds what to add to the field."""
    given = st.sampled_from(list(FIELDS[table])).flatmap(lambda name: st.tuples(st.just(name), FIELDS[table][name]))
    computed = st.tuples(st.sampled_from(COUNTERS[table]), st.sampled_from([(1,), (-1,)]))
    return st.lists(given | computed, min_size=1, max_size=2).map(dict)


def whole_row(table):
    return st.fixed_dictionaries({"id": ids, **FIELDS[table]})


def conditions(table):
    return st.tuples(st.sampled_from(["id", *COUNTERS[table]]), st.sampled_from(["=", ">=", "!="]), ids)


saves = for_a_table(lambda t: [st.just("save"), whole_row(t), st.sampled_from(["", "", "", "nx", "xx"])])
updates = for_a_table(lambda t: [st.just("update"), ids, assignments(t)])
deletes = for_a_table(lambda t: [st.just("delete"), ids])


def declare(base):
    class Team(base, index=True):
        id: int = Field(primary_key=True)
        hits: int = 0
        name: str | None = Field(default=None, unique=True)
        captainid: int | None = Field(default=None, foreign_key="Player.id", on_delete="set_null")

    class Player(base, index=True):
        id: int = Field(primary_key=True)
        hits: int = Field(default=0, index=True)
        number: int | None = None
        teamid: int | None = Field(default=None, foreign_key="Team.id", on_delete="cascade")
        mentorid: int | None = Field(default=None, foreign_key="Player.id", on_delete="cascade")

        class Meta:
            unique_together = [("teamid", "number")]

    class Goal(base, index=True):
        id: int = Field(primary_key=True)
        hits: int = 0
        minute: int | None = Field(default=None, unique=True)
        scorerid: int | None = Field(default=None, foreign_key="Player.id", on_delete="cascade")
        assistid: int | None = Field(default=None, foreign_key="Player.id")

    return {"Team": Team, "Player": Player, "Goal": Goal}


class Oracle:
    def __init__(self):
        self.sql = sqlite3.connect(":memory:", isolation_level=None)
        self.sql.row_factory = lambda cursor, row: {c[0]: v for c, v in zip(cursor.description, row, strict=True)}
        self.sql.executescript(SCHEMA)

    def rows(self, table, where="1"):
        return self.sql.execute(f"select * from {table} where {where} order by id").fetchall()

    def row(self, table, key):
        return next(iter(self.rows(table, f"id = {key}")), None)

    def save(self, table, row, mode=""):
        if mode == ("nx" if self.row(table, row["id"]) else "xx"):
            return False
        names, marks = ", ".join(row), ", ".join("?" * len(row))
        upsert = f"insert into {table} ({names}) values ({marks}) on conflict do update set ({names}) = ({marks})"
        self.sql.execute(upsert, [*row.values()] * 2)
        return True

    def update_where(self, table, where, fields):
        sets = ", ".join(f"{k} = {k} + ?" if isinstance(v, tuple) else f"{k} = ?" for k, v in fields.items())
        values = [v[0] if isinstance(v, tuple) else v for v in fields.values()]
        return self.sql.execute(f"update {table} set {sets} where {where}", values).rowcount

    def update(self, table, key, fields):
        if not self.update_where(table, f"id = {key}", fields):
            raise NotFoundError

    def delete_where(self, table, where):
        keys = [(row["id"],) for row in self.rows(table, where)]
        self.sql.executemany(f"delete from {table} where id = ?", keys)
        return len(keys)

    def delete(self, table, key):
        return self.delete_where(table, f"id = {key}")

    def atomically(self, work):
        """The result, and the errors that the write deserves. With any, it is rolled back."""
        self.sql.execute("begin")
        try:
            result = work()
        except RljError as error:
            result, refusals = None, {type(error)}
        else:
            refusals = {ForeignKeyError for _ in self.sql.execute("pragma foreign_key_check")}
            for columns in UNIQUE:
                try:
                    self.sql.execute(f"create unique index trial on {columns}")
                    self.sql.execute("drop index trial")
                except sqlite3.IntegrityError:
                    refusals.add(UniqueError)
        self.sql.execute("rollback" if refusals else "commit")
        return result, refusals


class Writes(RuleBasedStateMachine):
    def __init__(self, db, outcomes):
        super().__init__()
        self.models, self.oracle, self.outcomes = declare(db.base()), Oracle(), outcomes
        self.steps = 0
        self.held = {}  # by table and key: a model, and the row as that model last saw it

    def teardown(self):
        self.oracle.sql.close()

    def agree(self, ours, theirs):
        """Whether the write went through."""
        expected, refusals = self.oracle.atomically(theirs)
        try:
            result = ours()
        except RljError as error:
            assert type(error) in refusals, error
            self.outcomes.add(type(error))
            return False
        assert (result, refusals) == (expected, set())
        return True

    def fields(self, table, fields):
        return {k: getattr(self.models[table], k) + v[0] if isinstance(v, tuple) else v for k, v in fields.items()}

    def call(self, table, verb, *args, tx=None):
        model = self.models[table]
        if verb == "save":
            row, options = model(**args[0]), {args[1]: True} if args[1] else {}
            return tx.save(row, **options) if tx else row.save(**options) is not None
        if verb == "update":
            row, fields = model(id=args[0]), self.fields(table, args[1])
            return tx.update(row, **fields) if tx else row.update(**fields)
        return tx.delete(model, args[0]) if tx else model.delete(args[0])

    def replay(self, table, verb, *args):
        return getattr(self.oracle, verb)(table, *args)

    def replay_in_transaction(self, table, verb, *args):
        if self.replay(table, verb, *args) is False:  # a failed condition stops it
            raise UniqueError if args[1] == "nx" else NotFoundError

    def query(self, table, condition):
        name, operator, value = condition
        column = getattr(self.models[table], name)
        ours = {"=": column == value, ">=": column >= value, "!=": column != value}[operator]
        return self.models[table].find(ours), f"{name} {operator} {value}"

    @initialize(links=st.randoms(use_true_random=True))
    def fill(self, links):
        link = partial(links.choice, [None, 1, 2, 3, 4])
        rows = []
        for key in range(1, 5):
            own = {"id": key, "hits": key}
            rows += [
                ("Team", {**own, "name": [None, "a", "", None][key - 1], "captainid": link()}),
                ("Player", {**own, "number": key, "teamid": link(), "mentorid": link()}),
                ("Goal", {**own, "minute": key, "scorerid": link(), "assistid": links.choice([None, link()])}),
            ]
        self.transaction([(table, "save", row, "") for table, row in rows])
        self.read()

    @rule(write=saves)
    def save(self, write):
        self.agree(partial(self.call, *write), partial(self.replay, *write))

    @rule(write=updates | deletes)
    def update_or_delete(self, write):
        self.save(write)

    @rule(writes=st.lists(st.one_of(saves, saves, updates, deletes), min_size=2, max_size=6))
    def transaction(self, writes):
        def ours():
            with rlj_om.transaction() as tx:
                for write in writes:
                    self.call(*write, tx=tx)

        def theirs():
            for write in writes:
                self.replay_in_transaction(*write)

        self.agree(ours, theirs)

    @rule(write=for_a_table(lambda t: [st.lists(whole_row(t), min_size=1, max_size=4)]))
    def add(self, write):
        table, rows = write
        model = self.models[table]
        self.agree(
            lambda: len(model.add([model(**row) for row in rows])),
            lambda: sum(self.oracle.save(table, row) for row in rows),
        )

    @rule(write=for_a_table(lambda t: [conditions(t), st.none() | assignments(t)]), atomic=st.booleans())
    def by_query(self, write, atomic):
        table, condition, fields = write
        query, where = self.query(table, condition)
        if fields:
            ours = partial(query.update, atomic, **self.fields(table, fields))
            self.agree(ours, partial(self.oracle.update_where, table, where, fields))
        else:
            self.agree(partial(query.delete, atomic), partial(self.oracle.delete_where, table, where))

    @rule()
    def read(self):
        for table, model in self.models.items():
            self.held |= {(table, row.id): (row, row.model_dump()) for row in model.find()}

    @rule(write=updates, whole=st.booleans())
    def write_a_row_read_earlier(self, write, whole):
        table, _, key, fields = write
        if (table, key) not in self.held:
            return
        original, seen = self.held[table, key]
        row = original.model_copy()
        given = {name: value for name, value in fields.items() if not isinstance(value, tuple)}

        def ours():
            if whole:
                vars(row).update(given)
                row.save()
            else:
                row.update(**self.fields(table, fields))

        def theirs():
            current = self.oracle.row(table, key)
            if current is None:
                raise DeletedError
            if any(current[name] != seen[name] for name in (seen if whole else given)):
                raise ConflictError
            if whole:
                self.oracle.save(table, seen | given)
            else:
                self.oracle.update(table, key, fields)

        if self.agree(ours, theirs):
            stored = self.oracle.row(table, key)
            seen = seen | {name: stored[name] for name in fields}
            assert row.model_dump() == seen
            self.held[table, key] = (row, seen)

    @invariant()
    def same_rows_and_sound_indexes(self):
        for table, model in self.models.items():
            assert model.find().sort_by("id").values().all() == self.oracle.rows(table)
        self.steps += 1
        if self.steps % CHECK_EVERY == 0:
            assert rlj_om.check(*self.models.values()) == []


def test_random_writes_agree_with_sqlite(each_backend):
    outcomes = set()
    examples = 150 if LONG else 12
    run_state_machine_as_test(
        lambda: Writes(each_backend, outcomes),
        settings=settings(max_examples=examples, stateful_step_count=30, phases=[Phase.generate]),
    )
    assert outcomes >= {ForeignKeyError, UniqueError, ConflictError, DeletedError}
