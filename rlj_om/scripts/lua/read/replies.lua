-- What a reader is told: the rows that are there, whether any have expired, and how the index stands.
--#include lookups/rows

local clock = 0 -- the server's time, once a row that will expire has made it matter

local function has_expired_rows(shard)
  if shard.due == nil then
    local soonest = call('ZRANGE', shard.expiry, 0, 0, 'WITHSCORES')[2]
    clock = soonest and now() or clock
    shard.due = soonest ~= nil and tonumber(soonest) <= clock
  end
  return shard.due
end

-- For the reader to bring next time; see search_index.lua.
local function health_of(shard)
  return shard.learnt and cjson.encode(shard.health)
end

local function present(docs)
  local found = {}
  for i = 1, #docs do
    found[#found + 1] = docs[i] or nil
  end
  return found
end

-- Those of the rows that are there, as the text of a page.
local function page_of(shard, keys)
  return #keys > 0 and table.concat(present(fetch(shard, keys, 1, #keys)), ',\n') or ''
end
