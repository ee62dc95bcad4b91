import datetime as dt
import sqlite3
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pytest

import rlj_om
from rlj_om import ForeignKeyError, UniqueError
from rlj_om.importer import import_database
from rlj_om.importer.survey import batches
from tests.support import chinook
from tests.support.sqlite_files import sqlite_file
from tests.support.terminal import Terminal

SHOP = """
create table client (id integer primary key, email text not null unique collate nocase, vip boolean default 0);
create table "order" (
    id integer primary key,
    client_id integer not null references CLIENT on delete cascade,
    total numeric(10, 2) not null,
    state text not null default 'new',
    placed datetime not null default current_timestamp
);
create index newest on "order" (state, placed desc);
insert into client values (1, 'a@example.com', 1), (7, 'b@example.com', null);
insert into "order" values (1, 7, 19.9, 'paid', '2026-03-04 15:30:00');
"""

SHOP_MODELS = '''"""Models written by `rlj import`. They are yours to edit."""

import datetime as dt
from decimal import Decimal

from rlj_om import Field, JsonModel, Rel, relation


class Base(JsonModel):
    class Meta:
        global_key_prefix = "PREFIX"
        exclusive = True  # remove this if another library is to write these tables too


class Client(Base, index=True):
    id: int = Field(default=None, primary_key=True, auto=True)
    email: str = Field(unique=True, case_sensitive=False)
    vip: bool | None = False

    orders: Rel[list["Order"]] = relation()

    class Meta:
        model_key_prefix = "Client"


class Order(Base, index=True):
    id: int = Field(default=None, primary_key=True, auto=True)
    client_id: int = Field(foreign_key="Client.id", on_delete="cascade")
    total: Decimal
    state: str = "new"
    placed: dt.datetime = Field(default_factory=lambda: dt.datetime.now(dt.UTC))

    client: Rel["Client"] = relation()

    class Meta:
        model_key_prefix = "Order"
        indexes = [("state", "-placed")]
'''


def test_the_models_read_well_and_keep_the_rules(imported, each_backend):
    result = imported(sqlite_file(SHOP))
    assert result.code == SHOP_MODELS.replace("PREFIX", each_backend.prefix)
    assert result.output.startswith("Imported 3 rows into 2 tables.")
    assert repr(result.rows("Order")) == repr([(1, 7, Decimal("19.90"), "paid", dt.datetime(2026, 3, 4, 15, 30))])

    Client, Order = result.models.Client, result.models.Order
    assert Client(email="c@example.com").save().id == 8
    with pytest.raises(UniqueError):
        Client(email="A@example.com").save()
    with pytest.raises(ForeignKeyError):
        Order(client_id=99, total=1).save()
    assert Order.find().include(Order.client).one().client.id == 7
    Client.delete(7)
    assert Order.find().count() == 0


def test_chinook_equals_its_file_row_for_row(imported):
    original, result = chinook.sqlite(), imported(chinook.file())
    assert result.output.splitlines()[1:] == []
    for model in chinook.MODELS:
        rows = [tuple(map(chinook.as_in_sqlite, row)) for row in result.rows(model.__name__)]
        assert rows == original.execute(f"select * from {model.__name__} order by 1, 2").fetchall()
    Playlist, Employee = result.models.Playlist, result.models.Employee
    assert len(Playlist.find(Playlist.PlaylistId == 12).include(Playlist.tracks).one().tracks) == 75
    assert Employee.find(Employee.EmployeeId == 2).include(Employee.reports_to).one().reports_to.EmployeeId == 1


def test_cycles_keep_their_foreign_keys(imported):
    result = imported(
        sqlite_file("""
        create table store (id int primary key, manager int not null references staff(id));
        create table staff (id int primary key, store int not null references store, up int not null references staff);
        insert into store values (1, 2);
        insert into staff values (1, 1, 2), (2, 1, 2);
        """)
    )
    Store, Staff = result.models.Store, result.models.Staff
    assert (result.rows("Store"), result.rows("Staff")) == ([(1, 2)], [(1, 1, 2), (2, 1, 2)])
    for orphan in (Store(id=2, manager=9), Staff(id=3, store=9, up=1), Staff(id=3, store=1, up=9)):
        with pytest.raises(ForeignKeyError):
            orphan.save()
    assert Store.find().include(Store.manager_row).one().manager_row.id == 2
    assert rlj_om.check(Store, Staff) == [] == rlj_om.migrate(Store, Staff)


