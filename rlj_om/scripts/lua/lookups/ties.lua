-- Reads rows that tie in an index's fields, for a query that sorts such rows by their primary keys.
-- It defines the ops `ties` and `if_empty`; read/page.lua says what a step takes and returns.
--
-- A lookup is a list of parts, each a table whose `op` names its kind. run_step[op] does a little of a part, adds rows
-- to `page.docs` (at most `page.most`) and notes its progress in the part, often as `from`. It returns whether the part
-- is finished, and perhaps another part to do first. estimate_rows[op] returns about how many rows a part names.
--
-- A member of a sorted-set index is a token (a value, spelt so that it sorts), NUL and a primary key. A span is the
-- members from a low bound up to, but without, a high one.
--
-- Expects in scope, or includes:
--   lib/common.lua: call
--   lookups/first_keys.lua: choose_keys
--   read/page.lua: estimate_rows, run_step
-- lib/shard.lua describes the fields of a `shard`.
--#include lookups/first_keys

local MOST_CHOSEN = 5000 -- keys in one round. A reader that wants more is given all the rest, in no order
local GROWTH = 4 -- of the keys that a round chooses, so that there are few rounds

-- Reads on in a part {index, starts, stops, reverse}, in the order of whole-number primary keys. The bounds are as
-- ZRANGEBYLEX takes them. The part is also a choice, in which `choose_keys` collects the first `take` keys after
-- `after_key` as `chosen`. If it drops any, it sets `worst_key` to the last that it kept, and another round follows.
-- Each round looks through all the ranges, and gives the next `take` keys as a `get` part. `after_key` then tells the
-- client how far it has come. Within a round, `from` is the number of the range, and `cursor` the place in it.
function run_step.ties(shard, part, page)
  if not part.from then
    local take = math.max(page.most, GROWTH * (part.take or 0))
    part.from, part.chosen, part.take = 1, {}, take <= MOST_CHOSEN and take or nil
  end
  local start, stop = part.cursor or part.starts[part.from], part.stops[part.from]
  part.cursor = choose_keys(shard.prefix .. part.index, start, stop, part)
  part.from = part.cursor and part.from or part.from + 1
  local is_round_over = part.from > #part.starts
  if part.take and not is_round_over then
    return false
  end
  local get_part, has_dropped_keys = part.chosen[1] and { op = 'get', keys = part.chosen }, part.worst_key ~= nil
  part.chosen = {}
  if has_dropped_keys then
    part.from, part.after_key, part.worst_key = nil, part.worst_key, nil
  end
  return is_round_over and not has_dropped_keys, get_part
end

estimate_rows.ties = estimate_rows.merge -- which also adds up the sizes of the ranges from `starts` to `stops`

-- Turns a part {index, spans, part, otherwise} into its `part` if no span has a member, or else into `otherwise`.
function run_step.if_empty(shard, choice)
  for i = 1, #choice.spans, 2 do
    if call('ZLEXCOUNT', shard.prefix .. choice.index, '[' .. choice.spans[i], '(' .. choice.spans[i + 1]) > 0 then
      return true, choice.otherwise
    end
  end
  return true, choice.part
end

-- Returns the estimate for `part`, taking the spans to be empty.
function estimate_rows.if_empty(shard, choice)
  return estimate_rows[choice.part.op](shard, choice.part)
end
