-- Lookups in buckets: a hash for each parent, holding copies of its children.
--#include lookups/ordered

-- A bucket comes whole if it is small, or not large and the page has room. Otherwise it is read in
-- pages, through the sorted set on the same field.
local SMALL, LARGE = 32, 500

-- {bucket, index, keys, tokens, one}: the children of these parents.
function step.bucket(shard, part, page)
  if may_have_evicted then -- nothing would show that a bucket is gone
    return step.equal(shard, part, page)
  end
  local prefix, keys, i = shard.prefix .. part.bucket, part.keys, part.from or 1
  local large
  while i <= #keys and work > 0 and #page.docs < page.most and not large do
    local key = prefix .. keys[i]
    if part.one then
      collect(shard, page, current(shard, { call('HRANDFIELD', key, 1, 'WITHVALUES')[2] }))
    else
      local count = call('HLEN', key)
      if count > math.min(SMALL, shard.at_once or SMALL) and count > math.min(LARGE, room(shard, page)) then
        large = equal_to(part, i)
      elseif count > 0 then
        collect(shard, page, current(shard, call('HVALS', key)))
      end
    end
    i, work = i + 1, work - 1
  end
  part.from = i
  return i > #keys, large
end

size.bucket = size.equal
