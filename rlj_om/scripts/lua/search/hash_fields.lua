-- Notices that an indexed field of a hash has expired, which RediSearch and the sorted sets do not hear of.
--#constants HASH_WAS

-- Tells whether each of these hashes has all the indexed fields that it was written with.
-- This library keeps a copy of each under HASH_WAS..field, so a copy without its field shows that the field has gone.
local function fields_exist(names, watched)
  local asked = { unpack(watched) }
  for i = 1, #watched do
    asked[#watched + i] = HASH_WAS .. watched[i]
  end
  for _, name in ipairs(names) do
    local values = redis.pcall('HMGET', name, unpack(asked))
    for i = 1, #watched do
      if values.err or values[#watched + i] and not values[i] then
        return false
      end
    end
  end
  return true
end
