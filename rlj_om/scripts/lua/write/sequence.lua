-- Raises a table's sequence to a floor, then takes some numbers from it.
-- Returns a SequenceReply, or {status, key, detail}. Numbers are text: Lua's are doubles.
--#include lib/common
--#arguments SequenceArguments
--#record SequenceReply
--#constants META

return answer(function()
  local key = prefix .. META
  local meta = call('HMGET', key, 'version', 'sequence')
  if meta[1] ~= version then
    stop('outdated', prefix)
  end
  local last = meta[2] or '0'
  if #floor > #last or #floor == #last and floor > last then
    call('HSET', key, 'sequence', floor)
  end
  call('HINCRBY', key, 'sequence', wanted)
  return SequenceReply({ status = 'ok', last = call('HGET', key, 'sequence') })
end)
