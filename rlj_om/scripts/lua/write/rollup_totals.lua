-- Keeps a rollup's totals (its counts and sums by group) equal to the sum of its sorted set's members.
-- It carries out the commands `TALLY set member...` and `UNTALLY set member...`, with exact decimal arithmetic.
--
-- A member is `group \1 addend \1 ... NUL key`, and an addend is a decimal number or `null`. The totals are a
-- hash from each group to the JSON array `[group, rows, sums..., counts..., scales...]`: for each summed field
-- its sum, how many values that has, and how many of them have each number of decimal places. The last are kept so that
-- a sum has as many places as the most precise value that is still in it. The hash is named `set..TOTALS`.
--
-- A group's `items` are that array without the group, as texts. With `fields` summed fields, items[1] is the number of
-- rows, and field i has its sum at 1 + i, its count at 1 + fields + i and its scales at 1 + 2 * fields + i.
--#constants TOTALS

local LIMB = 12 -- digits that are added at once, well within a double

-- Returns a decimal text's sign (1 or -1), and its digits before and after the point.
local function split_decimal(number)
  local sign, units, fraction = number:match('^(-?)(%d+)%.?(%d*)$')
  return sign == '-' and -1 or 1, units, fraction
end

-- Returns the sign and digits of the sum of two whole numbers of any length.
local function add_digits(sign_a, a, sign_b, b)
  if #a < 16 and #b < 16 then -- doubles add these exactly
    local total = sign_a * a + sign_b * b
    return total < 0 and -1 or 1, string.format('%d', math.abs(total))
  end
  local width = (math.floor(math.max(#a, #b) / LIMB) + 1) * LIMB
  a, b = ('0'):rep(width - #a) .. a, ('0'):rep(width - #b) .. b
  for _, sign in ipairs({ 1, -1 }) do -- a negative sum ends with a borrow, and is then worked out again, negated
    local limbs, carry = {}, 0
    for i = width / LIMB, 1, -1 do
      local first, last = (i - 1) * LIMB + 1, i * LIMB
      local limb = sign * (sign_a * a:sub(first, last) + sign_b * b:sub(first, last)) + carry
      carry = math.floor(limb / 10 ^ LIMB)
      limbs[i] = string.format('%012d', limb - carry * 10 ^ LIMB)
    end
    if carry == 0 then
      return sign, table.concat(limbs)
    end
  end
end

-- Returns a + sign * b as text with `scale` decimal places. Any further places are known to be zeros.
local function add_decimals(a, sign, b, scale)
  local x, y, unit = a + 0, sign * b, 10 ^ -scale
  if scale < 15 and math.abs(x) + math.abs(y) < 1e14 * unit then -- doubles are off by far less than half a unit
    return string.format(('%%.%df'):format(scale), math.abs(x + y) < unit / 2 and 0 or x + y)
  end
  local sign_a, units_a, fraction_a = split_decimal(a)
  local sign_b, units_b, fraction_b = split_decimal(b)
  local places = math.max(#fraction_a, #fraction_b, scale)
  local sum_sign, digits = add_digits(
    sign_a,
    units_a .. fraction_a .. ('0'):rep(places - #fraction_a),
    sign * sign_b,
    units_b .. fraction_b .. ('0'):rep(places - #fraction_b)
  )
  digits = ('0'):rep(places + 1 - #digits) .. digits
  local units = digits:sub(1, #digits - places):match('^0*(%d+)$')
  local fraction = digits:sub(#digits - places + 1, #digits - places + scale)
  return (sum_sign < 0 and '-' or '') .. units .. (scale > 0 and '.' or '') .. fraction
end

-- Counts one value more or fewer (by `sign`) with so many decimal places, in the text `"places:count ..."`.
-- Returns the new text, and the most places that any value still has.
local function count_scale(scales, places, sign)
  local only_scale, count = scales:match('^"(%d+):(%d+)"$')
  if only_scale and only_scale + 0 == places and count + sign > 0 then -- the usual case: all values are alike
    return string.format('"%s:%d"', only_scale, count + sign), places
  end
  local items, most = {}, 0
  local function keep(scale, count)
    if count > 0 then
      items[#items + 1], most = string.format('%d:%d', scale, count), math.max(most, scale)
    end
  end
  for scale, values in scales:gmatch('(%d+):(%d+)') do
    scale, values = tonumber(scale), tonumber(values)
    if scale == places then
      values, sign = values + sign, 0 -- it is counted, so the last `keep` adds nothing
    end
    keep(scale, values)
  end
  keep(places, sign)
  return '"' .. table.concat(items, ' ') .. '"', most
end

-- Returns the items that follow the group in its array, which begins with the text `opening`.
-- Damaged totals count as none, and check() reports them.
local function load_totals(key, opening, group, fields)
  local items = {}
  for item in (redis.call('HGET', key, group) or ''):sub(#opening + 1, -2):gmatch('[^,]+') do
    items[#items + 1] = item
  end
  local is_intact = #items == 1 + 3 * fields and tonumber(items[1])
  for i = 1, fields do
    is_intact = is_intact
      and (items[1 + i] == 'null' or items[1 + i]:find('^-?%d+%.?%d*$'))
      and tonumber(items[1 + fields + i])
  end
  if not is_intact then
    items = { 0 }
    for i = 1, fields do
      items[1 + i], items[1 + fields + i], items[1 + 2 * fields + i] = 'null', 0, '""'
    end
  end
  return items
end

-- Adds one row's addends to a group's items, or with a `sign` of -1 takes them away.
local function count_row(items, addends, sign)
  local fields = #addends
  items[1] = string.format('%d', items[1] + sign)
  for i, addend in ipairs(addends) do
    if addend ~= 'null' then
      local sum, values = items[1 + i], items[1 + fields + i] + sign
      local _, _, fraction = split_decimal(addend)
      local scales, scale = count_scale(items[1 + 2 * fields + i], #fraction, sign)
      items[1 + 2 * fields + i] = scales
      items[1 + i] = values > 0 and add_decimals(sum == 'null' and '0' or sum, sign, addend, scale) or 'null'
      items[1 + fields + i] = string.format('%d', values)
    end
  end
end

-- Runs the command in ARGV[at + 1] to ARGV[last]. Only a member that enters or leaves the set changes the totals.
local function apply_rollup_command(at, last)
  local sign, set = ARGV[at + 1] == 'TALLY' and 1 or -1, ARGV[at + 2]
  local key, changed, openings = set .. TOTALS, {}, {}
  for i = at + 3, last do
    local member = ARGV[i]
    local members_changed = sign > 0 and redis.call('ZADD', set, '0', member) or redis.call('ZREM', set, member)
    if members_changed == 1 then
      local group, rest = member:match('^([^%z\1]*)([^%z]*)')
      local addends = {}
      for addend in rest:gmatch('[^\1]+') do
        addends[#addends + 1] = addend:find('^-?%d+%.?%d*$') and addend or 'null'
      end
      if not changed[group] then
        openings[group] = group == '' and '[' or '[' .. group .. ','
        changed[group] = load_totals(key, openings[group], group, #addends)
      end
      count_row(changed[group], addends, sign)
    end
  end
  for group, items in pairs(changed) do
    if tonumber(items[1]) > 0 then
      redis.call('HSET', key, group, openings[group] .. table.concat(items, ',') .. ']')
    else
      redis.call('HDEL', key, group)
    end
  end
end
