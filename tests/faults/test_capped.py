"""Writes far past the real limits are refused by a process that has little memory and time."""

import resource
import subprocess
import sys
from itertools import count

import pytest

import rlj_om
from rlj_om import Field, JsonModel, LimitError, transaction
from tests.support import servers
from tests.support.bank import LONG

MIB = 2**20
MEMORY, SECONDS = 700 * MIB, 20  # of the processor


class Book(JsonModel):
    id: int = Field(primary_key=True)

    class Meta:
        model_key_prefix = "book"


class Page(JsonModel):
    id: int = Field(primary_key=True)
    bookid: int = Field(default=1, foreign_key=Book.id, on_delete="cascade")
    text: str = ""

    class Meta:
        model_key_prefix = "page"


def add_without_end(size):
    with transaction():
        Page.add(Page(id=-n, text=f"{n:{size}}") for n in count(1))


def queue_without_end(size):
    with transaction() as tx:
        tx.add(Page(id=-n, text=f"{n:{size}}") for n in count(1))


def save_without_end(size):
    with transaction():
        for n in count(1):
            Page(id=-n, text=f"{n:{size}}").save()


def delete_by_key():
    with transaction():
        Page.delete_many(range(60_000))


def cascade_and_count():
    with transaction():
        Book.delete(1)
        Page.find().count()


ANY_TABLE = {
    "a row": lambda: Page(id=-1, text="x" * 100 * MIB).save(),
    "growing rows": lambda: Page.find(Page.id < 1000).update(text="x" * 10 * MIB),
    "many rows": lambda: add_without_end(1),
    "large rows": lambda: add_without_end(100_000),
    "huge rows": lambda: add_without_end(10 * MIB),
    "large rows, queued": lambda: queue_without_end(100_000),
    "large rows, one by one": lambda: save_without_end(100_000),
}
LARGE_TABLE = {
    "update": lambda: Page.find().update(bookid=1),
    "delete": lambda: Page.find().delete(),
    "delete by key": delete_by_key,
    "cascade": lambda: Book.delete(1),
    "cascade in a transaction": cascade_and_count,
}
QUICK = ["growing rows", "huge rows", "large rows, queued"]


def state(server):
    """Each table's meta has its log's position, which every change to a row moves, and any turn that is held."""
    return [server.call("HGETALL", model.make_key("rlj:meta")) for model in (Book, Page)], Page.find().count()


def refuse_under_caps(url, names):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    rlj_om.connect(url)
    for name in names:
        print(name, flush=True)
        with pytest.raises(LimitError):
            (ANY_TABLE | LARGE_TABLE)[name]()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not cap memory")
@pytest.mark.parametrize("kind", ["redis8", "modules"] if LONG else ["redis8"])
def test_refusals_need_little_memory_or_time(kind):
    rows, size, names = (60_000, 10_000, [*ANY_TABLE, *LARGE_TABLE]) if LONG else (20, 1, QUICK)
    with servers.start(kind) as server, rlj_om.connected(server.url):
        Book(id=1).save()
        Page.add(Page(id=n, text=f"{n:{size}}") for n in range(rows))
        before = state(server)
        program = f"from {__name__} import refuse_under_caps as run; run({server.url!r}, {names})"
        child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
        assert child.returncode == 0, child.stdout + child.stderr[-1000:]
        assert state(server) == before
