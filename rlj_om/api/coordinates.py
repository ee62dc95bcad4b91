"""redis-om's `Coordinates`, made to work for more than one field of a model."""

from typing import Annotated, Any, get_args

import redis_om
from pydantic import BeforeValidator, TypeAdapter
from pydantic_extra_types.coordinate import Coordinate, Latitude, Longitude

_POINT, *_AS_TEXT = get_args(redis_om.Coordinates)
_checked = TypeAdapter(tuple[Latitude, Longitude]).validator.validate_python


def _from_pair(value: Any) -> Any:
    """Turn a (latitude, longitude) pair into a Coordinate, and leave any other value as it is.

    Pydantic reuses the first field's inner schema for the second, and that schema takes no pair.
    """
    return Coordinate(*_checked(value)) if isinstance(value, (tuple, list)) and len(value) == 2 else value


Coordinates: Any = Annotated[_POINT, BeforeValidator(_from_pair), *_AS_TEXT]
