"""Visits joined to the address ranges of countries: real ones if they are beside the repository, or else generated.

RLJ_TEST_LONG=1 takes every range and 100,000 visits.
"""

import csv
import gzip
import os
from bisect import bisect_left
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from random import Random

from rlj_om import Field
from tests.support.lookup_tables import model

DATA = Path(__file__).parents[3] / "shared" / "data" / "ip-country"
EVERY, VISITS = (1, 100_000) if os.environ.get("RLJ_TEST_LONG") else (50, 3000)
Address = IPv4Address | IPv6Address


def real_ranges():
    """Runs of neighbouring ranges, from all over both files."""
    lines = []
    for name in ("ipv4.csv.gz", "ipv6.csv.gz"):
        with gzip.open(DATA / name, "rt") as file:
            lines += csv.reader(file)
    assert len(lines) == 210_190
    return [(ip_address(a), ip_address(b), code) for n, (a, b, code) in enumerate(lines) if n // 100 % EVERY == 0]


def generated_ranges():
    """Runs of 100 neighbouring ranges of very different sizes, some with gaps between, in the order of addresses."""
    random, runs, found = Random(2), 1100 // EVERY, []
    for address, bits, largest_block in ((IPv4Address, 32, 14), (IPv6Address, 128, 100)):
        for run in range(1, runs + 1):
            start = 2**bits // (runs + 2) * run
            for _ in range(100):
                size = 2 ** random.randint(0, largest_block)
                found.append((address(start), address(start + size - 1), random.choice(["BR", "DE", "JP", "US"])))
                start += size + random.choice([0, 0, 1, 256])
    return found


def place(address):
    return address.version, int(address)


def test_each_visit_gets_its_country(each_backend, traffic):
    random, Base = Random(1), each_backend.base()
    blocks = real_ranges() if DATA.is_dir() else generated_ranges()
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
