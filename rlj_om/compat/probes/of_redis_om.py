"""Tries what is used of redis-om's internals."""

from types import SimpleNamespace
from typing import Any

import pydantic
import redis_om

from rlj_om.compat import redis_om_classes
from rlj_om.compat.probes import expect


def probe() -> None:
    """Raise an error if a private part of redis-om no longer works as this package expects."""
    expect(redis_om_classes.is_redis_om_model(redis_om.JsonModel), "its models have the metaclass ModelMeta")

    declared = redis_om.Field(default=5, index=True)
    [given] = redis_om_classes.redeclare_field(declared, lambda **options: pydantic.Field(examples=[options])).examples
    expect((given["default"], given["index"]) == (5, True), "a field remembers the options that it was given")

    model: Any = SimpleNamespace()
    redis_om_classes.install_meta(model, type("Meta", (), {"global_key_prefix": "a", "model_key_prefix": "b"}))
    expect(vars(redis_om.RedisModel)["make_key"].__func__(model, "c") == "a:b:c", "make_key reads the model's _meta")
