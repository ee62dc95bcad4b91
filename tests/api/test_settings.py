"""A model's Meta and its fields' options: each is followed, or refused by name."""

import pytest
import redis
import redis_om

from rlj_om import Field, JsonModel, SchemaError


@pytest.mark.parametrize(
    ("option", "advice"),
    [("uniqe", "'unique'"), ("foreignkey", "'foreign_key'"), ("max_lenght", "'max_length'"), ("xyz", "json_schema")],
)
@pytest.mark.parametrize("field", [Field, redis_om.Field])
def test_an_unknown_field_option_is_refused(field, option, advice):
    with pytest.raises(SchemaError, match=f"{option}.*{advice}"):

        class User(JsonModel):
            email: str = field(**{option: True})


def test_an_unknown_setting_is_refused_wherever_it_is_given():
    class Mixin:
        class Meta:
            unique_togther = [("a", "b")]

    class Seat(JsonModel):
        class Meta:
            _mine = 1

    with pytest.raises(SchemaError, match=r"unique_togther.*'unique_together'"):

        class Direct(JsonModel):
            Meta = Mixin.Meta

    with pytest.raises(SchemaError, match="unique_togther"):

        class Mixed(Mixin, JsonModel): ...

    with pytest.raises(SchemaError, match=r"databse.*'database'"):
        Seat.Meta.databse = None
    assert Seat.Meta._mine == 1


def test_settings_come_from_every_base_in_pythons_order():
    client = redis.Redis(db=1)

    class Tenant:
        class Meta:
            global_key_prefix, model_key_prefix = "tenant", "note"

    class Archived(JsonModel):
        class Meta:
            global_key_prefix, database, table_name = "archive", client, "archived"

    class Note(Tenant, Archived): ...

    class Draft(Note): ...

    assert (Note(pk="a").key(), Note.db(), Note.Meta.table_name) == ("tenant:note:a", client, None)
    assert Draft(pk="a").key() == f"tenant:{__name__}.Draft:a"


def test_a_setting_can_be_assigned_until_the_model_is_used(each_backend):
    Base = each_backend.base()

    class Note(Base, index=True):
        id: int = Field(primary_key=True)

    Base.Meta.global_key_prefix = moved = f"{each_backend.prefix}:moved"
    Note.Meta.primary_key_pattern = "n{pk}"
    assert Note(id=1).save().key() == f"{moved}:{__name__}.Note:n1"
    assert {key[: len(moved)] for key in list(each_backend.keys())} == {moved}

    Note.Meta.global_key_prefix = moved
    for model, setting in [(Note, "model_key_prefix"), (Note, "global_key_prefix"), (Note, "partition_by")]:
        with pytest.raises(SchemaError, match=f"Note.Meta.{setting} can no longer"):
            setattr(model.Meta, setting, "other")
    assert list(Note.all_pks()) == ["1"]


def test_a_field_may_have_another_name_in_sql():
    class Line(JsonModel):
        unit_price: int = Field(column="Unit Price")

    assert [column.sql_name for column in Line.__table__.fields] == ["pk", "Unit Price"]
