-- Runs a write's guards. A guard is a lookup, such as one for a unique value or for a deleted row's children, that may
-- find only the rows which the client has considered. Any other row means that the write must be worked out again.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
--
-- A lookup is a list of parts, each a way to find some rows. `run_lookup_unpaged` runs one in this script, and hands
-- each batch of documents to `take`, which returns the bytes that it holds and whether it has enough.
--
-- Expects in scope, or includes:
--   lookups/unpaged.lua: run_lookup_unpaged
-- lib/shard.lua describes the fields of a `shard`.
--#include lookups/unpaged

-- Returns the lookup without the parts that the client has run since the shard was last written.
-- Such a part's `unless_log_at` is the change log's position at that time, which every write moves.
local function parts_to_run(shard, lookup)
  local parts = {}
  for _, part in ipairs(lookup) do
    parts[#parts + 1] = part.unless_log_at ~= shard.reply.log_position and part or nil
  end
  return parts
end

-- Returns up to about `most` rows that the lookup finds and that are not in the set `known`, and their bytes.
-- They are added to `known`. Stops as 'large' if they take over `max_bytes` bytes before the lookup's end.
local function unknown_rows(shard, lookup, known, most, max_bytes)
  local unknown, bytes = {}, 0
  local function take(docs)
    for _, doc in ipairs(docs) do
      if not known[doc] then
        unknown[#unknown + 1], known[doc], bytes = doc, true, bytes + #doc
      end
    end
    return bytes, #unknown >= most or bytes >= most * 5000
  end
  -- A lookup that will be run `again` for what it finds leaves the check of the RediSearch index to the run that finds
  -- nothing.
  shard.cache.must_finish_in_script, shard.cache.defer_index_check = true, not shard.all_rows_index
  for _, part in ipairs(lookup) do
    shard.cache.defer_index_check = shard.cache.defer_index_check and part.again
  end
  run_lookup_unpaged(shard, parts_to_run(shard, lookup), 1000, max_bytes, take)
  shard.cache.defer_index_check = nil
  -- The op `inspect` makes the check that was put off, and scans the table if RediSearch was not answering.
  if shard.cache.index_check_pending and #unknown == 0 then
    run_lookup_unpaged(shard, { { op = 'inspect' } }, 1000, max_bytes, take)
  end
  return unknown, bytes
end
