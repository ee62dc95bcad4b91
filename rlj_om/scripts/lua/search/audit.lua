-- Looks for signs that another library has written a table whose model says that none does (Meta.exclusive).
-- The verdict goes into the reader's `health`. lib/shard.lua trusts a clean one for a moment, and then it is due again.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
--
-- `health` holds the times of the last clean audit (`trusted_at`) and of the last that found another writer
-- (`other_writer_at`). The client keeps it between scripts. While a shard is trusted, reads skip their checks for other
-- libraries' rows.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/common.lua: call
--   search/search_index.lua: has_foreign_rows
-- lib/shard.lua describes the fields of a `shard`.
--#constants DISTRUST_MS

-- Tells whether a row lacks our mark, or a sorted set has entries that no row accounts for.
-- Redis removes our own expired rows too, and their entries stay until they are cleared away.
-- `indexed_rows` is RediSearch's count of the rows. `key_set` and the inventory's `sets` name the sorted sets that
-- should have one entry for each row, and `deadlines_key` scores rows by the time at which they expire.
local function shows_other_writer(shard)
  local rows, expired = shard.reply.indexed_rows, call('ZCOUNT', shard.cache.deadlines_key, '-inf', now())
  local sets = cjson.decode(shard.inventory).sets
  sets[#sets + 1] = shard.key_set -- which a table may lack
  for _, name in ipairs(sets) do
    local entries = call('ZLEXCOUNT', shard.prefix .. name, '-', '+')
    if entries < rows or entries > rows + expired then
      return true
    end
  end
  return has_foreign_rows(shard)
end

-- Decides whether the shard is trusted from now on, unless another writer was found a short while ago.
local function audit_if_due(shard)
  local health, time = shard.reply.health, now()
  if health.other_writer_at and math.abs(time - health.other_writer_at) < DISTRUST_MS then
    return
  elseif shows_other_writer(shard) then
    health.trusted_at, health.other_writer_at = nil, time
  else
    health.trusted_at, health.other_writer_at = time, nil
    shard.cache.is_trusted, shard.cache.has_only_our_rows = true, true
  end
  shard.reply.health_changed = true
end
