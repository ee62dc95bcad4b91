-- Finds rows through a full-text index, and reads its postings for the client to rank.
-- It defines the ops whose names start with `text_`; read/page.lua says what a step and an estimate take and return.
--
-- A `word` is what one word of a search may match: {terms, ranges}. `terms` are listed outright, and `ranges` has the
-- two bounds, in turn, of each run of the index's terms that start with a prefix.
--
-- A lookup is a list of parts, each a table whose `op` names its kind. run_step[op] does a little of a part, adds rows
-- to `page.docs` (at most `page.most`) and notes its progress in the part, often as `from`. It returns whether the part
-- is finished, and perhaps another part to do first. estimate_rows[op] returns about how many rows a part names. Steps
-- subtract what they do from `work_left`, the script's budget, in which a small row costs 1.
--
-- A posting says that one row has one term, and begins with the row's number. The hash `set..POSTINGS` has for each
-- term a "head" (in the field `term`) with a four-byte number and the newest postings, "sealed chunks" of older ones,
-- and a "directory" of those chunks (`term `). Its field `#<number>` has a row's key, and `set..TERMS` lists the terms.
--
-- Expects in scope, or includes:
--   lib/common.lua: call
--   lookups/rows.lua: ROWS_PER_COMMAND, fetch_rows
--   read/page.lua: add_to_page, estimate_rows, rows_to_fetch, run_step, work_left
--   text/layout.lua: all of it
-- lib/shard.lua describes the fields of a `shard`.
--#include text/layout
--#constants POSTINGS TERMS

local TERMS_AT_ONCE = 250
local CHUNKS_AT_ONCE = 500
local MAX_PROBED_TERMS = 8 -- a word with more terms is left for the client to test
local MAX_SIZED_BATCHES = 8 -- of a word's terms, after which it is taken to be common

