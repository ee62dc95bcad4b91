-- Keeps the postings of a full-text index. It carries out these commands:
--   POST set member...             Adds members.
--   UNPOST set member...           Removes members.
--   REPOST set (old new terms)...  Replaces a row's member, and rewrites only the postings of `terms`.
-- A member is `<words> <outline> <term> <term>:<count> ...`, NUL and a row's key. `words` is the text's length, and the
-- outline has a hash of each word, by which phrases are found. Terms have no capitals, so to save a byte a member
-- spells a space and a small letter as that letter's capital.
-- The postings change only when a member enters or leaves the sorted set, so any command may run twice.
--
-- A posting says that one row has one term, in seven bytes: the row's number, how often it has the term, and how many
-- words it has. The hash `set..POSTINGS` has for each term a "head" (in the field `term`) with the least number that
-- belongs in it and the newest postings; "sealed chunks" of older ones (`term <limit>`), each with numbers below its
-- limit; and a "directory" of those limits (`term `). Its field `#<number>` has a row's outline, NUL and its key. The
-- sorted set `set..TERMS` lists the terms.
--
-- Expects in scope, or includes:
--   text/layout.lua: all of it
--#include text/layout
--#constants POSTINGS TERMS

local FULL_HEAD_BYTES = NUMBER_BYTES + POSTINGS_IN_A_CHUNK * POSTING_BYTES
local OVERFULL_BYTES = 10 * FULL_HEAD_BYTES -- edits may add to a head or a chunk until it is this long
local TERMS_PER_COMMAND = 500
local EMPTY_HEAD = struct.pack(NUMBER_FORMAT, 0)

local SPACE_AND_LETTER = {} -- that each capital stands for
for code = 65, 90 do
  SPACE_AND_LETTER[string.char(code)] = string.char(32, code + 32)
end

-- Runs a command on a key, unless there are no arguments for it.
local function call_unless_empty(command, key, arguments)
  return arguments[1] and redis.call(command, key, unpack(arguments)) or {}
end

-- Returns a member's number of words, the text that its field `#<number>` holds, and its terms as one text.
local function parse_member(member)
  local terms_end = member:find('\0', 1, true)
  local _, terms_start, length, outline = member:find('^(%d*) ?([^ %z]*)')
  return tonumber(length) or 0, outline .. member:sub(terms_end), member:sub(terms_start + 1, terms_end - 1)
end

