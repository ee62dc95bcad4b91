"""Makes Python names from SQL's names, which may be any text."""

import keyword
import re
import unicodedata
from collections.abc import Iterable
from itertools import chain, count

import rlj_om

# What the written file uses, in a class's body or beside the classes, and what an annotation in quotes may hold.
_IN_USE = {"Any", "Base", "Decimal", "Field", "JsonModel", "Literal", "Meta", "Config", "Rel", "UUID", "dt", "relation"}
_IN_USE |= {"bool", "bytes", "float", "int", "list", "str", "List", "Optional", "Sequence", "Union"}
_IN_USE |= {"Annotated", "AnyValue", "BeforeValidator", "PlainSerializer"}


class NameAllocator:
    """Gives out the names of one namespace, each once, even in another letter case.

    The namespace is one model's fields if `of_fields` is true, and otherwise the file's classes.
    """

    def __init__(self, of_fields: bool) -> None:
        self.of_fields = of_fields
        self.taken: set[str] = set()

    def is_free(self, name: str) -> bool:
        """Say whether a name is neither given out already nor needed by Python or the written file."""
        hides_model_attribute = self.of_fields and (
            name == "pk" or name.startswith("model_") or hasattr(rlj_om.JsonModel, name)
        )
        return not (
            hides_model_attribute or keyword.iskeyword(name) or name in _IN_USE or name.casefold() in self.taken
        )

    def take(self, *choices: str) -> str:
        """Reserve and return the first choice that is free, or else the last with a number."""
        last = choices[-1]
        # pydantic reserves every name that starts with `model_`, so no number would free one.
        stem = f"the_{last}" if last.startswith("model_") else last.rstrip("_")
        numbered = (f"{stem}{number}" for number in count(2))
        name = next(filter(self.is_free, chain(choices, [stem], numbered)))
        self.taken.add(name.casefold())
        return name

    def take_for_all(self, given: Iterable[str]) -> dict[str, str]:
        """Return a Python name for each SQL name. Those that need no change go first, so that they keep theirs."""
        spell = identifier if self.of_fields else class_name
        ordered = sorted(given, key=lambda name: spell(name) != name)
        return {name: self.take(spell(name), spell(name) + ("_" if self.of_fields else "Row")) for name in ordered}


def _words(name: str) -> list[str]:
    """Split a name at underscores and at whatever an identifier cannot hold."""
    normal = unicodedata.normalize("NFKC", name)  # as Python reads an identifier
    return "".join(letter if letter != "_" and f"a{letter}".isidentifier() else " " for letter in normal).split()


def identifier(name: str) -> str:
    """Return a valid field name: `Unit_Price` for "Unit Price"."""
    joined = "_".join(_words(name))
    return joined if joined.isidentifier() else f"column_{joined}".rstrip("_")


def class_name(name: str) -> str:
    """Return a valid class name: `OrderDetails` for "order details"."""
    joined = unicodedata.normalize("NFKC", "".join(word[0].upper() + word[1:] for word in _words(name)))
    return joined if joined.isidentifier() else f"Table{joined}"


def snake(name: str) -> str:
    """Return a name in snake case: `invoice_line` for InvoiceLine."""
    return identifier(re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower())


def plural(name: str) -> str:
    """Return the English plural of a name, unless it seems to be plural already or does not end in a to z."""
    if re.search(r"[^s]s$|[^a-z]$", name):
        return name
    if re.search(r"[^aeiou]y$", name):
        return f"{name[:-1]}ies"
    return name + ("es" if name.endswith(("s", "x", "ch", "sh")) else "s")
