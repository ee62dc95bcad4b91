-- Intersects and unites sorted-set indexes on their primary keys, before any row is fetched.
-- A "key set" is {index, spans}, with the two ends of each span in turn; or {all} or {any}, with a list of key sets.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`. A
-- member of a sorted-set index is a token (a value, spelt so that it sorts), NUL and a primary key. A span is the
-- members from a low bound up to, but without, a high one.
--
-- A key set is "plain" if it has an `index`, the name of one sorted set. `all` is an intersection and `any` a union. To
-- probe is to ask whether given keys are in a set, without listing it. A plain set `is_of_items` if its index is a
-- list's. Each span is then one item, and a row may be in several.
--
-- Expects in scope, or includes:
--   lib/common.lua: call
--   lookups/members.lua: primary_keys_of
-- lib/shard.lua describes the fields of a `shard`.
--#include lookups/members

local MOST_KEYS = 25000 -- that one script may list and test, which costs about what a page of rows does
local KEYS_PER_COMMAND = 1000
local MOST_PROBED_VALUES = 4 -- for more, listing their keys is quicker than asking for each key under each
local KEYS_WORTH_A_ROW = 10 -- listing this many keys costs less than fetching one row needlessly

-- Returns the most rows that a key set can have. It notes that as the `size` of the set and of each set inside it, and
-- sorts the members of each `all` with the smallest first. The functions below rely on both.
local function most_rows_in(shard, set)
  if not set.size then
    local size = set.all and math.huge or 0
    for i = 1, set.index and #set.spans or 0, 2 do
      size = size + call('ZLEXCOUNT', shard.prefix .. set.index, '[' .. set.spans[i], '(' .. set.spans[i + 1])
    end
    for _, member in ipairs(set.all or set.any or {}) do
      size = set.all and math.min(size, most_rows_in(shard, member)) or size + most_rows_in(shard, member)
    end
    table.sort(set.all or {}, function(a, b)
      return a.size < b.size
    end)
    set.size = size
  end
  return set.size
end

-- Appends to `found` the plain key sets that between them have every row of this one, and returns the list.
-- They may have other rows too. Callers read them where this set is too large to combine, or confirm their rows exist.
local function covering_sets(set, found)
  found[#found + 1] = set.index and set or nil
  for _, member in ipairs(set.any or { set.all and set.all[1] }) do -- an intersection lies within its smallest member
    covering_sets(member, found)
  end
  return found
end

-- Tells whether each span of a plain key set is one whole value, so that a row's member follows from its key.
local function can_be_probed(set)
  for i = 1, #set.spans, 2 do
    local low = set.spans[i]
    local is_one_value = low:byte(-1) == 0 and set.spans[i + 1] == low:sub(1, -2) .. '\1' -- token\0 up to token\1
    if not is_one_value then
      return false
    end
  end
  return #set.spans <= 2 * MOST_PROBED_VALUES
end

-- Calls `take` with the primary keys in a plain key set, some at a time.
local function list_keys(shard, set, take)
  for i = 1, #set.spans, 2 do
    local start, stop = '[' .. set.spans[i], '(' .. set.spans[i + 1]
    while start do
      local members = call('ZRANGEBYLEX', shard.prefix .. set.index, start, stop, 'LIMIT', 0, KEYS_PER_COMMAND)
      take(primary_keys_of(members))
      start = members[KEYS_PER_COMMAND] and '(' .. members[KEYS_PER_COMMAND]
    end
  end
end

-- Sets `has[key]` for each of the keys that is in a plain key set which can be probed.
local function probe_keys(shard, set, keys, has)
  for i = 1, #set.spans, 2 do
    for first = 0, #keys - 1, KEYS_PER_COMMAND do
      local members = {}
      for n = 1, math.min(KEYS_PER_COMMAND, #keys - first) do
        members[n] = set.spans[i] .. keys[first + n]
      end
      local scores = call('ZMSCORE', shard.prefix .. set.index, unpack(members))
      for n = 1, #members do
        has[keys[first + n]] = scores[n] and true or has[keys[first + n]]
      end
    end
  end
end

-- Returns those of the keys that are in a key set. `effort` is {keys_left, is_exact}. A set that is too large to be
-- worth testing lets every key pass, and ends `is_exact`.
local function keys_also_in(shard, set, keys, effort)
  if set.all or #keys == 0 then
    for _, member in ipairs(set.all or {}) do
      keys = keys_also_in(shard, member, keys, effort)
    end
    return keys
  end
  local has, kept = {}, {}
  local function note(found)
    for i = 1, #found do
      has[found[i]] = true
    end
  end
  -- Probing asks for each key under each of the set's values, and listing goes through the set. Take the cheaper.
  local probes = set.index and can_be_probed(set) and #keys * #set.spans / 2 or math.huge
  if set.any then
    for _, member in ipairs(set.any) do
      note(keys_also_in(shard, member, keys, effort))
    end
  elseif probes < math.min(set.size, effort.keys_left) then
    probe_keys(shard, set, keys, has)
    effort.keys_left = effort.keys_left - probes
  elseif set.size <= math.min(effort.keys_left, KEYS_WORTH_A_ROW * #keys) then
    list_keys(shard, set, note)
    effort.keys_left = effort.keys_left - set.size
  else
    effort.is_exact = false
    return keys
  end
  for i = 1, #keys do
    kept[#kept + 1] = has[keys[i]] and keys[i] or nil
  end
  return kept
end

-- Returns the keys in a key set, each once.
-- `effort.keys_left` is how many more keys may be listed or probed. If `effort.is_exact` ends up false, some of the
-- keys returned may not be in the set.
local function keys_in(shard, set, effort)
  if set.all then
    return keys_also_in(shard, { all = { unpack(set.all, 2) } }, keys_in(shard, set.all[1], effort), effort)
  end
  local keys, seen = {}, {}
  local function add(found)
    for i = 1, #found do
      if not seen[found[i]] then
        keys[#keys + 1], seen[found[i]] = found[i], true
      end
    end
  end
  for _, member in ipairs(set.any or {}) do
    add(keys_in(shard, member, effort))
  end
  if set.index then
    list_keys(shard, set, add)
  end
  return keys
end

-- Returns the keys in a key set, whether they are those and no more, and how many keys it went through.
-- The keys are nil if they are too many for one script.
local function combine_keys(shard, set)
  local effort = { keys_left = MOST_KEYS - most_rows_in(shard, set), is_exact = true }
  if effort.keys_left < 0 then
    return nil
  end
  local keys = keys_in(shard, set, effort)
  return keys, effort.is_exact, MOST_KEYS - effort.keys_left
end

-- Tells whether a key set is plain and has no row twice, so that its size is its number of rows.
local function has_rows_once(set)
  return set.index and not (set.is_of_items and #set.spans > 2)
end

-- Returns the number of keys in a key set, or nil if too many would have to be gone through.
-- The largest member of a union need not be listed: it is counted, and then the keys of the others that it lacks.
local function count_keys(shard, set)
  most_rows_in(shard, set)
  if has_rows_once(set) then
    return set.size
  end
  local largest, others = nil, {}
  if set.any and set.size > MOST_KEYS then
    for _, member in ipairs(set.any) do
      if has_rows_once(member) and (not largest or member.size > largest.size) then
        largest = member
      end
    end
  end
  if not largest then
    local keys, is_exact = combine_keys(shard, set)
    return is_exact and #keys or nil
  end
  for _, member in ipairs(set.any) do
    others[#others + 1] = member ~= largest and member or nil
  end
  local keys, is_exact, handled = combine_keys(shard, { any = others })
  if not is_exact then
    return nil
  end
  local effort = { keys_left = MOST_KEYS - handled, is_exact = true }
  local shared = keys_also_in(shard, largest, keys, effort)
  return effort.is_exact and largest.size + #keys - #shared or nil
end

-- Returns about how many rows a key set has, in a table of `rows` rows, taking its members to be independent.
local function expected_rows_in(shard, set, rows)
  local expected = set.index and most_rows_in(shard, set) or set.all and rows or 0
  for _, member in ipairs(set.all or set.any or {}) do
    local own = expected_rows_in(shard, member, rows)
    local in_both = expected * own / rows
    expected = set.all and in_both or expected + own - in_both
  end
  return expected
end
