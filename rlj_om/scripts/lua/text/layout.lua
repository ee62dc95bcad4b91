-- The layout of a full-text index's postings, for the scripts that write and read them. docs/how-it-works/format.md describes it.
--
-- Each indexed row has a number. A posting is seven bytes: that number, how often the row has the term, and how many
-- words the row has. One hash holds them all, in three kinds of field:
--   `term`          The head: four bytes for the least number that belongs in it, and the postings from there on.
--   `term `         The directory: four bytes for each sealed chunk, with the least number that is past that chunk.
--   `term <limit>`  A sealed chunk, named by that number. Postings leave it, but never move to another field.
-- The hash's field `#<number>` has a row's outline, NUL and its key. An outline has a hash of each word, in order.

local POSTING_FORMAT, POSTING_BYTES = '<I4BI2', 7
local POSTINGS_IN_A_CHUNK = 53 -- which just fit an allocation of 384 bytes. Each write copies the heads of its terms
local NUMBER_FORMAT, NUMBER_BYTES = '<I4', 4
local LAST_NUMBER, ALL_WORDS = '!last', '!words' -- fields of the hash

local unpack_bytes, find_bytes, format = struct.unpack, string.find, string.format -- each runs for every term of a text

-- Returns the place of the first record whose number is above `number`, or else the place after the last record.
-- The records start at byte `first`. Each is `size` bytes and begins with a number, and they are in order of those.
local function place_above(records, first, size, number)
  local low, high = 0, (#records - first + 1) / size
  while low < high do
    local middle = (low + high) / 2
    middle = middle - middle % 1
    if unpack_bytes(NUMBER_FORMAT, records, first + middle * size) <= number then
      low = middle + 1
    else
      high = middle
    end
  end
  return first + low * size
end

-- Returns the field that has the outline and the key of the row with this number.
local function row_field(number)
  return format('#%d', number)
end

-- Returns the field of a term's sealed chunk, whose limit is at this place in a directory.
local function chunk_field(term, directory, place)
  return format('%s %d', term, (unpack_bytes(NUMBER_FORMAT, directory, place)))
end

-- Returns the field that a row's posting for a term belongs in, and the byte at which that field's postings start.
-- For a sealed chunk it also returns its place in the term's directory, which is false if the term has none.
local function posting_field(term, directory, number)
  local place = directory and place_above(directory, 1, NUMBER_BYTES, number)
  if place and place < #directory then
    return chunk_field(term, directory, place), 1, place
  end
  return term, NUMBER_BYTES + 1
end

-- Returns where a row's posting is among the postings that start at byte `first`, or nil. Its number is given packed.
local function find_posting(postings, first, packed_number)
  local at = find_bytes(postings, packed_number, first, true)
  while at and (at - first) % POSTING_BYTES ~= 0 do
    at = find_bytes(postings, packed_number, at + 1, true)
  end
  return at
end
