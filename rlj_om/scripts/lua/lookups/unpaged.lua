-- Running a lookup within one script, for a write or a transaction, whatever the budget.
--#include lookups/lookups

-- Hands `take` pages of `most` rows. It returns the bytes that it holds so far, and whether it has enough.
-- The script stops if those pass `room` before the lookup's end. Returns what is left of the lookup.
local function look_unpaged(shard, lookup, most, room, take)
  local bytes, enough = 0, false
  room = math.max(room or math.huge, 0)
  while #lookup > 0 and bytes <= room and not enough do
    local docs
    work = 2 ^ 15
    docs, lookup = look(shard, lookup, most)
    bytes, enough = take(docs)
  end
  for _, part in ipairs(lookup) do
    if part.op == 'cursor' then
      redis.pcall('FT.CURSOR', 'DEL', shard.search, part.id)
    end
  end
  if #lookup > 0 and bytes > room then
    stop('large', shard.prefix)
  end
  return lookup
end
