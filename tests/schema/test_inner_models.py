"""Two versions of a program share models that are held in dicts, unions and nested lists."""

import dataclasses
from datetime import UTC, datetime
from typing import Generic, Literal, NamedTuple, TypeVar
from uuid import UUID, uuid4

import pydantic
import pytest
from typing_extensions import TypedDict

import rlj_om
from rlj_om import EmbeddedJsonModel, Field, SchemaError
from tests.support.maintenance import model, record_of

T = TypeVar("T")


class Other(EmbeddedJsonModel):
    kind: Literal["other"] = "other"
    size: int = 0


def named_tuple(Part):
    return NamedTuple("Pair", [("number", int), ("part", Part)])


def typed_dict(**fields):
    return TypedDict("Box", fields)


def dataclass(**fields):
    return dataclasses.make_dataclass("Box", fields.items())


def checked_dataclass(**fields):
    return pydantic.dataclasses.dataclass(dataclass(**fields))


@dataclasses.dataclass
class Crate(Generic[T]):
    items: list[T]


HOLDERS = {  # the type that holds a part, a value that does, and the way back to the part
    "dict": (lambda Part: dict[str, Part], lambda part: {"k": part}, lambda value: value["k"]),
    "lists in a dict": (lambda Part: dict[int, list[Part]], lambda part: {1: [part]}, lambda value: value[1][0]),
    "union": (lambda Part: Other | Part, lambda part: part, lambda value: value),
    "unions in a list": (lambda Part: list[Other | Part], lambda part: [{}, part], lambda value: value[1]),
    "lists in a list": (lambda Part: list[list[Part]], lambda part: [[part]], lambda value: value[0][0]),
    "or text": (lambda Part: Part | str, lambda part: part, lambda value: value),
    "or a list": (lambda Part: Part | list[Part], lambda part: [part], lambda value: value[0]),
    "or a dict": (lambda Part: Part | dict[str, Part], lambda part: {"k": part}, lambda value: value["k"]),
    "among texts": (lambda Part: list[str | Part], lambda part: ["a", part], lambda value: value[1]),
    "tuple": (lambda Part: tuple[int, Part], lambda part: (1, part), lambda value: value[1]),
    "named tuple": (lambda Part: named_tuple(Part), lambda part: (1, part), lambda value: value.part),
    "root model": (lambda Part: pydantic.RootModel[list[Part]], lambda part: [part], lambda value: value.root[0]),
    "TypedDict": (lambda Part: typed_dict(part=Part), lambda part: {"part": part}, lambda value: value["part"]),
    "generic": (lambda Part: Crate[Part], lambda part: {"items": [part]}, lambda value: value.items[0]),
    "dataclass": (lambda Part: dataclass(part=Part), lambda part: {"part": part}, lambda value: value.part),
}
PART = {"kind": "part", "size": 1}


def version(Base, holder, **fields):
    fields |= {"kind": (Literal["part"], ...), "size": (int, ...)}
    Part = pydantic.create_model("Part", __base__=EmbeddedJsonModel, **fields)
    return model(Base, hits=(int, 0), parts=(HOLDERS[holder][0](Part), ...))


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_older_program_keeps_the_fields_that_it_does_not_know(lone, holder):
    Base, (_, holding, part_in), when = lone.base(), HOLDERS[holder], datetime(2026, 1, 2, tzinfo=UTC)
    Old, New = version(Base, holder), version(Base, holder, seen=(datetime | None, None))
    New(id=1, parts=holding(PART | {"seen": when})).save()
    Old.find().update(hits=Old.hits + 1)
    Old.get(1).update(hits=2)
    row = Old.get(1)
    part_in(row.parts).size = 2
    row.save()
    assert dict(part_in(New.get(1).parts)).items() >= {"size": 2, "seen": when}.items()


@pytest.mark.parametrize("make_class", [typed_dict, dataclass, checked_dataclass])
@pytest.mark.parametrize("extra", ["ignore", "forbid"])
def test_an_older_program_keeps_the_fields_of_a_dataclass_or_a_typed_dict(lone, make_class, extra):
    class Base(lone.base()):
        model_config = pydantic.ConfigDict(extra=extra)

    when = datetime(2026, 1, 2, tzinfo=UTC)
    Old = model(Base, hits=(int, 0), boxes=(list[make_class(size=int)], ...))
    New = model(Base, hits=(int, 0), boxes=(list[make_class(size=int, seen=datetime)], ...))
    New(id=1, boxes=[{"size": 1, "seen": when}]).save()
    Old.find().update(hits=Old.hits + 1)
    Old.get(1).update(boxes=[{"size": 2}])
    Old.get(1).save()
    assert New.get(1).model_dump()["boxes"] == [{"size": 2, "seen": when}]


