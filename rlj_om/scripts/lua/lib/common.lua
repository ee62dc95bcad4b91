-- Stopping with a status, and calls that name the key when it holds the wrong type.
--#include lib/clock
--#constants META LARGE EXPIRY EXPIRING POLICY_UNKNOWN

local function stop(status, key, detail)
  error({ rlj = { status, key or '', detail or '' } })
end

local function call(command, key, ...)
  local reply = redis.pcall(command, key, ...)
  if type(reply) == 'table' and reply.err then
    if reply.err:find('WRONGTYPE') then
      stop('wrongtype', key, redis.call('TYPE', key).ok)
    end
    stop('refused', key, reply.err)
  end
  return reply
end

-- Runs `main`, and turns a stop() into the reply {status, key, detail}.
local function answer(main)
  local ok, result = pcall(main)
  if ok then
    return result
  elseif type(result) == 'table' and result.rlj then
    return result.rlj
  end
  error(result, 0)
end

-- Lua's own conversion keeps only 14 digits.
local function whole(number)
  return string.format('%d', number)
end

-- An allkeys policy would evict rows and indexes separately. Where scripts may not call INFO, the client
-- is told to ask, and a third key says that it has; see wire/eviction.py.
local function check_eviction_policy()
  --#include lib/memory
  local _, limit, policy = memory()
  if not (policy or KEYS[3]) then
    stop('policy hidden')
  elseif limit ~= 0 and policy and policy:find('^allkeys') then
    stop('evicts', '', policy)
  end
end

local may_have_evicted = KEYS[3] and KEYS[3]:sub(-#POLICY_UNKNOWN) == POLICY_UNKNOWN

local function stop_if_evicted(shard)
  --#include lib/losses
end

-- Checks that the caller's idea of the table is current, and notes where its change log stands.
-- A read that is under way only needs the structures it began with to be there still.
-- With `despite_losses` it does not look for evicted keys.
local function open(shard, despite_losses)
  local meta = call('HMGET', shard.prefix .. META, 'version', 'layout', 'log', 'widest', 'large')
  if shard.since and (meta[2] or '') ~= shard.layout or not shard.since and (meta[1] or '') ~= shard.version then
    stop('outdated', shard.prefix)
  end
  shard.position = meta[3] or '0-0'
  shard.at_once = meta[4] and math.ceil(2 ^ 22 / meta[4]) -- rows for one command, if some are wide
  if meta[5] then -- or if it may meet all of the largest. One of those has to be fetched, whatever the number
    local sizes, bytes = call('ZRANGE', shard.prefix .. LARGE, 1, 32, 'REV', 'WITHSCORES'), 0
    for i = 2, #sizes, 2 do
      bytes = bytes + sizes[i]
      if bytes > 2 ^ 22 then
        shard.at_once = i / 2
        break
      end
    end
  end
  shard.expiry = shard.prefix .. (shard.head and EXPIRING or EXPIRY)
  if may_have_evicted and not despite_losses then
    stop_if_evicted(shard)
  end
end
