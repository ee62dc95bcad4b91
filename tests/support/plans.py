"""Models, and their plans as text. No server is involved."""

from textwrap import dedent

import redis

from rlj_om import Field, JsonModel, Rel, relation
from rlj_om.backends.choice import store_of
from rlj_om.catalog.set_up import new_record
from rlj_om.expr.nodes import parametrize
from rlj_om.plan import logical, planner, steps
from rlj_om.plan.resolve import resolve, tables_in
from rlj_om.wire.endpoint import Endpoint
from rlj_om.wire.server import Server


class Base(JsonModel):
    id: int = Field(primary_key=True)

    class Meta:
        global_key_prefix = "planning"


class Farm(Base, index=True):
    name: str = Field(index=True)
    town: str
    goats: Rel[list["Goat"]] = relation()


class Goat(Base, index=True):
    farmid: int | None = Field(foreign_key="Farm.id")
    kg: int | None = Field(index=True)
    colour: str


class Shot(Base, index=True):
    goatid: int = Field(foreign_key="Goat.id")
    batch: str = Field(index=True)
    vet: str


def resolved(query):
    return resolve(parametrize(query._spec, [], {}))


def lines(text):
    return dedent(text).strip().splitlines()


def rewritten(query, *rules):
    """The logical plan after these rules."""
    tree = logical.build(resolved(query))
    for rule in rules:
        tree = rule(tree)
    return list(logical.lines(tree))


def plans(query, backend="buckets"):
    spec, never_dialled = resolved(query), Server([Endpoint(redis.Connection, {"port": 0}, 1)])
    stores = {table: store_of(new_record(table, backend), never_dialled) for table in tables_in(spec)}
    return planner.plan_query(spec, stores, bare=False)


def physical(query, backend="buckets"):
    """The lines of each plan that is worth trying."""
    return [list(steps.lines([plan.root, *plan.steps])) for plan in plans(query, backend).candidates]