def test_a_key_that_was_taken_out_of_a_dict_stays_out(lone):
    Open = pydantic.with_config(extra="allow")(typed_dict(size=int))
    Thing = model(lone.base(), a=(Open, ...), b=(dict[str, int] | dataclass(size=str), ...))
    Thing(id=1, a={"size": 1, "gone": 1}, b={"size": 1, "gone": 1}).save()
    Thing.get(1).update(a={"size": 1}, b={"size": 1})
    assert (Thing.get(1).a, Thing.get(1).b) == ({"size": 1}, {"size": 1})


def test_a_factory_of_a_dataclass_gives_a_value_that_lasts(lone):
    Base, mark = lone.base(), ("mark", UUID, dataclasses.field(default_factory=uuid4))
    model(Base, box=(dataclass(size=int), ...))(id=1, box={"size": 1}).save()
    New = model(Base, box=(dataclasses.make_dataclass("Box", [("size", int), mark]), ...))
    assert New.get(1).box.mark == New.get(1).box.mark


def test_they_do_not_pass_to_another_key_or_another_member_of_a_union(lone):
    Base = lone.base()
    Old, New = version(Base, "union"), version(Base, "union", note=(str, ""))
    New(id=1, parts=PART | {"note": "a"}).save()
    Old.get(1).update(parts=Other())
    Old.get(1).update(parts=PART)
    assert New.get(1).parts.note == ""

    Base = lone.base()
    Old, New = version(Base, "dict"), version(Base, "dict", note=(str, ""))
    New(id=1, parts={"k": PART | {"note": "a"}}).save()
    Old.get(1).update(parts={"j": PART})
    assert {key: part.note for key, part in New.get(1).parts.items()} == {"j": ""}


def test_a_model_that_is_not_stored_by_its_fields_gets_no_old_members_back(lone):
    class Short(pydantic.BaseModel):
        size: int

        @pydantic.model_validator(mode="before")
        @classmethod
        def lengthened(cls, data):
            return {"size": data["s"]} if isinstance(data, dict) and "s" in data else data

        @pydantic.model_serializer
        def shortened(self):
            return {"s": self.size}

    Thing = model(lone.base(), a=(dict[str, Short], ...), b=(dict[str, pydantic.RootModel[dict[str, int]]], ...))
    Thing(id=1, a={"k": {"size": 1}}, b={"k": {"gone": 1}}).save()
    Thing.get(1).update(a={"k": {"size": 2}}, b={"k": {}})
    assert (Thing.get(1).a["k"].size, Thing.get(1).b["k"].root) == (2, {})


def test_an_old_name_that_a_validator_reads_does_not_undo_an_update(lone):
    class Renamed(pydantic.BaseModel):
        width: int

        @pydantic.model_validator(mode="before")
        @classmethod
        def from_size(cls, data):
            return {"width": data["size"]} if isinstance(data, dict) and "size" in data else data

    Base = lone.base()
    version(Base, "dict", note=(str, ""))(id=1, parts={"k": PART | {"note": "kept"}}).save()
    New = model(Base, hits=(int, 0), parts=(dict[str, Renamed], ...))
    New.get(1).update(parts={"k": {"width": 5}})
    assert New.get(1).parts["k"].width == 5
    Noted = model(Base, hits=(int, 0), parts=(dict[str, typed_dict(note=str)], ...))
    assert Noted.get(1).parts == {"k": {"note": "kept"}}


def test_an_old_name_that_a_validator_of_the_row_reads_does_not_undo_an_update(lone):
    Base = lone.base()

    class Renaming(Base):
        @pydantic.model_validator(mode="before")
        @classmethod
        def from_size(cls, data):
            return data | {"width": data["size"]} if isinstance(data, dict) and "size" in data else data

    model(Base, size=(int, 0))(id=1, size=1).save()
    New = model(Renaming, width=(int, 0))
    New.get(1).update(width=5)
    assert New.get(1).width == 5


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_factory_gives_a_value_that_lasts(lone, holder):
    Base, (_, holding, part_in) = lone.base(), HOLDERS[holder]
    Old, New = version(Base, holder), version(Base, holder, mark=(UUID, Field(default_factory=uuid4)))
    Old(id=0, parts=holding(PART)).save()
    rlj_om.migrate(New)
    Old.add([Old(id=key, parts=holding(PART)) for key in (1, 2, 3)])
    seen = {1: New.get(1).parts, 2: New.find(New.id == 2).select(New.parts).one()[0]}
    seen = {row.id: row.parts for row in New.find()} | seen
    Old.find().update(hits=1)
    assert {row.id: row.parts for row in New.find()} == seen
    rlj_om.migrate(New, drop=True)
    assert {row.id: row.parts for row in New.find()} == seen
    assert len({part_in(parts).mark for parts in seen.values()}) == 4 and rlj_om.migrate(New) == []


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_required_field_is_not_removed_unasked(lone, holder):
    Base, holding = lone.base(), HOLDERS[holder][1]
    Old, New = version(Base, holder, weight=(int, ...)), version(Base, holder)
    Old(id=1, parts=holding(PART | {"weight": 1})).save()
    with pytest.raises(SchemaError, match=r"they require Part\.weight in parts"):
        rlj_om.migrate(New)
    rlj_om.migrate(version(Base, holder, weight=(int, 0)))
    rlj_om.migrate(New)
    assert rlj_om.migrate(New) == []


