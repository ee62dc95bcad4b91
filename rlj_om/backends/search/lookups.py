"""Finds rows on `search`, through RediSearch where that is exact.

RediSearch serves equality and numeric ranges, on the real fields, so it sees what any writer stores.
What it cannot do exactly (order, prefixes, words, places, intervals) uses our sorted sets, together
with a query for the "foreign" rows: those that other libraries wrote, which are not in the sets.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from rlj_om.backends.commands import chunks
from rlj_om.backends.lookups import Counted, FieldTest, FieldTests, Interval, Part
from rlj_om.backends.search.fields import is_tag, search_fields_of
from rlj_om.backends.store import EqualityCommandBuilder, Shard, Store
from rlj_om.schema.evolution.indexed_fields import misses_older_rows
from rlj_om.schema.evolution.recorded_fields import with_sparse
from rlj_om.schema.records import document
from rlj_om.schema.records.record import (
    EACH,
    Index,
    Path,
    Rule,
    TableRecord,
    stored_index_name,
    tokenizer,
)
from rlj_om.schema.values import kinds
from rlj_om.scripts.constants import FEW_CHILDREN, FOREIGN_QUERY, SEARCH_OPTIONS
from rlj_om.wire.server import Server

FOREIGN_ROWS: Part = {"op": "query", "query": FOREIGN_QUERY}
_LARGEST = 1e308
_RANGES_IN_A_QUERY = 40


def _is_exact_integer(value: Any) -> bool:
    """Tell whether a value is a whole number that RediSearch, whose numbers are doubles, tells from its neighbours."""
    return isinstance(value, int) and abs(value) < 2**53


def _bool_tag(value: Any) -> str:
    return "true" if value else "false"


def _number_query(name: str, value: int) -> str:
    """Return the query for one value of a numeric field."""
    return f"@{name}:[{value} {value}]"


def _match_part(index: Index) -> Part:
    """Return the lookup part that finds rows by values of one RediSearch field. The caller adds the values as `keys`.

    The script may ask for nearby integers as one range. `member` names the document's member by which it then drops
    the rows that lie between the wanted values.
    """
    path, part = index.paths[0], {"op": "match", "field": stored_index_name(index)}
    is_top_level_number = path.kind == "int" and len(path.steps) == 1
    return {**part, "member": path.steps[0]} if is_top_level_number else part


def _widened_bound(path: Path, value: Any, direction: int) -> str:
    """Return a bound a little above (`direction` 1) or below (-1) a value, as RedisJSON may change its last digit."""
    score = kinds.KINDS[path.kind].score
    assert score
    # `score` gives the number that RediSearch indexes for a value. A value of None is an open end.
    number = direction * float("inf") if value is None else score(value)
    if abs(number) >= _LARGEST:
        is_unbounded = number * direction > 0
        return f"{direction * float('inf'):+}" if is_unbounded else repr(-direction * _LARGEST * 0.99)
    bound = number + direction * abs(number) * 2e-15
    return repr(bound if abs(bound) > 1e-300 else direction * 1e-300)


def _with_closed_ranges(tests: Sequence[FieldTest | FieldTests]) -> list[FieldTest | FieldTests]:
    """Make one test, "between", of each field's lower and upper bound. RediSearch would go through both open ranges."""
    others = list(tests)
    bounds = [test for test in tests if isinstance(test, FieldTest) and not test.path.many]
    lows, highs = ({test.path: test for test in bounds if test.op[0] == sign} for sign in "><")
    for path in (path for path in lows if path in highs):
        low, high = lows[path].value, highs[path].value
        if not (low + 1 if path.kind == "int" else low) < high:  # some versions refuse a range that runs backwards
            continue
        others = [test for test in others if test is not lows[path] and test is not highs[path]]
        others.append(FieldTest(path, "between", (lows[path], highs[path])))
    return others


