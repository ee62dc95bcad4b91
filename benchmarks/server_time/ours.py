"""rlj-om's calls, on a table with a foreign key and two indexes."""

from datetime import datetime
from decimal import Decimal

import rlj_om
from benchmarks.data import load
from rlj_om import Field, JsonModel


class Shop(JsonModel, index=True):
    id: int = Field(primary_key=True)
    name: str
    email: str


class Sale(JsonModel, index=True):
    id: int = Field(primary_key=True)
    shopid: int = Field(foreign_key=Shop.id)
    state: str = Field(index=True)
    price: Decimal = Field(index=True)
    made: datetime
    hits: int


def set_up(url, shops, sales, exclusive):
    """Stores the rows, and returns the model of a sale and the async function that inserts one."""
    Shop.Meta.exclusive = Sale.Meta.exclusive = exclusive
    rlj_om.connect(url)
    rlj_om.migrate(Shop, Sale)
    load(Shop, shops)
    load(Sale, sales)
    return Sale, lambda row: Sale(**row).asave()
