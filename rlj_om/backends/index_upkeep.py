"""Keeps a table's sorted-set indexes, its rollups and its full-text postings in step with its rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from rlj_om.backends.commands import Commands, RowChange
from rlj_om.schema.records.document import Doc
from rlj_om.schema.records.entries import members, members_of, tokens_of
from rlj_om.schema.records.record import Index, members_read, read_or_none, tokenizer, value_reader
from rlj_om.schema.records.text_entries import changed_terms

# The commands that add and remove members, for the sets from which a script derives more. They take no scores.
_SCRIPT_COMMANDS = {"rollup": ("TALLY", "UNTALLY"), "text": ("POST", "UNPOST")}


def _small_text_edit(before: Collection[str] | None, after: Collection[str], ending: str) -> list[str] | None:
    """Return the arguments of REPOST for a row's tokens in a full-text index, or None unless the edit is small."""
    if not (before and after):
        return None
    [old_token], [new_token] = before, after  # a row has just one there
    terms = changed_terms(old_token, new_token)
    return None if terms is None else [old_token + ending, new_token + ending, terms]


class SortedSets:
    """Makes the commands that keep a table's sorted sets current.

    A member is a token (a value, spelt so that it sorts), NUL and a row's key. A `prefix` is how a shard's keys start.
    """

    def __init__(self, names: Mapping[Index, str], proven: Collection[Index]) -> None:
        self._sets = [(index, name, tokens_of(index)) for index, name in names.items()]
        self._scripted = {name: _SCRIPT_COMMANDS[i.form] for i, name in names.items() if i.form in _SCRIPT_COMMANDS}
        self._proven = [(index, names[index], tokens_of(index)) for index in proven]  # intervals that never overlap
        self._by_shard: dict[str, list[Any]] = {}

    def entries(self, key: str, doc: Doc) -> list[tuple[str, str]]:
        """Return each sorted set that a row belongs in, with its member there."""
        return [(name, member) for _, name, tokens in self._sets for member in members(tokens, key, doc.data)]

    def members(self, rows: Mapping[str, Doc], sets: Collection[str]) -> Iterator[tuple[str, list[str]]]:
        """Yield each of these sorted sets, with the members that the rows have in it."""
        row_keys, values = list(rows), [doc.data for doc in rows.values()]
        return ((name, members_of(index, row_keys, values)) for index, name, _ in self._sets if name in sets)

    def add(self, prefix: str, commands: Commands, name: str, member: str) -> None:
        """Add the command that puts one member into a sorted set."""
        self.add_all(prefix, commands, name, [member])

    def _commands(self, prefix: str, name: str) -> tuple[tuple[str, str], tuple[str, str]]:
        """Return the name and key of the command that adds to a sorted set, and of the one that removes from it."""
        add, remove = self._scripted.get(name, ("ZADD", "ZREM"))
        return (add, prefix + name), (remove, prefix + name)

    def add_all(self, prefix: str, commands: Commands, name: str, members: Sequence[str]) -> None:
        """Add commands that put members into a sorted set, and new ones into a rollup's totals. They may run twice."""
        words = commands.add(*self._commands(prefix, name)[0])
        words += members if name in self._scripted else chain.from_iterable(zip(repeat(b"0"), members))

    def take_added(self, prefix: str, commands: Commands) -> Iterator[tuple[str, list[Any]]]:
        """Take back what `add_all` added, and yield each sorted set with the members that it would have got."""
        for _, name, _ in self._sets:
            words = commands.merged.pop(self._commands(prefix, name)[0], None)
            # For a plain sorted set the words are a score and a member in turn.
            if words:
                yield name, words if name in self._scripted else words[1::2]

    def remove(self, prefix: str, commands: Commands, name: str, member: str) -> None:
        """Add the command that removes one member from a sorted set."""
        commands.add(*self._commands(prefix, name)[1]).append(member)

    def _describe_sets(self, prefix: str) -> list[Any]:
        """Work out and keep what `move` needs to know of each sorted set in one shard.

        That is the members that its tokens come from, its tokenizer, its commands, and the score, if they take one.
        An interval names no members, so that its entry is always made anew: clearing its span removes the old one.
        """
        described = []
        for index, name, tokens in self._sets:
            source_members = index.form != "interval" and members_read(index.paths)
            add, remove = self._commands(prefix, name)
            described.append((source_members, tokens, add, remove, None if name in self._scripted else b"0"))
        self._by_shard[prefix] = described
        return described

    def move(self, prefix: str, rows: Sequence[RowChange], commands: Commands) -> None:
        """Add the commands that remove these rows' old entries and add their new ones."""
        sets = self._by_shard.get(prefix) or self._describe_sets(prefix)
        if self._proven:
            self._clear_spans(prefix, rows, commands)
        arguments_of = commands.merged
        # `changed` names the document's members that differ. It is None unless the old row is in the indexes.
        for key, old, new, changed in rows:
            ending = "\0" + key
            if old and changed is not None:
                for sources, tokens, add, remove, score in sets:
                    if new and sources and changed.isdisjoint(sources):  # no field of this index has changed
                        continue
                    before, after = read_or_none(tokens, old.data), tokens(new.data) if new else ()
                    if sources and before == after:
                        continue
                    if add[0] == "POST" and (edit := _small_text_edit(before, after, ending)):
                        arguments_of["REPOST", add[1]] += edit
                        continue
                    for token in before or ():
                        arguments_of[remove].append(token + ending)
                    for token in after:
                        arguments_of[add] += (score, token + ending) if score else (token + ending,)
            elif new:  # it has no entries yet
                data = new.data
                for _, tokens, add, _, score in sets:
                    for token in tokens(data):
                        arguments_of[add] += (score, token + ending) if score else (token + ending,)

    def _clear_spans(self, prefix: str, rows: Sequence[RowChange], commands: Commands) -> None:
        """Add commands that clear each new interval's span, where a vanished row's entry would hide it."""
        for index, name, tokens in self._proven:
            for _, _, new, _ in rows:
                if not new or not tokens(new.data):
                    continue
                data = new.data
                start, end = (tokenizer(path)(value_reader(path)(data)) for path in index.paths)
                commands.add("ZREMRANGEBYLEX", prefix + name, f"[{start}").append(f"({end}\1")
