"""Sort keys, fields given by name, and keyset paging."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from rlj_om.api.expressions import operands
from rlj_om.api.expressions.terms import Ordering, term_of
from rlj_om.api.rows import Fields
from rlj_om.errors import QueryError
from rlj_om.expr import wording
from rlj_om.expr.compile import Bind, CodeBuilder
from rlj_om.expr.nodes import Param, Predicate, SortKey, Spec, Term, is_list
from rlj_om.owned_caches import cached_on_owner
from rlj_om.plan import keyset
from rlj_om.schema.tables.table import Source


def checked_count(value: Any, what: str) -> int:
    """Return the value if it is an int of 0 or more, and otherwise raise QueryError."""
    if type(value) is not int or value < 0:
        raise QueryError(f"{what} takes a whole number, 0 or more, not {value!r}.")
    return value


def field_term(field: Any, sources: Sequence[Source], labels: Mapping[str, Term] | None = None) -> Term:
    """Return the term for a field, a label, or a name such as "total" or "address__city"."""
    if not isinstance(field, str):
        return term_of(field)
    if labels and field in labels:
        return labels[field]
    return _column_named(field, tuple(sources))


@cached_on_owner(argument=1)
def _column_named(field: str, sources: tuple[Source, ...]) -> Term:
    """Return the column with this name in the first source that has one."""
    names = field.replace("__", ".").split(".")
    source = next((s for s in sources if names[0] in s.table.model.model_fields), sources[0])
    return source.named(*names)


def sort_keys(
    fields: Sequence[Any], sources: Sequence[Source], labels: Mapping[str, Term] | None = None
) -> tuple[SortKey, ...]:
    """Convert the arguments of `sort_by` to sort keys."""
    keys: list[SortKey] = []
    for field in fields:
        if isinstance(field, str):
            keys.append(SortKey(field_term(field.removeprefix("-"), sources, labels), field.startswith("-")))
        else:
            keys += field._keys if isinstance(field, Ordering) else [SortKey(term_of(field))]
    return tuple(keys)


@cached_on_owner(argument=2)
def compile_sort_values(selected: tuple[Any, ...], order: tuple[SortKey, ...], sources: tuple[Source, ...]) -> Bind:
    """Compile a function that gives the sort values of a result row, whose items are the terms in `selected`."""
    code = CodeBuilder({item: f"r[{number}]" for number, item in enumerate(selected)}, sources)
    values = []
    for sort in order:
        try:
            values.append(code.plain(sort.term))
        except KeyError:
            raise QueryError(
                f"after() needs the row's {wording.term(sort.term)}, by which rows are ordered. Select it too."
            ) from None
    return code.function("r", f"return [{', '.join(values)}]")


def _could_be_result(item: Any, value: Any) -> bool:
    """Say whether a query that selects the item could have returned the value."""
    if value is None:
        return True
    if isinstance(item, Source):
        return isinstance(value, item.table.model | Fields)
    if is_list(item):
        return True
    try:
        operands.constant(item, value)
    except QueryError:
        return False
    return True


def after(spec: Spec, params: list[Any], selected: tuple[Any, ...], row: tuple[Any, ...]) -> Spec:
    """Restrict a resolved query to the rows that sort after `row`, whose items are the terms in `selected`.

    The row's sort values are appended to `params`.
    """
    if len(selected) != len(row) or not all(map(_could_be_result, selected, row)):
        shape = ", ".join(map(wording.term, selected))
        raise QueryError(f"after() takes a row that this query returned, which holds {shape}.")
    try:
        values = compile_sort_values(selected, spec.order, tuple(spec.sources))(params)(row)
    except AttributeError as error:  # from only()
        raise QueryError(f"after() takes a row that this query returned: {error}") from None
    return after_values(spec, params, values)


def after_values(spec: Spec, params: list[Any], values: Sequence[Any]) -> Spec:
    """Restrict a resolved query to the rows that sort after these sort values, which are appended to `params`."""
    kept = _restricted_to_after(spec, len(params), tuple([value is None for value in values]))
    params += [value for value in values if value is not None]
    return kept


@cached_on_owner()
def _restricted_to_after(spec: Spec, first: int, nulls: tuple[bool, ...]) -> Spec:
    """Add the conditions that keep the rows after a position, whose values are NULL where `nulls` says so.

    The position's other values are the parameters from number `first` on.
    """
    numbers = count(first)
    conditions = keyset.after(spec.order, [None if null else Param(next(numbers)) for null in nulls])
    return with_conditions(spec, conditions)


def with_conditions(spec: Spec, conditions: Sequence[Predicate]) -> Spec:
    """Add conditions on a query's results, which are its groups if it has any."""
    if spec.grouped:
        return spec._replace(having=(*spec.having, *conditions))
    return spec._replace(where=(*spec.where, *conditions))
