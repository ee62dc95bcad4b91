-- Empties every change log, if the server would not be out of memory without them. Returns a DoneReply.
--#include write/budget
--#arguments RoomArguments
--#record DoneReply
--#constants LOGS LOGGED

local place = chosen(cjson.decode(budget).places)
local used, limit = memory()
local logged = logged_bytes(place .. LOGGED) + redis.call('ZCARD', place .. LOGS) * CREDIT_BYTES
if used and used - logged * 2 > limit then -- an entry takes more than its text
  return DoneReply({ status = 'ok' })
end
empty_logs(place)
return DoneReply({ status = 'ok', done = true })
