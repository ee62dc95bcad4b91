-- Script: stores a table's record (its schema), unless another process has changed that meanwhile.
--
-- Arguments (RecordArguments): the shard's `prefix`; the new `version` and `layout` numbers; the version that is
--   `expected` to be stored; and the `record`. A partition is sent no record, and keeps only the numbers.
-- Result (DoneReply): `done` if the shard now has this version.
-- Errors: wrongtype, refused, evicts, policy hidden.
--
-- `call` runs a Redis command. `stop` ends the script with an error status, which `run_script` makes its reply. The
-- `#arguments` line below makes each argument a local of that name. A `#record` line defines the function that packs
-- named fields into a reply.
--
-- `version` changes with every change to the record, and `layout` with those that a read under way cannot survive. The
-- hash META holds them. `check_eviction_policy` stops the script if the server could evict any key.
--
-- Expects in scope, or includes:
--   lib/common.lua: call, check_eviction_policy, run_script
--#include lib/common
--#arguments RecordArguments
--#record DoneReply
--#constants META

return run_script(function()
  check_eviction_policy()
  local key = prefix .. META
  local stored_version = call('HGET', key, 'version') or ''
  if stored_version == version then -- as when the call is sent again
    return DoneReply({ status = 'ok', done = true })
  end
  local is_partition = record == ''
  if is_partition then
    local has_newer_version = (tonumber(stored_version) or 0) > tonumber(version)
    if has_newer_version then
      return DoneReply({ status = 'ok' })
    end
    call('HSET', key, 'version', version, 'layout', layout)
  elseif stored_version == expected then
    call('HSET', key, 'version', version, 'layout', layout, 'record', record)
  else
    return DoneReply({ status = 'ok' })
  end
  return DoneReply({ status = 'ok', done = true })
end)
