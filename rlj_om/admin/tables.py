"""What the admin knows about a model: its fields, how its rows are named in links, and its relatives."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote, unquote

import rlj_om
from rlj_om import Condition, Expr, ForeignKeyDescription, col, describe
from rlj_om.admin.values import FieldText

_EMPTY_KEY = "%"  # no quoted text is this, and a link with an empty key would lead nowhere
_LONGEST_LABEL = 60


class AdminTable:
    """A model, with the text form of each of its fields."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.name: str = model.__name__
        self.description = describe(model)
        self.fields = {name: FieldText(model, field) for name, field in self.description.fields.items()}
        self.shown = [field for field in self.fields.values() if not field.description.secret]
        self.key_fields = [self.fields[name] for name in self.description.primary_key]
        self.children: list[tuple[AdminTable, ForeignKeyDescription]] = []

    def column(self, name: str) -> Expr:
        """Return the expression for a field in a query."""
        return col(getattr(self.model, name))

    def key_text(self, values: Sequence[Any]) -> str:
        """Return the text that names a row in a link, from the values of its key's fields."""
        parts = (quote(field.format(value), safe="") for field, value in zip(self.key_fields, values, strict=True))
        return ",".join(parts) or _EMPTY_KEY

    def key_values(self, row: Any) -> tuple[Any, ...]:
        """Return the values of a row's key fields."""
        return tuple(getattr(row, field.name) for field in self.key_fields)

    async def rows_named(self, key_texts: Iterable[str]) -> list[Any]:
        """Read the rows that these texts name, leaving out any that name none."""
        keys = []
        for text in dict.fromkeys(key_texts):
            parts = [""] if text == _EMPTY_KEY else map(unquote, text.split(","))
            try:
                values = tuple(field.parse(part) for field, part in zip(self.key_fields, parts, strict=True))
            except ValueError:
                continue
            keys.append(values if len(values) > 1 else values[0])
        return [row for row in await self.model.aget_many(keys) if row is not None]

    def title(self, row: Any) -> str:
        """Return a row's model and key, as in "Order 7"."""
        return f"{self.name} {', '.join(field.format(getattr(row, field.name)) for field in self.key_fields)}"

    def label(self, row: Any) -> str:
        """Return a row's title with its first text, by which a person may know it."""
        texts = (getattr(row, field.name) for field in self.shown if field.is_text and field not in self.key_fields)
        text = next(filter(None, texts), "")
        return (f"{self.title(row)}: {text}" if text else self.title(row))[:_LONGEST_LABEL]

    def version(self, row: Any) -> str:
        """Return a digest of what a form shows of a row. Secrets are left out, since it could be used to guess them."""
        texts = [(value is None, field.format(value)) for field in self.shown for value in [getattr(row, field.name)]]
        return hashlib.sha256(json.dumps(texts).encode()).hexdigest()

    def refers_to(self, foreign_key: ForeignKeyDescription, parent_keys: Iterable[tuple[Any, ...]]) -> list[Condition]:
        """Return conditions that each field of a foreign key is among the values that those keys have for it."""
        values_by_field = zip(foreign_key.fields, zip(*parent_keys, strict=True), strict=True)
        return [self.column(name).in_(set(values)) for name, values in values_by_field]


def related_tables(models: Sequence[Any]) -> dict[Any, AdminTable]:
    """Return a table for each of these models, and for each other model that their deletes can reach."""
    tables = {model: AdminTable(model) for model in models}
    foreign_keys = [(model, key) for model in dict.fromkeys([*models, *rlj_om.all_models()]) for key in _keys(model)]
    waiting = list(tables.values())
    while waiting:
        parent = waiting.pop()
        for model, key in foreign_keys:
            if key.parent is parent.model:
                if model not in tables:
                    tables[model] = AdminTable(model)
                    waiting.append(tables[model])
                parent.children.append((tables[model], key))
    return tables


def _keys(model: Any) -> Sequence[ForeignKeyDescription]:
    """Return a model's foreign keys. One that is declared wrongly has no table, and so none."""
    try:
        return describe(model).foreign_keys
    except rlj_om.SchemaError:
        return ()