@pytest.mark.parametrize("drop", [False, True])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_new_field_does_not_read_a_removed_fields_values(lone, holder, drop):
    Base, (_, holding, part_in) = lone.base(), HOLDERS[holder]
    Old, Without, New = (
        version(Base, holder, note=(str, "")),
        version(Base, holder),
        version(Base, holder, note=(str, "-")),
    )
    Old(id=1, parts=holding(PART | {"note": "old"})).save()
    rlj_om.migrate(Without, drop=drop)
    rlj_om.rewrite(Without, dict)  # it leaves the values in
    for call in (New.find().all, lambda: rlj_om.migrate(New), *([Old.find().all] if drop else [])):
        with pytest.raises(SchemaError, match=r"parts\.Part\.note has the name .* removed.*was='note'"):
            call()
    assert drop or part_in(Old.get(1).parts).note == "old"
    rlj_om.rewrite(Without, lambda old: {**old, "parts": holding(PART)})
    assert part_in(New.get(1).parts).note == "-"


def test_a_removed_field_can_be_brought_back_or_forgotten_if_no_row_has_it(lone):
    Base = lone.base()
    version(Base, "dict", mark=(UUID, Field(default_factory=uuid4)))(
        id=1, parts={"k": PART | {"mark": UUID(int=1)}}
    ).save()
    version(Base, "dict", unused=(str, "old")).get(1)
    assert "Thing: mark parts.Part.mark as removed" in rlj_om.migrate(version(Base, "dict"), drop=True)
    New = version(Base, "dict", mark=(UUID, Field(default_factory=uuid4, was="mark")), unused=(int, 5))
    assert "Thing: forget the removed field parts.Part.unused" in rlj_om.migrate(New)
    assert (New.get(1).parts["k"].mark.int, New.get(1).parts["k"].unused) == (1, 5)


def test_a_renaming_that_no_migration_could_follow_is_refused(lone):
    New = version(lone.base(), "dict", width=(int, Field(0, was="weight")))
    with pytest.raises(SchemaError, match=r"Part\.width has was='weight'.*rewrite"):
        New.find().all()


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_default_that_was_migrated_outlasts_a_change_of_default(lone, holder):
    Base, (_, holding, part_in) = lone.base(), HOLDERS[holder]
    version(Base, holder)(id=1, parts=holding(PART)).save()
    rlj_om.migrate(version(Base, holder, weight=(int, 1)))
    assert part_in(version(Base, holder, weight=(int, 2)).get(1).parts).weight == 1


@pytest.mark.parametrize("holder", HOLDERS)
def test_so_does_one_that_was_only_read(lone, holder):
    Base, (_, holding, part_in) = lone.base(), HOLDERS[holder]
    version(Base, holder)(id=1, parts=holding(PART)).save()
    version(Base, holder, weight=(int, 1)).get(1)
    New = version(Base, holder, weight=(int, 2))
    New(id=2, parts=holding(PART)).save()
    assert [part_in(parts).weight for (parts,) in New.find().sort_by("id").select(New.parts)] == [1, 2]


@pytest.mark.parametrize("job", ["update", "migrate", "rewrite"])
def test_the_first_default_is_the_one_that_is_stored(lone, job):
    Base = lone.base()
    version(Base, "dict")(id=1, parts={"k": PART}).save()
    version(Base, "dict", weight=(int, 1)).get(1)
    New = version(Base, "dict", weight=(int, 2))
    if job == "update":
        New.get(1).update(hits=1)
    elif job == "rewrite":
        rlj_om.rewrite(New, lambda row: row)
    assert New.get(1).parts["k"].weight == 1
    rlj_om.migrate(New, drop=True)
    assert dict(record_of(lone, New)["fields"][-1]["inner_defaults"]) == {"Part.weight": "2"}
    assert New.get(1).parts["k"].weight == 1 and rlj_om.migrate(New, drop=True) == rlj_om.check(New) == []


@pytest.mark.parametrize(
    ("sizes", "notes"),
    [([9, 2, 3, 4], "abc-"), ([0, 1, 9, 3], "-abc"), ([2, 9], "bc"), ([3, 2, 9], "cb-"), ([1, 8, 9, 3], "a--c")],
)
def test_an_edited_item_keeps_its_unknown_fields_while_others_come_and_go(lone, sizes, notes):
    Base = lone.base()
    Old, New = version(Base, "among texts"), version(Base, "among texts", note=(str, "-"))
    New(id=1, parts=[PART | {"size": size, "note": note} for size, note in enumerate("abc", 1)]).save()
    Old.get(1).update(parts=[PART | {"size": size} for size in sizes])
    assert "".join(part.note for part in New.get(1).parts) == notes
