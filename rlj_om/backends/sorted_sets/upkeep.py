"""Keeps a table's sorted-set indexes, and its rollups, in step with its rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from rlj_om.backends.commands import FOUR, THREE, Commands, Move, Steps
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.entries import members, members_of, tokens_of
from rlj_om.schema.records.record import Index, members_read, read_or_none, tokenizer, value_reader


class SortedSets:
    """A member is a token, NUL and a row's key. A `prefix` is how the keys of a shard start."""

    def __init__(self, names: Mapping[Index, str], proven: Collection[Index]) -> None:
        self._sets = [(index, name, tokens_of(index)) for index, name in names.items()]
        self._rollups = {name for index, name in names.items() if index.form == "rollup"}
        self._proven = [(index, names[index], tokens_of(index)) for index in proven]  # intervals that never overlap
        self._by_shard: dict[str, list[Any]] = {}

    def entries(self, key: str, doc: Doc) -> list[tuple[str, str]]:
        """The sorted sets that a row belongs in, and its members in them."""
        return [(name, member) for _, name, tokens in self._sets for member in members(tokens, key, doc.data)]

    def members(self, rows: Mapping[str, Doc], sets: Collection[str]) -> Iterator[tuple[str, list[str]]]:
        """As `entries`, for many rows: each of these sorted sets, and their members in it."""
        row_keys, values = list(rows), [doc.data for doc in rows.values()]
        return ((name, members_of(index, row_keys, values)) for index, name, _ in self._sets if name in sets)

    def add(self, prefix: str, commands: Commands, name: str, member: str) -> None:
        self.add_all(prefix, commands, name, [member])

    def _commands(self, prefix: str, name: str) -> tuple[tuple[str, str], tuple[str, str]]:
        """The heads of those that add to a sorted set, and that remove from it."""
        add, remove = ("TALLY", "UNTALLY") if name in self._rollups else ("ZADD", "ZREM")
        return (add, prefix + name), (remove, prefix + name)

    def add_all(self, prefix: str, commands: Commands, name: str, members: Sequence[str]) -> None:
        """Puts members into a sorted set, and the new ones into a rollup's totals. Doing it twice is harmless."""
        words = commands.add(*self._commands(prefix, name)[0])
        words += members if name in self._rollups else chain.from_iterable(zip(repeat(b"0"), members))

    def take_added(self, prefix: str, commands: Commands) -> Iterator[tuple[str, list[Any]]]:
        """Undoes `add_all`: each sorted set, and the members that the commands would have put into it."""
        for _, name, _ in self._sets:
            if words := commands.merged.pop(self._commands(prefix, name)[0], None):
                yield name, words if name in self._rollups else words[1::2]

    def remove(self, prefix: str, commands: Commands, name: str, member: str) -> None:
        commands.add(*self._commands(prefix, name)[1]).append(member)

    def _in_shard(self, prefix: str) -> list[Any]:
        """For each set: the members that its tokens are made from, those tokens, its commands, and whether it is plain.

        An interval's entry is always made anew, since clearing its span removes it.
        """
        described = self._by_shard[prefix] = [
            (i.form != "interval" and members_read(i.paths), tokens, *self._commands(prefix, n), n not in self._rollups)
            for i, n, tokens in self._sets
        ]
        return described

    def move(self, prefix: str, rows: Sequence[Move], steps: Steps) -> Steps:
        """`steps`, with the commands that move these rows' entries."""
        sets = self._by_shard.get(prefix) or self._in_shard(prefix)
        if self._proven:
            self._clear_spans(prefix, rows, steps)
        for key, old, new, changed in rows:
            data, ending = new.data if new else {}, "\0" + key
            for sources, tokens, add, remove, scored in sets:
                if changed is None or not old:
                    after = tokens(data) if new else ()
                elif new and sources and changed.isdisjoint(sources):
                    continue
                else:
                    before, after = read_or_none(tokens, old.data), tokens(data) if new else ()
                    if sources and before == after:
                        continue
                    for token in before or ():
                        steps += (THREE, remove, (token + ending,))
                for token in after:
                    steps += (FOUR, add, (b"0", token + ending)) if scored else (THREE, add, (token + ending,))
        return steps

    def _clear_spans(self, prefix: str, rows: Sequence[Move], steps: Steps) -> None:
        """An entry that a vanished row left inside an interval would hide it from `Store.intervals_containing`."""
        for index, name, tokens in self._proven:
            for data in (new.data for _, _, new, _ in rows if new and tokens(new.data)):
                start, end = (tokenizer(path)(value_reader(path)(data)) for path in index.paths)
                steps += (FOUR, ("ZREMRANGEBYLEX", prefix + name, f"[{start}"), (f"({end}\1",))
