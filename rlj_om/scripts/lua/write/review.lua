-- Counts a shard's log towards the budget, every few seconds or kilobytes. It is part of append.lua.
--#include write/budget
--#include write/expiring
--#constants WIDE_ROW LARGE_ROW META LOG LOGS LOGGED OWN_DEADLINES

-- Makes room for `bytes` more in a shard's log. Returns whether they fit, the credit for later writes,
-- and a function to call with the log's new position.
local function review(budget, prefix, items, bytes, written, clock, full)
  local place, key, meta = chosen(budget.places), prefix .. LOG, prefix .. META
  assert(redis.acl_check_cmd('PEXPIREAT', key, '0'), 'NOPERM this user may not run PEXPIREAT')
  local queue, logs = place .. LOGGED, place .. LOGS
  if full then
    empty_logs(place)
  end
  local oldest, newest = stretch(queue, 0), stretch(queue, -1)
  local total = newest and newest.stop or 0
  local allowed = full and 0 or allowance(oldest and total - oldest.start or 0, written) / budget.sharers
  local fits = bytes <= allowed and not full
  local room = fits and allowed - bytes or allowed
  while oldest and (total - oldest.start > room or math.abs(clock - oldest.time) > KEEP_MS) do
    redis.pcall('XTRIM', oldest.key, 'MINID', oldest.id)
    redis.call('ZREM', queue, oldest.member)
    oldest = stretch(queue, 0)
  end
  if not fits then
    redis.pcall('XTRIM', key, 'MAXLEN', 0)
  end

  return fits, math.floor(math.min(CREDIT_BYTES, allowed / 16)), function(time, offset)
    local noted = redis.call('HMGET', meta, 'log_counted', 'widest')
    local size = math.max(0, fits and math.min(offset - (noted[1] or 0), bytes + 2 * CREDIT_BYTES) or 0) + 256
    local widest = math.floor(2 * written / math.max(#items, 2))
    widest = widest <= LARGE_ROW and widest or 0
    for i = 2, #items, 2 do
      widest = math.max(widest, #items[i] <= LARGE_ROW and #items[i] or 0)
    end
    if widest > math.max(WIDE_ROW, noted[2] or 0) then
      redis.call('HSET', meta, 'widest', widest)
    end
    redis.call('HSET', meta, 'log_counted', offset)
    redis.call('ZADD', queue, total + size, string.format('%d %d %d-%d %s', size, clock, time, offset + 1, key))
    redis.call('ZREMRANGEBYSCORE', logs, '-inf', clock - REVIEW_MS)
    redis.call('ZADD', logs, clock + KEEP_MS, key)
    for _, name in ipairs({ key, queue, logs }) do
      expire_at(name, clock + KEEP_MS)
    end
    if place == '' and may_count_deadlines() then
      expire_at(OWN_DEADLINES, clock + KEEP_MS)
    end
  end
end
