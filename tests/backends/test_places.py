"""Radius, distance and nearest N, against brute force."""

import math
from random import Random

import pytest

import rlj_om
from rlj_om import Coordinates, Field, GeoFilter, func
from rlj_om.schema.values import geo
from tests.support.lookup_tables import id_pairs, id_set, ids, in_pages, model, stages

SPOTS = [(0, 90), (0, -90), (180, 0), (-180, 60), (0, 0), (10, 86), (-115.17, 36.12)]


def somewhere(random):
    """Near a pole, the date line or a city, at any scale."""
    (longitude, latitude), spread = random.choice(SPOTS), 10 ** random.uniform(-6, 2.3)
    if random.random() < 0.1:
        return longitude, latitude
    longitude = (longitude + random.uniform(-spread, spread) + 180) % 360 - 180
    latitude += random.uniform(-spread, spread) / 2.5
    return longitude, math.copysign(180, latitude) - latitude if abs(latitude) > 90 else latitude


def stored(point):
    return f"{point[0]},{point[1]}"


def metres(row, centre):
    return geo.distance(geo.point(row.at), centre)


def test_distance_agrees_with_the_angle_between_vectors():
    def vector(point):
        longitude, latitude = map(math.radians, point)
        return math.cos(latitude) * math.cos(longitude), math.cos(latitude) * math.sin(longitude), math.sin(latitude)

    random = Random(1)
    for _ in range(2000):
        a, b = somewhere(random), somewhere(random)
        apart, together = math.dist(vector(a), vector(b)), math.dist(vector(a), [-x for x in vector(b)])
        assert geo.distance(a, b) == pytest.approx(2 * math.atan2(apart, together) * geo.EARTH_RADIUS, abs=0.5)


def test_the_cells_of_a_circle_hold_the_points_on_its_edge():
    random = Random(2)
    for _ in range(10_000):
        centre, point = somewhere(random), somewhere(random)
        cells = geo.cover(centre, geo.distance(centre, point))
        assert len(cells) <= 24
        assert any(first <= geo.token(point) <= last for first, last in cells), (centre, point)


def test_circles_and_nearest(any_db, page_budget):
    random = Random(3)
    Car = model(any_db, any_db.base(), at=(Coordinates | None, Field(index=True)))

    def fields(_):
        return {"at": None if random.random() < 0.05 else stored(somewhere(random))}

    for rows in stages(any_db, Car, fields, random, page_budget):
        placed = [row for row in rows if row.at]
        for _ in range(5):
            centre, count = somewhere(random), random.randint(1, 12)
            distance = func.distance(Car.at, GeoFilter(*centre, 1, "m"))
            radius = random.choice([10 ** random.uniform(-1, 7.5), metres(random.choice(placed), centre) or 1])
            inside = [row for row in placed if metres(row, centre) <= radius]
            assert id_set(Car.find(Car.at == GeoFilter(*centre, radius, "m"))) == id_set(inside)
            assert id_set(Car.find(distance < radius)) == id_set(r for r in inside if metres(r, centre) < radius)
            assert Car.find(Car.at == GeoFilter(*centre, radius, "m")).count() == len(inside)
            nearest = sorted(rows, key=lambda row: (metres(row, centre) if row.at else -1, row.id))
            assert ids(Car.find().sort_by(distance).limit(count)) == ids(nearest[:count])
            located = [row for row in nearest if row.at]
            assert ids(Car.find(Car.at != None).sort_by(distance).limit(count)) == ids(located[:count])
    assert [row.id for page in in_pages(Car.find().sort_by(distance), 25) for row in page] == ids(nearest)


@pytest.mark.parametrize(("unit", "size"), [("m", 1), ("km", 1000), ("mi", 1609.34), ("ft", 0.3048)])
def test_units(each_backend, unit, size):
    Car = model(each_backend, each_backend.base(), at=(Coordinates, Field(index=True)))
    away = metres(Car(id=1, at="1,1").save(), (0, 0)) / size

    assert [Car.find(Car.at == GeoFilter(0, 0, away * scale, unit)).count() for scale in (0.9999, 1.0001)] == [0, 1]


@pytest.mark.parametrize("indexed", [True, False], ids=["indexed", "read-once"])
def test_a_radius_joins_two_tables(any_db, page_budget, indexed):
    random, Base = Random(4), any_db.base()
    Shop = model(any_db, Base, "Shop", at=Coordinates | None, reach=float | None)
    Car = model(any_db, Base, "Car", at=(Coordinates | None, Field(index=indexed)))
    reaches = [None, -1, 0, 50, 5e3, 1e6, 3e7]
    shops = [Shop(id=n, at=stored(somewhere(random)) if n else None, reach=reaches[n % 7]) for n in range(15)]
    Shop.add(shops)

    def fields(n):
        return {"at": stored(somewhere(random)) if n % 20 else None}

    def expected(cars, reach):
        pairs = []
        for shop in shops:
            known = shop.at and reach(shop) is not None
            near = [car for car in cars if known and car.at and metres(car, geo.point(shop.at)) <= reach(shop)]
            pairs += [(shop, car) for car in near or [None]]
        return id_pairs(pairs)

    for cars in stages(any_db, Car, fields, random, page_budget, count=40):
        fixed = Shop.find().left_join(Car, func.distance(Car.at, Shop.at) <= 2000)
        assert id_pairs(fixed) == expected(cars, lambda _: 2000)
        own = Shop.find().left_join(Car, Shop.reach >= func.distance(Shop.at, Car.at))
        assert id_pairs(own) == expected(cars, lambda shop: shop.reach)


def test_a_count_reads_only_the_rows_on_the_circles_edge(each_backend):
    Car = model(each_backend, each_backend.base(), at=(Coordinates, Field(index=True)))
    cars = [Car(id=n, at=stored((n % 20 / 100 - 0.1, n // 20 / 100 - 0.1))) for n in range(400)]
    Car.add(cars)
    radius = metres(cars[45], (0, 0))
    with rlj_om.trace() as calls:
        count = Car.find(Car.at == GeoFilter(0, 0, radius, "m")).count()
    assert count == sum(metres(car, (0, 0)) <= radius for car in cars) > 200
    assert calls[0].rows_read < 20
