-- Tests exists() and its negation on primary keys, so that the rows which fail are never fetched.
--
-- A sieve is {links, negated}. A link is a table inside the exists(): {shard, part, field, by, tests, any}. Its rows
-- are found by putting keys in `part`, and have that key in `field`. The keys of the first link are the primary keys
-- being sifted, and those of each later one are the values of `by` in the rows of the link before. A test is {field,
-- operator, values}. With `any`, one row for each key settles it.
--
-- A verdict is true, false, or nil where the script cannot be sure. Such a row goes to the client, which decides.
--
-- A lookup is a list of parts, each a way to find some rows. `run_lookup` returns the documents that it finds, and the
-- parts that it could not finish. `work_left` is the script's budget, in which a small row costs 1.
--
-- Expects in scope, or includes:
--   lib/common.lua: call, integer_text, may_have_evicted
--   read/page.lua: run_lookup, work_left
--   read/read.lua: is_usable_key, part_with_keys, shards
--   read/replies.lua: has_expired_rows
-- lib/shard.lua describes the fields of a `shard`.

local ROWS_PER_KEY, SPARE_ROWS = 8, 64 -- a link that has more rows than this is left to the client
local WORK_PER_KEY = 40 -- enough for those rows, or for a RediSearch query
local LARGEST_EXACT = 2 ^ 53

local OPERATORS = {
  ['=='] = function(value, wanted)
    return value == wanted
  end,
  ['!='] = function(value, wanted)
    return value ~= wanted
  end,
  ['<'] = function(value, wanted)
    return value < wanted
  end,
  ['<='] = function(value, wanted)
    return value <= wanted
  end,
  ['>'] = function(value, wanted)
    return value > wanted
  end,
  ['>='] = function(value, wanted)
    return value >= wanted
  end,
}

-- Tells whether a decoded value is of this Lua type, and is just what the client would read.
local function is_exactly(value, lua_type)
  return type(value) == lua_type and (lua_type ~= 'number' or value % 1 == 0 and math.abs(value) < LARGEST_EXACT)
end

-- Returns the verdict of one test on a field's value. It passes if any of the test's values fits.
local function verdict_of_test(value, test)
  if value == nil then -- the model may have a default for it
    return nil
  elseif test.operator == 'null' or test.operator == 'not null' then
    return (value == cjson.null) == (test.operator == 'null')
  elseif value == cjson.null then
    return false
  end
  for _, wanted in ipairs(test.values) do
    if not is_exactly(value, type(wanted)) then
      return nil
    elseif OPERATORS[test.operator](value, wanted) then
      return true
    end
  end
  return false
end

-- Returns the verdict of all the tests on a decoded row.
local function verdict_of_tests(row, tests)
  local verdict = true
  for i = 1, #tests do
    local passes = verdict_of_test(row[tests[i].field], tests[i])
    if passes == false then
      return false
    end
    verdict = verdict and passes
  end
  return verdict
end

-- Returns a decoded value as the key by which a link's part looks it up, or nil if it cannot be one.
local function key_from(value, part)
  local key = is_exactly(value, part.text and 'string' or 'number') and (part.text and value or integer_text(value))
  return key and is_usable_key(key, part.text) and key or nil
end

