-- Sends queries to RediSearch, and checks first that its index can be believed. A `part` here is {query, params}.
--
-- Errors: noindex (the index is missing or abandoned), wait (it is being built, or has no free cursor), dropped (it has
--   left out a row), mute (the server has just run out of memory, so the client is to start again), refused.
--
-- Expects in scope, or includes:
--   lib/common.lua: call, integer_text, stop
--   lib/info.lua: info_value, server_info
--   lib/memory.lua: memory_info
-- lib/shard.lua describes the fields of a `shard`.
--#include lib/common
--#include lib/info
--#constants NO_INDEX FOREIGN_QUERY SEARCH_OPTIONS

-- Returns the value under `name` in a reply that lists names and values in turn.
local function value_named(list, name)
  for i = 1, #list, 2 do
    if (list[i].ok or list[i]) == name then -- a status reply comes as a table
      return list[i + 1]
    end
  end
end

-- Runs a RediSearch command and returns its reply. If the command fails, stops with the status that fits.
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
    elseif text:find('memory') and not shard.cache.search_is_answering then
      return { 0 } -- as a full server answers by default
    end
    stop('refused', shard.search_index, reply.err)
  end
  return reply
end

local has_memory_to_spare -- whether the server is well within its memory limit, once that has been asked

-- Tells whether RediSearch finds no row at all, in an index that has some.
-- From Redis 8.4, a server that is out of memory answers every query with nothing, or with an error if so set up.
-- An index whose rows have all just expired looks the same, and the way round it is as right for that.
local function search_out_of_memory(shard)
  -- The query steps over the ids of all the rows that were ever replaced, so it is spared where there is room.
  if has_memory_to_spare == nil then
    --#include lib/memory
    local used, limit = memory_info()
    has_memory_to_spare = used ~= nil and (limit == 0 or used < limit * 0.9)
  end
  if has_memory_to_spare then
    return false
  end
  local reply =
    redis.pcall('FT.AGGREGATE', shard.all_rows_index or shard.search_index, '*', 'LIMIT', '0', '1', 'TIMEOUT', '0')
  if reply.err then
    return reply.err:lower():find('memory') ~= nil
  end
  return #reply < 2
end

-- Returns an index's FT.INFO. Stops unless the index is complete: RediSearch answers from a half-built one silently.
local function info_of_complete_index(shard, name)
  local info = search_call(shard, 'FT.INFO', name)
  if tonumber(value_named(info, 'indexing')) ~= 0 then
    stop('wait', shard.prefix, 'is still being built')
  end
  local status = value_named(value_named(info, 'Index Errors') or {}, 'background indexing status') or 'OK'
  if (status.ok or status) ~= 'OK' then -- RediSearch 8 gave up near maxmemory
    stop('noindex', shard.prefix)
  end
  return info
end

-- Checks the shard's index and returns its number of rows. Stops if it has dropped a row, as for one ill-typed field.
local function check_index(shard)
  local info = info_of_complete_index(shard, shard.search_index)
  if shard.all_rows_index then -- a table of hashes has there only other writers' rows, and a second index for counting
    shard.cache.has_only_our_rows = tonumber(value_named(info, 'num_docs')) == 0
    info = info_of_complete_index(shard, shard.all_rows_index)
  end
  -- The count starts again in a rebuilt index, so alone it could pass for one that was looked into.
  local failures = integer_text(tonumber(value_named(info, 'hash_indexing_failures')))
  if failures ~= '0' then
    local key = value_named(value_named(info, 'Index Errors') or {}, 'last indexing error key') or ''
    failures = failures .. ' ' .. redis.sha1hex(key.ok or key)
  end
  if failures ~= (shard.failures or '0') then
    stop('dropped', shard.prefix, failures)
  end
  local rows = tonumber(value_named(info, 'num_docs'))
  shard.cache.search_out_of_memory = rows > 0 and search_out_of_memory(shard)
  shard.cache.search_is_answering = not shard.cache.search_out_of_memory
  return rows
end

