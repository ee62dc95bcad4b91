"""Relations: attributes that `include` fills from a foreign key, and that are never stored."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, ForwardRef, Generic, Self, TypeVar, get_args, get_origin, overload

from rlj_om.api.expressions.relation_paths import has_related_row
from rlj_om.api.expressions.sorting import checked_count, sort_keys
from rlj_om.api.expressions.sources import table_of
from rlj_om.api.expressions.terms import Condition, Expr, node_of
from rlj_om.errors import NotLoadedError, QueryError, SchemaError
from rlj_om.expr.compile import column_getter
from rlj_om.expr.nodes import Compare, IncludeClause, JoinClause, parametrize
from rlj_om.plan.resolve import foreign_keys
from rlj_om.schema.tables.table import Column, Source, Table
from rlj_om.write.origins import refuse_other_tenants_model

T = TypeVar("T")
_NOT_A_MODEL = re.compile(r"(\w+\.)*(Rel|[lL]ist|Sequence|Optional|Union|None)")


class Related:
    """A relation in a query. It gives conditions, and can be filtered, sorted or cut short for `include`."""

    def __init__(self, include: IncludeClause) -> None:
        self._include = include

    def where(self, *conditions: Condition | bool) -> "Related":
        """Load only the related rows that meet every condition."""
        *path, last = self._include.joins
        last = last._replace(on=(*last.on, *map(node_of, conditions)))
        return Related(self._include._replace(joins=(*path, last)))

    def sort_by(self, *fields: Any) -> "Related":
        """Sort each row's related rows, as a query's `sort_by` does."""
        sources = [join.source for join in reversed(self._include.joins)]
        return Related(self._include._replace(order=sort_keys(fields, sources)))

    def limit(self, count: int) -> "Related":
        """Load at most this many related rows for each row."""
        return Related(self._include._replace(limit=checked_count(count, "limit")))

    def include(self, *relations: "Related") -> "Related":
        """Load these relations of the related rows too."""
        return Related(self._include._replace(includes=with_includes(self._include.includes, relations)))

    def any(self, *conditions: Condition | bool) -> Condition:
        """Test that some related row meets every condition, as in `Issue.labels.any(Label.name == "bug")`.

        With no condition, any related row will do. Put `~` before it to test that there is none.
        """
        return Condition(has_related_row(self._include, tuple(map(node_of, conditions))))

    def has(self, *conditions: Condition | bool) -> Condition:
        """Test that the related row exists and meets every condition, as in `Issue.project.has(Project.open)`."""
        return self.any(*conditions)

    def contains(self, row: Any) -> Condition:
        """Test that this row is among the related ones."""
        return self.in_([row])

    def in_(self, rows: Iterable[Any]) -> Condition:
        """Test that the related row, or any of the related rows, is one of these."""
        keys = list(map(self._key_of, rows))
        own = self._own_foreign_key()
        subject = Expr(self._include.joins[-1].source.key) if own is None else own
        test = subject == keys[0] if len(keys) == 1 else subject.in_(keys)
        return self.any(test) if own is None else test

    def __eq__(self, row: object) -> Condition:  # type: ignore[override]
        if self._include.many:
            name = f"{self._include.owner.name}.{self._include.name}"
            raise QueryError(f"{name} holds many rows. Use {name}.contains(row), or ~{name}.any() for none.")
        if row is not None:
            return self.in_([row])
        own = self._own_foreign_key()
        return ~self.any() if own is None else own.is_null()

    def __ne__(self, row: object) -> Condition:  # type: ignore[override]
        return ~(self == row)

    __hash__ = object.__hash__

    def _own_foreign_key(self) -> Expr | None:
        """Return the owner's field that names the related row, if that alone decides what the relation holds."""
        include = self._include
        key, *filters = include.joins[0].on
        if filters or not (isinstance(key, Compare) and isinstance(key.left, Column)):
            return None
        return Expr(include.owner.counterpart(key.left)) if key.left.source is include.parent else None

    def _key_of(self, row: Any) -> Any:
        """Return the primary key of a row that the relation is compared with. Raise QueryError for anything else."""
        name, target = f"{self._include.owner.name}.{self._include.name}", self._include.joins[-1].source.table
        if not _is_row_of(target, row):
            raise QueryError(
                f"{name} is compared with a {target.name}, not a {type(row).__name__}. Use has() or any()."
            )
        if row.pk is None:
            raise QueryError(f"{name} is compared with a {target.name} that has no key yet. Save it first.")
        return row.pk


def _is_row_of(target: Table, row: Any) -> bool:
    """Say whether the row belongs to a table, perhaps through another class."""
    table = getattr(type(row), "__table__", None)
    return table is target or (table is not None and table.prefix == target.prefix)


