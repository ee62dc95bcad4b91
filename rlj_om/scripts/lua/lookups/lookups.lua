-- The kinds of lookup, defined only when one is first used: a script defines its functions anew at every
-- call, and defining them all would be half the cost of a small one.
--#include read/page

local function define_sorted_sets()
  --#include lookups/buckets
end

local searching

local function search()
  if not searching then
    --#include search/search_index
    searching = { indexed = indexed, lists_all = lists_all, matches = matches }
    function searching.define()
      --#include search/sift
      searching.define = nil
    end
  end
  return searching
end

function define(shard, op)
  if shard.search and search().define then
    search().define()
  end
  if not step[op] then
    define_sorted_sets()
  end
end
