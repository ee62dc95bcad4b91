-- Tests exists() and its negation on primary keys, so that the rows which fail are never fetched.
--
-- A sieve is {links, negated}. A link is a table inside the exists(): {shard, part, field, by, tests, any}. Its rows
-- are found by putting keys in `part`, and have that key in `field`. The keys of the first link are the primary keys
-- being sifted, and those of each later one are the values of `by` in the rows of the link before. A test is {field,
-- operator, values}. With `any`, one row for each key settles it. A link that `doubts_expiring_fields` gives no verdict
-- on a row with a field that will expire, whose document has FIELD_EXPIRES_MARK.
--
-- A date is stored as its midnight in Unix seconds, or as text such as 2020-02-01. A test of one has `values` for the
-- first form, and `date_digits` such as 20200201 for the second.
--
-- The keys in a link's `part` are texts if it has `text`, and otherwise whole numbers. Its rows may be in a hash for
-- each key (a "bucket", whose name is `bucket` and the key), in the sorted set `index`, or found by RediSearch. In the
-- last case `in_set` may name a sorted set that has the rows which this library wrote. `passing_in_set` names a
-- sorted set in which each key's rows that pass the tests lie side by side, so that none of them need be decoded.
--
-- A verdict is true, false, or nil where the script cannot be sure. Such a row goes to the client, which decides.
--
-- A lookup is a list of parts, each a way to find some rows. `run_lookup` returns the documents that it finds, and the
-- parts that it could not finish. `work_left` is the script's budget, in which a small row costs 1.
--
-- `may_have_evicted` is set if the server hides its eviction policy. A key that is missing may then have been evicted.
--
-- A transaction must be able to check its sieves when it commits, so its program `lists_verdicts`. Its
-- `keys_not_to_sift` are those whose verdicts its own writes may change, which the server has not yet seen.
--
-- Expects in scope, or includes:
--   lib/common.lua: call, integer_text, may_have_evicted
--   lookups/definitions.lua: search_functions
--   lookups/members.lua: primary_keys_of
--   lookups/rows.lua: ROWS_PER_COMMAND, redis_keys_of
--   lookups/usable_keys.lua: MOST_DIGITS, is_usable_key, key_in_name, part_with_keys
--   lookups/value_bounds.lua: bounds_of_value
--   read/page.lua: run_lookup, work_left
--   read/read.lua: shards
--   read/replies.lua: has_expired_rows
-- lib/shard.lua describes the fields of a `shard`.
--#include lookups/usable_keys
--#constants PASSES FAILS UNSURE FIELD_EXPIRES_MARK

local ROWS_PER_KEY, SPARE_ROWS = 8, 64 -- a link that has more rows than this is left to the client
local WORK_PER_KEY = 40 -- enough for those rows, or for a RediSearch query
local LARGEST_EXACT = 2 ^ 53
local SECONDS_IN_A_DAY = 86400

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

