"""Finds all that a large or deep cascade reaches, without sending the whole draft again at each level."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from rlj_om.backends.lookups import Part
from rlj_om.backends.store import Shard
from rlj_om.errors import SchemaError
from rlj_om.scripts.calls import run_commands
from rlj_om.scripts.constants import META
from rlj_om.wire.collector import run_in_thread
from rlj_om.wire.effects import Op
from rlj_om.wire.server import Server
from rlj_om.write import limits
from rlj_om.write.constraints import children_of
from rlj_om.write.draft import Draft, ParentsByForeignKey
from rlj_om.write.write_script import Findings, WriteScript, run_together, with_keys

_MANY = 1000  # rows of one level, for which an event loop must not wait


class Explored:
    """The parents whose children are all known, for as long as the children's change logs stay where they were."""

    def __init__(self) -> None:
        self.parents: ParentsByForeignKey = defaultdict(dict)
        self.log_positions: dict[Shard, str] = {}  # from before the first lookup in each shard

    def guards(self, draft: Draft) -> Iterator[tuple[Shard, list[Part]]]:
        """Yield the lookups for the children that a cascade changes. A script skips those that would find nothing new.

        Other libraries' writes are not logged. But they check no foreign key, so they might as well have come later.
        """
        for (child, rule), parents in draft.cascading_parents.items():
            is_explored = parents.keys() <= self.parents.get((child, rule), {}).keys()
            for shard, parts in children_of(child, rule, parents, again=True):
                position = self.log_positions.get(shard) if is_explored else None
                yield shard, [{**part, "unless_log_at": position} for part in parts] if position else parts

    def note_log_position(self, shard: Shard) -> Op[None]:
        """Note where the shard's change log stands, unless that was done earlier."""
        if shard not in self.log_positions:
            [position] = yield from run_commands(
                shard.store.server, shard.prefix, [("HGET", shard.prefix + META, "log")]
            )
            self.log_positions[shard] = (position or b"0-0").decode()


def explore(server: Server, draft: Draft) -> Op[Explored]:
    """Fetch the rows that a draft's cascades reach, level by level, into its known rows. Return what that covered.

    The draft itself is spoiled by this, and only its known rows may be used afterwards.
    """
    bytes_left, explored = draft.most_bytes, Explored()
    while level := draft.cascading_parents:
        slots: dict[int, WriteScript] = defaultdict(WriteScript)
        for (child, rule), parents in level.items():
            for shard, parts in children_of(child, rule, parents):
                yield from explored.note_log_position(shard)
                slots[shard.slot].guard(shard, parts)
        for script in slots.values():
            script.request.most_bytes = bytes_left
        findings = yield from run_together(server, slots.values(), limits.MOST_ROWS + 1)
        texts = [text for finding in findings.values() for text in finding.unknown]
        bytes_left -= sum(map(len, texts))
        draft.cascading_parents = {}
        is_large = len(texts) + sum(map(len, level.values())) > _MANY
        try:
            are_all_known = yield from run_in_thread(partial(_apply_level, draft, level, findings), is_large)
        except SchemaError:  # it stands only once an attempt has confirmed the records
            break
        limits.check_size(sum(map(len, draft.rows.values())))
        if are_all_known and len(texts) <= limits.MOST_ROWS:  # or else a lookup may have been cut short
            for reference, parents in level.items():
                explored.parents[reference] |= parents
    return explored


def _apply_level(draft: Draft, level: ParentsByForeignKey, findings: Findings) -> bool:
    """Add one level's child rows to the draft, and apply `on_delete` to them, which finds the next level.

    Return False if a row could not be added, since it holds no primary key.
    """
    all_have_keys = True
    for shard, finding in findings.items():
        for key, doc in with_keys(shard, finding.unknown):
            if key is None:
                all_have_keys = False
            else:
                draft.learn(shard.store, key, doc)
    for (child, rule), parents in level.items():
        for parent in parents:
            for orphan in draft.orphan(child, rule, parent):
                draft.delete(*orphan)
    return all_have_keys
