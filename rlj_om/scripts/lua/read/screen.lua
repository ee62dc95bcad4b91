-- Drops the rows whose one field plainly has none of the wanted values, so that they need not go to the client.
--
-- A screen is {field, values, is_text, tests_every_row}. The values are texts between quotes, or else whole numbers, as
-- JSON has them. With `tests_every_row` it is never given up, so that a lookup gives the same rows at each run.
-- A row is kept if its field is missing or spelt in any other way, such as with an escape. The client then decides.
--
-- Expects in scope, or includes:
--   lib/common.lua: call
--   lookups/rows.lua: fetch_rows, redis_keys_of
--   read/page.lua: work_left
-- lib/shard.lua describes the fields of a `shard`.

local KEYS_TO_JUDGE_BY = 100 -- after this many, a screen that keeps most rows is given up for the rest of the script

-- Returns a function like `fetch_rows`, which gives false for each row that the screen drops.
local function screened_fetch(screen)
  local wanted, tested, kept, find, match = {}, 0, 0, string.find, string.match
  for _, value in ipairs(screen.values) do
    wanted[value] = true
  end
  local plain_value = screen.is_text and '^"[^"\\]*"' or '^%d+%f[^%d.eE]'

  -- Tells whether the JSON value that starts at this place of a text may be a wanted one.
  local function may_be_wanted(text, place)
    local value = match(text, plain_value, place)
    return not value or wanted[value]
  end

  -- For rows that are keys of their own. RedisJSON gives one field in about half the time of the whole row.
  local function fetch_field_first(shard, keys, first, last, named)
    local names, passing = { unpack(keys, first, last) }, {}
    names = named and names or redis_keys_of(shard, names)
    names[#names + 1] = '.' .. screen.field
    local values = call('JSON.MGET', unpack(names))
    for i = 1, #values do
      if not values[i] or may_be_wanted(values[i], 1) then
        passing[#passing + 1] = keys[first + i - 1]
      end
    end
    tested, kept = tested + #values, kept + #passing
    local docs = passing[1] and fetch_rows(shard, passing, 1, #passing, named) or {}
    for i = #passing + 1, #values do
      docs[i] = false
    end
    return docs
  end

  local function fetch_then_drop(shard, keys, first, last, named)
    local docs, member = fetch_rows(shard, keys, first, last, named), '"' .. screen.field .. '":'
    for i = 1, #docs do
      local doc = docs[i]
      local at = doc and find(doc, member, 1, true)
      local is_top_level = at and at < (find(doc, '{', 2, true) or math.huge)
      if is_top_level and not may_be_wanted(doc, at + #member) then
        docs[i], work_left = false, work_left - #doc / 400
      end
    end
    return docs
  end

  return function(shard, ...)
    local keeps_most = tested >= KEYS_TO_JUDGE_BY and kept > tested / 2
    local fetches_whole_rows = screen.tests_every_row or not shard.row_prefix
    local fetch = fetches_whole_rows and fetch_then_drop or keeps_most and fetch_rows or fetch_field_first
    return fetch(shard, ...)
  end
end
