-- The rows of a query that matches too many to list in one script. These steps go through the names of rows, in a way
-- that the next script can take up, and ask RediSearch which of them match. SearchStore.resumed chooses between them.
--#include search/search
--#include maintenance/process
--#constants META HASH_TYPE JSON_TYPE

local function matching(shard, part, names)
  work = work - 20 - #names - (part.terms or 0) * 50
  if #names == 0 then
    return nil
  end
  local reply = query(shard, 'FT.SEARCH', part, 'NOCONTENT', 'LIMIT', 0, #names, 'INKEYS', #names, unpack(names))
  return by_name(shard, reply)
end

local function batch()
  return math.min(listed, 1000)
end

-- {query, params, terms, index, start, stop, share}: through the sorted set of primary keys.
-- It takes as many as this script can read the matches of, going by the `share` that matched last time. Names that are
-- left over travel to the client and back.
function step.sift(shard, part)
  local key, cost = shard.prefix .. part.index, 1 + (part.share or 1) * (0.4 + (shard.row_cost or 3))
  local count = math.min(batch(), math.max(50, math.floor(work / cost)))
  -- The end is fixed, so that a slow reader does not chase a writer for ever.
  part.stop = part.stop or '[' .. (call('ZREVRANGEBYLEX', key, '+', '-', 'LIMIT', 0, 1)[1] or '')
  local members = call('ZRANGEBYLEX', key, part.start or '-', part.stop, 'LIMIT', 0, count)
  local found = matching(shard, part, names_of(shard, keys_of(members)))
  part.start, part.share = '(' .. (members[#members] or ''), found and (#found.keys - 1) / count or 0
  return #members < count, found
end

-- The part that reads these keys, less those of the tables whose prefixes lie inside this one's.
local function own(shard, names)
  shard.nested = shard.nested or cjson.decode(call('HGET', shard.prefix .. META, 'record')).nested or {}
  local kept = {}
  for _, name in ipairs(names) do
    kept[#kept + 1] = not is_nested(shard, name) and name or nil
  end
  return kept[1] and { op = 'get', keys = kept, from = 1, named = true }
end

-- {query, params, terms, cursor, process}: through all of the server's keys, for rows that are in no sorted set.
-- With no query it gives every row.
function step.scan(shard, part)
  local running = process()
  if part.process ~= running then -- another run of the server orders its keys differently; the client drops repeats
    part.cursor, part.process = '0', running
  end
  local pattern = shard.head:gsub('[%[%]\\*?]', '\\%0') .. '*'
  local kind = shard.hashes and HASH_TYPE or JSON_TYPE
  local reply = redis.pcall('SCAN', part.cursor, 'MATCH', pattern, 'TYPE', kind, 'COUNT', batch())
  if reply.err then
    stop('refused', pattern, 'SCAN is needed to read this many rows that another library wrote: ' .. reply.err)
  end
  part.cursor, work = reply[1], work - batch() / 2
  if not part.query then
    return part.cursor == '0', own(shard, reply[2])
  end
  return part.cursor == '0', matching(shard, part, reply[2])
end
