-- Finds the rows in an intersection or a union of sorted sets. It defines the op `combined`; read/page.lua says what a
-- step and an estimate take and return.
--
-- A lookup is a list of parts, each a table whose `op` names its kind. run_step[op] does a little of a part, adds rows
-- to `page.docs` (at most `page.most`) and notes its progress in the part, often as `from`. It returns whether the part
-- is finished, and perhaps another part to do first. estimate_rows[op] returns about how many rows a part names. Steps
-- subtract what they do from `work_left`, the script's budget, in which a small row costs 1.
--
-- A key set is {index, spans}, the rows within some bounds of one sorted set, with each low and high bound in turn; or
-- {all} or {any}, the intersection or the union of a list of key sets. `combine_keys` lists its primary keys, or gives
-- nil if they could be over MOST_KEYS, and leaves the most that there can be in `set.size`.
--
-- Expects in scope, or includes:
--   lib/common.lua: call
--   lookups/key_sets.lua: MOST_KEYS, combine_keys, covering_sets, expected_rows_in, most_rows_in
--   read/page.lua: estimate_rows, run_step, work_left
-- lib/shard.lua describes the fields of a `shard`.
--#include lookups/key_sets

local KEYS_PER_WORK = 6 -- listing or testing this many keys costs what a small row does

-- Turns a part {set} into one that reads the rows of that key set. If it has too many keys for one script, the rows
-- come from the smallest sets that cover it, which are noted in `covering` and read in turn.
function run_step.combined(shard, part)
  if not part.covering then
    local keys, _, handled = combine_keys(shard, part.set)
    if keys then
      work_left = work_left - 1 - handled / KEYS_PER_WORK
      return true, keys[1] and { op = 'get', keys = keys } or nil
    end
    local is_quicker_to_read_all = part.set.size > call('ZLEXCOUNT', shard.prefix .. part.every_row, '-', '+')
    if is_quicker_to_read_all then
      return true, { op = 'range', index = part.every_row, start = '-', stop = '+' }
    end
    part.covering, part.set = covering_sets(part.set, {}), nil
  end
  -- The op `equal` reads the rows from each of its `tokens` up to the matching one of `lasts`.
  local set, lows, highs = table.remove(part.covering), {}, {}
  for i = 2, #set.spans, 2 do
    lows[i / 2], highs[i / 2] = set.spans[i - 1], set.spans[i]
  end
  return #part.covering == 0, lows[1] and { op = 'equal', index = set.index, tokens = lows, lasts = highs } or nil
end

-- Returns about how many rows the part reads. `every_row` names a sorted set that has an entry for each row.
function estimate_rows.combined(shard, part)
  local set = part.set or { any = part.covering }
  local most = most_rows_in(shard, set)
  if most > MOST_KEYS then
    return most
  end
  return expected_rows_in(shard, set, math.max(call('ZLEXCOUNT', shard.prefix .. part.every_row, '-', '+'), 1))
end
