-- Runs a lookup and collects its rows into a page, within the script's budget of work.
-- A page is {docs, most, sifting, fetch}: the documents so far, how many rows it may take, perhaps a means to drop rows
-- by their keys before they are fetched, which read/sieve.lua makes, and perhaps a function in place of `fetch_rows`.
--
-- A `sifting` has `sift`, which returns the keys that are worth fetching, and counts the keys `tested` and `kept`. The
-- page ends after `most_tested`. With `dropped_keys_take_room`, a dropped key counts towards `most` as a row does.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
--
-- Expects in scope, or includes:
--   lookups/rows.lua: ROWS_PER_COMMAND, fetch_rows
--   read/screen.lua: screened_fetch
-- lib/shard.lua describes the fields of a `shard`.
--#include lookups/rows
--#include lookups/members

local FIRST_FETCH_ROWS = 32 -- rows for the first command, before it is known how large they are
local work_left = 0 -- what is left of the budget; a small row in a hash costs 1
local max_search_results = 10000 -- the most rows that one RediSearch query may name; hosts cap it there

-- Returns how many rows to fetch next: at least one, and no more than the page and the budget have room for.
-- `row_cost` is the work that a row took in the last fetch. `max_rows_per_fetch` is set if the table has wide rows.
local function rows_to_fetch(shard, page)
  local rows = shard.cache.row_cost and work_left / shard.cache.row_cost or math.min(FIRST_FETCH_ROWS, work_left)
  rows = math.min(page.most - #page.docs, rows)
  if page.sifting then -- take more keys, going by the share of those tested so far that it has kept
    rows = math.min(rows * (page.sifting.tested + 1) / (page.sifting.kept + 1), work_left)
  end
  return math.max(1, math.floor(math.min(rows, shard.cache.max_rows_per_fetch or rows)))
end

-- Adds fetched documents to the page, skipping absent rows, and charges them to the budget.
local function add_to_page(shard, page, docs)
  local all, count, bytes = page.docs, #page.docs, 0
  for i = 1, #docs do
    local doc = docs[i]
    if doc then
      count = count + 1
      all[count] = doc
      bytes = bytes + #doc
    end
  end
  local backend_factor = shard.row_prefix and 2.5 or 1 -- a row that is a key of its own costs more
  -- Each row costs 1, and 1 more for every 400 bytes.
  local spent = (#docs + bytes / 400) * backend_factor
  work_left = work_left - spent
  if bytes > 0 then
    shard.cache.row_cost = spent / #docs
  end
end

-- Adds the rows of keys[first..last] to the page, less those that its sieves drop.
-- The keys are primary keys, or with `named` Redis keys. `fetch` may take the place of the page's own.
local function fetch_into_page(shard, page, keys, first, last, named, fetch)
  local sifting = page.sifting
  if sifting then
    keys = sifting.sift(keys, first, last, named)
    if sifting.dropped_keys_take_room then
      page.most = page.most - (last - first + 1 - #keys)
    end
    first, last = 1, #keys
    if sifting.tested >= sifting.most_tested then
      page.most = 0 -- which ends the page
    end
  end
  if first <= last then
    add_to_page(shard, page, (fetch or page.fetch or fetch_rows)(shard, keys, first, last, named))
  end
end

-- A lookup is a list of parts, each with an `op`, and these two tables have a function for each op.
-- run_step[op](shard, part, page) does a little of the part, and notes in the part how far it has come. It returns true
-- when that finishes the part. A second result is another part, to do before going on.
-- estimate_rows[op](shard, part) returns about how many rows the part names.
local run_step, estimate_rows = {}, {}
local define_op -- define_op(shard, op) adds an op to them; see lookups/definitions.lua

-- Reads the next rows of a part {keys, named, from, screen}. The keys are primary keys, or with `named` Redis keys.
-- A `screen` drops the rows that have none of some values in a field.
function run_step.get(shard, part, page)
  local fetch
  if part.screen then
    --#include read/screen
    fetch = screened_fetch(part.screen)
  end
  local first = part.from or 1
  local last = math.min(#part.keys, first + math.min(rows_to_fetch(shard, page), ROWS_PER_COMMAND) - 1)
  fetch_into_page(shard, page, part.keys, first, last, part.named, fetch)
  part.from = last + 1
  return last == #part.keys
end

-- Returns the number of keys.
function estimate_rows.get(_, part)
  return #part.keys
end

-- Works through `parts` until they or the budget run out, or `most` rows are found.
-- Returns the documents, and the parts that are left.
local function run_lookup(shard, parts, most, sifting, fetch)
  local page = { docs = {}, most = most, sifting = sifting, fetch = fetch }
  while #parts > 0 and work_left > 0 and #page.docs < page.most do
    local part = parts[1]
    if not run_step[part.op] then
      define_op(shard, part.op)
    end
    local finished, next_part = run_step[part.op](shard, part, page)
    if finished then
      table.remove(parts, 1)
    end
    if next_part then
      table.insert(parts, 1, next_part)
    end
  end
  return page.docs, parts
end
