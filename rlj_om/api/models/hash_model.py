"""`HashModel`, and the times to live of its fields."""

from typing import TYPE_CHECKING, Any

from rlj_om.api.expressions.sources import table_of
from rlj_om.api.models.model import RedisModel
from rlj_om.api.writes import changes, one_row
from rlj_om.api.writes.changes import Seconds
from rlj_om.errors import QueryError
from rlj_om.schema.evolution.field_expiry import in_seconds
from rlj_om.wire.drivers import arun, run
from rlj_om.wire.effects import Op
from rlj_om.write.field_expiry import ExpireField

if TYPE_CHECKING:

    class StockHashModel: ...
else:
    from redis_om import HashModel as StockHashModel


def _expire(row: Any, name: str, seconds: float | None, **conditions: bool) -> Op[int]:
    """Return the operation that sets a field's time to live, or clears it if `seconds` is None."""
    table, chosen = table_of(type(row)), [condition for condition, wanted in conditions.items() if wanted]
    if len(chosen) > 1:
        raise QueryError(f"Give at most one of nx, xx, gt and lt, not {' and '.join(chosen)}.")
    if seconds is not None and name in table.model.model_fields:
        changes.check_expirable(table, name)
    return changes.write_intents(ExpireField(table, row, name, seconds, next(iter(chosen), None)))


class HashModel(RedisModel, StockHashModel):
    """A model of single values, whose rows redis-om keeps in hashes. It is a subclass of redis-om's."""

    __hashes__ = True

    def expire_field(
        self, field_name: str, seconds: Seconds, nx: bool = False, xx: bool = False, gt: bool = False, lt: bool = False
    ) -> int:
        """Make the field read as its default after this long.

        `nx`, `xx`, `gt` and `lt` are the conditions of Redis's HEXPIRE. Return 1 if the time was set, 0 if a condition
        was not met, 2 if the value has gone at once, or -2 if the field has no value.
        """
        return run(_expire(self, field_name, in_seconds(seconds), nx=nx, xx=xx, gt=gt, lt=lt))

    async def aexpire_field(
        self, field_name: str, seconds: Seconds, nx: bool = False, xx: bool = False, gt: bool = False, lt: bool = False
    ) -> int:
        """Do as `expire_field` does, without blocking the event loop."""
        return await arun(_expire(self, field_name, in_seconds(seconds), nx=nx, xx=xx, gt=gt, lt=lt))

    def persist_field(self, field_name: str) -> int:
        """Clear the field's time to live. Return 1; -1 if it had none; or -2 if it has no value."""
        return run(_expire(self, field_name, None))

    async def apersist_field(self, field_name: str) -> int:
        """Do as `persist_field` does, without blocking the event loop."""
        return await arun(_expire(self, field_name, None))

    def field_ttl(self, field_name: str) -> int:
        """Return the whole seconds that the field has left; -1 if it will not expire; or -2 if it has no value."""
        return run(one_row.field_ttl(self, field_name))

    async def afield_ttl(self, field_name: str) -> int:
        """Do as `field_ttl` does, without blocking the event loop."""
        return await arun(one_row.field_ttl(self, field_name))
