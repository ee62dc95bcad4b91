-- One row, by its primary key.
-- Returns a GetReply, or {status, key, detail}.
--#include lookups/rows
--#arguments GetArguments
--#record GetReply
--#constants EXPIRES_MARK

return answer(function()
  local shard = cjson.decode(wire)
  if check_eviction ~= '' then
    check_eviction_policy()
  end
  open(shard, true)
  local doc = fetch(shard, { key }, 1, 1)[1]
  if may_have_evicted and not doc then
    stop_if_evicted(shard)
  end
  return GetReply({ status = 'ok', doc = doc, clock = doc and doc:find(EXPIRES_MARK, 1, true) and now() })
end)
