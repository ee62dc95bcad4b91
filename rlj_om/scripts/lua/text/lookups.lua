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
-- For ranking, some steps put other things than rows into `page.docs`. Each comes after its part's `label`, a number by
-- which the client knows it. A part's `index` names `set`, a sorted set with a member for each indexed row.
--
-- A posting says that one row has one term, and begins with the row's number. The hash `set..POSTINGS` has for each
-- term a "head" (in the field `term`) with a four-byte number and the newest postings, "sealed chunks" of older ones,
-- and a "directory" of those chunks (`term `). `set..TERMS` lists the terms.
--
-- The hash's field `#<number>` has a row's outline, NUL and its key. An outline has one character for each word, in
-- order. A phrase comes as a `pattern` that is in the outline of every row that has the phrase, and of a few others.
--
-- Expects in scope, or includes:
--   lib/common.lua: call
--   lookups/definitions.lua: search_functions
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
  local term, directory, count = found.term, found.directory, #fields
  for place = 1, #directory, NUMBER_BYTES do
    count = count + 1
    fields[count] = chunk_field(term, directory, place)
  end
end

-- Returns the next postings of a part's `word` as a list of strings, whether they are its last, and their bytes.
-- Joining the strings here would cost more than reading them. A term's newest come first. `part.chunks` keeps the
-- fields of the sealed chunks that are still to be read.
-- A head is read at one instant with its directory, so no posting is missed though the head is sealed meanwhile.
local function next_postings(set, part, most_chunks)
  local pieces, fields, bytes = {}, {}, 0
  local chunks = part.chunks or {}
  if not chunks[1] then
    for i, found in ipairs(take_terms(set, part.word)) do
      pieces[i] = found.head:sub(NUMBER_BYTES + 1)
      list_chunks(found, chunks)
    end
  end
  local waiting, heads = #chunks, #pieces
  for i = 1, math.min(waiting, most_chunks) do
    fields[i], chunks[waiting + 1 - i] = chunks[waiting + 1 - i], nil
  end
  local sealed = fields[1] and call('HMGET', set .. POSTINGS, unpack(fields))
  for i = 1, #fields do
    pieces[heads + i] = sealed[i] or ''
  end
  for i = 1, #pieces do
    bytes = bytes + #pieces[i]
  end
  part.chunks, work_left = chunks, work_left - #fields / 2 - bytes / 1000
  return pieces, not chunks[1] and is_used_up(part.word), bytes
end

