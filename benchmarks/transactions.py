"""Transfers between two rows beside SQLAlchemy on PostgreSQL at SERIALIZABLE, and workers that drain a queue."""

import asyncio
import logging
import multiprocessing
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack

import sqlalchemy as sa
from sqlalchemy import orm

import rlj_om
from benchmarks.report import ratio, table
from benchmarks.runner import OURS, start_redis
from rlj_om import Field, JsonModel, atomic, func
from tests.support.postgres import postgres

logging.getLogger("psycopg").setLevel(logging.ERROR)  # it warns at each serialization failure

CLIENTS = 16
ACCOUNTS = 1000
BALANCE = 10**6


class Account(JsonModel, index=True):
    id: int = Field(primary_key=True)
    balance: int

    class Meta:
        model_key_prefix = "account"


class Job(JsonModel, index=True):
    id: int = Field(primary_key=True)
    state: str = "new"
    made: int
    worker: int = -1

    class Meta:
        model_key_prefix = "job"
        indexes = [("state", "made")]


@orm.registry().mapped
class Row:
    __tablename__ = "account"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    balance: orm.Mapped[int]


class Ours:
    def __init__(self, url):
        self.url = url

    def fill(self):
        Account.add(Account(id=key, balance=BALANCE) for key in range(ACCOUNTS))

    def total(self):
        return Account.find().select(func.sum(Account.balance)).first()[0]

    @atomic
    def transfer(self, source, target):
        payer, payee = Account.get(source), Account.get(target)
        payer.balance, payee.balance = payer.balance - 1, payee.balance + 1
        payer.save()
        payee.save()

    def __enter__(self):
        self._using = rlj_om.using(self.url)
        self._using.__enter__()
        return self

    def __exit__(self, *failure):
        self._using.__exit__(*failure)


class Alchemy:
    _engines = {}

    def __init__(self, url):
        self.url = url

    @property
    def engine(self):
        if self.url not in self._engines:
            self._engines[self.url] = sa.create_engine(self.url, isolation_level="SERIALIZABLE", pool_size=CLIENTS)
        return self._engines[self.url]

    def fill(self):
        Row.__table__.create(self.engine)
        with self.engine.begin() as connection:
            connection.execute(sa.insert(Row), [{"id": key, "balance": BALANCE} for key in range(ACCOUNTS)])

    def total(self):
        with self.engine.connect() as connection:
            return connection.scalar(sa.select(sa.func.sum(Row.balance)))

    def transfer(self, source, target):
        while True:
            try:
                with orm.Session(self.engine) as session, session.begin():
                    payer, payee = session.get(Row, source), session.get(Row, target)
                    payer.balance, payee.balance = payer.balance - 1, payee.balance + 1
                return
            except sa.exc.OperationalError as error:
                if error.orig.sqlstate not in ("40001", "40P01"):  # a serialization failure, or a deadlock
                    raise

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        pass


def _transfers(bank, count, seed):
    draw = random.Random(seed)
    with bank:
        for _ in range(count):
            bank.transfer(*draw.sample(range(ACCOUNTS), 2))


def _due(batch):
    return Job.find(Job.state == "new").sort_by("made").limit(batch)


def _drain(url, batch, worker):
    taken = []
    with rlj_om.using(url):
        while jobs := _due(batch).claim(state="running", worker=worker):
            taken += [job.id for job in jobs]
    return taken


async def _drain_in_tasks(url, batch, workers):
    async def drain(worker):
        taken = []
        while jobs := await _due(batch).aclaim(state="running", worker=worker):
            taken += [job.id for job in jobs]
        return taken

    with rlj_om.using(url):
        return await asyncio.gather(*map(drain, range(workers)))


def _together(pool, function, arguments):
    """The seconds until the last has finished, and their results."""
    start = time.perf_counter()
    results = [future.result() for future in [pool.submit(function, *given) for given in arguments]]
    return time.perf_counter() - start, results


