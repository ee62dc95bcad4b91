-- Reads just the rows that an offset and a limit ask for (a "window"), by their ranks in a sorted set.
-- Rows "tie" if they agree in the fields in which the index sorts as the query does. The index's order among such rows
-- is not the query's, so ties across a window's edges need care.
--
-- A lookup is a list of parts, each a table whose `op` names its kind. run_step[op] does a little of a part, adds rows
-- to `page.docs` (at most `page.most`) and notes its progress in the part, often as `from`. It returns whether the part
-- is finished, and perhaps another part to do first. estimate_rows[op] returns about how many rows a part names. Steps
-- subtract what they do from `work_left`, the script's budget, in which a small row costs 1.
--
-- A member of a sorted-set index is a token (a value, spelt so that it sorts), NUL and a primary key. A span is the
-- members from a low bound up to, but without, a high one.
--
-- In an index on several fields, SEPARATOR follows each field's token. `span_size` counts the members of a span, and
-- `is_index_exact` tells whether an index has one entry for each row and no other.
--
-- Expects in scope, or includes:
--   lib/common.lua: call
--   lookups/first_keys.lua: choose_keys
--   lookups/members.lua: primary_keys_of
--   read/exact_counts.lua: is_index_exact, may_have_lost_rows, rows_are_there, span_size
--   read/page.lua: run_step, work_left
--   read/shared.lua: work_budget
-- lib/shard.lua describes the fields of a `shard`.
--#include read/exact_counts
--#constants OURS_MARK SEPARATOR

local MOST_TIES = 200 -- rows read beyond a window, because they tie with its first or last
local find, sub = string.find, string.sub

-- Returns the prefix that a member shares with those that tie in their first `depth` fields; with 0, in all fields.
local function tie_prefix(member, depth)
  local at = 0
  for _ = 1, depth do
    at = find(member, SEPARATOR, at + 1, true) + 1 -- the second of the separator's two bytes
  end
  return sub(member, 1, depth > 0 and at or find(member, '\0', 1, true))
end

-- Returns the least text that sorts after everything with this beginning.
local function after_prefix(beginning)
  return sub(beginning, 1, -2) .. string.char(beginning:byte(-1) + 1)
end

-- Reverses each run of members that tie, if the index sorts them the wrong way round (`part.mirror`).
-- Returns whether they are then in the query's order, and whether the first two and the last two tie.
-- `part.depth` is the number of leading fields in which tying members agree.
local function settle_ties(members, part)
  local run_start, run_prefix, sorted, first_run_length, last_run_length = 1, nil, true, nil, nil
  for i = 1, #members + 1 do
    local prefix = members[i] and tie_prefix(members[i], part.depth)
    if prefix ~= run_prefix then -- a run has ended just before i
      local length = i - run_start
      if part.mirror then
        for inward = 0, length / 2 - 1 do
          local left, right = run_start + inward, i - 1 - inward
          members[left], members[right] = members[right], members[left]
        end
      end
      sorted = sorted and (part.mirror or length < 2)
      if i > 1 then
        first_run_length = first_run_length or length
      end
      run_start, run_prefix, last_run_length = i, prefix, length
    end
  end
  return sorted, (first_run_length or 0) > 1, (last_run_length or 0) > 1
end

-- Returns members for the `count` rows from `low` to `high` that have the first primary keys, or nil if it cannot tell.
-- `by_key` is {reverse, escape}. With `escape` the keys are text, and `low` is all that comes before them in a member.
-- They are then in order, except for those that are stored under another spelling, which begins with `escape`.
local function first_by_key(key, low, high, by_key, count)
  local start, stop = '[' .. low, '(' .. high
  if by_key.reverse then
    start, stop = stop, start
  end
  if by_key.escape then
    local is_in_order = span_size(key, low .. by_key.escape, after_prefix(low .. by_key.escape)) == 0
    local command = by_key.reverse and 'ZREVRANGEBYLEX' or 'ZRANGEBYLEX'
    return is_in_order and call(command, key, start, stop, 'LIMIT', 0, count)
  end
  --#include lookups/first_keys
  local choice, before = { reverse = by_key.reverse, take = count, chosen = {} }, work_left
  while start and before - work_left < work_budget do
    start = choose_keys(key, start, stop, choice)
  end
  if start then -- they are too many for one script, which is still to begin reading them in order
    work_left = before
    return nil
  end
  for i, chosen in ipairs(choice.chosen) do
    choice.chosen[i] = '\0' .. chosen -- the token is of no further use
  end
  return choice.chosen