def test_any_name_stays_text_and_sql_knows_it(imported):
    names = ["Unit Price", "class", "key", "_a__b", "1st", "date", "str", "pk", "model_config", "ﬁ", "fi", "", "Цена"]
    names += ["x\"); raise SystemExit('ran') #\n\\", "Unit_Price"]
    quoted = ['"' + name.replace('"', '""') + '"' for name in names]
    table = '"Order """"""\n Details\x1b[2J"'
    source = sqlite_file(f"""
        create table {table} ({" int, ".join(quoted)} int, check (1));
        insert into {table} values ({", ".join(map(str, range(len(names))))});
        create table "None" (id int primary key); create table Field (id int primary key references "None");
    """)
    result = imported(source)
    assert result.rows("OrderDetails2J") == [(*range(len(names)), 1)]
    assert "\x1b" not in result.output
    with closing(sqlite3.connect(source)) as original:
        for statement in (
            f"select {', '.join(name for name in quoted if name[2:])} from {table}",
            'select count(*) from "None" join Field using (id)',
        ):
            models = [result.models.OrderDetails2J, result.models.NoneRow, result.models.FieldRow]
            assert rlj_om.sql(statement, models=models) == original.execute(statement).fetchall()


def test_statements_give_what_they_gave_in_the_file(imported):
    source = sqlite_file("""
        create table log (line text, price numeric);
        insert into log (rowid, line, price) values (-1, 'a', 18), (0, 'a', 18), (7, 'b', 2.5);
        create table note (rowid integer primary key, nick text collate [nocase], name text, code text);
        create index by_name on note (name collate nocase);
        create unique index by_code on note (code collate nocase);
        insert into note values (1, 'Al', 'Al', 'Al'), (2, 'al', 'al', 'b');
        create table actor (id numeric primary key, age decimal(3, 0));
        create table role (id int primary key, actor int references actor) without rowid;
        create table pair (a, b, primary key (a, b)) without rowid;
        insert into actor values (3, 41); insert into role values (1, 3); insert into pair values (1, 2), ('x', 2);
    """)
    result = imported(source)
    assert [line.strip() for line in result.output.splitlines()[2:]] == [
        "note: the collation of the unique index by_code. That of its columns applies.",
        "pair (a, b): the primary key, since its values are not of one simple type. The key is rowid.",
        "pair (a, b): the unique rule, which needs a simple type.",
    ]
    models = [getattr(result.models, name) for name in ("Log", "Note", "Actor", "Role", "Pair")]
    with closing(sqlite3.connect(source)) as original:
        for statement in (
            "select count(*) from (select distinct * from log)",
            "select rowid, oid, _rowid_, line from log order by 1",
            "select '$' || price, typeof(price), price % 4, price like '18', round(price) || '' from log order by 1",
            "select p || '', max(p) || '' from (select price p from log) group by p order by 1",
            "select price || '', min(price) || '', round(price) || '' from log group by price order by 1",
            "select * from note where nick = 'AL' order by 1",
            "select count(distinct nick), count(distinct name), sum(code = 'al') from note",
            "select id / 2, age / 2, * from actor",
            "select * from pair order by a",
        ):
            assert repr(list(map(tuple, rlj_om.sql(statement, models=models)))) == repr(
                original.execute(statement).fetchall()
            ), statement
    assert result.models.Log(line="c").save().rowid == 8
    with pytest.raises(ForeignKeyError):
        result.models.Role(id=2, actor=4).save()


def test_large_rows_after_small_ones_come_a_few_at_a_time():
    rows = [(None,)] * 500 + [(bytes(1_000_000),)] * 50
    found = list(batches(iter(rows)))
    assert [row for batch in found for row in batch] == rows
    assert max(sum(blob is not None for (blob,) in batch) for batch in found) <= 5


def test_values_that_defy_their_declarations_are_kept_and_listed(imported):
    result = imported(
        sqlite_file("""
        create table odd (n integer, at datetime, day date, x real, b blob, t text, free, flag boolean);
        insert into odd values (1, '2026-03-04', '2026-03-04', 1.5, x'00ff', 'a', 1, 1);
        insert into odd values ('', 'last week', '2026-03-04T10:00:00Z', 9e999, 'é', cast(x'e9' as text), 2.5, 2);
        insert into odd select * from odd limit 1;
        """)
    )
    first = (1, "2026-03-04", dt.date(2026, 3, 4), 1.5, b"\0\xff", "a", 1, 1)
    second = ("", "last week", dt.datetime(2026, 3, 4, 10, tzinfo=dt.UTC), "inf", "é", b"\xe9", 2.5, 2)
    assert result.rows("Odd") == [(*first, 1), (*second, 2), (*first, 3)]
    listed = [line.strip().partition(":")[0] for line in result.output.splitlines()[2:]]
    retyped, respelt = ["odd.n", "odd.at", "odd.day", "odd.x", "odd.b", "odd.t", "odd.flag"], ["odd.day", "odd.x"]
    assert listed == retyped + respelt


