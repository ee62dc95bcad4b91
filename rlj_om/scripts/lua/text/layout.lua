-- The layout of a full-text index's postings, for the scripts that write and read them. docs/how-it-works/format.md describes it.
--
-- Each indexed row has a number. A posting is seven bytes: that number, how often the row has the term, and how many
-- words the row has. One hash holds them all, in three kinds of field:
--   `term`          The head: four bytes for the least number that belongs in it, and the postings from there on.
--   `term `         The directory: four bytes for each sealed chunk, with the least number that is past that chunk.
--   `term <limit>`  A sealed chunk, named by that number. Postings leave it, but never move to another field.

local POSTING_FORMAT, POSTING_BYTES = '<I4BI2', 7
local POSTINGS_IN_A_CHUNK = 53 -- which just fit an allocation of 384 bytes. Each write copies the heads of its terms
local NUMBER_FORMAT, NUMBER_BYTES = '<I4', 4
local LAST_NUMBER, ALL_WORDS = '!last', '!words' -- fields of the hash. `#<number>` has a row's key

-- Returns the limit of the sealed chunk that a row's number belongs in and its place in the directory, or nil.
local function chunk_limit(directory, number)
  local low, high = 0, #directory / NUMBER_BYTES
  while low < high do
    local middle = math.floor((low + high) / 2)
    if struct.unpack(NUMBER_FORMAT, directory, middle * NUMBER_BYTES + 1) <= number then
      low = middle + 1
    else
      high = middle
    end
  end
  local at = low * NUMBER_BYTES + 1
  if at <= #directory then
    return struct.unpack(NUMBER_FORMAT, directory, at), at
  end
end

-- Returns the field of a term's sealed chunk.
local function chunk_field(term, limit)
  return string.format('%s %d', term, limit)
end

-- Returns where a row's posting is among the postings that start at byte `first`, or nil. Its number is given packed.
local function find_posting(postings, first, packed_number)
  local at = postings:find(packed_number, first, true)
  while at and (at - first) % POSTING_BYTES ~= 0 do
    at = postings:find(packed_number, at + 1, true)
  end
  return at
end
