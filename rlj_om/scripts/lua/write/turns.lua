-- Turns at busy rows. A write that keeps losing reserves its rows for the moment that it needs to try again.
-- The write that has waited longest goes first, so none starves and no two wait for each other.
--
-- `rlj:turns` maps a row's key, or WHOLE_TABLE, to "<ticket> <time at which the turn ends>". The field
-- `turns` of `rlj:meta` is when the last of them ends, and tells writers to look.
--#constants WHOLE_TABLE FIRST_PATIENT_TICKET META TURNS

local LONGEST_MS = 60000 -- a turn that ends later was taken before the clock was set back

local function is_over(time, clock)
  return time + 0 <= clock or time - clock > LONGEST_MS
end

-- Whether an older write has the turn at any of the first `count` keys.
local function must_wait(prefix, keys, count, ticket, clock)
  local turns, theirs = call('HGETALL', prefix .. TURNS), {}
  for i = 1, #turns, 2 do
    local holder, ends = turns[i + 1]:match('(%d+) (%d+)')
    local first = holder ~= ticket and math.min(holder, FIRST_PATIENT_TICKET) <= (ticket or FIRST_PATIENT_TICKET) + 0
    theirs[turns[i]] = first and not is_over(ends, clock)
  end
  for i = 1, count do
    if theirs[WHOLE_TABLE] or theirs[keys[i]] then
      return true
    end
  end
  return false
end

local function note_last_end(prefix, ends, last, clock)
  call('HSET', prefix .. META, 'turns', last and not is_over(last, clock) and math.max(last, ends) or ends)
end

local function reserve(prefix, keys, turn, last, clock)
  local ends = clock + turn.lasts
  for _, key in ipairs(keys) do
    if not must_wait(prefix, { key }, 1, turn.ticket, clock) then
      call('HSET', prefix .. TURNS, key, turn.ticket .. ' ' .. whole(ends))
    end
  end
  note_last_end(prefix, ends, last, clock)
end

-- Ends this write's turns, and those that are over.
local function release(prefix, ticket, clock)
  local turns, left = redis.pcall('HGETALL', prefix .. TURNS), false
  for i = 1, #turns, 2 do
    local holder, ends = turns[i + 1]:match('(%d+) (%d+)')
    if holder == ticket or is_over(ends, clock) then
      redis.pcall('HDEL', prefix .. TURNS, turns[i])
    else
      left = true
    end
  end
  if not left then
    redis.pcall('HDEL', prefix .. META, 'turns')
  end
end
