-- Reading just the rows that an offset and a limit ask for, by their ranks in a sorted set.
--#include read/exact
--#constants OURS_MARK SEPARATOR

local MOST_TIES = 200 -- rows read beyond a window, because they tie with its first or last
local find, sub = string.find, string.sub

-- How the members begin that agree with this one in their first `depth` fields; with 0, in all of them.
local function ties_of(member, depth)
  local at = 0
  for _ = 1, depth do
    at = find(member, SEPARATOR, at + 1, true) + 1
  end
  return sub(member, 1, depth > 0 and at or find(member, '\0', 1, true))
end

-- What comes just after all that begins with this.
local function past(beginning)
  return sub(beginning, 1, -2) .. string.char(beginning:byte(-1) + 1)
end

-- Reverses each run of members that tie, if the index sorts them the wrong way round.
-- Returns whether they are then in the query's order, and whether the first two and the last two tie.
local function settle_ties(members, part)
  local first, sorted, tie, first_run, last_run = 1, true, nil, nil, nil
  for i = 1, #members + 1 do
    local own = members[i] and ties_of(members[i], part.depth)
    if own ~= tie then
      for inward = 0, part.mirror and (i - first) / 2 - 1 or -1 do
        members[first + inward], members[i - 1 - inward] = members[i - 1 - inward], members[first + inward]
      end
      sorted = sorted and (part.mirror or i - first < 2)
      first_run, last_run = first_run or i > 1 and i - first, i - first
      first, tie = i, own
    end
  end
  return sorted, (first_run or 0) > 1, (last_run or 0) > 1
end

-- The members of a window in a span, how many rows sort before them, and whether they are in the query's order.
-- Nil if too many rows tie.
local function window(key, low, high, part, take)
  local before, count = span_size(key, '', low), span_size(key, low, high)
  local function members(from, to) -- by their places in the span as it is read, from 0 and without `to`
    if from >= to then
      return {}
    elseif part.reverse then -- ranks below 0 count from the end
      return call('ZRANGE', key, from - before - count, to - 1 - before - count, 'REV')
    end
    return call('ZRANGE', key, before + from, before + to - 1)
  end
  local from, to = math.min(count, part.skip), math.min(count, part.skip + take)
  if from == to or not part.depth then
    return members(from, to), from, true
  end

  -- Most often the rows just outside the window show that no tie crosses its edges.
  local found = members(math.max(from - 1, 0), math.min(to + 1, count))
  local sorted, tied_first, tied_last = settle_ties(found, part)
  if not (tied_first and from > 0 or tied_last and to < count) then
    return { unpack(found, from > 0 and 2 or 1, to < count and #found - 1 or #found) }, from, sorted
  end

  local function ties(place)
    local tie = ties_of(members(place, place + 1)[1], part.depth)
    local start = part.reverse and span_size(key, past(tie), high) or span_size(key, low, tie)
    return start, start + span_size(key, tie, past(tie))
  end
  local first_from, first_to = ties(from)
  local last_from, last_to = ties(to - 1)
  if not part.mirror then -- the client sorts the rows that tie
    return last_to - first_from <= take + MOST_TIES and members(first_from, last_to) or nil, first_from, false
  end
  found = members(first_from + first_to - math.min(to, first_to), first_from + first_to - from)
  if last_from >= first_to then
    for _, run in ipairs({ members(first_to, last_from), members(last_from + last_to - to, last_to) }) do
      for _, member in ipairs(run) do
        found[#found + 1] = member
      end
    end
  end
  return found, from, (settle_ties(found, part))
end

-- The members' rows, or nil if any is gone or they are too large for one script.
local function rows_of(shard, members)
  local page, part, before = { docs = {}, most = math.huge }, { keys = keys_of(members) }, work
  local done = #members == 0
  work = budget
  while not done and work > 0 do
    done = step.get(shard, part, page)
  end
  work = before - (budget - work) - 8
  for _, doc in ipairs(shard.hashes and page.docs or {}) do
    if not doc:find(OURS_MARK, 1, true) then -- an indexed field has expired, unknown to RediSearch
      return nil
    end
  end
  return #page.docs == #members and page.docs or nil
end

-- {index, spans, reverse, skip, take, depth, mirror, foreign_rows}: of each span, `take` rows after the first `skip`.
-- The index sorts as the query does in its first `depth` fields, or without `depth` in all that matter. With
-- `mirror` it sorts the rest the other way round. A span whose ranks cannot be relied on is read from its start.
function step.window(shard, part, page)
  local i, key = part.from or 1, shard.prefix .. part.index
  -- A row that has changed since the instant is dropped by the client, so one more is needed in its place.
  local take = part.take + (shard.changes or 0)
  local settled = not part.doubted and take <= part.take + (part.skip > 0 and 0 or MOST_TIES)
  local exact = settled and is_exact(shard, part.index, part.skip)
  if not exact and part.foreign_rows then
    local foreign_rows = part.foreign_rows
    part.foreign_rows, part.doubted = nil, true
    return false, foreign_rows
  end
  local unranked
  while i < #part.spans and work > 0 and not unranked do
    local low, high = part.spans[i], part.spans[i + 1]
    local members, skipped, sorted
    if exact then
      members, skipped, sorted = window(key, low, high, part, take)
    end
    local docs = members and rows_of(shard, members)
    if docs then
      local all, held = page.docs, #page.docs
      for n = 1, #docs do
        all[held + n] = docs[n]
      end
      shard.skipped, shard.sorted = skipped, sorted and #part.spans == 2
    else
      local start, stop = '[' .. low, '(' .. high
      unranked = { op = 'range', index = part.index, reverse = part.reverse, start = start, stop = stop }
      if part.reverse then
        unranked.start, unranked.stop = stop, start
      end
    end
    i = i + 2
  end
  part.from = i
  return i > #part.spans, unranked
end
