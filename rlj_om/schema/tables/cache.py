"""The setting that keeps a table in each process's memory."""

import math
from dataclasses import dataclass
from typing import ClassVar

from rlj_om.errors import SchemaError


@dataclass(frozen=True)
class Cache:
    """Keeps a model's table in the memory of each process that reads it, as `Meta.cache = Cache(max_lag=1)`.

    With `max_lag=0` a read first catches up, in one small round trip, so its answer is exactly the server's.
    Otherwise it may be that many seconds behind other processes, and is never behind its own.
    `max_bytes` limits the memory for this model's rows, of all tenants together. Past it, reads go to the server.
    """

    max_lag: float = 0
    max_bytes: int = 256 * 2**20

    _is_used: ClassVar[bool] = False  # a program that makes none is spared looking for cached tables in each query

    def __post_init__(self) -> None:
        lag: object = self.max_lag
        size: object = self.max_bytes
        if isinstance(lag, bool) or not isinstance(lag, int | float) or not 0 <= lag < math.inf:
            raise SchemaError(f"Cache's max_lag is a number of seconds, 0 or more, not {lag!r}.")
        if isinstance(size, bool) or not isinstance(size, int) or size <= 0:
            raise SchemaError(f"Cache's max_bytes is a whole number above 0, not {size!r}.")
        Cache._is_used = True
