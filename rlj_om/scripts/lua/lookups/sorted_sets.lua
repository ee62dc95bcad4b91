-- Finds rows through a sorted-set index. A member is a token (a value, spelt so that it sorts), NUL and a primary key.
-- It defines the ops `range`, `equal` and `all`; read/page.lua says what a step and an estimate take and return.
--
-- A lookup is a list of parts, each a table whose `op` names its kind. run_step[op] does a little of a part, adds rows
-- to `page.docs` (at most `page.most`) and notes its progress in the part, often as `from`. It returns whether the part
-- is finished, and perhaps another part to do first. estimate_rows[op] returns about how many rows a part names. Steps
-- subtract what they do from `work_left`, the script's budget, in which a small row costs 1.
--
-- Expects in scope, or includes:
--   lib/common.lua: call
--   lookups/members.lua: primary_keys_of
--   lookups/rows.lua: ROWS_PER_COMMAND
--   lookups/value_bounds.lua: bounds_of_value
--   read/page.lua: estimate_rows, fetch_into_page, rows_to_fetch, run_step, work_left
-- lib/shard.lua describes the fields of a `shard`.
--#include read/page
--#include lookups/value_bounds

-- Returns up to `count` members between two bounds, which are as ZRANGEBYLEX takes them.
local function members_between(key, from, to, reverse, count)
  return call(reverse and 'ZREVRANGEBYLEX' or 'ZRANGEBYLEX', key, from, to, 'LIMIT', 0, count)
end

-- Returns those of the primary keys that the index also lists under every one of the tokens.
local function keys_also_under(key, tokens, keys)
  for _, token in ipairs(tokens) do
    if #keys == 0 then
      break
    end
    local members, kept = {}, {}
    for i = 1, #keys do
      members[i] = token .. '\0' .. keys[i]
    end
    for i, score in ipairs(call('ZMSCORE', key, unpack(members))) do
      kept[#kept + 1] = score and keys[i] or nil
    end
    keys, work_left = kept, work_left - #members / 2
  end
  return keys
end

-- Reads the next rows of a part {index, start, stop, reverse, also}: those between two bounds, in order.
-- With `also`, a row must be listed under those tokens too. An unfinished part has the next member in `start`, the last
-- in `stop`, and the flag `fixed` to tell the client that those are now real members.
function run_step.range(shard, part, page)
  local key, count = shard.prefix .. part.index, math.min(rows_to_fetch(shard, page), ROWS_PER_COMMAND)
  local members = members_between(key, part.start, part.stop, part.reverse, count + 1)
  local following = members[count + 1] -- from it the client can tell whether it needs the next page
  members[count + 1] = nil
  work_left = work_left - 1 - #members / 2
  local keys = keys_also_under(key, part.also or {}, primary_keys_of(members))
  fetch_into_page(shard, page, keys, 1, #keys)
  if not following then
    return true
  end
  if not part.fixed then -- so that a slow reader does not chase a writer for ever
    part.stop, part.fixed = '[' .. members_between(key, part.stop, part.start, not part.reverse, 1)[1], true
  end
  part.start = '[' .. following
  return false
end

-- Returns the number of members in the range.
function estimate_rows.range(shard, part)
  local low, high = part.start, part.stop
  if part.reverse then
    low, high = high, low
  end
  return call('ZLEXCOUNT', shard.prefix .. part.index, low, high)
end

-- Returns the `range` part for a part's i-th value.
local function range_for_value(part, i)
  local start, stop = bounds_of_value(part, i)
  return { op = 'range', index = part.index, start = start, stop = stop }
end

-- Reads the next rows of a part {index, tokens or keys, lasts, one, onward}: those with any of these values, or from
-- each up to its token in `lasts`. `keys` are values that are not yet spelt as tokens. With `one`, it reads at most one
-- row for each; with `onward` too, the first at or after each.
-- It takes up to 32 rows of a value. The rest of one that has more is returned as a range, to do next.
function run_step.equal(shard, part, page)
  local key, count, found, seen = shard.prefix .. part.index, #(part.tokens or part.keys), {}, {}
  local i, most, rest_of_value = part.from or 1, math.min(rows_to_fetch(shard, page), ROWS_PER_COMMAND), nil
  while i <= count and #found < most and work_left > 0 and not rest_of_value do
    local start, stop = bounds_of_value(part, i)
    local members = members_between(key, start, part.onward and '+' or stop, false, part.one and 1 or 32)
    for n = 1, #members do
      local member = members[n]
      if not seen[member] then
        found[#found + 1], seen[member] = member, true
      end
    end
    if #members == 32 then
      rest_of_value = { op = 'range', index = part.index, start = '(' .. members[32], stop = stop }
    end
    i, work_left = i + 1, work_left - 2
  end
  fetch_into_page(shard, page, primary_keys_of(found), 1, #found)
  part.from = i
  return i > count, rest_of_value
end

-- Returns the number of members that have any of the part's values.
function estimate_rows.equal(shard, part)
  local total = 0
  for i = part.from or 1, #(part.tokens or part.keys) do
    total = total + (part.one and 1 or estimate_rows.range(shard, range_for_value(part, i)))
  end
  return total
end

-- Sorts the part's tokens by how many rows have them, and returns the number for the rarest.
local function rarest_first(shard, part)
  local counts = {}
  for i, token in ipairs(part.tokens) do
    counts[token] = estimate_rows.range(shard, range_for_value(part, i))
  end
  table.sort(part.tokens, function(a, b)
    return counts[a] < counts[b]
  end)
  work_left = work_left - #part.tokens
  return counts[part.tokens[1]]
end

-- Turns a part {index, tokens} into a range of the rows that are listed under all of the tokens.
function run_step.all(shard, part)
  rarest_first(shard, part)
  local range = range_for_value(part, 1)
  range.also = #part.tokens > 1 and { unpack(part.tokens, 2) } or nil
  return true, range
end

estimate_rows.all = rarest_first

-- Gives each of the ops a stand-in, which calls `define` to put the real step and estimate in its place.
local function define_at_first_use(ops, define)
  for _, op in ipairs(ops) do
    for _, functions in ipairs({ run_step, estimate_rows }) do
      functions[op] = function(...)
        define()
        return functions[op](...)
      end
    end
  end
end

define_at_first_use({ 'merge', 'seek' }, function()
  --#include lookups/several_ranges
end)
define_at_first_use({ 'ties', 'if_empty' }, function()
  --#include lookups/ties
end)
define_at_first_use({ 'combined' }, function()
  --#include lookups/combined
end)
