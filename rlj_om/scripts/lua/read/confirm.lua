-- Script: confirms that some more of the rows which a count or a sum rests on are there, on `search`. It writes nothing.
-- The client repeats it until none is left; see search/unread_rows.lua.
--
-- Arguments (ConfirmArguments): `wire`, the shard as JSON; `unconfirmed`, the selections of rows as JSON.
-- Result (ConfirmReply): whether they `are_there`, and the selections that are left, if any.
-- Errors: outdated, wrongtype, refused, evicted, and those of search/search_index.lua.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
-- `open_shard` stops as 'outdated' if the table's schema is not the one that the client knows. It adds `shard.cache`,
-- for this script's own notes, and `shard.reply`, for what the client is to be told. The `#arguments` line below makes
-- each argument a local of that name. A `#record` line defines the function that packs named fields into a reply.
--
-- A row that another library has given a time to live stays in the indexes after it expires, so a count from an index
-- could be too high. A selection names some rows: {index, low, high} in a sorted set, or {query} in RediSearch.
-- `confirm_selections` checks as many as one script may, and leaves the rest in the list.
--
-- Expects in scope, or includes:
--   lib/common.lua: run_script
--   lib/shard.lua: open_shard
--   search/unread_rows.lua: confirm_selections
--#include lookups/definitions
--#include search/unread_rows
--#arguments ConfirmArguments
--#record ConfirmReply

return run_script(function()
  local shard, selections = cjson.decode(wire), cjson.decode(unconfirmed)
  open_shard(shard)
  local are_there = confirm_selections(shard, selections) and not shard.cache.search_out_of_memory
  return ConfirmReply({ status = 'ok', are_there = are_there, unconfirmed = selections[1] and cjson.encode(selections) })
end)
