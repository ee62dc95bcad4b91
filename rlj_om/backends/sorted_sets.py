"""Keeps a table's sorted-set indexes, and its rollups, in step with its rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from rlj_om.backends.commands import Change, Commands
from rlj_om.schema import document
from rlj_om.schema.document import Doc
from rlj_om.schema.entries import members_of, tokens_of
from rlj_om.schema.record import Index, leniently, members_read, reader, tokenizer


class SortedSets:
    """A member is a token, NUL and a row's key. A `prefix` is how the keys of a shard start."""

    def __init__(self, names: Mapping[Index, str], proven: Collection[Index]) -> None:
        self._sets = [(index, name, tokens_of(index)) for index, name in names.items()]
        self._sources = [members_read(index.paths) for index in names]
        self._rollups = {name for index, name in names.items() if index.form == "rollup"}
        self._proven = proven  # the interval indexes in which no two rows overlap

    def entries(self, key: str, doc: Doc) -> list[tuple[str, str]]:
        """The sorted sets that a row belongs in, and its members in them."""
        return [(name, f"{t}\0{key}") for _, name, tokens in self._sets for t in leniently(tokens, doc.data) or ()]

    def members(self, rows: Mapping[str, Doc], sets: Collection[str]) -> Iterator[tuple[str, list[str]]]:
        """As `entries`, for many rows: each of these sorted sets, and their members in it."""
        row_keys, values = list(rows), [doc.data for doc in rows.values()]
        return ((name, members_of(index, row_keys, values)) for index, name, _ in self._sets if name in sets)

    def add(self, prefix: str, commands: Commands, name: str, member: str) -> None:
        self.add_all(prefix, commands, name, [member])

    def add_all(self, prefix: str, commands: Commands, name: str, members: Sequence[str]) -> None:
        """Puts members into a sorted set, and the new ones into a rollup's totals. Doing it twice is harmless."""
        if name in self._rollups:
            commands.add("TALLY", prefix + name).extend(members)
        else:
            commands.add("ZADD", prefix + name).extend(chain.from_iterable(zip(repeat(b"0"), members)))

    def take_added(self, prefix: str, commands: Commands) -> Iterator[tuple[str, list[Any]]]:
        """Undoes `add_all`: each sorted set, and the members that the commands would have put into it."""
        for _, name, _ in self._sets:
            is_rollup = name in self._rollups
            if words := commands.additions.pop(("TALLY" if is_rollup else "ZADD", prefix + name), None):
                yield name, words if is_rollup else words[1::2]

    def remove(self, prefix: str, commands: Commands, name: str, member: str) -> None:
        commands.remove("UNTALLY" if name in self._rollups else "ZREM", prefix + name).append(member)

    def write(self, prefix: str, changes: list[Change], commands: Commands) -> None:
        """Adds the commands that move these rows' entries. An old version is one that has entries."""
        compared = [(key, old, new, document.differing(old, new) if old and new else None) for key, old, new in changes]
        for (index, name, tokens), sources in zip(self._sets, self._sources, strict=True):
            interval, added = index.form == "interval", []
            for key, old, new, differing in compared:
                if differing is not None and sources.isdisjoint(differing) and not interval:
                    continue
                after = tokens(new.data) if new else ()
                if interval and new and after:
                    self._clear_span(prefix + name, index, new, commands)
                if old:
                    before = leniently(tokens, old.data)
                    if before == after and not interval:
                        continue
                    for token in before or ():
                        self.remove(prefix, commands, name, f"{token}\0{key}")
                for token in after:
                    added.append(f"{token}\0{key}")
            if added:
                self.add_all(prefix, commands, name, added)

    def _clear_span(self, name: str, index: Index, new: Doc, commands: Commands) -> None:
        """An entry that a vanished row left inside an interval would hide it from `Store.holding`."""
        if index in self._proven:
            start, end = (tokenizer(path)(reader(path)(new.data)) for path in index.paths)
            commands.remove("ZREMRANGEBYLEX", name, f"[{start}").append(f"({end}\1")