class _CombinedQuery:
    """Spells several tests as one query, whose matches include every row that passes them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.params: list[str] = []  # names and values in turn
        self.terms = 0
        self.is_exact = True  # it matches no other rows, and has no parameters

    def _param(self, value: str) -> str:
        name, self.is_exact = f"p{len(self.params)}", False
        self.params += (name, value)
        return f"${name}"

    def spell(self, test: FieldTest | FieldTests) -> str | None:
        """Return the query for a test, or None if it has too many values, so that every row must pass."""
        if isinstance(test, FieldTest):
            return self._field_query(test)
        queries = list(map(self.spell, _with_closed_ranges(test.tests) if test.needs_all else test.tests))
        spelt = [f"({query})" for query in queries if query]
        if not spelt or (None in queries and not test.needs_all):
            return None
        return (" " if test.needs_all else "|").join(spelt)

    def _field_query(self, test: FieldTest) -> str | None:
        """Return the query for one field's test, or None if it has no values or would make the query too long."""
        path, index = test.path, self._store.index("search", test.path)
        assert index, "the planner gives only the tests that can be combined"
        name = stored_index_name(index)
        values = list(test.value) if test.op == "in" else [test.value]
        if not values or self.terms + len(values) > _RANGES_IN_A_QUERY:
            self.is_exact = False
            return None
        self.terms += len(values)
        terms = [f"@{name}:{self._allowed(path, test.op, value)}" for value in values]
        if path.defaults:  # an old row that lacks the field reads as its default
            terms.append(f"ismissing(@{name})")
        self.is_exact &= not path.defaults and len(path.steps) == 1
        return "|".join(terms)

    def _allowed(self, path: Path, op: str, value: Any) -> str:
        """Return the tag or the range of numbers that one comparison allows."""
        if path.kind == "bool":
            return f"{{{_bool_tag(value)}}}"
        if is_tag(path):  # the index cuts a tag at NUL
            return "{" + self._param(value.partition("\0")[0].replace("\\", "\\\\")) + "}"
        if op == "between":
            low, high = value
            return f"[{self._ends(path, low.op, low.value)[0]} {self._ends(path, high.op, high.value)[1]}]"
        return "[{} {}]".format(*self._ends(path, op, value))

    def _ends(self, path: Path, op: str, value: Any) -> tuple[str, str]:
        """Return the least and the greatest number that one comparison allows."""
        if path.kind == "int" and _is_exact_integer(value) and _is_exact_integer(abs(value) + 1):
            low = high = str(value + {">": 1, "<": -1}.get(op, 0))
        else:
            nearest = kinds.nearest(kinds.KINDS[path.kind], value)
            low = "" if op[0] == "<" else self._param(_widened_bound(path, nearest, -1))
            high = "" if op[0] == ">" else self._param(_widened_bound(path, nearest, 1))
        return "-inf" if op[0] == "<" else low, "+inf" if op[0] == ">" else high


