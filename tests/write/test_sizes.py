"""Rows and writes are limited by their bytes, and batches and pages are sized by them."""

import pytest

import rlj_om
from rlj_om import Field, LimitError, transaction
from rlj_om.wire.server import Server
from rlj_om.write import limits

KB = 1024


@pytest.fixture
def pages(each_backend):
    base = each_backend.base()

    class Book(base):
        id: int = Field(primary_key=True)

    class Page(base):
        id: int = Field(primary_key=True)
        bookid: int = Field(default=1, foreign_key="Book.id", on_delete="cascade")
        hits: int = 0
        text: str = ""

    Book(id=1).save()
    yield Book, Page
    assert rlj_om.check(Book, Page) == []
    rlj_om.drop(Book, Page)


@pytest.fixture
def largest(monkeypatch):
    """The most bytes that a script has been sent or has answered, since it was last asked."""
    sizes, finish = [0], Server.finish

    def weight(item):
        item = getattr(item, "pieces", item)
        return sum(map(weight, item)) if isinstance(item, list) else len(item) if isinstance(item, bytes | str) else 0

    def weighed(self, call):
        reply = yield from finish(self, call)
        sizes.append(max(weight(call.args), weight(reply)))
        return reply

    def take():
        most, sizes[:] = max(sizes), [0]
        return most

    monkeypatch.setattr(Server, "finish", weighed)
    return take


def test_a_row_past_the_limit_is_refused_but_a_stored_one_still_works(pages, monkeypatch):
    _, Page = pages
    large = Page(id=1, text="x" * 300 * KB).save()
    monkeypatch.setattr(limits, "ROW_BYTES", 200 * KB)
    small = Page(id=2).save()
    for write in (
        Page(id=3, text="x" * 210 * KB).save,
        lambda: small.update(text="x" * 210 * KB),
        lambda: large.update(text="x" * 400 * KB),
        lambda: Page.add([Page(id=3, text="x" * 210 * KB)]),
    ):
        with pytest.raises(LimitError, match=r"Page \d would take"):
            write()
    large.update(hits=1000)
    assert Page.find().sort_by("id").all() == [large, small]
    assert Page.delete(1) == 1


def test_an_atomic_write_past_the_limit_changes_nothing(pages, monkeypatch, largest):
    Book, Page = pages
    Page.add(Page(id=n, text="x" * 10 * KB) for n in range(60))
    monkeypatch.setattr(limits, "MOST_BYTES", 200 * KB)

    def insert():
        with transaction() as tx:
            tx.add(Page(id=n, text="x" * 10 * KB) for n in range(100, 130))

    def delete():
        with transaction() as tx:
            for n in range(60):
                tx.delete(Page, n)

    grow = Page.find(Page.id < 10)
    for write in (
        insert,
        delete,
        Page.find().delete,
        lambda: Page.find().update(hits=1),
        lambda: grow.update(text="y" * 100 * KB),
        lambda: Book.delete(1),
    ):
        with pytest.raises(LimitError, match=r"MiB of rows.*use_transaction=False"):
            write()
    assert Page.find(Page.hits == 0, Page.text.startswith("x")).count() == 60
    assert Page.find().update(use_transaction=False, hits=1) == 60
    assert Page.find().delete(use_transaction=False) == 60


def test_batches_and_pages_of_large_rows_are_short(pages, largest):
    Book, Page = pages
    rows = [Page(id=n, text=f"{n:{500 * KB}}" if n > 40 else "") for n in range(71)]
    Page.add(rows)
    assert largest() < 2000 * KB
    assert Page.find().sort_by("id").all() == rows
    assert len(Book.find().join(Page).all()) == len(Page.get_many(range(71))) == 71
    assert largest() < 7000 * KB
    assert Page.find().update(use_transaction=False, hits=1) == 71
    assert largest() < 14_000 * KB
    assert Page.delete_many(range(71)) == 71
    assert largest() < 5000 * KB


def test_large_rows_slow_a_scan_only_while_they_are_stored(pages, each_backend):
    _, Page = pages

    def fetches():
        with each_backend.client() as client:
            client.config_resetstat()
            assert len(Page.find(Page.hits == 0).all()) >= 1000
            counts = client.info("commandstats")
        return sum(counts.get(f"cmdstat_{name}", {"calls": 0})["calls"] for name in ("hmget", "JSON.MGET", "json.mget"))

    Page.add(Page(id=n) for n in range(1000))
    usual, text = fetches(), "x" * 5000 * KB
    Page(id=1000, text=text).save()
    assert fetches() < usual + 10
    Page(id=1001, text=text).save()
    assert fetches() > 1000
    Page.get(1001).update(text="")
    assert fetches() < usual + 10
    Page.delete(1000)
    assert "rlj:large" not in " ".join(each_backend.keys())


def test_a_write_that_is_refused_on_a_later_attempt_leaves_no_turn(pages, each_backend, monkeypatch):
    Book, Page = pages
    Page.add(Page(id=n, text="x" * KB) for n in range(3000))
    for most in range(100, 3000, 400):  # so that it is found too large at each of its attempts
        with monkeypatch.context() as patched, pytest.raises(LimitError):
            patched.setattr(limits, "MOST_BYTES", most * KB)
            Book.delete(1)
        assert [key for key in each_backend.keys() if key.endswith("rlj:turns")] == []  # noqa: SIM118
