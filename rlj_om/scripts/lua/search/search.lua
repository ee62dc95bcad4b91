-- Lookups through RediSearch, in the forms that no result cap or timeout can cut short.
-- No cursor outlives a script. One would leak when its reader is cancelled, an index has only 128, and one that
-- is read again after a write or a garbage collection silently skips rows.
--#include read/page
--#include search/search_index

local TERMS = 40 -- in one numeric query; each term decodes a leaf of the index
local TERM_ROWS = 10 -- as many rows cost what one such term does
local FEW_NAMES = 100 -- up to here FT.AGGREGATE is the faster, and then FT.SEARCH
local BULK = 2000 -- matches of a query that can be split

local NO_ANSWER = 'search gives no rows while the server is out of memory. Free some, or set search-on-oom to ignore'

-- Whether every row must be read, since RediSearch will not say which match. A write does that in one script.
local function lacks_search(shard)
  if indexed(shard) > 5 * BULK and shard.mute and shard.guards then
    stop('refused', shard.search, NO_ANSWER)
  end
  return shard.mute
end

-- After a lookup that took the index on trust.
function step.inspect(shard)
  return true, lacks_search(shard) and { op = 'scan' } or nil
end

-- The part that reads the rows which FT.SEARCH has named.
local function by_name(shard, reply)
  if #reply == 1 then
    return check_empty(shard)
  end
  work = work - #reply / 3
  return { op = 'get', keys = reply, from = 2, named = true }
end

