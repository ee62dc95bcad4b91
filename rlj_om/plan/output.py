"""Compiles the functions that group, sort and project joined rows.

In the generated code `r` is a row, `rs` a batch of rows, `v` a value, and `s` a group's state: its first row,
and then two places for each aggregate.

A `CodeBuilder` writes Python source for terms, and its `function` compiles that into a function of the query's
parameters, which returns the function itself.
"""

from collections.abc import Callable, Sequence
from decimal import localcontext
from itertools import groupby

from rlj_om.expr.aggregates import SUM_CONTEXT
from rlj_om.expr.compile import Bind, CodeBuilder, tuple_of, value_converter
from rlj_om.expr.nodes import Aggregate, Case, SortKey, Term, single_value_kind
from rlj_om.plan.steps import Sorter
from rlj_om.plan.summaries.base import Weights
from rlj_om.schema.tables.table import Source
from rlj_om.schema.values import kinds

Weigher = Callable[[CodeBuilder, Aggregate], Weights]


def _accumulator(code: CodeBuilder, node: Aggregate, at: int, weigh: Weigher) -> tuple[str, list[str], str]:
    """Return the source of an aggregate kept at s[at] and s[at + 1]: its first state, its update and its result.

    The aggregate function gives three templates. In them `a` and `b` are its two places, and `plain` is the value in
    comparable form. One row may stand for a group, so `weigh` gives source for how many values it has (`rows`) and
    how often it counts in a sum (`times`).
    """
    convert = node.term and value_converter(node.term)
    names = {"a": f"s[{at}]", "b": f"s[{at + 1}]", "plain": f"{code.constant(convert)}(v)" if convert else "v"}
    if isinstance(node.term, Case) and node.term.kind is kinds.FLOAT:  # a group's exact total is not to be rounded yet
        names["plain"] = f"(v if v.__class__ is Decimal else {names['plain']})"
    names["rows"], times, applies = weigh(code, node)
    names["times"] = "" if times == "1" else f" * {times}"
    accumulator = node.function.accumulator(single_value_kind(node.term) if node.term else kinds.ANY)
    start, add, result = (text.format(**names) for text in accumulator)
    lines = add.splitlines()
    if node.term:
        lines = [f"v = {code.value(node.term)}", "if v is not None:", *(f" {line}" for line in lines)]
    if applies:
        lines = [f"if {applies}:", *(f" {line}" for line in lines)]
    return start, lines, result


def compile_grouping(
    code: CodeBuilder,
    keys: Sequence[Term],
    aggregates: Sequence[Aggregate],
    width: int,
    within: list[str],
    weigh: Weigher,
) -> tuple[Bind, Bind]:
    """Compile a function that adds rows to groups, and one that turns the groups into result rows.

    The rows have `width` items. In a subquery, `within` has the place of the outer row's number.
    """
    parts = [_accumulator(code, node, 1 + 2 * number, weigh) for number, node in enumerate(aggregates)]
    state, results = "".join(f", {start}" for start, _, _ in parts), tuple_of(result for _, _, result in parts)
    items = [*within, *map(code.plain, keys)]
    key = items[0] if len(items) == 1 else tuple_of(items)
    add = code.function(
        "rs, groups",
        f"with {code.constant(localcontext)}({code.constant(SUM_CONTEXT)}):",
        " for r in rs:",
        f"  k = {key}",
        "  s = groups.get(k)",
        f"  if s is None: s = groups[k] = [r{state}]",
        *(f"  {line}" for _, lines, _ in parts for line in lines),
    )
    # With no GROUP BY there is one group, even of no rows.
    blank = [] if keys else [f"for r in rs: groups.setdefault({key}, [r + (None,) * ({width} - len(r)){state}])"]
    return add, code.function("groups, rs", *blank, f"return (s[0] + {results} for s in map(groups.pop, [*groups]))")


def compile_sort(code: CodeBuilder, order: Sequence[SortKey]) -> Sorter:
    """Compile an order into stable sorts, one for each run of keys in the same direction, the last run first."""
    passes = []
    for descending, sorts in groupby(order, key=lambda sort: sort.descending):
        items = []
        for number, (term, _) in enumerate(sorts):
            value = code.plain(term)
            items += [f"(v{number} := {value}) is not None", f"v{number}"] if code.nullable(term) else [value]
        passes.append((code.function("r", f"return {items[0] if len(items) == 1 else tuple_of(items)}"), descending))
    return passes[::-1]


def compile_row_key(
    code: CodeBuilder, terms: Sequence[Term | Source], within: Sequence[str] = (), fold: bool = True
) -> Bind:
    """Compile a function from a row to a hashable tuple of the terms' values. A model counts as its key.

    `within` is source for items to put first. Without `fold`, text that is compared regardless of case keeps its case.
    """
    items = [code.plain(term.key if isinstance(term, Source) else term, fold) for term in terms]
    return code.function("r", f"return {tuple_of([*within, *items])}")
