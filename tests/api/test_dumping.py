"""Loaded relations in `model_dump()`, and in FastAPI's responses and OpenAPI."""

import json

import pydantic
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from rlj_om import Field, Rel, relation
from tests.support.small_shop import declare, stocked


@pytest.fixture
def team(each_backend):
    Base = each_backend.base()

    class Team(Base, index=True):
        id: int = Field(primary_key=True)
        team_name: str = Field(alias="teamName")
        players: Rel[list["Player"]] = relation()

    class Player(Base, index=True):
        id: int = Field(primary_key=True)
        team_id: int = Field(foreign_key=Team.id, alias="teamId")
        team: Rel[Team] = relation()

        @pydantic.model_serializer(mode="wrap")
        def labelled(self, handler, info):
            return handler(self) | (info.context or {})

    Team(id=1, teamName="a").save()
    Player(id=5, teamId=1).save()
    return Team.find().include(Team.players.include(Player.team)).first()


def test_aliases_apply_only_when_asked_for(team):
    by_name = {"id": 1, "team_name": "a", "players": [{"id": 5, "team_id": 1, "team": {"id": 1, "team_name": "a"}}]}
    by_alias = {"id": 1, "teamName": "a", "players": [{"id": 5, "teamId": 1, "team": {"id": 1, "teamName": "a"}}]}
    assert team.model_dump() == team.model_dump(by_alias=False) == json.loads(team.model_dump_json()) == by_name
    assert team.model_dump(by_alias=True) == json.loads(team.model_dump_json(by_alias=True)) == by_alias


def test_dump_options_reach_into_relations(team):
    assert team.model_dump(exclude={"players"}) == team.model_dump(round_trip=True) == {"id": 1, "team_name": "a"}
    assert team.model_dump(include={"players": {"__all__": {"team": {"id"}}}}) == {"players": [{"team": {"id": 1}}]}
    assert team.model_dump(context={"seen": True}, exclude_unset=True)["players"][0]["seen"]


def api(shop):
    Client, Order, app = shop.Client, shop.Order, FastAPI()

    @app.get("/clients")
    async def clients() -> list[Client]:
        return await Client.find().sort_by("id").include(Client.orders.include(Order.lines)).aall()

    @app.get("/orders")
    def orders() -> list[Order]:
        return Order.find().sort_by("id").include(Order.client).all()

    @app.get("/untyped")
    def untyped():
        return Client.find().sort_by("id").include(Client.orders.include(Order.lines)).all()

    @app.get("/bare", response_model=Order, response_model_exclude={"client"})
    def bare():
        return Order.find().include(Order.client).first()

    @app.post("/clients")
    async def create(client: Client) -> Client:
        return await client.asave()

    return app


def test_responses_hold_what_was_loaded(each_backend):
    shop = stocked(each_backend)
    with TestClient(api(shop)) as http:
        clients, orders = http.get("/clients").json(), http.get("/orders").json()
        assert [[(o["total"], len(o["lines"])) for o in c["orders"]] for c in clients] == [
            [("100.00", 0)],
            [("50.00", 2), ("50.10", 1)],
            [],
        ]
        assert http.get("/untyped").json() == clients
        assert [order["client"] and order["client"]["id"] for order in orders] == [1, 2, 2, None]
        assert "lines" not in orders[0] and "orders" not in orders[0]["client"]
        assert "client" not in http.get("/bare").json()

        created = http.post("/clients", json={"id": 4, "pk": "x", "orders": [{"id": 99}]}).json()
        assert created == {"id": 4, "name": None, "tags": [], "bill": None, "ship": None}
        assert shop.Order.get_many([99]) == [None]


def test_openapi_lists_relations_on_output_only(each_backend):
    schemas = api(declare(each_backend)).openapi()["components"]["schemas"]
    client, order = schemas["Client-Output"], schemas["Order"]
    assert client["properties"]["orders"]["items"] == {"$ref": "#/components/schemas/Order"}
    assert order["properties"]["client"]["anyOf"] == [{"$ref": "#/components/schemas/Client-Output"}, {"type": "null"}]
    assert order["properties"]["lines"]["items"] == {"$ref": "#/components/schemas/Line"}
    assert "orders" not in client["required"]
    assert list(schemas["Client-Input"]["properties"]) == ["id", "name", "tags", "bill", "ship"]
