-- Script: reads one page of a query, within a budget of work. It runs a lookup, and then the joins that follow from
-- the rows found, which saves the client round trips. It writes nothing.
--
-- Argument: a ReadRequest as JSON, {shards, programs, budget, check_eviction, summary, measure}. A program is a lookup
--   with its joins. With `measure`, the programs are rival plans. The likeliest is run only if it reads few rows, and
--   the client chooses among them by the sizes that come back.
-- Result (ReadReply): a FoundRows for the lookup and one for each join, a ShardState for each shard, and the summary
--   and the sizes if they were asked for. After the first page, a ShardState has the old versions of the rows that have
--   changed meanwhile.
-- Errors: outdated, lost (the change log has a gap), wrongtype, refused, evicts, evicted, policy hidden, and those of
--   search/search_index.lua.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
-- `open_shard` stops as 'outdated' if the table's schema is not the one that the client knows. It adds `shard.cache`,
-- for this script's own notes, and `shard.reply`, for what the client is to be told.
--
-- A lookup is a list of `parts`, each a way to find some rows. `run_lookup` returns the documents that it finds, and
-- the parts that it could not finish within `work_left`, which go back to the client as `rest`. Shards are named by
-- their numbers in `request.shards`. A join's part looks rows up by its `keys`, which are texts if it has `text` and
-- otherwise whole numbers.
--
-- A read of several pages must see the rows as they were at its first page, its "instant". The change log, a stream of
-- the old versions of changed rows, lets the client undo what has happened since.
--
-- Expects in scope, or includes:
--   lib/common.lua: check_eviction_policy, run_script
--   lib/shard.lua: open_shard
--   log/read.lua: read_log
--   lookups/usable_keys.lua: is_usable_key, part_with_keys
--   read/page.lua: max_search_results, run_lookup, work_left
--   read/replies.lua: clock, has_expired_rows, new_index_health
--   read/screen.lua: screened_fetch
--   read/sieve.lua: new_sifting
--   read/shared.lua: lookup_size, rank_functions, table_size, work_budget
-- lib/shard.lua describes the fields of a `shard`.
--#include read/shared
--#include log/read
--#include lookups/usable_keys
--#record ReadReply
--#record ShardState
--#record FoundRows

local FEW_ROWS = 64 -- a join that a filter may make needless is run only for this many rows
local FEW_MATCHES = 128 -- and only until it has found this many

local request = cjson.decode(ARGV[1])
local shards = request.shards

-- Returns about how many rows each of the request's measurements names.
-- A measurement is {shard, parts}. One without `parts` asks for the size of the whole shard.
local function measure()
  local sizes = {}
  for number, asked in ipairs(request.measure) do
    local shard = shards[asked.shard]
    sizes[number] = math.ceil(asked.parts and lookup_size(shard, asked.parts) or table_size(shard))
  end
  return sizes
end

-- Returns the number of the program that is likeliest to be the cheapest, or 0 if a wrong guess would waste much.
-- `program.measurement` is the number of its size, and `program.most` the rows in its page. One that reads in order,
-- and so can stop early, has the number of results `wanted`. `cost_per_row` is what the client last expected the whole
-- plan to cost for each row of its lookup. One that has no rival may say how many are `few_rows`.
local function likeliest_program(sizes)
  local best, least_cost = 0, math.huge
  for number, program in ipairs(request.programs) do
    local size = sizes[program.measurement]
    -- Reading in order until `wanted` rows pass a filter beats that filter's own index above this many rows.
    local cost = program.wanted and math.sqrt(program.wanted * size) or size * (program.cost_per_row or 1)
    if cost < least_cost then
      local reads_few_rows = math.min(size, program.most) <= (program.few_rows or FEW_ROWS)
      best, least_cost = reads_few_rows and number or 0, cost
    end
  end
  return best
end

