"""What the shop sells, and what follows from a sale."""

from datetime import datetime, timedelta
from decimal import Decimal
from typing import Literal

from models.client import Order
from rlj_om import Field, JsonModel, Rel, relation


class Product(JsonModel, index=True):
    sku: str = Field(primary_key=True)
    price: Decimal = Field(ge=0)
    stock: int = Field(ge=0)


class Line(JsonModel, index=True):
    orderid: int = Field(foreign_key=Order.id, on_delete="cascade")
    sku: str = Field(foreign_key="Product.sku")
    quantity: int
    price: Decimal

    class Meta:
        composite_key = ("orderid", "sku")


class Payment(JsonModel, index=True):
    request: str = Field(primary_key=True)  # the caller's idempotency key
    orderid: int = Field(foreign_key=Order.id, unique=True)
    amount: Decimal
    made: datetime = Field(auto_now_add=True)


class Shipment(JsonModel, index=True):
    id: int = Field(default=None, primary_key=True, auto=True)
    orderid: int = Field(foreign_key=Order.id, unique=True)
    state: Literal["due", "packing", "sent"] = "due"
    tries: int = 0
    changed: datetime = Field(auto_now=True)
    order: Rel[Order | None] = relation()

    class Meta:
        indexes = [("state", "changed")]
        exclusive = True
        feed = timedelta(days=7)  # from which the shop sends its mail
