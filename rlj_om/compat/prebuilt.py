"""Builds validators and serializers that follow a changed core schema.

Left to itself, pydantic-core ignores the schema of a finished class, and reuses what was built for that class.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import pydantic

T = TypeVar("T")

_CAN_REFUSE_PREBUILT = tuple(map(int, pydantic.VERSION.split(".")[:2])) >= (2, 13)
_marking = threading.RLock()


def build_without_prebuilt(builder: Callable[..., T], classes: Iterable[Any], *arguments: Any) -> T:
    """Call SchemaValidator or SchemaSerializer, so that it follows the given schema and reuses nothing.

    `classes` are the models and dataclasses in the schema.
    """
    if _CAN_REFUSE_PREBUILT:
        return builder(*arguments, _use_prebuilt=False)
    # With pydantic 2.12, the core takes only True itself to mean finished. To other threads, 1 still means the same.
    with _marking:
        finished = [cls for cls in classes if vars(cls).get("__pydantic_complete__") is True]
        try:
            for cls in finished:
                cls.__pydantic_complete__ = 1
            return builder(*arguments)
        finally:
            for cls in finished:
                cls.__pydantic_complete__ = True
