-- What both write scripts do: confirm expectations, and run the commands, each of them once.
-- Commands are in ARGV, each after its length.

local ARGV = ARGV
local FORGET_MS = 600000 -- a writer stops resending long before this

--#include write/holds
--#constants TOTALS

local function is_timely(request, clock)
  return clock >= (request.after or 0) and clock < (request.before or math.huge)
end

local typed -- the key that was last seen to have the right type

-- The status, key and detail with which to stop, if the command could fail.
local function obstacle(command, key, ...)
  local letter = key ~= typed and command:sub(1, 1)
  local wanted = letter == 'Z' and 'zset' or letter == 'H' and 'hash' or letter == 'X' and 'stream'
  if wanted then -- a size is a much cheaper reply than a type
    local sized = letter ~= 'X' and type(redis.pcall(letter == 'Z' and 'ZCARD' or 'HLEN', key)) == 'number'
    local found = sized and wanted or redis.call('TYPE', key).ok
    if found ~= wanted and found ~= 'none' then
      return 'wrongtype', key, found
    end
    typed = key
  end
  if not redis.acl_check_cmd(command, key, ...) then
    return 'refused', key, 'NOPERM this user may not run ' .. command
  end
end

local run = redis.call

-- `TALLY set member...` and `UNTALLY set member...` change a rollup.
local function on_rollup(action, at, last)
  if action == run then
    --#include write/tally
    return tally(at, last)
  end
  local set = ARGV[at + 2]
  local totals = set .. TOTALS
  local status, key, detail = action(ARGV[at + 1] == 'TALLY' and 'ZADD' or 'ZREM', set, '0', '')
  if not detail then
    status, key, detail = action('HSET', totals, '', '')
  end
  if not detail then
    return action('HDEL', totals, '')
  end
  return status, key, detail
end

-- Calls `action` with each command in ARGV[at..stop], until it returns something.
local function each_command(at, stop, action)
  while at <= stop do
    local last, command, status, key, detail = at + ARGV[at], ARGV[at + 1], nil, nil, nil
    ARGV[at] = last - at -- reading a number from text is slow
    if command == 'TALLY' or command == 'UNTALLY' then
      status, key, detail = on_rollup(action, at, last)
    elseif command == 'PEXPIREAT' and action == run then
      --#include write/expiring
      expire_at(ARGV[at + 2], ARGV[at + 3])
    else
      status, key, detail = action(unpack(ARGV, at + 1, last))
    end
    if detail then
      return status, key, detail
    end
    at = last + 1
  end
end

-- Each writer numbers its writes, so a write that is sent again after a lost reply is known.
local function is_repeated(noted, number)
  return noted and noted:match('%d+') + 0 >= number + 0
end

local function note_writer(key, writer, number, clock)
  if redis.call('HSET', key, writer, string.format('%d %d', number, clock)) == 1 then
    local others = redis.pcall('HRANDFIELD', key, 8, 'WITHVALUES')
    for i = 1, #others, 2 do
      if math.abs(clock - others[i + 1]:match(' (%d+)')) > FORGET_MS then
        redis.pcall('HDEL', key, others[i])
      end
    end
  end
end
