-- Decides whether a table's indexes can be trusted to list exactly its rows, and if so counts rows without reading
-- them. An index can be wrong where rows have expired, or where another library has written or deleted some.
-- An answer "rests on" the rows that it counts or skips without reading them. It holds only if they all still exist.
--
-- The backend `buckets` keeps rows in plain Redis. The backend `search` keeps each under a Redis key of its own and
-- indexes it with RediSearch, and other libraries may write those keys too. A member of a sorted-set index is a token
-- (a value, spelt so that it sorts), NUL and a primary key. A span is the members from a low bound up to, but without,
-- a high one.
--
-- A key set is {index, spans}, or {all} or {any}: the intersection or the union of a list of key sets.
--
-- Expects in scope, or includes:
--   lib/common.lua: call
--   lookups/definitions.lua: search_functions
--   lookups/key_sets.lua: count_keys, covering_sets
--   lookups/rows.lua: fetch_rows
--   read/replies.lua: has_expired_rows, without_absent
--   read/shared.lua: table_size
--   search/added_rows.lua: count_added_rows
--   search/unread_rows.lua: confirm_foreign_rows, confirm_selections
-- lib/shard.lua describes the fields of a `shard`.
--#constants FEW_UNREAD_ROWS FOREIGN_QUERY

local MOST_FOREIGN_ROWS = 1000 -- that are read beside an index which lacks them

-- Tells whether another library may have let rows expire, so that an index may list rows that are gone.
-- That cannot be on `buckets`, which has no `search_index`, nor in a trusted table: one whose model promises that no
-- other library writes it (`exclusive`), and that a recent audit found to be so.
-- Call this after `is_countable`, which may run that audit.
local function may_have_lost_rows(shard)
  -- A transaction's recheck is not sent the findings of audits (`health`), so it goes by the promise alone.
  local relies_on_promise = shard.exclusive and not shard.health
  return shard.search_index and not (shard.cache.is_trusted or relies_on_promise)
end

-- Returns how many members of a sorted set lie from `low` up to, but without, `high`.
local function span_size(key, low, high)
  return call('ZLEXCOUNT', key, '[' .. low, '(' .. high)
end

-- Returns how many members lie in several spans. `spans` lists the two ends of each in turn.
local function spans_size(key, spans)
  local rows = 0
  for i = 1, #spans, 2 do
    rows = rows + span_size(key, spans[i], spans[i + 1])
  end
  return rows
end

