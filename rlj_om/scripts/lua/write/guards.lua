-- A guard is a lookup that may find only the rows which a write has considered.
--#include lookups/unpaged

-- Up to about `most` rows that the lookup finds and that are not `known`. They are known afterwards.
-- It stops the script if they take over `room` bytes before their end.
local function unknown_rows(shard, lookup, known, most, room)
  local unknown, bytes = {}, 0
  local function take(docs)
    for _, doc in ipairs(docs) do
      if not known[doc] then
        unknown[#unknown + 1], known[doc], bytes = doc, true, bytes + #doc
      end
    end
    return bytes, #unknown >= most or bytes >= most * 5000
  end
  -- A lookup that will be run `again` for what it finds leaves the index's inspection to the run that finds nothing.
  shard.guards, shard.trusting = true, not shard.census
  for _, part in ipairs(lookup) do
    shard.trusting = shard.trusting and part.again
  end
  look_unpaged(shard, lookup, 1000, room, take)
  shard.trusting = nil
  if shard.owed and #unknown == 0 then
    look_unpaged(shard, { { op = 'inspect' } }, 1000, room, take)
  end
  return unknown, bytes
end
