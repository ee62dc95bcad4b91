-- A name for this run of the server, which a SCAN does not outlast.
-- Where a host blocks INFO, the address of a table tells one run from another.
local function process()
  --#include lib/info
  return after(server_info('server'), '\nrun_id:', '^%x+') or tostring(redis)
end
