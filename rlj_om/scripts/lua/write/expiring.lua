-- Gives a key its deadline, and counts the call as ours, so that deadlines.lua can tell when another client makes one.
--#constants OWN_DEADLINES

local function may_count_deadlines()
  return redis.acl_check_cmd('INCR', OWN_DEADLINES) and redis.acl_check_cmd('SET', OWN_DEADLINES, '1')
end

local function expire_at(key, deadline)
  redis.call('PEXPIREAT', key, deadline)
  -- Our keys on a cluster all have a hash tag. The count would be in another slot, and nothing there reads it.
  if not key:find('{', 1, true) and may_count_deadlines() and redis.pcall('INCR', OWN_DEADLINES) == 1 then
    redis.pcall('SET', OWN_DEADLINES, '1', 'EX', '60') -- review.lua renews it for as long as rows are written
  end
end