def test_what_models_cannot_say_is_listed_and_costs_no_row(imported):
    result = imported(
        sqlite_file("""
        create table pair (a int, b text, code text unique, primary key (a, b)) without rowid;
        create table loose (name text primary key, at datetime unique, twice as (name || name));
        create table child (
            id int primary key, a int, b text, code text references pair(code), gone int references nowhere(id),
            up int references child on delete set default, lost int references child, size int default (1 + 1),
            foreign key (a, b) references pair
        );
        create unique index some on child (size) where size > 5;
        create view names as select name from loose;
        create trigger noted after insert on loose begin select 1; end;
        create virtual table words using fts5(text);
        insert into pair values (1, 'x,y', 'c');
        insert into loose values (null, '2026-03-04 10:00'), ('a', '2026-03-04T10:00:00');
        insert into child values (1, 1, 'x,y', 'c', 5, 1, 99, 2);
        """)
    )
    assert result.models.Pair.get((1, "x,y")).code == "c"
    assert (len(result.rows("Loose")), result.rows("Child")) == (2, [(1, 1, "x,y", "c", 5, 1, 99, 2)])
    assert sorted(result.output.splitlines()[2:]) == [
        "  The trigger noted.",
        "  The view names.",
        "  The virtual table words, with its rows.",
        "  child.code: the foreign key to pair, since it does not refer to that model's key.",
        "  child.gone: the foreign key to nowhere, since there is no such table.",
        "  child.lost: the foreign key to child, since 1 of its rows would have no parent.",
        "  child.size: its default, 1 + 1.",
        "  child.up: ON DELETE SET DEFAULT. Such a delete is refused.",
        "  child: the unique index some, which has a condition or an expression.",
        "  loose.at: the exact form of 2 of its values. '2026-03-04 10:00' is now '2026-03-04 10:00:00'.",
        "  loose.at: the unique rule, since some of its values are equal in Python.",
        "  loose.name: the primary key, since some rows have NULL there. The key is rowid.",
        "  loose.twice: the expression that generates it. Its values are copied.",
    ]


def test_plain_days_blobs_and_infinity_leave_their_columns_other_values_alone(imported):
    source = sqlite_file("""
        create table parcel (id integer primary key, sent datetime, due timestamp, mixed datetime, v, x real);
        create index by_day on parcel (sent);
        create table shift (start datetime primary key); insert into shift values ('2025-05-01'), ('2025-05-01 08:00');
        insert into parcel values (1, '2025-05-01', '2025-05-08', '2025-05-01', 10, 2.5),
            (2, '2025-05-02', '2025-05-20', '2025-05-02 00:00:00', 'on', 10), (3, null, null, null, x'6f6e', 9e999);
    """)
    result = imported(source)
    assert result.values("Parcel", "sent") == [dt.date(2025, 5, 1), dt.date(2025, 5, 2), None]
    assert result.rows("Shift") == [("2025-05-01",), ("2025-05-01 08:00",)]
    assert result.values("Parcel", "v") == [10, "on", b"on"]
    with closing(sqlite3.connect(source)) as original:
        for condition in (
            "due = date(sent, '+7 days')",
            "due > date(sent, '+7 days')",
            "mixed = date(mixed)",
            "mixed = sent",
            "v = 'on' or v = 10",
            "v = x'6f6e'",
            "typeof(v) = 'blob'",
            "x > 3",
        ):
            statement = f"select id from parcel where {condition} order by id"
            assert rlj_om.sql(statement, models=[result.models.Parcel]) == original.execute(statement).fetchall()
    assert rlj_om.check(result.models.Parcel) == []


def test_a_deleted_rows_automatic_key_is_not_given_out_again(imported):
    result = imported(
        sqlite_file("""
        create table some (id integer primary key autoincrement, up int references some);
        create table emptied (id integer primary key autoincrement);
        create table unused (id integer primary key autoincrement);
        insert into some values (1, 1), (3, 1); delete from some where id = 3;
        insert into emptied values (41); delete from emptied;
        """)
    )
    assert [getattr(result.models, name)().save().id for name in ("Some", "Emptied", "Unused")] == [4, 42, 1]
    assert result.notes == []