end

-- Returns the members of a window in the span from `low` to `high`, how many rows sort before them, and whether they
-- are in the query's order. The members are nil if too many rows tie, or the rows before them cannot be confirmed.
-- The window is `take` rows after the first `part.skip`. `run_step.window`, below, describes the part's other fields.
local function window_members(shard, key, low, high, part, take)
  if part.skip == 0 and not part.depth then -- as for a page after a cursor: neither ranks nor ties matter
    local command, from, to = 'ZRANGEBYLEX', '[' .. low, '(' .. high
    if part.reverse then
      command, from, to = 'ZREVRANGEBYLEX', to, from
    end
    return call(command, key, from, to, 'LIMIT', 0, take), 0, true
  end
  if part.by_key and part.by_key.all_tie then
    return first_by_key(key, low, high, part.by_key, part.skip + take), 0, false
  end
  local before, count = span_size(key, '', low), span_size(key, low, high) -- members before the span, and in it
  local function members(from, to) -- by their places in the span as it is read, from 0 and without `to`
    if from >= to then
      return {}
    elseif part.reverse then -- ranks below 0 count from the end
      return call('ZRANGE', key, from - before - count, to - 1 - before - count, 'REV')
    end
    return call('ZRANGE', key, before + from, before + to - 1)
  end
  -- Tells whether the rows at these places, which are skipped unread, still exist. One that another library has let
  -- expire is still in the index, and would shift the window.
  local function are_there(from, to)
    if from >= to or not may_have_lost_rows(shard) then
      return true
    end
    local first, last = members(from, from + 1)[1], members(to - 1, to)[1]
    if part.reverse then
      first, last = last, first
    end
    return rows_are_there(shard, { { index = part.index, low = first, high = last .. '\0' } }, to - from)
  end
  local from, to = math.min(count, part.skip), math.min(count, part.skip + take)
  if from == to or not part.depth then
    return are_there(0, from) and members(from, to), from, true
  end

  -- Most often the rows just outside the window show that no tie crosses its edges.
  local found = members(math.max(from - 1, 0), math.min(to + 1, count))
  local sorted, tied_first, tied_last = settle_ties(found, part)
  local tie_crosses_edge = tied_first and from > 0 or tied_last and to < count
  if not tie_crosses_edge then -- drop those two extra members
    found = { unpack(found, from > 0 and 2 or 1, to < count and #found - 1 or #found) }
    return are_there(0, from) and found, from, sorted
  end

  local function run_of_ties(place) -- the places at which the run of ties round this one begins and ends
    local tie = tie_prefix(members(place, place + 1)[1], part.depth)
    local start = part.reverse and span_size(key, after_prefix(tie), high) or span_size(key, low, tie)
    return start, start + span_size(key, tie, after_prefix(tie))
  end
  local first_from, first_to = run_of_ties(from)
  local last_from, last_to = run_of_ties(to - 1)
  if part.by_key and from - first_from <= MOST_TIES then
    local tie = tie_prefix(members(to - 1, to)[1], part.depth)
    local chosen = first_by_key(key, tie, after_prefix(tie), part.by_key, to - last_from)
    for _, member in ipairs(chosen and members(first_from, last_from) or {}) do
      chosen[#chosen + 1] = member
    end
    return chosen and are_there(0, first_from) and chosen, first_from, false
  elseif not part.mirror then -- the client sorts the rows that tie
    local has_few_ties = last_to - first_from <= take + MOST_TIES
    return has_few_ties and are_there(0, first_from) and members(first_from, last_to), first_from, false
  elseif not (are_there(0, first_from) and are_there(first_from + first_to - from, first_to)) then
    return nil
  end
  -- Each run is stored backwards, so the window takes the opposite end of the runs at its edges. In a run from a to b,
  -- the query's places from x to y are stored from a + b - y to a + b - x.
  found = members(first_from + first_to - math.min(to, first_to), first_from + first_to - from)
  if last_from >= first_to then -- the window ends in a later run, so add the whole runs between, and its share of that
    for _, run in ipairs({ members(first_to, last_from), members(last_from + last_to - to, last_to) }) do
      for _, member in ipairs(run) do
        found[#found + 1] = member
      end
    end
  end
  return found, from, (settle_ties(found, part))
end

-- Returns the members' rows, or nil if any is gone or they are too large for one script.
local function fetch_member_rows(shard, members)
  local page, part, before = { docs = {}, most = math.huge }, { keys = primary_keys_of(members) }, work_left
  local done = #members == 0
  work_left = work_budget -- a window is of no use in pieces, so it has a whole budget, and is charged afterwards
  while not done and work_left > 0 do
    done = run_step.get(shard, part, page)
  end
  work_left = before - (work_budget - work_left) - 8 -- the rows, and a fixed charge for finding them
  if shard.hash_layout then -- the rows are Redis hashes, whose fields can expire one by one
    for _, doc in ipairs(page.docs) do
      -- The mark says that a hash is as this library wrote it. Without it an indexed field has expired, and no index
      -- has heard of that.
      if not doc:find(OURS_MARK, 1, true) then
        return nil
      end
    end
  end
  return #page.docs == #members and page.docs or nil
end

-- Reads the next spans of a part {index, spans, reverse, skip, take, depth, mirror, by_key, foreign_rows}: `take` rows
-- of each, after the first `skip`. `foreign_rows` is the part that finds other libraries' rows, if that is needed.
-- The index sorts as the query does in its first `depth` fields, or without `depth` in all that matter. With
-- `mirror` it sorts the rest the other way round. With `by_key` the query sorts the rest by primary key, and
-- `by_key.all_tie` says that this is all its order. A span whose ranks cannot be relied on is read from its start.
function run_step.window(shard, part, page)
  local i, key = part.from or 1, shard.prefix .. part.index
  -- A row that has changed since the read began is dropped by the client, so one more is needed in its place.
  local take = part.take + (shard.cache.changed_rows or 0)
  -- With an offset, any change may have shifted the ranks.
  local tolerated_changes = part.skip > 0 and 0 or MOST_TIES
  local ranks_are_stable = not part.ranks_are_unusable and take <= part.take + tolerated_changes
  local exact = ranks_are_stable and is_index_exact(shard, part.index, {})
  if not exact and part.foreign_rows then -- read other libraries' rows first, and then come back for the spans
    local foreign_part = part.foreign_rows
    part.foreign_rows, part.ranks_are_unusable = nil, true
    return false, foreign_part
  end
  -- If the index lacks only a few rows that other libraries have added, `is_index_exact` has fetched those.
  local plain_range, foreign_rows = nil, exact and shard.reply.foreign_rows
  if foreign_rows then -- any of them may sort before the window, which is widened to allow for that
    local widening = math.min(part.skip, #foreign_rows)
    part.skip, take = part.skip - widening, take + widening
    for _, doc in ipairs(foreign_rows) do
      page.docs[#page.docs + 1] = doc
    end
  end
  while i < #part.spans and work_left > 0 and not plain_range do
    local low, high = part.spans[i], part.spans[i + 1]
    local members, skipped, sorted
    if exact then
      members, skipped, sorted = window_members(shard, key, low, high, part, take)
    end
    local docs = members and fetch_member_rows(shard, members)
    if docs then
      local all, held = page.docs, #page.docs
      for n = 1, #docs do
        all[held + n] = docs[n]
      end
      -- The page is in order only if it has just one span (two bounds), and no rows from elsewhere.
      shard.reply.skipped_rows, shard.reply.is_sorted = skipped, sorted and #part.spans == 2 and not foreign_rows
    else
      local start, stop = '[' .. low, '(' .. high
      plain_range = { op = 'range', index = part.index, reverse = part.reverse, start = start, stop = stop }
      if part.reverse then
        plain_range.start, plain_range.stop = stop, start
      end
    end
    i = i + 2
  end
  part.from = i
  return i > #part.spans, plain_range
end
