"""Points on the Earth: distances, and the cells of a Z-order curve that cover a circle."""

import math
from typing import Any

from rlj_om.schema.values import intervals

Point = tuple[float, float]  # longitude, latitude

EARTH_RADIUS = 6_372_797.560856  # in metres; the sphere that Redis's GEO commands use
HALF_WAY_ROUND = math.pi * EARTH_RADIUS
METRES = {"m": 1.0, "km": 1000.0, "mi": 1609.34, "ft": 0.3048}
_BITS = 26  # for each axis, as in Redis's geohash
_MOST_CELLS = 24
_TOKEN = "g%013x"  # of a cell


def point(value: Any) -> Point:
    if isinstance(value, str):
        value = value.split(",")
    elif not isinstance(value, tuple):
        value = (value.longitude, value.latitude)
    longitude, latitude = value
    return (float(longitude), float(latitude))


def distance(a: Point, b: Point) -> float:
    """Metres along the great circle."""
    lat_a, lat_b = math.radians(a[1]), math.radians(b[1])
    across = math.sin(math.radians(b[0] - a[0]) / 2) ** 2 * math.cos(lat_a) * math.cos(lat_b)
    return 2 * EARTH_RADIUS * math.asin(min(1.0, math.sqrt(math.sin((lat_b - lat_a) / 2) ** 2 + across)))


def _step(degrees: float, limit: float) -> int:
    return max(0, min(int((degrees + limit) / (2 * limit) * (1 << _BITS)), (1 << _BITS) - 1))


def _interleave(x: int, y: int) -> int:
    # Reading binary digits in base 4 puts a zero bit between them.
    return int(f"{x:b}", 4) << 1 | int(f"{y:b}", 4)


def token(at: Point) -> str:
    return _TOKEN % _interleave(_step(at[0], 180), _step(at[1], 90))


def cover(centre: Point, metres: float) -> list[tuple[str, str]]:
    """Closed ranges of tokens that together hold every point within `metres` of `centre`."""
    longitude, latitude = centre
    angle = (float(max(0, min(HALF_WAY_ROUND, metres))) + 1) / EARTH_RADIUS  # the extra metre absorbs rounding
    reach = math.degrees(angle)
    south, north = _step(latitude - reach, 90), _step(latitude + reach, 90)
    if abs(latitude) + reach >= 90:  # a pole is inside, so every longitude is
        spans = [(-180.0, 180.0)]
    else:
        width = math.degrees(math.asin(min(1.0, math.sin(angle) / math.cos(math.radians(latitude)))))
        shifted = [(longitude - width + turn, longitude + width + turn) for turn in (-360, 0, 360)]
        spans = [(west, east) for west, east in shifted if east >= -180 and west <= 180]
    steps = [(_step(west, 180), _step(east, 180)) for west, east in spans]

    shift = max(0, (north - south).bit_length() - 2)
    while True:
        rows = range(south >> shift, (north >> shift) + 1)
        columns = [range(west >> shift, (east >> shift) + 1) for west, east in steps]
        if len(rows) * sum(map(len, columns)) <= _MOST_CELLS:
            break
        shift += 1
    cells = [_interleave(x, y) for span in columns for x in span for y in rows]
    runs = intervals.merged((cell << 2 * shift, (cell + 1) << 2 * shift) for cell in cells)
    return [(_TOKEN % first, _TOKEN % (end - 1)) for first, end in runs]
