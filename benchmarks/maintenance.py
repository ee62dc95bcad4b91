"""Migrate, rewrite, check, dump and restore: their time, their longest step on the server, and Python's memory."""

import re
import tempfile
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path

import rlj_om
from benchmarks.report import ms, ratio, seconds, table
from benchmarks.runner import OURS, Runner, forget_steps, start_redis
from rlj_om import Field, JsonModel, bulk

JOBS = ("check", "migrate", "rewrite", "dump", "restore")


def models(indexed):
    class Client(JsonModel, index=True):
        id: int = Field(primary_key=True)

        class Meta:
            model_key_prefix = "client"

    class Order(JsonModel, index=True):
        id: int = Field(primary_key=True)
        clientid: int = Field(foreign_key=Client.id)
        name: str = Field(index=indexed)
        total: Decimal = Field(index=True)

        class Meta:
            model_key_prefix = "order"

    return Client, Order


def fill(rows):
    Client, Order = models(indexed=False)
    Client.add(Client(id=n) for n in range(rows // 10))
    for start in range(0, rows, 10_000):
        numbers = range(start, min(start + 10_000, rows))
        Order.add([Order(id=n, clientid=n // 10, name=f"item {n}", total=Decimal(n % 9999) / 100) for n in numbers])


def peak_memory():
    """In MB. getrusage() would count the peak of the process that started this one."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


class Session:
    """One job, in a process of its own, so that its peak of memory is its own."""

    def __init__(self, url, path):
        rlj_om.connect(url)
        self.path = path

    def run(self, job):
        Client, Order = models(indexed=job != "check")
        reports = []
        options = {"progress": lambda *_: reports.append(None)}
        call = {
            "check": lambda: rlj_om.check(Order, **options),
            "migrate": lambda: rlj_om.migrate(Order, **options),
            "rewrite": lambda: rlj_om.rewrite(Order, lambda old: {**old, "total": old["total"] + 1}, **options),
            "dump": lambda: bulk.dump(self.path, Client, Order, **options),
            "restore": lambda: bulk.restore(self.path, Client, Order, **options),
        }[job]
        before = peak_memory()
        elapsed, result = seconds(call)
        assert reports and (result == []) == (job == "check")
        return elapsed, peak_memory() - before


def measure(backend, rows):
    with ExitStack() as running:
        server, folder = start_redis(running, backend), running.enter_context(tempfile.TemporaryDirectory())
        server.call("CONFIG", "SET", "slowlog-log-slower-than", "1000", "slowlog-max-len", "100000")
        running.enter_context(rlj_om.connected(server.url))
        fill(rows)
        for job in JOBS:
            if job == "restore":
                rlj_om.drop(*models(indexed=True))
            forget_steps(server)
            with Runner(__name__, server.url, Path(folder, "dump")) as runner:
                elapsed, added = runner.begin("run", job).result()
            yield elapsed, max((entry[2] for entry in server.call("SLOWLOG", "GET", -1)), default=1000) / 1e6, added


def main(rows):
    lines = []
    for backend in OURS:
        tenth, whole = (list(measure(backend, count)) for count in (rows // 10, rows))
        for job, (less, _, _), (elapsed, step, added) in zip(JOBS, tenth, whole, strict=True):
            lines.append([f"`{job}`", backend, f"{elapsed:.1f}", ratio(elapsed / less), ms(step), f"{added:.0f}"])
    header = ["Job", "Backend", "Seconds", "Times a tenth of the rows", "Longest step, ms", "Added to Python, MB"]
    table(f"{rows:,} rows", header, lines)
