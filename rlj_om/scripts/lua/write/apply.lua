-- Checks that a write's listed commands cannot fail, and runs them.
-- The commands are in ARGV, each after its length.
--
-- A write goes through its commands twice, with two values of `action`: first `reason_to_fail`, which only checks, and
-- then `run`. In the `apply_to_` functions the command is ARGV[at + 1..last], and is one of this library's own. When
-- checking, they try samples of the Redis commands that it comes to, and return the first status, key and detail of a
-- failure.
--
-- Expects in scope, or includes:
--   text/postings.lua: apply_postings_command
--   write/rollup_totals.lua: apply_rollup_command

local ARGV = ARGV

--#constants TOTALS POSTINGS TERMS FEED FEED_EXPIRING

local key_with_checked_type -- the key that was last seen to have the right type

-- Returns the status, key and detail with which to stop, if the command could fail.
local function reason_to_fail(command, key, ...)
  local letter = key ~= key_with_checked_type and command:sub(1, 1)
  local wanted = letter == 'Z' and 'zset' or letter == 'H' and 'hash' or letter == 'X' and 'stream'
  if wanted then -- a size is a much cheaper reply than a type
    local sized = type(redis.pcall(letter == 'Z' and 'ZCARD' or letter == 'H' and 'HLEN' or 'XLEN', key)) == 'number'
    local found = sized and wanted or redis.call('TYPE', key).ok
    if found ~= wanted and found ~= 'none' then
      return 'wrongtype', key, found
    end
    key_with_checked_type = key
  end
  if not redis.acl_check_cmd(command, key, ...) then
    return 'refused', key, 'NOPERM this user may not run ' .. command
  end
end

local run = redis.call

-- `TALLY set member...` and `UNTALLY set member...` change a rollup.
-- A rollup is a sorted set with a member for each row, and a hash (TOTALS) of counts and sums by group.
local function apply_to_rollup(action, at, last)
  if action == run then
    --#include write/rollup_totals
    return apply_rollup_command(at, last)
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

-- `POST set member...` and `UNPOST set member...` change a full-text index.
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
-- The feed is the table's stream of changes. Redis removes expired rows silently, so FEED_EXPIRING keeps copies.
local function apply_to_expired(action, at, last)
  local stream, copies = ARGV[at + 2] .. FEED, ARGV[at + 2] .. FEED_EXPIRING
  if action ~= run then
    local status, key, detail = action('HMGET', copies, '')
    if detail then
      return status, key, detail
    end
    return action('HDEL', copies, '') -- the inserts that follow have XADD checked
  end
  for place, copy in ipairs(run('HMGET', copies, unpack(ARGV, at + 3, last))) do
    if copy then
      local key = ARGV[at + 2 + place]
      run('XADD', stream, '*', key, key .. '\0' .. copy .. '\0')
      run('HDEL', copies, key)
    end
  end
end

-- Calls `action` with each command in ARGV[at..stop], until it returns something.
local function each_command(at, stop, action)
  while at <= stop do
    local last, command, status, key, detail = at + ARGV[at], ARGV[at + 1], nil, nil, nil
    ARGV[at] = last - at -- reading a number from text is slow
    if command == 'TALLY' or command == 'UNTALLY' then
      status, key, detail = apply_to_rollup(action, at, last)
    elseif command == 'POST' or command == 'UNPOST' then
      status, key, detail = apply_to_postings(action, at, last)
    elseif command == 'EXPIRED' then
      status, key, detail = apply_to_expired(action, at, last)
    else
      status, key, detail = action(unpack(ARGV, at + 1, last))
    end
    if detail then
      return status, key, detail
    end
    at = last + 1
  end
end
