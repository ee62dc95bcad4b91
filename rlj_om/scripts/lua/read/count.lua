-- How many rows some spans of an index hold, without reading any.
--
-- ARGV[1], JSON: a CountRequest. Returns a CountReply, or {status, key, detail}.
--#include read/reading
--#record CountReply

return answer(function()
  local request, total, due, health = cjson.decode(ARGV[1]), 0, {}, nil
  if request.check_eviction then
    check_eviction_policy()
  end
  for number, shard in ipairs(request.shards) do
    open(shard)
    local rows = ranks().total_rows(shard, request.counted, request.any)
    if not (rows or shard.search or request.counted.index) then -- each expired row is listed, and still there
      rows = table_size(shard) - call('ZCOUNT', shard.expiry, '-inf', clock)
    end
    total, health = total and rows and total + rows, health_of(shard)
    due[#due + 1] = shard.due and number or nil
  end
  return CountReply({ status = 'ok', total = total, due = due, health = health })
end)
