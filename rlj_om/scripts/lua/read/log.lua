-- Reading the change log, by which a long read keeps its instant. append.lua writes it.
--#include lib/common
--#constants LOG

local CATCH_UP_BYTES = 2 ^ 20

-- Some of what was logged after shard.since, and the id that this brings the reader to.
local function catch_up(shard)
  local reached, rows, bytes = shard.since, {}, 0
  while reached ~= shard.position and bytes < CATCH_UP_BYTES do
    local entries = call('XRANGE', shard.prefix .. LOG, '(' .. reached, '+', 'COUNT', 32)
    if #entries == 0 then
      stop('lost', shard.prefix)
    end
    for _, entry in ipairs(entries) do
      if entry[2][2] ~= reached then
        stop('lost', shard.prefix)
      end
      reached, rows[#rows + 1] = entry[1], entry[2][4]
      bytes = bytes + #entry[2][4] + 400
    end
  end
  return reached, table.concat(rows, '\0')
end
