-- Sends queries to RediSearch, and checks first that its index can be believed. A `part` here is {query, params}.
--
-- Errors: noindex (the index is missing or abandoned), wait (it is being built, or has no free cursor), dropped (it has
--   left out a row), mute (the server has just run out of memory, so the client is to start again), refused.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
--
-- `shard.cache` holds this script's own notes, and `shard.reply` what the client is to be told. `reply.health` is what
-- the client remembers between scripts. A "foreign" row is one that another library wrote, and FOREIGN_QUERY finds
-- those. An `exclusive` table's model promises that there are none, and the table is trusted for a moment after an
-- audit has found that true. A table of hashes has only its foreign rows in `search_index`, and every row in
-- `all_rows_index`.
--
-- Expects in scope, or includes:
--   lib/common.lua: call, integer_text, stop
--   lib/memory.lua: memory_info
--   search/audit.lua: audit_if_due
-- lib/shard.lua describes the fields of a `shard`.
--#include lib/common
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
  if shard.search_always_answers then
    return false
  end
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
  -- `shard.failures` is what this text was when the client last looked into the index's failures.
  if failures ~= (shard.failures or '0') then
    stop('dropped', shard.prefix, failures)
  end
  return tonumber(value_named(info, 'num_docs'))
end

-- Notes in the cache and in `health` whether RediSearch has the memory to answer. `rows` is the size of the index.
-- If it answered the reader's last call, this leaves the question to `confirm_empty_answer`, which may make the read
-- start again. A read that is past its first page (it has `shard.since`) might not be able to, so for that it asks now.
local function check_memory(shard, rows)
  local cache, health = shard.cache, shard.reply.health
  if health and health.is_answering and not shard.since then
    return
  end
  cache.search_out_of_memory = rows > 0 and search_out_of_memory(shard)
  cache.search_is_answering = not cache.search_out_of_memory
  if health and health.is_answering ~= cache.search_is_answering then
    health.is_answering, shard.reply.health_changed = cache.search_is_answering, true
  end
end

local has_foreign_rows -- defined below; the audit of an exclusive table needs it

-- Returns the number of rows in the index, which is checked at most once in a script, and not at all while trusted.
-- While the check is deferred (see write/guards.lua), this only notes that it is pending, and returns 0.
-- It is often called just for that check, which also sets `has_only_our_rows` and `search_out_of_memory` in the cache.
local function indexed_row_count(shard)
  local cache, reply = shard.cache, shard.reply
  if reply.indexed_rows then
    return reply.indexed_rows
  elseif cache.defer_index_check then
    cache.index_check_pending = true
    return 0
  end
  cache.has_only_our_rows = cache.is_trusted
  -- With `index_is_whole`, the client checks the index itself. `key_set` is the sorted set of our rows' primary keys.
  if cache.is_trusted or shard.index_is_whole then
    reply.indexed_rows = call('ZLEXCOUNT', shard.prefix .. shard.key_set, '-', '+')
  else
    reply.indexed_rows = check_index(shard)
  end
  check_memory(shard, reply.indexed_rows)
  if shard.exclusive and reply.health and not (cache.is_trusted or cache.search_out_of_memory) then
    --#include search/audit
    audit_if_due(shard)
  end
  return reply.indexed_rows
end

-- Tells whether a table of hashes has no rows from other libraries. It costs half as much as `indexed_row_count`.
local function has_only_our_rows(shard)
  if shard.exclusive then -- its audit may be due
    return indexed_row_count(shard) and shard.cache.has_only_our_rows
  end
  return tonumber(value_named(info_of_complete_index(shard, shard.search_index), 'num_docs')) == 0
end

-- Tells whether the part asks only for other libraries' rows, and the table is known to have none.
-- In a table of hashes, every query but '*' goes to the index that has only those.
local function finds_nothing(shard, part)
  local is_for_foreign_rows = part.query == FOREIGN_QUERY or shard.all_rows_index and part.query ~= '*'
  return is_for_foreign_rows and indexed_row_count(shard) and shard.cache.has_only_our_rows
end

-- Runs the part's query with `command` (FT.SEARCH or FT.AGGREGATE) and these further arguments, and returns the reply.
local function run_query(shard, command, part, ...)
  indexed_row_count(shard)
  local args = { command, part.query == '*' and shard.all_rows_index or shard.search_index, part.query, ... }
  local params, n = part.params, #args + 4
  args[n - 3], args[n - 2], args[n - 1], args[n] = unpack(SEARCH_OPTIONS) -- no timeout, and dialect 2
  if params and #params > 0 then
    args[n + 1], args[n + 2] = 'PARAMS', #params
    for i = 1, #params do
      args[n + 2 + i] = params[i]
    end
  end
  return search_call(shard, unpack(args))
end

-- Tells whether the query matches more than `count` rows, by asking for the one after them. Unlike FT.SEARCH,
-- FT.AGGREGATE stops at its limit. Its reply is a count and then the rows.
local function matches_more_than(shard, part, count)
  return not finds_nothing(shard, part) and #run_query(shard, 'FT.AGGREGATE', part, 'LIMIT', count, 1) > 1
end

-- Stops as 'mute' if a query has found nothing only because the server has filled since the index was checked.
local function confirm_empty_answer(shard)
  if indexed_row_count(shard) > 0 and not shard.cache.search_is_answering and search_out_of_memory(shard) then
    stop('mute', shard.prefix)
  end
  shard.cache.search_is_answering = shard.reply.indexed_rows ~= nil -- not known while the check is deferred
end

-- Tells whether the index has any row that another library wrote.
function has_foreign_rows(shard)
  if matches_more_than(shard, { query = FOREIGN_QUERY }, 0) then
    return true
  elseif not shard.cache.has_only_our_rows then
    confirm_empty_answer(shard)
  end
  return false
end

-- Tells whether a sorted set has one entry for each row. Another library's row has none, and one of ours that it has
-- changed or deleted leaves an entry behind, which shows in the set's size.
local function lists_every_row(shard, key)
  if call('ZLEXCOUNT', key, '-', '+') ~= indexed_row_count(shard) or shard.cache.search_out_of_memory then
    return false
  end
  return not has_foreign_rows(shard)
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

-- Returns the Redis keys of the rows that match the query, or nil if there are over `most`. With `any`, of one row.
local function matching_names(shard, query, any, most)
  local part = { query = query }
  if finds_nothing(shard, part) then
    return {}
  elseif any then
    local row = run_query(shard, 'FT.AGGREGATE', part, 'LOAD', '1', '@__key', 'LIMIT', '0', '1')[2]
    return row and row[2] and { row[2] } or nil -- an expired key gives no row, or an empty one
  end
  local count = count_matches(shard, part)
  if count == 0 or count > most then
    return count == 0 and {} or nil
  end
  local names = run_query(shard, 'FT.SEARCH', part, 'NOCONTENT', 'LIMIT', 0, most)
  table.remove(names, 1) -- the count
  return names
end
