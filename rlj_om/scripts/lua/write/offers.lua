-- Script: hands the head of a queue out among processes, so that they do not all try to claim the same rows.
-- The queue is a query whose rows workers take as jobs. One caller reads its first rows (a "stretch") and sends them
-- here, where they are "on offer" for a moment, each to one caller. That is only advice: a claim is an ordinary write.
--
-- Arguments (OfferArguments): the `prefix` of its keys; the `caller`; how many rows are `wanted`; the `stretch` of rows
--   that a refill reads; and `refills`, 1 if the rows from ARGV[REST] on are to replace those on offer.
-- Result (OffersReply): the rows; `refill` if this caller is to read the next stretch; `waits` if there is no row until
--   another caller has done so; `rivals` if another caller came last.
-- Errors: wrongtype, refused.
--
-- `call` runs a Redis command. `stop` ends the script with an error status, which `run_script` makes its reply. The
-- `#arguments` line below makes each argument a local of that name. A `#record` line defines the function that packs
-- named fields into a reply.
--
-- REST is the place in ARGV after the named arguments. `offered` is the list of rows on offer, `taken` a sorted set of
-- the digests of those handed out, by time, and `refilling` a short-lived lock on reading the next stretch. The lock is
-- 'begun' while a caller reads, and 'done' for a moment after one has found the queue short.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/common.lua: call, run_script
--#include lib/common
--#arguments OfferArguments
--#record OffersReply

local LASTS_MS = 250 -- an offer, or a refill; a row that was handed out is not offered again for twice that
local REFILL_MS = 50 -- between refills from a short queue, and before an offer ends

local offered, taken, refilling, last_caller_key =
  prefix .. ':rows', prefix .. ':taken', prefix .. ':refill', prefix .. ':last'

-- Puts the rows in ARGV on offer, except those that were handed out a moment ago.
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
    redis.call('PEXPIREAT', offered, clock + LASTS_MS)
  end
  local is_whole_stretch = #digests == tonumber(stretch)
  if is_whole_stretch then
    call('DEL', refilling)
  else -- the queue is short, and reading it again at once would add nothing
    call('SET', refilling, 'done', 'PX', REFILL_MS)
  end
end

return run_script(function()
  local clock = now()
  if refills == '1' then
    refill(clock)
  end
  local rows, scored_digests = call('LPOP', offered, wanted) or {}, {}
  for i, row in ipairs(rows) do
    scored_digests[2 * i - 1], scored_digests[2 * i] = clock, redis.sha1hex(row)
  end
  if #rows > 0 then
    call('ZADD', taken, unpack(scored_digests))
    redis.call('PEXPIREAT', taken, clock + 2 * LASTS_MS)
  end
  local needs_refill = refills == '0' and (call('LLEN', offered) < stretch / 4 or call('PTTL', offered) < REFILL_MS)
  -- This is false if the caller gets the lock, and otherwise what the lock says.
  local refill_state = needs_refill and call('SET', refilling, 'begun', 'NX', 'GET', 'PX', LASTS_MS)
  local previous_caller = call('SET', last_caller_key, caller, 'GET', 'PX', LASTS_MS)
  return OffersReply({
    status = 'ok',
    rows = rows,
    refill = needs_refill and not refill_state and 1,
    waits = refill_state == 'begun' and #rows == 0 and 1,
    rivals = previous_caller and previous_caller ~= caller and 1,
  })
end)
