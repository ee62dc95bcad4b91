"""A migration never approves a model that cannot read the rows, and makes no breaking change unasked."""

import itertools
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from enum import Enum
from typing import Annotated, Literal
from uuid import UUID, uuid4

import pydantic
import pytest
from pydantic import PositiveInt
from typing_extensions import TypedDict

import rlj_om
from rlj_om import EmbeddedJsonModel, Field, SchemaError
from tests.support.maintenance import (
    Stopped,
    at_step,
    hash_base,
    migrate_stepwise,
    model,
    record_of,
    rewrite_stepwise,
    stop,
)

Wide, Narrow = Enum("State", {"NEW": "new", "LOST": "lost"}), Enum("State", {"NEW": "new", "MISSING": "missing"})
Loose, Strict = (pydantic.create_model("Part", __base__=EmbeddedJsonModel, n=(t, ...)) for t in (int | None, int))
NARROWINGS = {  # the old type, the new one, a value that both allow, and one that only the old one does
    "none": (int | None, int, 1, None),
    "enum": (Wide, Narrow, "new", "lost"),
    "literal": (Literal[1, 2], Literal[1], 1, 2),
    "text to enum": (str, Narrow, "new", "other"),
    "enums in a list": (list[Wide], list[Narrow], ["new"], ["new", "lost"]),
    "none in a list": (list[int | None], list[int], [1], [None]),
    "none for a list": (list[int] | None, list[int], [1], None),
    "embedded": (list[Loose], list[Strict], [{"n": 1}], [{"n": None}]),
    "length": (str, Annotated[str, pydantic.Field(max_length=2)], "ab", "abc"),
    "optional limit": (int | None, PositiveInt | None, 1, -1),
    "text to uuid": (str, UUID, str(uuid4()), "x"),
    "values of a dict": (dict[str, int | None], dict[str, int], {"a": 1}, {"a": None}),
    "enums in a dict": (dict[str, Wide], dict[str, Narrow], {"a": "new"}, {"a": "lost"}),
    "models in a dict": (dict[str, Loose], dict[str, Strict], {"a": {"n": 1}}, {"a": {"n": None}}),
    "typed dict": (TypedDict("Part", {"n": Wide}), TypedDict("Part", {"n": Narrow}), {"n": "new"}, {"n": "lost"}),
    "tuple": (list[int], tuple[int, int], [1, 2], [1]),
    "aware time": (datetime, pydantic.AwareDatetime, datetime(2026, 1, 1, tzinfo=UTC), datetime(2026, 1, 1)),
    "union": (int | str | list[int], int | str, 1, [1]),
}


def test_a_narrowing_is_refused_until_no_row_is_in_its_way(lone):
    for name, (old, new, good, bad) in NARROWINGS.items():
        Base = lone.base()
        Old, New = model(Base, a=(old, ...)), model(Base, a=(new, ...))
        Old.add([Old(id=1, a=good), Old(id=2, a=bad)])
        before = record_of(lone, Old)
        with pytest.raises(SchemaError, match="Thing 2 does not fit the new model"):
            rlj_om.migrate(New)
        assert "Thing 2 does not fit" in rlj_om.status(New)[0].problem and record_of(lone, Old) == before, name
        Old.delete(2)
        assert rlj_om.migrate(New, drop=True) and rlj_om.migrate(New) == rlj_om.check(New) == [], name
        assert New.find().all() == [New(id=1, a=good)]


@pytest.mark.parametrize("name", ["none", "enum", "text to enum", "enums in a list", "embedded"])
def test_a_value_that_was_taken_out_of_use_cannot_come_back_unmigrated(lone, name):
    (old, new, good, bad), Base = NARROWINGS[name], lone.base()
    Old, New = model(Base, a=(old, ...)), model(Base, a=(new, ...))
    Old(id=1, a=good).save()
    assert any("can no longer store" in step for step in rlj_om.migrate(New, dry_run=True))
    with pytest.raises(SchemaError, match=r"can no longer store.*drop=True"):
        rlj_om.migrate(New)
    Old(id=2, a=bad).save().delete()
    rlj_om.migrate(New, drop=True)
    Old(id=2, a=good).save()
    for write in (Old(id=3, a=bad).save, lambda: Old.get(1).update(a=bad), lambda: Old.add([Old(id=3, a=bad)])):
        with pytest.raises(SchemaError, match="out of use"):
            write()
    assert len(New.find().all()) == 2
    assert any("may break running programs: they cannot read" in step for step in rlj_om.migrate(Old, drop=True))
    Old(id=3, a=bad).save()


