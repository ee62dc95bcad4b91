-- Charges a shard's change log to the memory budget of all logs, and trims the oldest entries to make room.
-- log/append.lua includes it every few seconds or kilobytes, and between those spends the credit that it grants.
-- It also notes the size of the shard's widest row, from which readers decide how many rows to fetch at once.
--
-- A change log is a stream of the old versions of a shard's changed rows. Entries are kept for KEEP_MS at most. All
-- logs share two sorted sets: `logs` lists them, and `queue` has a "stretch" for each review, scored by the running
-- total of bytes. A stretch has that total before and after it (`start`, `stop`), its `time`, its log's `key`, and the
-- `id` up to which to trim that log.
--
-- Expects in scope, or includes:
--   log/append.lua: KEEP_MS, REVIEW_MS
--   log/budget.lua: CREDIT_BYTES, allowed_log_bytes, empty_logs, queued_stretch, writable_place
--#include log/budget
--#constants WIDE_ROW LARGE_ROW META LOG LOGS LOGGED

-- Makes room for `bytes` more in a shard's log. `items` are the keys and old documents to be logged, `written` is
-- the size of the new rows, and with `full` the server is out of memory, so that every log is emptied.
-- Returns whether the items fit, the credit for later writes, and a function to call with the log's new position.
-- `budget` has `places`, the prefixes under which the two sets may be kept, and `sharers`, the number of equal shares
-- into which the allowed memory is divided. With `feed_ms`, the table's feed of changes is trimmed too.
local function review_log(budget, prefix, items, bytes, written, clock, full)
  local place, key, meta = writable_place(budget.places), prefix .. LOG, prefix .. META
  assert(redis.acl_check_cmd('PEXPIREAT', key, '0'), 'NOPERM this user may not run PEXPIREAT')
  local queue, logs = place .. LOGGED, place .. LOGS
  if full then
    empty_logs(place)
  end
  local oldest, newest = queued_stretch(queue, 0), queued_stretch(queue, -1)
  local total = newest and newest.stop or 0
  local bytes_in_logs = oldest and total - oldest.start or 0
  local allowed = full and 0 or allowed_log_bytes(bytes_in_logs, written) / budget.sharers
  local fits = bytes <= allowed and not full
  local room = fits and allowed - bytes or allowed
  while oldest do
    local is_over_budget = total - oldest.start > room
    local is_too_old = math.abs(clock - oldest.time) > KEEP_MS
    if not (is_over_budget or is_too_old) then
      break
    end
    redis.pcall('XTRIM', oldest.key, 'MINID', oldest.id)
    redis.call('ZREM', queue, oldest.member)
    oldest = queued_stretch(queue, 0)
  end
  if not fits then
    redis.pcall('XTRIM', key, 'MAXLEN', 0)
  end
  if budget.feed_ms then
    --#include log/trim_feed
  end

  -- Queues the stretch that ends at the entry "<time>-<offset>", notes the widest row, and renews the keys' deadlines.
  local function record_position(time, offset)
    -- An offset counts the bytes that a log has had, and `log_counted` is the one at the last review.
    local noted = redis.call('HMGET', meta, 'log_counted', 'widest')
    local counted_offset, noted_widest = noted[1] or 0, noted[2] or 0
    local size = 256 -- of what was logged since the last review, with an allowance for its upkeep
    if fits then
      size = size + math.max(0, math.min(offset - counted_offset, bytes + 2 * CREDIT_BYTES))
    end
    -- Rows above LARGE_ROW are listed one by one, and do not count here.
    local average_new_row = math.floor(written / math.max(#items / 2, 1))
    local widest = average_new_row <= LARGE_ROW and average_new_row or 0
    for i = 2, #items, 2 do
      if #items[i] <= LARGE_ROW then
        widest = math.max(widest, #items[i])
      end
    end
    if widest > math.max(WIDE_ROW, noted_widest) then
      redis.call('HSET', meta, 'widest', widest)
    end
    redis.call('HSET', meta, 'log_counted', offset)
    local stretch = string.format('%d %d %d-%d %s', size, clock, time, offset + 1, key) -- bytes, time, id, key
    redis.call('ZADD', queue, total + size, stretch)
    redis.call('ZREMRANGEBYSCORE', logs, '-inf', clock - REVIEW_MS) -- a log's score is the time at which it expires
    redis.call('ZADD', logs, clock + KEEP_MS, key)
    for _, name in ipairs({ key, queue, logs }) do
      redis.call('PEXPIREAT', name, clock + KEEP_MS)
    end
  end

  local credit = math.floor(math.min(CREDIT_BYTES, allowed / 16))
  return fits, credit, record_position
end
