-- Finds the index entries of a stored row, so that a client that has not read the row can replace or delete it.
--
-- The tokens (values, spelt so that they sort) made here are only guesses at those of schema/values/kinds.py and
-- schema/records/entries.py. Each is looked up, and a row has no other entry than the one that is found. If one is not
-- there, `add_removals` raises a Lua error, and the client reads the row after all.
-- backends/sorted_sets/recipes.py describes a `recipe`, an `index` and a `field`.
--
-- Expects in scope, or includes:
--   write/number_token.lua: number_token
--#include write/number_token
--#constants COPY TEXT_COPY FIELD_EXPIRES_MARK EXPIRES SEPARATOR NULL_TOKEN

-- Returns the shortest text that reads back as this number.
local function number_text(number)
  local text = number % 1 == 0 and string.format('%.0f', number)
  for digits = 15, text and 0 or 17 do
    text = string.format('%.' .. digits .. 'g', number)
    if text + 0 == number then
      break
    end
  end
  return text
end

-- Returns the microseconds since 1970, from seconds or from ISO text.
local function microseconds_since_1970(value)
  if type(value) == 'number' then
    return math.floor(value) * 1e6 + math.floor(value % 1 * 1e6 + 0.5)
  end
  local year, month, day, rest = value:match('^(%d+)-(%d+)-(%d+)T?(.*)')
  local hours, minutes, seconds, zone = (rest == '' and '0:0:0' or rest):match('^(%d+):(%d+):([%d.]+)(.*)')
  local sign, zone_hours, zone_minutes = zone:match('([-+])(%d+):(%d+)')
  year, month = month + 0 < 3 and year - 1 or year, (month + 9) % 12 -- from March, so that a leap day comes last
  local days = year * 365 + math.floor(year / 4) - math.floor(year / 100) + math.floor(year / 400)
  days = days + math.floor((153 * month + 2) / 5) + day - 719469
  minutes = days * 1440 + hours * 60 + minutes - (sign and (sign .. '1') * (zone_hours * 60 + zone_minutes) or 0)
  return minutes * 6e7 + math.floor(seconds * 1e6 + 0.5)
end

-- Returns the token for a field's value.
local function token(field, value)
  local kind = field.kind
  if value == cjson.null then
    return NULL_TOKEN
  elseif kind == 'text' then
    return 's' .. (field.fold and value:lower() or value)
  elseif kind == 'bool' then
    value = value and 1 or 0
  elseif kind == 'datetime' then
    value = microseconds_since_1970(value)
  elseif kind == 'date' then
    value = microseconds_since_1970(value) / 864e8 + 719163
  end
  return number_token(type(value) == 'number' and number_text(value) or value)
end

-- Returns the token that sorts the other way round.
local function descending(field, value)
  if value == cjson.null then
    return '}'
  end
  return token(field, value):gsub('.', function(character)
    return field.kind == 'text' and string.format('%02x', 255 - character:byte()) or string.char(158 - character:byte())
  end) .. '\127'
end

-- Returns a value as a bucket's name or a rollup has it.
local function plain_text(value)
  return value == cjson.null and 'null' or type(value) == 'number' and number_text(value) or tostring(value)
end

-- Returns a field's value. An old row that lacks it is an error, as its default is not known here.
local function value_of(row, field)
  local steps = field.steps
  local text = row[steps[1] .. TEXT_COPY]
  local value = text and cjson.decode(text) or row[steps[1] .. COPY] or row[steps[1]]
  for i = 2, #steps do
    if value ~= cjson.null then
      value = value[steps[i]]
    end
  end
  assert(value ~= nil, 'no such member')
  return value
end

-- Returns the tokens under which an index lists the row.
local function index_tokens(row, index)
  local fields, found = index.fields, {}
  if index.form == 'list' then
    local items = value_of(row, fields[1])
    for _, item in ipairs(items ~= cjson.null and items or {}) do
      found[#found + 1] = item ~= cjson.null and token(fields[1], item) or nil
    end
    return found
  end
  for i, field in ipairs(fields) do
    local value = value_of(row, field)
    if value == cjson.null and (index.form == 'bucket' or index.form == 'complete') then
      return {}
    elseif index.form == 'rollup' and i <= index.groups then
      found[i] = type(value) == 'string' and cjson.encode(value):gsub('\\/', '/') or plain_text(value)
    elseif index.form == 'rollup' or index.form == 'bucket' then
      found[i] = plain_text(value)
    else
      found[i] = (field.descending and descending or token)(field, value)
    end
  end
  if index.form == 'rollup' then
    return { table.concat({ table.concat(found, ',', 1, index.groups), unpack(found, index.groups + 1) }, '\1') }
  end
  return { table.concat(found, SEPARATOR) }
end

-- Appends a command to ARGV, after its length.
local function add_command(command, name, member)
  local at = #ARGV
  ARGV[at + 1], ARGV[at + 2], ARGV[at + 3], ARGV[at + 4] = 3, command, name, member
end

-- Returns a row's member in the sorted set of deadlines: its key, which NUL and more may follow.
local function deadline_entry(name, key, deadline)
  if redis.call('ZSCORE', name, key) then
    return key
  end
  for _, member in ipairs(redis.call('ZRANGEBYSCORE', name, deadline, deadline, 'LIMIT', 0, 400)) do
    if member:sub(1, #key + 1) == key .. '\0' then
      return member
    end
  end
  error('no such entry')
end

-- Adds to ARGV the commands that take a row out of its indexes. It raises an error where it cannot be sure of them.
local function add_removals(prefix, recipe, key, text, clock)
  local row = cjson.decode(text)
  assert(not text:find(FIELD_EXPIRES_MARK, 1, true), 'its fields keep their deadlines')
  if row[EXPIRES] then
    assert(recipe.expiry and row[EXPIRES] > clock, 'its deadline matters')
    add_command('ZREM', prefix .. recipe.expiry, deadline_entry(prefix .. recipe.expiry, key, row[EXPIRES]))
  end
  for _, index in ipairs(recipe.indexes) do
    for _, found in ipairs(index_tokens(row, index)) do
      local name, member = prefix .. index.name, found .. '\0' .. key
      if index.form == 'bucket' then
        name, member = name .. found, key
      end
      assert(redis.call(index.form == 'bucket' and 'HGET' or 'ZSCORE', name, member), 'no such entry')
      add_command(index.remove, name, member)
    end
  end
end
