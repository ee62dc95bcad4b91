"""Format 1, as the manual describes it. The dumps in format_1/ stand for users' data, so never edit them.

If a test here fails, stored tables would be misread: raise FORMAT, and keep a way to read the old one.
"""

import json
import re
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path

import pytest

import rlj_om
from rlj_om import Coordinates, Field, ForeignKeyError, GeoFilter, JsonModel, UniqueError
from tests.support.maintenance import record_of

DUMPS = {"search": ("modules", 1), "buckets": ("redis7", 1), "partitions": ("redis7", 2)}


def shop(count):
    class Client(JsonModel, index=True):
        id: str = Field(primary_key=True)
        name: str = Field(index=True, case_sensitive=False)
        about: str | None = Field(default=None, full_text_search=True)
        at: Coordinates | None = Field(default=None, index=True)

        class Meta:
            global_key_prefix, model_key_prefix, partitions = "shop", "client", count

    class Order(JsonModel, index=True):
        id: int = Field(primary_key=True)
        clientid: str = Field(foreign_key=Client.id)
        total: Decimal = Field(index=True)
        made: datetime = Field(index=True)
        due: date
        weight: float
        first: IPv4Address
        last: IPv4Address

        class Meta:
            global_key_prefix, model_key_prefix, partitions = "shop", "order", count
            partition_by = "clientid"
            unique_together = [("clientid", "due")]
            no_overlap = [("first", "last")] if count == 1 else []

    clients = [
        Client(id="a", name="Маша", about="Buys dresses", at=Coordinates(latitude=55.75, longitude=37.62)),
        Client(id="rlj:x", name="Vasya"),
    ]
    made = datetime(2020, 1, 2, 9, tzinfo=timezone(timedelta(hours=3)))
    same = {"due": date(2020, 2, 1), "weight": 0.15838287025480557}
    orders = [
        Order(id=1, clientid="a", total="19.90", made=made, first="10.0.0.0", last="10.0.0.9", **same),
        Order(id=20, clientid="rlj:x", total=-5, made=datetime(1960, 1, 1), first="10.0.1.0", last="10.0.1.9", **same),
    ]
    return Client, Order, clients, orders


def save(clients, orders):
    for row in [*clients, orders[0]]:
        row.save()
    orders[1].save(ttl=3600)


def dumped(db):
    """The commands that would store what the server holds, but for the keys that only writes in flight need."""
    call, commands = db.server.call, []
    for key in sorted(call("KEYS", "*")):
        kind = call("TYPE", key)
        if key.endswith(("rlj:log", "rlj:logs", "rlj:logged", "rlj:deadlines", "rlj:writers")):
            continue
        if kind == "hash":
            items = call("HGETALL", key)
            pairs = sorted(zip(items[::2], items[1::2], strict=True))
            commands += [["HSET", key, name, value] for name, value in pairs if not name.startswith("log_")]
        elif kind == "zset":
            items = call("ZRANGE", key, 0, -1, "WITHSCORES")
            commands.append(["ZADD", key, *(x for pair in zip(items[1::2], items[::2], strict=True) for x in pair)])
        else:
            commands.append(["JSON.SET", key, "$", call("JSON.GET", key)])
            commands += [["PEXPIREAT", key, str(at)] for at in [call("PEXPIRETIME", key)] if at > 0]
    return commands


def timeless(commands):
    """Without the versions, log positions and deadlines, which come from clocks."""
    return [[re.sub(r"(?<![\w.])[1-4]\d{12}(\d{3}|-\d+)?\b", "TIME", word) for word in words] for words in commands]


def stored(name):
    return list(map(json.loads, (Path(__file__).parent / "format_1" / f"{name}.jsonl").read_text("utf-8").splitlines()))


@pytest.mark.parametrize("migrated", [False, True])
@pytest.mark.parametrize("name", DUMPS)
def test_a_stored_table_is_read_and_written(database, name, migrated):
    kind, count = DUMPS[name]
    db = database(kind)
    for command in stored(name):
        db.server.call(*command)
    Client, Order, clients, orders = shop(count)

    if migrated:
        assert "Order: raise the table to format 3" in rlj_om.migrate(Client, Order)
        assert rlj_om.migrate(Client, Order, dry_run=True) == []
    assert rlj_om.check(Client, Order) == []
    assert Client.find().join(Order).sort_by(Order.total).all() == [(clients[1], orders[1]), (clients[0], orders[0])]
    assert str(Order.get(1).total) == "19.90"
    near = GeoFilter(longitude=37.62, latitude=55.75, radius=1, unit="km")
    for condition in (Client.name.startswith("МА"), Client.about % "dress", Client.at == near):
        assert Client.find(condition).all() == clients[:1]
    for condition in (Order.total < 0, Order.made < datetime(2000, 1, 1), Order.clientid == "rlj:x"):
        assert Order.find(condition).all() == orders[1:]
    with pytest.raises(ForeignKeyError):
        Client.delete("a")
    with pytest.raises(UniqueError):
        Order(**orders[0].model_dump() | {"id": 3, "first": "11.0.0.0", "last": "11.0.0.0"}).save()
    assert Order.find().delete() == Client.find().delete() == 2
    assert {command[1][-8:] for command in dumped(db)} == {"rlj:meta"}
    assert record_of(db, Order)["format"] == (3 if migrated else 1)


@pytest.mark.parametrize("name", DUMPS)
def test_a_table_of_format_1_is_written_as_an_older_program_would(database, name):
    kind, count = DUMPS[name]
    db = database(kind)
    for command in stored(name):
        if command[0] == "FT.CREATE" or (command[1].endswith("rlj:meta") and command[2] != "log"):
            db.server.call(*command)
    save(*shop(count)[2:])
    assert timeless(dumped(db)) == timeless(command for command in stored(name) if command[0] != "FT.CREATE")
