-- Goes through a run of members with one value, for a query that sorts such rows by their whole-number primary keys.
-- The index has them in the order of those keys' text, so all must be looked at, but few need be fetched.
-- It defines the op `ties`; read/page.lua says what a step takes and returns.
--
-- A lookup is a list of parts, each a table whose `op` names its kind. run_step[op] does a little of a part, adds rows
-- to `page.docs` (at most `page.most`) and notes its progress in the part, often as `from`. It returns whether the part
-- is finished, and perhaps another part to do first. estimate_rows[op] returns about how many rows a part names. Steps
-- subtract what they do from `work_left`, the script's budget, in which a small row costs 1.
--
-- A member of a sorted-set index is a token (a value, spelt so that it sorts), NUL and a primary key. A span is the
-- members from a low bound up to, but without, a high one.
--
-- `part.start` and `part.stop` are bounds as ZRANGEBYLEX takes them. `tie` is how the tying members begin, and
-- `last_key` is the primary key of the last row that the client needs so far.
--
-- Expects in scope, or includes:
--   lookups/members.lua: primary_keys_of
--   lookups/rows.lua: ROWS_PER_COMMAND, fetch_rows
--   lookups/sorted_sets.lua: members_between
--   read/page.lua: add_to_page, estimate_rows, rows_to_fetch, run_step, work_left
-- lib/shard.lua describes the fields of a `shard`.

-- Reads on in a `range` part that has been given {tie, last_key, descending}. Of the members that start with `tie`, it
-- fetches those whose keys do not sort after `last_key`. Where they end, so does the page, and the part is a `range`.
function run_step.ties(shard, part, page)
  local members = members_between(shard.prefix .. part.index, part.start, part.stop, part.reverse, ROWS_PER_COMMAND + 1)
  local keys, room, last_key = primary_keys_of(members), rows_to_fetch(shard, page), tonumber(part.last_key)
  local wanted, at = {}, 1
  while at <= math.min(#members, ROWS_PER_COMMAND) and #wanted < room and members[at]:sub(1, #part.tie) == part.tie do
    local key = tonumber(keys[at]) or last_key -- rounding can only make two keys equal, and then the row is fetched
    local sorts_before_last = (key > last_key) == part.descending
    if key == last_key or sorts_before_last then
      wanted[#wanted + 1] = keys[at]
    end
    at = at + 1
  end
  work_left = work_left - 1 - #members / 4
  if #wanted > 0 then
    add_to_page(shard, page, fetch_rows(shard, wanted, 1, #wanted))
  end
  local following = members[at]
  if following and following:sub(1, #part.tie) ~= part.tie then
    part.op, work_left = 'range', 0
  end
  part.start = following and '[' .. following
  return not following
end

estimate_rows.ties = estimate_rows.range
