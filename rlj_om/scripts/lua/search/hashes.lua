-- A HashModel's row as a JSON document. backends/search/hash_rows.py describes the members of the hash, and writes them.
-- A `layout` is {names, forms, watched}. `forms` has a letter for each name: text, nonempty text (e), number or boolean.
--#constants OURS OURS_MARK EXPIRES EXPIRES_MARK FIELD_EXPIRES HASH_WAS HASH_VALUE HASH_COPY

local TEXT, NUMBER, BOOLEAN = ('tnb'):byte(1, 3)

local function quoted(text)
  return text:find('^[^%c"\\]*$') and '"' .. text .. '"' or cjson.encode(text)
end

local function is_number(text)
  local rest = text:match('^-?[1-9]%d*(.*)') or text:match('^-?0(.*)')
  return rest and (rest == '' or rest:find('^%.%d+$') or rest:gsub('^%.%d+', ''):find('^[eE][-+]?%d+$'))
end

local function as_json(form, text)
  if form == NUMBER and is_number(text) then
    return text
  elseif form == BOOLEAN and (text == '1' or text == 'True' or text == '0' or text == 'False') then
    return (text == '1' or text == 'True') and 'true' or 'false'
  end
  return text == '' and form ~= TEXT and 'null' or quoted(text)
end

-- Whether the row is as it was written here, and how many members say so.
-- RediSearch's FILTER must come to the same verdict, and it compares texts only up to a NUL.
local function is_ours(watched, members)
  local ours, count = members[OURS] ~= nil, (members[OURS] and 1 or 0) + (members[EXPIRES] and 1 or 0)
  for i = 1, #watched do
    local text, was = members[watched[i]], members[HASH_WAS .. watched[i]]
    ours = ours and (text == was or text and was and text:match('^%Z*') == was:match('^%Z*'))
    count = count + (was and 1 or 0)
  end
  return ours, count
end

-- The record's fields and then any others, in a fixed order; and which of them need more than their text.
local function with_others(layout, members)
  local names, known, special, others = { unpack(layout.names) }, {}, {}, {}
  for i = 1, #names do
    known[names[i]] = true
  end
  for member in pairs(members) do
    local start = not known[member] and member:sub(1, #HASH_VALUE)
    local name = (start == HASH_VALUE or start == HASH_COPY) and member:sub(#start + 1)
      or start and member:sub(1, #OURS) ~= OURS and member
    if name and not special[name] then
      special[name], others[#others + 1] = true, not known[name] and name or nil
    end
  end
  table.sort(others)
  for i = 1, #others do
    names[#names + 1] = others[i]
  end
  return names, special
end

-- Members of a document for the fields that will expire, whoever set that. Before Redis 7.4 none can.
local function field_deadlines(key, names, members)
  local asked, found = names, ''
  if members then
    asked = {}
    for i = 1, #names do
      asked[i] = members[names[i]] and names[i] or HASH_VALUE .. names[i]
    end
  end
  local times = redis.pcall('HPEXPIRETIME', key, 'FIELDS', #asked, unpack(asked))
  if times.err and not times.err:lower():find('unknown') then -- a write would clear the deadlines that it cannot see
    stop('refused', key, times.err)
  end
  for i = 1, #times do
    if times[i] > 0 then
      found = found .. ',' .. quoted(FIELD_EXPIRES .. names[i]) .. ':' .. whole(times[i])
    end
  end
  return found
end

-- `flat` is what HGETALL gives.
local function document(layout, key, flat)
  local members, names, forms, special = {}, layout.names, layout.forms, nil
  for i = 1, #flat, 2 do
    members[flat[i]] = flat[i + 1]
  end
  local ours, usual = is_ours(layout.watched, members)
  for i = 1, #names do
    usual = members[names[i]] and usual + 1 or usual
  end
  if 2 * usual < #flat then
    names, special = with_others(layout, members)
  end

  local all, body, last = table.concat(flat), { unpack(names) }, '' -- a copy, so as to have its size at once
  local unescaped, count, byte = #cjson.encode(all) == #all + 2, 0, string.byte
  for i = 1, #names do
    local name, form, value = names[i], byte(forms, i), nil
    local text = members[name]
    if special and special[name] and text == members[HASH_WAS .. name] then
      local copy = members[HASH_COPY .. name]
      value, last = members[HASH_VALUE .. name], copy and last .. ',' .. copy or last
    end
    if value or text then
      count = count + 1
      if form == TEXT and unescaped and not value then
        body[count] = '"' .. name .. '":"' .. text .. '"'
      elseif form then
        body[count] = '"' .. name .. '":' .. (value or as_json(form, text))
      else
        body[count] = quoted(name) .. ':' .. (value or quoted(text))
      end
    end
  end
  last = (ours and last .. ',' .. OURS_MARK or last) .. field_deadlines(key, names, special and members)
  last = ours and members[EXPIRES] and last .. ',' .. EXPIRES_MARK .. members[EXPIRES] or last
  return '{' .. table.concat(body, ',', 1, count) .. (count > 0 and last or last:sub(2)) .. '}'
end

-- As JSON.MGET would answer, with false for a key that is absent or of another type.
local function hash_documents(layout, names)
  local docs = {}
  for i = 1, #names do
    local flat = redis.pcall('HGETALL', names[i])
    if flat.err and not flat.err:find('WRONGTYPE') then
      stop('refused', names[i], flat.err)
    end
    docs[i] = #flat > 0 and document(layout, names[i], flat)
  end
  return docs
end
