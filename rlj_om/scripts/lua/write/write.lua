-- Script: makes one atomic write. It confirms everything that the client assumed, and then runs the client's commands.
-- Redis does not roll a script back, so nothing is written until nothing can fail.
--
-- Arguments: a WriteRequest as JSON, with a ShardPart for each shard; then the text that the client believes each of
--   the parts' keys to have ('' for no row); then the commands, each after its length.
-- Result (Outcome): 'ok', or 'stale' if an assumption was wrong and no row was changed. Its results are findings, each
--   {the shard's number, a name, values}:
--     wrong     Keys and their true texts.
--     unknown   Rows that a guard (a lookup for a constraint) found, and that the client has not considered.
--     unmet     The numbers of the expected replies that differ.
--     moved     The numbers of a transaction's rechecks that fail.
--     waits     An older write has reserved one of the rows.
--     mistimed  The server's time is outside the period for which the assumptions hold.
--     due       The shard has expired rows to clear away. Only this one comes with 'ok'.
-- Errors: outdated, large, wrongtype, refused, evicts, evicted, policy hidden, and those of search/search_index.lua.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
--
-- A part has its `shard`; the `keys` of the rows that the client has read, of which the first `changed` are to change;
-- `guards`; `rechecks`, which repeat a transaction's reads; `expected`, each a reply and then its command; `turns`, the
-- keys to reserve if the write fails; `written`, the bytes of the new rows; and a `budget` if it is to be logged. The
-- request has the `writer` and the `number` of this write, by which a repeat is known; `turn`, its ticket in the queue
-- for contended rows, which it leaves alone if that is `borrowed`; and `full` if the server is out of memory.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/common.lua: call, check_eviction_policy, run_script, stop
--   lib/expected_reply.lua: reply_matches
--   lib/shard.lua: open_shard
--   log/append.lua: append_to_log, meta_for_writing
--   lookups/rows.lua: ROWS_PER_COMMAND, fetch_rows
--   transactions/recheck.lua: failed_rechecks
--   write/apply.lua: each_command, reason_to_fail, run
--   write/guards.lua: unknown_rows
--   write/timing.lua: is_repeated, is_timely, note_writer
--   write/turns.lua: must_wait, release, reserve
-- lib/shard.lua describes the fields of a `shard`.
--#include lookups/rows
--#include lib/expected_reply
--#include write/apply
--#include write/timing
--#include log/append
--#record Outcome
--#constants LOG WRITERS

local COLLECT_GARBAGE_BYTES = 2 ^ 20 -- bytes of rows after which the script collects its own garbage

local request = cjson.decode(ARGV[1])
local next_argument, bytes_read, findings = 2, 0, {}

-- Adds a finding about the shard with this number, unless it has no values.
local function report(number, name, values)
  if #values > 0 then
    findings[#findings + 1] = { number, name, values }
  end
end

-- Counts bytes of rows that were read, and stops as 'large' once the request's limit has been passed.
local function count_bytes(part, bytes)
  if bytes > 0 and bytes_read > request.most_bytes then -- the last row may pass it, so one of any size can be deleted
    stop('large', part.shard.prefix)
  end
  bytes_read = bytes_read + bytes
end

-- Compares the part's rows with the texts in ARGV, and returns the keys and true texts of those that differ.
-- It also adds each text to the set `known`, and keeps the rows that are to change in `part.old`, for the change log.
local function wrong_beliefs(part, known)
  local wrong, keys = {}, part.keys
  local most = math.min(ROWS_PER_COMMAND, part.shard.cache.max_rows_per_fetch or ROWS_PER_COMMAND)
  part.old = {}
  for first = 1, #keys, most do
    for i, doc in ipairs(fetch_rows(part.shard, keys, first, math.min(first + most - 1, #keys))) do
      local key, text = keys[first + i - 1], doc or ''
      count_bytes(part, #text)
      if text ~= ARGV[next_argument] then
        wrong[#wrong + 1] = key
        wrong[#wrong + 1] = text
      end
      if first + i - 1 <= part.changed then
        part.old[#part.old + 1] = key
        part.old[#part.old + 1] = text
      end
      known[text], next_argument = true, next_argument + 1
    end
  end
  return wrong
end

local defined_turn_functions

-- Returns the functions that reserve rows, which are defined at first use.
local function turn_functions()
  if not defined_turn_functions then
    --#include write/turns
    defined_turn_functions = { must_wait = must_wait, reserve = reserve, release = release }
  end
  return defined_turn_functions
end

-- Calls `unknown_rows`, which is defined at first use and then kept for the other shards.
local function find_unknown(...)
  --#include write/guards
  find_unknown = unknown_rows
  return unknown_rows(...)
end

-- Checks all of the client's assumptions about one shard, and reports those that are wrong.
local function confirm(number, part, clock)
  local shard, known = part.shard, {}
  local touches_only_indexes = part.changed == 0 and not part.guards[1] -- as when check() repairs one
  open_shard(shard, touches_only_indexes)
  if part.changed > 0 or request.turn then
    part.meta = meta_for_writing(call, shard.prefix)
    part.last_turn_end = part.meta[5] -- when the shard's last reservation ends, if it has any
  end
  local ticket = request.turn and request.turn.ticket
  if part.last_turn_end and turn_functions().must_wait(shard.prefix, part.keys, part.changed, ticket, clock) then
    report(number, 'waits', { 1 })
  end
  if part.rechecks then
    --#include transactions/recheck
    report(number, 'moved', failed_rechecks(shard, part.rechecks, clock))
  end
  report(number, 'wrong', wrong_beliefs(part, known))
  if part.guards[1] then
    local unknown, bytes = find_unknown(shard, part.guards, known, request.most_rows, request.most_bytes - bytes_read)
    count_bytes(part, bytes)
    report(number, 'unknown', unknown)
  end
  local unmet = {}
  for place, expected in ipairs(part.expected) do
    if not reply_matches(expected[1], call(unpack(expected, 2))) then
      unmet[#unmet + 1] = place
    end
  end
  report(number, 'unmet', unmet)
end

-- Reserves the rows of a write that has failed, so that its next attempt can succeed.
local function take_turns(clock)
  for _, finding in ipairs(findings) do
    if finding[2] == 'waits' then -- it will sleep, and others can use the rows meanwhile
      return
    end
  end
  for _, part in ipairs(request.parts) do
    if #part.turns > 0 then
      turn_functions().reserve(part.shard.prefix, part.turns, request.turn, part.last_turn_end, clock)
    end
  end
end

-- Stops the script if it is given a status.
local function stop_if_failed(status, ...)
  if status then
    stop(status, ...)
  end
end

-- Stops if any command of the write could fail, including those for the change log and the list of writers.
local function check_commands(writers)
  stop_if_failed(each_command(next_argument, #ARGV, reason_to_fail))
  for _, part in ipairs(request.parts) do
    if part.budget then
      local key = part.shard.prefix .. LOG
      stop_if_failed(reason_to_fail('XADD', key, '*', 'rows', ''))
      stop_if_failed(reason_to_fail('PEXPIREAT', key, '0'))
    end
  end
  if request.number then
    stop_if_failed(reason_to_fail('HSET', writers, request.writer, ''))
  end
end

-- Confirms and applies the request, and returns the Outcome. A write that has been applied before is not repeated.
local function write()
  local clock, writers = now(), request.parts[1].shard.prefix .. WRITERS
  if request.number and is_repeated(call('HGET', writers, request.writer), request.number) then
    return Outcome({ status = 'ok', clock = clock, results = {} })
  end
  if request.check_eviction then
    check_eviction_policy()
  end

  if not is_timely(request, clock) then
    report(1, 'mistimed', { 1 })
  end
  for number, part in ipairs(request.parts) do
    confirm(number, part, clock)
  end
  if #findings > 0 then
    if request.turn and not request.turn.borrowed then
      take_turns(clock)
    end
    return Outcome({ status = 'stale', clock = clock, results = findings })
  end

  check_commands(writers)
  for number, part in ipairs(request.parts) do -- the log first, since an entry with no change after it does no harm
    local shard = part.shard
    local log_was_reviewed = part.budget
      and append_to_log(shard.prefix, part.meta, part.budget, part.old, part.written, clock, request.full)
    if log_was_reviewed then -- which is seldom enough to look for expired rows too
      report(number, 'due', call('ZRANGEBYSCORE', shard.cache.deadlines_key, '-inf', clock, 'LIMIT', 0, 1))
    end
    bytes_read = bytes_read + part.written
    if part.last_turn_end and not (request.turn or {}).borrowed then
      turn_functions().release(shard.prefix, (request.turn or {}).ticket, clock)
    end
  end
  each_command(next_argument, #ARGV, run)
  if request.number then
    note_writer(writers, request.writer, request.number, clock)
  end
  return Outcome({ status = 'ok', clock = clock, results = findings })
end

local reply = run_script(write)
-- Redis counts Lua's garbage as used memory until a later script collects it.
if bytes_read > COLLECT_GARBAGE_BYTES or request.full then
  request = nil
  for i = 1, #ARGV do
    ARGV[i] = false
  end
  collectgarbage('collect')
end
return reply
