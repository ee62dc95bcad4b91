"""Which changes by other writers are conflicts, and which are not."""

import threading
import time
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import redis_om

import rlj_om
from rlj_om import ConflictError, Field, QueryError, exists, func, transaction
from rlj_om.transactions import checks, commit, footprints
from rlj_om.transactions.commit import Commit
from rlj_om.transactions.session import Session
from tests.support import servers
from tests.support.accounts import balances, declare, elsewhere
from tests.support.databases import Database


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """A large read is rechecked through the change log."""
    if request.param == "large":
        monkeypatch.setattr(footprints, "MOST_ROWS", 0)


def reads(Account, Card):
    """Each with a change that alters its answer, and one that does not."""
    ann = Account.find(Account.owner == "ann")
    return [
        (lambda: Account.get_many([3]), Account(id=3), Account(id=4)),
        (ann.count, Account(id=5, owner="ann"), Account(id=1, owner="ann", balance=10, note="counted as before")),
        (ann.all, Account(id=5, owner="eve"), Account(id=6, owner="eve")),
        (Account.find(Account.note == "x").exists, Account(id=7, note="x"), Account(id=8, note="y")),
        (Account.find().sort_by("-balance").first, Account(id=0, balance=20), Account(id=9, balance=19)),
        (ann.select(func.sum(Account.balance)).all, Account(id=1, owner="ann"), Account(id=2, balance=21)),
        (ann.include(Account.cards).all, Card(id=1, accountid=1), Card(id=2, accountid=2)),
        (Account.find(~exists(Card)).count, Card(id=3, accountid=3), Card(id=4, accountid=2)),
    ]


@pytest.mark.parametrize("writes", [True, False])
def test_only_a_changed_answer_is_a_conflict(bank, size, writes):
    class Note(bank.db.base()): ...

    for read, related, unrelated in reads(bank.Account, bank.Card):
        for change, outcome in ((unrelated, nullcontext()), (related, pytest.raises(ConflictError))):
            with outcome, transaction():
                read()
                if writes:
                    Note().save()
                elsewhere(change.save)
    assert Note.find().count() == 8 * writes


def test_a_row_that_expires_is_a_change(bank, size):
    Account = bank.Account
    with pytest.raises(ConflictError), transaction():
        elsewhere(Account(id=3, owner="lease").save, ttl=0.15)
        if not Account.find(Account.owner == "lease").count():
            pytest.skip("the machine is too slow")
        Account.create(id=4)
        time.sleep(0.17)
    with transaction():
        assert Account.find(Account.owner == "lease").count() == 0
        Account.create(id=3)


def test_a_time_to_live_that_the_block_gave_is_no_change_when_its_reads_are_repeated(bank):
    Account, account = bank.Account, bank.Account.get(1)
    with transaction() as tx:
        tx.update(account, balance=Account.balance + 1)
        Account.create(id=3, owner="lease", ttl=60)
        assert Account.find(Account.owner == "lease").one() == Account.get(3)
        time.sleep(0.003)  # deadlines are in milliseconds
        elsewhere(Account.find(Account.id == 1).update, balance=50)
    assert account.balance == 51 and Account.get(3).ttl() is not None


def test_a_write_that_read_nothing_does_not_conflict(bank):
    Account, account = bank.Account, bank.Account.get(1)
    with transaction() as tx:
        tx.update(account, balance=Account.balance + 1)
        assert Account.find(Account.owner == "bob").count() == 1
        elsewhere(Account.find(Account.id == 1).update, balance=50)
    assert account.balance == balances(Account)[1] == 51


def test_a_computed_value_that_the_model_was_shown_is_a_read(bank):
    Account, account = bank.Account, bank.Account.get(1)
    with pytest.raises(ConflictError), transaction():
        account.update(balance=Account.balance + 1)
        Account.create(id=account.balance)
        elsewhere(Account.find(Account.id == 1).update, balance=50)


