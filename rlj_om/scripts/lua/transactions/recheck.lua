-- Whether what a transaction read is still so. write_protocol.py describes a Recheck.
--#include lookups/unpaged
--#constants EXPIRES_MARK EXPIRES

local function by_rank() -- seldom needed, so defined at first use
  --#include read/reading
  by_rank = ranks
  return ranks()
end

function step.window(...)
  return by_rank().window(...)
end

local function has_expired(shard, doc, clock)
  if shard.head or not doc:find(EXPIRES_MARK, 1, true) then
    return false
  end
  local ok, row = pcall(cjson.decode, doc)
  return ok and type(row[EXPIRES]) == 'number' and row[EXPIRES] <= clock
end

-- The live rows of a lookup, and what is left of it. Without `most` it is run to its end, or past `room` bytes.
local function live_rows(shard, lookup, most, clock, room)
  local rows, guards, bytes = {}, shard.guards, 0
  shard.guards = not most
  lookup = look_unpaged(shard, lookup, most or math.huge, room, function(docs)
    for _, doc in ipairs(docs) do
      rows[#rows + 1] = not has_expired(shard, doc, clock) and doc or nil
      bytes = bytes + #doc
    end
    return bytes, most
  end)
  shard.guards = guards
  return rows, lookup
end

local function stands(shard, recheck, clock)
  if recheck.position then
    return recheck.position == shard.position and clock < (recheck.before or math.huge)
  elseif recheck.counted then
    return by_rank().total_rows(shard, recheck.counted) == recheck.count
  end
  local rows, left = live_rows(shard, recheck.lookup, recheck.most, clock)
  if (left[1] and (left[1].start or '')) ~= recheck.following then
    return false
  end
  local found, expected, count = {}, {}, 0
  for _, digest in ipairs(recheck.digests or {}) do
    count = count + (expected[digest] and 0 or 1)
    expected[digest] = true
  end
  for _, doc in ipairs(rows) do
    if not found[doc] then
      if not expected[redis.sha1hex(doc)] then
        return false
      end
      found[doc], count = true, count - 1
    end
  end
  return count == 0
end

-- The numbers of those that fail.
local function moved(shard, rechecks, clock)
  local numbers = {}
  for number, recheck in ipairs(rechecks) do
    numbers[#numbers + 1] = not stands(shard, recheck, clock) and number or nil
  end
  return numbers
end