-- Splits a text of terms into batches. A batch is a list of terms, with their `counts` beside it, which are empty for 1.
local function term_batches(terms)
  terms = terms:gsub('[A-Z]', SPACE_AND_LETTER)
  local batches, batch, size = {}, nil, TERMS_PER_COMMAND
  for term, count in terms:gmatch('([^ :]+):?(%d*)') do
    if size == TERMS_PER_COMMAND then
      batch, size = { counts = {} }, 0
      batches[#batches + 1] = batch
    end
    size = size + 1
    batch[size], batch.counts[size] = term, count
  end
  return batches
end

-- Returns a table that gives a row's posting for each count of a batch, and an empty text for the count 0.
local function postings_by_count(number, length)
  return setmetatable({ ['0'] = '' }, {
    __index = function(made, count)
      made[count] = struct.pack(POSTING_FORMAT, number, math.min(tonumber(count) or 1, 255), math.min(length, 65535))
      return made[count]
    end,
  })
end

-- Returns the field that holds a member's number. Another writer can leave a row with several members.
local function number_field(member)
  return '=' .. redis.sha1hex(member):sub(1, 20)
end

-- Gives a row the next free number. Returns it, and whether four bytes have been used up so that numbers start again.
local function new_row_number(hash, outline_and_key)
  while true do
    local count = redis.call('HINCRBY', hash, LAST_NUMBER, 1)
    local number = count % (2 ^ 32 - 1)
    if redis.call('HSETNX', hash, row_field(number), outline_and_key) == 1 then
      return number, number ~= count
    end
  end
end

-- Moves a full head's postings to a sealed chunk, and returns the new head. With `is_in_order`, the last is the highest.
local function seal(hash, term, head, is_in_order)
  local limit = 0
  for at = is_in_order and #head - POSTING_BYTES + 1 or NUMBER_BYTES + 1, #head, POSTING_BYTES do
    limit = math.max(limit, struct.unpack(NUMBER_FORMAT, head, at) + 1)
  end
  local packed_limit = struct.pack(NUMBER_FORMAT, limit)
  local directory = (redis.call('HGET', hash, term .. ' ') or '') .. packed_limit
  redis.call('HSET', hash, chunk_field(term, packed_limit, 1), head:sub(NUMBER_BYTES + 1), term .. ' ', directory)
  return packed_limit
end

-- Adds a posting to the sealed chunk that its number belongs in. Only a number that is used again belongs in one.
local function add_to_sealed_chunk(hash, term, number, posting)
  local field = posting_field(term, redis.call('HGET', hash, term .. ' '), number)
  redis.call('HSET', hash, field, (redis.call('HGET', hash, field) or '') .. posting)
end

-- Adds the postings of a member that has entered the set.
local function post(set, member)
  local hash, length, outline_and_key, all_terms = set .. POSTINGS, parse_member(member)
  local number, is_reused = new_row_number(hash, outline_and_key)
  local posting_for = postings_by_count(number, length)
  redis.call('HSET', hash, number_field(member), number)
  redis.call('HINCRBY', hash, ALL_WORDS, length)
  for _, terms in ipairs(term_batches(all_terms)) do
    local heads, counts, changes, new_terms = redis.call('HMGET', hash, unpack(terms)), terms.counts, {}, {}
    for i = 1, #terms do
      local term, head, posting = terms[i], heads[i], posting_for[counts[i]]
      if not head then
        head = EMPTY_HEAD .. posting
        new_terms[#new_terms + 1] = '0'
        new_terms[#new_terms + 1] = term
      elseif is_reused and number < struct.unpack(NUMBER_FORMAT, head) then
        add_to_sealed_chunk(hash, term, number, posting)
      elseif #head + POSTING_BYTES >= FULL_HEAD_BYTES then
        head = seal(hash, term, head .. posting, not is_reused)
      else
        head = head .. posting
      end
      changes[2 * i - 1], changes[2 * i] = term, head
    end
    redis.call('HSET', hash, unpack(changes))
    call_unless_empty('ZADD', set .. TERMS, new_terms)
  end
end

-- Removes an emptied chunk's limit from its term's directory, so that the next chunk or the head takes over its numbers.
-- Returns the term's new head.
local function forget_chunk(hash, term, directory, place)
  directory = directory:sub(1, place - 1) .. directory:sub(place + NUMBER_BYTES)
  if directory == '' then
    redis.call('HDEL', hash, term .. ' ')
  else
    redis.call('HSET', hash, term .. ' ', directory)
  end
  local least_number = directory == '' and EMPTY_HEAD or directory:sub(-NUMBER_BYTES)
  return least_number .. (redis.call('HGET', hash, term) or ''):sub(NUMBER_BYTES + 1)
end

-- Finds where a row's postings for some terms belong. Returns four lists, which have for each term: the field of the head
-- or chunk, the byte at which its postings start, the term's directory, and for a chunk its place in that directory.
local function locate_postings(hash, terms, number)
  local directory_fields, fields, starts, places = {}, {}, {}, {}
  for i = 1, #terms do
    directory_fields[i] = terms[i] .. ' '
  end
  local directories = redis.call('HMGET', hash, unpack(directory_fields))
  for i = 1, #terms do
    fields[i], starts[i], places[i] = posting_field(terms[i], directories[i], number)
  end
  return fields, starts, directories, places
end

-- Gives a row the postings `posting_for[count]` for a batch of terms, and removes whatever that leaves empty.
-- An empty posting removes the row's, and with no `posting_for` they all go.
-- Returns false if it would add to an overfull head or chunk. It has then changed nothing, as long as the terms that
-- the row gains come before those that it loses.
local function rewrite_postings(set, terms, number, posting_for)
  local hash, packed_number, counts = set .. POSTINGS, struct.pack(NUMBER_FORMAT, number), terms.counts
  local fields, starts, directories, places = locate_postings(hash, terms, number)
  local values, changes, size = redis.call('HMGET', hash, unpack(fields)), {}, 0
  local emptied, gone_terms, new_terms, sub = {}, {}, {}, string.sub
  for i = 1, #terms do
    local field, postings, posting = fields[i], values[i], posting_for and posting_for[counts[i]] or ''
    local at = postings and find_posting(postings, starts[i], packed_number)
    if at then -- the row has a posting to replace or remove
      postings = sub(postings, 1, at - 1) .. posting .. sub(postings, at + POSTING_BYTES)
    elseif posting == '' then
      postings = nil -- there is nothing to remove
    elseif postings and #postings >= OVERFULL_BYTES then
      return false
    elseif postings then -- the row gains a term, and the postings stay in order
      at = place_above(postings, starts[i], POSTING_BYTES, number)
      postings = sub(postings, 1, at - 1) .. posting .. sub(postings, at)
    else -- the field does not exist yet
      postings = places[i] and posting or EMPTY_HEAD .. posting
      new_terms[#new_terms + 1] = '0'
      new_terms[#new_terms + 1] = terms[i]
    end
    if postings == '' then -- a sealed chunk, since a head starts with a number
      emptied[#emptied + 1] = field
      field, postings = terms[i], forget_chunk(hash, terms[i], directories[i], places[i])
    end
    if postings == EMPTY_HEAD then -- no row has the term any more
      emptied[#emptied + 1], gone_terms[#gone_terms + 1] = field, field
    elseif postings then
      changes[size + 1], changes[size + 2], size = field, postings, size + 2
    end
  end
  call_unless_empty('HSET', hash, changes)
  call_unless_empty('HDEL', hash, emptied)
  call_unless_empty('ZADD', set .. TERMS, new_terms)
  call_unless_empty('ZREM', set .. TERMS, gone_terms)
  return true
end

-- Removes the postings of a member that has left the set.
local function unpost(set, member)
  local hash, field = set .. POSTINGS, number_field(member)
  local number = tonumber(redis.call('HGET', hash, field))
  if number then
    local length, _, all_terms = parse_member(member)
    for _, terms in ipairs(term_batches(all_terms)) do
      rewrite_postings(set, terms, number, nil)
    end
    redis.call('HDEL', hash, field, row_field(number))
    redis.call('HINCRBY', hash, ALL_WORDS, 0 - length)
  end
end

-- Hands the number and the postings of a member that has left the set to the row's new member, which has entered it.
-- `changed_terms` lists the terms whose postings differ, and last those that the row has lost, with the count 0.
local function repost(set, old, new, changed_terms)
  local hash, old_field = set .. POSTINGS, number_field(old)
  local number = tonumber(redis.call('HGET', hash, old_field))
  if not number then
    return post(set, new)
  end
  local old_length = parse_member(old)
  local length, outline_and_key = parse_member(new)
  local posting_for, batches = postings_by_count(number, length), term_batches(changed_terms)
  for done, terms in ipairs(batches) do
    if not rewrite_postings(set, terms, number, posting_for) then
      -- A chunk cannot be split while others may be reading it, so the row takes a new number.
      for i = 1, done - 1 do
        rewrite_postings(set, batches[i], number, nil)
      end
      unpost(set, old)
      return post(set, new)
    end
  end
  redis.call('HDEL', hash, old_field)
  redis.call('HSET', hash, number_field(new), number, row_field(number), outline_and_key)
  redis.call('HINCRBY', hash, ALL_WORDS, length - old_length)
end

-- Takes the member `old` out of the set and puts `new` in, with their postings. Either may be nil. If neither is,
-- `changed_terms` lists the terms whose postings differ.
local function replace_member(set, old, new, changed_terms)
  local has_left = old and redis.call('ZREM', set, old) == 1
  local has_entered = new and redis.call('ZADD', set, '0', new) == 1
  if has_left and has_entered then
    repost(set, old, new, changed_terms)
  elseif has_left then
    unpost(set, old)
  elseif has_entered then
    post(set, new)
  end
end

-- Runs the POST, UNPOST or REPOST command in ARGV[at + 1..last].
local function apply_postings_command(at, last)
  local command, set = ARGV[at + 1], ARGV[at + 2]
  for i = at + 3, last, command == 'REPOST' and 3 or 1 do
    if command == 'POST' then
      replace_member(set, nil, ARGV[i])
    elseif command == 'UNPOST' then
      replace_member(set, ARGV[i], nil)
    else
      replace_member(set, ARGV[i], ARGV[i + 1], ARGV[i + 2])
    end
  end
  if command == 'UNPOST' and redis.call('ZCARD', set) == 0 then -- an empty table leaves no key behind
    redis.call('HDEL', set .. POSTINGS, LAST_NUMBER, ALL_WORDS)
  end
end
