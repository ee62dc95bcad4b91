-- Tells which keys a script can look up of its own accord, and makes the parts that do so.
--
-- A part is one way to find some rows. That of a join or a sieve looks rows up by its `keys`.
-- lib/shard.lua describes the fields of a `shard`.
--#constants ESCAPED

local MOST_DIGITS = 15 -- of a key that is sure to be exact as a double

-- Tells whether a primary key might be stored under another text, to keep clear of this library's own keys.
-- ESCAPED lists how such keys begin.
local function may_be_escaped(key)
  for i = 1, #ESCAPED do
    if key:find(ESCAPED[i], 1, true) == 1 then
      return true
    end
  end
  return false
end

-- Tells whether a text, or else a whole number's digits, can be looked up just as it is.
-- Only the client can spell the others: a text that is empty, needs escaping in JSON or may be stored under another
-- spelling, and a number that Lua might round or that is not in its plain form, such as 007.
local function is_usable_key(key, is_text)
  if is_text then
    return key ~= '' and not key:find('[%c"\\]') and not may_be_escaped(key)
  end
  return #key <= MOST_DIGITS and (key:find('^-?[1-9]%d*$') or key == '0')
end

-- Returns a new part that looks these keys up as the given one would. Running it may sort the list.
local function part_with_keys(template, keys)
  local part = { keys = keys }
  for name, value in pairs(template) do
    part[name] = value
  end
  return part
end

-- Returns the primary key in the Redis key of one of a shard's rows.
local function key_in_name(shard, name)
  return name:sub(#shard.row_prefix + 1, -#shard.row_suffix - 1)
end
