"""Limits what a plan may read while another plan could take its place."""

TRIAL_ROWS = 60  # that are read of a lookup before it is worth a round trip to measure the rest
_SPARE_RESULTS = 2  # that a page is sized for, since one that falls short costs a round trip
FIRST_PAGE = 100  # rows, where a few results will do but some rows give none


def rows_for_missing_results(missing: int, results: int, rows_read: int) -> int:
    """Return how many more rows should give the missing results, at the rate of those so far."""
    return (missing + _SPARE_RESULTS) * rows_read // max(results, 1)


def next_page_size(likely_rows: int, rows_read: int) -> int:
    """Return a size that covers the rows likely to be needed, but still grows in case the results dry up."""
    return max(likely_rows, rows_read // 2, FIRST_PAGE)


class PlanTooCostly(Exception):
    """The running plan would read more rows than it is allowed, so the next best is to be run."""

    def __init__(self, cost: float) -> None:
        self.cost = cost  # the rows that it is now believed to read


class Allowance:
    """The rows that a plan may read, and those that the server has sent it."""

    def __init__(self) -> None:
        self.rows = float("inf")
        self.spent = 0
        self._is_extended = False

    def extend(self) -> None:
        """Double the rows, but only once, for a plan that is likely to finish sooner than another could."""
        if not self._is_extended:
            self.rows, self._is_extended = 2 * self.rows, True

    def page_size(self, most: int) -> int:
        """Return the size for a page of a lookup whose length is unknown, so that little is wasted if it is long."""
        return int(min(most, max(TRIAL_ROWS, (self.rows - self.spent) / 2)))

    def check(self, rows_ahead: float) -> None:
        """Raise PlanTooCostly unless there is room for this many more rows."""
        if self.spent + rows_ahead > self.rows:
            raise PlanTooCostly(max(2 * self.spent, self.spent + rows_ahead))
