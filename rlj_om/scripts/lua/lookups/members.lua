-- Takes apart the members of a sorted-set index. Each is a token (a value, spelt so that it sorts), NUL and a primary
-- key.

-- Returns the primary keys in these members.
local function primary_keys_of(members)
  local keys, find, sub = { unpack(members) }, string.find, string.sub -- a copy, so as to have its size at once
  for i = 1, #keys do
    keys[i] = sub(keys[i], find(keys[i], '\0', 1, true) + 1)
  end
  return keys
end
