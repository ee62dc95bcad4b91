-- What the scripts that run lookups for a reader share.
--#include lookups/lookups
--#include read/replies
--#constants ROWS

local budget = 0 -- the work that the script may do

local function table_size(shard)
  return shard.search and search().indexed(shard) or call('HLEN', shard.prefix .. ROWS)
end

-- About how many rows a lookup names.
local function lookup_size(shard, parts)
  local rows = 0
  for _, part in ipairs(parts) do
    define(shard, part.op)
    rows = rows + size[part.op](shard, part)
  end
  return rows
end

local ranking

local function ranks()
  if not ranking then
    --#include read/summary
    ranking = { window = step.window, summarize = summarize, total_rows = total_rows }
  end
  return ranking
end

function step.window(...)
  return ranks().window(...)
end
