-- Empties every change log, if the server would not be out of memory without them. Returns a Done.
--#include budget
--#arguments RoomArguments
--#record Done

local place = chosen(cjson.decode(budget).places)
local used, limit = memory()
local logged = logged_bytes(place .. 'rlj:logged') + redis.call('ZCARD', place .. 'rlj:logs') * CREDIT_BYTES
if used and used - logged * 2 > limit then -- an entry takes more than its text
  return Done({ status = 'ok' })
end
empty_logs(place)
return Done({ status = 'ok', done = true })
