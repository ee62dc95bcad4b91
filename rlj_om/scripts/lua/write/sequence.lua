-- Script: gives out numbers for automatic primary keys, from a counter in the table's `rlj:meta`.
--
-- Arguments (SequenceArguments): the table's `prefix`; the `version` of its record; a `floor` to which the counter is
--   first raised; and how many numbers are `wanted`.
-- Result (SequenceReply): the `last` of the numbers given out. Numbers stay text, since Lua's are doubles.
-- Errors: outdated, wrongtype, refused.
--
-- `call` runs a Redis command. `stop` ends the script with an error status, which `run_script` makes its reply. The
-- `#arguments` line below makes each argument a local of that name. A `#record` line defines the function that packs
-- named fields into a reply.
--
-- META is that hash's name. Its `version` changes with the table's schema, and 'outdated' makes the client read that
-- again.
--
-- Expects in scope, or includes:
--   lib/common.lua: call, run_script, stop
--#include lib/common
--#arguments SequenceArguments
--#record SequenceReply
--#constants META

return run_script(function()
  local key = prefix .. META
  local meta = call('HMGET', key, 'version', 'sequence')
  if meta[1] ~= version then
    stop('outdated', prefix)
  end
  local last = meta[2] or '0'
  local is_below_floor = #floor > #last or (#floor == #last and floor > last)
  if is_below_floor then
    call('HSET', key, 'sequence', floor)
  end
  call('HINCRBY', key, 'sequence', wanted)
  return SequenceReply({ status = 'ok', last = call('HGET', key, 'sequence') })
end)