def test_a_cascade_reaches_a_child_that_came_meanwhile(bank):
    Account, Card = bank.Account, bank.Card
    with transaction():
        Account.get(1).delete()
        assert Card.find().count() == 0
        elsewhere(Card(id=1, accountid=1).save)
    assert Card.find().count() == 0


def test_it_stays_right_when_the_log_has_gone(bank, size):
    Account = bank.Account
    for owner, outcome in (("eve", nullcontext()), ("ann", pytest.raises(ConflictError))):
        with outcome, transaction(), bank.db.client() as client:
            Account(id=3, balance=Account.find(Account.owner == "ann").count()).save()
            elsewhere(Account(id=4, owner=owner).save)
            assert client.delete(*client.scan_iter(f"{bank.db.prefix}:*rlj:log", count=1000))


def test_it_stays_right_when_the_log_has_given_way_to_its_budget(monkeypatch):
    monkeypatch.setattr(footprints, "MOST_ROWS", 0)
    with servers.start("redis8", "--maxmemory", "9mb") as server, rlj_om.connected(server.url):
        Account = declare(rlj_om.JsonModel).Account
        for owner, outcome in (("eve", nullcontext()), ("ann", pytest.raises(ConflictError))):
            Account(id=1, note="x" * 500_000).save()
            with outcome, transaction():
                Account(id=2, balance=len(Account.find(Account.owner == "ann").all())).save()
                elsewhere(Account(id=1, owner=owner).save)  # its old version is too large to be logged
                assert [server.call("XLEN", key) for key in server.call("KEYS", "*Account*rlj:log")] == [0]


@pytest.mark.parametrize("kind", [rlj_om.JsonModel, rlj_om.HashModel])
def test_a_large_read_of_an_exclusive_table_is_not_run_again(search_db, monkeypatch, kind):
    class Seat(kind, index=True):
        id: int = Field(primary_key=True)
        row: int = Field(index=True)

        class Meta:
            global_key_prefix, exclusive = search_db.base().Meta.global_key_prefix, True

    monkeypatch.setattr(footprints, "MOST_ROWS", 0)
    Seat.add(Seat(id=key, row=1) for key in range(5))
    first_row = Seat.find(Seat.row == 1)
    with rlj_om.trace() as calls, transaction():
        first_row.all()
        Seat(id=9, row=2).save()
    assert sum(call.rows_read for call in calls) == 5
    with pytest.raises(ConflictError), transaction():
        first_row.all()
        Seat(id=10, row=2).save()
        elsewhere(Seat(id=5, row=1).save)


def test_what_redis_om_writes_is_a_change(search_db, size):
    Account = declare(search_db.base()).Account
    Account.add([Account(id=1, owner="ann"), Account(id=2, owner="ann")])
    with search_db.client(decode_responses=True) as client:

        class Stock(redis_om.JsonModel, index=True):
            id: int = redis_om.Field(primary_key=True)
            owner: str

            class Meta:
                database, global_key_prefix, model_key_prefix = client, search_db.prefix, Account.Meta.model_key_prefix

        ann = Account.find(Account.owner == "ann")
        for number, read in enumerate((ann.count, ann.all), 1):
            for change in (partial(Stock.delete, number), Stock(id=2 + number, owner="ann").save):
                with pytest.raises(ConflictError), transaction():
                    read()
                    Account.create(id=9)
                    change()
            with transaction():
                read()
                Account.create(id=10 + number)
                Stock(id=20 + number, owner="eve").save()


def test_a_count_from_an_index_reads_no_row(db):
    class Seat(db.base(), index=True):
        id: int = Field(primary_key=True)
        show: int = Field(sortable=True)

    Seat.add([Seat(id=number, show=number % 2) for number in range(20)])
    for number, (show, outcome) in enumerate([(0, nullcontext()), (1, pytest.raises(ConflictError))]):
        with outcome, transaction():
            with rlj_om.trace() as calls:
                assert Seat.find(Seat.show == 1).count() == 10
            Seat.create(id=20 + number, show=2)
            assert Seat.find(Seat.show >= 1).count() == 11 + number
            elsewhere(Seat(id=30 + number, show=show).save)
        assert calls[0].rows_read == 0 or db.backend == "search"  # there, only while nobody has used EXPIRE


