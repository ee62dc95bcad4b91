"""The one evaluator: expressions compiled to Python, with SQL's meaning.

Constants reach the code as parameters, so no text of the user's is ever compiled.
"""

from __future__ import annotations

import keyword
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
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
    """Return the function that makes the term's value, or an item of its list, comparable. None if it needs none.

    With `fold`, the text of a case-insensitive column also loses its case.
    """
    column = nodes.column_in(term)
    if column:
        if fold and column.path.fold:
            return plain_converter(column.path)
        return None if column.type.native else column.kind.plain
    is_model_value = isinstance(term, Case | Scalar) or (
        isinstance(term, ScalarCall | Aggregate) and term.function.returns_model_value
    )
    kind = nodes.kind_of(term)
    return kind.plain if is_model_value or kind is kinds.DATETIME else None


def value_converter(term: Term, fold: bool = True) -> Callable[[Any], Any] | None:
    """Return the function that makes the term's value comparable, taking a list as one value, or None if it is."""
    is_list_field = is_list(nodes.column_in(term))
    return kinds.ANY.plain if is_list_field else item_converter(term, fold)


def column_getter(column: Column) -> Callable[[Any], Any]:
    """Return a function from a model, or None, to the value of a column. A path through a list gives a list."""
    if isinstance(column, CompositeKey):
        key = attrgetter(*column.fields)
        if column.nullable:
            return lambda row: None if row is None or None in key(row) else key(row)
        return lambda row: None if row is None else key(row)
    steps = column.path.steps
    first_list = steps.index(EACH) if column.many else len(steps)
    head, tail = steps[:first_list], steps[first_list:]
    absent = (None,) if column.in_union else ()  # some of its models may lack the field

    def get(value: Any) -> Any:
        for step in head:
            value = None if value is None else getattr(value, step, *absent)
        if value is None or len(tail) < 2:
            return value
        return follow(value, tail, lambda item, number: getattr(item, tail[number], *absent))

    return get


def tuple_of(items: Iterable[str]) -> str:
    """Return the source of a tuple of these expressions."""
    return f"({''.join(item + ', ' for item in items)})"


@lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    """Compile source text once, since many queries share a step's text, such as that which takes a join's keys."""
    return compile(source, "<rlj_om query>", "exec")


