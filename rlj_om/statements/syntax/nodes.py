"""The parts of a statement, with a class for each kind of expression and clause.

The parser gives a tree that has names and placeholders in it. The binder copies it, with columns and values in their
place and a type on every node. Nodes are compared by identity, since two that look alike may be different rows' values.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Self

from rlj_om.statements import types
from rlj_om.statements.tables import ModelTable, TableColumn
from rlj_om.statements.types import SqlType

COMPARISONS = ("=", "!=", "<", "<=", ">", ">=")
ARITHMETIC = ("+", "-", "*", "/")


@dataclass(eq=False)
class Expression:
    """Anything that has a value. A kind that has operands overrides both methods."""

    type: SqlType = field(default=types.ANY, kw_only=True)

    @property
    def operands(self) -> list[Expression]:
        """The expressions directly inside it."""
        return []

    def with_operands(self, operands: list[Expression]) -> Self:
        """Return a copy that has these in place of its `operands`."""
        return replace(self)


# What only the parser gives


@dataclass(eq=False)
class Identifier(Expression):
    """A name, such as `total`, `o.total` or `address.city`."""

    parts: list[str]
    quote: str = ""  # the sign that opens its first part, if that is quoted


@dataclass(eq=False)
class Placeholder(Expression):
    """A parameter, by its number from 1."""

    number: int


@dataclass(eq=False)
class Star(Expression):
    """`*` or `table.*` among the results."""

    table: str = ""


# Values


@dataclass(eq=False)
class LiteralValue(Expression):
    """A number, a string, a blob or NULL, as the statement writes it."""

    text: str
    position: int | None = None  # of its token, if that is a plain integer or string


@dataclass(eq=False)
class Variable:
    """A constant that may differ from one call of a statement to the next. `variables.py` explains their use."""

    owner: Any  # the statement's `Variables`
    number: int
    is_pinned: bool = False  # the plan depends on its value


@dataclass(eq=False)
class BoundValue(Expression):
    """A Python value: a parameter's, or a literal's once it has taken the type of what it stands beside."""

    __match_args__ = ("value",)

    given: Any  # the value, for code that does not let a plan depend on it
    variable: Variable | None = None

    @property
    def value(self) -> Any:
        """The value. Reading it keeps the plan from being used for any other."""
        if self.variable:
            self.variable.is_pinned = True
        return self.given


@dataclass(eq=False)
class ColumnReference(Expression):
    """The value of one source's column."""

    column: SourceColumn


# Operators with one operand


@dataclass(eq=False)
class UnaryOperation(Expression):
    """The base of the operators that have one operand."""

    operand: Expression

    @property
    def operands(self) -> list[Expression]:
        return [self.operand]

    def with_operands(self, operands: list[Expression]) -> Self:
        return replace(self, operand=operands[0])


class LogicalNot(UnaryOperation):
    """`NOT x`. The parser also gives it for `NOT IN`, `IS NOT` and their like."""


class BitwiseNot(UnaryOperation):
    """`~x`."""


class UnaryMinus(UnaryOperation):
    """`-x`."""


class UnaryPlus(UnaryOperation):
    """`+x`, which keeps a column's collation and drops its affinity."""


@dataclass(eq=False)
class TruthTest(UnaryOperation):
    """`x IS TRUE` or `x IS FALSE`."""

    expected: bool


@dataclass(eq=False)
class Cast(UnaryOperation):
    """`CAST(x AS type_name)`."""

    type_name: str


@dataclass(eq=False)
class Collate(UnaryOperation):
    """`x COLLATE collation`."""

    collation: str


# Operators with two operands


@dataclass(eq=False)
class BinaryOperation(Expression):
    """The base of the operators that stand between two operands."""

    operator: str
    left: Expression
    right: Expression

    @property
    def operands(self) -> list[Expression]:
        return [self.left, self.right]

    def with_operands(self, operands: list[Expression]) -> Self:
        return replace(self, left=operands[0], right=operands[1])


class ComparisonOperation(BinaryOperation):
    """One of `COMPARISONS`."""


class IsOperation(BinaryOperation):
    """`IS`, the equality for which NULL is a value."""


class ArithmeticOperation(BinaryOperation):
    """One of `ARITHMETIC`, which are exact for Decimals."""


