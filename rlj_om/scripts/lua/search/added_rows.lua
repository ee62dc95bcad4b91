-- Tells apart the rows that other libraries have added from those that they have stored in place of ours.
-- Where a table has more rows than one of our sorted sets has members, callers ask whether added rows explain them all.
--
-- `shard.key_set` is the sorted set of the rows that this library wrote, and a row that is replaced stays in it. Its
-- members are a token (the primary key, spelt so that it sorts), NUL and that key.
--
-- Expects in scope, or includes:
--   lib/common.lua: call
--   write/number_token.lua: number_token
-- lib/shard.lua describes the fields of a `shard`.
--#include write/number_token
--#constants ESCAPED

local MEMBERS_PER_COMMAND = 1000
local MOST_TOKEN_DIGITS = 40 -- of a whole number that `number_token` can spell

-- Returns the member that a row would have in `key_set`, from its Redis key, or nil if only the client can spell it.
local function key_set_member(shard, name)
  local key = name:sub(#shard.row_prefix + 1, #name - #shard.row_suffix)
  local reserved_start = ESCAPED[1] -- a text key that begins with it is stored under another spelling
  if shard.key_is_integer and #key <= MOST_TOKEN_DIGITS and (key == '0' or key:find('^-?[1-9]%d*$')) then
    return number_token(key) .. '\0' .. key
  elseif shard.key_is_text and not key:find('%c') and key:sub(1, #reserved_start) ~= reserved_start then
    return 's' .. key .. '\0' .. key -- 's' begins the token of a text
  end
end

-- Returns how many of the rows with these Redis keys are certainly not in `key_set`.
local function count_added_rows(shard, names)
  local members, added = {}, 0
  for i = 1, shard.key_set and #names or 0 do
    members[#members + 1] = key_set_member(shard, names[i]) -- a nil adds nothing, so that row is not counted
  end
  for first = 1, #members, MEMBERS_PER_COMMAND do
    local last = math.min(#members, first + MEMBERS_PER_COMMAND - 1)
    for _, score in ipairs(call('ZMSCORE', shard.prefix .. shard.key_set, unpack(members, first, last))) do
      added = score and added or added + 1
    end
  end
  return added
end
