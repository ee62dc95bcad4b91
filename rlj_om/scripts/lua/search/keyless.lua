-- A row that another writer stored without its primary key has it from its Redis key, as in redis-om.

local function with_key(shard, name, doc)
  local ok, row = pcall(cjson.decode, doc)
  if not ok or doc:sub(1, 1) ~= '{' or row[shard.key] ~= nil then
    return doc
  end
  local key = name:sub(#shard.head + 1, #name - #shard.tail)
  local value = shard.numbered and (key == '0' or key:find('^-?[1-9]%d*$')) and key or cjson.encode(key)
  return '{"' .. shard.key .. '":' .. value .. (next(row) == nil and '}' or ',' .. doc:sub(2))
end
