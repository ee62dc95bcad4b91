"""A write that the model refuses raises what building such a model would."""

import pickle

import pydantic
import pytest

from rlj_om import Field, JsonModel, StorageError, transaction


class Item(JsonModel):
    id: int = Field(primary_key=True)
    stock: int = Field(ge=0)
    secret: str = Field(default="", max_length=3)


def test_an_invalid_write_raises_a_validation_error(each_backend):
    item = Item(id=1, stock=1).save(force=True)
    spoilt = Item.get(1)
    spoilt.stock = -1

    def in_a_transaction():
        with transaction() as tx:
            tx.update(item, stock=-1)

    for write in (
        lambda: item.update(stock=-1),
        lambda: item.update(stock=Item.stock - 2),
        lambda: Item.find().update(stock=-1),
        lambda: Item.add([Item(id=2, stock=0), spoilt]),
        spoilt.save,
        in_a_transaction,
    ):
        with pytest.raises(pydantic.ValidationError, match="Item 1 is not valid: stock") as caught:
            write()
        for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
            assert isinstance(error, StorageError)
            assert (error.model, error.key, error.fields, str(error)) == (Item, 1, ("stock",), str(caught.value))
            [problem] = error.errors()
            assert (problem["loc"], problem["type"], problem["input"]) == (("stock",), "greater_than_equal", -1)
    with pytest.raises(pydantic.ValidationError) as caught:
        item.update(secret="hunter2")
    assert "hunter2" not in f"{caught.value} {caught.value!r}"
    assert Item.find().all() == [item] == [Item(id=1, stock=1)]
    Item.delete(1)
