-- Script: reads one row by its primary key. It writes nothing.
--
-- Arguments (GetArguments): `wire`, the shard as JSON; `key`; `check_eviction`, which is empty unless the eviction
--   policy is to be checked.
-- Result (GetReply): the row's document, if there is one, and the server's time if that row will expire.
-- Errors: outdated, wrongtype, refused, evicts, evicted, policy hidden.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
-- `open_shard` stops as 'outdated' if the table's schema is not the one that the client knows. It adds `shard.cache`,
-- for this script's own notes, and `shard.reply`, for what the client is to be told. The `#arguments` line below makes
-- each argument a local of that name. A `#record` line defines the function that packs named fields into a reply.
--
-- `may_have_evicted` is true where the server hides its eviction policy. A missing row may then have been evicted, and
-- `stop_if_evicted` looks for signs of that. A document contains EXPIRES_MARK if its row has a deadline.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/common.lua: check_eviction_policy, may_have_evicted, run_script, stop_if_evicted
--   lib/shard.lua: open_shard
--   lookups/rows.lua: fetch_rows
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
