"""A query that makes no sense raises QueryError, naming the fix, before anything is sent."""

import math
import re

import pytest

import rlj_om
from rlj_om import QueryError, alias, exists, func
from tests.support.chinook import Album, Artist, Customer, Employee, Genre, Invoice, Track
from tests.support.proxy import proxy

ROCK = Genre(GenreId=1, Name="Rock")
TRACKS, SALES = Track.find(), Customer.find().left_join(Invoice)

MISTAKES = {
    "no key": (lambda: Artist.find().join(Genre), "No foreign key links Genre with Artist. Give the equality"),
    "no key in exists": (lambda: Artist.find(exists(Genre)), "No foreign key links"),
    "two keys": (lambda: Employee.find().join(alias(Employee, "boss")), "Employee.ReportsTo == boss.EmployeeId"),
    "a table twice": (lambda: Employee.find().join(Employee), "alias(Employee)"),
    "not a model": (lambda: TRACKS.join("Album"), "not a table's model"),
    "another model's field": (lambda: Track.find(Album.AlbumId == 1), "Album.AlbumId is not in this query"),
    "the same, sorted": (lambda: TRACKS.sort_by(Album.Title), ".join(Album)"),
    "the same, selected": (lambda: TRACKS.select(Album.Title), ".join(Album)"),
    "a table joined later": (lambda: Artist.find().join(Album, Track.Name == "x").join(Track), "Track.Name is not"),
    "and": (lambda: Track.find(Track.Name == "a" and Track.Bytes > 1), "(a) & (b)"),
    "not": (lambda: Track.find(not Track.Bytes > 1), "~(a)"),
    "chained": (lambda: Track.find(1 < Track.Bytes < 3), "(1 < x) & (x < 3)"),
    "in": (lambda: Track.find(Track.Bytes in [1, 2]), "x << [1, 2]"),
    "is": (lambda: Track.find(Track.Bytes is None), "Order.clientid == None"),
    "no brackets": (lambda: Track.find(Track.Bytes > 1 & Track.TrackId), "Add brackets"),
    "an instance's field": (lambda: Genre.find(ROCK.Name == "Rock"), "not one of an instance"),
    "a bare field": (lambda: Track.find(Track.Name), "is not a condition"),
    "text for a number": (lambda: Track.find(Track.Bytes == "1"), "Track.Bytes holds a number"),
    "a number for text": (lambda: Track.find(Track.Name << ["a", 1]), "Track.Name holds text"),
    "a bool for a number": (lambda: Track.find(Track.Bytes == True), "this bool"),
    "nan": (lambda: Track.find(Track.UnitPrice > math.nan), "Track.UnitPrice holds a number"),
    "not a time": (lambda: Invoice.find(Invoice.InvoiceDate > "2021"), "holds a datetime"),
    "a model for its key": (lambda: Track.find(Track.GenreId == ROCK), "this Genre"),
    "unlike fields": (lambda: Track.find(Track.Name == Track.Bytes), "Compare fields of one type"),
    "a prefix of a number": (lambda: Track.find(Track.Bytes.startswith("1")), "is for text"),
    "text times two": (lambda: TRACKS.select(Track.Name * 2), "Use numbers"),
    "a subquery": (lambda: Track.find(Track.GenreId << Genre.find()), "use exists()"),
    "a misspelt name": (lambda: TRACKS.sort_by("-Nmae"), "Track has no field Nmae"),
    "a negative limit": (lambda: TRACKS.limit(-1), "0 or more"),
    "an empty select": (lambda: TRACKS.select(), "at least one field"),
    "a sum of text": (lambda: TRACKS.select(func.sum(Track.Name)), "is for numbers"),
    "an aggregate in where": (lambda: SALES.where(func.count() > 1), "having()"),
    "nested aggregates": (lambda: SALES.select(func.max(func.count())), "cannot be nested"),
    "ungrouped": (lambda: SALES.group_by(Customer.City).select(Invoice.Total), "Invoice.Total has many values"),
    "distinct, sorted by another": (lambda: TRACKS.select("Name").distinct().sort_by("Bytes"), "Select it too"),
    "after, without the key": (lambda: TRACKS.select("Name").sort_by("Name").after(("a",)), "Track.TrackId"),
    "after another's row": (lambda: TRACKS.after(ROCK), "a row that this query returned"),
    "after a key": (lambda: TRACKS.after(5), "a row that this query returned"),
    "after a wrong value": (lambda: TRACKS.select("TrackId").after(("5",)), "a row that this query returned"),
    "after a wrong dict": (lambda: TRACKS.values().after({"TrackId": 5}), "a row that this query returned"),
    "including a field": (lambda: Artist.find().include(Artist.Name), "include() takes relations"),
    "including another's": (lambda: Artist.find().include(Album.tracks), "Nest it"),
    "nesting another's": (lambda: Artist.find().include(Artist.albums.include(Artist.albums)), "holds Album rows"),
    "a relation as a field": (lambda: Artist.find(Artist.albums == []), "any("),
}


@pytest.fixture
def wire(shared_server):
    with proxy(shared_server("redis8"), delay=0) as counting, rlj_om.connected(counting.url):
        yield counting


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_names_its_fix(wire, name):
    build, message = MISTAKES[name]
    with pytest.raises(QueryError, match=re.escape(message)):
        build().all()
    assert wire.round_trips == 0


@pytest.mark.parametrize("key", ["x", "", 1.5, None, [1], True])
def test_a_key_of_the_wrong_type(wire, key):
    with pytest.raises(QueryError, match=r"Track\.TrackId"):
        Track.get(key)
    assert wire.round_trips == 0


def test_get_many_takes_a_list(wire):
    with pytest.raises(QueryError, match="list of keys"):
        Track.get_many("12")


def test_a_senseless_delete_raises(wire):
    with pytest.raises(QueryError):
        Track.find(Album.AlbumId == 1).delete()
    assert wire.round_trips == 0