-- Returns a stored date as a number, with the test's constants in the same form. Any other spelling gives nil.
local function comparable_date(value, test)
  if type(value) == 'string' then
    local year, month, day = value:match('^(%d%d%d%d)%-(%d%d)%-(%d%d)$')
    return year and tonumber(year .. month .. day), test.date_digits
  end
  local is_midnight = type(value) == 'number' and value % SECONDS_IN_A_DAY == 0
  return is_midnight and value or nil, test.values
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
  local constants = test.values
  if test.date_digits then
    value, constants = comparable_date(value, test)
  end
  for _, wanted in ipairs(constants) do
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
  part.one = link.any -- with `one`, a part reads at most one row for each key
  -- It has a budget of its own, since a batch that is cut short would have to be fetched whole.
  local own_budget, before = WORK_PER_KEY * (#keys + SPARE_ROWS), work_left
  work_left = own_budget
  local docs, rest = run_lookup(shards[link.shard], { part }, ROWS_PER_KEY * #keys + SPARE_ROWS)
  work_left = before - (own_budget - work_left) - #docs
  return docs, #rest == 0
end

-- Returns the keys that have a bucket, as a set. Only a parent that has children does.
local function keys_with_buckets(shard, part, keys)
  local found, prefix = {}, shard.prefix .. part.bucket
  for i = 1, #keys do
    found[keys[i]] = call('HLEN', prefix .. keys[i]) > 0 or nil
  end
  work_left = work_left - #keys
  return found
end

-- Returns the keys that a sorted set {index, ends} has a row for, as a set. Returns nil if the sorted set may be wrong,
-- which on `search` it is where another library has written or deleted a row, or has let one expire.
-- A member is a key, spelt so that it sorts, and then the rest of the index's fields and a row's primary key. If the
-- index has further fields, `ends` has two texts that follow the key, in the low and in the high bound of its members.
local function keys_in_sorted_set(shard, set, keys, is_text)
  --#include lookups/value_bounds
  local name, found, members = shard.prefix .. set.index, {}, {}
  if shard.search_index and not search_functions().lists_every_row(shard, name) then
    return nil
  end
  local part = { keys = keys, text = is_text, ends = set.ends }
  for i = 1, #keys do
    local start, stop = bounds_of_value(part, i)
    local member = call('ZRANGEBYLEX', name, start, stop, 'LIMIT', '0', '1')[1]
    found[keys[i]], members[#members + 1] = member and true, member
  end
  work_left = work_left - 3 * #keys
  if not shard.search_index then -- no other library writes these rows
    return found
  end
  for first = 1, #members, ROWS_PER_COMMAND do -- an expired row stays in the index, so check that each is still there
    local some = { unpack(members, first, math.min(#members, first + ROWS_PER_COMMAND - 1)) }
    if call('EXISTS', unpack(redis_keys_of(shard, primary_keys_of(some)))) < #some then
      return nil
    end
  end
  return found
end

-- Returns the keys that a link has any passing row for, as a set, or nil if only its rows can tell.
local function keys_in_index(link, keys)
  local shard, part = shards[link.shard], link.part
  if link.tests[1] then
    local set = part.passing_in_set
    return set and not may_have_evicted and keys_in_sorted_set(shard, set, keys, part.text) or nil
  elseif part.bucket and not may_have_evicted then -- an evicted bucket would look like a key with no rows
    return keys_with_buckets(shard, part, keys)
  end
  local set = part.index and part or part.in_set
  return set and keys_in_sorted_set(shard, set, keys, part.text)
end

-- Finds which keys lead through the links, from this one on, to rows that pass all the tests. Returns the set of those
-- that surely do, the set of those that may, and whether all the others surely do not.
local function keys_with_matches(links, number, keys)
  local link, following = links[number], links[number + 1]
  local matched, doubtful = not following and keys_in_index(link, keys), {}
  if matched then
    return matched, doubtful, true
  end
  local docs, is_complete = documents_for(link, keys)
  -- An "onward" key is one to look up in the following link. `keys_leading_to` maps each to this link's keys.
  local onward_keys, keys_leading_to = {}, {}
  matched = {}
  for i = 1, #docs do
    local is_json, row = pcall(cjson.decode, docs[i])
    local passes = is_json and verdict_of_tests(row, link.tests)
    if link.doubts_expiring_fields and is_json and docs[i]:find(FIELD_EXPIRES_MARK, 1, true) then
      passes = nil
    end
    local key = passes ~= false and key_from(row[link.field], link.part)
    local onward = key and passes and following and key_from(row[following.by], following.part)
    if not key then -- the row has failed, or else it is not known whose it is
      is_complete = is_complete and is_json and passes == false
    elseif onward then
      if not keys_leading_to[onward] then
        onward_keys[#onward_keys + 1], keys_leading_to[onward] = onward, {}
      end
      table.insert(keys_leading_to[onward], key)
    elseif passes and not following then
      matched[key] = true
    elseif not passes or row[following.by] ~= cjson.null then -- the verdict is nil, or the row cannot be followed
      doubtful[key] = true
    end
  end
  if onward_keys[1] then
    local matched_onward, doubtful_onward, is_complete_onward = keys_with_matches(links, number + 1, onward_keys)
    for _, onward in ipairs(onward_keys) do
      for _, key in ipairs(keys_leading_to[onward]) do
        matched[key] = matched[key] or matched_onward[onward]
        doubtful[key] = doubtful[key] or doubtful_onward[onward] or not is_complete_onward
      end
    end
  end
  if link.any then -- the one row that an index gave for a key may not be its own, and then the key may have others
    local matched_count = 0
    for i = 1, #keys do
      matched_count = matched_count + (matched[keys[i]] and 1 or 0)
    end
    is_complete = is_complete and matched_count == #docs
  end
  return matched, doubtful, is_complete
end

-- Returns those of the keys that may pass a sieve, and adds to the set `unsure` the ones that also may not.
local function keys_passing(sieve, keys, unsure)
  local matched, doubtful, is_complete = keys_with_matches(sieve.links, 1, keys)
  local kept, negated = {}, sieve.negated
  for i = 1, #keys do
    local key = keys[i]
    if matched[key] then
      kept[#kept + 1] = not negated and key or nil
    elseif doubtful[key] or not is_complete then
      kept[#kept + 1], unsure[key] = key, true
    elseif negated then
      kept[#kept + 1] = key
    end
  end
  return kept
end

-- Returns those of the keys that may pass every sieve, and the set of the ones that also may not.
local function keys_passing_all(sieves, keys)
  local unsure = {}
  for _, sieve in ipairs(sieves) do
    keys = keys[1] and keys_passing(sieve, keys, unsure) or keys
  end
  return keys, unsure
end

-- Returns a text with a letter for each key's verdict, given the two results of `keys_passing_all`.
local function spell_verdicts(keys, kept, unsure)
  local letter_of, letters = {}, {}
  for _, key in ipairs(kept) do
    letter_of[key] = unsure[key] and UNSURE or PASSES
  end
  for i, key in ipairs(keys) do
    letters[i] = letter_of[key] or FAILS
  end
  return table.concat(letters)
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

-- Returns a `sifting`, by which read/page.lua filters a page's keys before it fetches their rows, or nil if the sieves
-- cannot be used now. The `program` is the client's request for the read. The page ends after `most_sifted` keys.
-- It counts the keys that were `tested` and `kept`, and lists in `passed` those that are sure to pass every sieve.
-- If the program `lists_verdicts`, `verdicts` has each batch of keys that were tested, with their verdicts.
local function new_sifting(program)
  if not are_current(program.sieves) then
    return nil
  end
  local shard, is_text = shards[program.shard], program.sieves[1].links[1].part.text
  local sifting = { tested = 0, kept = 0, passed = {}, verdicts = {}, most_tested = program.most_sifted or math.huge }
  local is_left_alone = {}
  for _, key in ipairs(program.keys_not_to_sift or {}) do
    is_left_alone[key] = true
  end

  -- Returns those of names[first..last] that may pass. They are primary keys, or with `named` Redis keys.
  function sifting.sift(names, first, last, named)
    local keys, kept = {}, {}
    for i = first, last do
      local key = named and key_in_name(shard, names[i]) or names[i]
      -- Only RediSearch can name a row whose integer key this library has not spelt.
      local is_our_short_integer = not (named or is_text) and #key <= MOST_DIGITS
      if not is_left_alone[key] and (is_our_short_integer or is_usable_key(key, is_text)) then
        keys[#keys + 1] = key
      else -- its row goes to the client untested
        kept[#kept + 1] = names[i]
      end
    end
    local passing, unsure = keys_passing_all(program.sieves, keys)
    if program.lists_verdicts and keys[1] then
      table.insert(sifting.verdicts, { keys, spell_verdicts(keys, passing, unsure) })
    end
    for _, key in ipairs(passing) do
      kept[#kept + 1] = named and shard.row_prefix .. key .. shard.row_suffix or key
      sifting.passed[#sifting.passed + 1] = not unsure[key] and key or nil
    end
    sifting.tested, sifting.kept = sifting.tested + last - first + 1, sifting.kept + #kept
    return kept
  end

  return sifting
end
