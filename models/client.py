from typing import TYPE_CHECKING

from rlj_om import Field, JsonModel, Rel, relation

if TYPE_CHECKING:
    from models.order import Order


class Client(JsonModel, index=True):
    id: int = Field(primary_key=True)
    name: str = Field(index=True)
    orders: Rel[list["Order"]] = relation()
