"""Random transactions, ways to run them at once, and the search for a serial order in SQLite."""

import asyncio
import os
import random
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import permutations

from rlj_om import ConflictError, RljError, Rollup, alias, atomic, exists, func, sql, transaction
from tests.support.accounts import Client, declare
from tests.support.lookup_tables import stock_model

KEYS, OWN_KEYS, OWNERS = range(1, 6), range(100, 103), ("ann", "bob")
SCHEMA = """
    pragma foreign_keys = on;
    create table account (id integer primary key, owner, balance);
    create table card (id integer primary key, accountid references account on delete cascade);
"""
STATE = ("select * from account order by id", "select * from card order by id")


class Abort(Exception): ...


def statements(Account, Card, key, owner, amount):
    """Each as a call and as SQL. A write's amount comes from what its transaction has been told."""
    owned, by_key, cards = Account.find(Account.owner == owner), Account.find(Account.id == key), Card.find()

    def get():
        with suppress(RljError):
            return [(Account.get(key).balance,)]
        return []

    def add_card():
        if by_key.exists() and not cards.where(Card.id == key * 10 + amount % 2).exists():
            Card.create(id=key * 10 + amount % 2, accountid=key)

    def dropped():
        with suppress(Abort), transaction():
            Account.delete(key)
            told = cards.count()
            raise Abort
        return [(told,)]

    def gathered():
        """Of three tasks that want the same card, one makes it."""

        async def together():
            wanted = {"id": key * 10 + 2, "defaults": {"accountid": key}}
            return await asyncio.gather(*(Card.aget_or_create(**wanted) for _ in range(3)))

        return sum(created for _, created in asyncio.run(together())) if by_key.exists() else 0

    def in_a_thread():
        return asyncio.run(asyncio.to_thread(by_key.update, balance=amount))

    sums = " union all ".join(f"select sum(balance) from account where owner = '{name}'" for name in OWNERS)
    scans = "select " + ", ".join(f"(select count(*) from account where balance + 0 = {n})" for n in (-1, amount))
    # A balance may happen to be another account's key, which makes trees and cycles.
    step = "select account.id from account join tree on balance = tree.id"
    tree = f"with recursive tree(id) as (select id from account where balance in ({{}}) union {step})"
    below = f"{tree.format('select id from account where owner = :owner')} select id from tree order by id"
    numbered = "select id, row_number() over (order by balance desc, id) place from account"
    richest = f"select id from ({numbered}) where place <= 2 order by id"
    first_even = "select id from account where balance % 2 = 0 order by id limit 2"
    top = alias(Account, "top")
    size = Account.find(Account.id == top.id).descendants(Account.balance).select(func.count()).scalar()
    sizes = f"select id, ({tree.format('top.id')} select count(*) from tree) from account top where owner = :owner"
    has_card = "exists(select 1 from card where accountid = account.id and card.id > :key * 10)"

    return [
        (top.find(top.owner == owner).select(top.id, size).sort_by("id").all, f"{sizes} order by id"),
        (
            owned.where(exists(Card, Card.id > key * 10)).select("id").sort_by("id").all,
            f"select id from account where owner = :owner and {has_card} order by id",
        ),
        (owned.descendants(Account.balance).select("id").sort_by("id").all, below),
        (partial(sql, below, {"owner": owner}, models=[Account]), below),
        *((partial(sql, text, models=[Account]), text) for text in (richest, first_even)),
        (gathered, "insert or ignore into card select :key * 10 + 2, id from account where id = :key"),
        (in_a_thread, "update account set balance = :amount where id = :key"),
        *((partial(sql, text, models=[Account]), text) for text in (sums, scans)),
        (get, "select balance from account where id = :key"),
        (lambda: [(owned.count(),)], "select count(*) from account where owner = :owner"),
        (owned.select(func.sum(Account.balance)).all, "select sum(balance) from account where owner = :owner"),
        (
            Account.find().sort_by("-balance").limit(1).select("id").all,
            "select id from account order by balance desc, id limit 1",
        ),
        (
            owned.join(Card).select(Card.id).sort_by(Card.id).all,
            "select card.id from account join card on accountid = account.id where owner = :owner order by 1",
        ),
        (dropped, "select count(*) from card where accountid != :key"),
        (
            lambda: Account(id=key, owner=owner, balance=amount).save() and None,
            "insert into account values (:key, :owner, :amount) "
            "on conflict do update set owner = :owner, balance = :amount",
        ),
        (
            lambda: owned.update(balance=Account.balance + amount),
            "update account set balance = balance + :amount where owner = :owner",
        ),
        (lambda: by_key.update(owner=owner), "update account set owner = :owner where id = :key"),
        (lambda: Account.delete(key), "delete from account where id = :key"),
        (
            lambda: by_key.where(~exists(Card)).delete(),
            "delete from account where id = :key and id not in (select accountid from card)",
        ),
        (add_card, "insert or ignore into card select :key * 10 + :amount % 2, id from account where id = :key"),
    ]