@pytest.mark.parametrize("at_once", [True, False], ids=["row.update", "tx.update"])
def test_what_before_save_reads_during_an_update_is_a_read(each_backend, at_once, monkeypatch):
    class Guest(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        room: int = Field(default=0, index=True)

        def before_save(self):
            if self.room == 9:
                Guest.create(id=9)
            elif self.room and Guest.find(Guest.room == self.room, Guest.id != self.id).exists():
                raise LookupError("The room is taken.")

    def move(rooms):
        with transaction() as tx:
            for key, room in rooms.items():
                (Guest.update if at_once else tx.update)(Guest.get(key), room=room)

    Guest.add([Guest(id=number) for number in (1, 2, 3)])
    with pytest.raises(LookupError):
        move({1: 1, 2: 1})
    with pytest.raises(QueryError, match="cannot write"):
        move({1: 9})
    move({1: 1, 2: 2})
    with transaction():
        Guest.get(2).expire(60)
        move({1: 4, 2: 1})  # into the room that the block has freed
        time.sleep(0.002)
    with pytest.raises(ConflictError), overtaking(monkeypatch, lambda n: n or Guest.get(3).update(room=3), wait=5):
        move({1: 3})
    assert dict(Guest.find().select("id", "room").all()) == {1: 4, 2: 1, 3: 3}


def test_hash_models_are_rechecked_too(each_backend, size):
    each_backend.base()

    class Base(rlj_om.HashModel):
        class Meta:
            global_key_prefix = each_backend.prefix

    tables = declare(Base)
    Account, Card = tables.Account, tables.Card
    with transaction():
        Account.create(id=1, owner="ann", balance=10)
        Account.create(id=2, owner="bob", balance=20)
    for read, related, unrelated in reads(Account, Card):
        for change, outcome in ((unrelated, nullcontext()), (related, pytest.raises(ConflictError))):
            with outcome, transaction():
                read()
                Card(id=99, accountid=2).save()
                elsewhere(change.save)
    with pytest.raises(ConflictError), transaction():
        Account.get(1).update(balance=5)
        elsewhere(Account.find(Account.id == 1).update, note="changed")
    assert rlj_om.check(Account, Card) == []


@pytest.mark.parametrize("balance, outcome", [(20, nullcontext()), (0, pytest.raises(ConflictError))])
def test_a_hold_that_runs_out_before_the_write_stops_it(shared_server, monkeypatch, balance, outcome):
    cluster, rechecked = shared_server("cluster"), []
    monkeypatch.setattr(checks, "_HOLD_MS", 150)

    def slowly(*arguments):
        yield from checks.recheck(*arguments)
        rechecked.append(True)
        if len(rechecked) == 1:  # this writer has to wait until the hold is over
            elsewhere(Account(id=2, balance=balance).save)

    with rlj_om.connected(cluster.url):
        Account = declare(Database(cluster.url, cluster, True, 6).base(), 6).Account
        Account.add([Account(id=1, balance=10), Account(id=2, balance=20)])
        monkeypatch.setattr(commit, "recheck", slowly)
        with outcome, transaction():
            Account(id=1, balance=Account.get(2).balance + 1).save()
        assert balances(Account) == {1: 21 if balance else 10, 2: balance}
        assert len(rechecked) > 1 or not balance


def test_a_migration_in_the_meantime_is_no_conflict(each_backend):
    base = each_backend.base()

    def declare(**options):
        class Item(base, index=True):
            id: int = Field(primary_key=True)
            name: str = Field(**options)

        return Item

    Item = declare()
    Item(id=1, name="a").save()
    with transaction():
        Item.get(1).update(name=f"one of {Item.find(Item.name == 'a').count()}")
        assert elsewhere(rlj_om.migrate, declare(index=True))
    assert Item.get(1).name == "one of 1"


@contextmanager
def overtaking(monkeypatch, write, wait=0.03):
    """Before every attempt to commit, another writer gets in, unless it is made to wait."""
    send, writers = Commit._send, []

    def overtaken(commit, attempt):
        writers.append(threading.Thread(target=write, args=[len(writers)]))
        writers[-1].start()
        writers[-1].join(wait)
        return send(commit, attempt)

    monkeypatch.setattr(Commit, "_send", overtaken)
    yield writers
    for writer in writers:
        writer.join()


def test_unrelated_writers_cannot_starve_it(any_bank, size, monkeypatch):
    Account = any_bank.Account
    with overtaking(monkeypatch, lambda number: Account(id=100 + number).save()) as writers, transaction():
        Account(id=3, balance=Account.find(Account.note == "scanned for").count()).save()
    assert 3 in balances(Account) and len(balances(Account)) == 3 + len(writers) < 20


def test_a_write_by_query_rechecks_the_other_tables(bank, monkeypatch):
    Account, Card = bank.Account, bank.Card
    with overtaking(monkeypatch, lambda number: number or Card(id=1, accountid=1).save()):
        deleted = Account.find(~exists(Card)).delete()
    assert (deleted, list(balances(Account)), Card.find().count()) == (1, [1], 1)


@pytest.mark.parametrize("change", [{"balance": 0}, {"note": "no matter"}])
def test_reads_under_another_prefix_hold_at_the_instant_of_the_write(bank, size, monkeypatch, change):
    Account, send, meddled = bank.Account, Commit._send, []

    def overtaken(self, attempt):
        if not meddled:
            meddled.append(elsewhere(Account.find(Account.id == 1).update, **change))
        return send(self, attempt)

    monkeypatch.setattr(Commit, "_send", overtaken)
    with pytest.raises(ConflictError) if "balance" in change else nullcontext(), transaction():
        [(total,)] = Account.find().select(func.sum(Account.balance))
        with rlj_om.using(prefix="reports"):
            Account(id=1, balance=total).save()
    with rlj_om.using(prefix="reports"):
        assert (meddled, Account.find().count()) == ([1], int("note" in change))


def test_a_change_between_two_pages_of_a_query_is_a_conflict(each_backend, monkeypatch):
    class Sale(each_backend.base()):
        id: int = Field(primary_key=True)
        amount: int = 1

    watch, changes = footprints.Footprint.watch, []

    def change_after_first_page(*arguments):
        if not changes:
            changes.append(elsewhere(Sale.find().update, amount=2))
        return watch(*arguments)

    Sale.add([Sale(id=key) for key in range(12_000)])
    monkeypatch.setattr(footprints.Footprint, "watch", change_after_first_page)
    with pytest.raises(ConflictError), transaction():
        [(total,)] = Sale.find().select(func.sum(Sale.amount))
        Sale(id=-1, amount=total).save()


def test_a_key_that_is_taken_during_the_recheck_is_a_conflict_if_the_block_had_looked_for_it(bank, monkeypatch):
    Account, repeat_reads = bank.Account, Session._repeat_reads

    def take_key_first(*arguments):
        elsewhere(Account(id=3).save)
        return repeat_reads(*arguments)

    monkeypatch.setattr(Session, "_repeat_reads", take_key_first)
    with pytest.raises(ConflictError), transaction():
        assert not Account.find(Account.id == 3).all()
        Account.create(id=3)
        Account(id=2, owner="bob").save()
        assert len(Account.find(Account.owner == "bob").all()) == 1
        elsewhere(Account(id=2, owner="bob", balance=7).save)
