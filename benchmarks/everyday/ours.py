from datetime import datetime
from decimal import Decimal

import rlj_om
from benchmarks.data import load
from rlj_om import Field, JsonModel, Rollup, func


class Shop(JsonModel, index=True):
    id: int = Field(primary_key=True)
    name: str
    email: str = Field(unique=True)


class Note(JsonModel, index=True):
    id: int = Field(primary_key=True)
    shopid: int = Field(foreign_key=Shop.id)
    state: str
    price: Decimal = Field(index=True)
    made: datetime = Field(index=True)
    hits: int


class Sale(Note, index=True):
    class Meta:
        indexes = [("state", "made"), ("shopid", "made"), ("state", "price")]
        rollups = [Rollup(by="state"), Rollup(by="shopid", sum="price")]


class Contestant:
    def __init__(self, url, exclusive=False):
        Shop.Meta.exclusive = Note.Meta.exclusive = exclusive
        rlj_om.connect(url)
        rlj_om.migrate(Shop, Note, Sale)

    def load(self, model, rows):
        load(globals()[model], rows)

    def stored(self, model, key):
        return globals()[model].get_many([key])[0]

    def get(self, key):
        return Sale.get(key)

    def by_email(self, email):
        return Shop.find(Shop.email == email).first()

    def count_state(self, state):
        return Sale.find(Sale.state == state).count()

    def count_prices(self, prices):
        return Sale.find(Sale.price >= prices[0], Sale.price < prices[1]).count()

    def count_both(self, wanted):
        return Sale.find(Sale.state == wanted[0], Sale.price >= wanted[1], Sale.price < wanted[2]).count()

    def newest_of_state(self, state):
        return Sale.find(Sale.state == state).sort_by("-made").limit(20).all()

    def newest_of_shop(self, shop):
        return Sale.find(Sale.shopid == shop).sort_by("-made").limit(20).all()

    def deep_page(self, offset):
        return Sale.find().sort_by("made").page(offset, 20)

    def count_by_state(self, _):
        return dict(Sale.find().group_by(Sale.state).select(Sale.state, func.count()).all())

    def sum_by_shop(self, _):
        return dict(Sale.find().group_by(Sale.shopid).select(Sale.shopid, func.sum(Sale.price)).all())

    def insert(self, row, model=Sale):
        model(**row).save()

    def edit(self, key, model=Sale):
        row = model.get(key)
        row.price += 1
        row.save()

    def insert_note(self, row):
        self.insert(row, Note)

    def edit_note(self, key):
        self.edit(key, Note)

    def delete(self, key):
        Sale.delete(key)

    async def aget(self, key):
        return await Sale.aget(key)

    async def ainsert(self, row):
        await Sale(**row).asave()

    async def aincrement(self, key):
        await Sale.find(Sale.id == key).aupdate(hits=Sale.hits + 1)
