"""A statement of several parts answers as of its first instant, while a few rows keep changing between its scripts."""

import random
import sqlite3
import threading
from contextlib import closing

import pytest

import rlj_om
from rlj_om import Field, Rollup
from rlj_om.read.snapshot import Snapshot

PARTS = [
    "select count(*) from parcel",
    "select count(*) from parcel where kilos > 3",
    "select count(*) from parcel where state in ('a', 'z')",
    "select count(*) from parcel where state = 'a' and kilos = 3",
    "select count(*) from parcel where depotid = 1 and state = 'b'",
    "select max(kilos) from parcel",
    "select min(kilos) from parcel where state = 'a'",
    "select sum(kilos) from parcel",
    "select sum(kilos) from parcel where depotid = 2",
    "select sum(n * n) from (select count(*) n from parcel group by state)",
    "select sum(n * n) from (select sum(kilos) n from parcel group by depotid)",
    "select sum(n * n) from (select count(p.id) n from depot d left join parcel p on depotid = d.id group by d.id)",
    "select count(*) from (select distinct state from parcel)",
    "select distinct state from parcel order by state desc limit 1",
    "select id from parcel order by kilos desc, id limit 1 offset 3",
    "select id from parcel where state = 'a' order by kilos, id limit 1 offset 9",
    "select exists(select 1 from parcel where state = 'z')",
    "select count(*) from depot where exists(select 1 from parcel where depotid = depot.id and kilos > 8)",
    "select sum((select max(kilos) from parcel where depotid = depot.id)) from depot",
    "select sum((select count(*) from parcel where kilos > depot.id)) from depot",
]
HOT_KEYS = range(3)


@pytest.mark.parametrize("is_exclusive", [True, False])
def test_drawn_parts(each_backend, monkeypatch, is_exclusive):
    Base, chance, send = each_backend.base(), random.Random(1), Snapshot.send

    class Depot(Base):
        id: int = Field(primary_key=True)

    class Parcel(Base):
        id: int = Field(primary_key=True)
        depotid: int = Field(foreign_key=Depot.id)
        state: str = Field(index=True)
        kilos: int = Field(index=True)

        class Meta:
            exclusive = is_exclusive
            indexes = [("depotid", "kilos"), ("state", "kilos")]
            rollups = [Rollup(by="depotid", sum="kilos")]

    def save(key):
        """Only the hot rows can have the state z, or the least or greatest weight."""
        states, weights = ("abcz", range(-2, 12)) if key in HOT_KEYS else ("aaabbbc", range(9))
        row = {"depotid": chance.randrange(5), "state": chance.choice(states), "kilos": chance.choice(weights)}
        Parcel(id=key, **row).save()
        oracle.execute("replace into parcel values (?, ?, ?, ?)", (key, *row.values()))

    def change_hot_rows():
        for key in chance.choices(HOT_KEYS, k=chance.choice([0, 1, 1, 2])):
            if chance.random() < 0.25:
                Parcel.delete(key)
                oracle.execute("delete from parcel where id = ?", [key])
            else:
                save(key)

    def write_then_send(self, *arguments, **options):
        if self.positions and threading.current_thread() is reader:  # the first script has fixed the instant
            (writer := threading.Thread(target=change_hot_rows)).start()
            writer.join()
        return send(self, *arguments, **options)

    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as oracle:
        oracle.execute("create table depot (id integer primary key)")
        oracle.execute("create table parcel (id integer primary key, depotid, state, kilos)")
        oracle.executemany("insert into depot values (?)", zip(range(6)))
        Depot.add([Depot(id=key) for key in range(6)])
        for key in range(150):
            save(key)
        reader = threading.current_thread()
        monkeypatch.setattr(Snapshot, "send", write_then_send)
        for _ in range(40):
            statement = "select " + ", ".join(f"({part})" for part in chance.sample(PARTS, 5))
            expected = oracle.execute(statement).fetchall()
            assert rlj_om.sql(statement, models=[Depot, Parcel]) == expected, statement
        assert oracle.total_changes > 250