TOTALS = [
    "select sum(balance), count(*) from account where owner = :owner",
    "select avg(balance) from account where owner in ('ann', 'bob')",
    "select owner, sum(balance) from account group by owner order by 1",
    "select balance, count(*) from account group by balance order by 1 desc limit 2",
    "select min(balance), max(balance), count(*) from account",
    "select id, (select count(*) from card where accountid = account.id) from account where id <= :key order by 1",
    "select (select sum(balance) from account where owner = one.owner) from account one where id = :key",
]


class Program:
    """One transaction's statements, with what each told."""

    rollups = ()  # of the accounts

    def __init__(self, tables, seed):
        self.tables, self.random, self.history = tables, random.Random(seed), []
        self.length = self.random.randint(2, 4)

    def step(self):
        draw = self.random
        values = {"key": draw.choice(KEYS), "owner": draw.choice(OWNERS), "amount": len(repr(self.history)) % 50}
        call, text = draw.choice(self.choices(values))
        self.history.append((text, values, call()))

    def choices(self, values):
        return statements(self.tables.Account, self.tables.Card, **values)


class BalancingProgram(Program):
    """A transaction that asks for a total, which an index alone can give, after each of its writes."""

    rollups = (Rollup(by="owner", sum="balance"),)

    def choices(self, values):
        if self.history and self.history[-1][0] not in TOTALS:
            return [
                (partial(sql, text, values, models=[self.tables.Account, self.tables.Card]), text) for text in TOTALS
            ]
        return [
            (call, text) for call, text in super().choices(values) if text.startswith(("insert", "update", "delete"))
        ]


def is_serial(oracle, order, state):
    """If so, the oracle keeps it."""
    oracle.execute("begin")
    for text, values, told in (entry for program in order for entry in program.history):
        cursor = oracle.execute(text, values)
        if told is not None and told != (cursor.fetchall() if cursor.description else cursor.rowcount):
            break
    else:
        if [oracle.execute(text).fetchall() for text in STATE] == state:
            oracle.execute("commit")
            return True
    oracle.execute("rollback")
    return False


def interleaved(programs, draw):
    """Takes their steps in a drawn order, which a failure repeats. Returns those that committed."""
    with ExitStack() as stack:
        clients = {program: Client(stack) for program in programs}
        turns = [program for program in programs for _ in range(program.length + 1)]
        draw.shuffle(turns)
        committed = []
        for program in turns:
            if program not in clients:
                continue
            if len(program.history) < program.length:
                try:
                    clients[program](program.step)
                except ConflictError:  # a write has met a row that the block had found absent, so it cannot commit
                    clients.pop(program).abort()
            elif clients[program].commit():
                committed.append(program)
        return committed


