-- Carries out the commands of a write that Redis does not know, each of which comes to several Redis commands.
--
-- A write goes through its commands twice, with two values of `action`: first `reason_to_fail` (write/apply.lua), which
-- only checks, and then `run`. In the `apply_to_` functions the command is ARGV[at + 1..last]. When checking, they try
-- samples of the Redis commands that it comes to, and return the first status, key and detail of a failure.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   text/postings.lua: apply_postings_command
--   write/rollup_totals.lua: apply_rollup_command
--   write/write.lua: rare_steps
--#constants TOTALS POSTINGS TERMS FEED FEED_EXPIRING FEED_FIELDS FIELD_EXPIRES_MARK

local run = redis.call
local change_rollup -- defined at first use, and then kept for the table's other rollups

-- `TALLY set member...` and `UNTALLY set member...` change a rollup.
-- A rollup is a sorted set with a member for each row, and a hash (TOTALS) of counts and sums by group.
local function apply_to_rollup(action, at, last)
  if action == run then
    if not change_rollup then
      --#include write/rollup_totals
      change_rollup = apply_rollup_command
    end
    return change_rollup(at, last)
  end
  local set = ARGV[at + 2]
  local totals = set .. TOTALS
  local status, key, detail = action(ARGV[at + 1] == 'TALLY' and 'ZADD' or 'ZREM', set, '0', '')
  if not detail then
    status, key, detail = action('HSET', totals, '', '')
  end
  if not detail then
    return action('HDEL', totals, '')
  end
  return status, key, detail
end

-- `POST set member...`, `UNPOST set member...` and `REPOST set (old new terms)...` change a full-text index.
-- That is a sorted set of rows, a sorted set of their terms (TERMS), and a hash of each term's rows (POSTINGS).
local function apply_to_postings(action, at, last)
  if action == run then
    --#include text/postings
    return apply_postings_command(at, last)
  end
  local set = ARGV[at + 2]
  local hash = set .. POSTINGS
  for _, command in ipairs({
    { 'ZADD', set, '0', '' },
    { 'ZREM', set .. TERMS, '' },
    { 'HMGET', hash, '' },
    { 'HSET', hash, '', '' },
    { 'HSETNX', hash, '', '' },
    { 'HINCRBY', hash, '', '0' },
    { 'HDEL', hash, '' },
  }) do
    local status, key, detail = action(unpack(command))
    if detail then
      return status, key, detail
    end
  end
end

-- `EXPIRED prefix key...` adds a delete to the feed for each of these absent rows that has left a copy behind.
-- The feed is the table's stream of changes. An entry has a row's key, its old document and its new one, joined by NUL.
-- Redis removes expired rows silently, so the hash FEED_EXPIRING keeps copies.
local function apply_to_expired(action, at, last)
  local copies = ARGV[at + 2] .. FEED_EXPIRING
  if action ~= run then
    local status, key, detail = action('HMGET', copies, '')
    if detail then
      return status, key, detail
    end
    return action('HDEL', copies, '') -- the inserts that follow have XADD checked
  end
  for place, copy in ipairs(run('HMGET', copies, unpack(ARGV, at + 3, last))) do
    if copy then
      rare_steps().expired_rows().add_delete(ARGV[at + 2], ARGV[at + 2 + place], copy)
    end
  end
end

-- Returns how many of a document's fields have a deadline.
local function count_field_deadlines(doc)
  return select(2, doc:gsub(FIELD_EXPIRES_MARK, ''))
end

-- `LAPSED prefix (key row deadline)...` adds an update to the feed for each row that has lost a field by expiry.
-- `row` is as it reads now, and `deadline` is its own, or 0. Its copy in FEED_FIELDS, which is removed, has the field.
local function apply_to_lapsed(action, at, last)
  local stream, copies = ARGV[at + 2] .. FEED, ARGV[at + 2] .. FEED_FIELDS
  if action ~= run then
    for _, command in ipairs({ { 'HGET', copies, '' }, { 'HDEL', copies, '' }, { 'XADD', stream, '*', '', '' } }) do
      local status, key, detail = action(unpack(command))
      if detail then
        return status, key, detail
      end
    end
    return
  end
  for i = at + 3, last, 3 do
    local key, row, deadline = ARGV[i], ARGV[i + 1], tonumber(ARGV[i + 2])
    local copy = run('HGET', copies, key)
    if copy then
      local has_lost_field = count_field_deadlines(copy) > count_field_deadlines(row)
      if has_lost_field and (deadline == 0 or deadline > now()) then -- and the row itself has not expired
        run('XADD', stream, '*', key, key .. '\0' .. copy .. '\0' .. row)
      end
      run('HDEL', copies, key)
    end
  end
end

-- Checks or runs the command in ARGV[at + 1..last].
local function apply_derived(action, at, last)
  local command = ARGV[at + 1]
  if command == 'TALLY' or command == 'UNTALLY' then
    return apply_to_rollup(action, at, last)
  elseif command == 'EXPIRED' then
    return apply_to_expired(action, at, last)
  elseif command == 'LAPSED' then
    return apply_to_lapsed(action, at, last)
  end
  return apply_to_postings(action, at, last)
end
