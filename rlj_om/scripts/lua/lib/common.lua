-- What nearly every script needs: ending early with an error status, calling Redis, and opening a shard.
--
-- A script that fails replies {status, key, detail}, which scripts/calls.py turns into an exception or a retry:
--   outdated        The table's record has changed.
--   wrongtype       A key holds another type than ours.
--   refused         Redis refused a command.
--   evicts          The server's policy could evict any key.
--   policy hidden   The script may not read that policy.
--   evicted         Some of the table's keys are gone.
--   large           A lookup holds too many bytes for one script.
-- KEYS route the script to its node. The names of the keys that it uses are made from a shard's prefix.
--
-- Expects in scope, or includes:
--   lib/memory.lua: memory_info
--#include lib/clock
--#constants POLICY_UNKNOWN

-- Ends the script, whose reply is then {status, key, detail}. It must be called inside `run_script`.
local function stop(status, key, detail)
  error({ rlj = { status, key or '', detail or '' } })
end

-- Runs a command and returns its reply. If the command fails, stops the script as 'wrongtype' or 'refused'.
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

-- Returns the result of `main`, or {status, key, detail} if that calls `stop`.
local function run_script(main)
  local ok, result = pcall(main)
  if ok then
    return result
  elseif type(result) == 'table' and result.rlj then
    return result.rlj
  end
  error(result, 0)
end

-- Returns a whole number as text. Lua's own conversion keeps only 14 digits.
local function integer_text(number)
  return string.format('%d', number)
end

-- Stops as 'evicts' under an allkeys policy, which would evict rows and indexes separately.
-- Where scripts may not call INFO, it stops as 'policy hidden'. The client then asks the server itself, and sends a
-- third key to say that it has; see wire/eviction.py.
local function check_eviction_policy()
  --#include lib/memory
  local _, limit, policy = memory_info()
  if not (policy or KEYS[3]) then
    stop('policy hidden')
  elseif limit ~= 0 and policy and policy:find('^allkeys') then
    stop('evicts', '', policy)
  end
end

-- True if the client could not learn the policy either, so that scripts must look for signs of eviction.
-- The client says so by ending the name of the third key with POLICY_UNKNOWN.
local may_have_evicted = KEYS[3] and KEYS[3]:sub(-#POLICY_UNKNOWN) == POLICY_UNKNOWN

-- Stops as 'evicted' if some of the shard's keys are gone.
-- The included file is its body. It compares the number of the table's rows with the sizes of its indexes.
local function stop_if_evicted(shard)
  --#include lib/evicted_keys
end

--#include lib/shard
