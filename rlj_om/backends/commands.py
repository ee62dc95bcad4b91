"""The changes of one write, and the commands that make them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rlj_om.schema.document import Doc

Words = list[str | bytes]  # never numbers; see wire.effects.Texts

KEYS_IN_A_PART = 1000
_ARGUMENTS = 600  # in one command: within Lua's unpack(), and a whole number of pairs and triples
LENGTHS = [b"%d" % length for length in range(_ARGUMENTS + 8)]


class Change(NamedTuple):
    key: str
    old: Doc | None
    new: Doc | None


class Commands:
    """The commands of one write. Those for one key are merged, and removals go first."""

    def __init__(self) -> None:
        self.removals: dict[tuple[str, ...], Words] = {}
        self.additions: dict[tuple[str, ...], Words] = {}

    def remove(self, *command: str) -> Words:
        return self.removals.setdefault(command, [])

    def add(self, *command: str) -> Words:
        return self.additions.setdefault(command, [])

    def flat(self) -> Words:
        """As the write script takes them: each after its length."""
        flat: Words = []
        for merged in (self.removals, self.additions):
            for head, arguments in merged.items():
                for chunk in chunks(arguments, _ARGUMENTS) if len(arguments) > _ARGUMENTS else (arguments,):
                    if chunk:
                        flat.append(LENGTHS[len(head) + len(chunk)])
                        flat += head
                        flat += chunk
        return flat


def chunks(items: Sequence[Any], size: int = KEYS_IN_A_PART) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