class Remainder(BinaryOperation):
    """`%`."""


class BitwiseOperation(BinaryOperation):
    """`&`, `|`, `<<` or `>>`."""


class Concatenation(BinaryOperation):
    """`||`."""


class JsonExtraction(BinaryOperation):
    """`->` or `->>`."""


# Lists


@dataclass(eq=False)
class ExpressionList(Expression):
    """The base of the expressions that have any number of like parts."""

    parts: list[Expression]

    @property
    def operands(self) -> list[Expression]:
        return self.parts

    def with_operands(self, operands: list[Expression]) -> Self:
        return replace(self, parts=operands)


class Conjunction(ExpressionList):
    """Conditions that AND joins."""


class Disjunction(ExpressionList):
    """Conditions that OR joins."""


class RowValue(ExpressionList):
    """Values in brackets, such as `(a, b)`."""


# Subqueries


@dataclass(eq=False)
class SubqueryExpression(Expression):
    """The base of the expressions that hold a SELECT."""

    select: Select


class ScalarSubquery(SubqueryExpression):
    """`(SELECT ...)`, whose value is its first row."""


class ExistsSubquery(SubqueryExpression):
    """`EXISTS (SELECT ...)`."""


class SubqueryRows(SubqueryExpression):
    """All the rows of the SELECT that follows IN."""


# Other tests


@dataclass(eq=False)
class Between(Expression):
    """`subject BETWEEN low AND high`."""

    subject: Expression
    low: Expression
    high: Expression

    @property
    def operands(self) -> list[Expression]:
        return [self.subject, self.low, self.high]

    def with_operands(self, operands: list[Expression]) -> Self:
        return replace(self, subject=operands[0], low=operands[1], high=operands[2])


@dataclass(eq=False)
class Membership(Expression):
    """`subject IN (members)`. For `IN (SELECT ...)`, the one member is a `SubqueryRows`."""

    subject: Expression
    members: list[Expression]

    @property
    def operands(self) -> list[Expression]:
        return [self.subject, *self.members]

    def with_operands(self, operands: list[Expression]) -> Self:
        return replace(self, subject=operands[0], members=operands[1:])


@dataclass(eq=False)
class PatternMatch(Expression):
    """`subject LIKE pattern ESCAPE escape`, or the same with GLOB, REGEXP or MATCH."""

    keyword: str
    subject: Expression
    pattern: Expression
    escape: Expression | None = None

    @property
    def operands(self) -> list[Expression]:
        return [self.subject, self.pattern, self.escape] if self.escape else [self.subject, self.pattern]

    def with_operands(self, operands: list[Expression]) -> Self:
        return replace(self, subject=operands[0], pattern=operands[1], escape=operands[2] if self.escape else None)


# CASE and functions


@dataclass(eq=False)
class CaseExpression(Expression):
    """`CASE base WHEN ... THEN ... ELSE ... END`. With no ELSE written, the parser adds `ELSE NULL`."""

    base: Expression | None
    whens: list[Expression]
    results: list[Expression]  # each THEN, and last the ELSE

    @property
    def tests(self) -> list[Expression]:
        """The base, if there is one, and each WHEN."""
        return [self.base, *self.whens] if self.base else self.whens

    @property
    def operands(self) -> list[Expression]:
        return [*self.tests, *self.results]

    def with_operands(self, operands: list[Expression]) -> Self:
        tests, results = operands[: len(self.tests)], operands[len(self.tests) :]
        if self.base:
            return replace(self, base=tests[0], whens=tests[1:], results=results)
        return replace(self, whens=tests, results=results)


@dataclass(eq=False)
class OrderingTerm:
    """An item of ORDER BY."""

    node: Expression
    descending: bool = False
    nulls: str = ""  # FIRST or LAST


@dataclass(eq=False)
class Window:
    """What follows OVER."""

    base: str = ""  # the named window that it extends
    partition: list[Expression] = field(default_factory=list)
    order: list[OrderingTerm] = field(default_factory=list)
    frame: list[str | Expression] = field(default_factory=list)  # keywords and offsets