def test_a_value_that_is_written_at_any_step_of_a_narrowing_is_noticed(lone):
    for step in itertools.count(1):
        Base = lone.base()
        Old, New = model(Base, a=(Wide, ...)), model(Base, a=(Narrow, ...))
        Old(id=1, a="new").save()

        def write(Old=Old):
            with suppress(SchemaError):
                Old(id=0, a="lost").save()

        between = at_step(step, write)
        try:
            migrate_stepwise(lone, New, between)
        except SchemaError:
            assert Old.get(0).a is Wide.LOST and rlj_om.status(New)[0].problem
        else:
            assert len(New.find().all()) == 1
        if not between.reached:
            break
    assert step > 3


@pytest.mark.parametrize("hashes", [False, True])
def test_a_default_takes_the_place_of_none_and_the_older_program_goes_on(lone, hashes):
    Base = lone.base()
    Base = hash_base(lone) if hashes else Base
    Old = model(Base, **{name: (kind | None, None) for name, kind in [("a", int), ("b", bool), ("c", UUID)]})
    New = model(
        Base, a=(int, Field(7, index=True)), b=(bool, Field(True, index=True)), c=(UUID, Field(default_factory=uuid4))
    )
    Old.add([Old(id=1), Old(id=2, a=3, b=False)])
    rlj_om.migrate(New)
    assert (Old.get(1).a, Old.get(2).a) == (7, 3) and rlj_om.check(New) == []
    Old.add([Old(id=3), Old(id=4)])
    assert New.get(3) == New.get(3) and New.get(3).a == 7
    assert New.find(New.b == True).count() == New.find(New.a == 7).count() == 3
    assert rlj_om.migrate(New) and rlj_om.migrate(New) == rlj_om.check(New) == []


def test_an_older_program_does_not_take_a_newer_ones_none_for_its_default(lone):
    Base = lone.base()
    Old, New = model(Base, a=(int, 0)), model(Base, a=(int | None, None))
    Old(id=1).save()
    assert "Thing: may break running programs: they cannot read a row once its a is None" in rlj_om.migrate(New)
    New(id=2).save()
    with pytest.raises(SchemaError, match="no longer fits"):
        Old.get(2)


def test_a_validator_decides_what_none_becomes(lone):
    Base = lone.base()
    model(Base, a=(int | None, None))(id=1).save()
    New = model(Base, a=(Annotated[int, pydantic.BeforeValidator(lambda value: value or -1)], 0))
    rlj_om.migrate(New)
    assert New.get(1).a == -1


def test_a_narrowing_that_is_stopped_at_any_step_goes_on(lone):
    for step in itertools.count(1):
        Base, between = lone.base(), at_step(step, stop)
        Old, New = model(Base, a=(int | None, None)), model(Base, a=(int, 0))
        Old(id=1).save()
        with suppress(Stopped):
            migrate_stepwise(lone, New, between)
        rlj_om.migrate(New)
        assert Old.get(1).a == New.get(1).a == 0
        if not between.reached:
            break


def test_a_row_that_a_rewrite_is_yet_to_reach_can_be_updated(lone):
    Base = lone.base()
    Old, New = (model(Base, a=(kind, ...), hits=(int, 0)) for kind in (Wide, Narrow))
    Old.add([Old(id=n, a="lost") for n in range(10, 40)])
    count_hit = at_step(1, lambda: Old.get(39).update(hits=1))
    rlj_om.rewrite(New, lambda old: {**old, "a": "new"}, progress=lambda *_: count_hit())
    assert New.get(39) == New(id=39, a="new", hits=1)


