"""A read in order asks for little more than the rows that fill its limit."""

from rlj_om import trace
from tests.support.lookup_tables import model


def test_an_ordered_read_sizes_its_pages_by_its_results_so_far(db):
    Row = model(db, db.base(), meta={}, kind=int)
    Row.add([Row(id=n, kind=n % 25) for n in range(2000)])
    query = Row.find(Row.kind == 0).sort_by("id").limit(20)
    query.all()

    with trace() as calls:
        assert [row.id for row in query.all()] == list(range(0, 500, 25))

    assert calls[0].rows_read < 700  # the last result is the 476th row
