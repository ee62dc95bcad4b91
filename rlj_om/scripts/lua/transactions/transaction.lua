-- What a transaction asks of the server besides its commit.
--
-- ARGV[1], JSON: a TransactionRequest. Returns an Outcome, or {status, key, detail}.
--#include transactions/recheck
--#record Outcome
--#constants META TURNS

local request = cjson.decode(ARGV[1])

local function change_turns(part, clock)
  --#include write/turns
  local prefix, turn = part.shard.prefix, request.turn
  local last_end = call('HGET', prefix .. META, 'turns')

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

  -- The last slot is kept among the turns, under a name that no row has, and is cleared away as they are.
  local function book(slot)
    local process, ends = (call('HGET', prefix .. TURNS, slot.rows) or ''):match('(%d+) (%d+)')
    local begins = process and process ~= slot.process and not is_over(ends, clock) and ends + 0 or clock
    call('HSET', prefix .. TURNS, slot.rows, slot.process .. ' ' .. whole(begins + slot.lasts))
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

return answer(function()
  local clock, results = now(), {}
  for number, part in ipairs(request.parts) do
    if request.turn then
      results[number] = change_turns(part, clock)
    else
      open(part.shard)
      results[number] = part.lookup and live_rows(part.shard, part.lookup, nil, clock, request.most_bytes)
        or part.rechecks and moved(part.shard, part.rechecks, clock)
        or part.shard.position
    end
  end
  return Outcome({ status = 'ok', clock = clock, results = results })
end)
