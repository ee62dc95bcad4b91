"""Writes the models as a Python file. Any text from the source is an identifier that we made, or a quoted literal."""

import re
from collections.abc import Collection
from typing import Any

from rlj_om.importer.design import FieldDesign, ForeignKeyDesign, ModelDesign
from rlj_om.importer.relations import RelationDesign
from rlj_om.importer.types import WITH_BLOBS, literal

_WIDTH = 120
_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_STANDARD = {"dt.": "import datetime as dt", "Decimal": "from decimal import Decimal"}

_ANY_VALUE = """\
# For a column that mixes blobs with other values. JSON has no bytes, so a blob is stored as {"hex": "00ff"}.
AnyValue = Annotated[
    int | float | str | bytes,
    BeforeValidator(lambda value: bytes.fromhex(value["hex"]) if isinstance(value, dict) else value),
    PlainSerializer(lambda value: {"hex": value.hex()} if isinstance(value, bytes) else value),
]
"""


def module(
    prefix: str,
    models: list[ModelDesign],
    relations: dict[ModelDesign, list[RelationDesign]],
    unlinked: Collection[ForeignKeyDesign] = (),
) -> str:
    """Return the text of the models' file, with only the imports that it uses.

    The foreign keys in `unlinked` are left out.
    """
    base = f"class Base(JsonModel):\n    class Meta:\n        global_key_prefix = {literal(prefix)}\n"
    base += "        exclusive = True  # remove this if another library is to write these tables too\n"
    body = "\n\n".join([base, *(_model(model, relations.get(model, []), unlinked) for model in models)])
    if any(item.type is WITH_BLOBS for model in models for item in model.fields):
        body = f"{_ANY_VALUE}\n\n{body}"
    # Names inside quoted literals, such as a default's text, need no import.
    used = set(re.findall(r"\b(?:dt\.|\w+)", _STRING.sub("", body)))
    imports = [line for name, line in _STANDARD.items() if name in used]
    for package, names in (("typing", ("Annotated", "Any", "Literal")), ("uuid", ("UUID",))):
        if wanted := [name for name in names if name in used]:
            imports.append(f"from {package} import {', '.join(wanted)}")
    rlj_names = ", ".join(name for name in ("Field", "ForeignKey", "JsonModel", "Rel", "relation") if name in used)
    head = [
        '"""Models written by `rlj import`. They are yours to edit."""',
        "\n".join(imports),
        "from pydantic import BeforeValidator, PlainSerializer" if "AnyValue" in used else "",
        f"from rlj_om import {rlj_names}",
    ]
    return "\n\n".join(filter(None, head)) + f"\n\n\n{body}"


def _model(model: ModelDesign, relations: list[RelationDesign], unlinked: Collection[ForeignKeyDesign]) -> str:
    """Return the class statement for one model."""
    linked = [key for key in model.foreign_keys if key not in unlinked]
    simple = {key.fields[0]: key for key in linked if len(key.fields) == 1}
    fields = [_field(model, item, simple.get(item)) for item in model.fields]
    related = [
        _call(f"{relation.name}: Rel[{relation.annotation}] = relation", _arguments(relation.options))
        for relation in relations
    ]
    settings = [f"model_key_prefix = {literal(model.name)}"]
    if model.table.name.casefold() != model.name.casefold():
        settings.append(f"table_name = {literal(model.table.name)}")
    if len(model.key) > 1:
        settings.append(f"composite_key = {_tuple([item.name for item in model.key])}")
    if composite := [key for key in linked if len(key.fields) > 1]:
        settings += ["foreign_keys = [", *(f"    {_composite_foreign_key(key)}," for key in composite), "]"]
    for name, listed in (("unique_together", model.unique_together), ("indexes", model.indexes)):
        if listed:
            settings.append(f"{name} = [{', '.join(map(_tuple, listed))}]")
    meta = ["class Meta:", *(f"    {line}" for line in settings)]
    blocks = ("".join(f"    {line}\n" for line in lines) for lines in (fields, related, meta) if lines)
    return f"class {model.name}(Base, index=True):\n" + "\n".join(blocks)


def _composite_foreign_key(key: ForeignKeyDesign) -> str:
    """Return the declaration of a foreign key of several fields."""
    options = {"to": key.parent.name} | ({"on_delete": key.on_delete} if key.on_delete else {})
    return f"ForeignKey({', '.join([*map(literal, key.names), *_arguments(options)])})"


def _field(model: ModelDesign, item: FieldDesign, foreign_key: ForeignKeyDesign | None) -> str:
    """Return the declaration of one field, which calls Field() only if it needs more than a default."""
    options = _field_options(model, item, foreign_key)
    annotation = item.type.annotation
    if item.nullable and annotation != "Any":
        annotation += " | None"
    arguments = _arguments(options)
    if item.defaults_to_now:
        arguments.insert(0, "default_factory=lambda: dt.datetime.now(dt.UTC)")
    if not arguments:
        return f"{item.name}: {annotation}"
    if list(options) == ["default"]:
        return f"{item.name}: {annotation} = {literal(options['default'])}"
    return _call(f"{item.name}: {annotation} = Field", arguments)


def _field_options(model: ModelDesign, item: FieldDesign, foreign_key: ForeignKeyDesign | None) -> dict[str, Any]:
    """Return the keyword arguments of a field's Field(), in the order in which they are written."""
    options: dict[str, Any] = {}
    has_default = item.options.keys() & {"default", "auto"} or (item.nullable and not item.defaults_to_now)
    if has_default:
        options["default"] = None  # it comes first, and the field's own default replaces it below
    if model.key == [item]:
        options["primary_key"] = True
    if foreign_key:
        options["foreign_key"] = f"{foreign_key.parent.name}.{foreign_key.parent.key[0].name}"
        if foreign_key.on_delete:
            options["on_delete"] = foreign_key.on_delete
    options |= item.options
    if item.ignores_case:
        options["case_sensitive"] = False
    if item.column and item.column != item.name:
        options["column"] = item.column
    return options


def _arguments(options: dict[str, Any]) -> list[str]:
    """Return the source of each option as a keyword argument."""
    return [
        f"{name}={_tuple(value) if isinstance(value, tuple) else literal(value)}" for name, value in options.items()
    ]


def _tuple(names: Collection[str]) -> str:
    return f"({', '.join(map(literal, names))})"


def _call(start: str, arguments: list[str]) -> str:
    """Return a call in a class's body: on one line if it fits, and otherwise with a line for each argument."""
    line = f"{start}({', '.join(arguments)})"
    if len(line) + 4 <= _WIDTH:
        return line
    return f"{start}(\n" + "".join(f"        {argument},\n" for argument in arguments) + "    )"
