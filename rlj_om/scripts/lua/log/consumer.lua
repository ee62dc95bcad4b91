-- Script: takes, renews or gives up the lease of a feed's consumer, and moves its position.
--
-- Arguments: the table's home prefix; the consumer's name; the caller's token; the lease in milliseconds, or 0 to
--   give it up; the position that the caller believes is stored; a new position, or '' to leave it; and
--   the id of an entry that the feed must still have for the position to move, or '' for none.
-- Result: {'ok', 1 if the caller has the lease or else 0, the stored position or ''}.
-- Errors: outdated if the table has gone, wrongtype, refused.
--
-- `call` runs a Redis command. `stop` ends the script with an error status, which `run_script` makes its reply.
--
-- A feed is a table's stream of committed changes. A named consumer has a position, the last entry that it has handled,
-- and a lease, which lets one process at a time read under that name. The hash CONSUMERS holds both, the lease as "<the
-- holder's token> <the time at which it ends>".
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/common.lua: call, integer_text, run_script, stop
--#include lib/common
--#constants META CONSUMERS FEED POSITION_OF LEASE_OF

local prefix, name, token, lease_ms, believed, wanted, entry_id = unpack(ARGV)
local key, position_field, lease_field = prefix .. CONSUMERS, POSITION_OF .. name, LEASE_OF .. name

return run_script(function()
  if call('EXISTS', prefix .. META) == 0 then
    stop('outdated', prefix)
  end
  local clock, stored = now(), call('HMGET', key, position_field, lease_field)
  local position = stored[1] or ''
  local holder, ends = (stored[2] or ''):match('(%S+) (%d+)')
  if lease_ms == '0' then
    if holder == token then
      call('HDEL', key, lease_field)
    end
    return { 'ok', 0, position }
  end
  -- A lease that ends too far ahead was given before the clock was set back.
  local is_taken = holder and holder ~= token and ends - clock > 0 and ends - clock <= 2 * lease_ms
  if is_taken then
    return { 'ok', 0, position }
  end
  call('HSET', key, lease_field, token .. ' ' .. integer_text(clock + lease_ms))
  local is_lost = entry_id ~= '' and not call('XRANGE', prefix .. FEED, entry_id, entry_id)[1]
  if wanted ~= '' and position == believed and not is_lost then
    call('HSET', key, position_field, wanted)
    position = wanted
  end
  return { 'ok', 1, position }
end)
