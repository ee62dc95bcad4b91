"""Writes a made-up database with Chinook's tables, for machines that lack the real one.

The rows are seeded. They have the real counts that the tests spell out, such as 71 artists with no album, and the
values that the tests' statements look for.
"""

import sqlite3
from contextlib import closing
from datetime import datetime, timedelta
from itertools import cycle, islice
from random import Random

SCHEMA = """
create table Artist (ArtistId integer not null primary key, Name nvarchar(120));
create table Album (
    AlbumId integer not null primary key, Title nvarchar(160) not null,
    ArtistId integer not null references Artist (ArtistId));
create table Genre (GenreId integer not null primary key, Name nvarchar(120));
create table MediaType (MediaTypeId integer not null primary key, Name nvarchar(120));
create table Track (
    TrackId integer not null primary key, Name nvarchar(200) not null, AlbumId integer references Album (AlbumId),
    MediaTypeId integer not null references MediaType (MediaTypeId), GenreId integer references Genre (GenreId),
    Composer nvarchar(220), Milliseconds integer not null, Bytes integer, UnitPrice numeric(10,2) not null);
create table Employee (
    EmployeeId integer not null primary key, LastName nvarchar(20) not null, FirstName nvarchar(20) not null,
    Title nvarchar(30), ReportsTo integer references Employee (EmployeeId), BirthDate datetime, HireDate datetime,
    Address nvarchar(70), City nvarchar(40), State nvarchar(40), Country nvarchar(40), PostalCode nvarchar(10),
    Phone nvarchar(24), Fax nvarchar(24), Email nvarchar(60));
create table Customer (
    CustomerId integer not null primary key, FirstName nvarchar(40) not null, LastName nvarchar(20) not null,
    Company nvarchar(80), Address nvarchar(70), City nvarchar(40), State nvarchar(40), Country nvarchar(40),
    PostalCode nvarchar(10), Phone nvarchar(24), Fax nvarchar(24), Email nvarchar(60) not null,
    SupportRepId integer references Employee (EmployeeId));
create table Invoice (
    InvoiceId integer not null primary key, CustomerId integer not null references Customer (CustomerId),
    InvoiceDate datetime not null, BillingAddress nvarchar(70), BillingCity nvarchar(40), BillingState nvarchar(40),
    BillingCountry nvarchar(40), BillingPostalCode nvarchar(10), Total numeric(10,2) not null);
create table InvoiceLine (
    InvoiceLineId integer not null primary key, InvoiceId integer not null references Invoice (InvoiceId),
    TrackId integer not null references Track (TrackId), UnitPrice numeric(10,2) not null, Quantity integer not null);
create table Playlist (PlaylistId integer not null primary key, Name nvarchar(120));
create table PlaylistTrack (
    PlaylistId integer not null references Playlist (PlaylistId), TrackId integer not null references Track (TrackId),
    primary key (PlaylistId, TrackId));
create index IFK_TrackAlbumId on Track (AlbumId);
create index IFK_TrackGenreId on Track (GenreId);
create index IFK_AlbumArtistId on Album (ArtistId);
create index IFK_InvoiceLineTrackId on InvoiceLine (TrackId);
"""
WORDS = (
    *("Love", "Live", "The", "Rain", "Black", "Yard", "Night", "Road", "Água", "Coração", "Don't", "Zero", "Blue"),
    *("Iron", "Ocean", "Glass", "Münster", "Wolf", "Day", "Song", "Fire", "Quiet", "Home", "King", "Under", "Ice"),
)
ARTISTS, ARTISTS_WITH_ALBUMS, ALBUMS, TRACKS, SOLD_TRACKS, CUSTOMERS, INVOICES = 275, 204, 347, 3503, 1984, 59, 412
TRACKS_WITHOUT_COMPOSER = 977
PLAYLIST_SIZES = (3290, 0, 213, 0, 1477, 0, 0, 3290, 1, 213, 39, 75, 25, 25, 25, 15, 26, 1)


def write(path):
    """Create the database in a new file."""
    draw = Random(1)
    customers = list(_customers(draw))
    tables = {**_music(draw), "Employee": list(_employees(draw)), "Customer": customers, **_sales(draw, customers)}
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(f"pragma synchronous = off; {SCHEMA}")
        for name, rows in tables.items():
            database.executemany(f"insert into {name} values ({', '.join('?' * len(rows[0]))})", rows)


def _phrase(draw, words):
    return " ".join(draw.sample(WORDS, words))


def _names(draw, count, *first):
    """Return numbered names that are all different, starting with those given."""
    names = dict.fromkeys(first)
    while len(names) < count:
        names[_phrase(draw, 2)] = None
    return list(enumerate(names, 1))


def _each_at_least_once(draw, values, count):
    chosen = [*values, *draw.choices(values, k=count - len(values))]
    draw.shuffle(chosen)
    return chosen


def _day(year, days_later):
    return str(datetime(year, 1, 1) + timedelta(days_later))


