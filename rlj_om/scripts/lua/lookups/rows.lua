-- Reads rows by key, as JSON documents, on every backend. On `buckets` the rows are fields of one hash. On `search`,
-- which is where a shard has a `row_prefix`, each is a Redis key of its own that holds JSON or a hash.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`. `call`
-- runs a Redis command. `stop` ends the script with an error status, which `run_script` makes its reply.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/common.lua: call, stop
--   lookups/expired_fields.lua: without_expired_fields
--   search/hashes.lua: hash_documents
--   search/missing_key.lua: with_primary_key
-- lib/shard.lua describes the fields of a `shard`.
--#include lib/common
--#constants ROWS FIELD_EXPIRES_MARK

local ROWS_PER_COMMAND = 250 -- rows for one command; unpack() fails near 8,000 values

-- Removes the expired fields from documents that were read on `buckets`, in place, and returns the list.
-- `shard.fields_expire` says that fields can have deadlines, and a document that has one contains FIELD_EXPIRES_MARK.
local function drop_expired_fields(shard, docs)
  if not shard.fields_expire then
    return docs
  end
  for i = 1, #docs do
    if docs[i] and docs[i]:find(FIELD_EXPIRES_MARK, 1, true) then
      --#include lookups/expired_fields
      docs[i] = without_expired_fields(docs[i], now())
    end
  end
  return docs
end

-- Turns primary keys into the Redis keys of their rows on `search`, in place, and returns the list.
local function redis_keys_of(shard, keys)
  for i = 1, #keys do
    keys[i] = shard.row_prefix .. keys[i] .. shard.row_suffix
  end
  return keys
end

-- Tells whether a Redis key belongs to one of the tables whose prefixes lie inside this one's.
local function is_nested(nested_prefixes, name)
  for _, prefix in ipairs(nested_prefixes) do
    if name:sub(1, #prefix) == prefix then
      return true
    end
  end
  return false
end

-- Returns the documents for keys[first..last], with false for each that is absent.
-- The keys are primary keys, or with `named` Redis keys. Stops as 'wrongtype' if a primary key's row is of another
-- type.
local function fetch_rows(shard, keys, first, last, named)
  if not shard.row_prefix then
    return drop_expired_fields(shard, call('HMGET', shard.prefix .. ROWS, unpack(keys, first, last)))
  end
  local names = { unpack(keys, first, last) }
  names = named and names or redis_keys_of(shard, names)
  if shard.nested_prefixes then
    for i = 1, #names do
      if is_nested(shard.nested_prefixes, names[i]) then
        names[i] = shard.prefix .. 'rlj:a' -- in place of another table's key, one that never exists
      end
    end
  end
  local docs
  if shard.hash_layout then -- the rows are Redis hashes, and this says how to spell each as JSON
    --#include search/hashes
    docs = hash_documents(shard.hash_layout, names)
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
  -- `key_field` names the primary key's member. Another library may have left it out, and then it is added here.
  if not shard.key_field then
    return docs
  end
  local key_member, find = '"' .. shard.key_field .. '":', string.find
  for i = 1, #docs do
    local doc = docs[i]
    local key_at = doc and (find(doc, key_member, 1, true) or math.huge)
    -- The key's member is surely the row's own only if it comes before any embedded object.
    local may_lack_key = key_at and key_at > 2 and key_at >= (find(doc, '{', 2, true) or math.huge)
    if may_lack_key then
      --#include search/missing_key
      docs[i] = with_primary_key(shard, names[i], doc)
    end
  end
  return docs
end
