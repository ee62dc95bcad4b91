-- Defines the kinds of lookup (see read/page.lua), each only when it is first used. A script defines its functions
-- anew at every call, and defining them all would be half the cost of a small one.
--
-- A lookup is a list of parts, each a table whose `op` names its kind. run_step[op] does a little of a part, adds rows
-- to `page.docs` (at most `page.most`) and notes its progress in the part, often as `from`. It returns whether the part
-- is finished, and perhaps another part to do first. estimate_rows[op] returns about how many rows a part names. Steps
-- subtract what they do from `work_left`, the script's budget, in which a small row costs 1.
--
-- An `#include` line pastes a file in at that place, so the file's functions are defined only when that block runs.
--
-- Expects in scope, or includes:
--   read/page.lua: run_step
--   search/search_index.lua: count_matches, indexed_row_count, lists_every_row, matching_names
-- lib/shard.lua describes the fields of a `shard`.
--#include read/page

-- Defines the steps that read sorted sets and buckets.
local function define_sorted_sets()
  --#include lookups/buckets
end

local defined_search_functions

-- Returns the functions that ask RediSearch. Their `define_steps` defines the steps that use it, and then is nil.
local function search_functions()
  if not defined_search_functions then
    --#include search/search_index
    defined_search_functions = {
      indexed_row_count = indexed_row_count,
      lists_every_row = lists_every_row,
      count_matches = count_matches,
      matching_names = matching_names,
    }
    function defined_search_functions.define_steps()
      --#include search/wide_queries
      defined_search_functions.define_steps = nil
    end
  end
  return defined_search_functions
end

-- Makes sure that the step and the estimate for this op are defined.
-- A shard that has a `search_index` also gets all the steps that use RediSearch, unless the op is for full text.
function define_op(shard, op)
  local is_for_text = op:find('^text_')
  if shard.search_index and not is_for_text and search_functions().define_steps then
    search_functions().define_steps()
  end
  if not run_step[op] and is_for_text then
    --#include text/lookups
  elseif not run_step[op] then
    define_sorted_sets()
  end
end
