"""The one evaluator: expressions compiled to Python, with SQL's meaning.

Constants reach the code as parameters, so no text of the user's is ever compiled.
"""

from __future__ import annotations

import keyword
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from rlj_om.errors import QueryError
from rlj_om.expr import aggregates, nodes
from rlj_om.expr.arithmetic import may_give_null, operation
from rlj_om.expr.functions import ArgumentForm, Nulls
from rlj_om.expr.nodes import Aggregate, Arithmetic, Case, Constant, Param, Predicate, Scalar, ScalarCall, Term, is_list
from rlj_om.schema.records.record import EACH, follow, plain_converter
from rlj_om.schema.tables.table import Column, CompositeKey, Source
from rlj_om.schema.values import kinds

Params = Sequence[Any]
Bind = Callable[[Params], Callable[..., Any]]  # gives the function for one run of a query
Operand = tuple[str, bool]  # its text, and whether it may be None


def item_converter(term: Term, fold: bool = True) -> Callable[[Any], Any] | None:
    """What makes a plain value of the term's value, or of an item of its list. None if it is one already."""
    if column := nodes.column_in(term):
        if fold and column.path.fold:
            return plain_converter(column.path)
        return None if column.type.native else column.kind.plain
    picked = isinstance(term, Case | Scalar) or (
        isinstance(term, ScalarCall | Aggregate) and term.function.returns_model_value
    )
    kind = nodes.kind_of(term)
    return kind.plain if picked or kind is kinds.DATETIME else None


def value_converter(term: Term, fold: bool = True) -> Callable[[Any], Any] | None:
    """As `item_converter`, but a list is one value."""
    listed = is_list(nodes.column_in(term))
    return kinds.ANY.plain if listed else item_converter(term, fold)


def column_getter(column: Column) -> Callable[[Any], Any]:
    """From a model, or None, to the value of a column. A path through a list gives a list."""
    if isinstance(column, CompositeKey):
        key = column.source.table.key.of
        return lambda row: None if row is None else key(row)
    steps = column.path.steps
    split = steps.index(EACH) if column.many else len(steps)
    head, tail = steps[:split], steps[split:]
    absent = (None,) if column.in_union else ()  # some of its models may lack the field

    def get(value: Any) -> Any:
        for step in head:
            value = None if value is None else getattr(value, step, *absent)
        if value is None or len(tail) < 2:
            return value
        return follow(value, tail, lambda item, number: getattr(item, tail[number], *absent))

    return get


def tuple_of(items: Iterable[str]) -> str:
    return f"({''.join(item + ', ' for item in items)})"


@lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    """Many queries share a step's text, such as that which takes a join's keys."""
    return compile(source, "<rlj_om query>", "exec")


