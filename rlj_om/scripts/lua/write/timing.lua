-- Tells whether a write has come at the right time: once, and in the period for which it was worked out.
--
-- A writer is a client. The hash at `key` maps each to "<the number of its last write> <the time of that>". `clock` is
-- the server's time in milliseconds.

local FORGET_MS = 600000 -- a writer stops resending long before this

-- Tells whether the server's time is in the period for which the request's assumptions hold.
local function is_timely(request, clock)
  return clock >= (request.after or 0) and clock < (request.before or math.huge)
end

-- Tells whether the write with this number has been applied already, as when it is sent again after a lost reply.
-- `noted` is the writer's entry in the hash, or false if it has none.
local function is_repeated(noted, number)
  return noted and noted:match('%d+') + 0 >= number + 0
end

-- Notes the number of a writer's latest write. A new writer clears away a few that have long been silent.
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
