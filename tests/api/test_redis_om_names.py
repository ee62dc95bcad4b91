"""What a program imports from redis-om, beside its models, means the same here."""

import subprocess
import sys

import pytest
import redis_om

import rlj_om
from rlj_om import Field, FindQuery, JsonModel


def test_the_checks_tell_what_the_server_has(each_backend):
    has = each_backend.backend == "search"
    with rlj_om.get_redis_connection(url=each_backend.url, protocol=2) as client:
        assert client.echo("a") == "a"
        assert [rlj_om.has_redis_json(), rlj_om.has_redisearch(client)] == [has, has]
    assert rlj_om.get_redis_connection() is JsonModel.db()


def test_redis_oms_errors_catch_ours():
    class Note(JsonModel):
        text: str

    for error in (redis_om.QueryNotSupportedError, rlj_om.QuerySyntaxError):
        with pytest.raises(error):
            Note.find().sort_by("txet")
    with pytest.raises(redis_om.RedisModelError):
        Field(uniqe=True)


def test_find_query_is_what_find_returns(each_backend):
    class Note(each_backend.base()):
        n: int

    Note.add([Note(n=n) for n in range(5)])
    query = FindQuery(expressions=[Note.n > 0], model=Note, offset=1, limit=2, sort_fields=["-n"])
    assert [note.n for note in query] == [3, 2]
    assert [note.n for note in FindQuery([], Note).where(Note.n == 1)] == [1]
    assert isinstance(Note.find(), FindQuery)


def test_the_migrator_imports_a_package_and_migrates_it(each_backend, tmp_path):
    each_backend.base()
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "notes.py").write_text(f"""
import rlj_om
class Note(rlj_om.JsonModel, index=True):
    class Meta:
        global_key_prefix = {each_backend.prefix!r}
""")
    program = f"""
import sys, rlj_om
sys.path.append({str(tmp_path)!r})
rlj_om.connect({each_backend.url!r})
migrator = rlj_om.Migrator("app")
for step in (migrator.detect_migrations, migrator.run, migrator.detect_migrations):
    step()
    print(len(migrator.migrations))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["1", "1", "0"]


def test_a_key_of_another_type_is_not_found():
    class Note(JsonModel):
        id: int = Field(primary_key=True)

    for error in (redis_om.NotFoundError, rlj_om.QueryError):
        with pytest.raises(error, match=r"not a valid Note\.id"):
            Note.get("seven")


def test_an_alias_leaves_the_name_usable():
    class Person(JsonModel):
        full_name: str = Field(alias="fullName")

    assert Person(pk="a", full_name="Bo") == Person(pk="a", fullName="Bo")


def test_an_embedded_model_from_values_is_read_as_redis_oms_dict_was():
    class Address(rlj_om.EmbeddedJsonModel):
        city: str

    assert Address(city="Oslo")["city"] == "Oslo"
    with pytest.raises(KeyError):
        Address(city="Oslo")["save"]
