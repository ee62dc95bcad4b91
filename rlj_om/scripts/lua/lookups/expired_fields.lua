-- Hides the expired fields of a row on `buckets`, which stay in its document until the row is next written.
-- A field's deadline is a member of the document, named FIELD_EXPIRES and then the field's name.
--#constants FIELD_EXPIRES

-- Returns filler of the same length as the text.
local function blank(text)
  return ('_'):rep(#text)
end

-- Returns the document less the fields that have expired by `clock`, and less their deadlines.
-- The text is cut, since decoding and encoding it would change its numbers.
local function without_expired_fields(doc, clock)
  local ok, row = pcall(cjson.decode, doc)
  local gone = {}
  for member, deadline in pairs(ok and type(row) == 'table' and row or {}) do
    local name = tostring(member):match('^' .. FIELD_EXPIRES .. '(.*)')
    if name and type(deadline) == 'number' and deadline <= clock then
      gone[member], gone[name] = true, true
    end
  end
  if not next(gone) then
    return doc
  end
  local inside, kept = doc:sub(2, -2), {}
  -- With escapes, strings and nested values blanked out, the colons and commas that are left are the top level's.
  local outline = inside:gsub('\\.', '__'):gsub('"[^"]*"', blank):gsub('%b{}', blank):gsub('%b[]', blank)
  for first, colon, past_end in outline:gmatch('()[^:,]+():[^,]+()') do
    local member = cjson.decode(inside:sub(first, colon - 1))
    if not gone[member] then
      kept[#kept + 1] = inside:sub(first, past_end - 1)
    end
  end
  return '{' .. table.concat(kept, ',') .. '}'
end
