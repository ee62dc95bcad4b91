"""The fields of a cached table's rows that are parsed once for all callers, and the models that are made of them."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import msgspec

from rlj_om.backends.store import Store
from rlj_om.compat import core_schemas, pydantic_classes
from rlj_om.expr.compile import CodeBuilder
from rlj_om.schema.records.document import join_page
from rlj_om.schema.tables.table import Table
from rlj_om.schema.values import kinds

_document, _is_whole_model = attrgetter("rlj_document"), attrgetter("rlj_is_whole_model")


class SharedRow(msgspec.Struct, gc=False):
    """A row's document. Each table has a subclass, which adds the values of its shareable fields."""

    rlj_document: bytes
    rlj_is_whole_model: bool  # a model of the row holds just these values, and the document gave every one


def shareable_fields(store: Store, table: Table) -> set[str]:
    """Name the fields whose values can be parsed once for all callers, since nobody can change them."""
    names = core_schemas.immutable_fields(table.completed) & table.codec.types.keys()
    names = {name for name in names if table.codec.types[name].kind is not kinds.ANY and name.isidentifier()}
    return names if names >= set(table.key.names) and store.reads_as_indexed(table) else set()


def _shares_whole_models(store: Store, table: Table) -> bool:
    """Tell whether a model is no more than the values of its shareable fields."""
    return shareable_fields(store, table) == table.completed.model_fields.keys() and table.codec.only_converts_types


class SharedRows:
    """Parses one table's documents into shared rows."""

    def __init__(self, store: Store, table: Table) -> None:
        self.names = sorted(shareable_fields(store, table))
        self._are_whole_models = _shares_whole_models(store, table)
        self._parse = store.loader(table) if self._are_whole_models else store.projector(table, set(self.names))
        self._row = msgspec.defstruct("SharedRow", self.names, bases=(SharedRow,), gc=False)

    def parse(self, documents: list[bytes]) -> list[Any]:
        """Return a shared row for each document."""
        if not documents:
            return []
        parsed, count = self._parse(join_page(documents)), len(self.names)
        are_whole = [self._are_whole_models and len(row.model_fields_set) == count for row in parsed]
        return list(map(self._row, documents, are_whole, *(map(attrgetter(name), parsed) for name in self.names)))


def documents_of(rows: list[Any]) -> list[bytes]:
    """Return the document of each shared row."""
    return list(map(_document, rows))


def model_copier(store: Store, table: Table) -> Callable[[list[Any]], list[Any] | None] | None:
    """Return a function that makes models from shared rows with no parsing, if the table's models can be made so.

    The function returns None for rows of which one is not a whole model.
    """
    if not _shares_whole_models(store, table):
        return None
    model, codec, birth = table.completed, table.codec, store.identity
    code = CodeBuilder({})
    items = ", ".join(f"{name!r}: r.{name}" for name in model.model_fields)
    values_of = code.function("rs", f"return [{{{items}}} for r in rs]")(())

    def copy_values(rows: list[Any]) -> list[Any] | None:
        """Build models from the rows' parsed values, or return None if some row does not hold all of its model's."""
        if len(rows) == 1 and rows[0].rlj_is_whole_model:
            made = pydantic_classes.model_with_values(model, values_of(rows)[0])
            codec.remember(made, rows[0].rlj_document, birth)
            return [made]
        if not all(map(_is_whole_model, rows)):
            return None
        models = pydantic_classes.models_with_values(model, values_of(rows))
        codec.remember_each(models, map(_document, rows), birth)
        return models

    return copy_values
