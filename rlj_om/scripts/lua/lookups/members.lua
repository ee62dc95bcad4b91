-- The primary keys in members of a sorted set, each of which is a token, NUL and a key.
local function keys_of(members)
  local keys, find, sub = { unpack(members) }, string.find, string.sub -- a copy, so as to have its size at once
  for i = 1, #keys do
    keys[i] = sub(keys[i], find(keys[i], '\0', 1, true) + 1)
  end
  return keys
end
