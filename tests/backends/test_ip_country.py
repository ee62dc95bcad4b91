"""Visits joined to the real address ranges of countries. RLJ_TEST_LONG=1 takes every range and 100,000 visits."""

import csv
import gzip
import os
from bisect import bisect_left
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from random import Random

import pytest

from rlj_om import Field
from tests.support.lookup_tables import model

DATA = Path(__file__).parents[3] / "shared" / "data" / "ip-country"
EVERY, VISITS = (1, 100_000) if os.environ.get("RLJ_TEST_LONG") else (50, 3000)
Address = IPv4Address | IPv6Address

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data/ip-country is absent")


def ranges():
    """Runs of neighbouring ranges, from all over both files."""
    lines = []
    for name in ("ipv4.csv.gz", "ipv6.csv.gz"):
        with gzip.open(DATA / name, "rt") as file:
            lines += csv.reader(file)
    assert len(lines) == 210_190
    return [(ip_address(a), ip_address(b), code) for n, (a, b, code) in enumerate(lines) if n // 100 % EVERY == 0]


def place(address):
    return address.version, int(address)


def test_each_visit_gets_its_country(each_backend, traffic):
    random, Base, blocks = Random(1), each_backend.base(), ranges()
    meta = {"no_overlap": [("start", "end")]}
    Block = model(each_backend, Base, "Block", meta=meta, start=Address, end=Address, country=str)
    Visit = model(each_backend, Base, "Visit", ip=(Address, Field(index=True)))

    def address():
        start, end, _ = random.choice(blocks)
        inside = start + random.randint(0, int(end) - int(start))
        return random.choice([start - 1, start, inside, end, end + 1, IPv4Address(random.getrandbits(32))])

    visits = [address() for _ in range(VISITS)]
    Block.add([Block(id=n, start=start, end=end, country=code) for n, (start, end, code) in enumerate(blocks)])
    Visit.add([Visit(id=n, ip=ip) for n, ip in enumerate(visits)])
    ends = [place(end) for _, end, _ in blocks]

    def country(ip):
        n = bisect_left(ends, place(ip))
        return blocks[n][2] if n < len(blocks) and place(blocks[n][0]) <= place(ip) else None

    expected = [(n, country(ip)) for n, ip in enumerate(visits)]
    on = (Block.start <= Visit.ip, Block.end >= Visit.ip)
    assert Block.find().count() == len(blocks)
    assert sorted(traffic.of(Visit.find().left_join(Block, *on).select(Visit.id, Block.country))) == expected
    assert traffic.scripts < VISITS / 200
    from_blocks = traffic.of(Block.find().join(Visit, *on).select(Visit.id, Block.country))
    assert sorted(from_blocks) == [pair for pair in expected if pair[1]]
    assert traffic.scripts < len(blocks) / 200
