-- Chooses, among some members of a sorted set, those with the least or the greatest whole-number primary keys. The set
-- has the keys in the order of their text, so they must be looked through, but no row need be fetched for that.
--
-- A member is a token (a value, spelt so that it sorts), NUL and a primary key. `work_left` is the script's budget, in
-- which a small row costs 1.
--
-- A choice is {reverse, take, after_key, last_key, chosen, worst_key}. It wants the first `take` keys, or without
-- `take` all, that come after `after_key` and not after `last_key`. With `reverse` the greatest come first. `chosen`
-- has the best so far, in no order. Once any has been dropped, `worst_key` is the last that was kept. Keys stay text,
-- because Lua rounds long numbers. Rounding can only make two keys equal, and then both are chosen.
--
-- Expects in scope, or includes:
--   lib/common.lua: call
--   lookups/members.lua: primary_keys_of
--   read/page.lua: work_left

local KEYS_PER_COMMAND = 250
local EXACT_DIGITS = 15 -- of a number that Lua never rounds

-- Returns a number that is less for a key which comes sooner, or `default` if there is no key.
local function place_of(choice, key, default)
  return key and tonumber(key) * (choice.reverse and -1 or 1) or default
end

-- Drops the chosen keys that come after the first `take`.
local function keep_first_keys(choice)
  local places, sorted, kept = {}, {}, {}
  for i, key in ipairs(choice.chosen) do
    places[i] = place_of(choice, key)
    sorted[i] = places[i]
  end
  table.sort(sorted)
  local worst = sorted[choice.take]
  for i, key in ipairs(choice.chosen) do
    if places[i] <= worst then
      kept[#kept + 1] = key
      choice.worst_key = places[i] == worst and key or choice.worst_key
    end
  end
  choice.chosen = kept
end

-- Returns the bound from which to go on after a member, whose primary key is `key`. If only keys up to `limit` are
-- wanted, it skips a run of members whose keys must all be greater.
-- If the limit is 345, no key that follows 5217 and starts with 52 can be wanted, so it goes on from 53.
local function bound_after(member, key, limit)
  local digits = limit and limit:find('^%d+$') and #limit or math.huge
  local beginning = digits <= math.min(#key, EXACT_DIGITS) and key:sub(1, digits):match('^%d+$')
  if beginning and tonumber(beginning) >= tonumber(limit) then
    return '[' .. member:sub(1, #member - #key + digits - 1) .. ':' -- the character after 9
  end
  return '(' .. member
end

-- Adds to the choice from the next members between two bounds, which are as ZRANGEBYLEX takes them, and run backwards
-- with `reverse`. Returns the bound from which to go on, or nil at the end.
local function choose_keys(set, start, stop, choice)
  local command = choice.reverse and 'ZREVRANGEBYLEX' or 'ZRANGEBYLEX'
  local members = call(command, set, start, stop, 'LIMIT', 0, KEYS_PER_COMMAND)
  local keys, chosen, sign = primary_keys_of(members), choice.chosen, choice.reverse and -1 or 1
  local after = place_of(choice, choice.after_key)
  local last = math.min(place_of(choice, choice.worst_key, math.huge), place_of(choice, choice.last_key, math.huge))
  for i = 1, #keys do
    local place = tonumber(keys[i]) * sign
    if place <= last and not (after and place <= after) then
      chosen[#chosen + 1] = keys[i]
    end
  end
  local is_at_end = #members < KEYS_PER_COMMAND
  if choice.take and #chosen > choice.take * (is_at_end and 1 or 2) then -- so that a long list is seldom sorted
    keep_first_keys(choice)
  end
  work_left = work_left - 1 - #members / 4 -- a member costs a quarter of a row
  if is_at_end then
    return nil
  end
  return bound_after(members[#members], keys[#keys], not choice.reverse and (choice.worst_key or choice.last_key))
end
