"""Assigning to relations, and saving related rows with their parent."""

from contextlib import suppress
from types import SimpleNamespace

import pytest
from pydantic import AliasChoices

import rlj_om
from rlj_om import Field, QueryError, Rel, UniqueError, relation, transaction


@pytest.fixture
def office(each_backend):
    Base = each_backend.base()

    class User(Base, index=True):
        id: int = Field(primary_key=True, auto=True)
        badge: Rel["Badge | None"] = relation()
        invoices: Rel[list["Invoice"]] = relation()

    class Badge(Base, index=True):
        userid: int = Field(default=None, primary_key=True, foreign_key="User.id")

    class Invoice(Base, index=True):
        id: int = Field(primary_key=True, auto=True)
        ownerid: int | None = Field(default=None, foreign_key="User.id")
        owner: Rel[User | None] = relation()
        lines: Rel[list["Line"]] = relation()
        readings: Rel[list["Reading"]] = relation()
        readers: Rel[list[User]] = relation(through="Reading")

    class Line(Base, index=True):
        id: int = Field(primary_key=True, auto=True)
        invoiceid: int = Field(default=None, foreign_key="Invoice.id")
        code: str | None = Field(default=None, unique=True)

    class Reading(Base, index=True):
        invoiceid: int = Field(default=None, foreign_key="Invoice.id")
        userid: int = Field(foreign_key="User.id")
        user: Rel[User | None] = relation()

        class Meta:
            composite_key = ("invoiceid", "userid")

    yield SimpleNamespace(User=User, Badge=Badge, Invoice=Invoice, Line=Line, Reading=Reading)
    assert rlj_om.check(User, Badge, Invoice, Line, Reading) == []


def owners(model, parent="invoiceid"):
    return dict(model.find().select("id", parent).all())


def test_a_to_one_relation_and_its_key_follow_each_other(office):
    Invoice, (one, two) = office.Invoice, office.User.add([office.User(), office.User()])
    invoice = Invoice(owner=one).save()
    assert (invoice.owner, owners(Invoice, "ownerid")) == (one, {1: 1})
    invoice.owner = two
    assert invoice.save().ownerid == Invoice.get(1).ownerid == 2
    for change in (lambda: invoice.update(ownerid=1), lambda: setattr(invoice, "ownerid", 1), invoice.refresh):
        invoice.owner = two
        change()
        with pytest.raises(QueryError, match="not loaded"):
            _ = invoice.owner
    assert Invoice.find().update(owner=None) == 1 and owners(Invoice, "ownerid") == {1: None}
    assert Invoice.get_or_create(owner=two)[0].ownerid == 2


def test_new_rows_are_saved_with_it_or_not_at_all(office):
    Invoice, Line, User = office.Invoice, office.Line, office.User
    invoice = Invoice(owner=User(badge=office.Badge()), lines=[Line(code="a"), Line(code="a")])
    with pytest.raises(UniqueError):
        invoice.save()
    assert (invoice.id, invoice.owner.id, invoice.lines[0].invoiceid, User.find().count()) == (None, None, None, 0)
    invoice.lines[1].code = "b"
    invoice.save()
    stored = Invoice.find().include(Invoice.lines, Invoice.owner.include(User.badge)).one()
    assert stored.model_dump() == invoice.model_dump() and stored.owner.badge.userid == stored.ownerid


def test_a_related_row_never_replaces_a_stored_one(office):
    office.User.create(id=1)
    with pytest.raises(UniqueError):
        office.Invoice(owner=office.User(id=1)).save()
    office.Invoice.create(id=1)
    assert office.Invoice(id=1, lines=[office.Line()]).save(nx=True) is None and office.Line.find().count() == 0


def test_rows_that_are_added_to_a_list_are_saved_or_moved(office):
    Invoice, Line = office.Invoice, office.Line
    first, _ = Invoice.add([Invoice(lines=[Line(), Line(), Line()]), Invoice(lines=[Line()])])
    second = Invoice.find(Invoice.id == 2).include(Invoice.lines).one()
    second.lines += [Line(), first.lines[0]]
    second.save()
    first.lines[1].delete()
    first.save()  # it takes back neither of them
    assert owners(Line) == {1: 2, 3: 1, 4: 2, 5: 2}