def _music(draw):
    recording_artists = [1, 2, 3, *draw.sample(range(4, ARTISTS + 1), ARTISTS_WITH_ALBUMS - 3)]
    album_artists = _each_at_least_once(draw, recording_artists, ALBUMS)
    titles = _names(draw, ALBUMS, "Facelift")
    return {
        "Artist": _names(draw, ARTISTS, "AC/DC", "Queen", "Guns N' Roses"),
        "Album": [(*title, artist) for title, artist in zip(titles, album_artists, strict=True)],
        "Genre": _names(draw, 25, "Rock", "Jazz", "Classical", "Reggae"),
        "MediaType": _names(draw, 5),
        "Track": list(_tracks(draw)),
        "Playlist": _names(draw, len(PLAYLIST_SIZES), "Music", "Classical"),
        "PlaylistTrack": [
            (playlist, track)
            for playlist, size in enumerate(PLAYLIST_SIZES, 1)
            for track in draw.sample(range(1, TRACKS + 1), size)
        ],
    }


def _tracks(draw):
    albums = sorted(_each_at_least_once(draw, range(1, ALBUMS + 1), TRACKS))
    without_composer = set(draw.sample(range(1, TRACKS + 1), TRACKS_WITHOUT_COMPOSER))
    lengths = draw.sample(range(5000, 620_000), TRACKS)
    for number, (album, milliseconds) in enumerate(zip(albums, lengths, strict=True), 1):
        name = _phrase(draw, draw.choice([1, 2, 2, 3, 3, 3, 4]))
        if number % 15 == 0:  # names that a search index or a LIKE pattern could misread
            name = draw.choice([f"{name}?", f"{name}, Pt. 2", f"{name} \\ Act I", f"100% {name}", name.lower()])
        composer = None if number in without_composer else _phrase(draw, 2)
        genre = draw.choice([1, 2, draw.randint(1, 25)])
        size = milliseconds * (2000 if number % 100 == 0 else 32) + draw.randrange(32)
        price = 1.99 if number % 16 == 0 else 0.99
        yield number, name, album, draw.randint(1, 5), genre, composer, milliseconds, size, price


def _employees(draw):
    managers = (None, 1, 2, 2, 2, 1, 6, 6)
    for (number, name), manager in zip(_names(draw, len(managers)), managers, strict=True):
        dates = _day(1960, draw.randrange(5000)), _day(2002, draw.randrange(900))
        address = f"{number} Main Street", draw.choice(["Calgary", "Edmonton"]), "AB", "Canada", f"T5K 2N{number}"
        contacts = f"+1 555-010{number}", f"+1 555-011{number}", f"employee{number}@example.com"
        yield number, name, _phrase(draw, 1), _phrase(draw, 2), manager, *dates, *address, *contacts


def _customers(draw):
    places = [
        *[("São Paulo", "SP", "Brazil")] * 3,
        *[("Cupertino", "CA", "USA")] * 3,
        *[("Toronto", "ON", "Canada")] * 2,
        ("Edmonton", "AB", "Canada"),
        *[(_phrase(draw, 1), f"S{number}", draw.choice(["USA", "Canada", "Brazil"])) for number in range(21)],
    ]
    stateless = [("Paris", None, "France"), ("Prague", None, "Czech Republic"), ("Stuttgart", None, "Germany")]
    places += islice(cycle(stateless), CUSTOMERS - len(places))
    draw.shuffle(places)
    for (number, name), place in zip(_names(draw, CUSTOMERS), places, strict=True):
        company, fax = (_phrase(draw, 2), f"+1 555-02{number:02}") if number % 6 == 0 else (None, None)
        address = f"{_phrase(draw, 1)}-Straße {number}", *place, draw.choice([None, "14700", "00530", "H2G 1A7"])
        contacts = f"+1 555-01{number:02}", fax, f"customer{number}@example.com"
        yield number, _phrase(draw, 1), name, company, *address, *contacts, 3 + number % 3


def _sales(draw, customers):
    sizes = list(islice(cycle([2, 4, 6, 9, 14, 1, 2]), INVOICES))
    tracks = iter(_each_at_least_once(draw, draw.sample(range(1, TRACKS + 1), SOLD_TRACKS), sum(sizes)))
    # How many of an invoice's lines cost 1.99. They are 111 in all, and bring four invoices to more than 20.
    dear_lines = {96: 8, 194: 8, 299: 10, 404: 12, 5: 2, 12: 2, 19: 5} | dict.fromkeys(range(23, 343, 5), 1)
    invoices, lines = [], []
    for number, size in enumerate(sizes, 1):
        dear = dear_lines.get(number, 0)
        cents = [199] * dear + [99] * (size - dear)
        customer = customers[number % CUSTOMERS]
        billing_address = customer[4:9]
        invoices.append((number, customer[0], _day(2021, number * 4), *billing_address, sum(cents) / 100))
        for price in cents:
            lines.append((len(lines) + 1, number, next(tracks), price / 100, 1))
    return {"Invoice": invoices, "InvoiceLine": lines}
