-- Checks that a write's listed commands cannot fail, and runs them.
-- The commands are in ARGV, each after its length.
--
-- Expects in scope, or includes:
--   write/derived.lua: apply_derived

local key_with_checked_type -- the key that was last seen to have the right type

-- Returns the status, key and detail with which to stop, if the key has the wrong type or the user may not run the
-- command. The command's first letter tells the type that it needs.
local function reason_to_fail(command, key, ...)
  local letter = key ~= key_with_checked_type and command:sub(1, 1)
  local wanted = letter == 'Z' and 'zset' or letter == 'H' and 'hash' or letter == 'X' and 'stream'
  if wanted then -- a size is a much cheaper reply than a type
    local sized = type(redis.pcall(letter == 'Z' and 'ZCARD' or letter == 'H' and 'HLEN' or 'XLEN', key)) == 'number'
    local found = sized and wanted or redis.call('TYPE', key).ok
    if found ~= wanted and found ~= 'none' then
      return 'wrongtype', key, found
    end
    key_with_checked_type = key
  end
  if not redis.acl_check_cmd(command, key, ...) then
    return 'refused', key, 'NOPERM this user may not run ' .. command
  end
end

-- The commands that Redis does not know, and that write/derived.lua carries out.
local OWN_COMMANDS =
  { TALLY = true, UNTALLY = true, POST = true, UNPOST = true, REPOST = true, EXPIRED = true, LAPSED = true }
local derive -- `apply_derived`, once a command has needed it

-- Calls `action` with each command in ARGV[at..stop]. At the first that gives a status, key and detail, returns those.
-- The action is first `reason_to_fail`, which only checks, and then redis.call.
local function each_command(at, stop, action)
  local ARGV = ARGV
  while at <= stop do
    local last, name, status, key, detail = at + ARGV[at], ARGV[at + 1], nil, nil, nil
    ARGV[at] = last - at -- keeps the length as a number for the second pass, since reading one from text is slow
    if OWN_COMMANDS[name] then
      if not derive then
        --#include write/derived
        derive = apply_derived
      end
      status, key, detail = derive(action, at, last)
    else
      status, key, detail = action(unpack(ARGV, at + 1, last))
    end
    if detail then
      return status, key, detail
    end
    at = last + 1
  end
end
