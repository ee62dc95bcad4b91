"""Collects the Redis commands of one write, in the form that the write scripts take."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlj_om.schema.records.document import Doc

CommandArguments = list[str | bytes]  # never numbers; see wire.effects.Texts
# A DocChange, and the names of the members that differ. Those are None unless its old row is in the indexes.
RowChange = tuple[str, Doc | None, Doc | None, set[str] | None]

KEYS_IN_A_PART = 1000
_MAX_ARGUMENTS = 600  # in one command: within Lua's unpack(), and a whole number of pairs and triples
LENGTHS = [b"%d" % length for length in range(_MAX_ARGUMENTS + 8)]  # encoded once
_REMOVING = {"DEL", "HDEL", "ZREM", "ZREMRANGEBYLEX", "UNTALLY", "UNPOST"}


class DocChange(NamedTuple):
    """One row's change. `old` is None for an insert, and `new` is None for a deletion."""

    key: str
    old: Doc | None
    new: Doc | None


class Commands:
    """The commands of one write. Those for one key are merged, and removals go first."""

    def __init__(self) -> None:
        self.merged: defaultdict[Any, CommandArguments] = defaultdict(list)

    def add(self, *head: str) -> CommandArguments:
        """Return the list of arguments for the command that begins with `head`, for the caller to extend.

        While that list is empty, the command is left out.
        """
        return self.merged[head]

    def flat(self) -> CommandArguments:
        """Return all the commands as one list, each after its length, as the write script takes them."""
        removals: CommandArguments = []
        others: CommandArguments = []
        for head, arguments in self.merged.items():
            # `head` is a command's name and key. A command with too many arguments is split into several.
            flat = removals if head[0] in _REMOVING else others
            count = len(arguments)
            if 0 < count <= _MAX_ARGUMENTS:
                flat.append(LENGTHS[len(head) + count])
                flat += head
                flat += arguments
            else:
                for chunk in chunks(arguments, _MAX_ARGUMENTS):
                    flat += (LENGTHS[len(head) + len(chunk)], *head, *chunk)
        removals += others
        return removals


def chunks(items: Sequence[Any], size: int = KEYS_IN_A_PART) -> list[Sequence[Any]]:
    """Split a sequence into pieces of at most `size` items."""
    return [items[start : start + size] for start in range(0, len(items), size)]