class CodeBuilder:
    """Source text for expressions over rows. `places` says where each source, or known result, is."""

    def __init__(self, places: Mapping[Any, str], outer: Collection[Source] = ()) -> None:
        self.places = places
        self.outer = outer  # the sources that may be None
        self._globals: dict[str, Any] = dict(aggregates.ACCUMULATOR_GLOBALS)
        self._params: set[int] = set()
        self._names = 0

    def function(self, arguments: str, *lines: str) -> Bind:
        head = [f" p{number} = p[{number}]" for number in self._params]
        body = [f"  {line}" for line in lines]
        source = "\n".join(["def bind(p):", *head, f" def run({arguments}):", *body, " return run"])
        scope = dict(self._globals)
        try:
            exec(_compiled(source), scope)
        except (SyntaxError, MemoryError) as error:  # how Python's parser says so
            raise QueryError(nodes.TOO_DEEP) from error
        bind: Bind = scope["bind"]
        return bind

    def constant(self, value: Any) -> str:
        name = self._name("g")
        self._globals[name] = value
        return name

    def _name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def nullable(self, term: Term) -> bool:
        match term:
            case Column():
                return term.nullable or term.source in self.outer
            case Param():
                return False
            case Constant(value):
                return value is None
            case ScalarCall(function, args):
                return function.nulls is not Nulls.STRICT or any(map(self.nullable, args))
            case Arithmetic(first, steps):
                return self.nullable(first) or any(may_give_null(s.op, s.kind) or self.nullable(s.term) for s in steps)
            case Aggregate(function):
                return function.nullable
        return True

    def _guarded(self, operands: Iterable[Operand]) -> tuple[list[str], list[str]]:
        """Tests that no operand is NULL, and the names that the operands have after those tests."""
        guards, names = [], []
        for text, nullable in operands:
            names.append(self._name("t") if nullable else text)
            if nullable:
                guards.append(f"({names[-1]} := {text}) is not None")
        return guards, names

    def _apply(self, function: Callable[..., Any], *operands: Operand) -> str:
        guards, names = self._guarded(operands)
        call = f"{self.constant(function)}({', '.join(names)})"
        return f"({call} if {' and '.join(guards)} else None)" if guards else call

    def _operand(self, term: Term, form: ArgumentForm = "plain", nulls: Nulls = Nulls.STRICT) -> Operand:
        text = self.value(term) if form == "value" else self.plain(term, fold=form == "plain")
        return text, nulls is not Nulls.LENIENT and self.nullable(term)

    def value(self, term: Term | Source | nodes.Subquery) -> str:
        """The value as the user should get it. Raises KeyError for what is neither placed nor computable."""
        if term in self.places:
            return self.places[term]
        match term:
            case Column():
                return self._column(term)
            case Param(number):
                self._params.add(number)
                return f"p{number}"
            case Constant(value):
                return self.constant(value)
            case ScalarCall(function, args):
                return self._apply(function.python, *(self._operand(a, function.reads, function.nulls) for a in args))
            case Arithmetic():
                return self._arithmetic(term)
            case Case(branches, otherwise):
                arms = "".join(f"{self.value(result)} if {self.test(test)} else " for test, result in branches)
                return f"({arms}{self.value(otherwise)})"
        raise KeyError(term)

    def _column(self, column: Column) -> str:
        place, name = self.places[column.source], column.names[0]
        if len(column.path.steps) > 1 or not name.isascii() or not name.isidentifier() or keyword.iskeyword(name):
            return f"{self.constant(column_getter(column))}({place})"
        return f"(None if {place} is None else {place}.{name})" if column.source in self.outer else f"{place}.{name}"

    def _arithmetic(self, node: Arithmetic) -> str:
        def operand(term: Term) -> Operand:  # a datetime keeps its zone, or its lack of one
            return self._operand(term, "value" if nodes.kind_of(term) is kinds.DATETIME else "cased")

        left, total, results = operand(node.first), self._name("a"), []
        for step in node.steps:
            right = operand(step.term)
            results.append(self._apply(operation(step.op, step.kind), left, right))
            left = (total, left[1] or right[1] or may_give_null(step.op, step.kind))
        return results[0] if len(results) == 1 else f"{tuple_of(f'{total} := {text}' for text in results)}[-1]"

    def plain(self, term: Term, fold: bool = True) -> str:
        """The value as it compares."""
        convert = value_converter(term, fold)
        return self._apply(convert, (self.value(term), self.nullable(term))) if convert else self.value(term)

    def key(self, terms: Sequence[Term]) -> str:
        """A hashable key; None if any part of it is NULL."""
        if len(terms) == 1:
            return self.plain(terms[0])
        guards, names = self._guarded(map(self._operand, terms))
        return f"({tuple_of(names)} if {' and '.join(guards)} else None)" if guards else tuple_of(names)

    def all_of(self, conditions: Sequence[Predicate]) -> str:
        return " and ".join(map(self.test, conditions)) or "True"

    def test(self, predicate: Predicate, no: str = "") -> str:
        """True when SQL says TRUE. `no` is "not " for the predicate inside a Not."""
        match predicate:
            case nodes.And(parts):
                return f"({self.all_of(parts)})"
            case nodes.Or(parts):
                return f"({' or '.join(map(self.test, parts))})"
            case nodes.Not(part):
                return self.test(part, "not ")
            case nodes.Truth(value):
                return str(bool(value))
            case nodes.IsNull(term):
                return f"({self.value(term)} is {no}None)"
            case nodes.Exists():
                return f"({no}{self.value(predicate)})"
            case nodes.Compare(op, left, right):
                return self._leaf(lambda a, b: f"{a} {op} {b}", no, left, [self._operand(right)])
            case nodes.In(term, values):
                return self._leaf("{} in {}".format, no, term, [self._operand(values)])
            case nodes.InQuery(term, query):
                found = self.value(query)
                test = self._leaf("{} in {}".format, no, term, [(found, False)])
                return f"(not {found} or None not in {found} and {test})" if no else test
            case nodes.Test(function, (subject, *others)):
                name, rest = self.constant(function.python), [self._operand(a, function.reads) for a in others]
                return self._leaf(lambda *args: f"{name}({', '.join(args)})", no, subject, rest, function.nulls)
        raise KeyError(predicate)

    def _leaf(
        self, write: Callable[..., str], no: str, subject: Term, rest: list[Operand], nulls: Nulls = Nulls.STRICT
    ) -> str:
        """A test that is false of NULL, negated or not. Of a list, it is true if it is so of any item."""
        listed = is_list(subject)
        conversion = subject if listed and isinstance(subject, ScalarCall) else None
        subject = conversion.args[0] if conversion else subject
        guards, names = self._guarded([self._operand(subject, "value" if listed else "plain", nulls), *rest])
        if listed:
            convert, item = item_converter(subject), self._name("e")
            each = f"{self.constant(convert)}({item})" if convert else item
            if conversion:
                each = self._apply(conversion.function.python, (each, False), *map(self._operand, conversion.args[1:]))
            test = f"any({write(each, *names[1:])} for {item} in {names[0]} if {item} is not None)"
        else:
            test = write(*names)
        return f"({' and '.join([*guards, f'{no}({test})'])})"