@dataclass(eq=False)
class FunctionCall(Expression):
    """A call of a scalar, aggregate or window function. Only its arguments count as operands."""

    name: str  # in small letters
    arguments: list[Expression] = field(default_factory=list)
    distinct: bool = False
    order: list[OrderingTerm] = field(default_factory=list)
    filter: Expression | None = None
    window: Window | None = None

    @property
    def operands(self) -> list[Expression]:
        return self.arguments

    def with_operands(self, operands: list[Expression]) -> Self:
        return replace(self, arguments=operands)


# Clauses


@dataclass(eq=False)
class ResultColumn:
    """One of the values that a SELECT gives."""

    node: Expression
    name: str  # its alias, or else its text
    aliased: bool = False
    table: str = ""  # tells it from another of its name
    other_names: tuple[str, ...] = ()  # other names by which an outer query knows it


class SourceColumn:
    """A column of one item of FROM. A table that appears twice has two of these for each of its columns."""

    @classmethod
    def of(cls, source: FromSource, table_column: TableColumn) -> SourceColumn:
        """Return a source's column for a column of a model's table."""
        return cls(source, table_column.name, table_column.sqlite_name, table_column.type, table_column)

    def __init__(
        self, source: FromSource, name: str, sqlite_name: str, type: SqlType, table_column: TableColumn | None = None
    ) -> None:
        self.source = source
        self.name = name
        self.names: tuple[str, ...] = table_column.names if table_column else (name,)  # a field may have a second
        self.sqlite_name = sqlite_name  # its name in the text that SQLite is given
        self.type = type
        self.table_column = table_column  # where the source is a model's table
        self.is_field = table_column is not None  # its values come straight from a field
        self.has_affinity = table_column is not None  # SQLite converts what is compared with it

    @property
    def is_rowid(self) -> bool:
        """Whether the column is its table's primary key, and that is one integer."""
        return self.table_column is not None and self.table_column is self.table_column.table.rowid

    def node(self) -> ColumnReference:
        """Return a new expression that refers to this column."""
        return ColumnReference(self, type=self.type)


@dataclass(eq=False)
class FromSource:
    """An item of FROM: a table, a table-valued function, a subquery or a join in brackets."""

    name: str = ""  # of a table or a function
    alias: str = ""
    arguments: list[Expression] | None = None
    select: Select | None = None
    nested: list[FromSource] = field(default_factory=list)
    join: str = ","  # or INNER, CROSS, LEFT, RIGHT or FULL
    on: Expression | None = None
    using: list[str] = field(default_factory=list)
    natural: bool = False
    in_main: bool = False  # it is written `main.name`, which never means a table that WITH defines
    # Once it is bound
    table: ModelTable | None = None
    common_table: CommonTable | None = None
    columns: list[SourceColumn] = field(default_factory=list)

    def add_table_columns(self) -> None:
        """Give the source a column for each column of its model's table."""
        assert self.table
        self.columns = [SourceColumn.of(self, table_column) for table_column in self.table.columns]


@dataclass(eq=False)
class SelectCore:
    """One SELECT or VALUES of a compound."""

    results: list[ResultColumn] = field(default_factory=list)
    distinct: bool = False
    sources: list[FromSource] = field(default_factory=list)
    where: Expression | None = None
    group: list[Expression] = field(default_factory=list)
    having: Expression | None = None
    windows: dict[str, Window] = field(default_factory=dict)
    values: list[list[Expression]] = field(default_factory=list)
    aggregates: list[Expression] = field(default_factory=list)  # those over its rows, wherever they stand

    @property
    def grouped(self) -> bool:
        """Whether the core makes groups of its rows, by GROUP BY, HAVING or an aggregate."""
        return bool(self.group or self.aggregates or self.having)


@dataclass(eq=False)
class CommonTable:
    """A table that WITH defines."""

    name: str
    names: list[str]
    select: Select
    hint: str = ""  # MATERIALIZED, or NOT so
    uses: int = 0
    recursive: bool = False


@dataclass(eq=False)
class Select:
    """A whole SELECT, with its WITH, the cores of a compound, and its ORDER BY and LIMIT."""

    cores: list[SelectCore]
    operators: list[str] = field(default_factory=list)  # UNION and its kin, between the cores
    common_tables: list[CommonTable] = field(default_factory=list)
    order: list[OrderingTerm] = field(default_factory=list)
    limit: Expression | None = None
    offset: Expression | None = None
    types: list[SqlType] = field(default_factory=list)  # of its results, once it is bound
