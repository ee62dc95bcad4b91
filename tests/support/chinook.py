"""The Chinook music shop as models, under SQLite's own table and column names, and a loader.

The tables have a fixed key prefix and are loaded once for each server, so tests must not change them.
"""

import atexit
import sqlite3
from datetime import datetime
from decimal import Decimal
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from rlj_om import Field, JsonModel, Rel, relation
from tests.support import generated_chinook

REAL_FILE = Path(__file__).parents[2] / "../shared/data/chinook/chinook.sqlite"


class Base(JsonModel):
    class Meta:
        global_key_prefix = "chinook"


class Artist(Base, index=True):
    ArtistId: int = Field(primary_key=True)
    Name: str | None = Field(index=True)
    albums: Rel[list["Album"]] = relation()


class Album(Base, index=True):
    AlbumId: int = Field(primary_key=True)
    Title: str
    ArtistId: int = Field(foreign_key="Artist.ArtistId")
    artist: Rel[Artist] = relation()
    tracks: Rel[list["Track"]] = relation()


class Genre(Base, index=True):
    GenreId: int = Field(primary_key=True)
    Name: str | None


class MediaType(Base, index=True):
    MediaTypeId: int = Field(primary_key=True)
    Name: str | None


class Track(Base, index=True):
    TrackId: int = Field(primary_key=True)
    Name: str = Field(index=True)
    AlbumId: int | None = Field(foreign_key="Album.AlbumId")
    MediaTypeId: int = Field(foreign_key="MediaType.MediaTypeId")
    GenreId: int | None = Field(foreign_key="Genre.GenreId")
    Composer: str | None = Field(index=True)
    Milliseconds: int = Field(index=True)
    Bytes: int | None
    UnitPrice: Decimal


class Employee(Base, index=True):
    EmployeeId: int = Field(primary_key=True)
    LastName: str
    FirstName: str
    Title: str | None
    ReportsTo: int | None = Field(foreign_key="Employee.EmployeeId")
    BirthDate: datetime | None
    HireDate: datetime | None
    Address: str | None
    City: str | None
    State: str | None
    Country: str | None
    PostalCode: str | None
    Phone: str | None
    Fax: str | None
    Email: str | None


class Customer(Base, index=True):
    CustomerId: int = Field(primary_key=True)
    FirstName: str
    LastName: str
    Company: str | None
    Address: str | None
    City: str | None
    State: str | None
    Country: str | None = Field(index=True)
    PostalCode: str | None
    Phone: str | None
    Fax: str | None
    Email: str
    SupportRepId: int | None = Field(foreign_key="Employee.EmployeeId")


class Invoice(Base, index=True):
    InvoiceId: int = Field(primary_key=True)
    CustomerId: int = Field(foreign_key="Customer.CustomerId")
    InvoiceDate: datetime = Field(index=True)
    BillingAddress: str | None
    BillingCity: str | None
    BillingState: str | None
    BillingCountry: str | None
    BillingPostalCode: str | None
    Total: Decimal = Field(index=True)


class InvoiceLine(Base, index=True):
    InvoiceLineId: int = Field(primary_key=True)
    InvoiceId: int = Field(foreign_key="Invoice.InvoiceId")
    TrackId: int = Field(foreign_key="Track.TrackId")
    UnitPrice: Decimal
    Quantity: int


class Playlist(Base, index=True):
    PlaylistId: int = Field(primary_key=True)
    Name: str | None
    tracks: Rel[list[Track]] = relation(through="PlaylistTrack")


class PlaylistTrack(Base, index=True):
    PlaylistId: int = Field(foreign_key="Playlist.PlaylistId")
    TrackId: int = Field(foreign_key="Track.TrackId")

    class Meta:
        unique_together = [("PlaylistId", "TrackId")]


# Parents come before their children.
MODELS = [Artist, Album, Genre, MediaType, Track, Employee, Customer, Invoice, InvoiceLine, Playlist, PlaylistTrack]


@cache
def file():
    """Return the path of the real database if that is beside the repository, or else of a generated one."""
    if REAL_FILE.exists():
        return REAL_FILE.resolve()
    folder = TemporaryDirectory()
    atexit.register(folder.cleanup)
    path = Path(folder.name) / "chinook.sqlite"
    generated_chinook.write(path)
    return path


@cache
def sqlite():
    """Return a read-only connection to the SQLite database."""
    return sqlite3.connect(f"{file().as_uri()}?mode=ro", uri=True, check_same_thread=False)


def load():
    """Copies it to the connected server, unless it is there already. Returns the original."""
    original = sqlite()
    if not PlaylistTrack.find().count():
        for model in MODELS:
            rows = original.execute(f"select * from {model.__name__}")
            names = [column[0] for column in rows.description]
            model.add([model(**dict(zip(names, row, strict=True))) for row in rows])
    return original


def as_in_sqlite(value):
    """A value as SQLite gives it. A model becomes the tuple of its columns."""
    if isinstance(value, JsonModel):
        return tuple(as_in_sqlite(getattr(value, name)) for name in type(value).model_fields if name != "pk")
    if isinstance(value, Decimal):
        return float(value)
    return str(value) if isinstance(value, datetime) else value