-- Tells whether the selected rows all still exist, or the client will see to that. `rows` is about how many they are.
-- A selection is {index, low, high}, a span of a sorted set, or {query}, for RediSearch. With `any` set in it, only
-- its first row matters.
-- What this script does not confirm goes into `shard.reply.unread`, and counts as existing only if the caller
-- `may_confirm_later`. A client that has `known_deadlines` can vouch for all the rows that this library wrote.
local function rows_are_there(shard, selections, rows)
  if #selections == 0 then
    return true
  end
  local unread = shard.reply.unread or { rows = 0, selections = {} }
  shard.reply.unread, unread.rows = unread, unread.rows + rows
  local is_left_to_client = shard.known_deadlines and shard.cache.may_confirm_later and unread.rows > FEW_UNREAD_ROWS
  if not is_left_to_client or selections[1].query then
    --#include search/unread_rows
    -- Either function returns false if a row is gone, and leaves in `selections` only what it has not confirmed.
    local confirm = is_left_to_client and confirm_foreign_rows or confirm_selections
    if not confirm(shard, selections, rows) then
      return false
    end
  end
  if #selections > 0 and not shard.cache.may_confirm_later then
    return false
  end
  for _, selection in ipairs(selections) do
    unread.selections[#unread.selections + 1] = selection
  end
  return true
end

-- Tells whether the table's size can be known, and includes no row that has passed a deadline which this library set.
local function is_countable(shard)
  return not has_expired_rows(shard) and table_size(shard) and not shard.cache.search_out_of_memory
end

-- Tells whether a sorted set has one entry for each row but a few that other libraries have added, and no other entry.
-- If so, it puts those rows in `shard.reply.foreign_rows`. One of ours that was replaced or deleted has left its entry
-- behind, so the set then seems to lack fewer rows than there are of theirs, unless COPY or RESTORE has made up for it.
local function lacks_only_foreign_rows(shard, key)
  local lacking = table_size(shard) - call('ZLEXCOUNT', key, '-', '+')
  if lacking < 1 or lacking > math.min(MOST_FOREIGN_ROWS, shard.cache.max_rows_per_fetch or MOST_FOREIGN_ROWS) then
    return false
  end
  local names = search_functions().matching_names(shard, FOREIGN_QUERY, false, lacking)
  --#include search/added_rows
  local are_all_added = names and count_added_rows(shard, names) == lacking
  local docs = are_all_added and without_absent(fetch_rows(shard, names, 1, lacking, true))
  shard.reply.foreign_rows = docs and #docs == lacking and docs or nil
  return shard.reply.foreign_rows ~= nil
end

-- Tells whether a sorted set has one entry for each row, and no other. For a caller that `takes_foreign_rows`, it may
-- lack those that are put in the reply.
-- `unread` lists the two ends, in turn, of the spans whose rows the answer rests on without its fetching them.
-- With `any` it rests only on the first row of each. `rows` is the size of those spans, if the caller knows it.
local function is_index_exact(shard, index, unread, any, rows)
  if not is_countable(shard) then
    return false
  elseif not shard.search_index or shard.cache.is_trusted then
    return call('ZLEXCOUNT', shard.prefix .. index, '-', '+') == table_size(shard)
  end
  local key = shard.prefix .. index
  local is_whole = search_functions().lists_every_row(shard, key)
  if not (is_whole or shard.cache.takes_foreign_rows and lacks_only_foreign_rows(shard, key)) then
    return false
  elseif #unread == 0 or not may_have_lost_rows(shard) then
    return true
  end
  local selections = {}
  for i = 1, #unread, 2 do
    selections[#selections + 1] = { index = index, low = unread[i], high = unread[i + 1], any = any }
  end
  return rows_are_there(shard, selections, any and #selections or rows or spans_size(key, unread))
end

-- Returns a count of rows for each of the `items`, each a list of spans of a sorted set, or nil if that is not exact.
local function count_in_spans(shard, index, items, any)
  local counts, unread, rows = {}, {}, 0
  for i, spans in ipairs(items) do
    counts[i] = spans_size(shard.prefix .. index, spans)
    rows = rows + counts[i]
    if counts[i] > 0 then
      for _, bound in ipairs(spans) do
        unread[#unread + 1] = bound
      end
    end
  end
  return is_index_exact(shard, index, unread, any, rows) and counts or nil
end

-- Tells whether every sorted set in a key set is exact.
local function is_key_set_exact(shard, set)
  for _, member in ipairs(set.all or set.any or {}) do
    if not is_key_set_exact(shard, member) then
      return false
    end
  end
  if set.is_of_items then -- its size says nothing, and only this library can have written the table
    return is_countable(shard)
  end
  return not set.index or is_index_exact(shard, set.index, {})
end

-- Returns a list with the number of rows in a key set (see lookups/key_sets.lua), or nil if it cannot be told.
local function count_in_key_set(shard, set)
  --#include lookups/key_sets
  if not is_key_set_exact(shard, set) then
    return nil
  end
  local count = count_keys(shard, set)
  if not count then
    return nil
  end
  local selections, rows = {}, 0
  local sets_to_confirm = may_have_lost_rows(shard) and covering_sets(set, {}) or {} -- between them they have every row
  for _, covering in ipairs(sets_to_confirm) do
    rows = rows + spans_size(shard.prefix .. covering.index, covering.spans)
    for i = 1, #covering.spans, 2 do
      selections[#selections + 1] = { index = covering.index, low = covering.spans[i], high = covering.spans[i + 1] }
    end
  end
  return rows_are_there(shard, selections, rows) and { count } or nil
end

-- Returns a list with the number of rows for each item of `counted`, or nil if only reading them can tell.
-- `counted` is {index, spans}, with spans for each item; or {set}, a key set; or {queries}, for RediSearch; or {},
-- for the whole table.
-- With `any` it only matters whether there is a row, so a count above 0 may be too low.
local function count_rows(shard, counted, any)
  if counted.index then
    return count_in_spans(shard, counted.index, counted.spans, any)
  elseif counted.set then
    return count_in_key_set(shard, counted.set)
  elseif not is_countable(shard) then
    return nil
  end
  local counts, selections, rows = {}, {}, 0
  for i, query in ipairs(counted.queries or { '*' }) do
    counts[i] = counted.queries and search_functions().count_matches(shard, { query = query }, any) or table_size(shard)
    selections[#selections + 1] = counts[i] > 0 and { query = query, any = any } or nil
    rows = rows + (any and 1 or counts[i])
  end
  return (not may_have_lost_rows(shard) or rows_are_there(shard, selections, rows)) and counts or nil
end

-- Returns the sum of what `count_rows` gives, or nil if that does.
local function total_rows(shard, counted, any)
  local counts, total = count_rows(shard, counted, any), 0
  for _, count in ipairs(counts or {}) do
    total = total + count
  end
  return counts and total
end
