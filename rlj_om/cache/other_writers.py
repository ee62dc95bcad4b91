"""Notices a row that another library has changed in place, which leaves no entry in the change log.

RediSearch numbers a row anew whenever anyone stores it. So the highest number may rise only by as much as the logged
writes account for. A deleted row shows in the number of rows instead; see `scripts/lua/log/follow.lua`.
"""

from rlj_om.follower.log import ShardChanges
from rlj_om.schema.records.document import FIELD_EXPIRES_MARK


def _stored_documents(changes: ShardChanges) -> list[bytes]:
    """Return the document that each logged write left, unless it deleted its row. The log has the one that it found."""
    documents, keys = list(filter(None, changes.rows.values())), set()
    for key, old in changes.old_rows:
        if key in keys and old:  # an earlier one of these writes stored it
            documents.append(old)
        keys.add(key)
    return documents


def has_unlogged_writes(index_version: int | None, changes: ShardChanges) -> bool:
    """Tell whether a shard's rows were stored more often than the log says, since its index had this version."""
    if index_version is None or changes.index_version is None:
        return False
    documents = _stored_documents(changes)
    expected = len(documents)
    if changes.shard.store.record.shape.hashes:  # a write may also remove fields, and give each a deadline
        expected += sum(1 + document.count(FIELD_EXPIRES_MARK) for document in documents)
    return not 0 <= changes.index_version - index_version <= expected  # it falls if the index is built anew
