"""A table with every kind of value, index and constraint that a write of one row keeps up."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum

from rlj_om import Field, Rollup
from tests.support.orders import Address


class State(Enum):
    NEW = "new"
    PAID = "a/b"


def sales(base, prepared=False):
    """With `prepared`, it has only what the prepared save can keep up."""

    class Shop(base):
        id: str = Field(primary_key=True)

    class Sale(base):
        id: int = Field(primary_key=True)
        shopid: str | None = Field(default=None, foreign_key="Shop.id")
        code: str | None = Field(default=None, unique=True, case_sensitive=False)
        state: State = Field(default=State.NEW, index=True)
        total: Decimal | None = Field(default=None, index=True)
        weight: float = Field(default=0, index=True)
        done: bool = False if prepared else Field(default=False, index=True)
        made: datetime | None = Field(default=None, index=True)
        due: date | None = None if prepared else Field(default=None, index=True)
        tags: list[str] = [] if prepared else Field(default=[], index=True, case_sensitive=False)
        address: Address | None = None

        class Meta:
            indexes = [("state", "-made"), ("-shopid", "-total", "due")]
            indexes += [("address__city", "done")] if prepared else []
            unique_together = [] if prepared else [("shopid", "due")]
            rollups = [Rollup(by=("state", "shopid"), sum="total"), Rollup(by=())]

    Shop.add([Shop(id="a b"), Shop(id="c")])
    return Shop, Sale


ROWS = [
    {},
    {"shopid": "a b", "code": "X1", "state": State.PAID, "total": "19.90", "weight": 0.1 + 0.2, "done": True},
    {"total": "-0.005", "weight": -1e22, "made": datetime(2024, 2, 29, 1, 2, 3, 4, UTC), "due": date(1969, 1, 31)},
    {"total": "1200", "made": datetime(1960, 3, 1, tzinfo=timezone(-timedelta(minutes=210))), "due": date(2100, 3, 1)},
    {"shopid": "a b", "due": date(2020, 1, 1), "tags": ["A", "b", "a"], "address": {"city": "Осло"}, "total": 0},
]
