"""Finds all that a large or deep cascade reaches, without sending the whole draft again at each level."""

from collections import defaultdict
from functools import partial

from rlj_om.errors import SchemaError
from rlj_om.wire.collector import run_in_thread
from rlj_om.wire.effects import Op
from rlj_om.wire.server import Server
from rlj_om.write import limits
from rlj_om.write.constraints import children_of
from rlj_om.write.draft import Draft, ParentsByForeignKey
from rlj_om.write.write_script import Findings, WriteScript, run_together, with_keys

_MANY = 1000  # rows of one level, for which an event loop must not wait


def explore(server: Server, draft: Draft) -> Op[None]:
    """Fetch the rows that a draft's cascades reach, level by level, into its known rows.

    The draft itself is spoiled by this, and only its known rows may be used afterwards.
    """
    bytes_left = draft.most_bytes
    while level := draft.cascading:
        slots: dict[int, WriteScript] = defaultdict(WriteScript)
        for (child, rule), parents in level.items():
            for shard, parts in children_of(child, rule, parents):
                slots[shard.slot].guard(shard, parts)
        for script in slots.values():
            script.request.most_bytes = bytes_left
        findings = yield from run_together(server, slots.values(), limits.MOST_ROWS + 1)
        texts = [text for finding in findings.values() for text in finding.unknown]
        bytes_left -= sum(map(len, texts))
        draft.cascading = {}
        is_large = len(texts) + sum(map(len, level.values())) > _MANY
        try:
            yield from run_in_thread(partial(_apply_level, draft, level, findings), is_large)
        except SchemaError:  # it stands only once an attempt has confirmed the records
            return
        limits.check_size(sum(map(len, draft.rows.values())))


def _apply_level(draft: Draft, level: ParentsByForeignKey, findings: Findings) -> None:
    """Add one level's child rows to the draft, and apply `on_delete` to them, which finds the next level."""
    for shard, finding in findings.items():
        for key, doc in with_keys(shard, finding.unknown):
            if key is not None:
                draft.learn(shard.store, key, doc)
    for (child, rule), parents in level.items():
        for parent in parents:
            for orphan in draft.orphan(child, rule, parent):
                draft.delete(*orphan)
