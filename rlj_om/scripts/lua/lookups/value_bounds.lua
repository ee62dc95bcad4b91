-- Finds where a value's rows lie in a sorted-set index. A member is a token (a value, spelt so that it sorts), NUL and a
-- primary key. A `part` here is {tokens or keys, text, lasts, ends}, and names some values to look up.
--
-- Expects in scope, or includes:
--   write/number_token.lua: number_token
--#include write/number_token

-- Returns the token of a part's i-th value. A join that the script runs has only `keys`, each of which is text
-- without control characters, or a whole number. The letter 's' begins the token of a text.
local function token_of(part, i)
  return part.tokens and part.tokens[i] or part.text and 's' .. part.keys[i] or number_token(part.keys[i])
end

-- Returns the two bounds of a part's i-th value, as ZRANGEBYLEX takes them.
-- They run from that value's token to the end of the same token, or of the one in `lasts` if there is one.
-- If the value is only the first of the index's fields, `ends` has what follows its token in each bound.
local function bounds_of_value(part, i)
  local token, ends = token_of(part, i), part.ends
  local last = part.lasts and part.lasts[i] or token
  return '[' .. token .. (ends and ends[1] or ''), '(' .. last .. (ends and ends[2] or '\1')
end
