"""Holds a table's new index entries back, so that each sorted set gets them in long sorted runs.

In a large set, an entry costs the server several times as much in a random place as beside the one before it.
"""

from collections.abc import Iterator

from rlj_om.backends.commands import Commands, chunks
from rlj_om.backends.store import Shard, Store

_LONGEST_RUN = 100_000  # members that are sorted in one call, which no other thread can interrupt
_MOST_BYTES = 32 * 2**20  # of all that is held
_OVERHEAD = 60  # bytes that Python adds to a member
_MEMBERS_PER_SCRIPT = 600


class _HeldMembers:
    """The members that are held back for one sorted set.

    One run fills as the one before it is given out, so the server's work stays spread evenly.
    """

    def __init__(self, room: int) -> None:
        self.room = room
        self.size = 0
        self.filling: list[str] = []
        self.sorted: list[str] = []

    def exchange(self, members: list[str]) -> list[str]:
        """Take new members in, and return up to as many from the runs that are already sorted."""
        self.filling += sorted(members)
        self.size += sum(map(len, members)) + _OVERHEAD * len(members)
        if self.size > self.room or len(self.filling) > _LONGEST_RUN:
            self.end_run()
        due = self.sorted[-len(members) :]
        del self.sorted[-len(members) :]
        return due

    def end_run(self) -> None:
        """Sort the run that is being filled, so that it can be given out."""
        self.sorted += sorted(self.filling)
        self.filling, self.size = [], 0


class Presorter:
    """Reorders a table's new index entries. Nothing may use the table until `remaining_commands` has been applied."""

    def __init__(self, store: Store) -> None:
        self.sets = store.sets
        places = [(shard, name) for shard in store.shards for name in store.sorted_sets()]
        self.runs = {place: _HeldMembers(_MOST_BYTES // len(places)) for place in places}

    def exchange(self, shard: Shard, commands: Commands) -> None:
        """Take the new entries out of the commands, and put in up to as many sorted ones."""
        for name, members in self.sets.take_added(shard.prefix, commands):
            self.sets.add_all(shard.prefix, commands, name, self.runs[shard, name].exchange(members))

    def remaining_commands(self) -> Iterator[tuple[Shard, Commands]]:
        """Yield the commands that add all the entries which are still held back."""
        while self.runs:
            (shard, name), runs = self.runs.popitem()
            runs.end_run()
            for members in chunks(runs.sorted, _MEMBERS_PER_SCRIPT):
                self.sets.add_all(shard.prefix, commands := Commands(), name, members)
                yield shard, commands