-- Takes the next few terms out of a word, and returns {term, head, directory} for each that the index has.
local function take_terms(set, word)
  local terms = {}
  for i = 1, math.min(#word.terms, TERMS_AT_ONCE) do
    terms[i] = table.remove(word.terms)
  end
  local ranges = word.ranges
  while ranges[1] and #terms < TERMS_AT_ONCE do
    local high, low, room = table.remove(ranges), table.remove(ranges), TERMS_AT_ONCE - #terms
    local listed = call('ZRANGEBYLEX', set .. TERMS, low, high, 'LIMIT', 0, room)
    for _, term in ipairs(listed) do
      terms[#terms + 1] = term
    end
    if #listed == room then -- the range may have more
      ranges[#ranges + 1] = '(' .. listed[room]
      ranges[#ranges + 1] = high
    end
    work_left = work_left - 1
  end
  local fields, found = {}, {}
  for i, term in ipairs(terms) do
    fields[2 * i - 1], fields[2 * i] = term, term .. ' '
  end
  local values = fields[1] and call('HMGET', set .. POSTINGS, unpack(fields))
  for i, term in ipairs(terms) do
    found[#found + 1] = values[2 * i - 1] and { term = term, head = values[2 * i - 1], directory = values[2 * i] or '' }
      or nil
  end
  work_left = work_left - 1 - #terms
  return found
end

-- Tells whether all of a word's terms have been taken.
local function is_used_up(word)
  return not (word.terms[1] or word.ranges[1])
end

-- Returns a copy of a word, from which terms can be taken without changing the original.
local function copy_of(word)
  local terms = {}
  for i, term in ipairs(word.terms) do
    terms[i] = term
  end
  return { terms = terms, ranges = { unpack(word.ranges) } }
end

-- Adds the fields of a term's sealed chunks to a list.
local function list_chunks(found, fields)
  for at = 1, #found.directory, NUMBER_BYTES do
    fields[#fields + 1] = chunk_field(found.term, (struct.unpack(NUMBER_FORMAT, found.directory, at)))
  end
end

-- Returns the next postings of a part's `word` as one string, and whether they are its last.
-- A head is read at one instant with its directory, so no posting is missed though the head is sealed meanwhile.
local function next_postings(set, part, most_chunks)
  local pieces, fields = {}, {}
  part.chunks = part.chunks or {}
  if not part.chunks[1] then
    for i, found in ipairs(take_terms(set, part.word)) do
      pieces[i] = found.head:sub(NUMBER_BYTES + 1)
      list_chunks(found, part.chunks)
    end
  end
  for i = 1, math.min(#part.chunks, most_chunks) do
    fields[i] = table.remove(part.chunks)
  end
  for _, chunk in ipairs(fields[1] and call('HMGET', set .. POSTINGS, unpack(fields)) or {}) do
    pieces[#pieces + 1] = chunk or nil
  end
  local postings = table.concat(pieces)
  work_left = work_left - #fields / 2 - #postings / 1000
  return postings, not part.chunks[1] and is_used_up(part.word)
end

-- Puts a part's {index, word, label} next postings into the page, after its label, in place of documents.
function run_step.text_postings(shard, part, page)
  local postings, finished = next_postings(shard.prefix .. part.index, part, CHUNKS_AT_ONCE)
  page.docs[#page.docs + 1] = part.label
  page.docs[#page.docs + 1] = postings
  return finished
end

-- Puts the numbers of rows and of words in a part's {index, label} index into the page, after its label.
function run_step.text_totals(shard, part, page)
  local set = shard.prefix .. part.index
  page.docs[#page.docs + 1] = part.label
  page.docs[#page.docs + 1] = call('ZLEXCOUNT', set, '-', '+') .. ' ' .. (call('HGET', set .. POSTINGS, ALL_WORDS) or 0)
  return true
end

-- Reads the next rows of a part {index, numbers, from}. `numbers` lists rows' numbers under each shard's prefix.
function run_step.text_rows(shard, part, page)
  local numbers, first, fields, keys = part.numbers[shard.prefix] or {}, part.from or 1, {}, {}
  for i = 1, math.min(#numbers - first + 1, rows_to_fetch(shard, page), ROWS_PER_COMMAND) do
    fields[i] = string.format('#%d', numbers[first + i - 1])
  end
  for _, key in ipairs(fields[1] and call('HMGET', shard.prefix .. part.index .. POSTINGS, unpack(fields)) or {}) do
    keys[#keys + 1] = key or nil
  end
  if keys[1] then
    add_to_page(shard, page, fetch_rows(shard, keys, 1, #keys))
  end
  part.from, work_left = first + #fields, work_left - #fields
  return part.from > #numbers
end

-- Goes on to read the rows of the postings in the page if they are few, for a part {index, label, most, foreign}.
-- The rows follow the label. `foreign` lists the part, if there is one, that finds the rows which have no postings.
function run_step.text_few_rows(shard, part, page)
  local docs, numbers, seen, bytes = page.docs, {}, {}, 0
  for i = 4, #docs, 2 do -- the totals come first
    bytes = bytes + #docs[i]
  end
  if bytes > part.most * POSTING_BYTES then
    return true
  end
  for i = 4, #docs, 2 do
    for at = 1, #docs[i], POSTING_BYTES do
      local number = struct.unpack(NUMBER_FORMAT, docs[i], at)
      if not seen[number] then
        numbers[#numbers + 1], seen[number] = number, true
      end
    end
  end
  docs[#docs + 1] = part.label
  part.op, part.numbers = 'text_rows', { [shard.prefix] = numbers }
  return false, part.foreign[1]
end

-- Returns how many rows the part names.
function estimate_rows.text_rows(shard, part)
  return #(part.numbers[shard.prefix] or {})
end

-- Returns about how many postings a word has, and its terms that the index has, unless it has too many to tell.
local function measure_word(set, word)
  local rest, size, terms = copy_of(word), 0, {}
  for _ = 1, MAX_SIZED_BATCHES do
    for _, found in ipairs(take_terms(set, rest)) do
      size = size + (#found.head - NUMBER_BYTES) / POSTING_BYTES + #found.directory / NUMBER_BYTES * POSTINGS_IN_A_CHUNK
      terms[#terms + 1] = found.term
    end
    if is_used_up(rest) then
      return size, terms
    end
  end
  return math.max(size, call('ZLEXCOUNT', set, '-', '+'))
end

-- Returns a part {index, words} as a walk over its rarest word, and about how many rows have that word.
local function plan_walk(shard, part)
  local set, measured = shard.prefix .. part.index, {}
  for i, word in ipairs(part.words) do
    local size, terms = measure_word(set, word)
    measured[i] = { size = size, word = terms and { terms = terms, ranges = {} } or copy_of(word), terms = terms }
  end
  table.sort(measured, function(a, b)
    return a.size < b.size
  end)
  local also = {}
  for i = 2, #measured do
    local terms = measured[i].terms
    also[#also + 1] = terms and #terms <= MAX_PROBED_TERMS and terms or nil
  end
  return { op = 'text_walk', index = part.index, word = measured[1].word, also = also }, measured[1].size
end

-- Turns a part {index, words} into a walk that finds the rows which have every one of the words.
function run_step.text_match(shard, part)
  return true, (plan_walk(shard, part))
end

-- Returns about how many rows have the part's rarest word.
function estimate_rows.text_match(shard, part)
  return select(2, plan_walk(shard, part))
end

-- Returns those of the rows' numbers that have a posting for any of the terms.
local function numbers_with_any(set, terms, numbers)
  local lists, chunks, kept = take_terms(set, { terms = { unpack(terms) }, ranges = {} }), {}, {}
  for _, number in ipairs(numbers) do
    local packed_number = struct.pack(NUMBER_FORMAT, number)
    for _, found in ipairs(lists) do
      local limit, postings, first = chunk_limit(found.directory, number), found.head, NUMBER_BYTES + 1
      if limit then
        local field = chunk_field(found.term, limit)
        chunks[field] = chunks[field] or call('HGET', set .. POSTINGS, field) or ''
        postings, first = chunks[field], 1
      end
      if find_posting(postings, first, packed_number) then
        kept[#kept + 1] = number
        break
      end
    end
  end
  work_left = work_left - #numbers * #lists
  return kept
end

-- Goes through the next postings of a part {index, word, also, chunks}, and returns a part that reads their rows.
-- `also` has lists of terms, and a row must have a term of each list too.
function run_step.text_walk(shard, part)
  local set, numbers, seen = shard.prefix .. part.index, {}, {}
  local postings, finished
  repeat -- a long text is under many terms of a prefix, and must not be fetched once for each
    postings, finished = next_postings(set, part, 8)
    for at = 1, #postings, POSTING_BYTES do
      local number = struct.unpack(NUMBER_FORMAT, postings, at)
      if not seen[number] then
        numbers[#numbers + 1], seen[number] = number, true
      end
    end
    work_left = work_left - #postings / POSTING_BYTES / 4
  until finished or work_left <= 0 or #numbers >= ROWS_PER_COMMAND
  for _, terms in ipairs(part.also) do
    numbers = numbers[1] and numbers_with_any(set, terms, numbers) or numbers
  end
  return finished, numbers[1] and { op = 'text_rows', index = part.index, numbers = { [shard.prefix] = numbers } }
end
