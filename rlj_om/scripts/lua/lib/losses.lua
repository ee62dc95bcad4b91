-- Noticing eviction on a server that will not tell its policy. It is part of common.lua.
-- Redis evicts whole keys, so a loss leaves a table's rows and its indexes with different sizes.
--#constants ROWS FOREIGN_QUERY SEARCH_OPTIONS

local inventory = cjson.decode(shard.inventory or '{}')

local function set_size(name)
  return call('ZLEXCOUNT', shard.prefix .. name, '-', '+')
end

local function finds_a_row(index, query)
  return #redis.pcall('FT.AGGREGATE', index, query, 'LIMIT', 0, 1, unpack(SEARCH_OPTIONS)) > 1
end

-- How many rows RediSearch has, or nil if its index is not whole, which search_index.lua deals with.
local function searchable_rows()
  local info, figures = redis.pcall('FT.INFO', inventory.census), {}
  for i = 1, #info, 2 do
    figures[info[i].ok or info[i]] = tonumber(info[i + 1])
  end
  return figures.indexing == 0 and figures.hash_indexing_failures == 0 and figures.num_docs or nil
end

-- What is missing, if anything.
local function missing()
  local listed = set_size(inventory.keys)
  local rows, expiring = nil, 0
  if inventory.census then
    rows, expiring = searchable_rows(), call('ZCOUNT', shard.expiry, '-inf', '+inf')
  else
    rows = call('HLEN', shard.prefix .. ROWS)
  end
  if rows and rows < listed - expiring then
    return whole(listed - expiring - rows) .. ' of its rows'
  end
  if rows and rows > listed and inventory.keys_complete then -- other libraries' rows are not listed
    local all_ours = not inventory.census
      or not finds_a_row(inventory.search, FOREIGN_QUERY) and finds_a_row(inventory.census, '*')
    if all_ours then
      return 'its index ' .. inventory.keys
    end
  end
  for _, name in ipairs(inventory.sets) do
    if set_size(name) < listed then
      return 'its index ' .. name
    end
  end
end

local lost = inventory.keys and missing()
if lost then
  stop('evicted', shard.prefix, lost)
end
