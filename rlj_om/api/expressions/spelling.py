"""Refuses an option whose name nothing reads, which would otherwise leave a constraint off in silence."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from rlj_om.errors import SchemaError


def refuse_unknown(given: Iterable[str], known: Collection[str], complaint: str, advice: str) -> None:
    """Raise SchemaError for the first name that is not known, with the nearest known one or else the advice."""
    for name in given:
        if name not in known:
            nearest = get_close_matches(name, known, 1)
            raise SchemaError(f"{complaint} {name!r}. " + (f"Did you mean {nearest[0]!r}?" if nearest else advice))
