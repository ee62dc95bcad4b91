-- Finds the members of a full-text index that searches would miss. It carries out the command `UNPOSTED set member...`.
--
-- The index is a sorted set with a member for each row, which lists the row's terms; a sorted set of all terms
-- (`set..TERMS`); and a hash (`set..POSTINGS`). The hash gives each member a number, maps `#<number>` to the row's
-- outline and key, and has for each term its postings, which say that the row of a number has the term. The newest are
-- in the term's "head", after a four-byte number. Older ones are in chunks, and the term's "directory" tells which
-- chunk a number is in.
--
-- Expects in scope, or includes:
--   text/layout.lua: NUMBER_FORMAT, find_posting, posting_field, row_field
--   text/postings.lua: number_field, parse_member, term_batches
--#include text/postings
--#constants POSTINGS TERMS

-- Tells whether a term is listed, and has a posting for the row with this number.
local function has_posting(set, term, number)
  local head, directory = unpack(redis.call('HMGET', set .. POSTINGS, term, term .. ' '))
  local field, first = posting_field(term, directory, number)
  local postings = redis.call('HGET', set .. POSTINGS, field)
  local is_listed = head and postings and redis.call('ZSCORE', set .. TERMS, term)
  return is_listed and find_posting(postings, first, struct.pack(NUMBER_FORMAT, number))
end

-- Tells whether a member has a number that leads to its row, and a posting for each of its terms.
local function is_posted(set, member)
  local _, outline_and_key, all_terms = parse_member(member)
  local number = redis.call('HGET', set .. POSTINGS, number_field(member))
  if not number or redis.call('HGET', set .. POSTINGS, row_field(number)) ~= outline_and_key then
    return false
  end
  for _, terms in ipairs(term_batches(all_terms)) do
    for _, term in ipairs(terms) do
      if not has_posting(set, term, tonumber(number)) then
        return false
      end
    end
  end
  return true
end

-- Returns those of the members in ARGV[at + 3..last] that are still in the set, and lack a posting.
local function unposted_members(at, last)
  local set, found = ARGV[at + 2], {}
  for i = at + 3, last do
    found[#found + 1] = redis.call('ZSCORE', set, ARGV[i]) and not is_posted(set, ARGV[i]) and ARGV[i] or nil
  end
  return found
end
