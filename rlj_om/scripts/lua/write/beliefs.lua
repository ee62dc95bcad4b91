-- Compares stored rows with the texts that a write believes them to have.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
--
-- Expects in scope, or includes:
--   lib/common.lua: call, stop
--   lib/shard.lua: open_shard
--   lookups/rows.lua: ROWS_PER_COMMAND, fetch_rows, redis_keys_of
-- lib/shard.lua describes the fields of a `shard`.
--#include lookups/rows

-- ARGV[first..last] has keys and believed texts in turn, with '' for no row. This corrects those texts in place.
-- Returns the keys and true texts of the rows that differed, in turn, and the bytes that it has read.
-- Stops as 'large' once those pass `max_bytes`. The last row may pass it, so that one of any size can be deleted.
local function wrong_beliefs(shard, first, last, max_bytes)
  local ARGV, keys, wrong, bytes = ARGV, {}, {}, 0
  local rows_per_fetch, are_new = ROWS_PER_COMMAND, true
  for at = first, last, 2 do
    keys[#keys + 1], are_new = ARGV[at], are_new and ARGV[at + 1] == ''
  end
  -- Where each row is a Redis key of its own (there is a `row_prefix`), one command shows that new rows are absent.
  local can_count = are_new and shard.row_prefix and keys[2] and #keys <= 1000
  if can_count and call('EXISTS', unpack(redis_keys_of(shard, { unpack(keys) }))) == 0 then
    return wrong, bytes
  end
  if keys[2] then -- opening the shard tells whether wide rows limit how many to fetch at once
    if not shard.cache then
      open_shard(shard)
    end
    rows_per_fetch = math.min(rows_per_fetch, shard.cache.max_rows_per_fetch or rows_per_fetch)
  end
  local at = first + 1 -- the place of the next believed text, which its key stands just before
  for start = 1, #keys, rows_per_fetch do
    local docs = fetch_rows(shard, keys, start, math.min(start + rows_per_fetch - 1, #keys))
    for i = 1, #docs do
      local text = docs[i] or ''
      if text ~= '' and bytes > max_bytes then
        stop('large', shard.prefix)
      elseif text ~= ARGV[at] then
        wrong[#wrong + 1] = ARGV[at - 1]
        wrong[#wrong + 1], ARGV[at] = text, text
      end
      bytes, at = bytes + #text, at + 2
    end
  end
  return wrong, bytes
end
