-- Template of a table's own script, which makes ordinary writes: those to rows of one shard, when all is as expected.
-- scripts/generated.py fills in each `--#generated` line with straight-line code for the table's rows and indexes.
-- It judges nothing. If it declines, the client corrects its rows or hands the write to write/write.lua, which says why.
-- What few writes need is included where it is used, since a script defines its functions at every call.
--
-- Arguments (TableArguments), and from ARGV[REST] on the sections that scripts/generated.py lists.
-- Result: a TableOutcome, which is 'stale' if nothing was changed. Only the server's time stands for a plain 'ok'.
-- Errors: none of its own. Whatever goes wrong is 'stale'.
--
-- The arguments are locals: the shard's key `prefix` and its JSON (`packed_shard`); the `version` of the table's
-- schema; the `writer` and the `number` of this write, by which a repeat is known; the change log's `budget`; and
-- `extra_checks`, JSON with a period of time and with guards, which are lookups that must find no row but the write's
-- own.
--
-- The generated lines give `written`, the bytes of the new rows, and the last place in ARGV of each section. From REST
-- on, the sections are: the key and the believed text ('' for none) of each row that changes (to `changed_rows_end`)
-- and of each that is only confirmed (`rows_end`); an expected reply, a command and a key (`key_checks_end`); the same
-- with a field (`field_checks_end`); the arguments of the generated commands (`additions_end`); and other commands,
-- each after its length, of which the removals come first (`listed_removals_end`).
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/common.lua: check_eviction_policy
--   lib/expected_reply.lua: reply_matches
--   lib/shard.lua: open_shard
--   log/append.lua: append_to_log, meta_for_writing
--   lookups/rows.lua: fetch_rows
--   write/apply.lua: each_command, reason_to_fail
--   write/guards.lua: unknown_rows
--   write/timing.lua: is_repeated, is_timely, note_writer
--   write/turns.lua: must_wait, release
-- lib/shard.lua describes the fields of a `shard`.
--#include lib/clock
--#include lib/expected_reply
--#include write/timing
--#include log/append
--#arguments TableArguments
--#record TableOutcome
--#constants WRITERS

local MOST_BYTES = 2 ^ 20 -- of unexpected rows, after which it reads no more
local ARGV, unpack, type, try, is_allowed = ARGV, unpack, type, redis.pcall, redis.acl_check_cmd
--#generated sections

local clock, writers = now(), prefix .. WRITERS
local last_write = try('HGET', writers, writer)
local is_refused = type(last_write) == 'table'
if not is_refused and is_repeated(last_write, number) then
  return clock
end
-- meta[1] is the stored version, meta[5] is set if rows are reserved, and meta[6] if the shard has very large rows.
local meta = meta_for_writing(try, prefix)
if meta[1] ~= version or is_refused then
  return TableOutcome({ status = 'stale', clock = clock })
end

