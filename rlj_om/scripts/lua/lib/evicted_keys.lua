-- Notices evicted keys on a server that will not tell its eviction policy.
-- Redis evicts whole keys, so a loss leaves a table's rows and its indexes with different sizes.
--
-- This file is the body of `stop_if_evicted` in lib/common.lua, and expects its argument `shard`, already opened.
-- It stops as 'evicted', with what is missing as the detail, or else does nothing.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
--
-- Expects in scope, or includes:
--   lib/common.lua: call, integer_text, stop
-- lib/shard.lua describes the fields of a `shard`.
--#constants ROWS FOREIGN_QUERY SEARCH_OPTIONS

-- The client's list of what to compare:
--   keys            The name of the sorted set of primary keys.
--   keys_complete   That set has every row that this library wrote.
--   sets            The names of the other sorted sets that have an entry for each row.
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
end

local lost = inventory.keys and describe_loss()
if lost then
  stop('evicted', shard.prefix, lost)
end
