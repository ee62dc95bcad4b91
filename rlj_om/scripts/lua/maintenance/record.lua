-- Stores a table's record, unless another process has changed it meanwhile.
-- Returns a DoneReply, or {status, key, detail}.
--#include lib/common
--#arguments RecordArguments
--#record DoneReply
--#constants META

return answer(function()
  check_eviction_policy()
  local key, whole_record = prefix .. META, record ~= ''
  local current = call('HGET', key, 'version') or ''
  if current == version then
    return DoneReply({ status = 'ok', done = true })
  elseif whole_record and current ~= expected or not whole_record and (tonumber(current) or 0) > tonumber(version) then
    return DoneReply({ status = 'ok' })
  end
  call('HSET', key, 'version', version, 'layout', layout, unpack(whole_record and { 'record', record } or {}))
  return DoneReply({ status = 'ok', done = true })
end)
