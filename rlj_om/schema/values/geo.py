"""Points on the Earth: distances, and the cells of a Z-order curve that cover a circle."""

import math
from typing import Any

from rlj_om.schema.values import intervals

Point = tuple[float, float]  # longitude, latitude

EARTH_RADIUS = 6_372_797.560856  # in metres; the sphere that Redis's GEO commands use
HALF_WAY_ROUND = math.pi * EARTH_RADIUS
METRES = {"m": 1.0, "km": 1000.0, "mi": 1609.34, "ft": 0.3048}
_BITS = 26  # for each axis, as in Redis's geohash
_MAX_CELLS = 24
_TOKEN = "g%013x"  # of a cell


def point(value: Any) -> Point:
    """Read a point from the text "longitude,latitude", a pair, or an object with those attributes."""
    if isinstance(value, str):
        value = value.split(",")
    elif not isinstance(value, tuple):
        value = (value.longitude, value.latitude)
    longitude, latitude = value
    return (float(longitude), float(latitude))


def distance(a: Point, b: Point) -> float:
    """Return the metres between two points along the great circle, by the haversine formula."""
    lat_a, lat_b = math.radians(a[1]), math.radians(b[1])
    across = math.sin(math.radians(b[0] - a[0]) / 2) ** 2 * math.cos(lat_a) * math.cos(lat_b)
    return 2 * EARTH_RADIUS * math.asin(min(1.0, math.sqrt(math.sin((lat_b - lat_a) / 2) ** 2 + across)))


def _grid_position(degrees: float, limit: float) -> int:
    """Return the number of the grid cell, along one axis from -limit to limit, that holds an angle."""
    return max(0, min(int((degrees + limit) / (2 * limit) * (1 << _BITS)), (1 << _BITS) - 1))


def _interleave(x: int, y: int) -> int:
    """Return a cell's position on the Z-order curve, by alternating the bits of its two coordinates."""
    # Reading binary digits in base 4 puts a zero bit between them.
    return int(f"{x:b}", 4) << 1 | int(f"{y:b}", 4)


def token(at: Point) -> str:
    """Return a point's index token, which names the smallest cell that holds it."""
    return _TOKEN % _interleave(_grid_position(at[0], 180), _grid_position(at[1], 90))


def cover(centre: Point, metres: float) -> list[tuple[str, str]]:
    """Return closed ranges of tokens that together hold every point within `metres` of `centre`.

    It takes the circle's bounding box, and coarsens the grid until a few cells cover that.
    """
    longitude, latitude = centre
    angle = (float(max(0, min(HALF_WAY_ROUND, metres))) + 1) / EARTH_RADIUS  # the extra metre absorbs rounding
    reach = math.degrees(angle)
    south, north = _grid_position(latitude - reach, 90), _grid_position(latitude + reach, 90)
    if abs(latitude) + reach >= 90:  # a pole is inside, so every longitude is
        spans = [(-180.0, 180.0)]
    else:
        width = math.degrees(math.asin(min(1.0, math.sin(angle) / math.cos(math.radians(latitude)))))
        shifted = [(longitude - width + turn, longitude + width + turn) for turn in (-360, 0, 360)]
        spans = [(west, east) for west, east in shifted if east >= -180 and west <= 180]
    steps = [(_grid_position(west, 180), _grid_position(east, 180)) for west, east in spans]

    shift = max(0, (north - south).bit_length() - 2)
    while True:
        rows = range(south >> shift, (north >> shift) + 1)
        columns = [range(west >> shift, (east >> shift) + 1) for west, east in steps]
        if len(rows) * sum(map(len, columns)) <= _MAX_CELLS:
            break
        shift += 1
    cells = [_interleave(x, y) for span in columns for x in span for y in rows]
    runs = intervals.merged((cell << 2 * shift, (cell + 1) << 2 * shift) for cell in cells)
    return [(_TOKEN % first, _TOKEN % (end - 1)) for first, end in runs]
