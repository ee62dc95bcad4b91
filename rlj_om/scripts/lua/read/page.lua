-- Collecting rows into a page, within the script's budget of work.
--#include lookups/rows
--#include lookups/members

local SAMPLE = 32 -- rows for the first command, before it is known how large they are
local work = 0 -- what is left of the budget; a small row in a hash costs 1
local listed = 10000 -- the most rows that one RediSearch query may name; hosts cap it there

-- How many more rows the page can take.
local function room(shard, page)
  local rows = shard.row_cost and work / shard.row_cost or math.min(SAMPLE, work)
  return math.max(1, math.min(page.most - #page.docs, math.floor(rows), shard.at_once or rows))
end

local function collect(shard, page, docs)
  local all, count, bytes = page.docs, #page.docs, 0
  for i = 1, #docs do
    local doc = docs[i]
    if doc then
      count = count + 1
      all[count] = doc
      bytes = bytes + #doc
    end
  end
  local spent = (#docs + bytes / 400) * (shard.head and 2.5 or 1)
  work, shard.row_cost = work - spent, bytes > 0 and spent / #docs or shard.row_cost
end

-- A lookup is a list of parts, each with an `op`. step(shard, part, page) does a little of the part
-- and returns true when that finishes it; a second result is a part to do next, before going on.
-- size(shard, part) estimates how many rows it names.
local step, size = {}, {}
local define -- define(shard, op) adds an op to them; see lookups.lua

-- {keys, named}: rows by primary key.
function step.get(shard, part, page)
  local first = part.from or 1
  local last = math.min(#part.keys, first + math.min(room(shard, page), CHUNK) - 1)
  collect(shard, page, fetch(shard, part.keys, first, last, part.named))
  part.from = last + 1
  return last == #part.keys
end

function size.get(_, part)
  return #part.keys
end

-- Works through `parts` until they or the budget run out. Returns the page, and the parts left.
local function look(shard, parts, most)
  local page = { docs = {}, most = most }
  while #parts > 0 and work > 0 and #page.docs < page.most do
    local part = parts[1]
    if not step[part.op] then
      define(shard, part.op)
    end
    local finished, inner = step[part.op](shard, part, page)
    if finished then
      table.remove(parts, 1)
    end
    if inner then
      table.insert(parts, 1, inner)
    end
  end
  return page.docs, parts
end
