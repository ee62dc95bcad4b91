-- The bytes that the server uses, its limit (0 for none) and its policy there. Nil where a host blocks INFO.
local function memory()
  local info = tostring(redis.pcall('INFO', 'memory'))
  local function figure(name)
    local _, at = info:find('\n' .. name .. ':', 1, true)
    return at and info:match('^[%w-]*', at + 1)
  end
  local used, limit = tonumber(figure('used_memory') or ''), tonumber(figure('maxmemory') or '')
  return limit and used, limit, figure('maxmemory_policy')
end
