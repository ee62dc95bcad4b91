-- Script: does what a transaction asks of the server besides its commit. It reads and rechecks rows, or, if the request
-- has a `turn` (a ticket), it changes which rows are reserved; see write/turns.lua.
--
-- Argument: a TransactionRequest as JSON, {parts, most_bytes, turn, holds}.
-- Result (Outcome): the server's time, and one result for each part. Without a ticket, a part with
--   `lookup`    gives its live rows;
--   `rechecks`  gives the numbers of those that fail;
--   neither     gives the position of the shard's change log, and when its first row expires, or 0.
-- With a ticket, a part with
--   `renew`     extends the ticket's reservations, and gives their number;
--   `slot`      books a stretch of time at some contended rows, and gives the milliseconds until it begins;
--   neither     releases the ticket's reservations, and reserves the keys in `hold` if it has any. It gives 1; or 0,
--               with nothing reserved, if another ticket that is no higher than `request.holds` has one of them.
-- Errors: outdated, large, wrongtype, refused, evicted, and those of search/search_index.lua.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
--
-- A turn is a short reservation of a contended row. `request.turn` is {ticket, lasts}: the holder's place in the queue,
-- lowest first, and the milliseconds for which it reserves. The hash TURNS maps a row's key to "<ticket> <time at which
-- the turn ends>", and the field `turns` of META has the latest such time. A recheck repeats one of the transaction's
-- reads, and fails if the answer has changed.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/common.lua: call, integer_text, run_script
--   lib/shard.lua: open_shard
--   transactions/recheck.lua: failed_rechecks, live_rows
--   write/turns.lua: is_over, must_wait, note_last_end, release, reserve
-- lib/shard.lua describes the fields of a `shard`.
--#include transactions/recheck
--#record Outcome
--#constants META TURNS

local request = cjson.decode(ARGV[1])

-- Carries out one part of a request that has a ticket, and returns its result.
local function change_turns(part, clock)
  --#include write/turns
  local prefix, turn = part.shard.prefix, request.turn
  local last_end = call('HGET', prefix .. META, 'turns')

  -- Extends this ticket's turns that are not yet over, and returns their number.
  local function renew()
    local turns, own_keys = call('HGETALL', prefix .. TURNS), {}
    for i = 1, #turns, 2 do
      local holder, ends = turns[i + 1]:match('(%d+) (%d+)')
      if holder == turn.ticket and not is_over(ends, clock) then
        own_keys[#own_keys + 1] = turns[i]
      end
    end
    if #own_keys > 0 then
      reserve(prefix, own_keys, turn, last_end, clock)
    end
    return #own_keys
  end

  -- Books a stretch of time after the last one that another process has booked, and returns the wait until it begins.
  -- `slot` is {rows, process, lasts}: a name for the contended rows, who books, and for how many milliseconds.
  -- The last slot is kept among the turns under that name, which no row has, and is cleared away as they are.
  local function book(slot)
    local process, ends = (call('HGET', prefix .. TURNS, slot.rows) or ''):match('(%d+) (%d+)')
    local is_booked_by_another = process and process ~= slot.process and not is_over(ends, clock)
    local begins = is_booked_by_another and tonumber(ends) or clock
    call('HSET', prefix .. TURNS, slot.rows, slot.process .. ' ' .. integer_text(begins + slot.lasts))
    note_last_end(prefix, begins + slot.lasts, last_end, clock)
    return begins - clock
  end

  if part.renew then
    return renew()
  elseif part.slot then
    return book(part.slot)
  end
  release(prefix, turn.ticket, clock)
  if part.hold then
    if must_wait(prefix, part.hold, #part.hold, request.holds, clock) then
      return 0
    end
    reserve(prefix, part.hold, turn, call('HGET', prefix .. META, 'turns'), clock)
  end
  return 1
end

-- Carries out one part of a request that has no ticket, and returns its result.
local function read_part(part, clock)
  local shard = part.shard
  open_shard(shard)
  if part.lookup then
    return (live_rows(shard, part.lookup, nil, clock, request.most_bytes))
  elseif part.rechecks then
    return failed_rechecks(shard, part.rechecks, clock)
  end
  local first_deadline = call('ZRANGE', shard.cache.deadlines_key, 0, 0, 'WITHSCORES')[2]
  return { shard.reply.log_position, tonumber(first_deadline or 0) }
end

return run_script(function()
  local clock, results = now(), {}
  local run_part = request.turn and change_turns or read_part
  for number, part in ipairs(request.parts) do
    results[number] = run_part(part, clock)
  end
  return Outcome({ status = 'ok', clock = clock, results = results })
end)
