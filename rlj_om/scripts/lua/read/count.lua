-- Script: counts rows through an index, without reading any. It writes nothing.
--
-- Argument: a CountRequest as JSON, {shards, counted, any, check_eviction, takes_foreign_rows}. `count_rows` in
--   read/exact_counts.lua describes `counted` and `any`.
-- Result (CountReply): the total over the shards, or none if only reading the rows can tell; and in `due` the numbers
--   of the shards that have expired rows to clear away. On `search`, where a table has one shard, the total stands only
--   once the client has seen to the rows that are `unread`; see read/unread_rows.py.
--   The total leaves out any `foreign_rows`, which other libraries have added, and which the client is to test.
-- Errors: outdated, wrongtype, refused, evicts, evicted, policy hidden, and those of search/search_index.lua.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
-- `open_shard` stops as 'outdated' if the table's schema is not the one that the client knows. It adds `shard.cache`,
-- for this script's own notes, and `shard.reply`, for what the client is to be told.
--
-- `counted` names the rows: spans of a sorted set, a combination of such sets, RediSearch queries or, if it is empty,
-- the whole table. With `any`, it only matters whether there is one. `total_rows` gives nil if the index cannot be
-- trusted. `health` in the reply is what has newly been learnt of the RediSearch index.
--
-- Expects in scope, or includes:
--   lib/common.lua: call, check_eviction_policy, run_script
--   lib/shard.lua: open_shard
--   read/exact_counts.lua: total_rows
--   read/replies.lua: clock, new_index_health
--   read/shared.lua: table_size, unread_rows
-- lib/shard.lua describes the fields of a `shard`.
--#include read/shared
--#include read/exact_counts
--#record CountReply

return run_script(function()
  local request, total, due, health, unread = cjson.decode(ARGV[1]), 0, {}, nil, nil
  if request.check_eviction then
    check_eviction_policy()
  end
  for number, shard in ipairs(request.shards) do
    open_shard(shard)
    -- Rows that are too many to check for expiry here are left to the client.
    shard.cache.may_confirm_later = true
    shard.cache.takes_foreign_rows = request.takes_foreign_rows
    local rows = total_rows(shard, request.counted, request.any)
    local is_whole_table_on_buckets = not (shard.search_index or next(request.counted))
    -- Without RediSearch, an expired row stays until a client clears it away, so such rows can just be subtracted.
    -- `total_rows` has looked at the sorted set of deadlines, and so has set `clock` to the server's time.
    if not rows and is_whole_table_on_buckets then
      rows = table_size(shard) - call('ZCOUNT', shard.cache.deadlines_key, '-inf', clock)
    end
    total = total and rows and total + rows -- unknown once any shard's count is
    health, unread = new_index_health(shard), total and unread_rows(shard)
    if shard.reply.has_expired_rows then
      due[#due + 1] = number
    end
  end
  local foreign_rows = total and request.shards[1] and request.shards[1].reply.foreign_rows
  return CountReply({
    status = 'ok',
    total = total,
    due = due,
    health = health,
    unread = unread,
    foreign_rows = foreign_rows,
  })
end)
