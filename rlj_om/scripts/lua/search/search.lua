-- Finds rows through RediSearch, in the forms that no result cap or timeout can cut short. It defines the ops `query`,
-- `match`, `everything`, `nearest`, `cursor` and `inspect`; read/page.lua says what a step takes and returns.
--
-- No cursor outlives a script. One would leak when its reader is cancelled, an index has only 128, and one that
-- is read again after a write or a garbage collection silently skips rows.
-- Errors: refused, and those of search/search_index.lua.
--
-- A lookup is a list of parts, each a table whose `op` names its kind. run_step[op] does a little of a part, adds rows
-- to `page.docs` (at most `page.most`) and notes its progress in the part, often as `from`. It returns whether the part
-- is finished, and perhaps another part to do first. estimate_rows[op] returns about how many rows a part names. Steps
-- subtract what they do from `work_left`, the script's budget, in which a small row costs 1.
--
-- The steps hand on to two other ops: `get` fetches rows by their `keys` (Redis keys, if `named`), and `scan` goes
-- through every key with SCAN. `run_query` sends a part's query with FT.SEARCH or FT.AGGREGATE, whose reply is a count
-- and then the rows. `confirm_empty_answer` stops the script if an empty answer came only because the server is out of
-- memory, and otherwise returns nil. A lookup may give rows that were not asked for, since the client tests each.
--
-- A row's "name" is its Redis key. A "foreign" row is one that another library wrote: RediSearch has it, but this
-- library's own indexes, which are sorted sets, do not.
--
-- Expects in scope, or includes:
--   lib/common.lua: integer_text, stop
--   lookups/rows.lua: ROWS_PER_COMMAND, fetch_rows
--   read/page.lua: add_to_page, define_op, estimate_rows, max_search_results, rows_to_fetch, run_step, work_left
--   search/search_index.lua: confirm_empty_answer, finds_nothing, has_foreign_rows, indexed_row_count,
--     lists_every_row, matches_more_than, run_query, search_call
-- lib/shard.lua describes the fields of a `shard`.
--#include read/page
--#include search/search_index

local MAX_TERMS = 40 -- in one numeric query; each term decodes a leaf of the index
local TERM_ROWS = 10 -- as many rows cost what one such term does
local FEW_TERMS = 10 -- a query with more is run only once, and an estimate goes by so many of a long list
local FEW_KEYS = 2 -- for this many, a term each costs less than looking for another way
local FEW_NAMES = 100 -- up to here FT.AGGREGATE is the faster, and then FT.SEARCH
local MOST_COUNTED = 10000 -- matches that an estimate goes through
local MAX_BATCH_MATCHES = 2000 -- matches of a query that can be split

local NO_ANSWER = 'search gives no rows while the server is out of memory. Free some, or set search-on-oom to ignore'

-- Tells whether every row must be read, since RediSearch is out of memory and will not say which match.
-- A write would have to do that in one script, so on a large table it is refused.
-- `must_finish_in_script` is set for the lookups of writes and transactions.
local function must_scan(shard)
  local is_large = indexed_row_count(shard) > 5 * MAX_BATCH_MATCHES -- this also finds out about the memory
  if is_large and shard.cache.search_out_of_memory and shard.cache.must_finish_in_script then
    stop('refused', shard.search_index, NO_ANSWER)
  end
  return shard.cache.search_out_of_memory
end

-- Checks the index after a lookup that put the check off, and scans the table if RediSearch was not answering.
function run_step.inspect(shard)
  return true, must_scan(shard) and { op = 'scan' } or nil
end

-- Returns the part that reads the rows which FT.SEARCH has named, or nil if it has named none.
local function part_from_search(shard, reply)
  if #reply == 1 then
    return confirm_empty_answer(shard)
  end
  work_left = work_left - #reply / 3
  return { op = 'get', keys = reply, from = 2, named = true }
end

