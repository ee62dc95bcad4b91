-- Confirms that the rows which an answer rests on, but does not read, are still there.
--
-- Another library can give a row a time to live. The row then stays in every index until Redis comes across it, and
-- nothing lists the keys that will expire, so each such row is asked for by name. The same goes for the indexed fields
-- of a hash. A "selection" names some rows: {index, low, high} those in a span of a sorted set, and {query} those that
-- RediSearch finds. With `any`, the first will do.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`. A
-- member of a sorted-set index is a token (a value, spelt so that it sorts), NUL and a primary key. A span is the
-- members from a low bound up to, but without, a high one.
--
-- Expects in scope, or includes:
--   lib/common.lua: call
--   lookups/definitions.lua: search_functions
--   read/page.lua: max_search_results
--   search/added_rows.lua: count_added_rows
--   search/hash_fields.lua: fields_exist
-- lib/shard.lua describes the fields of a `shard`.
--#include search/hash_fields
--#constants FOREIGN_QUERY

local ROWS_PER_SCRIPT = 10000 -- they cost what a page of rows does
local NAMES_PER_COMMAND = 1000
local HASH_COST = 4 -- asking for the fields of a hash, in rows

-- Returns the indexed fields of a table of hashes, or nil if it has none or is no such table.
local function watched_fields(shard)
  return shard.hash_layout and shard.hash_layout.watched[1] and shard.hash_layout.watched
end

-- Returns how many more rows of the shard this script may confirm.
local function rows_left_to_confirm(shard)
  return ROWS_PER_SCRIPT / (watched_fields(shard) and HASH_COST or 1) - (shard.cache.rows_confirmed or 0)
end

-- Tells whether the rows with these Redis keys are all there.
local function names_exist(shard, names)
  shard.cache.rows_confirmed = (shard.cache.rows_confirmed or 0) + #names
  for first = 1, #names, NAMES_PER_COMMAND do
    local last = math.min(#names, first + NAMES_PER_COMMAND - 1)
    if call('EXISTS', unpack(names, first, last)) < last - first + 1 then
      return false
    end
  end
  return not watched_fields(shard) or fields_exist(names, watched_fields(shard))
end

-- Tells whether the rows that a run of a sorted set's members name are all there. It uses up the list.
local function members_exist(shard, members)
  local head, tail, find, sub = shard.row_prefix, shard.row_suffix, string.find, string.sub
  -- In a run of one value, every key begins at the same place.
  local token_end = members[1] and find(members[1], '\0', 1, true)
  local has_one_value = token_end and sub(members[1], 1, token_end) == sub(members[#members], 1, token_end)
  for i = 1, #members do
    local member = members[i]
    members[i] = head .. sub(member, (has_one_value and token_end or find(member, '\0', 1, true)) + 1) .. tail
  end
  return names_exist(shard, members)
end

-- Confirms the next rows of a span. Returns whether they are there, and the selections that take its place.
local function confirm_span(shard, span)
  local most = span.any and 1 or rows_left_to_confirm(shard)
  local members = call('ZRANGEBYLEX', shard.prefix .. span.index, '[' .. span.low, '(' .. span.high, 'LIMIT', 0, most)
  local has_more = #members == most and not span.any
  -- A member with NUL added is the least text that sorts after it.
  local rest = has_more and { { index = span.index, low = members[most] .. '\0', high = span.high } }
  return members_exist(shard, members), rest
end

-- Replaces the selections with one for all "our" rows, which are those that this library wrote. They are listed in
-- `key_set`, the sorted set of primary keys.
local function select_our_rows(shard, selections)
  for i = #selections, 1, -1 do
    selections[i] = nil
  end
  selections[1] = { index = shard.key_set, low = '', high = '\255' }
end

-- Tells whether some rows may have this library's mark and yet not be in `key_set`, as after COPY or RESTORE. The mark
-- is what this library puts in each row that it writes, and FOREIGN_QUERY finds the rows without it.
-- `foreign_names` are the Redis keys of other libraries' rows. If one of those has deleted a row of ours, that can hide
-- an unlisted one, but then our rows will not be confirmed.
local function has_unlisted_rows(shard, foreign_names)
  local listed = call('ZLEXCOUNT', shard.prefix .. shard.key_set, '-', '+')
  local surplus = search_functions().indexed_row_count(shard) - listed
  if surplus <= 0 then
    return false
  end
  --#include search/added_rows
  return surplus > count_added_rows(shard, foreign_names)
end

-- Confirms the rows of a query, and returns as `confirm_span` does. If it has too many matches to list, the whole table
-- takes the place of all the `selections`: the rows of other libraries, which FOREIGN_QUERY finds, and then ours.
local function confirm_query(shard, selection, selections)
  local names = search_functions().matching_names(shard, selection.query, selection.any, max_search_results)
  if names then
    return names_exist(shard, names)
  elseif selection.any or selection.query == FOREIGN_QUERY or not shard.key_set then
    return false
  end
  local foreign_names = search_functions().matching_names(shard, FOREIGN_QUERY, false, max_search_results)
  if not foreign_names or has_unlisted_rows(shard, foreign_names) then
    return false
  end
  select_our_rows(shard, selections)
  return true, { { query = FOREIGN_QUERY } }
end

-- Confirms the selections, from the last, for as long as the script may, and leaves in the list what remains of them.
-- Returns false if a row is gone, or cannot be named.
local function confirm_selections(shard, selections)
  while #selections > 0 and rows_left_to_confirm(shard) > 0 do
    local selection = table.remove(selections)
    local are_there, rest = (selection.index and confirm_span or confirm_query)(shard, selection, selections)
    if not are_there then
      return false
    end
    for _, remainder in ipairs(rest or {}) do
      selections[#selections + 1] = remainder
    end
  end
  return true
end

-- Does as `confirm_selections`, for a client that knows when our rows expire, and so can vouch for them itself.
-- If other libraries have no more than `rows`, the number in the selections, it confirms all of theirs, and leaves one
-- selection of all ours in the list.
local function confirm_foreign_rows(shard, selections, rows)
  local names = search_functions().matching_names(shard, FOREIGN_QUERY, false, math.min(rows, max_search_results))
  if not names or has_unlisted_rows(shard, names) then
    return confirm_selections(shard, selections)
  end
  select_our_rows(shard, selections)
  return names_exist(shard, names)
end
