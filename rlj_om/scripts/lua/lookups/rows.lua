-- Reading rows by key.
--#include lib/common
--#constants ROWS FIELD_EXPIRES_MARK

local CHUNK = 250 -- rows for one command; unpack() fails near 8,000 values

-- Documents from `buckets` as they are now.
local function current(shard, docs)
  for i = 1, shard.fields_expire and #docs or 0 do
    if docs[i] and docs[i]:find(FIELD_EXPIRES_MARK, 1, true) then
      --#include lookups/expired_fields
      docs[i] = without_expired_fields(docs[i], now())
    end
  end
  return docs
end

-- On `search`: turns primary keys into the names of their rows, in place.
local function names_of(shard, keys)
  for i = 1, #keys do
    keys[i] = shard.head .. keys[i] .. shard.tail
  end
  return keys
end

-- Whether a name belongs to a table whose prefix lies inside this one's.
local function is_nested(shard, name)
  for _, prefix in ipairs(shard.nested) do
    if name:sub(1, #prefix) == prefix then
      return true
    end
  end
  return false
end

-- The documents for keys[first..last], with false for each that is absent. `named` keys are Redis keys.
local function fetch(shard, keys, first, last, named)
  if not shard.head then
    return current(shard, call('HMGET', shard.prefix .. ROWS, unpack(keys, first, last)))
  end
  local names = { unpack(keys, first, last) }
  names = named and names or names_of(shard, names)
  for i = 1, shard.nested and #names or 0 do -- in place of another table's key, one that never exists
    names[i] = is_nested(shard, names[i]) and shard.prefix .. 'rlj:a' or names[i]
  end
  local docs
  if shard.hashes then
    --#include search/hashes
    docs = hash_documents(shard.hashes, names)
  else
    names[#names + 1] = '.'
    docs = call('JSON.MGET', unpack(names))
  end
  if not named then -- JSON.MGET takes a key of another type for a missing one
    local absent = {}
    for i = 1, #docs do
      if not docs[i] then
        absent[#absent + 1] = names[i]
      end
    end
    if #absent > 0 and call('EXISTS', unpack(absent)) > 0 then
      for _, name in ipairs(absent) do
        if call('EXISTS', name) == 1 then
          stop('wrongtype', name, call('TYPE', name).ok)
        end
      end
    end
  end
  local member, find = shard.key and '"' .. shard.key .. '":', string.find
  for i = 1, member and #docs or 0 do
    local doc = docs[i]
    local at = doc and (find(doc, member, 1, true) or math.huge)
    if at and at > 2 and at >= (find(doc, '{', 2, true) or math.huge) then -- it is absent, or may be embedded
      --#include search/keyless
      docs[i] = with_key(shard, names[i], doc)
    end
  end
  return docs
end