-- Returns the documents that a link has for these keys, and whether they are all that it has.
local function documents_for(link, keys)
  local part = part_with_keys(link.part, { unpack(keys) })
  part.one = link.any
  -- It has a budget of its own, since a batch that is cut short would have to be fetched whole.
  local own_budget, before = WORK_PER_KEY * (#keys + SPARE_ROWS), work_left
  work_left = own_budget
  local docs, rest = run_lookup(shards[link.shard], { part }, ROWS_PER_KEY * #keys + SPARE_ROWS)
  work_left = before - (own_budget - work_left) - #docs
  return docs, #rest == 0
end

-- Returns, by key, whether it has a bucket. Only a parent that has children does.
local function verdicts_from_buckets(link, keys)
  local verdicts, prefix = {}, shards[link.shard].prefix .. link.part.bucket
  for i = 1, #keys do
    verdicts[keys[i]] = call('HLEN', prefix .. keys[i]) > 0
  end
  work_left = work_left - #keys
  return verdicts
end

-- Returns, by key, the verdict on whether it leads through the links from this one on to rows that pass all the tests.
local function verdicts_for(links, number, keys)
  local link, following = links[number], links[number + 1]
  if link.any and link.part.bucket and not may_have_evicted then
    return verdicts_from_buckets(link, keys)
  end
  local docs, is_complete = documents_for(link, keys)
  local verdicts, is_open = {}, {} -- a key is open if one of its rows has no verdict
  local onward_keys, keys_leading_to = {}, {}
  for i = 1, #docs do
    local is_json, row = pcall(cjson.decode, docs[i])
    local key = is_json and key_from(row[link.field], link.part)
    local passes = key and verdict_of_tests(row, link.tests)
    local onward = passes and following and key_from(row[following.by], following.part)
    if not key then
      is_complete = false
    elseif onward then
      if not keys_leading_to[onward] then
        onward_keys[#onward_keys + 1], keys_leading_to[onward] = onward, {}
      end
      table.insert(keys_leading_to[onward], key)
    elseif passes and not following then
      verdicts[key] = true
    elseif passes == nil or passes and row[following.by] ~= cjson.null then
      is_open[key] = true
    end
  end
  local onward_verdicts = onward_keys[1] and verdicts_for(links, number + 1, onward_keys)
  for _, onward in ipairs(onward_keys) do
    for _, key in ipairs(keys_leading_to[onward]) do
      verdicts[key] = verdicts[key] or onward_verdicts[onward] or nil
      is_open[key] = is_open[key] or onward_verdicts[onward] == nil
    end
  end
  if link.any then -- the one row that an index gave for a key may not be its own
    local keys_matched = 0
    for i = 1, #keys do
      keys_matched = keys_matched + (verdicts[keys[i]] and 1 or 0)
    end
    is_complete = is_complete and keys_matched == #docs
  end
  for i = 1, is_complete and #keys or 0 do
    if not (verdicts[keys[i]] or is_open[keys[i]]) then
      verdicts[keys[i]] = false
    end
  end
  return verdicts
end

-- Tells whether every table of the sieves is as it was at the reader's instant, and lists no row that has expired.
local function are_current(sieves)
  for _, sieve in ipairs(sieves) do
    for _, link in ipairs(sieve.links) do
      local shard = shards[link.shard]
      if (shard.cache.changed_rows or 0) > 0 or has_expired_rows(shard) then
        return false
      end
    end
  end
  return true
end

-- Returns the `sifting` for a page of the program's rows (see read/page.lua), or nil if the sieves cannot be used now.
-- It counts the keys that were `tested` and `kept`, and lists in `passed` those that are sure to pass every sieve.
local function new_sifting(program)
  if not are_current(program.sieves) then
    return nil
  end
  local shard, is_text = shards[program.shard], program.sieves[1].links[1].part.text
  local sifting = { tested = 0, kept = 0, passed = {}, most_tested = program.most_sifted or math.huge }

  -- Returns those of names[first..last] that may pass. They are primary keys, or with `named` Redis keys.
  function sifting.sift(names, first, last, named)
    local keys, name_of, kept, is_doubtful = {}, {}, {}, {}
    for i = first, last do
      local key = named and names[i]:sub(#shard.row_prefix + 1, -#shard.row_suffix - 1) or names[i]
      if is_usable_key(key, is_text) then
        keys[#keys + 1], name_of[key] = key, names[i]
      else
        kept[#kept + 1] = names[i]
      end
    end
    for _, sieve in ipairs(program.sieves) do
      local verdicts, left, failing = keys[1] and verdicts_for(sieve.links, 1, keys), {}, sieve.negated
      for i = 1, #keys do
        local key = keys[i]
        if verdicts[key] ~= failing then
          left[#left + 1], is_doubtful[key] = key, is_doubtful[key] or verdicts[key] == nil
        end
      end
      keys = left
    end
    for _, key in ipairs(keys) do
      kept[#kept + 1] = name_of[key]
      sifting.passed[#sifting.passed + 1] = not is_doubtful[key] and key or nil
    end
    sifting.tested, sifting.kept = sifting.tested + last - first + 1, sifting.kept + #kept
    return kept
  end

  return sifting
end
