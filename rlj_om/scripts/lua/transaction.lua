-- What a transaction asks of the server besides its commit.
--
-- ARGV[1], JSON: a TransactionRequest. Returns an Outcome, or {status, key, detail}.
--#include recheck
--#record Outcome
--#constants META

local request = cjson.decode(ARGV[1])

local function change_turns(part, clock)
  --#include turns
  local prefix = part.shard.prefix
  release(prefix, request.turn.ticket, clock)
  if part.hold then
    if must_wait(prefix, part.hold, #part.hold, request.holds, clock) then
      return 0
    end
    reserve(prefix, part.hold, request.turn, call('HGET', prefix .. META, 'turns'), clock)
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
        or moved(part.shard, part.rechecks, clock)
    end
  end
  return Outcome({ status = 'ok', clock = clock, results = results })
end)
