"""The Chinook database, row for row against SQLite."""

from collections import Counter
from decimal import Decimal

import pytest

from rlj_om import alias, connected, desc, exists, func
from tests.support import chinook
from tests.support.chinook import (
    Album,
    Artist,
    Customer,
    Employee,
    Genre,
    Invoice,
    InvoiceLine,
    Playlist,
    PlaylistTrack,
    Track,
    as_in_sqlite,
)

Boss, Neighbour = alias(Employee), alias(Customer)

# query, its FROM clause in SQL, rows, rows whose last table has no match
JOINS = {
    "albums": (Artist.find().left_join(Album), "Artist a left join Album b on a.ArtistId = b.ArtistId", 418, 71),
    "tracks": (
        Artist.find().left_join(Album).left_join(Track),
        "Artist a left join Album b on a.ArtistId = b.ArtistId left join Track c on b.AlbumId = c.AlbumId",
        3574,
        71,
    ),
    "sales": (
        Track.find().left_join(InvoiceLine),
        "Track a left join InvoiceLine b on a.TrackId = b.TrackId",
        3759,
        1519,
    ),
    "playlists": (
        Playlist.find().left_join(PlaylistTrack),
        "Playlist a left join PlaylistTrack b on a.PlaylistId = b.PlaylistId",
        8719,
        4,
    ),
    "managers": (
        Employee.find().left_join(Boss, Employee.ReportsTo == Boss.EmployeeId),
        "Employee a left join Employee b on a.ReportsTo = b.EmployeeId",
        8,
        1,
    ),
    "support": (
        Employee.find().left_join(Customer),
        "Employee a left join Customer b on a.EmployeeId = b.SupportRepId",
        64,
        5,
    ),
    "on": (
        Customer.find().left_join(Invoice, Invoice.Total > 20),
        "Customer a left join Invoice b on a.CustomerId = b.CustomerId and b.Total > 20",
        59,
        55,
    ),
    "where": (
        Customer.find().left_join(Invoice).where(Invoice.Total > 20),
        "Customer a left join Invoice b on a.CustomerId = b.CustomerId where b.Total > 20",
        4,
        0,
    ),
    "null keys": (
        Customer.find().left_join(Neighbour, Customer.State == Neighbour.State),
        "Customer a left join Customer b on a.State = b.State",
        73,
        29,
    ),
}


@pytest.fixture(scope="module", params=["modules", "redis8"], ids=["search", "redis8"])
def sql(request, shared_server):
    """One server for the whole file, so that the rows are loaded once."""
    with connected(shared_server(request.param).url):
        original = chinook.load()
        yield lambda statement: original.execute(statement).fetchall()


def plain(query):
    return [tuple(map(as_in_sqlite, row)) for row in query.all()]


@pytest.mark.parametrize("name", JOINS)
def test_left_joins(sql, name):
    query, tables, count, unmatched = JOINS[name]
    rows, expected = plain(query), sql(f"select * from {tables}")
    flat = [sum((columns for columns in row if columns), ()) for row in rows]
    padded = [row + (None,) * (len(expected[0]) - len(row)) for row in flat]
    assert Counter(padded) == Counter(expected)
    assert (len(rows), query.count(), sum(row[-1] is None for row in rows)) == (count, count, unmatched)


def test_every_row_is_there(sql):
    assert sum(model.find().count() for model in chinook.MODELS) == 15_607
    assert Track.find(Track.Composer == None).count() == 977


def test_awkward_track_names_find_exactly_their_rows(sql):
    names = sql(r"""
        select Name, group_concat(TrackId) from Track
        where Name glob '*[?,\]*'
           or lower(Name) in (select lower(Name) from Track group by 1 having count(distinct Name) > 1)
        group by Name""")
    assert len(names) > 100
    for name, ids in names:
        assert {track.TrackId for track in Track.find(Track.Name == name)} == set(map(int, ids.split(",")))


def test_revenue_by_genre_is_exact(sql):
    revenue = func.sum(InvoiceLine.UnitPrice * InvoiceLine.Quantity)
    query = Genre.find().left_join(Track).left_join(InvoiceLine).group_by(Genre.GenreId)
    assert plain(query.sort_by(desc(revenue)).select(Genre.Name, revenue)) == sql("""
        select g.Name, round(sum(l.UnitPrice * l.Quantity), 2)
        from Genre g left join Track t using (GenreId) left join InvoiceLine l using (TrackId)
        group by g.GenreId order by 2 desc, g.GenreId""")
    assert Invoice.find().select(func.sum(Invoice.Total)).first() == (Decimal("2328.60"),)


def test_artists_with_no_album(sql):
    query = Artist.find(~exists(Album)).sort_by("Name").select(Artist.Name)
    assert query.all() == sql("select Name from Artist where ArtistId not in (select ArtistId from Album) order by 1")


def test_longest_tracks_of_each_playlist(sql):
    playlists = Playlist.find().sort_by("PlaylistId").include(Playlist.tracks.sort_by("-Milliseconds").limit(3))
    assert [(p.PlaylistId, t.TrackId) for p in playlists for t in p.tracks] == sql("""
        select PlaylistId, TrackId from (
            select *, row_number() over (partition by PlaylistId order by Milliseconds desc, TrackId) place
            from PlaylistTrack join Track using (TrackId))
        where place <= 3 order by PlaylistId, place""")
