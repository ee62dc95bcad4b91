-- Finds the rows of a RediSearch query that matches too many to list in one script. The ops `sift` and `scan` go
-- through the names of rows, in a way that the next script can take up, and ask RediSearch which of them match.
-- SearchLookups.resume_parts chooses between them.
--
-- A lookup is a list of parts, each a table whose `op` names its kind. run_step[op] does a little of a part, adds rows
-- to `page.docs` (at most `page.most`) and notes its progress in the part, often as `from`. It returns whether the part
-- is finished, and perhaps another part to do first. estimate_rows[op] returns about how many rows a part names. Steps
-- subtract what they do from `work_left`, the script's budget, in which a small row costs 1.
--
-- A row's name is its Redis key. The part that reads rows is {op = 'get', keys, from}, and `terms` says how costly a
-- query is. `part_from_search` makes one from FT.SEARCH's reply, whose first item is a count and not a key.
--
-- Expects in scope, or includes:
--   search/search.lua: part_from_search
--   lib/common.lua: call, stop
--   lib/run_id.lua: server_run_id
--   lookups/members.lua: primary_keys_of
--   lookups/rows.lua: is_nested, redis_keys_of
--   read/page.lua: max_search_results, run_step, work_left
--   search/search_index.lua: run_query
-- lib/shard.lua describes the fields of a `shard`.
--#include search/search
--#include lib/run_id
--#constants META HASH_TYPE JSON_TYPE

-- Returns the part that reads those of the named rows which match the part's query, or nil if none does.
local function part_for_matches(shard, part, names)
  work_left = work_left - 20 - #names - (part.terms or 0) * 50
  if #names == 0 then
    return nil
  end
  local reply = run_query(shard, 'FT.SEARCH', part, 'NOCONTENT', 'LIMIT', 0, #names, 'INKEYS', #names, unpack(names))
  return part_from_search(shard, reply)
end

-- Returns the most names to ask RediSearch about at once.
local function batch_size()
  return math.min(max_search_results, 1000)
end

-- Takes the next keys of a part {query, params, terms, index, start, stop, share} from the sorted set of primary keys.
-- It takes as many as this script can read the matches of, going by the `share` that matched last time. Names that are
-- left over travel to the client and back.
function run_step.sift(shard, part)
  local key = shard.prefix .. part.index
  local work_per_key = 1 + (part.share or 1) * (0.4 + (shard.cache.row_cost or 3)) -- to ask, and to fetch a match
  local count = math.min(batch_size(), math.max(50, math.floor(work_left / work_per_key)))
  -- The end is fixed, so that a slow reader does not chase a writer for ever.
  part.stop = part.stop or '[' .. (call('ZREVRANGEBYLEX', key, '+', '-', 'LIMIT', 0, 1)[1] or '')
  local members = call('ZRANGEBYLEX', key, part.start or '-', part.stop, 'LIMIT', 0, count)
  local found = part_for_matches(shard, part, redis_keys_of(shard, primary_keys_of(members)))
  part.start, part.share = '(' .. (members[#members] or ''), found and (#found.keys - 1) / count or 0
  return #members < count, found
end

-- Returns the part that reads these keys, less those of the tables whose prefixes lie inside this one's.
local function part_for_own_rows(shard, names)
  local cache = shard.cache
  cache.nested_prefixes = cache.nested_prefixes
    or shard.nested_prefixes
    or cjson.decode(call('HGET', shard.prefix .. META, 'record')).nested -- from the table's stored schema
    or {}
  local kept = {}
  for _, name in ipairs(names) do
    if not is_nested(cache.nested_prefixes, name) then
      kept[#kept + 1] = name
    end
  end
  return kept[1] and { op = 'get', keys = kept, from = 1, named = true }
end

-- Takes the next keys of a part {query, params, terms, cursor, process} from a SCAN of the whole server, which finds
-- rows that are in no sorted set. With no query it gives every row.
function run_step.scan(shard, part)
  local running = server_run_id()
  if part.process ~= running then -- another run of the server orders its keys differently; the client drops repeats
    part.cursor, part.process = '0', running
  end
  local pattern = shard.row_prefix:gsub('[%[%]\\*?]', '\\%0') .. '*'
  local kind = shard.hash_layout and HASH_TYPE or JSON_TYPE
  local reply = redis.pcall('SCAN', part.cursor, 'MATCH', pattern, 'TYPE', kind, 'COUNT', batch_size())
  if reply.err then
    stop('refused', pattern, 'SCAN is needed to read this many rows that another library wrote: ' .. reply.err)
  end
  part.cursor, work_left = reply[1], work_left - batch_size() / 2
  if not part.query then
    return part.cursor == '0', part_for_own_rows(shard, reply[2])
  end
  return part.cursor == '0', part_for_matches(shard, part, reply[2])
end
