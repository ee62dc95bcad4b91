-- Stores a table's record, unless another process has changed it meanwhile.
-- Returns a Done, or {status, key, detail}.
--#include lib/common
--#arguments RecordArguments
--#record Done
--#constants META

return answer(function()
  audit()
  local key, whole_record = prefix .. META, record ~= ''
  local current = call('HGET', key, 'version') or ''
  if current == version then
    return Done({ status = 'ok', done = true })
  elseif whole_record and current ~= expected or not whole_record and (tonumber(current) or 0) > tonumber(version) then
    return Done({ status = 'ok' })
  end
  call('HSET', key, 'version', version, 'layout', layout, unpack(whole_record and { 'record', record } or {}))
  return Done({ status = 'ok', done = true })
end)
