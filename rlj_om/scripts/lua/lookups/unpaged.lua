-- Runs a lookup within one script, whatever the budget of work, as a write or a transaction must.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`. `call`
-- runs a Redis command. `stop` ends the script with an error status, which `run_script` makes its reply.
--
-- A lookup is a list of parts, each a way to find some rows. `run_lookup` works through them until it has `most` rows
-- or has spent `work_left`, and returns the rows' documents and the unfinished parts.
--
-- Expects in scope, or includes:
--   lib/common.lua: stop
--   read/page.lua: run_lookup, work_left
-- lib/shard.lua describes the fields of a `shard`.
--#include lookups/definitions

-- Runs a lookup in pages of `most` rows, and returns the parts of it that are left.
-- `take` is called with each page's documents. It returns the bytes that it holds so far, and whether it has enough.
-- Stops as 'large' if those bytes pass `max_bytes` before the lookup's end. read/page.lua describes `sifting`.
local function run_lookup_unpaged(shard, lookup, most, max_bytes, take, sifting)
  local bytes, enough = 0, false
  max_bytes = math.max(max_bytes or math.huge, 0)
  while #lookup > 0 and bytes <= max_bytes and not enough do
    local docs
    work_left = 2 ^ 15
    docs, lookup = run_lookup(shard, lookup, most, sifting)
    bytes, enough = take(docs)
  end
  for _, part in ipairs(lookup) do -- no RediSearch cursor may outlive the script
    if part.op == 'cursor' then
      redis.pcall('FT.CURSOR', 'DEL', shard.search_index, part.id)
    end
  end
  if #lookup > 0 and bytes > max_bytes then
    stop('large', shard.prefix)
  end
  return lookup
end
