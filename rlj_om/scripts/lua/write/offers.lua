-- Hands the head of a queue out among processes, so that they do not all try for the same rows. It is only advice.
-- Returns an Offered, or {status, key, detail}.
--#include lib/common
--#include write/expiring
--#arguments OfferArguments
--#record OffersReply

local LASTS_MS = 250 -- an offer, or a refill; a row that was handed out is not offered again for twice that
local REFILL_MS = 50 -- between refills from a short queue, and before an offer ends

local offered, taken, refilling, last = prefix .. ':rows', prefix .. ':taken', prefix .. ':refill', prefix .. ':last'

local function refill(clock)
  call('ZREMRANGEBYSCORE', taken, '-inf', clock - 2 * LASTS_MS)
  local rows, digests = {}, {}
  for i = REST, #ARGV do
    digests[#digests + 1] = redis.sha1hex(ARGV[i])
  end
  for i, when in ipairs(#digests > 0 and call('ZMSCORE', taken, unpack(digests)) or {}) do
    rows[#rows + 1] = not when and ARGV[REST + i - 1] or nil
  end
  call('DEL', offered)
  if #rows > 0 then
    call('RPUSH', offered, unpack(rows))
    expire_at(offered, clock + LASTS_MS)
  end
  if #digests == tonumber(stretch) then
    call('DEL', refilling)
  else -- the queue is short, and reading it again at once would add nothing
    call('SET', refilling, 'done', 'PX', REFILL_MS)
  end
end

return answer(function()
  local clock = now()
  if refills == '1' then
    refill(clock)
  end
  local rows, marks = call('LPOP', offered, wanted) or {}, {}
  for i, row in ipairs(rows) do
    marks[2 * i - 1], marks[2 * i] = clock, redis.sha1hex(row)
  end
  if #rows > 0 then
    call('ZADD', taken, unpack(marks))
    expire_at(taken, clock + 2 * LASTS_MS)
  end
  local low = refills == '0' and (call('LLEN', offered) < stretch / 4 or call('PTTL', offered) < REFILL_MS)
  local state = low and call('SET', refilling, 'begun', 'NX', 'GET', 'PX', LASTS_MS)
  local before = call('SET', last, caller, 'GET', 'PX', LASTS_MS)
  return OffersReply({
    status = 'ok',
    rows = rows,
    refill = low and not state and 1,
    waits = state == 'begun' and #rows == 0 and 1,
    rivals = before and before ~= caller and 1,
  })
end)
