"""A statement as a tree. The parser gives one with names in it; the binder gives another with columns and types."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rlj_om.statements import types
from rlj_om.statements.tables import ModelTable, TableColumn
from rlj_om.statements.types import Type

COMPARISONS = ("=", "!=", "<", "<=", ">", ">=")
ARITHMETIC = ("+", "-", "*", "/")


@dataclass(eq=False)
class Node:
    """An expression. Besides SQL's binary operators, `op` is one of:

    | op | args | value |
    |---|---|---|
    | literal | | its text |
    | constant | | a Python value: a parameter's, or a literal's once it has met a type |
    | parameter | | its number, from 1 |
    | name, until it is bound to a column | | its parts, and whether it is in double quotes |
    | column | | a Column |
    | and, or, row | any number | |
    | not, negative, positive, ~ | one | |
    | between | the subject, low, high | |
    | in | the subject, then a list, or one `rows` node | |
    | select, exists, rows | | a Select |
    | like | the subject, the pattern, perhaps an escape | the keyword: LIKE, GLOB, REGEXP or MATCH |
    | truth | one | TRUE or FALSE, as after IS |
    | case | a base if `value`; WHEN and THEN in turn; ELSE | whether there is a base |
    | cast, collate | one | the name of the type or collation |
    | call | the arguments | a Call |
    """

    op: str
    args: list[Node] = field(default_factory=list)
    value: Any = None
    type: Type = types.ANY


@dataclass(eq=False)
class Order:
    node: Node
    descending: bool = False
    nulls: str = ""  # FIRST or LAST


@dataclass(eq=False)
class Window:
    base: str = ""  # the named window that it extends
    partition: list[Node] = field(default_factory=list)
    order: list[Order] = field(default_factory=list)
    frame: list[str | Node] = field(default_factory=list)  # keywords and offsets


@dataclass(eq=False)
class Call:
    name: str
    distinct: bool = False
    order: list[Order] = field(default_factory=list)
    filter: Node | None = None
    window: Window | None = None


@dataclass(eq=False)
class Result:
    node: Node  # before binding, a star is a node with op "*all", whose value is a table's name or ""
    name: str  # its alias, or else its text
    aliased: bool = False
    table: str = ""  # tells it from another of its name
    also: tuple[str, ...] = ()  # other names by which an outer query knows it


class Column:
    """A column of one source."""

    @classmethod
    def of(cls, source: Source, own: TableColumn) -> Column:
        return cls(source, own.name, own.stored, own.type, own)

    def __init__(self, source: Source, name: str, stored: str, type: Type, own: TableColumn | None = None) -> None:
        self.source = source
        self.name = name
        self.names: tuple[str, ...] = own.names if own else (name,)  # a field may have a second
        self.stored = stored  # its name in the text that SQLite is given
        self.type = type
        self.own = own  # where the source is a model's table
        self.is_field = own is not None  # see `inference.is_field`
        self.has_affinity = own is not None  # see `inference.has_affinity`

    @property
    def is_rowid(self) -> bool:
        return self.own is not None and self.own is self.own.table.rowid

    def node(self) -> Node:
        return Node("column", value=self, type=self.type)


@dataclass(eq=False)
class Source:
    """An item of FROM: a table, a table-valued function, a subquery or a join in brackets."""

    name: str = ""  # of a table or a function
    alias: str = ""
    arguments: list[Node] | None = None
    select: Select | None = None
    nested: list[Source] = field(default_factory=list)
    join: str = ","  # or INNER, CROSS, LEFT, RIGHT or FULL
    on: Node | None = None
    using: list[str] = field(default_factory=list)
    natural: bool = False
    in_main: bool = False  # it is written `main.name`, which never means a table that WITH defines
    # Once it is bound
    table: ModelTable | None = None
    common: Common | None = None
    columns: list[Column] = field(default_factory=list)

    def take_columns(self) -> None:
        """Those of its table."""
        assert self.table
        self.columns = [Column.of(self, own) for own in self.table.columns]


@dataclass(eq=False)
class Core:
    """One SELECT or VALUES of a compound."""

    results: list[Result] = field(default_factory=list)
    distinct: bool = False
    sources: list[Source] = field(default_factory=list)
    where: Node | None = None
    group: list[Node] = field(default_factory=list)
    having: Node | None = None
    windows: dict[str, Window] = field(default_factory=dict)
    values: list[list[Node]] = field(default_factory=list)
    aggregates: list[Node] = field(default_factory=list)  # those over its rows, wherever they stand

    @property
    def grouped(self) -> bool:
        return bool(self.group or self.aggregates or self.having)


@dataclass(eq=False)
class Common:
    """A table that WITH defines."""

    name: str
    names: list[str]
    select: Select
    hint: str = ""  # MATERIALIZED, or NOT so
    uses: int = 0
    recursive: bool = False


@dataclass(eq=False)
class Select:
    cores: list[Core]
    operators: list[str] = field(default_factory=list)  # UNION and its kin, between the cores
    commons: list[Common] = field(default_factory=list)
    order: list[Order] = field(default_factory=list)
    limit: Node | None = None
    offset: Node | None = None
    types: list[Type] = field(default_factory=list)  # of its results, once it is bound


def children(item: Any) -> list[Any]:
    """The parts of any part of a tree. A column does not lead to its source, nor a source to its common table."""
    match item:
        case Node():
            return [*item.args, item.value] if isinstance(item.value, Select | Call) else item.args
        case Order() | Result():
            return [item.node]
        case Call():
            return [*item.order, item.filter, item.window]
        case Window():
            return [*item.partition, *item.order, *item.frame]
        case Source():
            return [*(item.arguments or ()), item.select, *item.nested, item.on]
        case Core():
            return [*item.sources, *item.results, item.where, *item.group, item.having, *item.values]
        case Common():
            return [item.select]
        case Select():
            return [*item.commons, *item.cores, *item.order, item.limit, item.offset]
    return item if isinstance(item, list) else []


def walk(tree: Any, skip: Any = ()) -> Iterator[Any]:
    """Each part once, parents first. It gives the parts in `skip`, and does not look inside them."""
    waiting, seen = [tree], set()
    while waiting:
        item = waiting.pop()
        if item is not None and id(item) not in seen:
            seen.add(id(item))
            yield item
            if isinstance(item, list) or item not in skip:
                waiting += reversed(children(item))


def columns_in(tree: Any) -> list[Column]:
    return list(dict.fromkeys(item.value for item in walk(tree) if getattr(item, "op", "") == "column"))


def tables_in(tree: Any) -> dict[Source, ModelTable]:
    """The sources that are models' tables."""
    return {item: item.table for item in walk(tree) if isinstance(item, Source) and item.table}


def has_subquery(tree: Any) -> bool:
    return any(isinstance(item, Select) for item in walk(tree))


def outer_sources(tree: Any) -> set[Source]:
    """The sources that it refers to and does not hold."""
    return {column.source for column in columns_in(tree)} - {item for item in walk(tree) if isinstance(item, Source)}


def leaves(sources: list[Source]) -> list[Source]:
    """With the brackets of joins opened."""
    return [leaf for source in sources for leaf in (leaves(source.nested) if source.nested else [source])]


def conjuncts(node: Node | None) -> list[Node]:
    """The conditions that AND joins."""
    if node is None:
        return []
    return [part for arg in node.args for part in conjuncts(arg)] if node.op == "and" else [node]


def same(a: Any, b: Any) -> bool:
    """Whether two bound expressions are written alike."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, list):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, Node | Call | Order | Window):
        return all(map(same, vars(a).values(), vars(b).values()))
    return bool(a == b)