-- The same for FT.AGGREGATE, where an expired key gives no row, or an empty one.
local function by_loaded_name(shard, rows)
  local names = { 0 }
  for i = 2, #rows do
    names[#names + 1] = rows[i] and rows[i][2] or nil
  end
  work = work - #names
  return by_name(shard, names)
end

-- Whether the query has at most this many matches, and if so the part that reads them.
-- With `bulk` it is expected to have many; with `few` it is known to have no more than that.
local function list(shard, part, most)
  work = work - 10 - (part.terms or 0) * 50
  if not (part.bulk or part.few) and most > FEW_NAMES then
    local rows = query(shard, 'FT.AGGREGATE', part, 'LOAD', '1', '@__key', 'LIMIT', '0', FEW_NAMES + 1)
    if #rows <= FEW_NAMES + 1 then
      return true, by_loaded_name(shard, rows)
    end
  end
  if part.few or not more_than(shard, part, most) then
    local reply = query(shard, 'FT.SEARCH', part, 'NOCONTENT', 'LIMIT', 0, most)
    if reply[1] <= most then
      return true, by_name(shard, reply)
    end
  end
  return false
end

-- {id}: the rest of a write's lookup, which is all done in one script.
local function next_of(shard, page, reply)
  local part = by_loaded_name(shard, reply[1])
  if part then
    collect(shard, page, fetch(shard, part.keys, part.from, #part.keys, true))
  end
  return true, reply[2] ~= 0 and { op = 'cursor', id = reply[2] } or nil
end

function step.cursor(shard, part, page)
  return next_of(shard, page, search_call(shard, 'FT.CURSOR', 'READ', shard.search, part.id))
end

-- {query, params, terms, bulk, few}. One with too many matches ends the page, and goes back marked `wide`.
function step.query(shard, part, page)
  if finds_nothing(shard, part) then
    return true
  end
  if lacks_search(shard) then
    return true, { op = 'scan' }
  end
  local whole_list, rows = list(shard, part, listed)
  if whole_list then
    return true, rows
  elseif shard.guards then
    local cursor = { 'LOAD', 1, '@__key', 'WITHCURSOR', 'COUNT', CHUNK, 'MAXIDLE', 1000 }
    return next_of(shard, page, query(shard, 'FT.AGGREGATE', part, unpack(cursor)))
  end
  part.wide, work = true, 0
  return false
end

-- Counting costs as much as the matches, so it stops at an order of magnitude.
function size.query(shard, part)
  for _, count in ipairs({ 10, 100, 1000, 10000 }) do
    if not more_than(shard, part, count) then
      return count / 3
    end
  end
  return indexed(shard)
end

-- {by_key}: every row. The sorted set of keys is the faster way, where it lists them all.
function step.everything(shard, part)
  if lacks_search(shard) then
    return true, { op = 'scan' }
  end
  return true, lists_all(shard, shard.prefix .. part.by_key.index) and part.by_key or { op = 'query', query = '*' }
end

local function tag_query(part, first)
  local last = part.one and first or math.min(#part.keys, first + math.min(part.width or CHUNK, CHUNK) - 1)
  local names, params = {}, {}
  for i = first, last do
    names[#names + 1] = '$k' .. i
    params[#params + 1] = 'k' .. i
    params[#params + 1] = part.keys[i]:gsub('\\', '\\\\')
  end
  return '@' .. part.field .. ':{' .. table.concat(names, '|') .. '}', params, last, (last - first) / 25
end

-- Neighbouring keys share one range.
local function number_query(part, first)
  local keys, terms, last = part.keys, {}, first - 1
  local final = part.one and first or math.min(#keys, last + (part.width or #keys))
  if first == 1 and #keys > 1 and not (part.one or part.width) then
    local numbers = {}
    for i = 1, #keys do
      numbers[i] = tonumber(keys[i])
    end
    table.sort(numbers)
    for i = 1, #keys do
      keys[i] = whole(numbers[i])
    end
  end
  while last < final and #terms < TERMS do
    local low = last + 1
    last = low
    while last < final and keys[last + 1] - keys[last] <= 2 do
      last = last + 1
    end
    terms[#terms + 1] = '@' .. part.field .. ':[' .. keys[low] .. ' ' .. keys[last] .. ']'
  end
  return table.concat(terms, '|'), nil, last, #terms
end

local function match_query(part, first)
  local text, params, last, terms = (part.text and tag_query or number_query)(part, first)
  return { op = 'query', query = text, params = params, terms = terms, bulk = last - first >= 8 * terms + 8 }, last
end

-- A row for each key that has any. A key whose one row has expired is looked up again, in full.
local function one_of_each(shard, part, page)
  local first = part.from or 1
  local last = math.min(#part.keys, first + math.min(room(shard, page), 50) - 1)
  local names, owners, again = {}, {}, {}
  for i = first, last do
    local row = query(shard, 'FT.AGGREGATE', match_query(part, i), 'LOAD', '1', '@__key', 'LIMIT', '0', '1')[2]
    if row and row[2] then
      names[#names + 1], owners[#names + 1] = row[2], part.keys[i]
    elseif row ~= nil then
      again[#again + 1] = part.keys[i]
    end
  end
  if #names > 0 then
    local docs = fetch(shard, names, 1, #names, true)
    for i = 1, #docs do
      again[#again + 1] = not docs[i] and owners[i] or nil
    end
    collect(shard, page, docs)
  else
    check_empty(shard)
  end
  part.from, work = last + 1, work - 15 * (last - first + 1)
  return last == #part.keys, #again > 0 and { op = 'match', field = part.field, text = part.text, keys = again } or nil
end

-- {field, keys, text, one, width}: the rows whose field is any of these whole numbers, or texts.
-- `width` is how many keys go in one query. It shrinks until their matches fit in a page.
function step.match(shard, part, page)
  if lacks_search(shard) then
    return true, { op = 'scan' }
  elseif part.one then
    return one_of_each(shard, part, page)
  end
  local first, keys = part.from or 1, part.keys
  local inner, last = match_query(part, first)
  local most = math.min(BULK, listed)
  if not part.text and inner.terms > 1 then
    -- Keys with gaps, as from a page of a table with sparse ids, may have few other rows between them.
    local span = { op = 'query', query = '@' .. part.field .. ':[' .. keys[1] .. ' ' .. keys[#keys] .. ']' }
    local worth = first == 1 and inner.terms > 4 and not shard.guards -- a guard's strays cost a retry
    if worth and not more_than(shard, span, math.min(most, #keys * 2 * TERM_ROWS)) then
      span.few, span.terms = true, 1
      return true, span
    end
    shard.wasted = (shard.wasted or 0) + (inner.terms - 1) * TERM_ROWS
  end
  if first == last then
    inner.field, inner.key, part.from = part.field, keys[first], last + 1
    part.width = part.width and 2
    return last == #keys, inner
  end
  local fits, rows = list(shard, inner, most)
  if not fits then
    part.width = math.floor((last - first + 1) / 2)
    return false
  elseif part.width and (not rows or #rows.keys < most / 4) then
    part.width = math.min(2 * part.width, #keys)
  end
  part.from = last + 1
  return last == #keys, rows
end

function size.match(shard, part)
  local inner, last = match_query(part, 1)
  return size.query(shard, inner) * #part.keys / last
end

-- {field, vector, count}: the nearest rows. The vector's bytes come as hex.
function step.nearest(shard, part)
  if lacks_search(shard) then
    stop('refused', shard.search, NO_ANSWER)
  end
  local vector = part.vector:gsub('..', function(byte) return string.char(tonumber(byte, 16)) end)
  local knn = { query = '*=>[KNN ' .. part.count .. ' @' .. part.field .. ' $v]', params = { 'v', vector } }
  return true, by_name(shard, query(shard, 'FT.SEARCH', knn, 'NOCONTENT', 'LIMIT', 0, part.count))
end