def test_a_rewrite_replaces_a_member(lone):
    Base = lone.base()
    Old, New = (model(Base, a=(kind, Field(index=True))) for kind in (Wide, Narrow))
    Old(id=1, a="lost").save()
    rlj_om.rewrite(New, lambda old: {**old, "a": "missing"})
    assert New.find(New.a == Narrow.MISSING).count() == 1 and rlj_om.migrate(New) == rlj_om.check(New) == []


def embedding(**fields):
    return pydantic.create_model("Part", __base__=EmbeddedJsonModel, m=(int, 0), **fields), ...


@pytest.mark.parametrize(
    ("old", "value", "new", "new_values"),
    [({"a": (int, ...)}, 1, {}, {}), ({"a": embedding(n=(int, ...))}, {"n": 1}, {"a": embedding()}, {"a": {}})],
)
def test_a_required_field_is_removed_only_when_asked(lone, old, value, new, new_values):
    Base = lone.base()
    Old, New = model(Base, hits=(int, 0), **old), model(Base, hits=(int, 0), **new)
    Old(id=1, a=value).save()
    [table] = rlj_om.status(New)
    assert "drop=True" in table.problem and table.steps[-1].startswith("breaks running programs: they require a")
    assert rlj_om.migrate(New, dry_run=True) == [f"Thing: {step}" for step in table.steps]
    new_row = New(id=2, **new_values)
    for refused in (
        lambda: rlj_om.migrate(New),
        new_row.save,
        lambda: New.add([new_row]),
        New(id=1, **new_values).save,
    ):
        with pytest.raises(SchemaError, match=r"migrate\(drop=True\)"):
            refused()
    New.get(1).update(hits=1)
    New.get(1).save()
    assert Old.find().all() == [Old(id=1, a=value, hits=1)]
    rlj_om.migrate(New, drop=True)
    new_row.save()
    assert rlj_om.migrate(New) == []


def test_a_change_of_type_that_stops_the_older_program_is_made_only_when_asked(lone):
    Base = lone.base()
    Old, New = model(Base, a=(int, ...)), model(Base, a=(str, ...))
    Old(id=1, a=1).save()
    with pytest.raises(SchemaError, match="they read a as int, and it becomes text"):
        rlj_om.migrate(New)
    assert Old.get(1).a == 1
    rlj_om.migrate(New, drop=True)
    assert New.get(1).a == "1"


def test_a_row_that_a_rewrite_has_yet_to_reach_can_be_updated(lone):
    Base = lone.base()
    Old, New = (model(Base, state=(State, ...), hits=(int, 0)) for State in (Literal["new", "lost"], Literal["new"]))
    Old(id=1, state="lost").save()
    hits = []

    def serve():
        Old.find().update(hits=Old.hits + 1)
        Old.get(1).update(hits=Old.hits + 1)
        hits.extend((1, 1))

    rewrite_stepwise(lone, New, lambda old: {**old, "state": "new"}, serve)
    assert (New.get(1).state, New.get(1).hits) == ("new", sum(hits))


@pytest.mark.parametrize("is_derived", [False, True])
def test_a_field_that_a_validator_makes_is_not_indexed_unasked(lone, is_derived):
    Base = lone.base()

    class Doubling(Base):
        @pydantic.model_validator(mode="after")
        def doubled(self):
            vars(self).update({"twice": 2 * self.a} if is_derived else {})
            return self

    Old, New = model(Base, a=(int, 0)), model(Doubling, a=(int, 0), twice=(int, Field(0, index=True)))
    Old(id=1, a=4).save()
    with pytest.raises(SchemaError, match="cannot write without twice") if is_derived else nullcontext():
        rlj_om.migrate(New)
    Old(id=2, a=4).save()
    rlj_om.migrate(New, drop=True)
    assert New.find(New.twice == (8 if is_derived else 0)).count() == 2
