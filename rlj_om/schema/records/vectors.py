"""Which vectors an index can measure distances to."""

import math
from collections.abc import Sequence
from typing import Any

from rlj_om.schema.records.record import Index

_LENGTHS = {"FLOAT32": (1e-22, 1e19), "FLOAT64": (1e-161, 1e154)}  # of vectors whose squares the type holds


def option(index: Index, name: str) -> str:
    """Return one of a vector index's RediSearch attributes, such as TYPE."""
    words = index.options.split()
    return words[words.index(name) + 1]


def typecode(options: Any) -> str:
    """Return how the numbers of a reference vector are packed, as `array` and `struct` name it."""
    return "f" if options.type.name == "FLOAT32" else "d"


def is_measurable(index: Index, vector: Sequence[float]) -> bool:
    """Tell whether distances to a vector are numbers. If not, it upsets RediSearch's ranking of all the others."""
    length = math.hypot(*vector)
    least, most = _LENGTHS[option(index, "TYPE")]
    return length < most and (length > least or option(index, "DISTANCE_METRIC") != "COSINE")
