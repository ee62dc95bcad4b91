"""A feed's old entries give each value to the field that had it, though another field has since taken its name."""

import io
from datetime import timedelta

import pydantic

import rlj_om
from rlj_om import EmbeddedJsonModel, Field, bulk
from tests.support.maintenance import model


def sales(Base, **fields):
    return model(Base, meta={"feed": timedelta(days=7), "exclusive": True}, **fields)


def in_feed(Sale, *names):
    return [tuple(getattr(change.new, name) for name in names) for change in rlj_om.feed(Sale)]


def test_a_name_that_is_used_again_does_not_get_the_old_values(each_backend):
    Base, file = each_backend.base(), io.BytesIO()
    sales(Base, price=(int, 0), note=(str, "")).create(id=1, price=5, note="old")
    rlj_om.rewrite(sales(Base, net=(int, Field(0, was="price"))), lambda row: {"id": row["id"], "net": row["net"]})
    Sale = sales(Base, net=(int, 0), price=(int, -1), note=(str, "new"))
    Sale.create(id=2, net=6, price=7, note="given")
    expected = [(5, -1, "new"), (6, 7, "given")]
    assert in_feed(Sale, "net", "price", "note") == expected

    Sale = sales(Base, net=(int, 0), gross=(int, Field(-1, was="price")), note=(str, "new"))
    rlj_om.migrate(Sale)
    bulk.dump(file, Sale)
    rlj_om.drop(Sale)
    bulk.restore(io.BytesIO(file.getvalue()), Sale)
    assert in_feed(Sale, "net", "gross", "note") == expected


def test_nor_in_an_embedded_model_that_is_renamed_with_it(each_backend):
    def lines(was=None, **fields):
        return list[pydantic.create_model("Line", __base__=EmbeddedJsonModel, **fields)], Field([], was=was)

    Base = each_backend.base()
    sales(Base, items=lines(price=(int, 0))).create(id=1, items=[{"price": 5}])
    rlj_om.migrate(sales(Base, rows=lines("items", net=(int, Field(0, was="price")))))
    [([line], items)] = in_feed(sales(Base, rows=lines(net=(int, 0), price=(int, -1)), items=(int, 0)), "rows", "items")
    assert (line.net, line.price, items) == (5, -1, 0)


def test_the_model_that_wrote_an_entry_still_reads_its_removed_field(each_backend):
    Base = each_backend.base()
    Old = sales(Base, price=(int, ...))
    Old.create(id=1, price=5)
    rlj_om.rewrite(sales(Base, cents=(int, ...)), lambda row: {"id": row["id"], "cents": 500}, drop=True)
    assert next(rlj_om.feed(Old)).new.price == 5
