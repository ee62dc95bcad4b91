-- What INFO says, or '' where a host blocks it.
local function server_info(...)
  local text = redis.pcall('INFO', ...)
  return type(text) == 'string' and text or ''
end

-- What matches `pattern` just after a label in that, if anything. Looking for plain text first is much the quicker.
local function after(text, label, pattern)
  local _, at = text:find(label, 1, true)
  return at and text:match(pattern, at + 1)
end
