-- One page of a query: a lookup, then the joins that follow from its rows, within a budget of work.
--
-- ARGV[1], JSON: a ReadRequest. Returns a ReadReply, or {status, key, detail}.
--#include read/reading
--#include read/log
--#record ReadReply
--#record ShardState
--#record Page
--#constants ESCAPED

local FEW = 64 -- a join that a filter may make needless is run only for this many rows

local request = cjson.decode(ARGV[1])
local shards = request.shards

local function choose(programs)
  local best, smallest = 1, math.huge
  for number, program in ipairs(programs) do
    local shard = shards[program.shard]
    local total = math.max(table_size(shard), 1)
    -- Reading in order until `wanted` rows pass a filter beats that filter's own index above this share.
    local share = program.wanted and math.sqrt(program.wanted / total) or lookup_size(shard, program.parts) / total
    if share < smallest then
      best, smallest = number, share
    end
  end
  return best
end

local function may_be_escaped(key)
  for i = 1, #ESCAPED do
    if key:find(ESCAPED[i], 1, true) == 1 then
      return true
    end
  end
  return false
end

-- The distinct values of a field that can be used as they are. The client looks up any others, and drops rows that it
-- has no use for. So the first member of that name will do, even an embedded model's, and no row need be decoded.
local function keys_in(page, join)
  local name, text, find, match = cjson.encode(join.field) .. ':', join.part.text, string.find, string.match
  local keys, seen = {}, {}
  for i = 1, #page do
    local _, at = find(page[i], name, 1, true)
    local value = at and match(page[i], text and '^"([^"\\]*)"' or '^%d+', at + 1)
    if value and not seen[value] then
      seen[value] = true
      if text and not may_be_escaped(value) or not text and #value <= 15 then
        keys[#keys + 1] = value
      end
    end
  end
  work = work - #page / 2
  return keys
end

local function run(program)
  local shard = shards[program.shard]
  local docs, rest = look(shard, program.parts, program.most)
  local found = { docs }
  local root = { docs = docs, rest = #rest > 0 and cjson.encode(rest), skipped = shard.skipped }
  local pages = { Page(root) }
  for number, join in ipairs(program.joins) do
    local source = found[join.source]
    local keys = work > 0 and not join.off and (join.eager or #source <= FEW) and keys_in(source, join) or {}
    join.part.keys = keys
    docs, rest = look(shards[join.shard], #keys > 0 and { join.part } or {}, math.huge)
    found[number + 1] = docs
    pages[number + 1] = Page({
      docs = docs,
      rest = #rest > 0 and cjson.encode(rest),
      keys = #keys > 0 and cjson.encode(keys),
    })
  end
  return pages
end

-- Notes what has been logged since the reader last heard, and at most how many rows have changed since its instant.
local function follow_log(shard)
  shard.reached, shard.logged = catch_up(shard)
  local ends, at = 1, shard.logged:find('\0', 1, true)
  while at and ends < 1000 do
    ends, at = ends + 1, shard.logged:find('\0', at + 1, true)
  end
  shard.changes = (at or shard.reached ~= shard.position) and math.huge or shard.changes + math.floor(ends / 2)
end

return answer(function()
  if request.check_eviction then
    check_eviction_policy()
  end
  for _, shard in ipairs(shards) do
    open(shard)
    if shard.since then
      follow_log(shard)
    else
      has_expired_rows(shard)
    end
  end
  local chosen = #request.programs > 1 and choose(request.programs) or 1
  budget, work, listed = request.budget, request.budget, math.min(listed, 2 * request.budget)
  local pages = request.programs[chosen] and run(request.programs[chosen]) or {}
  local summary = request.summary and ranks().summarize(shards[request.summary.shard], request.summary)
  local states = {}
  for number, shard in ipairs(shards) do
    states[number] = ShardState({
      position = shard.position,
      reached = shard.reached or shard.position,
      changes = shard.logged or '',
      due = shard.due,
      wasted = shard.wasted,
      fallback_rows_read = shard.fallback_rows_read,
      size = shard.indexed,
      health = health_of(shard),
    })
  end
  return ReadReply({
    status = 'ok',
    chosen = chosen,
    clock = clock,
    work = request.budget - work,
    shards = states,
    pages = pages,
    summary = summary,
  })
end)
