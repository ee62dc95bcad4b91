-- Counts the rows in a circle from their entries in an index of points. An entry's token is a letter and then, in hex,
-- the point's cell on a Z-order curve (see schema/values/geo.py), which places it to within a metre.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`. A
-- member of a sorted-set index is a token (a value, spelt so that it sorts), NUL and a primary key. A span is the
-- members from a low bound up to, but without, a high one.
--
-- `spans` lists the low and the high bound of each span in turn, and they cover the circle. `is_index_exact` tells
-- whether the index has one entry for each row and no other, and `fetch_member_rows` gives members' documents, or nil.
--
-- Expects in scope, or includes:
--   lib/common.lua: call
--   read/exact_counts.lua: is_index_exact, spans_size
--   read/windows.lua: fetch_member_rows
-- lib/shard.lua describes the fields of a `shard`.

local MOST_PLACED = 15000 -- entries that one script may place
local MOST_ON_EDGE = 500 -- rows that it may fetch, because their cells do not tell which side they are on
local CELLS = 2 ^ 26 -- along each axis
local MARGIN = 3e-7 -- in radians, about 2 metres: more than a point can be from the middle of its cell

local EAST, NORTH = {}, {} -- the two bits of each coordinate in a hex digit, by the digit's byte
for value = 0, 15 do
  local digit, high, low = ('%x'):format(value):byte(), math.floor(value / 4), value % 4
  EAST[digit], NORTH[digit] = 2 * math.floor(high / 2) + math.floor(low / 2), 2 * (high % 2) + low % 2
end

-- Returns the angle at the Earth's centre between the middle of a member's cell and a point, all in radians.
local function angle_from(member, longitude, latitude)
  local x, y = 0, 0
  for at = 2, 14 do -- the token's 13 hex digits
    local digit = member:byte(at)
    x, y = 4 * x + EAST[digit], 4 * y + NORTH[digit]
  end
  x, y = ((x + 0.5) / CELLS * 2 - 1) * math.pi, ((y + 0.5) / CELLS - 0.5) * math.pi
  local across = math.sin((x - longitude) / 2) ^ 2 * math.cos(y) * math.cos(latitude) -- the haversine formula
  return 2 * math.asin(math.min(1, math.sqrt(math.sin((y - latitude) / 2) ^ 2 + across)))
end

-- Returns {docs, counts} for a request {index, spans, circle}. The circle is {longitude, latitude, radius}, in radians.
-- One row stands for all that are surely inside. Each row near the edge stands for itself, and the client tests it.
-- counts[i] is how many rows docs[i] stands for. It returns nil if the client must read the rows instead.
local function rows_in_circle(shard, asked)
  local key, longitude, latitude, radius = shard.prefix .. asked.index, unpack(asked.circle)
  if spans_size(key, asked.spans) > MOST_PLACED or not is_index_exact(shard, asked.index, asked.spans) then
    return nil
  end
  local members, counts, inside, one_inside = {}, {}, 0, nil
  for i = 1, #asked.spans, 2 do
    for _, member in ipairs(call('ZRANGEBYLEX', key, '[' .. asked.spans[i], '(' .. asked.spans[i + 1])) do
      local angle = angle_from(member, longitude, latitude)
      if angle < radius - MARGIN then
        inside, one_inside = inside + 1, member
      elseif angle <= radius + MARGIN then
        members[#members + 1], counts[#counts + 1] = member, 1
      end
    end
  end
  if one_inside then
    members[#members + 1], counts[#counts + 1] = one_inside, inside
  end
  local docs = #members <= MOST_ON_EDGE and fetch_member_rows(shard, members)
  return docs and { docs = docs, counts = counts } or nil
end
