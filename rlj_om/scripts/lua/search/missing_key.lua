-- Supplies the primary key of a row that another library stored without it. As in redis-om, it comes from the Redis
-- key.
--
-- That key is `shard.row_prefix`, the primary key and `shard.row_suffix`. `shard.key_field` is the member's name.
--
-- lib/shard.lua describes the fields of a `shard`.

-- Returns the document with its primary key as the first member, or unchanged if it has one or is no JSON object.
-- `name` is the row's Redis key.
local function with_primary_key(shard, name, doc)
  local ok, row = pcall(cjson.decode, doc)
  if not ok or doc:sub(1, 1) ~= '{' or row[shard.key_field] ~= nil then
    return doc
  end
  local key = name:sub(#shard.row_prefix + 1, #name - #shard.row_suffix)
  local is_integer = shard.key_is_integer and (key == '0' or key:find('^-?[1-9]%d*$'))
  local value = is_integer and key or cjson.encode(key)
  local other_members = next(row) == nil and '}' or ',' .. doc:sub(2)
  return '{"' .. shard.key_field .. '":' .. value .. other_members
end
