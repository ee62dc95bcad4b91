-- Makes the pieces of a reader's reply: the rows that exist, whether any have expired, and the state of the index.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
--
-- `shard.reply` collects what the client is to be told. `shard.cache.deadlines_key` is the sorted set of rows, scored
-- by the time at which they expire.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/common.lua: call
--   lookups/rows.lua: fetch_rows
-- lib/shard.lua describes the fields of a `shard`.
--#include lookups/rows

local clock = 0 -- the server's time, once a row that will expire has made it matter

-- Tells whether the shard has rows whose deadline has passed, and notes that for the reply.
local function has_expired_rows(shard)
  if shard.reply.has_expired_rows == nil then
    local soonest = call('ZRANGE', shard.cache.deadlines_key, 0, 0, 'WITHSCORES')[2]
    clock = soonest and now() or clock
    shard.reply.has_expired_rows = soonest ~= nil and tonumber(soonest) <= clock
  end
  return shard.reply.has_expired_rows
end

-- Returns what this script has newly found of the RediSearch index, as JSON, for the reader to bring next time.
-- That is whether it has the memory to answer, and whether another library writes the table. With no news it is nil.
local function new_index_health(shard)
  return shard.reply.health_changed and cjson.encode(shard.reply.health)
end

-- Returns the documents without the false that stands for each absent row.
local function without_absent(docs)
  local found = {}
  for i = 1, #docs do
    found[#found + 1] = docs[i] or nil
  end
  return found
end

-- Returns the documents of the rows with these keys, joined as the text of a page. Absent rows are left out.
local function fetch_page(shard, keys)
  return #keys > 0 and table.concat(without_absent(fetch_rows(shard, keys, 1, #keys)), ',\n') or ''
end
