-- Script: tells what has been committed to some shards since a position in each one's change log. It writes nothing.
--
-- Argument: a JSON array of shards, each with `after`, a position in its log. Without one, only its position is told.
-- Result: {'ok', the server's time, one list for each shard}. A list starts with a status:
--   {'outdated'}            The table's record has changed.
--   {'lost', position}      The log no longer has all that followed `after`, or it is too much to send.
--   {'ok', position, is_current, keys and old documents in turn, health, is_index_damaged, index_version, the
--     distinct keys, their present documents}. The position is how far it has read, and is current at the log's end.
-- A shard that comes with `health` is audited for other writers (see search/audit.lua), and any new `health` is told.
-- That is for a table whose model says that no other library writes it (Meta.exclusive). `health`, which the client
-- keeps between calls, has the times of the last clean audit and of the last that found another writer. For a moment
-- after a clean one, `shard.cache.is_trusted` is set and no audit is due.
-- `index_version` is the highest number that RediSearch has given a row. It rises whenever anyone stores one.
-- Errors: wrongtype, refused, evicted.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
-- `open_shard` stops as 'outdated' if the table's schema is not the one that the client knows. It adds `shard.cache`,
-- for this script's own notes, and `shard.reply`, for what the client is to be told.
--
-- A change log is a stream. Each entry is {id, {'after', the id before it, 'rows', keys and old documents in turn,
-- joined by NUL}}. A position is an entry's id, and `shard.reply.log_position` is the newest.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/common.lua: call, run_script, stop
--   lib/shard.lua: open_shard
--   lookups/rows.lua: ROWS_PER_COMMAND, fetch_rows
--   search/search_index.lua: indexed_row_count, search_call, value_named
--#include lookups/rows
--#constants LOG

local ENOUGH_ITEMS, ENOUGH_BYTES = 2000, 2 ^ 20 -- no further entry is read after these
local MOST_BYTES = 2 ^ 24 -- of the present documents

-- Adds the NUL-separated items of a log entry to a list.
local function add_items(items, text)
  local start = 1
  while start <= #text + 1 do
    local finish = text:find('\0', start, true) or #text + 1
    items[#items + 1], start = text:sub(start, finish - 1), finish + 1
  end
end

-- Returns the position reached, and the keys and old documents up to there. Stops as 'lost' if the log has a gap.
local function logged_items(shard)
  local reached, items, bytes = shard.after or shard.reply.log_position, {}, 0
  while reached ~= shard.reply.log_position do
    local entries = call('XRANGE', shard.prefix .. LOG, '(' .. reached, '+', 'COUNT', 32)
    if #entries == 0 then
      stop('lost')
    end
    for _, entry in ipairs(entries) do
      local id, previous_id, old_rows = entry[1], entry[2][2], entry[2][4]
      if previous_id ~= reached then
        stop('lost')
      end
      add_items(items, old_rows)
      reached, bytes = id, bytes + #old_rows
      if #items >= ENOUGH_ITEMS or bytes >= ENOUGH_BYTES then
        return reached, items
      end
    end
  end
  return reached, items
end

-- Returns the distinct keys among the items, and their documents, with false for a row that is gone.
local function present_rows(shard, items)
  local keys, listed, docs, bytes = {}, {}, {}, 0
  for i = 1, #items, 2 do
    if not listed[items[i]] then
      keys[#keys + 1], listed[items[i]] = items[i], true
    end
  end
  local at_once = math.min(shard.cache.max_rows_per_fetch or ROWS_PER_COMMAND, ROWS_PER_COMMAND)
  for first = 1, #keys, at_once do
    for _, doc in ipairs(fetch_rows(shard, keys, first, math.min(first + at_once - 1, #keys))) do
      docs[#docs + 1], bytes = doc, bytes + (doc and #doc or 0)
    end
    if bytes > MOST_BYTES then
      stop('lost')
    end
  end
  return keys, docs
end

-- Audits the shard if that is due, or if its rows are not as many as ours. Returns any new health as JSON, whether the
-- index is gone or has left out a row, which hides other writers from the audit, and the index's version.
local function look_for_other_writers(shard)
  if not shard.health then
    return false, false, false
  end
  --#include search/search_index
  local index_version = false
  local status = run_script(function()
    local info = search_call(shard, 'FT.INFO', shard.all_rows_index or shard.search_index)
    index_version = tonumber(value_named(info, 'max_doc_id')) or false
    if shard.cache.is_trusted then -- `key_set` lists the rows that this library wrote
      local ours = call('ZLEXCOUNT', shard.prefix .. shard.key_set, '-', '+')
      shard.cache.is_trusted = ours == tonumber(value_named(info, 'num_docs'))
    end
    if not shard.cache.is_trusted then
      indexed_row_count(shard) -- not for the count: it checks the index, and runs the audit if that is due
    end
    return { 'ok' }
  end)[1]
  local new_health = shard.reply.health_changed and cjson.encode(shard.reply.health) or false
  local is_index_damaged = status == 'noindex' or status == 'dropped'
  return new_health, is_index_damaged, index_version
end

return run_script(function()
  local results = {}
  for number, shard in ipairs(cjson.decode(ARGV[1])) do
    local result = run_script(function() -- which catches a `stop`, and gives its {status, key, detail}
      open_shard(shard)
      local reached, items = logged_items(shard)
      local is_current = reached == shard.reply.log_position and 1 or 0
      local health, is_index_damaged, index_version = look_for_other_writers(shard)
      return { 'ok', reached, is_current, items, health, is_index_damaged, index_version, present_rows(shard, items) }
    end)
    if result[1] == 'lost' then
      result = { 'lost', shard.reply.log_position }
    elseif result[1] ~= 'ok' and result[1] ~= 'outdated' then
      return result
    end
    results[number] = result
  end
  return { 'ok', now(), results }
end)
