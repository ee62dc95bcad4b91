-- Runs a write's guards. A guard is a lookup, such as one for a unique value or for a deleted row's children, that may
-- find only the rows which the client has considered. Any other row means that the write must be worked out again.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
--
-- A lookup is a list of parts, each a way to find some rows. `run_lookup_unpaged` runs one in this script, and hands
-- each batch of documents to `take`, which returns the bytes that it holds and whether it has enough.
--
-- Expects in scope, or includes:
--   write/write.lua: rare
-- lib/shard.lua describes the fields of a `shard`.

-- Tells whether a part looks for values in a sorted set that has none of them. That is the usual case, and showing it
-- costs much less than defining the lookups. A member is a value's token, NUL and a row's key.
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
  local parts, log_position = {}, write_part.meta[2] or '0-0'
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
  local run_guards = rare().lookups().run_lookup_unpaged
  if not shard.cache then
    rare().open_shard(shard)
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
    return bytes, #unknown >= most or bytes >= most * 5000
  end
  -- A lookup that will be run `again` for what it finds leaves the check of the RediSearch index to the run that finds
  -- nothing.
  shard.cache.must_finish_in_script, shard.cache.defer_index_check = true, not shard.all_rows_index
  for _, part in ipairs(write_part.guards) do
    shard.cache.defer_index_check = shard.cache.defer_index_check and part.again
  end
  run_guards(shard, lookup, 1000, max_bytes, take)
  shard.cache.defer_index_check = nil
  -- The op `inspect` makes the check that was put off, and scans the table if RediSearch was not answering.
  if shard.cache.index_check_pending and #unknown == 0 then
    run_guards(shard, { { op = 'inspect' } }, 1000, max_bytes, take)
  end
  if bytes > 0 and max_bytes < 0 then
    rare().stop('large', shard.prefix)
  end
  return unknown, bytes
end