class SearchLookups(Store):
    """The half of a store on `search` that makes lookups."""

    def __init__(self, record: TableRecord, server: Server) -> None:
        super().__init__(record, server)
        # Another writer's row may lack any field, and these indexes do not know what it then reads as.
        lacking = with_sparse(record.fields, record.fields)
        self._may_be_missing = {
            index.paths[0] for index in search_fields_of(record.indexes) if misses_older_rows(index, lacking)
        }

    def everything(self) -> list[Part]:
        """Return the lookup of all rows. The script uses the sorted set of keys if that lists them all."""
        if not self.index("order", self.key_path):
            return [{"op": "query", "query": "*"}]
        return [{"op": "everything", "by_key": self.in_key_order()[-1]}]

    def foreign_rows(self) -> list[Part]:
        """Return the lookup of the rows that other libraries wrote."""
        return [FOREIGN_ROWS]

    def has_foreign_rows(self, page: bytes, count: int) -> bool:
        """Tell whether any of a page's `count` documents lacks our mark."""
        return page.count(document.OURS_MARK) != count

    def equal_index(self, path: Path) -> Index | None:
        """Return the index that finds rows by the value of this field, preferring RediSearch."""
        return self.index("search", path) or self.index("order", path)

    def range_index(self, path: Path) -> Index | None:
        """Return the index that finds rows by a range of this field. RediSearch serves only numbers."""
        return self.index("order", path) if is_tag(path) else self.equal_index(path)

    def prefetch_part(self, path: Path) -> Part | None:
        """Return the part with which the read script joins on this field, through RediSearch if no row lacks it."""
        index = self.index("search", path)
        if index and not (path.defaults or path in self._may_be_missing):
            part, in_set = _match_part(index), self._set_led_by(path)
            return {**part, "in_set": in_set} if in_set else part
        return super().prefetch_part(path)

    def has_fast_batch_lookup(self, path: Path) -> bool:
        """Tell whether the field leads a composite key, whose sorted set has each value's rows side by side."""
        leads = self.key_kind.parts and path.steps == self.key_path.steps[:1]
        return bool(leads and self.index("order", self.key_path))

    def equal(self, path: Path, values: Collection[Any], one: bool = False) -> list[Part]:
        """Return the lookup of the rows with any of these values. With `one`, a single row for each will do."""
        index = self.index("search", path)
        if not index:
            return super().equal(path, values)  # not `one`: an entry may have outlived its row
        if len(values) > 1 and not one and self.has_fast_batch_lookup(path):
            # Read the run of composite keys that start with each value, from the sorted set of primary keys.
            starts = [kinds.joined_tokens([token, ""]) for token in map(tokenizer(path), values)]
            return self.in_spans(
                self._order_index(self.key_path), [start + end for start in starts for end in ("", "\x7f")]
            )
        inexact = []
        if path.kind == "bool":
            keys = list(map(_bool_tag, values))
        elif is_tag(path):
            keys = [value.partition("\0")[0] for value in values]  # the index cuts a tag at NUL
        else:
            exact = path.kind == "int"
            keys = [str(value) for value in sorted(values) if exact and _is_exact_integer(value)]
            inexact = [(value, value) for value in values if not (exact and _is_exact_integer(value))]
        part = {**_match_part(index), "text": is_tag(path), "one": one}
        return [{**part, "keys": chunk} for chunk in chunks(keys)] + self._numeric_queries(index, inexact)

    def equality_command_builder(self, path: Path) -> EqualityCommandBuilder | None:
        """Return a function that makes the query for one value of a unique field or a foreign key, or else None."""
        index = self.index("search", path)
        if not index or path.defaults or path in self._may_be_missing:
            return None
        if Rule("unique", (path,)) in self._proven:
            command, listing = "FT.SEARCH", "NOCONTENT LIMIT 0 2"
        elif any(rule.parent and rule.paths == (path,) for rule in self.record.rules):
            command, listing = "FT.AGGREGATE", f"LOAD 1 @__key LIMIT 0 {FEW_CHILDREN + 1}"  # it stops at its limit
        else:
            return None
        search, name = (command, self.record.search_index_name), stored_index_name(index)
        options = tuple(map(str.encode, (*listing.split(), *SEARCH_OPTIONS)))
        by_tag = (*search, f"@{name}:{{$v}}", *options, b"PARAMS", b"2", b"v")

        def of_text(_: Shard, text: str) -> tuple[Any, ...] | None:
            return None if "\\" in text or "\0" in text else (*by_tag, text)  # those need the care of `equal`

        def of_number(_: Shard, number: int) -> tuple[Any, ...] | None:
            return (*search, _number_query(name, number), *options) if _is_exact_integer(number) else None

        if path.kind == "text":
            return of_text
        return of_number if path.kind == "int" else None

    def count_request_builder(self, path: Path) -> Callable[[list[Collection[Any]]], Counted | None] | None:
        """Return a function that makes a counting query for each group of values, or None if they would be inexact."""
        index = self.index("search", path)
        if not index or path in self._may_be_missing:
            return None
        name, default = stored_index_name(index), document.loads(path.defaults[0]) if path.defaults else None
        if path.steps[1:] == (EACH,) and not default:
            default = None  # an old row that lacks the list has no item
        elif len(path.steps) > 1:
            return None
        if path.kind not in ("int", "bool"):  # a tag is cut at NUL
            return None

        def query(values: Collection[Any]) -> str | None:
            if not 0 < len(values) <= _RANGES_IN_A_QUERY or not all(map(_is_exact_integer, values)):
                return None
            terms = [f"@{name}:{{{_bool_tag(v)}}}" if path.kind == "bool" else _number_query(name, v) for v in values]
            if default in values:  # an old row that lacks the field reads as its default
                terms.append(f"ismissing(@{name})")
            return "|".join(terms)

        def counted(items: list[Collection[Any]]) -> Counted | None:
            queries = list(map(query, items))
            return None if None in queries else {"queries": queries}

        return counted

    def can_combine(self, path: Path, is_range: bool) -> bool:
        """Tell whether RediSearch has every row's value of the field, in a form that serves the test."""
        is_served = self.index("search", path) and not (is_range and is_tag(path))
        return bool(is_served) and path not in self._may_be_missing

    def combined_lookup(self, tests: FieldTest | FieldTests) -> list[Part] | None:
        """Return one RediSearch query for all the tests, or None if they have too many values."""
        builder = _CombinedQuery(self)
        query = builder.spell(tests)
        return [{"op": "query", "query": query, "params": builder.params, "terms": builder.terms}] if query else None

    def combined_count(self, tests: FieldTest | FieldTests) -> Counted | None:
        """Return one counting query for all the tests, if they are of whole numbers and booleans."""
        builder = _CombinedQuery(self)
        query = builder.spell(tests)
        return {"queries": [query]} if query and builder.is_exact else None

    def between(self, index: Index, limits: Iterable[tuple[str, Any]], if_wide: list[Part]) -> list[Part]:
        """Return the RediSearch lookup for limits such as ("<", 5). `if_wide` serves if it matches too many rows."""
        kind = kinds.KINDS[index.paths[0].kind]
        lows: list[Any] = []
        highs: list[Any] = []
        for op, given in limits:
            value = kinds.nearest(kind, given)
            if kind is kinds.INT and isinstance(value, int) and value == given:  # both ends of a query are included
                value += {">": 1, "<": -1}.get(op, 0)
            (lows if op[0] == ">" else highs).append(value)
        if lows and highs and max(lows) > min(highs):  # some versions refuse a range that runs backwards
            return []
        parts = self._numeric_queries(index, [(max(lows, default=None), min(highs, default=None))])
        if if_wide and if_wide[-1] is not FOREIGN_ROWS:
            parts[0]["if_wide"] = if_wide[-1]
        return parts

    def within(self, path: Path, spans: Sequence[Interval]) -> list[Part]:
        """Return the lookup of the rows whose field lies in any of these intervals."""
        index = self.index("search", path)
        return self._numeric_queries(index, spans) if index and not is_tag(path) else super().within(path, spans)

    def nearest(self, index: Index, vector: bytes, count: int) -> list[Part]:
        """Return the lookup of the `count` rows with the nearest vectors."""
        return [{"op": "nearest", "field": stored_index_name(index), "vector": vector.hex(), "count": count}]

    def _numeric_queries(self, index: Index, spans: Sequence[Interval]) -> list[Part]:
        """Return the queries for these intervals of a numeric field, and for the rows that lack the field."""
        path, name = index.paths[0], stored_index_name(index)
        parts: list[Part] = []
        for chunk in chunks(spans, _RANGES_IN_A_QUERY):
            params: list[str] = []
            for n, (low, high) in enumerate(chunk):
                params += (f"a{n}", _widened_bound(path, low, -1), f"b{n}", _widened_bound(path, high, 1))
            query = "|".join(f"@{name}:[$a{n} $b{n}]" for n in range(len(chunk)))
            parts.append({"op": "query", "query": query, "params": params, "terms": len(chunk)})
        if path.defaults:  # an old row that lacks the field reads as its default
            parts.append({"op": "query", "query": f"ismissing(@{name})"})
        if self._may_be_missing and path in self._may_be_missing:
            parts.append(FOREIGN_ROWS)
        return parts

    def resume_parts(self, part: Part) -> list[Part]:
        """Return the parts to send next, for a part that a script has left unfinished.

        A query that is `wide` has too many matches to list. Other libraries' rows are then asked for by themselves, and
        ours come from a sorted set, or else are sifted by key. Rows that are in no sorted set need a scan.
        """
        # A `named` part lists the Redis keys that a query matched, and `from` is the first unread one, counted from 1.
        if part.get("named"):  # so that the names do not all travel with every page
            names = part["keys"][part["from"] - 1 :]
            return [{**part, "keys": chunk, "from": 1} for chunk in chunks(names)]
        if not part.get("wide"):
            return super().resume_parts(part)
        query: Part = {name: part[name] for name in ("query", "params", "terms") if name in part}
        by_key, foreign = self.index("order", self.key_path), FOREIGN_QUERY
        if not by_key or query["query"].endswith(foreign):
            return [{**query, "op": "scan"}]
        theirs = foreign if query["query"] == "*" else f"({query['query']}) {foreign}"
        ours = self._in_sorted_set(part) or {**query, "op": "sift", "index": self.set_name(by_key)}
        return [{**query, "op": "query", "query": theirs}, ours]

    def _in_sorted_set(self, wide: Part) -> Part | None:
        """Return the part that finds our rows among a wide query's matches in a sorted set, or None."""
        if wide["query"] == "*":
            return self.in_key_order()[-1]
        for index in search_fields_of(self.record.indexes):
            path = index.paths[0]
            if stored_index_name(index) == wide.get("field") and self.index("order", path):
                key = wide["key"]
                if path.kind == "bool":
                    value = key == _bool_tag(True)
                    return super().within(path, [(value, value)])[-1]
                return super().within(path, [(key, key + "\1") if is_tag(path) else (int(key), int(key))])[-1]
        return wide.get("if_wide")
