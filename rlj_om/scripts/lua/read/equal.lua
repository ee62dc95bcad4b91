-- The few rows that have one value in a field: a range of a sorted set, or a search for a unique value.
-- Returns a LookupReply, with no `docs` unless they are the whole answer; or {status, key, detail}.
--#include lookups/rows
--#include lookups/members
--#include read/replies
--#arguments EqualArguments
--#record LookupReply

local function from_sorted_set(shard, members)
  if members.err or #members >= math.min(ARGV[#ARGV], (shard.at_once or math.huge) + 1) then
    return nil
  end
  if shard.census then
    --#include search/search_index
    if not is_all_ours(shard) then
      return nil
    end
  end
  return page_of(shard, keys_of(members))
end

return answer(function()
  local shard = cjson.decode(wire)
  if check_eviction ~= '' then
    check_eviction_policy()
  end
  open(shard)
  local named, docs = redis.pcall(unpack(ARGV, REST)), nil
  local ranged = ARGV[REST] == 'ZRANGEBYLEX'
  if ranged then
    docs = from_sorted_set(shard, named)
  elseif named[1] == 1 and named[2] then -- a row that is found is the only one, however the index stands
    docs = fetch(shard, named, 2, 2, true)[1]
  elseif named[1] == 0 then
    --#include search/search_index
    check_empty(shard)
    docs = not shard.mute and ''
  end
  local due = ranged and has_expired_rows(shard)
  return LookupReply({ status = 'ok', docs = docs, skipped = 0, clock = clock, due = due, health = health_of(shard) })
end)
