"""Finds all that a large or deep cascade reaches, without sending the whole draft again at each level."""

from collections import defaultdict
from functools import partial

from rlj_om.errors import SchemaError
from rlj_om.wire.collector import run_in_thread
from rlj_om.wire.effects import Op
from rlj_om.wire.server import Server
from rlj_om.write import limits
from rlj_om.write.constraints import children_of
from rlj_om.write.draft import Draft, Endings
from rlj_om.write.write_script import Findings, WriteScript, keyed, run_together

_MANY = 1000  # rows of one level, for which an event loop must not wait


def explore(server: Server, draft: Draft) -> Op[None]:
    """Adds the rows that its cascades reach to the draft's beliefs. It is of no other use afterwards."""
    room = draft.most_bytes
    while level := draft.cascading:
        slots: dict[int, WriteScript] = defaultdict(WriteScript)
        for (child, rule), parents in level.items():
            for shard, parts in children_of(child, rule, parents):
                slots[shard.slot].guard(shard, parts)
        for script in slots.values():
            script.request.most_bytes = room
        findings = yield from run_together(server, slots.values(), limits.MOST_ROWS + 1)
        texts = [text for finding in findings.values() for text in finding.unknown]
        room, draft.cascading = room - sum(map(len, texts)), {}
        try:
            yield from run_in_thread(
                partial(_descend, draft, level, findings), len(texts) + sum(map(len, level.values())) > _MANY
            )
        except SchemaError:  # it stands only once an attempt has confirmed the records
            return
        limits.check_size(sum(map(len, draft.rows.values())))


def _descend(draft: Draft, level: Endings, findings: Findings) -> None:
    for shard, finding in findings.items():
        for key, doc in keyed(shard, finding.unknown):
            if key is not None:
                draft.learn(shard.store, key, doc)
    for (child, rule), parents in level.items():
        for parent in parents:
            for orphan in draft.orphan(child, rule, parent):
                draft.delete(*orphan)
