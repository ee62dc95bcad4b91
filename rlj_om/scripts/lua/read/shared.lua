-- What the reading scripts share: the budget of work, the sizes of tables and lookups, and counting by rank.
--
-- A lookup is a list of parts, each a table whose `op` names its kind. run_step[op] does a little of a part, adds rows
-- to `page.docs` (at most `page.most`) and notes its progress in the part, often as `from`. It returns whether the part
-- is finished, and perhaps another part to do first. estimate_rows[op] returns about how many rows a part names. Steps
-- subtract what they do from `work_left`, the script's budget, in which a small row costs 1.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/common.lua: call
--   lookups/definitions.lua: search_functions
--   read/exact_counts.lua: total_rows
--   read/page.lua: define_op, estimate_rows, run_step
--   read/summary.lua: summarize
-- lib/shard.lua describes the fields of a `shard`.
--#include lookups/definitions
--#include read/replies
--#constants ROWS FEW_UNREAD_ROWS

local work_budget = 0 -- the work that the script may do

-- Returns the number of rows in the shard.
-- A trusted table is known to have no other writer, so its sorted set of primary keys (`key_set`) lists every row.
-- Otherwise RediSearch is asked, or where there is no `search_index` the hash that holds the rows.
local function table_size(shard)
  local cache = shard.cache
  if not cache.table_rows then
    cache.table_rows = cache.is_trusted and call('ZLEXCOUNT', shard.prefix .. shard.key_set, '-', '+')
      or not shard.search_index and call('HLEN', shard.prefix .. ROWS)
      or nil
  end
  return cache.table_rows or search_functions().indexed_row_count(shard)
end

-- Returns about how many rows a lookup names. An op that has no estimate is taken to name them all.
local function lookup_size(shard, parts)
  local rows = 0
  for _, part in ipairs(parts) do
    define_op(shard, part.op)
    rows = rows + (estimate_rows[part.op] or table_size)(shard, part)
  end
  return rows
end

-- Returns what the client must know of the rows that an answer rests on without their being read, or nil if nothing.
-- `rows_are_there` in read/exact_counts.lua has noted them. The address of a Lua table tells one server from another.
local function unread_rows(shard)
  local unread = shard.reply.unread
  if not unread or unread.rows <= FEW_UNREAD_ROWS and #unread.selections == 0 then
    return nil
  end
  --#record UnreadRows
  local are_all_ours = true
  for _, selection in ipairs(unread.selections) do
    are_all_ours = are_all_ours and selection.index ~= nil
  end
  return UnreadRows({
    rows = unread.rows,
    table_rows = table_size(shard),
    unconfirmed = unread.selections[1] and cjson.encode(unread.selections),
    are_all_ours = are_all_ours,
    clock = now(),
    server_mark = tostring(redis),
  })
end

local defined_rank_functions

-- Returns the functions that count and skip rows by their ranks in a sorted set.
-- They are defined at first use, since a script pays for its definitions at every call.
-- `window` reads the rows of an offset and a limit, `summarize` gives totals by group, and `total_rows` counts.
local function rank_functions()
  if not defined_rank_functions then
    --#include read/summary
    defined_rank_functions = { window = run_step.window, summarize = summarize, total_rows = total_rows }
  end
  return defined_rank_functions
end

-- Stands in for the step of read/windows.lua until that is defined.
function run_step.window(...)
  return rank_functions().window(...)
end