-- Adds the numbers of the rows in some strings of postings to a list, unless they are in the set `seen`.
local function list_numbers(pieces, numbers, seen)
  for _, postings in ipairs(pieces) do
    for at = 1, #postings, POSTING_BYTES do
      local number = struct.unpack(NUMBER_FORMAT, postings, at)
      if not seen[number] then
        numbers[#numbers + 1], seen[number] = number, true
      end
    end
  end
end

-- Puts a list of a part's {index, word, label} next postings into the page, after its label, in place of documents.
-- It counts them in `page.postings`, for `text_few_rows`.
function run_step.text_postings(shard, part, page)
  local pieces, finished, bytes = next_postings(shard.prefix .. part.index, part, CHUNKS_AT_ONCE)
  page.docs[#page.docs + 1] = part.label
  page.docs[#page.docs + 1] = pieces
  page.postings = (page.postings or 0) + bytes / POSTING_BYTES
  return finished
end

-- Puts a list into the page after a part's {index, label} label: the numbers of rows and of words in the index, and 1
-- if it has one entry for each row and no other. Only another library's writes, on `search`, can make that 0.
function run_step.text_totals(shard, part, page)
  local set = shard.prefix .. part.index
  local words = tonumber(call('HGET', set .. POSTINGS, ALL_WORDS)) or 0
  page.is_index_exact = not shard.search_index or search_functions().lists_every_row(shard, set)
  page.docs[#page.docs + 1] = part.label
  page.docs[#page.docs + 1] = { call('ZLEXCOUNT', set, '-', '+'), words, page.is_index_exact and 1 or 0 }
  return true
end

-- Returns the outline and the key, as one text, of each row of numbers[first..last], or false if the row is gone.
local function outlines_and_keys(set, numbers, first, last)
  local fields = {}
  for i = first, last do
    fields[i - first + 1] = row_field(numbers[i])
  end
  return fields[1] and call('HMGET', set .. POSTINGS, unpack(fields)) or {}
end

-- Puts a part's label into the page, and then a list with an item for each row in its `numbers`. That is what
-- `describe` gives for the row's outline and key, or 0 if the row is gone.
local function describe_rows(shard, part, page, describe)
  local items, bytes = {}, 0
  for i, row in ipairs(outlines_and_keys(shard.prefix .. part.index, part.numbers, 1, #part.numbers)) do
    items[i], bytes = row and describe(row) or 0, bytes + (row and #row or 0)
  end
  page.docs[#page.docs + 1] = part.label
  page.docs[#page.docs + 1] = items
  work_left = work_left - #items / 4 - bytes / 2000
  return true
end

-- Lists how often each row of a part {index, pattern, numbers, label} has the pattern in its outline. A match in its
-- key counts too, which is harmless in an upper bound.
function run_step.text_phrase_counts(shard, part, page)
  local pattern, find = part.pattern, string.find
  return describe_rows(shard, part, page, function(row)
    local count, at = 0, find(row, pattern)
    while at do
      count, at = count + 1, find(row, pattern, at + 1)
    end
    return count
  end)
end

-- Returns the key in a text that `outlines_and_keys` has given.
local function key_after_outline(row)
  return row:sub(row:find('\0', 1, true) + 1)
end

-- Lists the key of each row of a part {index, numbers, label}.
function run_step.text_keys(shard, part, page)
  return describe_rows(shard, part, page, key_after_outline)
end

-- Tells whether a row's outline has, for each phrase, one of the patterns in that phrase's list.
local function may_have_phrases(row, phrases)
  for _, patterns in ipairs(phrases) do
    local is_found = false
    for _, pattern in ipairs(patterns) do
      is_found = is_found or row:find(pattern)
    end
    if not is_found then
      return false
    end
  end
  return true
end

-- Reads the next rows of a part {index, numbers, phrases, from}. `numbers` lists rows' numbers under each shard's
-- prefix. If there are `phrases`, it skips the rows whose outlines lack one.
function run_step.text_rows(shard, part, page)
  local numbers, first, keys = part.numbers[shard.prefix] or {}, part.from or 1, {}
  local last = math.min(#numbers, first + math.min(rows_to_fetch(shard, page), ROWS_PER_COMMAND) - 1)
  for _, row in ipairs(outlines_and_keys(shard.prefix .. part.index, numbers, first, last)) do
    if row and (not part.phrases or may_have_phrases(row, part.phrases)) then
      keys[#keys + 1] = key_after_outline(row)
    end
  end
  if keys[1] then
    add_to_page(shard, page, fetch_rows(shard, keys, 1, #keys))
  end
  part.from, work_left = last + 1, work_left - (last + 1 - first)
  return part.from > #numbers
end

-- Goes on to read the rows of the postings in the page if they are few, for a part {index, label, most, foreign}.
-- The rows follow the label, in the order of their numbers. `foreign` lists the part, if there is one, that finds the
-- rows which have no postings.
function run_step.text_few_rows(shard, part, page)
  local docs, numbers, seen = page.docs, {}, {}
  if (page.postings or 0) > part.most then
    return true
  end
  for i = 4, #docs, 2 do -- the page has labels and lists in turn: first the totals, and then the postings
    list_numbers(docs[i], numbers, seen)
  end
  table.sort(numbers)
  docs[#docs + 1] = part.label
  part.op, part.numbers = 'text_rows', { [shard.prefix] = numbers }
  return false, not page.is_index_exact and part.foreign[1] or nil
end

-- Returns how many rows the part names.
function estimate_rows.text_rows(shard, part)
  return #(part.numbers[shard.prefix] or {})
end

-- Returns about how many postings a word has, and a list of its terms that the index has. A word with too many terms to
-- go through gives no list, and is taken to be in every row.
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

-- Returns a `text_walk` part for a part {index, words, phrases}, and about how many rows have its rarest word.
-- The walk goes through that word's postings, and checks each row for the other words (`also`) that have few terms.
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
  local walk = { op = 'text_walk', index = part.index, word = measured[1].word, also = also, phrases = part.phrases }
  return walk, measured[1].size
end

-- Turns a part {index, words, phrases} into a walk that finds the rows which have all the words, and may have all the
-- phrases. Each phrase is a list of patterns, of which any will do.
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
      -- The one chunk or head that could have this row's posting, and where the postings begin in it.
      local field, first, is_sealed = posting_field(found.term, found.directory, number)
      if is_sealed then
        chunks[field] = chunks[field] or call('HGET', set .. POSTINGS, field) or ''
      end
      if find_posting(is_sealed and chunks[field] or found.head, first, packed_number) then
        kept[#kept + 1] = number
        break
      end
    end
  end
  work_left = work_left - #numbers * #lists
  return kept
end

-- Goes through the next postings of a part {index, word, also, phrases, chunks}, and returns a part that reads their
-- rows. `also` has lists of terms, and a row must have a term of each list too.
function run_step.text_walk(shard, part)
  local set, numbers, seen = shard.prefix .. part.index, {}, {}
  local pieces, finished, bytes
  repeat -- a long text is under many terms of a prefix, and must not be fetched once for each
    pieces, finished, bytes = next_postings(set, part, 8) -- few chunks at a time, so as to stop near the budget
    list_numbers(pieces, numbers, seen)
    work_left = work_left - bytes / POSTING_BYTES / 4
  until finished or work_left <= 0 or #numbers >= ROWS_PER_COMMAND
  for _, terms in ipairs(part.also) do
    numbers = numbers[1] and numbers_with_any(set, terms, numbers) or numbers
  end
  local rows = { op = 'text_rows', index = part.index, numbers = { [shard.prefix] = numbers }, phrases = part.phrases }
  return finished, numbers[1] and rows
end
