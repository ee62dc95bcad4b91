"""What rlj_om.compat takes for granted of other libraries. After an upgrade, a failure here names the cause."""

import ast
import asyncio
import inspect
import subprocess
import sys
import tomllib
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Annotated

import pydantic
import pytest
import redis
import redis.asyncio
import redis_om
from packaging.requirements import Requirement
from packaging.version import Version
from redis.backoff import ExponentialBackoff
from redis.retry import Retry
from redis_om.model import model as stock

import rlj_om
from rlj_om.compat import core_schemas, pydantic_classes, redis_om_classes, redis_py
from rlj_om.compat.constructors import wrap_constructor

PACKAGE = Path(rlj_om.__file__).parent
# Pydantic's documentation lists these among a model's attributes.
DOCUMENTED = {f"__pydantic_{name}__" for name in ("extra", "fields", "fields_set", "complete")}
PRIVATE = {"_complete", "_attributes_set", "_meta", "_sock", "_writer", "_reader", "_supported_errors", "_backoff"}


def test_only_compat_uses_private_parts():
    found = []
    for path in (path for path in PACKAGE.rglob("*.py") if "compat" not in path.parts):
        for node in ast.walk(ast.parse(path.read_text())):
            module = (node.module or "") if isinstance(node, ast.ImportFrom) else ""
            name = node.attr if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self" else ""
            private = name in PRIVATE or name.startswith("__pydantic")
            if module.startswith(("pydantic._", "pydantic_core._", "redis_om.")) or (
                private and name not in DOCUMENTED
            ):
                found.append(f"{path.name}: {module or name}")
    assert found == []


@pytest.mark.parametrize("name", ["pydantic", "redis", "redis-om"])
def test_the_bounds_admit_every_release_up_to_the_next_major_version(name):
    listed = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]["dependencies"]
    [bounds] = [requirement.specifier for requirement in map(Requirement, listed) if requirement.name == name]
    tested = Version(metadata.version(name))
    assert tested in bounds and f"{tested.major}.999" in bounds and f"{tested.major + 2}" not in bounds


@pytest.mark.parametrize(
    ("package", "change"),
    [
        ("pydantic", "import pydantic._internal._model_construction as m; del m.build_lenient_weakvaluedict"),
        ("pydantic", "import pydantic; pydantic.BaseModel.__setattr__ = object.__setattr__"),
        ("redis-om", "redis_om.RedisModel.make_key = classmethod(lambda cls, part: cls.settings.prefix + part)"),
        ("redis", "import redis.asyncio; del redis.asyncio.connection.AbstractConnection._close"),
    ],
)
def test_a_private_part_that_has_changed_fails_the_import_by_name(package, change):
    program = f"import redis_om; {change}; from rlj_om import JsonModel"
    ended = subprocess.run([sys.executable, "-c", program], cwd=PACKAGE.parent, capture_output=True, text=True)
    assert f"ImportError: rlj-om cannot work with {package} {metadata.version(package)}" in ended.stderr


def test_a_model_can_be_given_the_names_around_its_class_statement():
    Day = date
    local = pydantic_classes.local_names(sys._getframe())
    body = {"__module__": __name__, "__annotations__": {"day": "Day"}}
    model = pydantic_classes.new_model(type(pydantic.BaseModel), "Event", (pydantic.BaseModel,), body, local, {})
    assert model.model_fields["day"].annotation is Day


def test_a_field_that_names_a_later_type_is_resolved_by_a_rebuild(monkeypatch):
    class Early(pydantic.BaseModel):
        later: "Later"  # noqa: F821

    assert not pydantic_classes.is_resolved(Early.model_fields["later"])
    assert not pydantic_classes.try_to_complete(Early)
    monkeypatch.setitem(globals(), "Later", int)
    assert pydantic_classes.try_to_complete(Early)
    assert pydantic_classes.is_resolved(Early.model_fields["later"])


def test_a_fields_metadata_can_learn_its_model():
    class Spy:
        def __get_pydantic_core_schema__(self, source, handler):
            self.model = pydantic_classes.model_being_built(handler)
            return handler(source)

    spy = Spy()

    class Holder(pydantic.BaseModel):
        value: Annotated[int, spy]

    assert spy.model is Holder


def test_assignment_goes_through_a_table_of_handlers():
    class Holder(pydantic.BaseModel): ...

    seen = []
    pydantic_classes.on_assignment(Holder, "value", lambda _, value: seen.append(value))
    Holder().value = 1
    assert seen == [1]


def test_a_models_state_has_its_private_attributes_apart():
    class Holder(pydantic.BaseModel):
        value: int = 0
        _note: str = ""

    row = Holder()
    row._note = "kept"
    pydantic_classes.copy_state(row, Holder(value=1))
    assert (row.value, row.model_fields_set, row._note) == (1, {"value"}, "kept")


