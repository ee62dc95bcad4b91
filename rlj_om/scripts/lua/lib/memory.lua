-- Reads the server's memory use and eviction policy.
--
-- Expects in scope, or includes:
--   lib/info.lua: info_value, server_info
--#include lib/info

-- Returns the bytes in use, the limit (0 for none) and the eviction policy. All are nil where a host blocks INFO.
local function memory_info()
  local text = server_info('memory')
  local used, limit =
    info_value(text, '\nused_memory:', '^%d+'), tonumber(info_value(text, '\nmaxmemory:', '^%d+') or '')
  return limit and tonumber(used or ''), limit, info_value(text, '\nmaxmemory_policy:', '^[%w-]*')
end
