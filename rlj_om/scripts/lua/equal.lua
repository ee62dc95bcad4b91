-- The few rows that have one value in a field: a range of a sorted set, or a search for a unique value.
-- Returns a Found, with no `docs` unless they are the whole answer; or {status, key, detail}.
--#include rows
--#arguments EqualArguments
--#record Found

local function from_sorted_set(shard, members)
  if members.err or #members >= math.min(ARGV[#ARGV], (shard.at_once or math.huge) + 1) then
    return nil
  end
  if shard.census then
    --#include search_index
    if not is_all_ours(shard) then
      return nil
    end
  end
  for i = 1, #members do
    members[i] = members[i]:sub(members[i]:find('\0', 1, true) + 1)
  end
  local docs = {}
  for _, doc in ipairs(members[1] and fetch(shard, members, 1, #members) or members) do
    docs[#docs + 1] = doc or nil
  end
  return table.concat(docs, ',\n')
end

return answer(function()
  local shard = cjson.decode(wire)
  if audits ~= '' then
    audit()
  end
  open(shard)
  local named, docs = redis.pcall(unpack(ARGV, REST)), nil
  local ranged = ARGV[REST] == 'ZRANGEBYLEX'
  if ranged then
    docs = from_sorted_set(shard, named)
  elseif named[1] == 1 and named[2] then -- a row that is found is the only one, however the index stands
    docs = fetch(shard, named, 2, 2, true)[1]
  elseif named[1] == 0 then
    --#include search_index
    check_empty(shard)
    docs = not shard.mute and ''
  end
  local soonest = ranged and call('ZRANGE', shard.expiry, 0, 0, 'WITHSCORES')[2]
  local clock = soonest and now() or 0
  return Found({
    status = 'ok',
    docs = docs,
    skipped = 0,
    clock = clock,
    due = soonest and soonest + 0 <= clock,
    health = shard.learnt and cjson.encode(shard.health),
  })
end)