def test_link_tables_give_many_to_many_relations(imported):
    result = imported(
        sqlite_file("""
        create table post (id integer primary key); create table tag (id integer primary key);
        create table person (id integer primary key);
        create table post_tags (
            id integer primary key, post_id int references post, tag_id int references tag,
            added_by int references person, unique (post_id, tag_id)
        );
        create table likes (person_id int references person, post_id int references post);
        create table follows (fan_id int references person, idol_id int references person,
            primary key (fan_id, idol_id));
        create table vote (id integer primary key, person_id int references person, tag_id int references tag, score);
        insert into post values (1); insert into tag values (5), (6); insert into person values (1), (2);
        insert into post_tags values (1, 1, 6, 1); insert into likes values (2, 1); insert into follows values (1, 2);
        """)
    )
    Post, Tag, Person = result.models.Post, result.models.Tag, result.models.Person
    post = Post.find().include(Post.tags, Post.persons).one()
    assert ([tag.id for tag in post.tags], [person.id for person in post.persons]) == ([6], [2])
    people = Person.find().include(Person.idols, Person.fans).sort_by("id").all()
    assert [([p.id for p in one.idols], [p.id for p in one.fans]) for one in people] == [([2], []), ([], [1])]
    assert not hasattr(Person, "tags")
    Post(tags=[Tag.get(5)]).save()
    assert result.rows("PostTags") == [(1, 1, 6, 1), (2, 2, 5, None)]


def test_conflict_clauses_and_the_collations_of_keys_are_listed(imported):
    result = imported(
        sqlite_file("""
        create table a (k text, n int unique on conflict replace, primary key (k collate nocase));
        create table b (id integer primary key, k text references a on update cascade);
        """)
    )
    assert result.notes == [
        "a: its ON CONFLICT clauses. A write that breaks a rule is refused.",
        "a: the collation of the primary key. That of its columns applies.",
        "b.k: ON UPDATE CASCADE. A row's key does not change.",
    ]


def test_no_file_or_table_is_overwritten(imported, each_backend):
    result = imported(sqlite_file(SHOP))
    Path("mine.py").write_text("mine")
    assert "mine.py exists" in Terminal("none")("import", "source.db", "--write-models", "mine.py", code=1)
    assert Path("mine.py").read_text() == "mine"

    keys = each_backend.keys()
    other = sqlite_file("create table a (id int); create table client (id int); insert into a values (1);", "other.db")
    assert "--prefix" in imported(other, code=1)
    assert each_backend.keys() == keys
    assert len(result.rows("Client")) == 2


def test_an_interrupted_import_leaves_nothing(imported, each_backend):
    def interrupt(what, *_):
        if what == "Copying order":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        import_database(sqlite_file(SHOP), "new.py", prefix=each_backend.prefix, progress=interrupt)
    assert not Path("new.py").exists()
    assert imported("source.db").output.startswith("Imported 3 rows")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "There is no file"),
        (b"id,name\n1,a\n" * 20, "not a database"),
        (SHOP.encode(), "sqlite3 new.db < dump.sql"),
        (b"", "has no tables: the file is empty"),
    ],
    ids=["missing", "csv", "sql", "empty"],
)
def test_a_source_that_is_no_database_is_refused(imported, content, cause):
    if content is not None:
        Path("what?.db").write_bytes(content)
    assert cause in imported("what?.db", code=1)


def test_foreign_keys_of_several_columns_are_kept(imported):
    result = imported(
        sqlite_file("""
        create table seat (line text, number int, primary key (line, number));
        create table move (
            id int primary key, a text, b int, c int, d text, e text, f int,
            foreign key (a, b) references seat on delete cascade,
            foreign key (c, d) references seat (number, line) on delete set null,
            foreign key (e, f) references seat
        );
        create table step (
            moveid int references move on delete cascade, number int, before int, primary key (moveid, number),
            foreign key (moveid, before) references step
        );
        insert into seat values ('a', 1), ('b', 2);
        insert into move values (1, 'a', 1, 2, 'b', 'z', 9), (2, 'b', 2, 1, 'a', null, null),
            (3, 'z', null, 1, 'a', 'a', 1);
        insert into step values (2, 1, 2), (2, 2, null);
        """)
    )
    Seat, Move, Step = result.models.Seat, result.models.Move, result.models.Step
    assert result.notes == ["move (e, f): the foreign key to seat, since 1 of its rows would have no parent."]
    assert [step.step and step.step.pk for step in Step.find().sort_by("pk").include(Step.step)] == [(2, 2), None]
    assert sorted(Move.find().join(Move.seat).select(Move.id, Seat.number)) == [(1, 1), (2, 2)]
    Seat.delete(("a", 1))
    assert [row[:5] for row in result.rows("Move")] == [(2, "b", 2, None, None), (3, "z", None, None, None)]
