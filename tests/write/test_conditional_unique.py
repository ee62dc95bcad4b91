"""`Unique(..., where=)`. test_upsert.py compares it with SQLite's partial index."""

import pytest

import rlj_om
from rlj_om import Field, SchemaError, Unique, UniqueError, bulk, check, migrate, transaction
from tests.support.small_shop import Status, ids


def declare(Base, *rules):
    class Project(Base):
        id: int = Field(primary_key=True)
        slug: str = Field(case_sensitive=False)
        status: Status = Status.NEW
        gone: bool = False

        class Meta:
            unique_together = rules

    return Project


LIVE = Unique("slug", where={"gone": False, "status": "new"})


def test_only_the_rows_with_those_values_clash(db):
    Project = declare(db.base(), LIVE)
    first, *_ = Project.add(
        [Project(id=n, slug="a", gone=n in (1, 2), status=["new", "paid"][n > 2]) for n in range(5)]
    )
    with pytest.raises(UniqueError) as refusal:
        Project.get(1).update(gone=False, slug="A")
    assert (refusal.value.fields, refusal.value.value) == (("slug",), "a")
    with transaction() as tx:
        Project.get(1).update(gone=False)
        first.update(gone=True)
        tx.check()
    assert sorted(ids(Project.find(Project.slug == "a"))) == [0, 1, 2, 3, 4]
    assert "index on slug" in Project.find(Project.slug == "a").explain() and check(Project) == []


def test_migrate_checks_the_stored_rows_and_a_load_its_own(each_backend, tmp_path):
    Base = each_backend.base()
    Old = declare(Base)
    Old.add([Old(id=1, slug="a"), Old(id=2, slug="a"), Old(id=3, slug="a", gone=True), Old(id=4, slug="b", gone=True)])
    Project = declare(Base, LIVE)
    with pytest.raises(UniqueError, match=r"^1 stored rows"):
        migrate(Project)
    Old.get(2).update(gone=True)
    migrate(Project)
    with pytest.raises(UniqueError):  # an older program obeys it too
        Old.create(id=5, slug="a")
    path = tmp_path / "projects.csv"
    path.write_text("id,slug,gone\n5,b,false\n6,a,true\n7,a,false\n")
    with pytest.raises(rlj_om.RljError, match="same value as the stored Project 1"):
        bulk.load(Project, path)
    assert Project.find().count() == 4
    bulk.dump(tmp_path / "all.rlj", Project)
    rlj_om.drop(Project)
    bulk.restore(tmp_path / "all.rlj", Project)
    with pytest.raises(UniqueError):
        Project.create(id=5, slug="a")
    Other = declare(Base, Unique("slug", where={"gone": False, "status": "paid"}))
    migrate(Other, drop=True)
    Other.create(id=5, slug="a")
    assert check(Other) == []


@pytest.mark.parametrize("where", [{"gone": None}, {"status": "lost"}, {"gnoe": True}, {"slug": 1}, {"id": 1}])
def test_a_condition_that_no_row_could_meet_is_refused(plain_db, where):
    with pytest.raises(SchemaError):
        declare(plain_db.base(), Unique("slug", where=where)).find().all()
