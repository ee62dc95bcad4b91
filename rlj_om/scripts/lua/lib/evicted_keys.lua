-- Notices evicted keys on a server that will not tell its eviction policy.
-- Redis evicts whole keys, so a loss leaves a table's rows and its indexes with different sizes.
--
-- This file is the body of `stop_if_evicted` in lib/common.lua, and expects its argument `shard`, already opened.
-- It stops as 'evicted', with what is missing as the detail, or else does nothing.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/common.lua: call, integer_text, stop
-- lib/shard.lua describes the fields of a `shard`.
--#constants ROWS FOREIGN_QUERY SEARCH_OPTIONS OURS HASH_WAS

local ROWS_TO_LOOK_AT = 50 -- for an entry that an absent sorted set should have

-- The client's list of what to compare:
--   keys            The name of the sorted set of primary keys.
--   keys_complete   That set has every row that this library wrote.
--   sets            The names of the other sorted sets that have an entry for each row.
--   hashes          The names of the hashes that exist whenever there is a row.
--   sparse          The sorted sets that only some rows are in. Each has its `name`, the paths at which a row `needs`
--                   a value to be in it, and `of_words` if that value must be a text with a word.
--   all_rows_index  The RediSearch index of every row. Without one, the rows are the fields of the hash ROWS.
--   search          The RediSearch index in which FOREIGN_QUERY finds the rows that other libraries wrote.
local inventory = cjson.decode(shard.inventory or '{}')

-- Returns the number of members in one of the shard's sorted sets.
local function set_size(name)
  return call('ZLEXCOUNT', shard.prefix .. name, '-', '+')
end

-- Tells whether a RediSearch query matches any row.
local function finds_a_row(index, query)
  return #redis.pcall('FT.AGGREGATE', index, query, 'LIMIT', 0, 1, unpack(SEARCH_OPTIONS)) > 1
end

-- Returns how many rows RediSearch has, or nil if its index is not whole, which search_index.lua deals with.
local function searchable_rows()
  local info, figures = redis.pcall('FT.INFO', inventory.all_rows_index), {}
  for i = 1, #info, 2 do
    figures[info[i].ok or info[i]] = tonumber(info[i + 1])
  end
  return figures.indexing == 0 and figures.hash_indexing_failures == 0 and figures.num_docs or nil
end

-- Returns the values of a row that this library wrote, or nil. Of a hash it has those that are indexed, as text, from
-- the copies that this library keeps under HASH_WAS..field. A JSON key that it wrote has the member OURS.
local function values_of(key)
  local name = shard.row_prefix and shard.row_prefix .. key .. shard.row_suffix
  if shard.hash_layout then
    local members, row = redis.pcall('HGETALL', name), {}
    for i = 1, #members, 2 do
      if members[i]:sub(1, #HASH_WAS) == HASH_WAS then
        row[members[i]:sub(#HASH_WAS + 1)] = members[i + 1]
      end
    end
    return row
  end
  local text
  if name then
    text = redis.pcall('JSON.GET', name)
  else
    text = call('HGET', shard.prefix .. ROWS, key)
  end
  local is_json, row = pcall(cjson.decode, text)
  return is_json and type(row) == 'table' and (not name or row[OURS]) and row or nil
end

-- Tells whether there is a value at the end of a path, from its step number `at` on. The step '*' is each list item.
local function has_value(value, steps, at, of_words)
  if at > #steps then
    local is_simple = value ~= nil and value ~= cjson.null and type(value) ~= 'table'
    return is_simple and (not of_words or type(value) == 'string' and value:find('[0-9A-Za-z]') ~= nil)
  elseif type(value) ~= 'table' then
    return false
  end
  for _, item in ipairs(steps[at] == '*' and value or { value[steps[at]] }) do
    if has_value(item, steps, at + 1, of_words) then
      return true
    end
  end
  return false
end

-- Returns the name of a sparse set that is absent although a row belongs in it, or nil.
-- It looks at a run of rows whose place depends on the time, so that calls come to cover a large table.
local function lost_sparse_set(listed_keys)
  local absent = {}
  for _, set in ipairs(inventory.sparse) do
    absent[#absent + 1] = set_size(set.name) == 0 and set or nil
  end
  if not absent[1] then
    return nil
  end
  local first = now() % math.ceil(listed_keys / ROWS_TO_LOOK_AT) * ROWS_TO_LOOK_AT
  for _, member in ipairs(call('ZRANGE', shard.prefix .. inventory.keys, first, first + ROWS_TO_LOOK_AT - 1)) do
    local row = values_of(member:match('%Z*$')) -- a member ends with NUL and the primary key
    for _, set in ipairs(absent) do
      local belongs = true
      for _, steps in ipairs(set.needs) do
        belongs = belongs and has_value(row, steps, 1, set.of_words)
      end
      if belongs then
        return set.name
      end
    end
  end
end

-- Returns words for what the table has lost, or nil if the sizes agree.
local function describe_loss()
  local listed_keys = set_size(inventory.keys)
  local rows, expiring = nil, 0
  if inventory.all_rows_index then
    -- Redis may have removed any row that has a deadline, while its key is still listed.
    rows, expiring = searchable_rows(), call('ZCOUNT', shard.cache.deadlines_key, '-inf', '+inf')
  else
    rows = call('HLEN', shard.prefix .. ROWS)
  end
  if rows and rows < listed_keys - expiring then
    return integer_text(listed_keys - expiring - rows) .. ' of its rows'
  end
  if rows and rows > listed_keys and inventory.keys_complete then -- other libraries' rows are not listed
    local all_ours = not inventory.all_rows_index
      or not finds_a_row(inventory.search, FOREIGN_QUERY) and finds_a_row(inventory.all_rows_index, '*')
    if all_ours then
      return 'its index ' .. inventory.keys
    end
  end
  for _, name in ipairs(inventory.sets) do
    if set_size(name) < listed_keys then
      return 'its index ' .. name
    end
  end
  if listed_keys == 0 then
    return nil
  end
  for _, name in ipairs(inventory.hashes) do
    if call('HLEN', shard.prefix .. name) == 0 then
      return 'its index ' .. name
    end
  end
  local name = lost_sparse_set(listed_keys)
  return name and 'its index ' .. name
end

local lost = inventory.keys and describe_loss()
if lost then
  stop('evicted', shard.prefix, lost)
end
