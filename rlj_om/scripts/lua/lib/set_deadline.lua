-- Gives keys their deadlines, and counts those calls, so that search/deadlines.lua can tell when another client sets
-- one.
--#constants OWN_DEADLINES

-- Tells whether this user may write the count.
local function may_count_deadlines()
  return redis.acl_check_cmd('INCR', OWN_DEADLINES) and redis.acl_check_cmd('SET', OWN_DEADLINES, '1')
end

-- Makes a key expire at this time in milliseconds, and counts the call as this library's.
local function expire_at(key, deadline)
  redis.call('PEXPIREAT', key, deadline)
  -- Our keys on a cluster all have a hash tag. The count would be in another slot, and nothing there reads it.
  if not key:find('{', 1, true) and may_count_deadlines() and redis.pcall('INCR', OWN_DEADLINES) == 1 then
    redis.pcall('SET', OWN_DEADLINES, '1', 'EX', '60') -- log/review.lua renews it for as long as rows are written
  end
end
