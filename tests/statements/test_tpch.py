"""TPC-H's 22 queries give SQLite's answers. `make bench ARGS=tpch` checks them on more rows."""

import sqlite3
from contextlib import closing, suppress
from uuid import uuid4

import pytest

import rlj_om
from tests.support import tpch

# At this scale, these parameters would find no row.
SMALL = {"> 300": "> 250", "'FRANCE'": "'PERU'", "'GERMANY'": "'MOROCCO'", "'SAUDI ARABIA'": "'PERU'"}
SMALL |= {"'CANADA'": "'PERU'", "'EUROPE'": "'AMERICA'", "'ASIA'": "'AFRICA'", "p_size = 15": "p_size > 15"}
SMALL |= {"'BRAZIL'": "'PERU'", "p_brand = 'Brand#23'": "p_brand > 'Brand#23'", "'AIR REG'": "'MAIL', 'RAIL'"}
SMALL |= {"p_brand = 'Brand#34'": "p_brand <> 'Brand#34'", "between 1 and 15": "between 1 and 50"}


@pytest.fixture(scope="module")
def generated(request, tmp_path_factory):
    """The generator takes seconds to start, so its files are kept for the next run."""
    cache = getattr(request.config, "cache", None)
    folder = (cache.mkdir("tpch") if cache else tmp_path_factory.mktemp("tpch")) / "0.001"
    if not folder.exists():
        tpch.generate(fresh := folder.with_name(uuid4().hex), 0.001)
        with suppress(OSError):  # another process was first
            fresh.rename(folder)
    with closing(sqlite3.connect(":memory:")) as sqlite:
        tpch.load_sqlite(folder, sqlite)
        yield folder, sqlite


def test_all_queries(each_backend, generated):
    folder, sqlite = generated
    tpch.load(folder)
    assert len(tpch.QUERIES) == 22
    for number, text in tpch.QUERIES.items():
        for parameter, smaller in SMALL.items():
            text = text.replace(parameter, smaller)
        expected = sqlite.execute(text).fetchall()
        assert expected not in ([], [(None,)]), number
        assert tpch.agree(rlj_om.sql(text, models=tpch.MODELS), expected), number
