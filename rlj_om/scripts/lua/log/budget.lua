-- Sizes the one memory budget that the change logs of all tables share, and reads how much of it is used.
-- log/review.lua charges a log to the budget and trims the oldest entries. log/trim.lua empties the logs of a full
-- server.
--
-- `rlj:logs` lists the logs by the time at which they expire. `rlj:logged` queues stretches of them,
-- scored by the bytes logged so far; each is "<bytes> <time> <id after its end> <log>". A `place` is what stands
-- before those two names.
--
-- A change log is a stream of the old versions of changed rows. A stretch is the entries that one log gained between
-- two reviews of its size. LOGS and LOGGED are the two names above.
--
-- Expects in scope, or includes:
--   lib/memory.lua: memory_info
--#include lib/memory
--#constants LOGS LOGGED

local MOST_BYTES = 64 * 2 ^ 20
local UNKNOWN_BYTES = 8 * 2 ^ 20 -- where a host does not tell its memory
local CREDIT_BYTES = 2 ^ 15 -- the credit that a review grants at most: bytes to log before the next one is due

-- Returns the first place that this user may write. A user who is kept to a prefix shares a budget within it.
local function writable_place(places)
  for _, place in ipairs(places) do
    if redis.acl_check_cmd('ZADD', place .. LOGGED, '0', '') then
      return place
    end
  end
  return places[#places]
end

-- Returns the bytes that the logs may take: a twentieth of maxmemory, and a quarter of what the data leaves free.
-- `logged` is what they take now, and `written` is what the present write is about to add to the data.
local function allowed_log_bytes(logged, written)
  local used, limit = memory_info()
  if not used or limit == 0 then
    return used and MOST_BYTES or UNKNOWN_BYTES
  end
  -- A server that is kept full, as a cache is, still allows long reads beside light writes.
  return math.min(MOST_BYTES, limit / 20, math.max(limit / 2000, (limit - used + logged - written) / 4))
end

-- Returns the oldest stretch in the queue (for rank 0) or the newest (for -1), or nil if there is none.
-- `start` and `stop` are the running total of bytes before and after it. Trimming the log `key` up to `id` removes it.
local function queued_stretch(queue, rank)
  local found = redis.call('ZRANGE', queue, rank, rank, 'WITHSCORES')
  if found[1] then
    local bytes, time, id, key = found[1]:match('^(%d+) (%d+) (%S+) (.*)')
    return { member = found[1], start = found[2] - bytes, stop = found[2] + 0, time = time, id = id, key = key }
  end
end

-- Returns the bytes of all the stretches in the queue.
local function logged_bytes(queue)
  local oldest = queued_stretch(queue, 0)
  return oldest and queued_stretch(queue, -1).stop - oldest.start or 0
end

-- Empties every log that shares this place's budget.
local function empty_logs(place)
  for _, key in ipairs(redis.call('ZRANGE', place .. LOGS, 0, -1)) do
    redis.pcall('XTRIM', key, 'MAXLEN', 0) -- it may be another user's
  end
  redis.call('ZREMRANGEBYSCORE', place .. LOGGED, '-inf', '+inf')
end
