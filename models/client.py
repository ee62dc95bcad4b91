"""Clients and their orders. Each names the other, so they share a module."""

from decimal import Decimal

from rlj_om import Field, JsonModel, Rel, relation


class Client(JsonModel, index=True):
    id: int = Field(default=None, primary_key=True, auto=True)
    name: str = Field(index=True)
    orders: Rel[list["Order"]] = relation()


class Order(JsonModel, index=True):
    id: int = Field(default=None, primary_key=True, auto=True)
    clientid: int | None = Field(index=True, foreign_key="Client.id")
    name: str
    total: Decimal = Field(index=True)
    client: Rel[Client | None] = relation()

    class Meta:
        model_key_prefix = "models.order.Order"
