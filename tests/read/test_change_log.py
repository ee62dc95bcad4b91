"""The change log is bounded in size and age, and a read that falls off it is never wrong."""

import pytest

from rlj_om import Field, SnapshotError
from rlj_om.read.snapshot import Snapshot
from tests.support.busy_shop import Shop, open_cursors

pytestmark = pytest.mark.usefixtures("small_pages")


def log_of(model):
    return model.make_key("rlj:log")


def test_it_expires_a_minute_after_the_last_write(each_backend):
    shop = Shop(each_backend, orders=10)
    assert 0 < each_backend.server.call("PTTL", log_of(shop.Order)) <= 60_000


def test_a_write_removes_entries_that_are_over_a_minute_old(each_backend):
    shop, server = Shop(each_backend, orders=10), each_backend.server
    log, now = log_of(shop.Order), int(server.call("TIME")[0]) * 1000
    server.call("DEL", log)
    for age, text in ((70_000, "old"), (30_000, "recent")):
        server.call("XADD", log, f"{now - age}-1", "after", "0-0", "rows", text)
    server.call("HSET", shop.Order.make_key("rlj:meta"), "log_reviewed", now - 6000)  # it is trimmed every few seconds
    shop.Order.delete(1)
    recent, _ = server.call("XRANGE", log, "-", "+")
    assert recent[1][3] == "recent"


@pytest.mark.parametrize("db", ["redis8"], indirect=True)
def test_it_keeps_about_64_megabytes(db):
    class Page(db.base(), index=True):
        id: int = Field(primary_key=True)
        text: str = ""

    Page.add([Page(id=n) for n in range(400)])
    stream = Page.find().stream()
    next(stream)
    big = Page(id=0)
    for number in range(400):
        big.text = f"{number:x>250000}"
        big.save(force=True)
    assert 60e6 < db.server.call("MEMORY", "USAGE", log_of(Page), "SAMPLES", 0) < 85e6
    with pytest.raises(SnapshotError, match="too much was written"):
        list(stream)
    db.server.call("DEL", log_of(Page))


@pytest.mark.parametrize("loss", [("DEL",), ("XTRIM", "MAXLEN", 1)])
def test_a_stream_that_falls_off_it_raises(each_backend, loss):
    shop = Shop(each_backend)
    stream = shop.join().stream()
    rows = [next(stream)]
    for key in (398, 399):
        shop.Order.get(key).update(total=-1)
    each_backend.server.call(loss[0], log_of(shop.Order), *loss[1:])
    with pytest.raises(SnapshotError, match=r"Order.*take the rows sooner, or use all\(\)"):
        rows.extend(stream)
    assert all(order is None or order.total >= 0 for _, order in rows)
    assert open_cursors(each_backend) == 0


def test_a_stream_of_a_quiet_table_does_not_need_it(each_backend):
    shop = Shop(each_backend)
    stream = shop.Order.find().stream()
    next(stream)
    each_backend.server.call("DEL", log_of(shop.Order))
    assert len(list(stream)) == shop.orders - 1


@pytest.mark.parametrize(("losses", "ends"), [(2, True), (100, False)])
def test_all_starts_again_a_few_times(each_backend, monkeypatch, losses, ends):
    shop, receive, spoilt = Shop(each_backend), Snapshot.receive, []

    def receive_then_lose(self, request):
        reply = yield from receive(self, request)
        if self not in spoilt and len(spoilt) < losses:
            spoilt.append(self)
            shop.Order(id=1000 + len(spoilt), clientid=1, total=0).save()
            each_backend.server.call("DEL", log_of(shop.Order))
        return reply

    monkeypatch.setattr(Snapshot, "receive", receive_then_lose)
    if ends:
        assert len(shop.Order.find().all()) == shop.orders + losses
    else:
        with pytest.raises(SnapshotError):
            shop.Order.find().all()
    assert open_cursors(each_backend) == 0


def test_a_backlog_of_several_replies_is_caught_up(each_backend):
    class Page(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        text: str

    Page.add([Page(id=n, text="a" * 10_000) for n in range(400)])
    stream = Page.find().stream()
    first = next(stream)
    Page.find().update(text="b")
    assert sorted((page.id, page.text[0]) for page in [first, *stream]) == [(n, "a") for n in range(400)]
