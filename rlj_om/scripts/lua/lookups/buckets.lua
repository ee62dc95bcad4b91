-- Finds the children of parents on `buckets`, where each parent has a hash (a bucket) with copies of its children.
--
-- Expects in scope, or includes:
--   lib/common.lua: call, may_have_evicted
--   lookups/rows.lua: drop_expired_fields
--   lookups/sorted_sets.lua: range_for_value
--   read/page.lua: add_to_page, estimate_rows, rows_to_fetch, run_step, work_left
-- lib/shard.lua describes the fields of a `shard`.
--#include lookups/sorted_sets

-- A bucket comes whole if it is small, or not large and the page has room. Otherwise it is read in
-- pages, through the sorted set on the same field.
local SMALL_BUCKET, LARGE_BUCKET = 32, 500

-- Reads the next buckets of a part {bucket, index, keys, tokens, one}. With `one`, any one child of each will do.
-- `bucket` is how their names start, and `keys` are the parents' keys. `index` and `tokens` find the same rows in the
-- sorted set. A bucket that is too large to read whole is returned as a range of that set, to do next.
function run_step.bucket(shard, part, page)
  if may_have_evicted then -- nothing would show that a bucket is gone
    return run_step.equal(shard, part, page)
  end
  local prefix, keys, i = shard.prefix .. part.bucket, part.keys, part.from or 1
  local paged_range
  while i <= #keys and work_left > 0 and #page.docs < page.most and not paged_range do
    local key = prefix .. keys[i]
    if part.one then
      add_to_page(shard, page, drop_expired_fields(shard, { call('HRANDFIELD', key, 1, 'WITHVALUES')[2] }))
    else
      local count = call('HLEN', key)
      local is_small = count <= math.min(SMALL_BUCKET, shard.cache.max_rows_per_fetch or SMALL_BUCKET)
      local can_read_whole = is_small or count <= math.min(LARGE_BUCKET, rows_to_fetch(shard, page))
      if not can_read_whole then
        paged_range = range_for_value(part, i)
      elseif count > 0 then
        add_to_page(shard, page, drop_expired_fields(shard, call('HVALS', key)))
      end
    end
    i, work_left = i + 1, work_left - 1
  end
  part.from = i
  return i > #keys, paged_range
end

estimate_rows.bucket = estimate_rows.equal