class CodeBuilder:
    """Writes Python source for expressions over rows, and compiles it.

    `places` has the source text that reads each table's row, and each result that is already known.
    """

    def __init__(self, places: Mapping[Any, str], outer: Collection[Source] = ()) -> None:
        self.places = places
        self.outer = outer  # the sources that may be None
        self._globals: dict[str, Any] = dict(aggregates.ACCUMULATOR_GLOBALS)
        self._params: set[int] = set()
        self._name_count = 0

    def function(self, arguments: str, *lines: str) -> Bind:
        """Compile lines as a function's body. Return what makes that function from one run's parameters."""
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
        """Make a value available to the compiled code, and return its name there."""
        name = self._new_name("g")
        self._globals[name] = value
        return name

    def _new_name(self, prefix: str) -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def nullable(self, term: Term) -> bool:
        """Tell whether a term can be NULL. If it cannot, its code needs no check."""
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

    def _null_checks(self, operands: Iterable[Operand]) -> tuple[list[str], list[str]]:
        """Return the source of tests that no operand is NULL, and of each operand's value after those tests."""
        guards, values = [], []
        for text, nullable in operands:
            if nullable:
                variable = self._new_name("t")
                guards.append(f"({variable} := {text}) is not None")
                values.append(variable)
            else:
                values.append(text)
        return guards, values

    def _call_unless_null(self, function: Callable[..., Any], *operands: Operand) -> str:
        """Return source that calls a function, or gives None if any operand is NULL."""
        guards, names = self._null_checks(operands)
        call = f"{self.constant(function)}({', '.join(names)})"
        return f"({call} if {' and '.join(guards)} else None)" if guards else call

    def _operand(self, term: Term, form: ArgumentForm = "plain", nulls: Nulls = Nulls.STRICT) -> Operand:
        """Return a term's source in the form that a function reads, and whether it must be checked for NULL first."""
        text = self.value(term) if form == "value" else self.plain(term, fold=form == "plain")
        return text, nulls is not Nulls.LENIENT and self.nullable(term)

    def value(self, term: Term | Source | nodes.Subquery) -> str:
        """Return source for the value as the user gets it. Raise KeyError if it is neither placed nor computable."""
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
                return self._call_unless_null(
                    function.python, *(self._operand(a, function.reads, function.nulls) for a in args)
                )
            case Arithmetic():
                return self._arithmetic(term)
            case Case(branches, otherwise):
                arms = "".join(f"{self.value(result)} if {self.test(test)} else " for test, result in branches)
                return f"({arms}{self.value(otherwise)})"
        raise KeyError(term)

    def _column(self, column: Column) -> str:
        """Return source that reads a column: by attribute access where its name allows, or else through a function."""
        row, name = self.places[column.source], column.names[0]
        is_safe_in_source = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        if len(column.path.steps) > 1 or not is_safe_in_source:
            return f"{self.constant(column_getter(column))}({row})"
        if column.source in self.outer:
            return f"(None if {row} is None else {row}.{name})"
        return f"{row}.{name}"

    def _arithmetic(self, node: Arithmetic) -> str:
        """Return source for a chain of operations.

        A long chain becomes `(total := a + b, total := total + c)[-1]`, since Python refuses deep nesting.
        """

        def operand(term: Term) -> Operand:  # a datetime keeps its zone, or its lack of one
            return self._operand(term, "value" if nodes.kind_of(term) is kinds.DATETIME else "cased")

        left, left_may_be_null = operand(node.first)
        total = self._new_name("a")
        results = []
        for step in node.steps:
            right, right_may_be_null = operand(step.term)
            calculate = operation(step.op, step.kind)
            results.append(self._call_unless_null(calculate, (left, left_may_be_null), (right, right_may_be_null)))
            left = total
            left_may_be_null = left_may_be_null or right_may_be_null or may_give_null(step.op, step.kind)
        if len(results) == 1:
            return results[0]
        return tuple_of(f"{total} := {result}" for result in results) + "[-1]"

    def plain(self, term: Term, fold: bool = True) -> str:
        """Return source for the term's value in the form that is compared and sorted."""
        convert = value_converter(term, fold)
        return self._call_unless_null(convert, (self.value(term), self.nullable(term))) if convert else self.value(term)

    def key(self, terms: Sequence[Term]) -> str:
        """Return source for a hashable key of these terms, which is None if any of them is NULL."""
        if len(terms) == 1:
            return self.plain(terms[0])
        guards, names = self._null_checks(map(self._operand, terms))
        return f"({tuple_of(names)} if {' and '.join(guards)} else None)" if guards else tuple_of(names)

    def all_of(self, conditions: Sequence[Predicate]) -> str:
        """Return source that is true where all the conditions are."""
        return " and ".join(map(self.test, conditions)) or "True"

    def test(self, predicate: Predicate, negation: str = "") -> str:
        """Return source that is true where SQL says TRUE. `negation` is "not " for the predicate inside a Not."""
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
                return f"({self.value(term)} is {negation}None)"
            case nodes.Exists():
                return f"({negation}{self.value(predicate)})"
            case nodes.Compare(op, left, right):
                return self._simple_test(lambda a, b: f"{a} {op} {b}", negation, left, [self._operand(right)])
            case nodes.In(term, values):
                return self._simple_test("{} in {}".format, negation, term, [self._operand(values)])
            case nodes.InQuery(term, query):
                found = self.value(query)
                test = self._simple_test("{} in {}".format, negation, term, [(found, False)])
                # NOT IN is true of anything if the set is empty, and of nothing if the set holds NULL.
                return f"(not {found} or None not in {found} and {test})" if negation else test
            case nodes.Test(function, (subject, *others)):
                name = self.constant(function.python)
                operands = [self._operand(other, function.reads) for other in others]
                return self._simple_test(
                    lambda *args: f"{name}({', '.join(args)})", negation, subject, operands, function.nulls
                )
        raise KeyError(predicate)

    def _simple_test(
        self,
        write_test: Callable[..., str],
        negation: str,
        subject: Term,
        operands: list[Operand],
        nulls: Nulls = Nulls.STRICT,
    ) -> str:
        """Return source for a test that is false of NULL, negated or not. A list passes if any of its items does.

        `write_test` makes the test's source from that of the subject and of the other operands.
        """
        if is_list(subject):
            guards, test = self._test_of_items(write_test, subject, operands, nulls)
        else:
            guards, values = self._null_checks([self._operand(subject, "plain", nulls), *operands])
            test = write_test(*values)
        return "(" + " and ".join([*guards, f"{negation}({test})"]) + ")"

    def _test_of_items(
        self, write_test: Callable[..., str], subject: Term, operands: list[Operand], nulls: Nulls
    ) -> tuple[list[str], str]:
        """Return the checks for NULL, and source that is true if any item of a list field passes the test."""
        conversion = None
        if isinstance(subject, ScalarCall):  # it wraps the list, but is meant for each item
            conversion, subject = subject, subject.args[0]
        guards, (items, *others) = self._null_checks([self._operand(subject, "value", nulls), *operands])
        convert, item = item_converter(subject), self._new_name("e")
        comparable = f"{self.constant(convert)}({item})" if convert else item
        if conversion:
            options = map(self._operand, conversion.args[1:])
            comparable = self._call_unless_null(conversion.function.python, (comparable, False), *options)
        return guards, f"any({write_test(comparable, *others)} for {item} in {items} if {item} is not None)"