def test_validation_goes_past_a_constructor_that_is_marked_as_pydantics():
    class Holder(pydantic.BaseModel): ...

    wrap_constructor(Holder, lambda self: pytest.fail("it was called"))

    class Heir(Holder):
        value: int

    assert Heir.model_validate({"value": 1}).value == 1


def test_a_models_own_init_validates_through_an_attribute():
    class Holder(pydantic.BaseModel):
        value: pydantic.Json = pydantic.Field(alias="Value")

        def __init__(self, **values):
            super().__init__(value=[values["value"]])

    assert vars(core_schemas.document_validator(Holder).validate_json('[{"value": 1}]')[0]) == {"value": [1]}


class Inner(pydantic.BaseModel, strict=True, extra="forbid"):
    day: pydantic.FutureDate = pydantic.Field(alias="Day", exclude=True)
    data: bytes


class Outer(pydantic.BaseModel):
    inner: Inner
    text: pydantic.Base64Str = pydantic.Field(exclude_if=bool)
    parsed: pydantic.Json[int]
    plain: int = 0


def test_a_changed_copy_of_a_core_schema_is_followed_at_every_depth():
    document = b'[{"inner": {"day": 86400, "data": "aGk=", "other": 1}, "text": "hi", "parsed": 0, "parsed~": 1}]'
    [row] = core_schemas.document_validator(Outer, copies={"parsed": "parsed~"}).validate_json(document)
    stored = {"inner": {"day": date(1970, 1, 2), "data": b"hi"}, "text": "hi", "parsed": 1, "plain": 0}
    assert core_schemas.storage_serializer(Outer, lambda _: True).to_python([row]) == [stored]
    assert core_schemas.attribute_validator(Outer).validate_python([dict(row)]) == [row]


def test_a_core_schema_shows_where_the_users_code_runs():
    class Hooked(pydantic.BaseModel):
        plain: int | None = None
        lowered: Annotated[str, pydantic.StringConstraints(to_lower=True)]
        checked: Annotated[int, pydantic.AfterValidator(abs)]

        @pydantic.field_serializer("checked")
        def as_text(self, value):
            return str(value)

    class Whole(Hooked):
        @pydantic.model_validator(mode="after")
        def check(self):
            return self

    assert [core_schemas.simple_fields(model) for model in (Hooked, Whole)] == [{"plain"}, set()]
    assert [name for name in Hooked.model_fields if core_schemas.has_serializer(Hooked, name)] == ["checked"]


def test_every_option_of_redis_oms_field_is_one_of_ours():
    options = inspect.getfullargspec(redis_om.Field).kwonlyargs
    assert set(options) <= set(inspect.getfullargspec(rlj_om.Field).kwonlyargs)
    given = {name: 1 for name in options if name != "separator"} | {"title": "T"}
    info = redis_om_classes.redeclare_field(
        redis_om.Field(5, gt=0, **given), lambda **got: pydantic.Field(examples=[got])
    )
    assert (info.examples, info.metadata[0].gt) == ([given | {"default": 5}], 0)


def test_every_setting_of_redis_oms_meta_is_one_of_ours():
    class Note(rlj_om.JsonModel):
        class Meta:
            global_key_prefix, model_key_prefix, primary_key_pattern = "a", "b", "c{pk}"

    assert [name for name in stock.BaseMeta.__annotations__ if not hasattr(Note.Meta, name)] == []
    assert (Note.make_primary_key(1), Note.Meta.primary_key.name) == ("a:b:c1", "pk")
    assert Note not in stock.model_registry.values()


def test_redis_oms_models_are_known_by_their_metaclass_and_constructor():
    for model in (redis_om.JsonModel, redis_om.HashModel, redis_om.EmbeddedJsonModel):
        assert redis_om_classes.is_redis_om_model(model)
        assert model.__init__ in core_schemas.STOCK_CONSTRUCTORS
    assert not redis_om_classes.is_redis_om_model(rlj_om.JsonModel)


def test_an_open_connection_gives_up_its_socket(shared_server):
    url = shared_server("redis8").url
    connection = redis.ConnectionPool.from_url(url).make_connection()
    connection.connect()
    redis_py.socket_of(connection).sendall(b"PING\r\n")
    assert redis_py.socket_of(connection).recv(100) == b"+PONG\r\n"
    connection.disconnect()

    async def without_blocking():
        connection = redis.asyncio.ConnectionPool.from_url(url).make_connection()
        await connection.connect()
        transport = redis_py.transport_of(connection)
        assert not (transport.is_closing() or redis_py.has_ended(connection))
        redis_py.close_now(connection)
        assert transport.is_closing() and not connection.is_connected
        await asyncio.sleep(0)

    asyncio.run(without_blocking())


def test_a_retry_tells_its_errors_and_its_backoff():
    retry = Retry(ExponentialBackoff(cap=10, base=1), 3, (redis.TimeoutError,))
    assert redis_py.is_retried(retry, redis.TimeoutError()) and not redis_py.is_retried(retry, redis.ConnectionError())
    assert redis_py.backoff_seconds(retry, 2) == 4
