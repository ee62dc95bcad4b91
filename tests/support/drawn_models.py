"""Random models over pydantic's types, aliases, validators and serializers, and a check of their rows."""

import ipaddress
import os
import re
from collections import deque
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pydantic
from pydantic import AfterValidator, BeforeValidator, PlainSerializer, WrapValidator
from typing_extensions import TypedDict

import rlj_om
from rlj_om import EmbeddedJsonModel, Field, StorageError

MODELS = int(os.environ.get("RLJ_CASES", 100)) // 2


@dataclass(frozen=True)
class Drawn:
    annotation: Any
    inputs: list  # as a constructor takes them
    causes: frozenset = frozenset()  # patterns for the refusals that would be true of it
    flat: bool = True


class Colour(Enum):
    RED = "red"
    ONE = 1


class Pair(NamedTuple):
    price: Decimal
    day: date


class Size(TypedDict):
    width: float


@dataclass
class Point:
    at: datetime


class Shape(EmbeddedJsonModel):
    kind: Literal["shape"] = "shape"


class Circle(Shape):
    kind: Literal["circle"] = "circle"
    radius: Decimal = Decimal("1.50")


class Ring(Circle):
    hole: int = 1


def faulty(annotation, inputs, cause, flat=True):
    return Drawn(annotation, inputs, frozenset([cause]), flat)


MOMENT = datetime(2024, 2, 29, 9, 0, 0, 1)
LEAVES = [
    Drawn(str, ["", " a|b ", "Иван\n\0", '"~":', "1"]),
    Drawn(int, [0, -7, 2**53 + 1, 10**30]),
    Drawn(float, [0.1 + 0.2, -0.0, 299.75, 1e300, 2.0]),
    Drawn(Decimal, ["19.90", "-5", "1E+30", "0.1234567890123456789"]),
    Drawn(bool, [True, False]),
    Drawn(bytes, [b"", b"\xff\0", b"aGk="]),
    Drawn(datetime, [MOMENT, MOMENT.replace(tzinfo=UTC), datetime(1, 1, 2, tzinfo=timezone(timedelta(hours=3)))]),
    Drawn(date, [date.min, date(2024, 2, 29)]),
    Drawn(time, [time(9, 30, 0, 1), time(1, tzinfo=UTC)]),
    Drawn(timedelta, [timedelta(-1, 0, 1), timedelta(400)]),
    Drawn(UUID, [UUID(int=5)]),
    Drawn(Path, ["/a b"]),
    Drawn(Colour, list(Colour)),
    Drawn(Literal[1, "1", True], [1, "1"]),
    Drawn(Fraction, ["1/3"]),
    Drawn(complex, ["1+2j"]),
    Drawn(re.Pattern, ["^a+$"]),
    Drawn(ipaddress.IPv6Address, ["::1"]),
    Drawn(pydantic.IPvAnyNetwork, ["10.0.0.0/8"]),
    Drawn(pydantic.HttpUrl, ["https://example.com/?a=b"]),
    Drawn(pydantic.NameEmail, ["Bo <bo@example.com>"]),
    Drawn(pydantic.SecretStr, ["hunter2"]),
    Drawn(pydantic.SecretBytes, [b"\xff"]),
    Drawn(pydantic.ByteSize, ["1KiB"]),
    Drawn(pydantic.StrictFloat, [1.0]),
    Drawn(pydantic.FutureDate, [date.max]),
    Drawn(pydantic.Base64Bytes, [b"/2hp"]),
    Drawn(pydantic.Base64UrlStr, ["YUdrPQ=="]),
    Drawn(pydantic.ImportString, ["math.cos"]),
    Drawn(pydantic.condecimal(max_digits=4, decimal_places=2), ["10.10"]),
    Drawn(pydantic.constr(strip_whitespace=True, to_lower=True), [" Ab "]),
    Drawn(rlj_om.Coordinates, [rlj_om.Coordinates(55.75, 37.62)]),
    Drawn(int | str, [1, "1"]),
    Drawn(pydantic.Json[list[date]], ['["2024-01-02"]'], flat=False),
    Drawn(pydantic.JsonValue, [{"a": [1.5, None]}, "1"], flat=False),
    Drawn(frozenset[date], [{date.min, date.max}], flat=False),
    Drawn(Pair, [("1.10", date.max)], flat=False),
    Drawn(Size, [{"width": 0.1 + 0.2}], flat=False),
    Drawn(Point, [{"at": MOMENT}], flat=False),
    Drawn(pydantic.RootModel[list[Decimal]], [["1.10"]], flat=False),
    Drawn(Annotated[Shape | Circle, pydantic.Field(discriminator="kind")], [Shape(), Circle()], flat=False),
    faulty(float, [float("inf"), float("nan")], "must be finite"),
    faulty(Any, [MOMENT, Decimal(1) / 4, b"hi"], "type would change"),
    faulty(str | date, [date.max], "type would change"),
    faulty(Circle, [Ring()], "discriminator", flat=False),
    faulty(Annotated[float, PlainSerializer(round)], [1.5], "serializer"),
    faulty(Annotated[int, PlainSerializer(hex)], [255], "refused on reading"),
    faulty(Annotated[str, AfterValidator(lambda text: text + "!")], ["a"], "a validator changes it"),
    faulty(Annotated[int, BeforeValidator(lambda text: text.strip())], [" 1"], "its validator raised"),
]


