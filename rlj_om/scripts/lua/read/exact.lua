-- Whether a table's indexes say, by themselves, just which rows it has; and counting through them.

-- Whether each row that another library may have given a time to live is still there. If only a survey can tell, the
-- reader hears how many `rows` it must read for want of one.
local function none_lapsed(shard, rows)
  if not shard.search or rows == 0 or shard.health and shard.health.lasting then
    return true
  end
  --#include search/deadlines
  local holds, lasting = true, only_logs_expire() and (not shard.hashes or fields_last())
  if not lasting then
    holds, lasting = survey_holds(shard, shard.survey)
  end
  if not holds then
    shard.fallback_rows_read = (shard.fallback_rows_read or 0) + math.ceil(rows)
    return false
  elseif shard.health and not shard.learnt then -- Redis may have removed such a row since the rows were counted
    shard.health, shard.indexed = {}, nil
    search().indexed(shard)
  end
  if shard.health then
    shard.health.lasting = lasting
  end
  return not shard.mute
end

-- Whether the table's size can be known, and counts no row whose deadline from us has passed.
local function is_countable(shard)
  return not has_expired_rows(shard) and table_size(shard) and not shard.mute
end

-- Whether a sorted set has one entry for each row, and no other.
-- `unread` is about how many rows the caller's answer rests on without its fetching them.
local function is_exact(shard, index, unread)
  if not (is_countable(shard) and none_lapsed(shard, unread)) then
    return false
  elseif shard.search then
    return search().lists_all(shard, shard.prefix .. index)
  end
  return call('ZLEXCOUNT', shard.prefix .. index, '-', '+') == table_size(shard)
end

local function span_size(key, low, high)
  return call('ZLEXCOUNT', key, '[' .. low, '(' .. high)
end

-- `spans` lists the two ends of each in turn.
local function spans_size(key, spans)
  local rows = 0
  for i = 1, #spans, 2 do
    rows = rows + span_size(key, spans[i], spans[i + 1])
  end
  return rows
end

-- How many rows each item of `counted` names, or nil if only reading them can tell. It is {index, spans},
-- with spans for each item; or {queries}, for RediSearch; or {}, for the whole table.
-- With `any`, a count above 0 may be too low.
local function count_rows(shard, counted, any)
  if not is_countable(shard) then
    return nil
  elseif not (counted.index or counted.queries) then
    return none_lapsed(shard, any and 1 or table_size(shard)) and { table_size(shard) } or nil
  end
  local counts, unread = {}, 0
  for i, item in ipairs(counted.spans or counted.queries) do
    counts[i] = counted.index and spans_size(shard.prefix .. counted.index, item)
      or search().matches(shard, { query = item }, any)
    unread = unread + (any and math.min(counts[i], 1) or counts[i])
  end
  if counted.index then
    return is_exact(shard, counted.index, unread) and counts or nil
  end
  return none_lapsed(shard, unread) and counts or nil
end

-- The same for all the items together.
local function total_rows(shard, counted, any)
  local counts, total = count_rows(shard, counted, any), 0
  for _, count in ipairs(counts or {}) do
    total = total + count
  end
  return counts and total
end