def _transfer_rates(banks, pools, count, rounds):
    rows = []
    for label, (pool, clients) in pools.items():
        rates = {name: [] for name in banks}
        for number in range(rounds + 1):  # the first warms up
            for name, (kind, url) in banks.items():
                work = [(kind(url), count // clients, f"{number} {client}") for client in range(clients)]
                rates[name].append(count // clients * clients / _together(pool, _transfers, work)[0])
        rate = {name: statistics.median(values[1:]) for name, values in rates.items()}
        rows.append(
            [label, *(f"{r:,.0f}" for r in rate.values()), *(ratio(rate[n] / rate["PostgreSQL"]) for n in OURS)]
        )
    for kind, url in banks.values():
        with kind(url) as bank:
            assert bank.total() == ACCOUNTS * BALANCE
    table("Transfers a second", ["Clients", *banks, *(f"{name}, times PostgreSQL" for name in OURS)], rows)


def _drain_rate(url, pool, workers, jobs, batch):
    with rlj_om.using(url):
        Job.add(Job(id=key, made=key) for key in range(jobs))
    if pool:
        seconds, taken = _together(pool, _drain, [(url, batch, worker) for worker in range(workers)])
    else:
        start = time.perf_counter()
        taken, seconds = asyncio.run(_drain_in_tasks(url, batch, workers)), time.perf_counter() - start
    assert sorted(key for keys in taken for key in keys) == list(range(jobs)), "each job is claimed once"
    return jobs / seconds


def _drain_rates(urls, pools, jobs, rounds):
    pools = pools | {f"{CLIENTS} tasks": (None, CLIENTS)}
    rows = []
    for batch in (1, 5):
        for name, url in urls.items():
            rates = [
                [_drain_rate(url, *pool, jobs * batch, batch) for pool in pools.values()] for _ in range(rounds + 1)
            ][1:]  # the first warms up
            rows.append([name, batch, *(f"{statistics.median(column):,.0f}" for column in zip(*rates, strict=True))])
    table("Jobs claimed a second", ["Backend", "Jobs in a claim", *pools], rows)


def main(count, rounds, only):
    with ExitStack() as stack:
        urls = {name: start_redis(stack, name).url for name in OURS}
        threads = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        processes = stack.enter_context(_started_processes(CLIENTS))
        pools = {
            "1": (threads, 1),
            f"{CLIENTS} threads": (threads, CLIENTS),
            f"{CLIENTS} processes": (processes, CLIENTS),
        }
        if "transfers" in only:
            banks = {name: (Ours, url) for name, url in urls.items()}
            banks["PostgreSQL"] = (Alchemy, stack.enter_context(postgres()))
            for kind, url in banks.values():
                with kind(url) as bank:
                    bank.fill()
            _transfer_rates(banks, pools, count, rounds)
        if "queue" in only:
            _drain_rates(urls, pools, count, rounds)
        if "numbers" in only:
            _number_rates(urls, rounds)


@atomic
def _next_number():
    counter = Account.get(-1)
    counter.balance += 1
    return counter.save().balance


@atomic
async def _anext_number():
    counter = await Account.aget(-1)
    counter.balance += 1
    return (await counter.asave()).balance


def _take_numbers(url, until):
    numbers = []
    with rlj_om.using(url):
        while time.time() < until:
            numbers.append(_next_number())
    return numbers


async def _take_numbers_in_tasks(url, until, clients):
    async def take():
        numbers = []
        while time.time() < until:
            numbers.append(await _anext_number())
        return numbers

    with rlj_om.using(url):
        return await asyncio.gather(*(take() for _ in range(clients)))


def _number_rate(url, pool, clients, seconds=2):
    with rlj_om.using(url):
        Account(id=-1, balance=0).save()
    start = time.time()
    if pool:
        _, taken = _together(pool, _take_numbers, [(url, start + seconds)] * clients)
    else:
        taken = asyncio.run(_take_numbers_in_tasks(url, start + seconds, clients))
    elapsed, numbers = time.time() - start, sorted(number for own in taken for number in own)
    assert numbers == list(range(1, len(numbers) + 1)), "no number is skipped or given twice"
    return len(numbers) / elapsed


def _number_rates(urls, rounds, clients=32):
    with ThreadPoolExecutor(clients) as threads, _started_processes(clients) as processes:
        pools = {
            "1 thread": (threads, 1),
            f"{clients} threads": (threads, clients),
            f"{clients} processes": (processes, clients),
            "1 task": (None, 1),
            f"{clients} tasks": (None, clients),
        }
        rows = []
        for name, url in urls.items():
            rates = [[_number_rate(url, *pool) for pool in pools.values()] for _ in range(rounds + 1)][1:]
            rows.append([name, *(f"{statistics.median(column):,.0f}" for column in zip(*rates, strict=True))])
    table("Gapless numbers taken a second, each in @atomic", ["Backend", *pools], rows)


def _started_processes(count):
    processes = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))
    while len(set(_together(processes, _process, [()] * count)[1])) < count:
        pass
    return processes


def _process():
    time.sleep(0.2)
    return multiprocessing.current_process().pid
