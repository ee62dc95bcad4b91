"""Saves what a form sends, through the model, and puts each error beside its field."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pydantic
from starlette_admin.exceptions import FormValidationError

import rlj_om
from rlj_om.admin.tables import AdminTable
from rlj_om.admin.values import FieldText, as_browser_sends

WHOLE_ROW = "_row"  # in place of a field's name, for an error that is shown above the form
_CONFLICT = "Conflict: someone else has changed this row since you opened it. Nothing was saved."
_LEFT_OUT: Any = object()

Texts = Mapping[str, str | None]  # by field; None if the form did not send the field


def initial_text(field: FieldText) -> str:
    """Return what the form for a new row starts with: the field's default, if that is fixed and may be shown."""
    has_fixed_default = not field.info.is_required() and field.info.default_factory is None
    if has_fixed_default and not field.description.secret and field.survives_editing(field.info.default):
        return field.format(field.info.default)
    return ""


async def create_row(table: AdminTable, texts: Texts) -> Any:
    """Insert the row that a form describes, or raise FormValidationError."""
    values = {name: table.fields[name].for_constructor(value) for name, value in _parsed(table, texts, None).items()}
    with _errors_beside_fields(table, texts):
        return await table.model.acreate(**values)


async def edit_row(table: AdminTable, row: Any, texts: Texts, version: str) -> Any:
    """Save the fields that the user has changed, or raise FormValidationError.

    `version` is that of the row as the form showed it. A write after `row` was read is caught by `save` itself.
    """
    if version != table.version(row):
        raise FormValidationError({WHOLE_ROW: _CONFLICT, **_stored_differences(table, row, texts)})
    values = _parsed(table, texts, row)
    with _errors_beside_fields(table, texts):
        return await row.model_copy(update=values).asave() if values else row


def _is_unchanged(field: FieldText, row: Any, text: str) -> bool:
    shown = "" if field.description.secret else field.format(getattr(row, field.name))
    return as_browser_sends(text) == as_browser_sends(shown)


def _stored_differences(table: AdminTable, row: Any, texts: Texts) -> dict[str | int, str]:
    """Say what is stored now in each field where the form has something else."""
    return {
        field.name: f"The stored value is now: {field.format(getattr(row, field.name)) or '(empty)'}"
        for field in table.shown
        if (text := texts.get(field.name)) is not None and not _is_unchanged(field, row, text)
    }


def _parsed(table: AdminTable, texts: Texts, row: Any) -> dict[str, Any]:
    """Return the values to write. `row` is the stored one, or None for a new one."""
    values: dict[str, Any] = {}
    errors: dict[str | int, str] = {}
    for name, text in texts.items():
        field = table.fields[name]
        try:
            value = _new_value(field, text or "") if row is None else _edited_value(field, row, text)
        except ValueError as error:
            errors[name] = str(error)
            continue
        if value is not _LEFT_OUT:
            values[name] = value
    if errors:
        raise FormValidationError(errors)
    return values


def _new_value(field: FieldText, text: str) -> Any:
    if text == initial_text(field) and not field.info.is_required():
        return _LEFT_OUT
    if not text and field.info.is_required() and not field.description.nullable:
        raise ValueError("This field is required.")
    return _value(field, text)


def _edited_value(field: FieldText, row: Any, text: str | None) -> Any:
    if text is None or _is_unchanged(field, row, text):
        return _LEFT_OUT
    if not field.description.secret and not field.survives_editing(getattr(row, field.name)):
        raise ValueError(
            "This value has parts that the form cannot show, such as secrets, so it cannot be edited here."
        )
    return _value(field, text)


def _value(field: FieldText, text: str) -> Any:
    if not text and field.description.nullable:
        return None
    if not text and not (field.is_text or field.is_bytes):
        raise ValueError("This field is required.")
    return field.parse(text.replace("\r\n", "\n"))


@contextmanager
def _errors_beside_fields(table: AdminTable, texts: Texts) -> Iterator[None]:
    """Turn a write that the model, a hook or a constraint refuses into a FormValidationError."""
    try:
        yield
    except (ValueError, rlj_om.IntegrityError, rlj_om.ConflictError, rlj_om.QueryError) as error:
        messages: dict[str | int, list[str]] = {}
        for name, message in _problems(table, error):
            is_in_form = name in texts
            messages.setdefault(name if is_in_form else WHOLE_ROW, []).append(
                message if is_in_form or name == WHOLE_ROW else f"{name}: {message}"
            )
        raise FormValidationError({name: " ".join(found) for name, found in messages.items()}) from None


def _problems(table: AdminTable, error: Exception) -> Iterator[tuple[str, str]]:
    """Yield each field that an error blames, with a message."""
    if isinstance(error, pydantic.ValidationError):
        by_alias = {field.info.alias: name for name, field in table.fields.items()}
        for problem in error.errors():
            outer, *inner = map(str, problem["loc"] or [WHOLE_ROW])
            message = problem["msg"].removeprefix("Value error, ")
            yield by_alias.get(outer, outer), f"{'.'.join(inner)}: {message}" if inner else message
    elif isinstance(error, rlj_om.ConflictError):
        yield WHOLE_ROW, _CONFLICT
    elif isinstance(error, rlj_om.IntegrityError):
        names = error.fields if error.model is table.model else ()
        for name in names or [WHOLE_ROW]:
            yield name, _broken_constraint(error)
    else:
        yield WHOLE_ROW, str(error)


def _broken_constraint(error: rlj_om.IntegrityError) -> str:
    """Word a constraint's refusal without the values that the library's message has, since one may be a secret."""
    name, fields = getattr(error.model, "__name__", "row"), " and ".join(error.fields) or "key"
    if isinstance(error, rlj_om.UniqueError):
        return f"Another {name} has this {fields}."
    if isinstance(error, rlj_om.ForeignKeyError):
        return f"This {fields} names no row, or one that will expire."
    return f"This {fields} clashes with another {name}."
