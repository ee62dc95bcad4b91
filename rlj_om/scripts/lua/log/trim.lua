-- Script: empties every change log, unless the server would be out of memory even without them.
-- The client runs it when a write has been refused for want of memory.
--
-- Argument (RoomArguments): `budget`, a LogBudget as JSON, which says where the logs are listed.
-- Result (DoneReply): `done` if the logs were emptied, so that the refused write is worth trying again.
-- Errors: only those of Redis itself.
--
-- The `#arguments` line below makes each argument a local of that name. A `#record` line defines the function that
-- packs named fields into a reply.
--
-- A change log holds the old versions of changed rows for long reads, so emptying it loses no data. `place` is the
-- prefix of the keys that list the logs. Each log may hold up to CREDIT_BYTES that have not been counted yet.
--
-- Expects in scope, or includes:
--   lib/memory.lua: memory_info
--   log/budget.lua: CREDIT_BYTES, empty_logs, logged_bytes, writable_place
--#include log/budget
--#arguments RoomArguments
--#record DoneReply
--#constants LOGS LOGGED

local place = writable_place(cjson.decode(budget).places)
local used, limit = memory_info()
local logged = logged_bytes(place .. LOGGED) + redis.call('ZCARD', place .. LOGS) * CREDIT_BYTES
local is_full_without_logs = used and used - logged * 2 > limit -- an entry takes more than its text
if is_full_without_logs then
  return DoneReply({ status = 'ok' })
end
empty_logs(place)
return DoneReply({ status = 'ok', done = true })
