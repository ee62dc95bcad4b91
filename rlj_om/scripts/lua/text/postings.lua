-- Keeps the postings of a full-text index. It carries out the commands `POST set member...` and `UNPOST set member...`.
-- A member is `<words> <term> <term>:<count> ...`, NUL and a row's key. The postings change only when a member enters
-- or leaves the sorted set, so either command may run twice.
--
-- A posting says that one row has one term, in seven bytes: the row's number, how often it has the term, and how many
-- words it has. The hash `set..POSTINGS` has for each term a "head" (in the field `term`) with the least number that
-- belongs in it and the newest postings; "sealed chunks" of older ones (`term <limit>`), each with numbers below its
-- limit; and a "directory" of those limits (`term `). Its field `#<number>` has a row's key. The sorted set
-- `set..TERMS` lists the terms.
--
-- Expects in scope, or includes:
--   text/layout.lua: all of it
--#include text/layout
--#constants POSTINGS TERMS

local FULL_HEAD_BYTES = NUMBER_BYTES + POSTINGS_IN_A_CHUNK * POSTING_BYTES
local TERMS_PER_COMMAND = 500
local EMPTY_HEAD = struct.pack(NUMBER_FORMAT, 0)

-- Runs a command on a key, unless there are no arguments for it.
local function call_unless_empty(command, key, arguments)
  return arguments[1] and redis.call(command, key, unpack(arguments)) or {}
end

-- Returns a member's key, its number of words, and its terms in batches. A batch has `counts` beside its terms.
local function parse_member(member)
  local terms_end = member:find('\0', 1, true)
  local length, terms = member:sub(1, terms_end - 1):match('^(%d*) ?(.*)')
  local batches, batch, size = {}, nil, TERMS_PER_COMMAND
  for term, count in terms:gmatch('([^ :]+):?(%d*)') do
    if size == TERMS_PER_COMMAND then
      batch, size = { counts = {} }, 0
      batches[#batches + 1] = batch
    end
    size = size + 1
    batch[size], batch.counts[size] = term, count
  end
  return member:sub(terms_end + 1), tonumber(length) or 0, batches
end

-- Returns the field that holds a member's number. Another writer can leave a row with several members.
local function number_field(member)
  return '=' .. redis.sha1hex(member):sub(1, 20)
end

-- Gives a row the next free number. Returns it, and whether four bytes have been used up so that numbers start again.
local function new_row_number(hash, key)
  while true do
    local count = redis.call('HINCRBY', hash, LAST_NUMBER, 1)
    local number = count % (2 ^ 32 - 1)
    if redis.call('HSETNX', hash, string.format('#%d', number), key) == 1 then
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
  local hash, key, length, batches = set .. POSTINGS, parse_member(member)
  local postings_by_count, number, is_reused = {}, new_row_number(hash, key)
  redis.call('HSET', hash, number_field(member), number)
  redis.call('HINCRBY', hash, ALL_WORDS, length)
  for _, terms in ipairs(batches) do
    local heads, counts, changes, new_terms = redis.call('HMGET', hash, unpack(terms)), terms.counts, {}, {}
    for i = 1, #terms do
      local term, head, posting = terms[i], heads[i], postings_by_count[counts[i]]
      if not posting then
        posting = struct.pack(POSTING_FORMAT, number, math.min(tonumber(counts[i]) or 1, 255), math.min(length, 65535))
        postings_by_count[counts[i]] = posting
      end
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

-- Removes a row's postings for some terms, and whatever that leaves empty.
local function remove_postings(set, terms, number)
  local hash, packed_number = set .. POSTINGS, struct.pack(NUMBER_FORMAT, number)
  local fields, starts, places = {}, {}, {}
  for i = 1, #terms do
    fields[i] = terms[i] .. ' '
  end
  local directories = redis.call('HMGET', hash, unpack(fields))
  for i = 1, #terms do
    fields[i], starts[i], places[i] = posting_field(terms[i], directories[i], number)
  end
  local values, changes, size, emptied, gone_terms = redis.call('HMGET', hash, unpack(fields)), {}, 0, {}, {}
  for i = 1, #terms do
    local field, postings = fields[i], values[i]
    local at = postings and find_posting(postings, starts[i], packed_number)
    if at then
      postings = postings:sub(1, at - 1) .. postings:sub(at + POSTING_BYTES)
      if postings == '' then -- a sealed chunk, since a head starts with a number
        emptied[#emptied + 1] = field
        field, postings = terms[i], forget_chunk(hash, terms[i], directories[i], places[i])
      end
      if postings == EMPTY_HEAD then
        emptied[#emptied + 1], gone_terms[#gone_terms + 1] = field, field
      else
        changes[size + 1], changes[size + 2], size = field, postings, size + 2
      end
    end
  end
  call_unless_empty('HSET', hash, changes)
  call_unless_empty('HDEL', hash, emptied)
  call_unless_empty('ZREM', set .. TERMS, gone_terms)
end

-- Removes the postings of a member that has left the set.
local function unpost(set, member)
  local hash, field = set .. POSTINGS, number_field(member)
  local number = redis.call('HGET', hash, field)
  if number then
    local _, length, batches = parse_member(member)
    for _, terms in ipairs(batches) do
      remove_postings(set, terms, tonumber(number))
    end
    redis.call('HDEL', hash, field, '#' .. number)
    redis.call('HINCRBY', hash, ALL_WORDS, 0 - length)
  end
end

-- Runs the POST or UNPOST command in ARGV[at + 1..last].
local function apply_postings_command(at, last)
  local is_posting, set = ARGV[at + 1] == 'POST', ARGV[at + 2]
  for i = at + 3, last do
    if is_posting and redis.call('ZADD', set, '0', ARGV[i]) == 1 then
      post(set, ARGV[i])
    elseif not is_posting and redis.call('ZREM', set, ARGV[i]) == 1 then
      unpost(set, ARGV[i])
    end
  end
  if not is_posting and redis.call('ZCARD', set) == 0 then -- an empty table leaves no key behind
    redis.call('HDEL', set .. POSTINGS, LAST_NUMBER, ALL_WORDS)
  end
end
