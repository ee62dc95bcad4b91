-- Asking RediSearch, and seeing that its index can be believed.
--#include lib/common
--#include lib/info
--#constants NO_INDEX FOREIGN_QUERY SEARCH_OPTIONS

local function field(list, name)
  for i = 1, #list, 2 do
    if (list[i].ok or list[i]) == name then -- a status reply comes as a table
      return list[i + 1]
    end
  end
end

local function search_call(shard, ...)
  local reply = redis.pcall(...)
  if type(reply) == 'table' and reply.err then
    local text = reply.err:lower()
    for words in NO_INDEX:gmatch('[^|]+') do
      if text:find(words) then
        stop('noindex', shard.prefix)
      end
    end
    if text:find('too many cursors') or text:find('index_cursor_limit') then
      stop('wait', shard.prefix, 'has no free cursor')
    elseif text:find('memory') and not shard.answers then
      return { 0 } -- as a full server answers by default
    end
    stop('refused', shard.search, reply.err)
  end
  return reply
end

local roomy -- whether the server is well within its memory limit, once that has been asked

-- From Redis 8.4, a server that is out of memory answers every query with nothing, or with an error if so set up.
-- An index whose rows have all just expired looks the same, and the way round it is as right for that.
local function is_mute(shard)
  -- The query steps over the ids of all the rows that were ever replaced, so it is spared where there is room.
  if roomy == nil then
    --#include lib/memory
    local used, limit = memory()
    roomy = used ~= nil and (limit == 0 or used < limit * 0.9)
  end
  if roomy then
    return false
  end
  local reply = redis.pcall('FT.AGGREGATE', shard.census or shard.search, '*', 'LIMIT', '0', '1', 'TIMEOUT', '0')
  if reply.err then
    return reply.err:lower():find('memory') ~= nil
  end
  return #reply < 2
end

-- FT.INFO. Stops unless the index is complete: RediSearch answers from a half-built one without saying so.
local function complete(shard, name)
  local info = search_call(shard, 'FT.INFO', name)
  if tonumber(field(info, 'indexing')) ~= 0 then
    stop('wait', shard.prefix, 'is still being built')
  end
  local status = field(field(info, 'Index Errors') or {}, 'background indexing status') or 'OK'
  if (status.ok or status) ~= 'OK' then -- RediSearch 8 gave up near maxmemory
    stop('noindex', shard.prefix)
  end
  return info
end

-- The number of rows in the index. Stops if it has dropped a row, as it does for one ill-typed field.
local function inspect(shard)
  local info = complete(shard, shard.search)
  if shard.census then -- a table of hashes has there only other writers' rows, and a second index for counting
    shard.all_ours, info = tonumber(field(info, 'num_docs')) == 0, complete(shard, shard.census)
  end
  -- The count starts again in a rebuilt index, so alone it could pass for one that was looked into.
  local failures = whole(tonumber(field(info, 'hash_indexing_failures')))
  if failures ~= '0' then
    local key = field(field(info, 'Index Errors') or {}, 'last indexing error key') or ''
    failures = failures .. ' ' .. redis.sha1hex(key.ok or key)
  end
  if failures ~= (shard.failures or '0') then
    stop('dropped', shard.prefix, failures)
  end
  local rows = tonumber(field(info, 'num_docs'))
  shard.mute = rows > 0 and is_mute(shard)
  shard.answers = not shard.mute
  return rows
end

-- A text that changes with every write to the server, by anyone. Expiry and eviction are not writes.
local function write_mark(shard)
  local text = call('EXISTS', shard.expiry) == 0 and server_info('persistence') or ''
  local changes = after(text, 'rdb_changes_since_last_save:', '^%d+')
  local saved, saves = after(text, 'rdb_last_save_time:', '^%d+'), after(text, 'rdb_saves:', '^%d+')
  return changes and saved and saves and changes .. ':' .. saved .. ':' .. saves
end

-- As `inspect`, which costs more than most queries. A reader brings shard.health, what it last found:
-- {mark, rows, all_ours, lasting}. That stands until something is written.
-- With shard.trusting it only notes that the inspection is owed, and gives 0.
local function indexed(shard)
  if shard.trusting and not shard.indexed then
    shard.owed = true
    return 0
  elseif not shard.indexed then
    local mark = shard.health and write_mark(shard)
    if not mark then
      shard.health = nil
    elseif mark ~= shard.health.mark then
      local rows = inspect(shard)
      shard.health, shard.learnt = { mark = shard.mute and '' or mark, rows = rows, all_ours = shard.all_ours }, true
    else
      shard.all_ours = shard.health.all_ours
    end
    shard.indexed = mark and shard.health.rows or inspect(shard)
  end
  return shard.indexed
end

-- Whether a table of hashes has no rows from other writers. It costs half as much as `indexed`.
local function is_all_ours(shard)
  local mark, health = write_mark(shard), shard.health
  if mark and mark == health.all_ours_at then
    return true
  end
  local all_ours = tonumber(field(complete(shard, shard.search), 'num_docs')) == 0
  health.all_ours_at, shard.learnt = all_ours and mark or nil, mark ~= nil
  return all_ours
end

-- Whether the part asks for other writers' rows, and the inspection has shown that there are none.
local function finds_nothing(shard, part)
  return shard.census and part.query ~= '*' and indexed(shard) and shard.all_ours
end

local function query(shard, command, part, ...)
  indexed(shard)
  local args = { command, part.query == '*' and shard.census or shard.search, part.query, ... }
  local params, n = part.params, #args + 4
  args[n - 3], args[n - 2], args[n - 1], args[n] = unpack(SEARCH_OPTIONS)
  if params and #params > 0 then
    args[n + 1], args[n + 2] = 'PARAMS', #params
    for i = 1, #params do
      args[n + 2 + i] = params[i]
    end
  end
  return search_call(shard, unpack(args))
end

-- Unlike FT.SEARCH, which counts every match, FT.AGGREGATE stops at its limit.
local function more_than(shard, part, count)
  return not finds_nothing(shard, part) and #query(shard, 'FT.AGGREGATE', part, 'LIMIT', count, 1) > 1
end

-- Whether a sorted set has one entry for each row. Another library's row has none, and one of ours that it has changed
-- or deleted leaves an entry behind, which shows in the set's size.
local function lists_all(shard, key)
  return call('ZLEXCOUNT', key, '-', '+') == indexed(shard)
    and not shard.mute
    and not more_than(shard, { query = FOREIGN_QUERY }, 0)
end

-- For a query that has found nothing. The server may have filled since the index was inspected.
local function check_empty(shard)
  if indexed(shard) > 0 and not shard.answers and is_mute(shard) then
    stop('mute', shard.prefix)
  end
  shard.answers = shard.indexed ~= nil
end

-- How many rows match; with `any`, 1 or 0.
local function matches(shard, part, any)
  local count = any and (more_than(shard, part, 0) and 1 or 0) or query(shard, 'FT.SEARCH', part, 'LIMIT', 0, 0)[1]
  if count == 0 then
    check_empty(shard)
  end
  return count
end
