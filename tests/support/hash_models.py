"""A base class for a test's hash models, and the same table as redis-om declares it."""

import warnings

import redis_om

from rlj_om import (
    HashModel,
)


def base(db, model=HashModel):
    prefix = db.base().Meta.global_key_prefix

    class Base(model):
        class Meta:
            global_key_prefix = prefix

    return Base


def stock_twin(db, ours, **fields):
    """The same table, as redis-om's own HashModel."""
    settings = {name: getattr(ours.Meta, name) for name in ("global_key_prefix", "model_key_prefix")}
    body = {"__module__": __name__, "__annotations__": {}}
    body["Meta"] = type("Meta", (), {**settings, "database": db.client(decode_responses=True)})
    for name, (annotation, field) in fields.items():
        body["__annotations__"][name], body[name] = annotation, field
    with warnings.catch_warnings(action="ignore"):
        return type(redis_om.HashModel)("Stock", (redis_om.HashModel,), body, index=True)
