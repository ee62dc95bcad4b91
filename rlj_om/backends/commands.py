"""The changes of one write, and the commands that make them."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from rlj_om.schema.records.document import Doc

CommandArguments = list[str | bytes]  # never numbers; see wire.effects.Texts
# Commands that are yet to be merged, each as three items: its length, its name and key, and its other arguments.
# Chained together, they are as a script takes them.
Steps = list[Sequence[Any]]
Move = tuple[str, Doc | None, Doc | None, set[str] | None]  # a Change; if its old row is indexed, what differs

KEYS_IN_A_PART = 1000
_ARGUMENTS = 600  # in one command: within Lua's unpack(), and a whole number of pairs and triples
LENGTHS = [b"%d" % length for length in range(_ARGUMENTS + 8)]
TWO, THREE, FOUR = ((length,) for length in LENGTHS[2:5])
_REMOVING = {"DEL", "HDEL", "ZREM", "ZREMRANGEBYLEX", "UNTALLY"}


class Change(NamedTuple):
    key: str
    old: Doc | None
    new: Doc | None


class Commands:
    """The commands of one write. Those for one key are merged, and removals go first."""

    def __init__(self) -> None:
        self.merged: defaultdict[Any, CommandArguments] = defaultdict(list)

    def add(self, *head: str) -> CommandArguments:
        """The list of a command's further arguments. While that is empty, the command is left out."""
        return self.merged[head]

    def merge(self, steps: Steps) -> None:
        deque(map(list.extend, map(self.merged.__getitem__, steps[1::3]), steps[2::3]), 0)  # the loop runs in C

    def flat(self) -> CommandArguments:
        """As the write script takes them: each after its length."""
        removals: CommandArguments = []
        others: CommandArguments = []
        for head, arguments in self.merged.items():
            flat = removals if head[0] in _REMOVING else others
            if 0 < (count := len(arguments)) <= _ARGUMENTS:
                flat.append(LENGTHS[len(head) + count])
                flat += head
                flat += arguments
            else:
                flat += chain.from_iterable(steps_of(head, arguments))
        removals += others
        return removals


def steps_of(head: tuple[str, ...], arguments: Sequence[Any]) -> Steps:
    """As many commands as these arguments need, which may be none."""
    return [item for some in chunks(arguments, _ARGUMENTS) for item in ((LENGTHS[len(head) + len(some)],), head, some)]


def chunks(items: Sequence[Any], size: int = KEYS_IN_A_PART) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
