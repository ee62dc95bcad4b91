"""Models for a test, and a table that is changed at random beside a plain copy of its rows."""

import time
import warnings

import redis_om

from rlj_om import Field, check, migrate
from rlj_om.read import snapshot

TINY_BUDGET = 12


def model(db, base, name="Row", /, meta=None, **fields):
    """A model with a whole number `id`. Each field is a type, or a type and a Field."""
    meta = {"partitions": db.partitions} if meta is None else meta
    return _class(base, name, meta, {"id": (int, Field(primary_key=True)), **fields})


def stock_model(db, ours):
    """The same table as stock redis-om writes it."""
    meta = {
        "database": db.client(decode_responses=True),
        "global_key_prefix": ours.Meta.global_key_prefix,
        "model_key_prefix": ours._meta.model_key_prefix,
    }
    fields = {name: ours.__annotations__[name] for name in ours.model_fields if name != "pk"}
    with warnings.catch_warnings(action="ignore"):
        return _class(redis_om.JsonModel, "Stock", meta, {**fields, "id": (int, redis_om.Field(primary_key=True))})


def _class(base, name, meta, fields):
    body = {"__module__": __name__, "__qualname__": name, "__annotations__": {}, "Meta": type("Meta", (), meta)}
    body["Meta"].__qualname__ = f"{name}.Meta"
    for field, declared in fields.items():
        body["__annotations__"][field] = declared[0] if isinstance(declared, tuple) else declared
        if isinstance(declared, tuple):
            body[field] = declared[1]
    return type(base)(name, (base,), body, index=True)


def ids(rows):
    return [row.id for row in rows]


def id_set(rows):
    """Sorted, and not a set, so that a repeated row shows."""
    return sorted(ids(rows))


def id_pairs(rows):
    return sorted((a.id, -1 if b is None else b.id) for a, b in rows)


def in_pages(query, size):
    pages, last = [], None
    while page := query.after(last).limit(size).all():
        pages.append(page)
        last = page[-1]
    return pages


def stages(db, Row, fields_for, random, page_budget, count=60, stock_fields_for=None):
    """Gives the rows that the table should hold, after each kind of change.

    `fields_for(id)` makes up a row. `stock_fields_for` is for types that redis-om cannot always store.
    """
    rows = {n: Row(id=n, **fields_for(n)) for n in range(count)}
    Row.add(list(rows.values()))
    yield list(rows.values())

    def some():
        return random.sample(sorted(rows), len(rows) // 8)

    for n in some():
        rows[n] = Row(id=n, **fields_for(n)).save()
    for n in some():
        Row.delete(rows.pop(n).id)
    for n in some():
        rows.pop(n)
        Row(id=n, **fields_for(n)).save(ttl=0.01)
    time.sleep(0.02)
    usual = snapshot.BUDGET
    page_budget(TINY_BUDGET)
    yield list(rows.values())
    page_budget(usual)

    if db.backend == "search":
        Stock = stock_model(db, Row)
        for n in [*some(), *range(count, count + count // 6)]:
            with warnings.catch_warnings(action="ignore"):
                Stock(id=n, **(stock_fields_for or fields_for)(n)).save()
            rows[n] = Row.get(n)  # redis-om rounds some values
        for n in some():
            Stock.delete(rows.pop(n).id)
        for n in some():
            rows[n] = Row(id=n, **fields_for(n)).save()
        yield list(rows.values())
        migrate(Row)
        yield list(rows.values())
    else:
        assert check(Row) == []
