"""The models of a large page, which are built without pydantic where that is safe, are just as pydantic's are."""

import copy
import json
from datetime import date, datetime
from decimal import Decimal

import pytest
from pydantic import PrivateAttr, field_validator

from rlj_om import Field, JsonModel
from rlj_om.schema.documents.codec import UnreadableDocument
from rlj_om.schema.records.document import COPY, join_page

USUAL = {"pk": "a", "count": 1, "text": "é", "flag": True, "ratio": 0.5, "price": "1.50", "day": "2026-01-02"}
OTHER_VALUES = {
    "count": [None, 2**70, 1.0, 1.5, "7", True],
    "text": [None, 5, "", " a "],
    "flag": [0, "yes", None],
    "ratio": [1, 1e300, "1.5", "inf", None],
    "price": [
        None,
        5,
        100.0,
        54.18,
        -0.0,
        1e22,
        1e-7,
        1e16,
        0.1 + 0.2,
        2**70,
        "NaN",
        "-Infinity",
        "1e3",
        " 1",
        "1_0",
        "",
    ],
    "day": [86_400, 86_400.0, 86_401, "2026-01-02T00:00:00", "20260102", None],
    f"price{COPY}": ["0.10"],
    "unknown": [{"a": 1}],
}


def declare():
    class Plain(JsonModel):
        count: int = 3
        text: str | None
        flag: bool
        ratio: float
        price: Decimal | None
        day: date

    return Plain


def outcome(model, doc, form, copies):
    try:
        page = join_page([json.dumps(doc, separators=(",", ":")).encode()] * copies)
        row = model.__table__.codec.parse(page, form)[-1]
    except UnreadableDocument:
        return None
    return repr(row), row.model_fields_set, row.__pydantic_extra__, row.__pydantic_private__


@pytest.mark.parametrize("form", ["exact", "shared"])
def test_a_large_page_reads_as_one_row_does(form):
    Plain = declare()
    docs = [USUAL, dict(reversed(USUAL.items()))]
    docs += [{name: value for name, value in USUAL.items() if name != absent} for absent in USUAL]
    docs += [USUAL | {name: value} for name, values in OTHER_VALUES.items() for value in values]
    docs.append(USUAL | {"pk": None})
    pairs = [(outcome(Plain, doc, form, 30), outcome(Plain, doc, form, 1)) for doc in docs]
    assert not "\n".join(f"{large} {small}" for large, small in pairs if large != small)
    assert Plain.__table__.codec._builders[form]


def test_models_that_need_pydantic_get_it():
    class Limited(declare()):
        count: int = Field(ge=5)

    class Validated(declare()):
        @field_validator("text")
        def shout(cls, text):
            return text.upper()

    class WithPrivate(declare()):
        _note: str = PrivateAttr("x")

    class Timed(declare()):
        day: datetime

    for model in (Limited, Validated, WithPrivate, Timed):
        assert outcome(model, USUAL, "exact", 30) == outcome(model, USUAL, "exact", 1)
        assert model.__table__.codec._builders["exact"] is None


def test_models_of_one_page_do_not_share_their_fields_set(each_backend):
    class Goat(each_backend.base(), index=True):
        id: int = Field(primary_key=True)
        kg: int = 5

    Goat.add([Goat(id=n) for n in range(200)])
    first, second, third, *others = Goat.find().sort_by("id").all()
    first.model_fields_set.discard("kg")
    second.kg = 6
    for copied in (copy.copy(third), copy.deepcopy(third), third.model_copy(update={"kg": 7})):
        copied.__pydantic_fields_set__.clear()
    assert first.model_dump(exclude_unset=True) == {"id": 0}
    assert all(goat.model_fields_set == {"id", "kg"} for goat in (second, third, *others))
