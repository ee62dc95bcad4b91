--#include lib/info

-- The bytes that the server uses, its limit (0 for none) and its policy there. Nil where a host blocks INFO.
local function memory()
  local text = server_info('memory')
  local used, limit = after(text, '\nused_memory:', '^%d+'), tonumber(after(text, '\nmaxmemory:', '^%d+') or '')
  return limit and tonumber(used or ''), limit, after(text, '\nmaxmemory_policy:', '^[%w-]*')
end