-- Returns the part that reads the rows which FT.AGGREGATE has named. An expired key gives no row, or an empty one.
local function part_from_aggregate(shard, rows)
  local names = { 0 } -- in the shape of FT.SEARCH's reply, which begins with a count
  for i = 2, #rows do
    names[#names + 1] = rows[i] and rows[i][2] or nil
  end
  work_left = work_left - #names
  return part_from_search(shard, names)
end

-- What `few_matches` has given for estimates, by query. It stays true, since a script that estimates writes nothing.
local measured = {}

-- Returns FT.AGGREGATE's reply that names the query's matches, or false if they are more than a few.
-- What an estimate has found is in `measured`, so a lookup that was measured is not sent again.
local function few_matches(shard, part, is_for_estimate)
  local identity = (is_for_estimate or next(measured)) and cjson.encode({ shard.prefix, part.query, part.params })
  if identity and measured[identity] ~= nil then
    return measured[identity]
  end
  local rows = run_query(shard, 'FT.AGGREGATE', part, 'LOAD', '1', '@__key', 'LIMIT', '0', FEW_NAMES + 1)
  local are_few = #rows - 1 <= FEW_NAMES
  rows = are_few and rows
  if is_for_estimate then
    measured[identity] = rows
  end
  return rows
end

-- Tells whether the query has at most `most` matches, and if so also returns the part that reads them.
-- A part marked `bulk` is expected to have many; one marked `few` is known to have no more than `most`.
local function list_matches(shard, part, most)
  work_left = work_left - 10 - (part.terms or 0) * 50 -- the query itself, and each numeric range or its like
  if (part.terms or 0) > FEW_TERMS and most <= MAX_BATCH_MATCHES then -- it costs more to run than its names do to list
    local rows = run_query(shard, 'FT.AGGREGATE', part, 'LOAD', '1', '@__key', 'LIMIT', '0', most + 1)
    local fits = #rows - 1 <= most
    return fits, fits and part_from_aggregate(shard, rows) or nil
  elseif not (part.bulk or part.few) and most > FEW_NAMES then
    local rows = few_matches(shard, part)
    if rows then
      return true, part_from_aggregate(shard, rows)
    end
  end
  if part.few or not matches_more_than(shard, part, most) then
    local reply = run_query(shard, 'FT.SEARCH', part, 'NOCONTENT', 'LIMIT', 0, most)
    if reply[1] <= most then
      return true, part_from_search(shard, reply)
    end
  end
  return false
end

-- Collects the rows in a cursor's reply, and returns as a step does. The next part is {id}, if the cursor has more.
local function collect_from_cursor(shard, page, reply)
  local part = part_from_aggregate(shard, reply[1])
  if part then
    add_to_page(shard, page, fetch_rows(shard, part.keys, part.from, #part.keys, true))
  end
  return true, reply[2] ~= 0 and { op = 'cursor', id = reply[2] } or nil
end

-- Reads the next rows of a part {id}, which is a cursor that a write's lookup has opened.
function run_step.cursor(shard, part, page)
  return collect_from_cursor(shard, page, search_call(shard, 'FT.CURSOR', 'READ', shard.search_index, part.id))
end

-- Lists the rows of a part {query, params, terms, bulk, few}. `terms` says how costly the query is.
-- A read with too many matches ends the page, and the part goes back marked `wide`, for the client to find its rows in
-- another way. A write reads them with a cursor.
function run_step.query(shard, part, page)
  if finds_nothing(shard, part) then
    return true
  end
  if must_scan(shard) then
    return true, { op = 'scan' }
  end
  local whole_list, rows = list_matches(shard, part, max_search_results)
  if whole_list then
    return true, rows
  elseif shard.cache.must_finish_in_script then
    local cursor = { 'LOAD', 1, '@__key', 'WITHCURSOR', 'COUNT', ROWS_PER_COMMAND, 'MAXIDLE', 1000 }
    return collect_from_cursor(shard, page, run_query(shard, 'FT.AGGREGATE', part, unpack(cursor)))
  end
  part.wide, work_left = true, 0
  return false
end

-- Returns the number of matches if they are not many. Counting them costs about as much as listing them.
function estimate_rows.query(shard, part)
  if part.if_wide then -- this other part finds the same rows in a sorted set, which counts them at once
    define_op(shard, part.if_wide.op)
    return estimate_rows[part.if_wide.op](shard, part.if_wide)
  elseif finds_nothing(shard, part) then
    return 0
  end
  local rows = (part.terms or 0) <= FEW_TERMS and few_matches(shard, part, 'for an estimate')
  if rows then
    return #rows - 1
  elseif matches_more_than(shard, part, MOST_COUNTED) then
    return math.max(MOST_COUNTED, indexed_row_count(shard) / 3)
  end
  return run_query(shard, 'FT.SEARCH', part, 'LIMIT', 0, 0)[1]
end

-- Turns a part {by_key} into one that reads every row. The sorted set of keys is faster, if it lists them all.
function run_step.everything(shard, part)
  if must_scan(shard) then
    return true, { op = 'scan' }
  end
  if lists_every_row(shard, shard.prefix .. part.by_key.index) then
    return true, part.by_key
  end
  return true, { op = 'query', query = '*' }
end

-- Returns a query for some text keys from `first` on, its parameters, the place of its last key, and its cost in terms.
-- `part` is a `match` part; see `run_step.match` below. About 25 text keys cost what one numeric term does.
local function tag_query(part, first)
  local last = part.one and first
    or math.min(#part.keys, first + math.min(part.width or ROWS_PER_COMMAND, ROWS_PER_COMMAND) - 1)
  local names, params = {}, {}
  for i = first, last do
    names[#names + 1] = '$k' .. i
    params[#params + 1] = 'k' .. i
    params[#params + 1] = part.keys[i]:gsub('\\', '\\\\')
  end
  return '@' .. part.field .. ':{' .. table.concat(names, '|') .. '}', params, last, (last - first) / 25
end

-- Returns the same as `tag_query`, for whole numbers. Keys that are at most 2 apart share one range, which is one term.
local function number_query(part, first, most_terms)
  local keys, terms, last = part.keys, {}, first - 1
  local last_allowed = part.one and first or math.min(#keys, last + (part.width or #keys))
  local is_first_attempt = first == 1 and not part.width
  if is_first_attempt and #keys > 1 and not part.one then -- sort the keys, so that neighbours meet
    local numbers = {}
    for i = 1, #keys do
      numbers[i] = tonumber(keys[i])
    end
    table.sort(numbers)
    for i = 1, #keys do
      keys[i] = integer_text(numbers[i])
    end
  end
  while last < last_allowed and #terms < (most_terms or MAX_TERMS) do
    local low = last + 1
    last = low
    while last < last_allowed and keys[last + 1] - keys[last] <= 2 do
      last = last + 1
    end
    terms[#terms + 1] = '@' .. part.field .. ':[' .. keys[low] .. ' ' .. keys[last] .. ']'
  end
  return table.concat(terms, '|'), nil, last, #terms
end

-- Narrows a `query` part by the `filter` of a `match` part, which is another query, if it has one. Returns the first.
local function filtered(query_part, part)
  if part.filter then
    query_part.query, query_part.params = '(' .. query_part.query .. ') ' .. part.filter.query, query_part.params or {}
    for _, item in ipairs(part.filter.params) do
      query_part.params[#query_part.params + 1] = item
    end
  end
  return query_part
end

-- Returns the `query` part for some of a `match` part's keys from `first` on, and the place of the last of them.
local function match_query(part, first, most_terms)
  local text, params, last, terms = (part.text and tag_query or number_query)(part, first, most_terms)
  local expects_many = last - first >= 8 * terms + 8 and not part.filter -- each term stands for many keys
  return filtered({ op = 'query', query = text, params = params, terms = terms, bulk = expects_many }, part), last
end

-- Returns the `query` part for all the whole numbers from a `match` part's least key to its greatest.
local function range_of_keys(part)
  local low, high = math.huge, -math.huge
  for i = 1, #part.keys do
    local number = tonumber(part.keys[i])
    low, high = number < low and number or low, number > high and number or high
  end
  local text = '@' .. part.field .. ':[' .. integer_text(low) .. ' ' .. integer_text(high) .. ']'
  return filtered({ op = 'query', query = text, terms = 1 }, part)
end

-- Gives `rows`, the part that reads a query's matches, a `screen` that drops those whose field is none of a `match`
-- part's sorted keys[first..last]. A range finds such rows where the keys have gaps, and a transaction would have to
-- recheck them too. Returns `rows`, which may be nil.
local function only_of_keys(rows, part, first, last)
  local keys = part.keys
  if rows and part.member and keys[last] - keys[first] > last - first then
    rows.screen = { field = part.member, values = {}, tests_every_row = true }
    for i = first, last do
      rows.screen.values[i - first + 1] = keys[i]
    end
  end
  return rows
end

-- Reads one row for each key that has any, as a step. A key whose one row has expired is looked up again, in full.
local function one_of_each(shard, part, page)
  local first = part.from or 1
  local last = math.min(#part.keys, first + math.min(rows_to_fetch(shard, page), 50) - 1)
  local names, keys_of_names, again = {}, {}, {}
  for i = first, last do
    local row = run_query(shard, 'FT.AGGREGATE', match_query(part, i), 'LOAD', '1', '@__key', 'LIMIT', '0', '1')[2]
    if row and row[2] then
      names[#names + 1], keys_of_names[#names + 1] = row[2], part.keys[i] -- a row is {'__key', its name}
    elseif row ~= nil then -- it has matched, but has expired
      again[#again + 1] = part.keys[i]
    end
  end
  if #names > 0 then
    local docs = fetch_rows(shard, names, 1, #names, true)
    for i = 1, #docs do
      if not docs[i] then
        again[#again + 1] = keys_of_names[i]
      end
    end
    add_to_page(shard, page, docs)
  else
    confirm_empty_answer(shard)
  end
  part.from, work_left = last + 1, work_left - 15 * (last - first + 1)
  return last == #part.keys, #again > 0 and { op = 'match', field = part.field, text = part.text, keys = again } or nil
end

-- Lists the next rows of a part {field, member, keys, text, one, width, filter, in_set}: those whose field is one of
-- these integers or texts. `member` is the field's name in a document, if it is at the top level there.
-- `in_set` is a part that finds our own rows in a sorted set, where scattered keys cost much less.
-- `width` is how many keys go in one query. It shrinks until their matches fit in a page.
-- With `text` the keys are texts, and with `one` any single row for each key will do.
function run_step.match(shard, part, page)
  if must_scan(shard) then
    return true, { op = 'scan' }
  elseif part.one then
    return one_of_each(shard, part, page)
  end
  local first, keys = part.from or 1, part.keys
  local most = math.min(MAX_BATCH_MATCHES, max_search_results)
  local has_many_numbers = first == 1 and #keys > FEW_KEYS and not (part.text or part.width)
  if has_many_numbers and part.filter then -- it may leave few other rows between the keys
    local fits, rows = list_matches(shard, range_of_keys(part), math.min(most, FEW_NAMES + #keys))
    if fits then
      return true, rows
    end
  end
  if has_many_numbers and part.in_set and not has_foreign_rows(shard) then
    return true, { op = 'equal', index = part.in_set.index, ends = part.in_set.ends, keys = keys }
  end
  local query_part, last = match_query(part, first)
  if not part.text and query_part.terms > 1 then
    -- Keys with gaps, as from a page of a table with sparse ids, may have few other rows between them.
    -- A write cannot use that range, since each needless row that its guard finds costs it a retry.
    local may_use_one_range = first == 1 and query_part.terms > 4 and not shard.cache.must_finish_in_script
    local span = may_use_one_range and not part.filter and range_of_keys(part)
    if span and not matches_more_than(shard, span, math.min(most, #keys * 2 * TERM_ROWS)) then
      span.few = true
      local fits, rows = list_matches(shard, span, most)
      if fits then
        return true, only_of_keys(rows, part, 1, #keys)
      end
    end
    shard.reply.wasted_work = (shard.reply.wasted_work or 0) + (query_part.terms - 1) * TERM_ROWS
  end
  if first == last then -- one key cannot be split further, so it becomes a query, which may be `wide`
    query_part.field, query_part.key = part.field, keys[first] -- by which the client then finds it in a sorted set
    part.from, part.width = last + 1, part.width and 2
    return last == #keys, query_part
  end
  local fits, rows = list_matches(shard, query_part, most)
  if not fits then
    part.width = math.floor((last - first + 1) / 2)
    return false
  elseif part.width and (not rows or #rows.keys < most / 4) then -- there was room to spare
    part.width = math.min(2 * part.width, #keys)
  end
  part.from = last + 1
  return last == #keys, only_of_keys(rows, part, first, last)
end

-- Estimates the rows of all the keys from those of the first query.
function estimate_rows.match(shard, part)
  local first = part.from or 1
  local query_part, last = match_query(part, first, #part.keys - first >= MAX_TERMS and FEW_TERMS)
  return estimate_rows.query(shard, query_part) * (#part.keys - first + 1) / (last - first + 1)
end

-- Lists the rows of a part {field, vector, count}: those whose vectors are nearest. The vector's bytes come as hex.
function run_step.nearest(shard, part)
  if must_scan(shard) then
    stop('refused', shard.search_index, NO_ANSWER)
  end
  local vector = part.vector:gsub('..', function(byte)
    return string.char(tonumber(byte, 16))
  end)
  local knn = { query = '*=>[KNN ' .. part.count .. ' @' .. part.field .. ' $v]', params = { 'v', vector } }
  return true, part_from_search(shard, run_query(shard, 'FT.SEARCH', knn, 'NOCONTENT', 'LIMIT', 0, part.count))
end
