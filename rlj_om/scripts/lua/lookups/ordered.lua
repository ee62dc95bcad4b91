-- Lookups in a sorted-set index, whose members are a token, NUL and a primary key.
--#include read/page

local function between(key, from, to, reverse, count)
  return call(reverse and 'ZREVRANGEBYLEX' or 'ZRANGEBYLEX', key, from, to, 'LIMIT', 0, count)
end

-- The keys that the index also lists under every one of the tokens.
local function also_under(key, tokens, keys)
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
    keys, work = kept, work - #members / 2
  end
  return keys
end

-- {index, start, stop, reverse, also}: the rows between two bounds, in order.
function step.range(shard, part, page)
  local key, count = shard.prefix .. part.index, math.min(room(shard, page), CHUNK)
  local members = between(key, part.start, part.stop, part.reverse, count + 1)
  local following = members[count + 1] -- from it the client can tell whether it needs the next page
  members[count + 1] = nil
  work = work - 1 - #members / 2
  local keys = also_under(key, part.also or {}, keys_of(members))
  if #keys > 0 then
    collect(shard, page, fetch(shard, keys, 1, #keys))
  end
  if not following then
    return true
  end
  if not part.fixed then -- so that a slow reader does not chase a writer for ever
    part.stop, part.fixed = '[' .. between(key, part.stop, part.start, not part.reverse, 1)[1], true
  end
  part.start = '[' .. following
  return false
end

function size.range(shard, part)
  local low, high = part.start, part.stop
  if part.reverse then
    low, high = high, low
  end
  return call('ZLEXCOUNT', shard.prefix .. part.index, low, high)
end

-- The token of a key that a prefetch found: text without control characters, or a whole number.
local function token_of(part, i)
  if part.tokens then
    return part.tokens[i]
  end
  local key = part.keys[i]
  if part.text then
    return 's' .. key
  end
  --#include write/number_token
  return number_token(key)
end

local function equal_to(part, i)
  local token = token_of(part, i)
  local last = part.lasts and part.lasts[i] or token
  return { op = 'range', index = part.index, start = '[' .. token, stop = '(' .. last .. '\1' }
end

-- {index, tokens or keys, lasts, one, onward}: the rows with any of these values, or from each up to its
-- token in `lasts`. With `one`, at most one for each; with `onward`, the first row at or after each.
function step.equal(shard, part, page)
  local key, count, found, seen = shard.prefix .. part.index, #(part.tokens or part.keys), {}, {}
  local i, most, crowded = part.from or 1, math.min(room(shard, page), CHUNK), nil
  while i <= count and #found < most and work > 0 and not crowded do
    local range = equal_to(part, i)
    local members = between(key, range.start, part.onward and '+' or range.stop, false, part.one and 1 or 32)
    for _, member in ipairs(members) do
      if not seen[member] then
        found[#found + 1], seen[member] = member, true
      end
    end
    if #members == 32 then
      range.start = '(' .. members[32]
      crowded = range
    end
    i, work = i + 1, work - 2
  end
  if #found > 0 then
    collect(shard, page, fetch(shard, keys_of(found), 1, #found))
  end
  part.from = i
  return i > count, crowded
end

function size.equal(shard, part)
  local total = 0
  for i = 1, #(part.tokens or part.keys) do
    total = total + (part.one and 1 or size.range(shard, equal_to(part, i)))
  end
  return total
end

local function rarest_first(shard, part)
  local counts = {}
  for i, token in ipairs(part.tokens) do
    counts[token] = size.range(shard, equal_to(part, i))
  end
  table.sort(part.tokens, function(a, b) return counts[a] < counts[b] end)
  work = work - #part.tokens
  return counts[part.tokens[1]]
end

-- {index, tokens}: the rows that are listed under all of the tokens. No other row is fetched.
function step.all(shard, part)
  rarest_first(shard, part)
  local range = equal_to(part, 1)
  range.also = #part.tokens > 1 and { unpack(part.tokens, 2) } or nil
  return true, range
end

size.all = rarest_first