def test_a_row_that_leaves_a_list_loses_its_key_or_its_link(office):
    Invoice, User = office.Invoice, office.User
    user = User.create(invoices=[Invoice(readers=[User(), User(), User()]), Invoice(), Invoice(), Invoice()])
    left = user.invoices.pop()
    User.add([user])
    assert left.ownerid is None and owners(Invoice, "ownerid") == {1: 1, 2: 1, 3: 1, 4: None}
    user = User.find(User.id == 1).include(User.invoices.where(Invoice.id > 1)).one()
    user.invoices = [left]  # the first was not loaded, and stays
    assert user.save() and owners(Invoice, "ownerid") == {1: 1, 2: None, 3: None, 4: 1}
    invoice = Invoice.find(Invoice.id == 1).include(Invoice.readers.sort_by("id")).one()
    del invoice.readers[1]
    assert invoice.save() and sorted(row.userid for row in office.Reading.find()) == [2, 4]
    invoice = Invoice.get(1)
    invoice.readers = [User.get(4), user]  # with nothing loaded, it is the whole list
    assert invoice.save() and sorted(row.userid for row in office.Reading.find()) == [1, 4]


def test_a_row_that_needs_its_parent_cannot_just_leave(office):
    Line = office.Line
    invoice, other = office.Invoice.add([office.Invoice(lines=[Line(), Line()]), office.Invoice(lines=[])])
    invoice.lines, (deleted, moved) = [Line()], invoice.lines
    with pytest.raises(QueryError, match="cannot be None"):
        invoice.save()
    assert owners(Line) == {1: 1, 2: 1}
    with transaction():
        Line.delete(deleted.id)
        other.lines.append(moved)
        other.save()
        invoice.save()
    assert owners(Line) == {2: 2, invoice.lines[0].id: 1}
    user = office.User.create(badge=office.Badge())
    with pytest.raises(QueryError, match="cannot be cleared"):
        user.badge = None


def test_many_to_many_links_are_made_once(office):
    Invoice, User = office.Invoice, office.User
    one, two = User.add([User(), User()])
    Invoice(readers=[one, User()]).save()
    invoice = Invoice.find().include(Invoice.readers).one()
    invoice.readers += [two, one]
    invoice.save().save()
    assert sorted(row.pk for row in office.Reading.find()) == [(1, 1), (1, 2), (1, 3)]
    assert office.Reading(invoiceid=1, user=User()).save().pk == (1, 4)


def test_a_new_parent_completes_its_childrens_composite_keys(office):
    user = office.User.create()
    with pytest.raises(rlj_om.StorageError):
        office.Reading(user=user).save()
    invoice = office.Invoice.create(readings=[office.Reading(user=user)])
    assert [row.pk for row in office.Reading.find()] == [invoice.readings.pop().pk] == [(1, 1)]
    with pytest.raises(QueryError, match="cannot be None"):
        invoice.save()


def test_in_a_transaction_each_row_is_inserted_once(office):
    Invoice, Line = office.Invoice, office.Line
    invoice = Invoice(owner=office.User(), lines=[Line()])
    with suppress(ZeroDivisionError), transaction():
        invoice.save()
        raise ZeroDivisionError
    with transaction() as tx:
        tx.add([invoice, Invoice(owner=invoice.owner)])
        invoice.lines.append(Line())
        invoice.save()
    assert (list(owners(Line).values()), office.User.find().count()) == ([invoice.id] * 2, 1)


def test_what_is_no_related_row_is_refused(office):
    user = office.User.create()
    for values in ({"owner": 1}, {"lines": [user]}, {"lines": office.Line()}, {"owner": user, "ownerid": 9}):
        with pytest.raises(QueryError, match=r"Invoice\."):
            office.Invoice(**values)
    assert office.Invoice.model_validate({"lines": [{}]}).model_dump() == {"id": None, "ownerid": None}


@pytest.mark.parametrize("alias", ["ownerId", AliasChoices("ownerId", "owner_id")])
def test_a_parent_gives_its_key_to_a_field_with_an_alias(each_backend, alias):
    Base = each_backend.base()

    class User(Base):
        id: int = Field(primary_key=True)

    class Invoice(Base):
        ownerid: int = Field(foreign_key=User.id, validation_alias=alias)
        owner: Rel[User] = relation()

    assert Invoice.get(Invoice(owner=User(id=7).save()).save().pk).ownerid == 7
    for name in ("ownerid", "ownerId"):
        with pytest.raises(QueryError, match="different rows"):
            Invoice(owner=User(id=7), **{name: 8})
