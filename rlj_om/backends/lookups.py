"""Describes how to find rows, through the sorted sets that every backend has.

A lookup is a list of parts, which the scripts run (see lua/read/page.lua). It names a superset of the
matching rows. The planner asks for one only after `index` and its kin have named a complete index.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from rlj_om.backends import keys
from rlj_om.backends.commands import KEYS_IN_A_PART, chunks
from rlj_om.schema.records.entries import SORTED_SETS, is_led_by, prefix_upper_bound
from rlj_om.schema.records.record import (
    Form,
    Index,
    Path,
    Rule,
    TableRecord,
    stored_index_name,
    token_of,
    tokenizer,
)
from rlj_om.schema.values import kinds

Part = dict[str, Any]
Counted = dict[str, Any]  # see count_rows in lua/read/exact_counts.lua
Interval = tuple[Any, Any]  # both ends are included
_MOST_WORDS = 16  # that a lookup intersects; the evaluator checks any others


class FieldTest(NamedTuple):
    """A comparison of a field with a value or, for the operator "in", with a collection of them."""

    path: Path
    op: str
    value: Any


class FieldTests(NamedTuple):
    """Some tests, of which a row must pass all or any."""

    needs_all: bool
    tests: Sequence["FieldTest | FieldTests"]


def by_key_text(row_keys: Sequence[str]) -> list[Part]:
    """Return the lookup of the rows whose primary keys have these texts."""
    return [{"op": "get", "keys": chunk} for chunk in chunks(row_keys)]


class StoreLookups(ABC):
    """The half of a store that knows its indexes and makes lookups. A backend overrides what it does better."""

    folder: str  # of its sorted-set indexes. The backends' names differ, so that a conversion can hold both

    def __init__(self, record: TableRecord) -> None:
        self.record = record
        self.key_path = record.shape.key
        self.key_kind = kinds.KINDS[self.key_path.kind]
        self._complete = [index for index in record.indexes if index not in record.indexes_being_built]
        self._complete_by_paths = {(index.form, index.paths): index for index in self._complete}
        in_use = {field.names for field in record.fields}
        top_level = [field for field in record.fields if len(field.names) == 1]
        self.new_names = {
            old: field.names[0] for field in top_level for old in field.earlier_names if (old,) not in in_use
        }
        self._proven = set(record.rules) - set(record.unproven_rules)

    def key_text(self, value: Any) -> str:
        """Return the text under which the row with this primary key is stored."""
        # `key_names` is empty unless the key is an enum, whose rows are named after its members.
        return keys.row_key(self.key_kind, self.record.key_names, value)

    def set_name(self, index: Index) -> str:
        """Return the name of an index's sorted set, which follows a shard's prefix."""
        return f"{self.folder}{stored_index_name(index)}"

    def index(self, form: Form, *paths: Path) -> Index | None:
        """Return the complete index of this form on these fields, or None."""
        if form == "interval" and Rule("no_overlap", paths) not in self._proven:
            return None
        if form == "order" and paths[0].steps == self.key_path.steps and len(paths) == 1:
            paths = (self.key_path,)
        return self._complete_by_paths.get((form, paths))

    def indexes(self, *forms: Form) -> list[Index]:
        """Return the complete indexes of these forms."""
        return [index for index in self._complete if index.form in forms]

    def sorted_sets(self) -> list[str]:
        """Return the names of the sorted sets of all complete indexes."""
        return list(map(self.set_name, self.indexes(*SORTED_SETS)))

    def is_key(self, path: Path) -> bool:
        """Tell whether a path leads to the primary key."""
        return self.is_same_field(path, self.key_path)

    def is_same_field(self, path: Path, other: Path) -> bool:
        """Tell whether two paths lead to one field, though one of them may use a name that it had earlier."""
        if path.steps == other.steps:
            return True
        names = self.new_names
        return bool(names) and [names.get(n, n) for n in path.steps] == [names.get(n, n) for n in other.steps]

    @abstractmethod
    def everything(self) -> list[Part]:
        """Return the lookup of all rows."""

    def foreign_rows(self) -> list[Part]:
        """Return the lookup of the rows that other libraries wrote, which are in none of our sorted sets."""
        return []

    def has_foreign_rows(self, page: bytes, count: int) -> bool:
        """Tell whether a page of `count` documents has any that another library wrote."""
        return False

    def resume_parts(self, part: Part) -> list[Part]:
        """Return the parts to send next, for a part that a script has left unfinished."""
        if part["op"] == "get" and len(part["keys"]) > KEYS_IN_A_PART:  # so that they do not all travel with each page
            # `from` is the position, counted from 1, of the first key that the script has not read.
            return by_key_text(part["keys"][part.get("from", 1) - 1 :])
        return [part]

    def by_key(self, values: Iterable[Any]) -> list[Part]:
        """Return the lookup of the rows with these primary keys."""
        return by_key_text(list(map(self.key_text, values)))

    def equal_index(self, path: Path) -> Index | None:
        """Return the index that finds rows by the value of this field, or None."""
        return self.index("order", path)

    def equal(self, path: Path, values: Collection[Any], one: bool = False) -> list[Part]:
        """Return the lookup of the rows with any of these values. With `one`, a single row for each will do."""
        if self.is_key(path):
            return self.by_key(values)
        return self.foreign_rows() + self._lookup_by_tokens(
            Index("order", (path,)), list(map(tokenizer(path), values)), one=one
        )

    def count_request_builder(self, path: Path) -> Callable[[list[Collection[Any]]], Counted | None] | None:
        """Return a function that makes a request to count the rows of several groups of values.

        Return None unless an index that is not a sorted set can count them exactly. The function, in turn, returns None
        for values that it cannot count exactly.
        """
        return None

    def can_combine(self, path: Path, is_range: bool) -> bool:
        """Tell whether the backend's own index can test this field together with others, in one query."""
        return False

    def combined_lookup(self, tests: FieldTest | FieldTests) -> list[Part] | None:
        """Return the lookup that is one query for tests which `can_combine`, or None if they have too many values."""
        return None

    def combined_count(self, tests: FieldTest | FieldTests) -> Counted | None:
        """Return a request to count the rows that pass such tests, or None if one query cannot do so exactly."""
        return None

    def has_fast_batch_lookup(self, path: Path) -> bool:
        """Tell whether `equal` finds the rows of many values much faster than `prefetch_part` does."""
        return False

    def has_fast_single_row_lookup(self, path: Path) -> bool:
        """Tell whether finding any one row with a value costs as little as counting them."""
        return False

    def prefetch_part(self, path: Path) -> Part | None:
        """Return the part with which the read script joins on this field, or None if it cannot.

        The script puts in the keys that it has found, and the part then does what `equal` would.
        """
        if self.is_key(path):
            return None if self.record.key_names else {"op": "get"}
        in_set = self._set_led_by(path)
        return {"op": "equal", **in_set} if in_set and not self.foreign_rows() else None

    def _set_led_by(self, path: Path) -> Part | None:
        """Return a sorted set that lists all our rows by this field first, and what ends a value's two bounds."""
        if own := self.index("order", path):
            return {"index": self.set_name(own)}
        leading = [self._order_index(self.key_path)] if self.has_fast_batch_lookup(path) else []
        leading += [index for index in self.indexes("compound") if is_led_by(index, path)]
        ends = [kinds.SEPARATOR, prefix_upper_bound(kinds.SEPARATOR)]
        return {"index": self.set_name(leading[0]), "ends": ends} if leading else None

    def range_index(self, path: Path) -> Index | None:
        """Return the index that finds rows by a range of this field, or None."""
        return self.index("order", path)

    def between(self, index: Index, limits: Iterable[tuple[str, Any]], if_wide: list[Part]) -> list[Part]:
        """Return the lookup of the rows that meet limits such as ("<", 5), in the backend's own `range_index`.

        `if_wide` is the same lookup in a sorted set, where there is one.
        """
        raise NotImplementedError

    def within(self, path: Path, spans: Sequence[Interval]) -> list[Part]:
        """Return the lookup of the rows whose field lies in any of these intervals."""
        token = tokenizer(path)
        return self.in_spans(self._order_index(path), [token(end) for span in spans for end in span])

    def in_spans(self, index: Index, ends: Sequence[str]) -> list[Part]:
        """Return the lookup of runs of a sorted set. `ends` has the first and the last token of each in turn."""
        part, runs = {"op": "equal", "index": self.set_name(index)}, chunks(ends, 2 * KEYS_IN_A_PART)
        return self.foreign_rows() + [{**part, "tokens": run[::2], "lasts": run[1::2]} for run in runs]

    def in_key_order(self) -> list[Part]:
        """Return the lookup of all rows, through the sorted set of primary keys."""
        name = self.set_name(self._order_index(self.key_path))
        return [*self.foreign_rows(), {"op": "range", "index": name, "start": "-", "stop": "+"}]

    def with_words(self, index: Index, stems: Iterable[str]) -> list[Part]:
        """Return the lookup of the rows that have every one of the stems."""
        tokens = list(map(kinds.text_token, stems))[:_MOST_WORDS]
        return [*self.foreign_rows(), {"op": "all", "index": self.set_name(index), "tokens": tokens}]

    def in_cells(self, path: Path, cells: Sequence[Interval]) -> list[Part]:
        """Return the lookup of the rows whose points are in these runs of cells, as `geo.cover` gives them."""
        return self.in_spans(self._order_index(path), [end for run in cells for end in run])

    def intervals_containing(self, paths: tuple[Path, ...], points: Iterable[Any]) -> list[Part]:
        """Return the lookup of the rows whose interval may hold one of the points.

        Intervals never overlap, so only the first that ends at or after a point can hold it.
        """
        tokens = sorted(map(tokenizer(paths[1]), points))
        return self.foreign_rows() + self._lookup_by_tokens(Index("interval", paths), tokens, one=True, onward=True)

    def overlapping(self, paths: tuple[Path, ...], spans: list[tuple[Any, ...]]) -> list[Part]:
        """Return the lookup of the intervals that end inside each span, and of the first that ends beyond it."""
        index, token = Index("interval", paths), tokenizer(paths[1])
        inside = self.in_spans(index, [token(end) for span in spans for end in span])
        # "\1" makes a token sort just after the span's end. `onward` and `one` ask for the first member from there.
        return inside + self._lookup_by_tokens(index, [token(end) + "\1" for _, end in spans], one=True, onward=True)

    def nearest(self, index: Index, vector: bytes, count: int) -> list[Part]:
        """Return the lookup of the `count` rows with the nearest vectors, on a backend that `has_vectors`."""
        raise NotImplementedError

    def constraint_lookup(self, paths: tuple[Path, ...], values: list[tuple[Any, ...]]) -> list[Part]:
        """Return the lookup of the rows with these values in a constraint's fields, even from an unfinished index."""
        if len(paths) == 1:
            return self.equal(paths[0], [value[0] for value in values])
        return self.foreign_rows() + self._lookup_by_tokens(
            Index("order", paths), [token_of(paths, value) for value in values]
        )

    def _order_index(self, path: Path) -> Index:
        """Return the sorted-set index on a field, which must exist."""
        index = self.index("order", path)
        assert index, "the planner asks only for indexes that exist"
        return index

    def _lookup_by_tokens(self, index: Index, tokens: list[str], **flags: bool) -> list[Part]:
        """Return the lookup of the rows that a sorted set lists under these tokens."""
        part = {"op": "equal", "index": self.set_name(index), **flags}
        return [{**part, "tokens": chunk} for chunk in chunks(tokens)]
