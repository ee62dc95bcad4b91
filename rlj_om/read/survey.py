"""Looks at every row's time to live, so that indexes can answer by themselves; see lua/search/deadlines.lua."""

import msgspec

from rlj_om.backends.store import Shard
from rlj_om.scripts import sources
from rlj_om.scripts.calls import run_script
from rlj_om.scripts.read_protocol import SurveyArguments, SurveyReply, encode
from rlj_om.wire.effects import Op
from rlj_om.wire.server import ScriptCall

ROWS_PER_SCRIPT = 4000  # rows in one script
_ROW_COST = 5  # reading a row costs as much as surveying so many


def survey_if_worthwhile(shard: Shard, fallback_rows_read: int, size: int) -> Op[None]:
    """Check every row's time to live, once the rows read for want of that check have cost as much."""
    store = shard.store
    shard.fallback_rows_read += fallback_rows_read
    by_key = store.index("order", store.key_path)
    if not by_key or shard.fallback_rows_read * _ROW_COST < size:
        return
    shard.fallback_rows_read, found = 0, SurveyReply(b"ok", b"", 1)
    while found.more:
        args = SurveyArguments(
            wire=encode(shard.wire), by_key=store.set_name(by_key), step=ROWS_PER_SCRIPT, so_far=found.survey
        )
        found = SurveyReply._make(
            (yield from run_script(store.server, ScriptCall(sources.SURVEY, shard.prefix, args, brief=False)))
        )
    if found.survey:
        shard.survey = msgspec.Raw(found.survey)