def drawn_type(pick, base, depth):
    if not depth or pick.random() < 0.4:
        return pick.choice(LEAVES)
    inner = drawn_type(pick, base, depth - 1)
    kind, inputs = inner.annotation, inner.inputs
    holding = lambda annotation, values: replace(inner, annotation=annotation, inputs=values, flat=False)  # noqa: E731
    match pick.randrange(9):
        case 0:
            return replace(inner, annotation=Annotated[kind, None] | None, inputs=[None, *inputs])
        case 1:
            return replace(inner, annotation=Annotated[kind, AfterValidator(lambda value: value)])
        case 2:
            return replace(inner, annotation=Annotated[kind, WrapValidator(lambda value, check: check(value))])
        case 3:
            return holding(list[kind], [[], inputs])
        case 4:
            return holding(deque[kind], [inputs])
        case 5:
            return holding(tuple[bytes, kind], [(b"\xff", value) for value in inputs])
        case 6:
            return holding(dict[pick.choice([int, float, Decimal]), kind], [dict(enumerate(inputs))])
        case _:
            parent = pick.choice([EmbeddedJsonModel, pydantic.BaseModel])
            model = declared("Inner", parent, {"item": kind}, {"item": Field(alias="Item")})
            return holding(model, [{"Item": value} for value in inputs])


def declared(name, base, annotations, body, **config):
    return type(base)(name, (base,), {"__module__": __name__, "__annotations__": annotations, **body}, **config)


def exactly(row):
    """Also what `==` overlooks, such as a Decimal's scale. A time zone's class may change, and a set's order."""
    return re.sub(r"tzinfo=.*?\)+|frozenset\(\{.*?\}", "", repr(row))


def own_init(self, **values):
    pydantic.BaseModel.__init__(self, **values)


def check_model(pick, base, flat):
    """How each of the rows of one drawn model fared."""
    types = (drawn_type(pick, base, 2) for _ in range(1000))
    fields = dict(zip(["a", "b"], (drawn for drawn in types if drawn.flat or not flat), strict=False))
    aliases = {name: pick.choice([name, name.upper()]) for name in fields}
    options = [{}, {"index": True}, {"exclude": True, "stored": True}, {"exclude_if": bool}, {"frozen": True}]
    body = {name: Field(alias=aliases[name], **pick.choice(options)) for name in fields}
    if pick.random() < 0.15:
        body["__init__"] = own_init
    config = pick.choice([{}, {"extra": "allow"}, {"extra": "forbid"}, {"validate_assignment": True}])
    annotations = {name: drawn.annotation for name, drawn in fields.items()}
    Model = declared(f"Drawn{pick.getrandbits(40)}", base, annotations, body, **config)
    for _ in range(3):
        row = Model(**{aliases[name]: pick.choice(drawn.inputs) for name, drawn in fields.items()})
        given = exactly(row)
        try:
            row.save()
        except StorageError as refusal:
            true = [rf"\b{name}\b.*{cause}|{cause}.*\b{name}\b" for name in fields for cause in fields[name].causes]
            assert any(re.search(cause, str(refusal)) for cause in true), (annotations, list(body), given, refusal)
            assert Model.get_many([row.pk]) == [None]
            yield "refused"
        else:
            assert (Model.get(row.pk), exactly(Model.get(row.pk))) == (row, given), (given, exactly(Model.get(row.pk)))
            yield "saved"
