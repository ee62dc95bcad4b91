"""A table's primary key. Its value is a field's value, or for several fields the tuple of them."""

from operator import attrgetter, itemgetter


class Key:
    """The fields of a primary key, with functions that take its value from a row."""

    def __init__(self, *names: str) -> None:
        self.names = names
        self.composite = len(names) > 1
        self.of = attrgetter(*names)  # a row's key
        self.from_values = itemgetter(*names)  # the same, from its values by name

    def __str__(self) -> str:
        return f"({', '.join(self.names)})" if self.composite else self.names[0]
