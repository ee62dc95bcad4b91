"""During a rolling deploy, the older program must not erase what the newer one stores in embedded models."""

from datetime import datetime
from decimal import Decimal

import rlj_om
from rlj_om import EmbeddedJsonModel, Field


def model(base, **line_fields):
    annotations = {"sku": str, "count": int, **{name: kind for name, (kind, _) in line_fields.items()}}
    defaults = {name: default for name, (_, default) in line_fields.items()}
    Line = type(EmbeddedJsonModel)("Line", (EmbeddedJsonModel,), {"__annotations__": annotations, **defaults})

    class Order(base, index=True):
        id: int = Field(primary_key=True)
        name: str = ""
        main: Line | None
        lines: list[Line]

    return Order, Line


def test_unknown_embedded_fields_are_kept(db):
    base = db.base()
    New, NewLine = model(base, price=(Decimal | None, Field(default=None, index=True)), at=(datetime | None, None))
    Old, OldLine = model(base)
    a, b, c = (
        NewLine(sku=sku, count=1, price=Decimal(price), at=datetime(2026, 1, 2, 9))
        for sku, price in [("a", "19.90"), ("b", "12345678901234567.89"), ("c", "1")]
    )
    New(id=1, main=a, lines=[a, b, c]).save()

    Old.get(1).update(name="Bike")
    assert New.get(1) == New(id=1, name="Bike", main=a, lines=[a, b, c])

    old = Old.get(1)
    old.main.count = old.lines[1].count = 2
    old.save()
    a2, b2 = (line.model_copy(update={"count": 2}) for line in (a, b))
    assert New.get(1) == New(id=1, name="Bike", main=a2, lines=[a, b2, c])

    old.update(lines=[old.lines[2], old.lines[0], OldLine(sku="d", count=1), OldLine(sku="e", count=1)], main=None)
    [row] = New.find(New.lines.price == Decimal("19.90")).all()
    assert (row.main, row.lines) == (None, [c, a, NewLine(sku="d", count=1), NewLine(sku="e", count=1)])
    assert str(row.lines[1].price) == "19.90"
    assert rlj_om.check(New) == []
