-- Checks that what a transaction has read is still true, by reading it again.
--
-- A Recheck is one of these; write_protocol.py has the details:
--   {position, before}                   The shard's change log must not have moved, nor a row have expired.
--   {counted, count}                     A count must be the same.
--   {counted, digests}                   The counts or sums by group that it asks for must have this one digest.
--   {counted, postings, digests}         A full-text index must be exact, and some words' postings have these digests.
--   {lookup, digests, most, following}   A lookup must give just the rows with these SHA-1 digests. It may also have a
--                                        number of rows `skipped` by rank, and keys that were `sifted_out`.
--   {sifted}                             Some sieves must give the same verdicts on the same keys.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
--
-- `position` is the id of the change log's last entry when the shard was read, and `before` the first deadline among
-- its rows. `counted` names rows to count in an index. A lookup is a list of parts, each a way to find some rows. If
-- the read took only its first `most` rows, `following` is the index bound at which it stopped. `clock` is the server's
-- time. A sieve tests an exists() on primary keys inside Redis, and its verdict on a key is pass, fail or unsure. A
-- posting is a full-text index's record that one row has one term.
--
-- Expects in scope, or includes:
--   lib/shard.lua: open_shard
--   lookups/unpaged.lua: run_lookup_unpaged
--   lookups/usable_keys.lua: key_in_name
--   read/page.lua: run_step
--   read/shared.lua: rank_functions, work_budget
--   read/sieve.lua: are_current, keys_passing_all, spell_verdicts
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

-- Returns a `sifting`, which filters a page's keys before their rows are fetched (see read/page.lua). It drops just
-- these keys, whose rows the read never saw, and counts them among the page's rows, so that it ends where the read did.
local function sifting_out(shard, keys)
  --#include lookups/usable_keys
  local is_dropped, sifting = {}, { tested = 0, kept = 0, most_tested = math.huge, dropped_keys_take_room = true }
  for _, key in ipairs(keys) do
    is_dropped[key] = true
  end
  function sifting.sift(names, first, last, named)
    local kept = {}
    for i = first, last do
      kept[#kept + 1] = not is_dropped[named and key_in_name(shard, names[i]) or names[i]] and names[i] or nil
    end
    return kept
  end
  return sifting
end

-- Returns the unexpired rows of a lookup, and the parts of it that are left.
-- With `most` it reads one page. Without, it runs to the end, and stops as 'large' past `max_bytes` bytes.
local function live_rows(shard, lookup, most, clock, max_bytes, sifting)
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
  end, sifting)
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
  for _, end_row in ipairs(reply[4] or {}) do -- the rows with each group's `min` or `max`
    docs[#docs + 1] = end_row
  end
  local head = table.concat(counts, ',') .. '\n' .. changed_rows
  return redis.sha1hex(docs[1] and head .. '\n' .. table.concat(docs, '\n') or head)
end

-- Tells whether the postings that each of these parts reads have the digest in the same place.
-- A page has a part's number and a list of its postings in turn. The newest come first, and the client reverses them.
local function are_postings_unchanged(shard, parts, digests)
  local pieces = {}
  for number = 1, #parts do
    pieces[number] = {}
  end
  run_lookup_unpaged(shard, parts, math.huge, nil, function(page)
    for i = 1, #page, 2 do
      for _, piece in ipairs(page[i + 1]) do
        table.insert(pieces[page[i]], piece)
      end
    end
    return 0, false -- no bytes to count against a limit, and go on to the end
  end)
  for number, newest_first in ipairs(pieces) do
    local oldest_first = {}
    for i = #newest_first, 1, -1 do
      oldest_first[#oldest_first + 1] = newest_first[i]
    end
    if redis.sha1hex(table.concat(oldest_first)) ~= digests[number] then
      return false
    end
  end
  return true
end

-- Tells whether sieves give each batch of keys the verdicts that it has beside it. Their links are in these `shards`.
-- The batches are those of the read, since what a sieve can be sure of depends on the other keys in a batch.
local function are_verdicts_unchanged(shards, sieves, batches)
  --#include read/replies
  --#include read/sieve
  for _, shard in ipairs(shards) do
    open_shard(shard)
  end
  if not are_current(sieves) then -- one of their tables still lists a row that has expired
    return false
  end
  for _, batch in ipairs(batches) do
    local keys, verdicts = unpack(batch)
    if spell_verdicts(keys, keys_passing_all(sieves, keys)) ~= verdicts then
      return false
    end
  end
  return true
end

-- Tells whether a Recheck's lookup gives the same rows, and begins and ends where it did.
local function is_lookup_unchanged(shard, recheck, clock)
  shard.reply.skipped_rows, shard.cache.may_confirm_later = nil, nil -- an earlier recheck may have set these
  local sifting = recheck.sifted_out and sifting_out(shard, recheck.sifted_out)
  local rows, parts_left = live_rows(shard, recheck.lookup, recheck.most, clock, nil, sifting)
  local stopped_at = parts_left[1] and (parts_left[1].start or '') -- nil, like `following`, if the lookup has ended
  local skips_as_many = (shard.reply.skipped_rows or 0) == (recheck.skipped or 0)
  return skips_as_many and stopped_at == recheck.following and match_digests(rows, recheck.digests or {})
end

-- Tells whether one Recheck passes.
local function is_unchanged(shard, recheck, clock)
  if recheck.position then
    return recheck.position == shard.reply.log_position and clock < (recheck.before or math.huge)
  elseif recheck.sifted then
    return are_verdicts_unchanged(recheck.sifted.shards, recheck.sifted.sieves, recheck.sifted.batches)
  elseif recheck.counted and recheck.digests and not recheck.postings then
    return summary_digest(shard, recheck.counted) == recheck.digests[1]
  elseif recheck.counted then
    shard.cache.may_confirm_later = true -- the read has confirmed the rows that are too many for this script
    local total = lazy_rank_functions().total_rows(shard, recheck.counted)
    if recheck.postings then -- there is a total only if the index lists exactly the table's rows
      return total ~= nil and are_postings_unchanged(shard, recheck.postings, recheck.digests)
    end
    return total == recheck.count
  end
  return is_lookup_unchanged(shard, recheck, clock)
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
