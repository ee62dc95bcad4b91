-- Writes the change log: a stream of the old versions of a shard's changed rows. From it a read of several pages sees
-- every row as it was when the read began.
-- An entry's id is "<time>-<offset>". The offset counts the bytes logged so far, and 32 more for each entry. An entry
-- holds the id before it, so that a gap shows, and keys and old documents in turn, joined by NUL.
--
-- A shard is one partition of a table, and its keys start with `prefix`. `clock` is the server's time in milliseconds.
--
-- Expects in scope, or includes:
--   log/review.lua: review_log
--#constants META LOG

-- Logs the old rows of a write's `part`. Its `changed` keys and old documents are in ARGV from `first` on, in turn, and
-- its new rows take `written` bytes. Its `budget` is JSON for `review_log`, which trims old entries to keep all logs
-- within their memory. With `full`, the server is out of memory, and every log is emptied.
-- The part's `meta` has fields of the shard's `rlj:meta`: 2, the id of the log's last entry; 3, when the log was last
-- reviewed; 4, the bytes that may be written before the next review.
-- Returns true if it has reviewed the log, which it does every few seconds or kilobytes.
local function append_to_log(part, clock, full)
  local KEEP_MS, REVIEW_MS = 60000, 5000 -- how long entries are kept, and the longest that a review may wait
  local ENTRY_BYTES = 2 ^ 15 -- an entry ends with the row that passes this
  local ARGV, prefix, meta, written = ARGV, part.shard.prefix, part.meta, part.written
  local key, id, bytes = prefix .. LOG, meta[2] or '0-0', 0
  local start, stop = part.first, part.first + 2 * part.changed - 1
  for at = start, stop do
    bytes = bytes + #ARGV[at] + 1
  end
  local time, offset = id:match('(%d+)-(%d+)')
  time, offset = math.max(time, clock), offset + 0 -- ids only rise, whatever the clock does

  -- Most writes only spend some of the credit that the last review gave, and so are small enough for one entry.
  -- If the stream has expired, XADD adds nothing, and the review below makes a new one with a deadline.
  local credit, reviewed_at = (meta[4] or 0) - bytes - written, meta[3] or 0
  local review_can_wait = not full and credit >= 0 and math.abs(clock - reviewed_at) <= REVIEW_MS
  if review_can_wait and part.changed > 0 then
    local added = string.format('%d-%d', time, offset + bytes + 32)
    if redis.call('XADD', key, 'NOMKSTREAM', added, 'after', id, 'rows', table.concat(ARGV, '\0', start, stop)) then
      redis.call('HSET', prefix .. META, 'log', added, 'log_credit', credit)
      return false
    end
  end

  --#include log/review
  local items, budget = {}, cjson.decode(part.budget)
  for at = start, stop do
    items[at - start + 1] = ARGV[at]
  end
  local fits, new_credit, record_position = review_log(budget, prefix, items, bytes, written, clock, full)
  if fits then
    local first, size = 1, 0
    for last = 2, #items, 2 do
      size = size + #items[last - 1] + #items[last] + 2
      if size > ENTRY_BYTES or last == #items then
        local previous_id = id
        offset = offset + size + 32
        id = string.format('%d-%d', time, offset)
        local rows = table.concat(items, '\0', first, last)
        redis.call('XADD', key, 'MINID', time - KEEP_MS, id, 'after', previous_id, 'rows', rows)
        first, size = last + 1, 0
      end
    end
  else -- the position moves all the same, so a reader finds the gap
    offset = offset + 32
    id = string.format('%d-%d', time, offset)
  end
  redis.call('HSET', prefix .. META, 'log', id, 'log_reviewed', clock, 'log_credit', new_credit)
  record_position(time, offset)
  return true
end
