-- Runs a write's guards. A guard is a lookup, such as one for a unique value or for a deleted row's children, that may
-- find only the rows which the client has considered. Any other row means that the write must be worked out again.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
--
-- A lookup is a list of parts, each a way to find some rows. `run_lookup_unpaged` runs one in this script, and hands
-- each batch of documents to `take`, which returns the bytes that it holds and whether it has enough.
--
-- Expects in scope, or includes:
--   write/write.lua: rare_steps
-- lib/shard.lua describes the fields of a `shard`.

-- Tells whether a part looks for values in a sorted set that has none of them. That is the usual case, and showing it
-- costs much less than defining the lookups. The part's `index` names the set, and its `tokens` are the values as they
-- are spelt there. A member is a token, NUL and a row's key.
local function finds_no_entry(prefix, part)
  if not (part.tokens and (part.op == 'equal' or part.op == 'bucket')) then
    return false
  end
  for name in pairs(part) do -- any other field may widen the ranges
    if not (' op index tokens bucket keys one again unless_log_at '):find(' ' .. name .. ' ', 1, true) then
      return false
    end
  end
  local key = prefix .. part.index
  for _, token in ipairs(part.tokens) do
    if redis.pcall('ZLEXCOUNT', key, '[' .. token, '(' .. token .. '\1') ~= 0 then
      return false
    end
  end
  return true
end

-- Returns the guards of a write's part, without the parts that are known to find nothing new.
-- One that the client has run has the change log's position at that time in `unless_log_at`. Every write moves that.
local function parts_to_run(write_part)
  local parts = {}
  local log_position = write_part.meta[2] or '0-0' -- write/write.lua has read the id of the log's last entry
  for _, part in ipairs(write_part.guards) do
    if part.unless_log_at ~= log_position and not finds_no_entry(write_part.shard.prefix, part) then
      parts[#parts + 1] = part
    end
  end
  return parts
end

-- Returns up to about `most` rows that the guards of a write's part find, and their bytes. It leaves out the part's own
-- rows, whose keys and texts are in ARGV[first..last]. Stops as 'large' if they take over `max_bytes` bytes.
local function unknown_rows(write_part, first, last, most, max_bytes)
  local shard, lookup, unknown, bytes = write_part.shard, parts_to_run(write_part), {}, 0
  if not lookup[1] then
    return unknown, bytes
  end
  local run_guards = rare_steps().lookups().run_lookup_unpaged
  if not shard.cache then
    rare_steps().open_shard(shard)
  end
  local known = {}
  for at = first + 1, last, 2 do
    known[ARGV[at]] = true
  end
  local function take(docs)
    for _, doc in ipairs(docs) do
      if not known[doc] then
        unknown[#unknown + 1], known[doc], bytes = doc, true, bytes + #doc
      end
    end
    local has_enough = #unknown >= most or bytes >= most * 5000 -- fewer will do if they are large
    return bytes, has_enough
  end
  -- Checking that the RediSearch index is complete is costly. A part marked `again` is repeated by the client until it
  -- finds no new row, so if all are, only that last run checks. A table of hashes (`all_rows_index`) always does.
  local can_defer_check = not shard.all_rows_index
  for _, part in ipairs(write_part.guards) do
    can_defer_check = can_defer_check and part.again
  end
  shard.cache.must_finish_in_script, shard.cache.defer_index_check = true, can_defer_check
  run_guards(shard, lookup, 1000, max_bytes, take)
  shard.cache.defer_index_check = nil
  -- The op `inspect` makes the check that was put off, and scans the table if RediSearch was not answering.
  if shard.cache.index_check_pending and #unknown == 0 then
    run_guards(shard, { { op = 'inspect' } }, 1000, max_bytes, take)
  end
  if bytes > 0 and max_bytes < 0 then -- the write had read more than it may before these rows
    rare_steps().stop('large', shard.prefix)
  end
  return unknown, bytes
end