def with_includes(present: tuple[IncludeClause, ...], relations: tuple[Any, ...]) -> tuple[IncludeClause, ...]:
    """Return the includes that are present, with these relations added or merged in."""
    for item in relations:
        if not isinstance(item, Related):
            raise QueryError(f"include() takes relations, as in include(Client.orders), not {item!r}.")
        new = item._include
        old = next((old for old in present if (old.owner, old.name) == (new.owner, new.name)), None)
        present = (*(other for other in present if other is not old), _merged(old, new) if old else new)
    return present


def _merged(old: IncludeClause, new: IncludeClause) -> IncludeClause:
    """Merge two includes of one relation. What only one of them says holds for both."""

    def agreed(what: str, a: Any, b: Any, unset: Any) -> Any:
        """Return the setting that either include gives. Raise QueryError if they give different ones."""
        ours: list[Any] = []
        theirs: list[Any] = []
        both_say = unset not in (a, b)
        # Terms are compared by their form and their constants, which parametrize() separates.
        if both_say and (parametrize((a,), ours, None), ours) != (parametrize((b,), theirs, None), theirs):
            raise QueryError(f"{old.owner.name}.{old.name} is included twice, with a different {what}. Give just one.")
        return b if a == unset else a

    bare = (*old.joins[:-1], old.joins[-1]._replace(on=old.joins[-1].on[:1]))  # as it was before any where()
    return old._replace(
        joins=agreed("where()", old.joins, new.joins, bare),
        order=agreed("sort_by()", old.order, new.order, ()),
        limit=agreed("limit()", old.limit, new.limit, None),
        includes=with_includes(old.includes, tuple(map(Related, new.includes))),
    )


class KeyFields:
    """The fields in which a row holds another's primary key: one field, or several for a composite key."""

    def __init__(self, column: Column) -> None:
        self.names = column.fields
        self.column = column.source.table.source.counterpart(column)
        self._parts = list(map(column.source.column, self.names))
        self.of = column_getter(self.column)  # the key that a row holds, or None

    def holding(self, key: Any) -> dict[str, Any]:
        """Return the values with which the fields hold a key. For None, a field that cannot be None is left alone."""
        if key is None:
            return dict.fromkeys([part.names[0] for part in self._parts if part.nullable] or self.names)
        return dict(zip(self.names, key if len(self.names) > 1 else [key], strict=True))

    def __str__(self) -> str:
        return self.column.names[0] if len(self.names) == 1 else f"({', '.join(self.names)})"


