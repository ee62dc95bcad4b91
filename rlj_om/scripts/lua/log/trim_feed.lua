-- Drops the entries of a table's feed that have been kept for their time. It runs when the change log is reviewed.
--
-- A feed is a stream of a table's committed changes. This file is pasted into `review_log`, and uses its locals:
-- `clock` is the server's time, `budget.feed_ms` how long entries are kept, and `budget.feed_prefix` how the names of
-- the stream and of the table's metadata hash (META) start.
--
-- Expects in scope, or includes:
--   log/review.lua: budget, clock
--#constants META FEED FEED_TRIMMED

local stream, oldest_kept = budget.feed_prefix .. FEED, string.format('%d-0', math.max(clock - budget.feed_ms, 1))
local last_old = redis.pcall('XREVRANGE', stream, '(' .. oldest_kept, '-', 'COUNT', 1)[1]
if last_old then
  -- Readers take the noted id for the feed's start, so the entries themselves can go a bounded number at a time.
  redis.call('HSET', budget.feed_prefix .. META, FEED_TRIMMED, last_old[1])
  redis.pcall('XTRIM', stream, 'MINID', '~', oldest_kept)
end
