-- Decides whether a table's indexes can be trusted to list exactly its rows, and if so counts rows without reading
-- them.
-- An index can be wrong where rows have expired, or where another library has written or deleted some.
--
-- Expects in scope, or includes:
--   lib/common.lua: call
--   lookups/definitions.lua: search_functions
--   read/replies.lua: has_expired_rows
--   read/shared.lua: table_size
--   search/deadlines.lua: no_field_expires, only_logs_expire, survey_holds
-- lib/shard.lua describes the fields of a `shard`.

-- Tells whether every row that another library may have given a time to live is still there.
-- `rows` is how many rows the answer rests on. If there is no proof, that number goes into the reply, so that the
-- client can decide when a survey (read/survey.lua) would be cheaper than reading them.
local function no_foreign_row_expired(shard, rows)
  local proven_earlier = shard.reply.health and shard.reply.health.none_can_expire
  if not shard.search_index or rows == 0 or proven_earlier then
    return true
  end
  --#include search/deadlines
  -- A proof is `valid_until_write` if the passing of time alone cannot end it.
  local is_proven, valid_until_write = true, only_logs_expire() and (not shard.hash_layout or no_field_expires())
  if not valid_until_write then
    is_proven, valid_until_write = survey_holds(shard, shard.survey)
  end
  if not is_proven then
    shard.reply.fallback_rows_read = (shard.reply.fallback_rows_read or 0) + math.ceil(rows)
    return false
  end
  local count_is_from_earlier_script = shard.reply.health and not shard.reply.health_changed
  if count_is_from_earlier_script then -- Redis may have removed an expired row since
    shard.reply.health, shard.reply.indexed_rows = {}, nil
    search_functions().indexed_row_count(shard)
  end
  if shard.reply.health then
    shard.reply.health.none_can_expire = valid_until_write
  end
  return not shard.cache.search_out_of_memory
end

-- Tells whether the table's size can be known, and counts no row whose deadline from us has passed.
local function is_countable(shard)
  return not has_expired_rows(shard) and table_size(shard) and not shard.cache.search_out_of_memory
end

-- Tells whether a sorted set has one entry for each row, and no other.
-- `unread` is about how many rows the caller's answer rests on without its fetching them.
local function is_index_exact(shard, index, unread)
  if not (is_countable(shard) and no_foreign_row_expired(shard, unread)) then
    return false
  elseif shard.search_index then
    return search_functions().lists_every_row(shard, shard.prefix .. index)
  end
  return call('ZLEXCOUNT', shard.prefix .. index, '-', '+') == table_size(shard)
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

-- Returns a list with the number of rows for each item of `counted`, or nil if only reading them can tell.
-- `counted` is {index, spans}, with spans for each item; or {queries}, for RediSearch; or {}, for the whole table.
-- With `any` it only matters whether there is a row, so a count above 0 may be too low.
local function count_rows(shard, counted, any)
  if not is_countable(shard) then
    return nil
  elseif not (counted.index or counted.queries) then
    return no_foreign_row_expired(shard, any and 1 or table_size(shard)) and { table_size(shard) } or nil
  end
  local counts, unread = {}, 0
  for i, item in ipairs(counted.spans or counted.queries) do
    counts[i] = counted.index and spans_size(shard.prefix .. counted.index, item)
      or search_functions().count_matches(shard, { query = item }, any)
    unread = unread + (any and math.min(counts[i], 1) or counts[i])
  end
  if counted.index then
    return is_index_exact(shard, counted.index, unread) and counts or nil
  end
  return no_foreign_row_expired(shard, unread) and counts or nil
end

-- Returns the sum of what `count_rows` gives, or nil if that does.
local function total_rows(shard, counted, any)
  local counts, total = count_rows(shard, counted, any), 0
  for _, count in ipairs(counts or {}) do
    total = total + count
  end
  return counts and total
end
