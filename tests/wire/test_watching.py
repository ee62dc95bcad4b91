"""`trace()`, spans and logs."""

import asyncio
import logging
import time

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

import rlj_om
from rlj_om import NotFoundError, trace, transaction
from tests.support.busy_shop import Shop
from tests.support.proxy import proxy


def test_each_call_is_reported(each_backend):
    shop = Shop(each_backend, clients=5, orders=20)
    Client, Order = shop.Client, shop.Order

    def work():
        order = Order.get(1)
        order.save()
        with transaction() as tx:
            tx.save(Client(id=9, name="new"))
        Order.find(Order.payer == 1).all()
        with pytest.raises(NotFoundError):
            Order.get(-1)

    with proxy(each_backend.server, delay=0) as between, rlj_om.connected(between.url):
        work()
        between.round_trips = 0
        with trace() as calls:
            work()
        assert sum(call.round_trips for call in calls) == between.round_trips
    Order.get(2)
    sent = [call for call in calls if call.round_trips]
    assert [(call.operation, call.model, call.error) for call in sent] == [
        ("get", "Order", None),
        ("save", "Order", None),
        ("commit", "Client", None),
        ("all", "Order", None),
        ("get", "Order", "NotFoundError"),
    ]
    assert [call.rows_read for call in sent if call.operation in ("get", "all")] == [1, 20, 0]
    assert all(call.seconds > 0 for call in calls)


def test_calls_go_by_the_names_that_the_user_wrote(each_backend):
    shop = Shop(each_backend, clients=5, orders=5)
    Client = shop.Client

    @rlj_om.atomic
    def rename():
        Client.get(1).update(name="new")

    with trace() as calls:
        rename()
        Client.get_or_create(id=1, defaults={"name": "other"})
        assert len(list(Client.find())) == Client.find().count()
        Client.delete(4)
        rlj_om.check(Client)
    assert [(call.operation, call.model) for call in calls] == [
        (name, "Client") for name in ("get", "update", "commit", "get_or_create", "all", "count", "delete", "check")
    ]


def test_a_stream_is_timed_without_its_consumer(each_backend, small_pages):
    shop, started = Shop(each_backend), time.perf_counter()
    with trace() as calls:
        stream = shop.Order.find().stream()
    next(stream)
    time.sleep(0.1)
    assert len(list(stream)) == 399
    [call] = calls
    assert (call.operation, call.model, call.rows_read) == ("stream", "Order", 400)
    assert call.round_trips > 3
    assert 0 < call.seconds < time.perf_counter() - started - 0.1


def test_a_trace_has_its_own_tasks_calls(each_backend):
    shop = Shop(each_backend, orders=10)

    async def visit(count):
        with trace() as calls:
            await asyncio.gather(*(shop.Order.aget(n) for n in range(count)))
        return [call.operation for call in calls]

    async def main():
        return await asyncio.gather(visit(1), visit(3))

    with trace() as outer:
        assert asyncio.run(main()) == [["aget"], ["aget"] * 3]
    assert len(outer) == 4


def test_spans_follow_the_conventions_and_hold_no_value(each_backend, monkeypatch):
    shop, exporter, provider = Shop(each_backend, orders=10), InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    shop.Client.get(1)
    monkeypatch.setattr("opentelemetry.trace._TRACER_PROVIDER", provider)  # the public call cannot be undone
    with provider.get_tracer("test").start_as_current_span("request") as request:
        asyncio.run(shop.Client.aget(1))
        with pytest.raises(NotFoundError, match="987654321987"):
            shop.Order.get(987654321987)
    found, missing, _ = exporter.get_finished_spans()
    assert (found.name, found.kind, found.parent.span_id) == ("aget Client", SpanKind.CLIENT, request.context.span_id)
    assert dict(found.attributes) == {
        "db.system.name": "redis",
        "db.operation.name": "aget",
        "db.collection.name": "Client",
        "db.namespace": "0",
        "server.address": "127.0.0.1",
        "server.port": each_backend.server.port,
        "rlj_om.round_trips": 1,
        "rlj_om.rows_read": 1,
    }
    assert (missing.status.status_code, missing.attributes["error.type"]) == (StatusCode.ERROR, "NotFoundError")
    assert "987654321987" not in missing.to_json()


def test_a_span_has_the_code_of_the_servers_refusal(own_server, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    class Note(rlj_om.JsonModel): ...

    own_server.call("ACL", "SETUSER", "idle", "on", ">word", "~*", "+@all", "-@scripting")
    monkeypatch.setattr("opentelemetry.trace._TRACER_PROVIDER", provider)
    with rlj_om.using(own_server.url.replace("//", "//idle:word@")), pytest.raises(rlj_om.ServerError):
        Note.get("1")
    [span] = exporter.get_finished_spans()
    assert (span.attributes["db.response.status_code"], span.attributes["error.type"]) == ("NOPERM", "ServerError")


def test_retries_and_restarts_are_logged_without_secrets(each_backend, caplog):
    shop, server = Shop(each_backend, orders=10), each_backend.server
    caplog.set_level(logging.DEBUG, "rlj_om")
    server.call("ACL", "SETUSER", each_backend.prefix, "on", ">secret-word", "~*", "+@all")
    login = f"//{each_backend.prefix}:secret-word@"
    with proxy(server, delay=0) as between, rlj_om.connected(between.url.replace("//", login)):
        shop.Client(id=50, name="secret-name").save()
        between.drop_next_reply(b"secret-name")
        shop.Client(id=51, name="secret-name").save()
        assert shop.Order.find().count() == 10
        server.call("DEL", *each_backend.keys())
        assert shop.Order.find().count() == 0
    server.call("ACL", "DELUSER", each_backend.prefix)
    said = [(record.name, record.levelname) for record in caplog.records]
    assert {("rlj_om.wire", "WARNING"), ("rlj_om.wire", "INFO"), ("rlj_om.catalog", "INFO")} <= set(said)
    assert f"127.0.0.1:{between.port} failed, and will be sent again: ConnectionError" in caplog.text
    assert "secret" not in caplog.text
