-- Counts and sums of a table's rows by group, from its indexes alone.
--#include read/windows
--#record SummaryReply
--#constants TOTALS MAX_CHANGED_ROWS

local MOST_TOTALS = 50000 -- groups of a rollup that one script may read
local MOST_GROUPS = 2000 -- that one script may count in an index

-- {rollup, groups, rival}: the totals of these groups, or of all, unless the lookup `rival` names far fewer rows.
local function totals(shard, wanted)
  local key = shard.prefix .. wanted.rollup .. TOTALS
  local groups = call('HLEN', key)
  local rows = wanted.rival and groups > 100 and lookup_size(shard, wanted.rival) or math.huge
  if not wanted.groups and groups > math.min(MOST_TOTALS, 10 * rows) then
    return nil
  end
  local unread = table_size(shard) * (wanted.groups and #wanted.groups / math.max(groups, 1) or 1)
  if not is_exact(shard, wanted.rollup, unread) or (groups == 0) ~= (table_size(shard) == 0) then
    return nil
  end
  return { docs = wanted.groups and present(call('HMGET', key, unpack(wanted.groups))) or call('HVALS', key) }
end

-- {index, spans, depth}: a row of each run of ties, and how many it stands for.
local function distinct(shard, wanted)
  local key, firsts, counts = shard.prefix .. wanted.index, {}, {}
  if not is_exact(shard, wanted.index, spans_size(key, wanted.spans)) then
    return nil
  end
  for i = 1, #wanted.spans, 2 do
    local low, high = wanted.spans[i], wanted.spans[i + 1]
    for _ = #counts, MOST_GROUPS do
      local member = call('ZRANGEBYLEX', key, '[' .. low, '(' .. high, 'LIMIT', 0, 1)[1]
      if not member then
        break
      end
      low = past(ties_of(member, wanted.depth))
      firsts[#firsts + 1] = member
      counts[#counts + 1] = math.min(span_size(key, member, low), span_size(key, member, high))
    end
  end
  local docs = #counts <= MOST_GROUPS and rows_of(shard, firsts)
  return docs and { docs = docs, counts = counts } or nil
end

-- The rows that have changed since the instant, as they are now. Their groups' figures are not the instant's.
local function unsettled(shard, keys)
  for key in (shard.logged or ''):gmatch('([^%z]*)%z[^%z]*%z?') do
    keys[#keys + 1] = key
  end
  return page_of(shard, keys)
end

local function summarize(shard, wanted)
  local summary
  if (shard.changes or 0) > MAX_CHANGED_ROWS then
    return false
  elseif wanted.rollup then
    summary = totals(shard, wanted)
  elseif wanted.depth then
    summary = distinct(shard, wanted)
  else
    local counts = count_rows(shard, wanted, wanted.any)
    summary = counts and { counts = counts }
  end
  if not summary then
    return false
  end
  summary.unsettled = unsettled(shard, wanted.changed or {})
  return SummaryReply(summary)
end
