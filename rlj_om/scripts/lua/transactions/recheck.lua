-- Checks that what a transaction has read is still true, by reading it again.
--
-- A Recheck is one of these; write_protocol.py has the details:
--   {position, before}                   The shard's change log must not have moved, nor a row have expired.
--   {counted, count}                     A count must be the same.
--   {counted, digests}                   The counts or sums by group that it asks for must have this one digest.
--   {lookup, digests, most, following}   A lookup must give just the rows with these SHA-1 digests.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
--
-- `position` is the id of the change log's last entry when the shard was read, and `before` the first deadline among
-- its rows. `counted` names rows to count in an index. A lookup is a list of parts, each a way to find some rows. If
-- the read took only its first `most` rows, `following` is the index bound at which it stopped. `clock` is the server's
-- time.
--
-- Expects in scope, or includes:
--   lookups/unpaged.lua: run_lookup_unpaged
--   read/page.lua: run_step
--   read/shared.lua: rank_functions, work_budget
-- lib/shard.lua describes the fields of a `shard`.
--#include lookups/unpaged
--#constants EXPIRES_MARK EXPIRES

-- Returns the functions that count and skip rows by rank. They are seldom needed, so they are defined at first use.
local function lazy_rank_functions()
  --#include read/shared
  work_budget = 2 ^ 15 -- for the rows of a window or of groups. The read had less, so what it fetched will fit
  lazy_rank_functions = rank_functions
  return rank_functions()
end

-- Stands in for the step that reads the rows of an offset and a limit by their ranks, until that is defined.
function run_step.window(...)
  return lazy_rank_functions().window(...)
end

-- Tells whether a row's deadline, which is its member EXPIRES, has passed.
-- Where each row is a Redis key of its own (there is a `row_prefix`), Redis removes such a row itself.
local function has_expired(shard, doc, clock)
  if shard.row_prefix or not doc:find(EXPIRES_MARK, 1, true) then
    return false
  end
  local ok, row = pcall(cjson.decode, doc)
  return ok and type(row[EXPIRES]) == 'number' and row[EXPIRES] <= clock
end

-- Returns the unexpired rows of a lookup, and the parts of it that are left.
-- With `most` it reads one page. Without, it runs to the end, and stops as 'large' past `max_bytes` bytes.
local function live_rows(shard, lookup, most, clock, max_bytes)
  -- While this flag is set, no step of the lookup may put work off to a later page.
  local rows, previous_flag, bytes = {}, shard.cache.must_finish_in_script, 0
  shard.cache.must_finish_in_script = not most
  lookup = run_lookup_unpaged(shard, lookup, most or math.huge, max_bytes, function(docs)
    for _, doc in ipairs(docs) do
      if not has_expired(shard, doc, clock) then
        rows[#rows + 1] = doc
      end
      bytes = bytes + #doc
    end
    local has_enough = most ~= nil -- one page is all that is wanted
    return bytes, has_enough
  end)
  shard.cache.must_finish_in_script = previous_flag
  return rows, lookup
end

-- Tells whether the rows, which may repeat, are just those with these digests.
local function match_digests(rows, digests)
  local expected, seen, unmatched = {}, {}, 0
  for _, digest in ipairs(digests) do
    if not expected[digest] then
      expected[digest], unmatched = true, unmatched + 1
    end
  end
  for _, doc in ipairs(rows) do
    if not seen[doc] then
      if not expected[redis.sha1hex(doc)] then
        return false
      end
      seen[doc], unmatched = true, unmatched - 1
    end
  end
  return unmatched == 0
end

-- Returns the digest of what the indexes give for a request of read/summary.lua, or nil if they cannot answer.
-- transactions/footprints.py makes the same text of the reply that the read was given.
local function summary_digest(shard, asked)
  local reply = lazy_rank_functions().summarize(shard, asked)
  if not reply then
    return nil
  end
  local docs, counts, changed_rows = reply[1] or {}, reply[2] or {}, reply[3] -- the first fields of a SummaryReply
  for _, end_row in ipairs(reply[4] or {}) do
    docs[#docs + 1] = end_row
  end
  local head = table.concat(counts, ',') .. '\n' .. changed_rows
  return redis.sha1hex(docs[1] and head .. '\n' .. table.concat(docs, '\n') or head)
end

-- Tells whether one Recheck passes.
local function is_unchanged(shard, recheck, clock)
  if recheck.position then
    return recheck.position == shard.reply.log_position and clock < (recheck.before or math.huge)
  elseif recheck.counted and recheck.digests then
    return summary_digest(shard, recheck.counted) == recheck.digests[1]
  elseif recheck.counted then
    shard.cache.may_confirm_later = true -- the read has confirmed the rows that are too many for this script
    return lazy_rank_functions().total_rows(shard, recheck.counted) == recheck.count
  end
  local rows, parts_left = live_rows(shard, recheck.lookup, recheck.most, clock)
  local stopped_at = parts_left[1] and (parts_left[1].start or '') -- nil, like `following`, if the lookup has ended
  return stopped_at == recheck.following and match_digests(rows, recheck.digests or {})
end

-- Returns the numbers of the rechecks that fail.
local function failed_rechecks(shard, rechecks, clock)
  local numbers = {}
  for number, recheck in ipairs(rechecks) do
    if not is_unchanged(shard, recheck, clock) then
      numbers[#numbers + 1] = number
    end
  end
  return numbers
end