-- One command shows that all of a group's new rows are absent, unless it might bring back many large ones.
local are_absent = false
if rows_end > REST + 1 and not meta[6] then
  local absent = {}
  for at = REST, rows_end, 2 do
    if ARGV[at + 1] == '' then
      absent[#absent + 1] = ARGV[at]
    end
  end
  if absent[2] then
    --#generated are_absent
  end
end

-- One command shows that any other row is as believed. Only where it does not is the row fetched, as a read would.
-- `wrong` collects the keys and true texts of the rows that differ, for the client to correct.
local wrong, wrong_bytes = nil, 0
for at = REST, rows_end, 2 do
  local key, believed = ARGV[at], ARGV[at + 1]
  --#generated is_as_believed
  if not is_as_believed then
    --#include lookups/rows
    local was_read, docs = pcall(fetch_rows, cjson.decode(packed_shard), { key }, 1, 1)
    if not was_read or wrong_bytes > MOST_BYTES then
      return TableOutcome({ status = 'stale', clock = clock })
    end
    local text = docs[1] or ''
    if text ~= believed then
      wrong, wrong_bytes = wrong or {}, wrong_bytes + #text
      wrong[#wrong + 1] = key
      wrong[#wrong + 1] = text
    end
  end
end

local waits = false
if meta[5] then -- some rows are reserved, or were
  --#include lib/common
  --#include write/turns
  local keys = {}
  for at = REST, rows_end, 2 do
    keys[#keys + 1] = ARGV[at]
  end
  local was_read, is_reserved = pcall(must_wait, prefix, keys, #keys, nil, clock)
  if not was_read then
    return TableOutcome({ status = 'stale', clock = clock })
  end
  waits = is_reserved
end
if wrong or waits then
  return TableOutcome({ status = 'stale', clock = clock, wrong = wrong or {}, waits = waits })
end

local can_write = true
for at = rows_end + 1, key_checks_end, 3 do
  can_write = can_write and reply_matches(ARGV[at], try(ARGV[at + 1], ARGV[at + 2]))
end
local empty_set -- such as the parents' deadlines, in which each row of a group would look for its own parent
for at = key_checks_end + 1, field_checks_end, 4 do
  local wanted, command, key = ARGV[at], ARGV[at + 1], ARGV[at + 2]
  local wants_no_member = wanted == '' and command == 'ZSCORE'
  if wants_no_member and empty_set == nil and at + 4 < field_checks_end then
    empty_set = try('ZCARD', key) == 0 and key
  end
  if not (wants_no_member and key == empty_set) then
    can_write = can_write and reply_matches(wanted, try(command, key, ARGV[at + 3]))
  end
end

-- If a guard finds rows that the client has not considered, these are the number of its part and those rows.
local guard, unknown
if can_write and extra_checks ~= '' then
  local request = cjson.decode(extra_checks)
  can_write = is_timely(request, clock)
  if can_write and (request.check_eviction or #request.parts > 0) then
    can_write = pcall(function()
      --#include write/guards
      if request.check_eviction then
        check_eviction_policy()
      end
      local own_rows = {}
      for at = REST + 1, rows_end, 2 do
        own_rows[ARGV[at]] = true
      end
      for place, part in ipairs(request.parts) do
        open_shard(part.shard)
        guard, unknown = place, unknown_rows(part.shard, part.guards, part.shard.prefix == prefix and own_rows or {}, 1)
        assert(#unknown == 0, 'another row has a say')
      end
    end)
  end
end
if can_write and changed_rows_end < REST then -- it had only to confirm
  return clock
end

-- Redis does not roll a script back, so nothing is written until nothing can fail.
--#generated checks
local for_each_listed
if can_write and #ARGV > additions_end then -- commands whose keys the table's record does not name
  --#include write/apply
  can_write, for_each_listed = not each_command(additions_end + 1, #ARGV, reason_to_fail), each_command
end
local log_was_reviewed
if can_write and is_allowed('HSET', writers, writer, '') then
  local old_rows = { unpack(ARGV, REST, changed_rows_end) }
  can_write, log_was_reviewed = pcall(append_to_log, prefix, meta, budget, old_rows, written, clock)
else
  can_write = false
end
if not can_write then
  return TableOutcome({ status = 'stale', clock = clock, guard = guard, unknown = unknown })
end

if listed_removals_end > additions_end then
  for_each_listed(additions_end + 1, listed_removals_end, redis.call)
end
--#generated commands
if #ARGV > listed_removals_end then
  for_each_listed(listed_removals_end + 1, #ARGV, redis.call)
end
note_writer(writers, writer, number, clock)
if meta[5] then
  --#include lib/common
  --#include write/turns
  release(prefix, nil, clock)
end
-- Now and then the client is also told how many expired rows there are to clear away.
local due = log_was_reviewed and try('ZCOUNT', prefix .. deadlines_name, '-inf', clock)
return type(due) == 'number' and due > 0 and TableOutcome({ status = 'ok', clock = clock, due = due }) or clock
