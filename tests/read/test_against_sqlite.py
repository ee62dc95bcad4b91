"""Drawn schemas, rows and queries give SQLite's answers.

RLJ_CASES sets the number of queries for each test and server, and RLJ_SEED draws other ones.
"""

import os
import sys
from collections import Counter
from contextlib import closing
from decimal import Decimal
from functools import reduce
from ipaddress import IPv4Address

import pytest
from hypothesis import Phase, given, note, seed, settings
from hypothesis import strategies as st

from rlj_om import ForeignKeyError
from tests.support import drawn_tables
from tests.support.drawn_queries import Drawer

CASES = int(os.environ.get("RLJ_CASES", 600 if os.environ.get("RLJ_FAULTS") == "long" else 60))
QUERIES_FOR_A_SCHEMA = min(50, max(1, CASES // 3))
MOST_ROWS = 1000


@pytest.fixture
def tiny_pages(monkeypatch):
    """With tiny pages, these few rows need the paging and prefetching that large tables do."""
    for module in [module for name, module in sys.modules.items() if name.startswith("rlj_om.read")]:
        for name, size in {"BUDGET": 7, "FIRST_PAGE": 2, "_MOST_PAIRS": 5}.items():
            if hasattr(module, name):
                monkeypatch.setattr(module, name, size)


def columns(table, model):
    def value(column):
        return reduce(lambda item, name: item and getattr(item, name), column.name.split("__"), model)

    return [column.type.sql(value(column)) for column in table.columns]


def as_in_sqlite(case, result):
    if case.sources:
        models = result if len(case.sources) > 1 else [result]
        return tuple(v for source, row in zip(case.sources, models, strict=True) for v in columns(source.table, row))
    values = [kind.sql(value) for kind, value in zip(case.types, result, strict=True)]
    return tuple(float(value) if isinstance(value, Decimal) else value for value in values)


def arrow_as_in_sqlite(case):
    def in_sqlite(kind, value):
        is_converted = value is not None and kind.python in (drawn_tables.Size, IPv4Address)
        value = kind.sql(kind.python(value) if is_converted else value)
        return float(value) if isinstance(value, Decimal) else value

    def of_models(values):
        for source in case.sources:
            row = {name: next(values) for name in source.table.model.model_fields}
            for column in source.table.columns:
                yield in_sqlite(
                    column.type, reduce(lambda item, name: item and item[name], column.name.split("__"), row)
                )

    rows = [iter(row.values()) for row in case.query.to_arrow().to_pylist()]
    return [tuple(of_models(row) if case.sources else map(in_sqlite, case.types, row)) for row in rows]


def in_pages(query, size):
    rows = []
    while page := query.after(rows[-1] if rows else None).limit(size).all():
        assert len(page) <= size and page[0] not in rows
        rows += page
    return rows


def check_included(included, model, ask):
    loaded = getattr(model, included.name)
    related = loaded if isinstance(loaded, list) else [loaded] if loaded else []
    expected = ask(included.sql, key=included.owner.key.type.sql(model.id))
    assert [tuple(columns(included.target, row)) for row in related] == expected, included.sql
    for row in related if included.nested else ():
        check_included(included.nested, row, ask)


def telling_case(tables, oracle, random):
    """Most drawn queries match nothing, which shows little, so few of those are kept."""
    while True:
        drawer = Drawer(tables, random)
        case = drawer.case()
        rows = oracle.execute(case.sql, drawer.params).fetchmany(MOST_ROWS + 1)
        if len(rows) <= MOST_ROWS and drawer.chance({0: 0.06, 1: 0.5}.get(len(rows), 1)):
            return drawer, case, rows


def check_one_query(tables, oracle, random):
    drawer, case, expected = telling_case(tables, oracle, random)

    def ask(sql, **params):
        return oracle.execute(sql, drawer.params | params).fetchall()

    included = drawer.relation(case.sources[0].table) if case.sources and drawer.chance(0.5) else None
    query = case.query.include(included.related) if included else case.query
    by_keyset = case.pageable and len(expected) < 40 and drawer.chance(0.3)
    try:
        if by_keyset:
            results = in_pages(query, 1 + len(expected) // 3)
        else:
            results = list(query.stream()) if drawer.chance(0.2) else query.all()
        arrange = list if case.ordered or by_keyset else Counter
        assert arrange([as_in_sqlite(case, result) for result in results]) == arrange(expected)
        if len(case.sql) % 4 == 0:  # some of them, with no draw that would change the cases after this one
            in_order = list if case.ordered else Counter
            assert in_order(arrow_as_in_sqlite(case)) == in_order(expected)
        if drawer.chance(0.3):
            assert (query.count(), query.exists()) == (len(expected), bool(expected))
        for result in results[:20] if included else ():
            check_included(included, result[0] if len(case.sources) > 1 else result, ask)
    except Exception:
        note(f"{case.sql}\n{drawer.params}"[:3000])
        note(query.explain())
        raise


def check_one_write(tables, oracle, random):
    """An update or a delete by query changes the rows that SQLite's would, and no others."""
    drawer = Drawer(tables, random)
    query, picked, table = drawer.write()
    keys = {key for (key,) in oracle.execute(picked, drawer.params)}
    if table.spread:  # no write is atomic across partitions
        return
    why = f"{picked}\n{drawer.params}"[:3000]
    column = drawer.pick([column for column in table.columns if column.name in "xyz"])
    value = drawer.pick(column.type.values)
    if drawer.chance(0.7):
        assert query.update(**{column.name: value}) == len(keys), why
        changes = [(column.type.sql(value), key) for key in keys]
        oracle.executemany(f"update {table.name} set {column.name} = ? where id = ?", changes)
    elif any(
        parent in keys and not (child is table and key in keys)
        for child in tables
        for reference in child.references
        if reference.parent == table.name
        for key, parent in oracle.execute(f"select id, {reference.name} from {child.name}")
    ):
        with pytest.raises(ForeignKeyError):
            query.delete()
    elif len(keys) <= 3:  # the queries to come need rows
        assert query.delete() == len(keys), why
        oracle.executemany(f"delete from {table.name} where id = ?", zip(keys))
    for each in tables:
        stored = Counter(tuple(columns(each, row)) for row in each.model.find())
        assert stored == Counter(oracle.execute(f"select * from {each.name}")), why


def check_drawn(db, request):
    @seed(request.node.name + os.environ.get("RLJ_SEED", ""))
    @settings(max_examples=-(-CASES // QUERIES_FOR_A_SCHEMA), phases=[Phase.generate], report_multiple_bugs=False)
    @given(st.randoms(use_true_random=True), drawn_tables.schemas(db.partitions > 1))
    def compare(random, tables):
        with closing(drawn_tables.load(tables, db, random)) as oracle:
            for number in range(1, QUERIES_FOR_A_SCHEMA + 1):
                (check_one_query if number % 7 else check_one_write)(tables, oracle, random)

    compare()


def test_drawn_queries(each_backend, request):
    check_drawn(each_backend, request)


def test_drawn_queries_in_tiny_pages(any_db, tiny_pages, request):
    check_drawn(any_db, request)