-- Returns a text that changes with every write to the server, by anyone. Expiry and eviction are not writes, so it
-- returns nil if the shard has rows that will expire, as it does where INFO is blocked.
local function write_mark(shard)
  local text = call('EXISTS', shard.cache.deadlines_key) == 0 and server_info('persistence') or ''
  local changes = info_value(text, 'rdb_changes_since_last_save:', '^%d+')
  local saved, saves = info_value(text, 'rdb_last_save_time:', '^%d+'), info_value(text, 'rdb_saves:', '^%d+')
  return changes and saved and saves and changes .. ':' .. saved .. ':' .. saves
end

-- Returns the number of rows in the index, which `check_index` checks at most once in a script.
-- That check costs more than most queries, so a reader brings its last result, which stands until something is written.
-- While the check is deferred (see write/guards.lua), this only notes that it is pending, and returns 0.
local function indexed_row_count(shard)
  local cache, reply = shard.cache, shard.reply
  if reply.indexed_rows then
    return reply.indexed_rows
  elseif cache.defer_index_check then
    cache.index_check_pending = true
    return 0
  end
  local mark = reply.health and write_mark(shard)
  if not mark then -- nothing could show later that the result still stands
    reply.health = nil
    reply.indexed_rows = check_index(shard)
  elseif mark == reply.health.mark then -- nothing has been written since the last check
    cache.has_only_our_rows = reply.health.all_ours
    reply.indexed_rows = reply.health.rows or check_index(shard)
  else
    reply.indexed_rows = check_index(shard)
    local valid_at = cache.search_out_of_memory and '' or mark
    reply.health = { mark = valid_at, rows = reply.indexed_rows, all_ours = cache.has_only_our_rows }
    reply.health_changed = true
  end
  return reply.indexed_rows
end

-- Tells whether a table of hashes has no rows from other libraries. It costs half as much as `indexed_row_count`.
local function has_only_our_rows(shard)
  local mark, health = write_mark(shard), shard.reply.health
  if mark and mark == health.all_ours_at then
    return true
  end
  local all_ours = tonumber(value_named(info_of_complete_index(shard, shard.search_index), 'num_docs')) == 0
  health.all_ours_at, shard.reply.health_changed = all_ours and mark or nil, mark ~= nil
  return all_ours
end

-- Tells whether the part asks a table of hashes for other libraries' rows, and the table is known to have none.
local function finds_nothing(shard, part)
  return shard.all_rows_index and part.query ~= '*' and indexed_row_count(shard) and shard.cache.has_only_our_rows
end

-- Runs the part's query with `command` (FT.SEARCH or FT.AGGREGATE) and these further arguments, and returns the reply.
local function run_query(shard, command, part, ...)
  indexed_row_count(shard)
  local args = { command, part.query == '*' and shard.all_rows_index or shard.search_index, part.query, ... }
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

-- Tells whether the query matches more than `count` rows. Unlike FT.SEARCH, FT.AGGREGATE stops at its limit.
local function matches_more_than(shard, part, count)
  return not finds_nothing(shard, part) and #run_query(shard, 'FT.AGGREGATE', part, 'LIMIT', count, 1) > 1
end

-- Tells whether a sorted set has one entry for each row. Another library's row has none, and one of ours that it has
-- changed or deleted leaves an entry behind, which shows in the set's size.
local function lists_every_row(shard, key)
  return call('ZLEXCOUNT', key, '-', '+') == indexed_row_count(shard)
    and not shard.cache.search_out_of_memory
    and not matches_more_than(shard, { query = FOREIGN_QUERY }, 0)
end

-- Stops as 'mute' if a query has found nothing only because the server has filled since the index was checked.
local function confirm_empty_answer(shard)
  if indexed_row_count(shard) > 0 and not shard.cache.search_is_answering and search_out_of_memory(shard) then
    stop('mute', shard.prefix)
  end
  shard.cache.search_is_answering = shard.reply.indexed_rows ~= nil
end

-- Returns how many rows match the part's query; with `any`, 1 or 0.
local function count_matches(shard, part, any)
  local count = any and (matches_more_than(shard, part, 0) and 1 or 0)
    or run_query(shard, 'FT.SEARCH', part, 'LIMIT', 0, 0)[1]
  if count == 0 then
    confirm_empty_answer(shard)
  end
  return count
end
