"""The FastAPI shop, through HTTP."""

import pytest
from fastapi.testclient import TestClient

from models import Client, Order
from models.shop import app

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
    assert http.get("/clients").json() == clients
    assert http.get("/clients?offset=1&limit=1").json() == clients[1:2]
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
