-- Reads a HashModel's row, which is a Redis hash, as a JSON document.
--
-- Beside each field's text the hash may have members of this library's; backends/search/hash_rows.py writes them:
--   OURS               The row was written by this library.
--   HASH_WAS..field    The field as it was written. While the two are equal, no other library has changed it.
--   HASH_VALUE..field  Its JSON value, where its text does not tell that.
--   HASH_COPY..field   Its exact copy, as a member of the document.
-- A `layout` is {names, forms, watched}: the fields' names, a letter for each (text, e for nonempty text, number or
-- boolean), and the fields that indexes are made from.
--
-- The document tells the client of three things in extra members: OURS_MARK that this library wrote the row,
-- EXPIRES_MARK the row's deadline (which the hash has under EXPIRES), and FIELD_EXPIRES..field a field's deadline.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/common.lua: integer_text, stop
--#constants OURS OURS_MARK EXPIRES EXPIRES_MARK FIELD_EXPIRES HASH_WAS HASH_VALUE HASH_COPY

local TEXT, NUMBER, BOOLEAN = ('tnb'):byte(1, 3)
local NO_FIELD = -2 -- as HPEXPIRETIME gives it

-- Returns text as a JSON string.
local function quoted(text)
  return text:find('^[^%c"\\]*$') and '"' .. text .. '"' or cjson.encode(text)
end

-- Tells whether text is a JSON number.
local function is_number(text)
  local rest = text:match('^-?[1-9]%d*(.*)') or text:match('^-?0(.*)')
  return rest and (rest == '' or rest:find('^%.%d+$') or rest:gsub('^%.%d+', ''):find('^[eE][-+]?%d+$'))
end

-- Returns a field's text as the JSON value that its form calls for.
local function as_json(form, text)
  if form == NUMBER and is_number(text) then
    return text
  elseif form == BOOLEAN and (text == '1' or text == 'True' or text == '0' or text == 'False') then
    return (text == '1' or text == 'True') and 'true' or 'false'
  end
  return text == '' and form ~= TEXT and 'null' or quoted(text)
end

-- Tells whether the row is as this library wrote it. Also returns how many members serve only to show that.
-- RediSearch's FILTER must come to the same verdict, and it compares texts only up to a NUL.
-- `members` maps each of the hash's field names to its text, and `watched` lists the indexed fields.
local function is_ours(watched, members)
  local ours, count = members[OURS] ~= nil, (members[OURS] and 1 or 0) + (members[EXPIRES] and 1 or 0)
  for i = 1, #watched do
    local text, was = members[watched[i]], members[HASH_WAS .. watched[i]]
    ours = ours and (text == was or text and was and text:match('^%Z*') == was:match('^%Z*'))
    count = count + (was and 1 or 0)
  end
  return ours, count
end

-- Returns the layout's field names followed by any others in the hash, sorted. Also returns the set of the "special"
-- ones: those others, and the fields that have a HASH_VALUE or a HASH_COPY.
local function all_field_names(layout, members)
  local names, known, special, others = { unpack(layout.names) }, {}, {}, {}
  for i = 1, #names do
    known[names[i]] = true
  end
  for member in pairs(members) do
    if not known[member] then
      local start, name = member:sub(1, #HASH_VALUE), nil
      if start == HASH_VALUE or start == HASH_COPY then
        name = member:sub(#start + 1)
      elseif member:sub(1, #OURS) ~= OURS then -- a field that the layout lacks, since all our members begin as OURS
        name = member
      end
      if name and not special[name] then
        special[name] = true
        if not known[name] then
          others[#others + 1] = name
        end
      end
    end
  end
  table.sort(others)
  for i = 1, #others do
    names[#names + 1] = others[i]
  end
  return names, special
end

-- Returns a document's members, each after a comma, for the deadlines of these fields. Before Redis 7.4 there are none.
-- If the row `has_special_fields`, one that has no text is asked about under its HASH_VALUE name.
local function field_deadlines(key, names, members, has_special_fields)
  local asked, found = names, ''
  if has_special_fields then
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
    -- In the very millisecond of a field's deadline, HGETALL still gives it, and HPEXPIRETIME says that it has gone.
    local deadline = times[i] == NO_FIELD and members[asked[i]] and now() or times[i]
    if deadline > 0 then
      found = found .. ',' .. quoted(FIELD_EXPIRES .. names[i]) .. ':' .. integer_text(deadline)
    end
  end
  return found
end

-- Returns the JSON document for the hash at `key`. `flat` is what HGETALL gives.
local function document(layout, key, flat)
  local members, names, forms, special = {}, layout.names, layout.forms, nil
  for i = 1, #flat, 2 do
    members[flat[i]] = flat[i + 1]
  end
  local ours, usual_member_count = is_ours(layout.watched, members)
  for i = 1, #names do
    usual_member_count = members[names[i]] and usual_member_count + 1 or usual_member_count
  end
  local has_other_members = 2 * usual_member_count < #flat
  if has_other_members then
    names, special = all_field_names(layout, members)
  end

  local body = { unpack(names) } -- a copy, so as to have its size at once; its items are replaced below
  local count, trailing_members, byte = 0, '', string.byte
  local all_text = table.concat(flat)
  local needs_no_escapes = #cjson.encode(all_text) == #all_text + 2 -- encoding added only the quotes
  for i = 1, #names do
    local name, form, value = names[i], byte(forms, i), nil
    local text = members[name]
    if special and special[name] and text == members[HASH_WAS .. name] then
      value = members[HASH_VALUE .. name] -- it counts only while no other library has changed the text
      local copy = members[HASH_COPY .. name]
      if copy then
        trailing_members = trailing_members .. ',' .. copy
      end
    end
    if value or text then
      count = count + 1
      if form == TEXT and needs_no_escapes and not value then
        body[count] = '"' .. name .. '":"' .. text .. '"'
      elseif form then
        body[count] = '"' .. name .. '":' .. (value or as_json(form, text))
      else -- a field that the layout lacks
        body[count] = quoted(name) .. ':' .. (value or quoted(text))
      end
    end
  end
  if ours then
    trailing_members = trailing_members .. ',' .. OURS_MARK
  end
  trailing_members = trailing_members .. field_deadlines(key, names, members, special)
  if ours and members[EXPIRES] then
    trailing_members = trailing_members .. ',' .. EXPIRES_MARK .. members[EXPIRES]
  end
  if count == 0 then
    trailing_members = trailing_members:sub(2) -- nothing comes before its first comma
  end
  return '{' .. table.concat(body, ',', 1, count) .. trailing_members .. '}'
end

-- Returns the documents for these Redis keys as JSON.MGET would: false for one that is absent or no hash.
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
