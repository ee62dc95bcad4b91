-- Empties every change log, if the server would not be out of memory without them. Returns a Done.
--#include write/budget
--#arguments RoomArguments
--#record Done
--#constants LOGS LOGGED

local place = chosen(cjson.decode(budget).places)
local used, limit = memory()
local logged = logged_bytes(place .. LOGGED) + redis.call('ZCARD', place .. LOGS) * CREDIT_BYTES
if used and used - logged * 2 > limit then -- an entry takes more than its text
  return Done({ status = 'ok' })
end
empty_logs(place)
return Done({ status = 'ok', done = true })
