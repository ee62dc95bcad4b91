"""redis-om's calls, which check no foreign key."""

from datetime import datetime
from decimal import Decimal
from itertools import islice

import aredis_om
import redis.asyncio
from redis_om import Field, JsonModel, Migrator, get_redis_connection


class Sale(JsonModel, index=True):
    id: int = Field(primary_key=True)
    shopid: int = Field(index=True)
    state: str = Field(index=True)
    price: Decimal = Field(index=True)
    made: datetime
    hits: int


class AsyncSale(aredis_om.JsonModel, index=True):
    id: int = aredis_om.Field(primary_key=True)
    shopid: int
    state: str
    price: Decimal
    made: datetime
    hits: int

    class Meta:
        model_key_prefix = Sale.Meta.model_key_prefix


def set_up(url, _shops, sales, _exclusive):
    """Stores the rows, and returns the model of a sale and the async function that inserts one."""
    Sale.Meta.database = get_redis_connection(url=url)
    Migrator().run()
    pool = redis.asyncio.BlockingConnectionPool.from_url(url, max_connections=50, decode_responses=True)
    AsyncSale.Meta.database = redis.asyncio.Redis(connection_pool=pool)
    while batch := [Sale(**row) for row in islice(sales, 5000)]:
        Sale.add(batch)
    return Sale, lambda row: AsyncSale(**row).save()