class Rel(Related, Generic[T]):
    """The annotation of a relation: `Rel[list["Order"]]` or `Rel[Client | None]`."""

    def __init__(self, via: str | tuple[str, ...] | None = None, through: Any = None) -> None:
        self._via = via
        self._through = through

    def bound(self, owner: Table, name: str) -> "Rel[T]":
        """Return a copy of this relation that belongs to one model. A subclass gets its own."""
        rel: Rel[T] = Rel(self._via, self._through)
        rel._owner, rel._name, rel.annotation = owner, name, self.annotation
        return rel

    _owner: Table
    _name: str
    annotation: Any

    if TYPE_CHECKING:  # to Python it must stay a descriptor that an instance's own value hides

        def __set__(self, instance: object, value: T) -> None: ...

    @overload
    def __get__(self, instance: None, owner: Any) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: Any) -> T: ...
    def __get__(self, instance: object, owner: Any) -> Any:
        if instance is None:
            return self
        name = f"{owner.__name__}.{self._name}"  # a loaded value is in the instance, which Python tries first
        raise NotLoadedError(f"{name} was not loaded. Add .include({name}) to the query.")

    def of(self, alias: Source) -> Related:
        """Return this relation as seen from an alias of its model."""
        return Related(self._include._replace(owner=alias))

    @cached_property
    def many(self) -> bool:
        """Whether the relation holds a list of rows, and not one row."""
        return _parse_annotation(self.annotation)[1]

    @cached_property
    def target(self) -> Table:
        """The table of the related rows."""
        return self._table(_parse_annotation(self.annotation)[0])

    def _table(self, model: Any) -> Table:
        """Return the table of a model that is given by its class or by its name."""
        if model is None:
            raise SchemaError(f"{self._owner.name}.{self._name} needs an annotation such as Rel[list['Order']].")
        return self._owner.others.find(model) if isinstance(model, str) else table_of(model)

    def __str__(self) -> str:
        return f"{self._owner.name}.{self._name}"

    @cached_property
    def _parent(self) -> Source:
        return Source(self._owner, self._owner.name)

    @cached_property
    def _path(self) -> list[tuple[Source, tuple[Column, Column]]]:
        """Each table on the way to the related rows, with the foreign key that leads there and its primary key."""
        parent, target = self._parent, self.target.source
        if self._through is None:
            # To many, the key is the target's. To one it is ours, or theirs if we have none.
            keys = [] if self.many else foreign_keys(parent, target)
            return [
                self._only_key_to(
                    target, self._allowed_by_via(keys) or self._allowed_by_via(foreign_keys(target, parent))
                )
            ]
        link = self._table(self._through).source
        ours = self._allowed_by_via(foreign_keys(link, parent))
        theirs = [key for key in foreign_keys(link, target) if key[0] is not (ours and ours[0][0])]
        return [self._only_key_to(link, ours), self._only_key_to(target, theirs)]

    @cached_property
    def _include(self) -> IncludeClause:  # type: ignore[override]
        joins = tuple(JoinClause(source, outer=False, on=(Compare("==", *key),)) for source, key in self._path)
        return IncludeClause(self._owner.source, self._name, self.many, self._parent, joins)

    @cached_property
    def own_key(self) -> KeyFields | None:
        """The foreign key that the relation follows, if its own model has that field."""
        key = self._path[0][1][0]
        return KeyFields(key) if key.source is self._parent else None

    @cached_property
    def their_key(self) -> KeyFields | None:
        """The foreign key that the relation follows, if the related model has that field."""
        return None if self.own_key or self.link else KeyFields(self._path[0][1][0])

    @cached_property
    def link(self) -> tuple[Table, KeyFields, KeyFields] | None:
        """The link table of a many-to-many relation, and its foreign keys to this side and to the other."""
        if self._through is None:
            return None
        (link, (ours, _)), (_, (theirs, _)) = self._path
        return link.table, KeyFields(ours), KeyFields(theirs)

    def rows_in(self, value: Any) -> list[Any]:
        """List the rows in a value that is given to the relation. Raise QueryError if they are not the target's."""
        if value is None and not self.many:
            return []
        rows = value if self.many else [value]
        if not isinstance(rows, list | tuple) or not all(_is_row_of(self.target, row) for row in rows):
            wanted = f"a list of {self.target.name} rows" if self.many else f"one {self.target.name}, or None"
            raise QueryError(f"{self} takes {wanted}. Build each as {self.target.name}(...).")
        return list(rows)

    def key_for(self, value: Any) -> Any:
        """Return the primary key of the row that is given to the relation, or None."""
        return next((row.pk for row in self.rows_in(value)), None)

    def assignment(self, value: Any) -> dict[str, Any]:
        """Return the fields to update, with their new values, so that the relation holds this row."""
        if not self.own_key or (value is not None and self.key_for(value) is None):
            raise QueryError(f"update() can point a foreign key at a stored row, no more. Assign {self}, and save().")
        refuse_other_tenants_model(value)
        return self.own_key.holding(self.key_for(value))

    def _allowed_by_via(self, keys: list[tuple[Column, Column]]) -> list[tuple[Column, Column]]:
        """Keep the foreign keys that `via` allows."""
        return [key for key in keys if self._via in (None, key[0].names[0], key[0].fields)]

    def _only_key_to(self, source: Source, keys: list[tuple[Column, Column]]) -> tuple[Source, tuple[Column, Column]]:
        """Pair a source with the one foreign key that leads to it. Raise SchemaError for none, or for several."""
        name = str(self)
        if not keys:
            via = f" named {self._via}" if self._via else ""
            raise SchemaError(
                f"{name} finds no foreign key{via} to or from {source.name}. Declare Field(foreign_key=...)."
            )
        if len(keys) > 1:
            choices = " or ".join(
                f"relation(via={child.fields if child.fields[1:] else child.fields[0]!r})" for child, _ in keys
            )
            raise SchemaError(f"{name} could follow several foreign keys. Use {choices}.")
        return source, keys[0]


def relation(*, via: str | tuple[str, ...] | None = None, through: Any = None) -> Any:
    """Declare a relation. `via` picks among foreign keys; `through` names the link model of a many-to-many."""
    return Rel(via, through)


def _parse_annotation(annotation: Any) -> tuple[Any, bool]:
    """Return the model that an annotation names, or its name, and whether the annotation is a list."""
    if isinstance(annotation, str | ForwardRef):
        text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
        names = [name for name in re.findall(r"[\w.]+", text) if not _NOT_A_MODEL.fullmatch(name)]
        return next(iter(names), None), bool(re.search(r"\b([lL]ist|Sequence)\[", text))
    origin = get_origin(annotation)
    if origin is None:
        return (None if annotation in (None, Rel) else annotation), False
    model, many = _parse_annotation(next(arg for arg in get_args(annotation) if arg is not type(None)))
    return model, many or getattr(origin, "__name__", "") in ("list", "Sequence")