def racing(programs, _draw):
    """The same with no order imposed, so that commits overlap too."""
    start = threading.Barrier(len(programs))

    def run(program):
        with suppress(ConflictError):
            with transaction():
                for _ in range(program.length):
                    program.step()
                start.wait(10)
            return program

    with ThreadPoolExecutor(len(programs)) as pool:
        return list(filter(None, pool.map(run, programs)))


def with_a_fork(programs, draw):
    """In the middle of the first block a forked child writes, by itself, and then leaves that block too."""
    program, child = programs[:2]
    Account, values = program.tables.Account, {"key": draw.choice(KEYS), "amount": draw.randrange(50)}
    child.history.append(("update account set balance = :amount where id = :key", values, None))
    pid = None
    try:
        with transaction():
            program.step()
            pid = os.fork()
            if pid == 0:
                Account.find(Account.id == values["key"]).update(balance=values["amount"])
            else:
                os.waitpid(pid, 0)
                program.step()
    except ConflictError:
        return [child]
    finally:
        if pid == 0:
            os._exit(0)
    return [program, child]


def rerun_with_outside_models(programs, _draw):
    """Each is an @atomic function that also adds to a model which was read before the call. All must commit."""
    Account, start = programs[0].tables.Account, threading.Barrier(len(programs))

    have_run = set()

    @atomic
    def run(program, own):
        program.history.clear()
        own.balance += 1
        own.save()
        program.history.append(("update account set balance = balance + 1 where id = :key", {"key": own.id}, None))
        for _ in range(program.length):
            program.step()
        if own.id not in have_run:
            have_run.add(own.id)
            start.wait(10)
        return program

    with ThreadPoolExecutor(len(programs)) as pool:
        return list(pool.map(run, programs, Account.get_many(OWN_KEYS)))


def let_cards_expire(_database, tables, oracle, draw):
    """Leave a card of each account that has expired and is still in the indexes."""
    for (key,) in oracle.execute("select id from account where id < 10").fetchall():
        card = key * 10 + draw.randrange(3)
        tables.Card(id=card, accountid=key).save(ttl=0.001, force=True)
        oracle.execute("delete from card where id = ?", [card])
    time.sleep(0.004)


def write_with_redis_om(database, tables, oracle, draw):
    """Have redis-om add or replace an account, and add or delete one of its cards."""
    Account, Card = (stock_model(database, model) for model in (tables.Account, tables.Card))
    key, owner, balance = draw.choice(KEYS), draw.choice(OWNERS), draw.choice(KEYS)
    Account(id=key, owner=owner, balance=balance, note="").save()
    upsert = "insert into account values (?1, ?2, ?3) on conflict do update set owner = ?2, balance = ?3"
    oracle.execute(upsert, [key, owner, balance])
    card = key * 10 + draw.randrange(2)
    if oracle.execute("delete from card where id = ?", [card]).rowcount:
        Card.delete(card)
    else:
        Card(id=card, accountid=key).save()
        oracle.execute("insert into card values (?, ?)", [card, key])


def play(database, run, rounds, other_rows=0, before_each_round=None, program=Program):
    tables, draw, commits = declare(database.base(), database.partitions, program.rollups), random.Random(rounds), 0
    Account, Card = tables.Account, tables.Card
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as oracle:
        oracle.executescript(SCHEMA)
        others = [(key, "eve", 0) for key in (*OWN_KEYS, *range(1000, 1000 + other_rows))]
        oracle.executemany("insert into account values (?, ?, ?)", others)
        Account.add([Account(id=key, owner=owner) for key, owner, _ in others])
        for _ in range(rounds):
            if before_each_round:
                before_each_round(database, tables, oracle, draw)
            committed = run([program(tables, draw.random()) for _ in range(3)], draw)
            state = [
                Account.find().sort_by("id").select("id", "owner", "balance").all(),
                Card.find().sort_by("id").select("id", "accountid").all(),
            ]
            assert any(is_serial(oracle, order, state) for order in permutations(committed)), committed
            commits += len(committed)
    return commits
