"""`median`, `percentile`, and the aggregates of durations."""

from datetime import timedelta
from decimal import Decimal

import pytest

from rlj_om import Field, QueryError, Rollup, func
from tests.support.tracker import tracker

# This SQLite has no PERCENTILE_CONT, so it is written with a window.
PERCENTILE = """
    with ranked as (
        select title, {0} as x, lead({0}) over byvalue as following, row_number() over byvalue - 1 as place,
               ? * (count(*) over (partition by title) - 1) as wanted
        from Issue where {0} is not null window byvalue as (partition by title order by {0})
    )
    select x + (coalesce(following, x) - x) * (wanted - place) from ranked
    where place = cast(wanted as int) order by title"""


def test_drawn_percentiles(db):
    app = tracker(db)
    Issue = app.Issue
    by_title = Issue.find().group_by(Issue.title).sort_by(Issue.title)
    for name, kind in (("points", float), ("cost", Decimal), ("took", timedelta)):
        field = getattr(Issue, name)
        fractions = [0, 1, *(app.draw.randrange(100) / 100 for _ in range(3))]
        rows = by_title.select(func.median(field), *(func.percentile(field, part) for part in fractions)).all()
        for fraction, values in zip([0.5, *fractions], zip(*rows, strict=True), strict=True):
            assert {type(value) for value in values} == {kind}
            numbers = [value.total_seconds() if kind is timedelta else float(value) for value in values]
            assert numbers == pytest.approx(app.sql(PERCENTILE.format(name), fraction)), (name, fraction)


def test_sums_and_means_of_durations(db):
    app = tracker(db)
    Issue = app.Issue
    totals = func.sum(Issue.took), func.avg(Issue.took), func.sum(Issue.took).where(Issue.points > 1)
    rows = Issue.find().join(Issue.labels).group_by(Issue.title).sort_by(Issue.title).select(*totals)
    expected = app.sql(
        "select sum(took), avg(took), sum(took) filter (where points > 1) "
        "from Issue join Tagging on issueid = id group by title order by title"
    )
    assert rows.all() == [tuple(timedelta(seconds=seconds) for seconds in row) for row in expected]
    assert Issue.find(Issue.id < 0).select(*totals, func.median(Issue.took)).one() == (None,) * 4


def test_rows_that_a_rollup_has_grouped_count_one_by_one(each_backend):
    class Vote(each_backend.base()):
        id: int = Field(primary_key=True)
        stars: int = Field(index=True)

        class Meta:
            rollups = [Rollup(by="stars")]

    Vote.add([Vote(id=n, stars=stars) for n, stars in enumerate([1, 2, 5, 5, 5])])
    assert Vote.find().select(func.median(Vote.stars)).one() == (5.0,)
    for fraction in (95, -0.1, float("nan"), "0.5", True):
        with pytest.raises(QueryError, match="from 0 to 1"):
            func.percentile(Vote.stars, fraction)
