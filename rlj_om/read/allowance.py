"""Limits what a plan may read while another plan could take its place."""

TRIAL_ROWS = 60  # that are read of a lookup before it is worth a round trip to measure the rest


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
