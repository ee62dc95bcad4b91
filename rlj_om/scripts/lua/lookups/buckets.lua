-- Finds the children of parents on `buckets`, where each parent has a hash (a bucket) with a field for each child.
-- The field holds a copy of a small row. For a large one it is empty, and the row is fetched by its key.
--
-- A lookup is a list of parts, each a table whose `op` names its kind. run_step[op] does a little of a part, adds rows
-- to `page.docs` (at most `page.most`) and notes its progress in the part, often as `from`. It returns whether the part
-- is finished, and perhaps another part to do first. estimate_rows[op] returns about how many rows a part names. Steps
-- subtract what they do from `work_left`, the script's budget, in which a small row costs 1.
--
-- A member of a sorted-set index is a token (a value, spelt so that it sorts), NUL and a primary key. A span is the
-- members from a low bound up to, but without, a high one.
--
-- Expects in scope, or includes:
--   lib/common.lua: call, may_have_evicted
--   lookups/rows.lua: drop_expired_fields, fetch_rows
--   lookups/sorted_sets.lua: range_for_value
--   read/page.lua: add_to_page, estimate_rows, rows_to_fetch, run_step, work_left
-- lib/shard.lua describes the fields of a `shard`.
--#include lookups/sorted_sets

-- A bucket comes whole if it is small, or not large and the page has room. Otherwise it is read in
-- pages, through the sorted set on the same field.
local SMALL_BUCKET, LARGE_BUCKET = 32, 500

-- Returns the rows of all the children in a bucket.
local function rows_in_bucket(shard, bucket)
  local copies = call('HVALS', bucket)
  for i = 1, #copies do
    if copies[i] == '' then -- this gives every key as HKEYS would, and a restricted reader is allowed it already
      return fetch_rows(shard, call('HRANDFIELD', bucket, #copies), 1, #copies)
    end
  end
  return drop_expired_fields(shard, copies)
end

-- Returns a list with the row of any one child in a bucket, if it has any.
local function any_row_in_bucket(shard, bucket)
  local key, copy = unpack(call('HRANDFIELD', bucket, 1, 'WITHVALUES'))
  return copy == '' and fetch_rows(shard, { key }, 1, 1) or drop_expired_fields(shard, { copy })
end

-- Reads the next buckets of a part {bucket, index, keys, tokens, one}. With `one`, any one child of each will do.
-- `bucket` is how their names start, and `keys` are the parents' keys. `index` and `tokens` find the same rows in the
-- sorted set. A bucket that is too large to read whole is returned as a range of that set, to do next.
function run_step.bucket(shard, part, page)
  -- The op `equal` reads the same rows through the sorted set. A sieve needs their keys first, and where keys may
  -- have been evicted nothing would show that a bucket is gone.
  if page.sifting or may_have_evicted then
    return run_step.equal(shard, part, page)
  end
  local prefix, keys, i = shard.prefix .. part.bucket, part.keys, part.from or 1
  local paged_range
  local small_bucket = math.min(SMALL_BUCKET, shard.cache.max_rows_per_fetch or SMALL_BUCKET)
  while i <= #keys and work_left > 0 and #page.docs < page.most and not paged_range do
    local key = prefix .. keys[i]
    if part.one then
      add_to_page(shard, page, any_row_in_bucket(shard, key))
    else
      local count = call('HLEN', key)
      local can_read_whole = count <= small_bucket or count <= math.min(LARGE_BUCKET, rows_to_fetch(shard, page))
      if not can_read_whole then
        paged_range = range_for_value(part, i)
      elseif count > 0 then
        add_to_page(shard, page, rows_in_bucket(shard, key))
      end
    end
    i, work_left = i + 1, work_left - 1
  end
  part.from = i
  return i > #keys, paged_range
end

estimate_rows.bucket = estimate_rows.equal
