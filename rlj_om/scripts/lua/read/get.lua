-- Script: reads one row by its primary key. It writes nothing.
--
-- Arguments (GetArguments): `wire`, the shard as JSON; `key`; `check_eviction`, which is empty unless the eviction
--   policy is to be checked.
-- Result (GetReply): the row's document, if there is one, and the server's time if that row will expire.
-- Errors: outdated, wrongtype, refused, evicts, evicted, policy hidden.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/common.lua: check_eviction_policy, may_have_evicted, run_script, stop_if_evicted
--   lib/shard.lua: open_shard
--   lookups/rows.lua: fetch_rows
--   read/replies.lua: clock
--#include lookups/rows
--#arguments GetArguments
--#record GetReply
--#constants EXPIRES_MARK

return run_script(function()
  local shard = cjson.decode(wire)
  if check_eviction ~= '' then
    check_eviction_policy()
  end
  open_shard(shard, true) -- a row that is found is right whatever else was evicted
  local doc = fetch_rows(shard, { key }, 1, 1)[1]
  if may_have_evicted and not doc then
    stop_if_evicted(shard)
  end
  local will_expire = doc and doc:find(EXPIRES_MARK, 1, true)
  return GetReply({ status = 'ok', doc = doc, clock = will_expire and now() })
end)