-- Returns the distinct values of the join's field in these documents, where they can serve as keys unchanged.
-- It leaves out those that are in the set `seen`, and adds the others to it.
-- The client looks up any others, and drops rows that it has no use for. So the first member of that name will do,
-- even an embedded model's, and no row need be decoded.
local function join_keys_in(docs, join, seen)
  local name, is_text, find, match = cjson.encode(join.field) .. ':', join.part.text, string.find, string.match
  local keys = {}
  for i = 1, #docs do
    local _, at = find(docs[i], name, 1, true)
    local value = at and match(docs[i], is_text and '^"([^"\\]*)"' or '^%d+', at + 1)
    if value and not seen[value] then
      seen[value] = true
      keys[#keys + 1] = is_usable_key(value, is_text) and value or nil
    end
  end
  work_left = work_left - #docs / 2
  return keys
end

-- Adds to `docs` the rows that they lead to, a whole level at a time, and returns the keys that it has looked up.
-- A recursion is {field, part, known, levels, most}: a join of the table with itself, the keys whose rows are in `docs`
-- already, and the most levels and rows to add.
local function add_further_levels(shard, docs, recursion)
  local seen, followed, room = {}, {}, recursion.most
  for _, key in ipairs(recursion.known) do
    seen[key] = true
  end
  local level = docs
  for _ = 1, recursion.levels do
    local keys, rest = join_keys_in(level, recursion, seen), nil
    if #keys == 0 then
      break
    end
    level, rest = run_lookup(shard, { part_with_keys(recursion.part, keys) }, room)
    if #rest > 0 then
      break
    end
    for _, key in ipairs(keys) do
      followed[#followed + 1] = key
    end
    for _, doc in ipairs(level) do
      docs[#docs + 1] = doc
    end
    room = room - #level
  end
  return followed
end

-- Runs a program's lookup and then its joins, and returns a FoundRows for each.
-- A join is {shard, source, field, part, eager, off}. It takes the values of `field` in the `source`-th list of rows
-- found so far, and looks them up with `part`. An `eager` join is run however many those rows are, and one that is
-- `off` is not run at all. Nor is one that is `sifted`, if the program's sieves have done its work.
-- A sieve tests an exists() on primary keys, so that rows which fail are not fetched. The lookup's FoundRows then tells
-- how many keys were `sifted`, and the `keys` that are sure to pass. A join's tells the `keys` that it looked up.
local function run_program(program)
  local shard = shards[program.shard]
  local sifting, fetch
  if program.sieves then
    --#include read/sieve
    sifting = new_sifting(program)
  end
  if program.screen then
    --#include read/screen
    fetch = screened_fetch(program.screen)
  end
  local docs, rest = run_lookup(shard, program.parts, program.most, sifting, fetch)
  local found = { docs }
  local root = { docs = docs, rest = #rest > 0 and cjson.encode(rest), skipped = shard.reply.skipped_rows }
  if sifting then
    root.sifted, root.keys = sifting.tested, sifting.passed[1] and cjson.encode(sifting.passed)
    root.verdicts = sifting.verdicts[1] and cjson.encode(sifting.verdicts)
  end
  local followed = program.recursion and #rest == 0 and add_further_levels(shard, docs, program.recursion)
  root.followed = followed and followed[1] and cjson.encode(followed)
  local pages = { FoundRows(root) }
  for number, join in ipairs(program.joins) do
    local source = found[join.source]
    local is_needless = join.off or join.sifted and sifting and #sifting.passed > 0
    local is_worthwhile = work_left > 0 and not is_needless and (join.eager or #source <= FEW_ROWS)
    local keys = is_worthwhile and join_keys_in(source, join, {}) or {}
    join.part.keys = keys
    local most = math.min(program.most_matches or math.huge, join.eager and math.huge or FEW_MATCHES)
    docs, rest = run_lookup(shards[join.shard], #keys > 0 and { join.part } or {}, most)
    found[number + 1] = docs
    pages[number + 1] = FoundRows({
      docs = docs,
      rest = #rest > 0 and cjson.encode(rest),
      keys = #keys > 0 and cjson.encode(keys),
    })
  end
  return pages
end

-- Notes what has been logged since the reader last heard, and at most how many rows have changed since its instant.
-- `read_log` gives the id of the last entry that it read, and the changed rows' keys and old documents, joined by NUL.
local function follow_log(shard)
  shard.reply.log_reached, shard.reply.old_rows = read_log(shard)
  -- A row is two items: its key and its old document.
  local items, separator = 1, shard.reply.old_rows:find('\0', 1, true)
  while separator and items < 1000 do
    items, separator = items + 1, shard.reply.old_rows:find('\0', separator + 1, true)
  end
  local too_many_to_count = separator or shard.reply.log_reached ~= shard.reply.log_position
  shard.cache.changed_rows = too_many_to_count and math.huge or shard.cache.changed_rows + math.floor(items / 2)
end

return run_script(function()
  if request.check_eviction then
    check_eviction_policy()
  end
  for _, shard in ipairs(shards) do
    open_shard(shard)
    -- `since` is the reader's place in the change log, which it has from its second page on.
    if shard.since then
      follow_log(shard)
    else
      has_expired_rows(shard) -- which notes its answer in `shard.reply`, and sets `clock` if any row has a deadline
    end
  end
  local sizes = request.measure and measure()
  local chosen = sizes and likeliest_program(sizes) or 1
  work_budget, work_left = request.budget, request.budget
  max_search_results = math.min(max_search_results, 2 * request.budget)
  local pages = request.programs[chosen] and run_program(request.programs[chosen]) or {}
  -- A summary is counts or sums that the indexes give without the rows' being read.
  local summary = request.summary and rank_functions().summarize(shards[request.summary.shard], request.summary)
  local states = {}
  for number, shard in ipairs(shards) do
    states[number] = ShardState({
      position = shard.reply.log_position,
      reached = shard.reply.log_reached or shard.reply.log_position,
      changes = shard.reply.old_rows or '',
      due = shard.reply.has_expired_rows,
      wasted = shard.reply.wasted_work,
      size = shard.reply.indexed_rows,
      health = new_index_health(shard),
    })
  end
  return ReadReply({
    status = 'ok',
    chosen = chosen,
    clock = clock,
    work = request.budget - work_left,
    shards = states,
    pages = pages,
    summary = summary,
    sizes = sizes,
  })
end)
