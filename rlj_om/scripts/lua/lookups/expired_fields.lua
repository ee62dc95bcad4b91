-- On `buckets` a field that has expired stays in its document until the row is next written. No script hands it out.
--#constants FIELD_EXPIRES

local function blank(text)
  return ('_'):rep(#text)
end

-- The document less its expired fields and their deadlines. Decoding and encoding it would change its numbers.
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
  local bare = inside:gsub('\\.', '__'):gsub('"[^"]*"', blank):gsub('%b{}', blank):gsub('%b[]', blank)
  for first, colon, after in bare:gmatch('()[^:,]+():[^,]+()') do
    kept[#kept + 1] = not gone[cjson.decode(inside:sub(first, colon - 1))] and inside:sub(first, after - 1) or nil
  end
  return '{' .. table.concat(kept, ',') .. '}'
end
