from decimal import Decimal

from models.client import Client
from rlj_om import Field, JsonModel, Rel, relation


class Order(JsonModel, index=True):
    id: int = Field(primary_key=True)
    clientid: int | None = Field(index=True, foreign_key="Client.id")
    name: str
    total: Decimal = Field(index=True)
    client: Rel[Client | None] = relation()
