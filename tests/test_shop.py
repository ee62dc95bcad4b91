"""The FastAPI shop, through HTTP."""

import asyncio
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx
import pytest
from fastapi.testclient import TestClient

import rlj_om
from models import Client, Order, worker
from models.sales import Line, Payment, Product, Shipment
from models.shop import app, live_orders, mail_shipments

ORDERS = [
    {"id": 1, "clientid": 1, "name": "Car", "total": "100.00"},
    {"id": 2, "clientid": 2, "name": "Dress", "total": "0.10"},
    {"id": 3, "clientid": 2, "name": "Туфельки", "total": "0.20"},
]


@pytest.fixture
def http(rlj_db):
    with TestClient(app) as http:
        for number, name in enumerate(["Vasya", "Маша", "Petya"], 1):
            assert http.post("/clients", json={"id": number, "name": name}).status_code == 201
        for order in ORDERS:
            assert http.post("/orders", json=order).json() == order
        yield http


def test_clients_come_with_their_orders(http):
    clients = [
        {"id": 1, "name": "Vasya", "orders": ORDERS[:1]},
        {"id": 2, "name": "Маша", "orders": ORDERS[1:]},
        {"id": 3, "name": "Petya", "orders": []},
    ]
    assert http.get("/clients").json() == {"items": clients, "next": None, "previous": None}
    cursor = http.get("/clients?limit=1").json()["next"]
    assert http.get(f"/clients?limit=1&cursor={cursor}").json()["items"] == clients[1:2]
    assert http.get(f"/clients?cursor={cursor[1:]}").status_code == 400
    assert http.get("/clients/2").json() == clients[1]


def test_revenue_is_exact_and_has_every_client(http):
    rows = [tuple(row.values()) for row in http.get("/revenue").json()]
    assert rows == [(1, "Vasya", 1, "100.00"), (2, "Маша", 2, "0.30"), (3, "Petya", 0, "0")]


def test_conflicts_and_constraints_are_409(http):
    before = http.get("/clients").json()
    refused = [
        http.post("/clients", json={"id": 1, "name": "Again"}),
        http.post("/orders", json=ORDERS[0]),
        http.post("/orders", json={**ORDERS[0], "id": 4, "clientid": 9}),
        http.delete("/clients/1"),
        http.patch("/orders/1", json={"was": "90", "total": "80"}),
    ]
    assert [response.status_code for response in refused] == [409] * 5
    assert "Client 9" in refused[2].json()["detail"]
    assert http.get("/clients").json() == before


def test_a_change_between_the_read_and_the_write_is_409(http, monkeypatch):
    read = Order.aget

    async def overtaken(key):
        order = await read(key)
        await (await read(key)).aupdate(total=1)
        return order

    monkeypatch.setattr(Order, "aget", overtaken)
    assert http.patch("/orders/1", json={"was": "100", "total": "80"}).status_code == 409
    assert Order.get(1).total == 1


def test_changes(http):
    assert http.patch("/orders/1", json={"was": "100", "total": "80.50"}).json()["total"] == "80.50"
    assert [http.delete(path).status_code for path in ("/orders/1", "/clients/1")] == [204, 204]
    assert Client.get_many([1]) == [None]


def test_missing_rows_are_404_and_bad_ones_422(http):
    missing = [
        http.get("/clients/9"),
        http.delete("/clients/9"),
        http.delete("/orders/9"),
        http.patch("/orders/9", json={"was": "1", "total": "2"}),
    ]
    assert [response.status_code for response in missing] == [404] * 4
    assert http.post("/orders", json={**ORDERS[0], "total": "lots"}).status_code == 422


def test_the_schema_describes_relations(http):
    assert '"orders"' in http.get("/openapi.json").text


def at_once(requests):
    """Each is a path, a body and headers."""

    async def send():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop") as http:
            return await asyncio.gather(*(http.post(path, json=body, headers=head) for path, body, head in requests))

    return asyncio.run(send())


def test_racing_checkouts_sell_each_shops_stock_once(each_backend):
    shops = {f"{each_backend.base().Meta.global_key_prefix}": stock for stock in (3, 5)}
    for shop, stock in shops.items():
        with TestClient(app, headers={"X-Shop": shop}) as http:
            assert http.post("/clients", json={"name": shop}).json()["id"] == 1
            for sku, left in (("tea", 100), ("cup", stock)):
                assert http.put("/products", json={"sku": sku, "price": "1.10", "stock": left}).status_code == 200
    basket = {"clientid": 1, "items": {"tea": 2, "cup": 1}}
    responses = at_once([("/checkout", basket, {"X-Shop": shop}) for shop in shops for _ in range(10)])
    assert Counter(response.status_code for response in responses) == {201: 8, 409: 12}
    for shop, sold in shops.items():
        with rlj_om.using(prefix=shop):
            assert dict(Product.find().select("sku", "stock")) == {"tea": 100 - 2 * sold, "cup": 0}
            assert ([str(order.total) for order in Order.find()], Line.find().count()) == (["3.30"] * sold, 2 * sold)


def test_an_order_is_paid_and_shipped_once(http):
    keys = {1: ["a"] * 6, 2: ["b", "c", "d"], 3: ["e"]}
    responses = at_once([(f"/orders/{id}/payment", None, {"Idempotency-Key": k}) for id in keys for k in keys[id]])
    assert len({response.text for response in responses[:6]}) == 1 and responses[0].json()["amount"] == "100.00"
    assert sorted(response.status_code for response in responses[6:9]) == [201, 409, 409]
    assert http.post("/orders/2/payment", headers={"Idempotency-Key": "a"}).status_code == 422
    assert Payment.find().count() == 3

    sent = []
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda _: worker.work(lambda row: sent.append(row.order.name), batch=1), range(8))) == 3
    assert sorted(sent) == sorted(order["name"] for order in ORDERS)


def test_a_failed_shipment_is_taken_again_after_its_lease(http, monkeypatch):
    http.post("/orders/1/payment", headers={"Idempotency-Key": "a"})
    assert (worker.work(lambda _: 1 / 0), worker.work(print)) == (1, 0)
    monkeypatch.setattr(worker, "LEASE", timedelta(0))
    assert worker.work(lambda _: None) == 1
    assert Shipment.find().select("state", "tries").all() == [("sent", 2)]


def test_the_live_list_follows_the_orders(http):
    shipments = [Shipment.create(orderid=key) for key in (1, 2, 3)]

    async def two_events():
        events = (await live_orders(limit=2)).body_iterator
        first = await anext(events)
        await shipments[2].aupdate(state="sent")
        second = await asyncio.wait_for(anext(events), 20)
        await events.aclose()
        return first, second

    lists = [json.loads(event.removeprefix(b"data: ")) for event in asyncio.run(two_events())]
    assert lists == [[{"id": 3, "state": state}, {"id": 2, "state": "due"}] for state in ("due", "sent")]


def test_each_sent_shipment_gets_one_mail(rlj_db):
    mails = []

    async def send(text):
        mails.append(text)

    Shipment.create(order=Order.create(id=7, clientid=None, name="Tea", total=1))
    worker.work(lambda _: None)
    for _ in range(2):
        asyncio.run(mail_shipments(send, follow=False))
    assert mails == ["Your order 7 is on its way."]
