-- Reads several ranges of one sorted set side by side. It defines the ops `merge` and `seek`; read/page.lua says what a
-- step and an estimate take and return.
-- Both take a part with {index, reverse, starts, stops}, whose bounds are as ZRANGEBYLEX takes them. A start moves on
-- as its range is read, and is empty once the range has no more.
-- A part is one piece of a lookup. A step reads a little of it, notes in it how far it has come, and returns true if it
-- is finished. An unfinished part goes back to the client, which sends it again for the next page.
-- Steps charge what they do to `work_left`, the script's budget, in which a small row costs 1.
--
-- A merge keeps a cursor for each range: {range, members, at, order_starts}. These are the range's number, the members
-- fetched from it, the place of the next one to read, and the byte of a member at which the fields to sort by begin.
--
-- Expects in scope, or includes:
--   lookups/members.lua: primary_keys_of
--   lookups/rows.lua: ROWS_PER_COMMAND
--   lookups/sorted_sets.lua: members_between
--   read/page.lua: estimate_rows, fetch_into_page, rows_to_fetch, run_step, work_left
-- lib/shard.lua describes the fields of a `shard`.
--#include lookups/sorted_sets
--#constants SEPARATOR

local MOST_SOUGHT = 2000 -- members that one step of a seek takes from a range
local LONG_PAGE = 1000 -- rows; a merge that is asked for this many may go on for a long time

-- Returns six bytes of a text, from this place on, as a number that sorts as they do.
local function six_bytes(text, place)
  local a, b, c, d, e, f = text:byte(place, place + 5)
  return (((((a or 0) * 256 + (b or 0)) * 256 + (c or 0)) * 256 + (d or 0)) * 256 + (e or 0)) * 256 + (f or 0)
end

-- Notes in a cursor the first twelve bytes of its member's fields to sort by, as the numbers `high` and `low`. They
-- settle most comparisons.
local function note_first_bytes(cursor)
  local member = cursor.members[cursor.at]
  cursor.high, cursor.low = six_bytes(member, cursor.order_starts), six_bytes(member, cursor.order_starts + 6)
end

-- Tells whether one cursor's member sorts before another's, leaving out the fields that their ranges hold fixed.
-- Bytes are compared one by one, since Lua's `<` on text follows the server's locale.
local function sorts_before(a, b)
  if a.high ~= b.high then
    return a.high < b.high
  elseif a.low ~= b.low then
    return a.low < b.low
  end
  local first, second, byte = a.members[a.at], b.members[b.at], string.byte
  for offset = 0, #first - a.order_starts + 1 do
    local x, y = byte(first, a.order_starts + offset) or -1, byte(second, b.order_starts + offset) or -1
    if x ~= y then
      return x < y
    end
  end
  return false
end

-- Moves the cursor at this place of a binary heap down, until none below it is to be read sooner.
-- `sorts_before(a, b) ~= reverse` says that a is read before b, in either direction.
local function sift_down(heap, place, reverse)
  while 2 * place <= #heap do
    local child = 2 * place
    if heap[child + 1] and sorts_before(heap[child + 1], heap[child]) ~= reverse then
      child = child + 1
    end
    if sorts_before(heap[child], heap[place]) == reverse then
      return
    end
    heap[place], heap[child], place = heap[child], heap[place], child
  end
end

-- Gives a cursor the next members of its range, from the bound `start` on.
local function refill(key, part, cursor, start, count)
  cursor.members, cursor.at = members_between(key, start, part.stops[cursor.range], part.reverse, count), 1
  work_left = work_left - 1 - #cursor.members / 4
end

-- Returns a heap with a cursor for each range that has members left.
local function open_cursors(key, part, page)
  local heap = {}
  for range, start in ipairs(part.starts) do
    local cursor = { range = range, order_starts = 1 }
    if start ~= '' then
      refill(key, part, cursor, start, 2)
    end
    if cursor.members and cursor.members[1] then
      for _ = 1, part.depth do
        cursor.order_starts = cursor.members[1]:find(SEPARATOR, cursor.order_starts, true) + #SEPARATOR
      end
      if page.most >= LONG_PAGE then -- so that a slow reader does not chase a writer for ever
        part.stops[range] = '[' .. members_between(key, part.stops[range], start, not part.reverse, 1)[1]
      end
      note_first_bytes(cursor)
      heap[#heap + 1] = cursor
    else
      part.starts[range] = ''
    end
  end
  for place = math.floor(#heap / 2), 1, -1 do
    sift_down(heap, place, part.reverse)
  end
  return heap
end

local heaps = {} -- by part, for as long as the script runs

-- Reads the next rows of all the ranges, in the order of what follows the first `depth` fields of their members.
-- It leaves the next member in `start`, from which the client can tell whether it needs more. As in the op `range`, the
-- flag `fixed` tells the client that `start` is now such a member, and not a bound that the client sent.
function run_step.merge(shard, part, page)
  local key, members = shard.prefix .. part.index, {}
  heaps[part] = heaps[part] or open_cursors(key, part, page)
  local heap, count = heaps[part], math.min(rows_to_fetch(shard, page), ROWS_PER_COMMAND)
  while heap[1] and #members < count do
    local cursor = heap[1]
    local member = cursor.members[cursor.at]
    members[#members + 1], cursor.at = member, cursor.at + 1
    if cursor.at > #cursor.members then
      refill(key, part, cursor, '(' .. member, math.min(4 * #cursor.members, ROWS_PER_COMMAND))
    end
    local following = cursor.members[cursor.at]
    part.starts[cursor.range] = following and '[' .. following or ''
    if following then
      note_first_bytes(cursor)
    else
      heap[1] = heap[#heap]
      heap[#heap] = nil
    end
    sift_down(heap, 1, part.reverse)
  end
  work_left = work_left - #members
  fetch_into_page(shard, page, primary_keys_of(members), 1, #members)
  part.start, part.fixed = heap[1] and '[' .. heap[1].members[heap[1].at], true
  return not heap[1]
end

-- Returns the number of members that are left in the ranges.
function estimate_rows.merge(shard, part)
  local total = 0
  for range, start in ipairs(part.starts) do
    local rest = { index = part.index, start = start, stop = part.stops[range], reverse = part.reverse }
    total = total + (start == '' and 0 or estimate_rows.range(shard, rest))
  end
  return total
end

-- Reads the next `take` rows of each range. If any range then has more, it ends the page and goes back marked `paused`,
-- for the client to say which of them it wants more of. `from` is the number of the range to go on with.
-- The rows are not fetched here: the second result is a `get` part with their keys, which the caller runs next.
function run_step.seek(shard, part, page)
  local key, range, members = shard.prefix .. part.index, part.from or 1, {}
  if range > #part.starts then
    part.paused, work_left = true, 0
    return false
  end
  local room = math.min(rows_to_fetch(shard, page), MOST_SOUGHT)
  local take = math.min(part.take, MOST_SOUGHT)
  while range <= #part.starts and #members < room do
    local found = members_between(key, part.starts[range], part.stops[range], part.reverse, take + 1)
    for i = 1, math.min(#found, take) do
      members[#members + 1] = found[i]
    end
    part.starts[range] = found[take + 1] and '[' .. found[take + 1] or ''
    part.has_more = part.has_more or #found > take
    range, work_left = range + 1, work_left - 2 - #found / 2
  end
  part.from = range
  local get_part = members[1] and { op = 'get', keys = primary_keys_of(members) }
  return range > #part.starts and not part.has_more, get_part
end

estimate_rows.seek = estimate_rows.merge
