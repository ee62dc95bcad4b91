"""The changes of one write, and the commands that make them."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import chain, repeat
from operator import getitem, itemgetter
from typing import Any, NamedTuple

from rlj_om.schema.document import Doc

Words = list[str | bytes]  # never numbers; see wire.effects.Texts
# Commands that are yet to be merged, each as three items: its length, its name and key, and its other arguments.
# Chained together, they are as a script takes them.
Steps = list[Sequence[Any]]
Move = tuple[str, Doc | None, Doc | None, set[str] | None]  # a Change; if its old row is indexed, what differs

KEYS_IN_A_PART = 1000
_ARGUMENTS = 600  # in one command: within Lua's unpack(), and a whole number of pairs and triples
LENGTHS = [b"%d" % length for length in range(_ARGUMENTS + 8)]
TWO, THREE, FOUR = ((length,) for length in LENGTHS[2:5])
_REMOVING = ("DEL", "HDEL", "ZREM", "ZREMRANGEBYLEX", "UNTALLY")
_NAME = itemgetter(0)


class Change(NamedTuple):
    key: str
    old: Doc | None
    new: Doc | None


class Commands:
    """The commands of one write. Those for one key are merged, and removals go first."""

    def __init__(self) -> None:
        self.removals: defaultdict[Any, Words] = defaultdict(list)
        self.additions: defaultdict[Any, Words] = defaultdict(list)

    def remove(self, *command: str) -> Words:
        return self.removals[command]

    def add(self, *command: str) -> Words:
        return self.additions[command]

    def merge(self, steps: Steps) -> None:
        """Its loops run in C."""
        heads, removals = steps[1::3], dict.fromkeys(_REMOVING, self.removals)
        sides = map(removals.get, map(_NAME, heads), repeat(self.additions))
        deque(map(list.extend, map(getitem, sides, heads), steps[2::3]), 0)

    def flat(self) -> Words:
        """As the write script takes them: each after its length."""
        flat: Words = []
        for merged in (self.removals, self.additions):
            for head, arguments in merged.items():
                if len(arguments) > _ARGUMENTS:
                    flat += chain.from_iterable(steps_of(head, arguments))
                elif arguments:
                    flat.append(LENGTHS[len(head) + len(arguments)])
                    flat += head
                    flat += arguments
        return flat


def steps_of(head: tuple[str, ...], arguments: Sequence[Any]) -> Steps:
    """As many commands as these arguments need, which may be none."""
    return [item for some in chunks(arguments, _ARGUMENTS) for item in ((LENGTHS[len(head) + len(some)],), head, some)]


def chunks(items: Sequence[Any], size: int = KEYS_IN_A_PART) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
