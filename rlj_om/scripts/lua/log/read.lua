-- Reads the change log, by which a read of several pages keeps to one instant. log/append.lua writes the log.
-- An entry is {id, {'after', the id before it, 'rows', keys and old documents in turn, joined by NUL}}.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`. `call`
-- runs a Redis command. `stop` ends the script with an error status, which `run_script` makes its reply.
--
-- `shard.since` is the id of the last entry that the reader has seen, and `shard.reply.log_position` that of the
-- newest.
--
-- Expects in scope, or includes:
--   lib/common.lua: call, stop
-- lib/shard.lua describes the fields of a `shard`.
--#include lib/common
--#constants LOG

local CATCH_UP_BYTES = 2 ^ 20

-- Reads about a megabyte at most of what was logged after `shard.since`.
-- Returns the id of the last entry read, and the entries' rows joined by NUL. Stops as 'lost' if the log has a gap.
local function read_log(shard)
  local reached, rows, bytes = shard.since, {}, 0
  while reached ~= shard.reply.log_position and bytes < CATCH_UP_BYTES do
    local entries = call('XRANGE', shard.prefix .. LOG, '(' .. reached, '+', 'COUNT', 32)
    if #entries == 0 then
      stop('lost', shard.prefix)
    end
    for _, entry in ipairs(entries) do
      local id, previous_id, old_rows = entry[1], entry[2][2], entry[2][4]
      if previous_id ~= reached then
        stop('lost', shard.prefix)
      end
      reached, rows[#rows + 1] = id, old_rows
      -- Each entry is also charged a fixed amount, so that many small ones end the loop too.
      bytes = bytes + #old_rows + 400
    end
  end
  return reached, table.concat(rows, '\0')
end
