-- Names this run of the server, since a SCAN cursor means nothing after a restart or a failover.
--
-- Expects in scope, or includes:
--   lib/info.lua: info_value, server_info

-- Returns the server's run id. Where a host blocks INFO, the address of a Lua table tells one run from another.
local function server_run_id()
  --#include lib/info
  return info_value(server_info('server'), '\nrun_id:', '^%x+') or tostring(redis)
end
