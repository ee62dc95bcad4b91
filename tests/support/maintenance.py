"""Running a job as another process would, one round trip at a time, and looking at what is stored."""

import json
import os

import redis
import redis_om

from rlj_om import Field, HashModel
from rlj_om.api.expressions.sources import table_of
from rlj_om.catalog.tables import Catalog
from rlj_om.maintenance.checking.check import check
from rlj_om.maintenance.convert import convert
from rlj_om.maintenance.migrating.migrate import migrate
from rlj_om.maintenance.migrating.rewrite import rewrite
from rlj_om.schema.records.document import exact_values
from rlj_om.wire.drivers import run
from rlj_om.wire.effects import Exchange
from rlj_om.wire.endpoint import endpoints_of
from rlj_om.wire.server import Server

LONG = os.environ.get("RLJ_FAULTS") == "long"  # `make faults` stops each job at every step, and draws more
_WRITES = ("EVAL", "EVALSHA", "FT.CREATE", "FT.DROPINDEX")


class Stopped(BaseException):
    """As a kill would, it gives the job no chance to clean up."""


def _stepped(db, job, model, arguments, between, writes_only):
    catalog = Catalog(Server(endpoints_of(redis.Redis.from_url(db.url))), lambda: "auto")
    return stepwise(job(catalog, table_of(model), *arguments, None), between, writes_only)


def stepwise(op, between, writes_only=True):
    """Calls `between` after each of the operation's round trips that may write, or after every one."""

    def watched():
        try:
            while True:
                yield (effect := next(op))
                answered = isinstance(effect, Exchange) and effect.done and not effect.error
                if answered and (not writes_only or effect.args[0] in _WRITES):
                    between()
        except StopIteration as stop:
            return stop.value

    return run(watched())


def migrate_stepwise(db, model, between, writes_only=True, drop=True):
    return _stepped(db, migrate, model, (drop,), between, writes_only)


def convert_stepwise(db, backend, model, between, writes_only=True):
    return _stepped(db, convert, model, (backend,), between, writes_only)


def rewrite_stepwise(db, model, function, between, writes_only=True, drop=False):
    return _stepped(db, rewrite, model, (function, drop), between, writes_only)


def check_stepwise(db, model, between, repair=False):
    return _stepped(db, check, model, (repair,), between, writes_only=False)


def at_step(number, action):
    """A `between` that acts once. Its `reached` says whether the job had that many steps."""

    def between():
        between.steps += 1
        if between.steps == number:
            between.reached = True
            action()

    between.steps, between.reached = 0, False
    return between


def stop():
    raise Stopped


def model(base, called="Thing", meta=None, module=__name__, **fields):
    """A version of a model with the key `id`. Each field is its type and its default, or `...` for none."""
    body = {field: default for field, (_, default) in fields.items() if default is not ...}
    body |= {"id": Field(primary_key=True), "Meta": type("Meta", (), meta or {}), "__module__": module}
    body["__annotations__"] = {"id": int} | {field: kind for field, (kind, _) in fields.items()}
    return type(base)(called, (base,), body, index=True)


def hash_base(db):
    """As the latest `db.base()`, for HashModels."""
    meta = type("Meta", (), {"global_key_prefix": db.prefix})
    return type(HashModel)("Base", (HashModel,), {"Meta": meta, "__module__": __name__})


def stored_row(db, model, key):
    command = (
        ("JSON.GET", f"{prefix_of(model)}{key}")
        if db.backend == "search"
        else ("HGET", prefix_of(model) + "rlj:rows", key)
    )
    return exact_values(db.server.call(*command).encode())


def prefix_of(model):
    return table_of(model).prefix


def record_of(db, model):
    with db.client() as client:
        return json.loads(client.hget(prefix_of(model) + ("{rlj}" if db.cluster else "") + "rlj:meta", "record"))


def dump(db):
    """Every key of a lone server with its value, and the names of its RediSearch indexes."""
    with db.client(protocol=2) as client:
        # DUMP lists a hash in the order of its table, which a mere read can change.
        found = {
            key: (client.hgetall if client.type(key) == b"hash" else client.dump)(key) for key in client.scan_iter()
        }
    return found, sorted(db.server.call("FT._LIST")) if db.backend == "search" else []


def put_json(db, model, key, row):
    """Stores a row as another library would."""
    db.server.call("JSON.SET", f"{prefix_of(model)}{key}", "$", json.dumps(row))


def stock_base(db):
    """A base class for stock redis-om models. With `model_key_prefix`, they share rows with ours."""

    class Stock(redis_om.JsonModel):
        class Meta:
            global_key_prefix = db.prefix
            database = db.client(decode_responses=True)

    return Stock
