-- Reads figures from the server's INFO command.

-- Returns the text of these sections of INFO, or '' where a host blocks the command.
local function server_info(...)
  local text = redis.pcall('INFO', ...)
  return type(text) == 'string' and text or ''
end

-- Returns what matches `pattern` just after `label` in the text of INFO, or nil.
-- The label is looked for as plain text, which is much quicker than a pattern.
local function info_value(text, label, pattern)
  local _, at = text:find(label, 1, true)
  return at and text:match(pattern, at + 1)
end
