"""Tells whether saving a row involves an overridden `save` or `asave`. overrides.py calls those."""

from typing import Any

from rlj_om.api.writes import saving

_OWN_MODULE = "rlj_om.api.models.model"


def overrides(model: type, method: str) -> bool:
    """Say whether the class, or a base of the user's, has its own version of the method. A field is none."""
    for base in model.__mro__:
        if method in base.__dict__:
            return base.__module__ != _OWN_MODULE and method not in getattr(model, "model_fields", ())
    return False


def has_override(model: type) -> bool:
    """Say whether the model overrides `save` or `asave`."""
    return overrides(model, "save") or overrides(model, "asave")


def inserts_related_with_override(row: Any) -> bool:
    """Say whether saving the row inserts a related one whose model has an override."""
    if row.__relations__.keys().isdisjoint(row.__dict__):
        return False
    return any(map(has_override, set(map(type, saving.RelatedRows(row).new_rows))))


def needs_blocking_override(row: Any) -> bool:
    """Say whether a blocking save of the row has an override to call, its own or a related row's."""
    return overrides(type(row), "save") or (hasattr(type(row), "__relations__") and inserts_related_with_override(row))


def given_options(**options: Any) -> dict[str, Any]:
    """Return the options that differ from their defaults. An override need not take the others."""
    return {name: value for name, value in options.items() if value is not None and value is not False}
