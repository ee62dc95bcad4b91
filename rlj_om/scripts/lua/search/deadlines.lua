-- Shows that no row on `search` has run out a time to live that another library gave it.
--
-- Such a row stays in every index until Redis comes across it, and nothing lists the keys that will expire. There are
-- two proofs: only our logs have a time to live; or survey.lua has looked at every row, and the server's statistics
-- show that no deadline set since then can have come. The same goes for the indexed fields of a hash.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/info.lua: info_value, server_info
-- lib/shard.lua describes the fields of a `shard`.
--#include lib/info
--#constants LOGS LOGGED OWN_DEADLINES

local MOST_LOGS = 100
local SHORTEST_EXPIRE_MS = 1000 -- EXPIRE takes whole seconds
-- These can give a row a deadline of any length, or bring a key that has one to a row's name.
local KEY_COMMANDS = {
  'pexpire',
  'expireat',
  'restore',
  'restore-asking',
  'rename',
  'renamenx',
  'copy',
  'move',
  'swapdb',
}
local FIELD_COMMANDS = { 'hexpire', 'hpexpire', 'hexpireat', 'hpexpireat', 'hsetex', 'hgetex' }

-- Tells whether no hash field on the server has a deadline, or has ever expired. RediSearch would not hear of one.
local function no_field_expires()
  local text = server_info('keyspace', 'stats', 'commandstats')
  for _, sign in ipairs({ ',subexpiry=[1-9]', '\nexpired_subkeys:[1-9]', '\ncmdstat_config|resetstat:' }) do
    if text:find(sign) then
      return false
    end
  end
  return text ~= ''
end

-- Tells whether every key on the server that has a time to live is one of this library's change logs or their lists.
local function only_logs_expire()
  local expiring = tonumber(info_value(server_info('keyspace'), '\ndb0:keys=', '^%d+,expires=(%d+)') or '')
  if not expiring or expiring == 0 or expiring > MOST_LOGS or not redis.acl_check_cmd('PTTL', LOGS) then
    return expiring == 0
  end
  for _, key in ipairs({ LOGS, LOGGED, OWN_DEADLINES, unpack(redis.pcall('ZRANGE', LOGS, -MOST_LOGS, -1)) }) do
    local left = redis.pcall('PTTL', key)
    if type(left) == 'number' and left > 0 then
      expiring = expiring - 1
    end
  end
  return expiring == 0
end

-- Returns how many PEXPIREAT calls lib/set_deadline.lua has counted as ours, or nil if this user may not know. The
-- count rises only together with the server's, so no command can hide another client's call. If it is lost, surveys
-- merely end.
local function own_deadline_count()
  return redis.acl_check_cmd('GET', OWN_DEADLINES) and (tonumber(redis.pcall('GET', OWN_DEADLINES)) or 0) or nil
end

-- Returns text that changes with a reset of the statistics. One reset can look just like the last. It then shows in the
-- count of PEXPIREAT, which falls while our own does not; where that count is 0 already, the text changes with every
-- write.
local function reset_mark(commandstats)
  local reset = info_value(commandstats, '\ncmdstat_config|resetstat:', '^[^\r]*')
  if not reset or info_value(commandstats, '\ncmdstat_pexpireat:calls=', '^[1-9]') then
    return reset or ''
  end
  local text = server_info('persistence')
  local writes = info_value(text, '\nrdb_changes_since_last_save:', '^%d+')
  local saved = info_value(text, '\nrdb_last_save_time:', '^%d+')
  return table.concat({ reset, writes or '', saved or '' }, ' ')
end

-- Returns {mark, expires, infos} from the server's statistics, or nil where the host keeps them back.
-- `mark` changes with a restart, a failover, a reset of the statistics, and any command but EXPIRE by which another
-- library could give a row a deadline. `expires` and `infos` count the calls of EXPIRE and of INFO.
local function deadline_statistics(shard)
  local text = server_info('replication', 'commandstats')
  local function calls(command)
    return tonumber(info_value(text, '\ncmdstat_' .. command .. ':calls=', '^%d+') or 0)
  end
  local history = info_value(text, '\nmaster_replid:', '^%x+')
  if not (history and info_value(text, '\ncmdstat_', '')) then
    return nil
  end
  local ours = own_deadline_count()
  local mark = {
    history,
      -- A replica's resync runs no command.
    not info_value(text, '\nrole:master', '') and info_value(text, '\nmaster_repl_offset:', '^%d+') or '',
    reset_mark(text),
    ours and 'others' or 'all',
    calls('pexpireat') - (ours or 0),
  }
  for _, command in ipairs(KEY_COMMANDS) do
    mark[#mark + 1] = calls(command)
  end
  for _, command in ipairs(shard.hash_layout and FIELD_COMMANDS or {}) do
    mark[#mark + 1] = calls(command)
  end
  return { mark = table.concat(mark, ' '), expires = calls('expire'), infos = calls('info') }
end

-- Tells whether a survey still holds, and whether it will do so until something is written.
-- It has the `deadline_statistics` from when it `began`, and it `ends` at the first deadline that it found.
local function survey_holds(shard, survey)
  local counted, time = survey and deadline_statistics(shard), now()
  if not counted or counted.mark ~= survey.mark then
    return false
  end
  local statistics_were_reset = counted.infos <= survey.infos -- the survey's own INFO should have raised the count
  local deadline_has_come = survey.ends and time >= survey.ends
  if statistics_were_reset or deadline_has_come then
    return false
  elseif counted.expires == survey.expires then
    return true, not survey.ends
  end
  -- Someone has called EXPIRE since the survey began, but the shortest deadline that it sets may not have come yet.
  return time >= survey.began and time < survey.began + SHORTEST_EXPIRE_MS
end
