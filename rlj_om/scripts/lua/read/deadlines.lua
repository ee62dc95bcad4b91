-- Script: finds when some rows will expire, on `search`, for read/deadline_watch.py. It writes nothing.
--
-- Arguments (DeadlinesArguments): `wire`, the shard as JSON; `survey_from` and `survey_rows`. If the first of those is
--   empty, the rows are named from ARGV[REST] on. Otherwise they are so many from that bound on, in the sorted set of
--   primary keys. A row is named by its member there: a token, NUL and its primary key.
-- Result (DeadlinesReply): the `members` that will expire or are gone, with their `deadlines`; where the survey is to
--   go on, unless it has ended; and `server_mark`, which tells this server from others. The deadline is ROW_IS_GONE
--   for a row that is still in the sorted set, but whose key or one of whose indexed fields is not there.
-- Errors: outdated, if the table's schema is not the one that the client knows.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
-- This script follows most counts, and lib/common.lua would double its cost, so it does without. The `#arguments` line
-- below makes each argument a local of that name. A `#record` line defines the function that packs a reply's fields.
--
-- Expects in scope, or includes:
--   search/hash_fields.lua: fields_exist
-- lib/shard.lua describes the fields of a `shard`.
--#arguments DeadlinesArguments
--#record DeadlinesReply
--#constants META ROW_IS_GONE

local NO_DEADLINE, NO_KEY = -1, -2 -- as PEXPIRETIME gives them

-- Returns the sooner of a hash's own deadline and those of its indexed fields, or NO_KEY if one of them has gone.
local function deadline_of_hash(shard, name, deadline)
  local watched = shard.hash_layout.watched -- the names of the indexed fields
  --#include search/hash_fields
  if not fields_exist({ name }, watched) then
    return NO_KEY
  end
  local times = redis.pcall('HPEXPIRETIME', name, 'FIELDS', #watched, unpack(watched))
  if times.err and not times.err:lower():find('unknown') then -- before Redis 7.4 no field has a deadline
    return NO_KEY
  end
  for i, time in ipairs(times) do
    if time == NO_KEY and redis.call('HEXISTS', name, watched[i]) == 1 then -- it expires in this very millisecond
      return NO_KEY
    elseif time > 0 and (deadline < 0 or time < deadline) then
      deadline = time
    end
  end
  return deadline
end

local shard = cjson.decode(wire)
if redis.call('HMGET', shard.prefix .. META, 'version')[1] ~= shard.version then
  return { 'outdated', shard.prefix, '' }
end
local key_set, asked, first, following = shard.prefix .. shard.key_set, ARGV, REST, nil
if survey_from ~= '' then
  asked, first = redis.call('ZRANGEBYLEX', key_set, survey_from, '+', 'LIMIT', 0, survey_rows), 1
  following = #asked == tonumber(survey_rows) and '(' .. asked[#asked]
end
local members, deadlines, head, tail = {}, {}, shard.row_prefix, shard.row_suffix
local has_watched_fields = shard.hash_layout and shard.hash_layout.watched[1]
for i = first, #asked do
  local member = asked[i]
  local name = head .. member:sub(member:find('\0', 1, true) + 1) .. tail
  local deadline = tonumber(redis.pcall('PEXPIRETIME', name)) or NO_KEY -- a refusal leaves the row in doubt
  if has_watched_fields and deadline ~= NO_KEY then
    deadline = deadline_of_hash(shard, name, deadline)
  end
  if deadline == NO_KEY then -- a row that this library has deleted is no longer listed
    local is_listed = redis.call('ZLEXCOUNT', key_set, '[' .. member, '[' .. member) > 0
    deadline = is_listed and ROW_IS_GONE or NO_DEADLINE
  end
  if deadline ~= NO_DEADLINE then
    members[#members + 1], deadlines[#deadlines + 1] = member, math.min(deadline, 2 ^ 53)
  end
end
return DeadlinesReply({
  status = 'ok',
  members = members,
  deadlines = deadlines,
  survey_from = following,
  server_mark = tostring(redis), -- the address of a Lua table
})
