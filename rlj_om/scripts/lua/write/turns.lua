-- Reserves contended rows. A write that keeps losing takes a "turn" at its rows, for the moment that it needs to try
-- again. The write with the lowest ticket has waited longest and goes first, so none starves and no two wait for each
-- other. Tickets from FIRST_PATIENT_TICKET on, and writes with no ticket, wait for every other turn. A write of
-- one row, which cannot deadlock, uses such a patient ticket for a while.
--
-- The hash TURNS maps a row's key, or WHOLE_TABLE, to "<ticket> <time at which the turn ends>". The field `turns` of
-- the hash META is when the last of them ends, and tells writers to look. The functions take it as `last_end`.
--
-- `prefix` is how the keys of a table's partition start. `clock` is the server's time, and `turn.lasts` a turn's
-- length, in milliseconds.
--
-- Expects in scope, or includes:
--   lib/common.lua: call, integer_text
--#constants WHOLE_TABLE FIRST_PATIENT_TICKET META TURNS

local LONGEST_MS = 60000 -- a turn that ends later was taken before the clock was set back

-- Tells whether a turn that ends at `time` is over.
local function is_over(time, clock)
  return time + 0 <= clock or time - clock > LONGEST_MS
end

-- Tells whether a write that goes before this ticket has the turn at any of the first `count` keys.
local function must_wait(prefix, keys, count, ticket, clock)
  local turns, is_reserved = call('HGETALL', prefix .. TURNS), {}
  for i = 1, #turns, 2 do
    local holder, ends = turns[i + 1]:match('(%d+) (%d+)')
    -- Tickets are text, and `+ 0` makes a number of one. All patient tickets rank alike, so each waits for the others.
    local goes_first = holder ~= ticket
      and math.min(holder, FIRST_PATIENT_TICKET) <= (ticket or FIRST_PATIENT_TICKET) + 0
    is_reserved[turns[i]] = goes_first and not is_over(ends, clock)
  end
  for i = 1, count do
    if is_reserved[WHOLE_TABLE] or is_reserved[keys[i]] then
      return true
    end
  end
  return false
end

-- Notes when the shard's last turn ends, given when a new one `ends`.
local function note_last_end(prefix, ends, last_end, clock)
  local other_turns_remain = last_end and not is_over(last_end, clock)
  call('HSET', prefix .. META, 'turns', other_turns_remain and math.max(last_end, ends) or ends)
end

-- Gives `turn`, which is {ticket, lasts}, those of the keys that no older write has.
local function reserve(prefix, keys, turn, last_end, clock)
  local ends = clock + turn.lasts
  for _, key in ipairs(keys) do
    if not must_wait(prefix, { key }, 1, turn.ticket, clock) then
      call('HSET', prefix .. TURNS, key, turn.ticket .. ' ' .. integer_text(ends))
    end
  end
  note_last_end(prefix, ends, last_end, clock)
end

-- Ends this ticket's turns, and clears away those that are over.
local function release(prefix, ticket, clock)
  local turns, any_left = redis.pcall('HGETALL', prefix .. TURNS), false
  for i = 1, #turns, 2 do
    local holder, ends = turns[i + 1]:match('(%d+) (%d+)')
    if holder == ticket or is_over(ends, clock) then
      redis.pcall('HDEL', prefix .. TURNS, turns[i])
    else
      any_left = true
    end
  end
  if not any_left then
    redis.pcall('HDEL', prefix .. META, 'turns')
  end
end
