-- Adds the deletes of expired rows to a table's feed, on `search`.
--
-- The feed is the table's stream of changes. An entry has a row's key, its old document and its new one, joined by NUL.
-- Redis removes expired rows silently, so the hash FEED_EXPIRING keeps a copy of each until its delete is in the feed.
-- The sorted set EXPIRING has a member for each such row, which begins with its key and NUL, scored by its deadline.
--
-- Expects in scope, or includes:
--   lib/common.lua: call, stop
-- lib/shard.lua describes the fields of a `shard`.
--#constants EXPIRING FEED FEED_EXPIRING REPORTED_SCORE

local ROWS_PER_SCRIPT = 1000

-- Adds to the feed the delete of a row that Redis has removed, and drops its copy so that nothing adds it again.
local function add_delete(prefix, key, copy)
  call('XADD', prefix .. FEED, '*', key, key .. '\0' .. copy .. '\0')
  call('HDEL', prefix .. FEED_EXPIRING, key)
end

-- Adds to the feed the deletes of a shard's expired rows, or as many as one script should. Returns whether that is all.
-- Their members stay in EXPIRING, for a sweep to clear their index entries, with a score that this function passes over.
local function add_overdue_deletes(shard, clock)
  local deadlines, copies = shard.prefix .. EXPIRING, shard.prefix .. FEED_EXPIRING
  local members = call('ZRANGEBYSCORE', deadlines, '(' .. REPORTED_SCORE, clock, 'LIMIT', 0, ROWS_PER_SCRIPT)
  if members[1] and not redis.acl_check_cmd('HDEL', copies, '') then -- or each write would add the same delete
    stop('refused', copies, 'NOPERM this user may not run HDEL')
  end
  local reported = 0
  for _, member in ipairs(members) do
    local key = member:sub(1, member:find('\0', 1, true) - 1)
    -- Redis keeps a key to its last moment, and another library may have given it more time.
    if call('EXISTS', shard.row_prefix .. key .. shard.row_suffix) == 0 then
      local copy = call('HGET', copies, key)
      if copy then
        add_delete(shard.prefix, key, copy)
      end
      call('ZADD', deadlines, REPORTED_SCORE, member)
      reported = reported + 1
    end
  end
  return #members < ROWS_PER_SCRIPT or reported == 0
end
