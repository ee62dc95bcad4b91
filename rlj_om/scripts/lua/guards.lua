-- A guard is a lookup that may find only the rows which a write has considered.
--#include unpaged

-- Up to about `most` rows that the lookup finds and that are not `known`. They are known afterwards.
-- It stops the script if they take over `room` bytes before their end.
local function unknown_rows(shard, lookup, known, most, room)
  local unknown, bytes = {}, 0
  shard.guards = true
  look_unpaged(shard, lookup, 1000, room, function(docs)
    for _, doc in ipairs(docs) do
      if not known[doc] then
        unknown[#unknown + 1], known[doc], bytes = doc, true, bytes + #doc
      end
    end
    return bytes, #unknown >= most or bytes >= most * 5000
  end)
  return unknown, bytes
end
