-- Script: reads the few rows that have one value in a field. It writes nothing.
--
-- Arguments (EqualArguments): `wire`, the shard as JSON; `check_eviction`. From ARGV[REST] on comes the command that
--   names the rows: a ZRANGEBYLEX that ends with its limit, an FT.SEARCH for a unique value, or an FT.AGGREGATE for a
--   parent's children.
-- Result (LookupReply): the rows as a page. It has no `docs` unless they are the whole answer, and the client then
--   makes a general read.
-- Errors: outdated, wrongtype, refused, evicts, evicted, policy hidden, and those of search/search_index.lua.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
-- `open_shard` stops as 'outdated' if the table's schema is not the one that the client knows. It adds `shard.cache`,
-- for this script's own notes, and `shard.reply`, for what the client is to be told. The `#arguments` line below makes
-- each argument a local of that name. A `#record` line defines the function that packs named fields into a reply. In
-- the reply, `due` says that there are expired rows for the client to clear away, and `health` is what has newly been
-- learnt of the RediSearch index.
--
-- A page is a list of the rows' JSON documents. REST is the place in ARGV after the named arguments.
--
-- Expects in scope, or includes:
--   lib/common.lua: check_eviction_policy, run_script
--   lib/shard.lua: open_shard
--   lookups/members.lua: primary_keys_of
--   lookups/rows.lua: fetch_rows
--   read/replies.lua: clock, has_expired_rows, new_index_health, without_absent
--   search/search_index.lua: confirm_empty_answer, has_only_our_rows, indexed_row_count
-- lib/shard.lua describes the fields of a `shard`.
--#include lookups/rows
--#include lookups/members
--#include read/replies
--#arguments EqualArguments
--#record LookupReply
--#constants FEW_CHILDREN

-- Returns the page of rows that these members name, or nil if it might not be the whole answer.
local function from_sorted_set(shard, members)
  local command_limit = ARGV[#ARGV] -- a reply that reaches it may have been cut short
  local too_many = math.min(command_limit, (shard.cache.max_rows_per_fetch or math.huge) + 1)
  if members.err or #members >= too_many then
    return nil
  end
  if shard.all_rows_index then -- a table of hashes, where another library's rows are in no sorted set
    --#include search/search_index
    if not has_only_our_rows(shard) then
      return nil
    end
  end
  return #members > 0 and without_absent(fetch_rows(shard, primary_keys_of(members), 1, #members)) or {}
end

-- Returns the page of rows that FT.AGGREGATE has named, or nil if it might not be the whole answer.
local function from_aggregate(shard, rows)
  if rows.err or #rows - 1 > math.min(FEW_CHILDREN, shard.cache.max_rows_per_fetch or FEW_CHILDREN) then
    return nil
  end
  local names = {}
  for i = 2, #rows do -- after a count. An expired key gives no row, or an empty one
    names[#names + 1] = rows[i] and rows[i][2] or nil
  end
  -- A trusted table was found sound a moment ago. For any other, `indexed_row_count` stops the script unless the index
  -- is complete. An empty answer is always checked, since a server that is out of memory gives one too.
  if #names == 0 or not shard.cache.is_trusted then
    --#include search/search_index
    indexed_row_count(shard)
    if #names == 0 then
      confirm_empty_answer(shard)
      return not shard.cache.search_out_of_memory and {}
    end
  end
  return without_absent(fetch_rows(shard, names, 1, #names, true))
end

return run_script(function()
  local shard = cjson.decode(wire)
  if check_eviction ~= '' then
    check_eviction_policy()
  end
  open_shard(shard)
  local command, reply, docs = ARGV[REST], redis.pcall(unpack(ARGV, REST)), nil
  if command == 'ZRANGEBYLEX' then
    docs = from_sorted_set(shard, reply)
  elseif command == 'FT.AGGREGATE' then
    docs = from_aggregate(shard, reply)
  -- FT.SEARCH gives the number of matches, and then their Redis keys. The value is unique, so a row that is found is
  -- the whole answer even if the index is incomplete.
  elseif reply[1] == 1 and reply[2] then
    docs = fetch_rows(shard, reply, 2, 2, true)
    docs = docs[1] and docs
  elseif reply[1] == 0 then
    --#include search/search_index
    confirm_empty_answer(shard)
    docs = not shard.cache.search_out_of_memory and {}
  end
  local due = command ~= 'FT.SEARCH' and has_expired_rows(shard)
  return LookupReply({
    status = 'ok',
    docs = docs,
    skipped = 0,
    clock = clock,
    due = due,
    health = new_index_health(shard),
  })
end)
