-- Script: makes one atomic write. It confirms everything that the client assumed, and then runs the client's commands.
-- Redis does not roll a script back, so no row is changed until nothing can fail.
--
-- This file is also the template of each table's own script. scripts/generated.py fills in the `--#generated` lines
-- with code for that table's rows and indexes, and such a script takes its first part, `own`, as plain arguments. In
-- the general script those lines are empty, and there is no `own`. What few writes need is included where it is used,
-- since a script defines its functions anew at every call.
--
-- Arguments (WriteArguments): a WriteRequest as JSON, or '' if a table's own script needs none; and the `writer` and
--   the `number` of this write, by which a repeat is known. Then, for each part, its rows and its expectations; and
--   then the commands, each after its length. generated.py lists the further arguments of a table's own script.
-- Result (Outcome): 'ok', or 'stale' if no row was changed. A table's own script gives only the server's time for an
--   'ok' with no findings. The results are findings, each {the part's number, a name, values}:
--     wrong     Keys and their true texts.
--     unknown   Rows that a guard (a lookup for a constraint) found, and that the client has not considered.
--     unmet     The subjects whose replies differ, by their places among the part's expectations, from 0.
--     moved     The numbers of a transaction's rechecks that fail.
--     waits     An older write has reserved one of the rows.
--     mistimed  The server's time is outside the period for which the assumptions hold.
--     due       The shard has expired rows to clear away. Only this one comes with 'ok'.
--   A 'stale' with no findings says that a table's own commands could fail. The general script then tells why.
-- Errors: outdated, large, wrongtype, refused, evicts, evicted, policy hidden, and those of search/search_index.lua.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
--
-- A part has its `shard`; the number of `rows` that the client has read, of which the first `changed` are to change;
-- `guards`; `rechecks`, which repeat a transaction's reads; `turns`, the keys to reserve if the write fails; `written`,
-- the bytes of the new rows; and a `budget` if it is to be logged. In ARGV a row is its key and the text that the
-- client believes it to have ('' for no row). An expectation is a reply, a command, and subjects for each of which
-- the command must give that reply; see write_protocol.py. `expected` has one character for each, which counts those
-- arguments. The request has `turn`, its ticket in the queue for contended rows, which it leaves alone if that is
-- `borrowed`; and `full` if the server is out of memory.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/expected_reply.lua: reply_matches
--   log/append.lua: append_to_log
--   write/apply.lua: each_command, reason_to_fail
--   write/guards.lua: unknown_rows
--   write/rare_steps.lua: steps
-- lib/shard.lua describes the fields of a `shard`.
--#constants META LOG WRITERS EXPIRY EXPIRING

local bytes_read, is_server_full, rare_steps = 0, false, nil

-- Returns the functions that few writes need.
local function rare()
  if not rare_steps then
    --#include write/rare_steps
    rare_steps = steps
  end
  return rare_steps
end

-- Confirms and applies the request, and returns the Outcome. A write that has been applied before is not repeated.
local function write()
  -- Runs a command and returns its reply. If it fails, `call` runs it once more, and stops the script with the reason.
  local function read(...)
    local reply = redis.pcall(...)
    if type(reply) == 'table' and reply.err then
      return rare().call(...)
    end
    return reply
  end

  --#include lib/clock
  --#include lib/expected_reply
  --#include log/append
  --#record Outcome
  local ARGV, unpack, try, is_allowed = ARGV, unpack, redis.pcall, redis.acl_check_cmd
  --#arguments WriteArguments
  local request = encoded_request ~= '' and cjson.decode(encoded_request) or {}
  local parts, turn, findings, at, own = request.parts, request.turn, {}, REST, nil
  local most_bytes = request.most_bytes or 2 ^ 20
  --#generated own_part
  is_server_full = request.full

  -- The hash WRITERS maps each writer to "<the number of its last write> <the time of that>".
  local clock, writers = now(), parts[1].shard.prefix .. WRITERS
  local last_write = writer ~= '' and read('HGET', writers, writer)
  if last_write and last_write:match('%d+') + 0 >= number + 0 then
    return Outcome({ status = 'ok', clock = clock, results = findings })
  end
  if request.check_eviction then
    rare().check_eviction_policy()
  end
  if clock < (request.after or 0) or clock >= (request.before or clock + 1) then
    findings[1] = { 1, 'mistimed', { 1 } }
  end

  -- Confirm each part: its schema, reservations, reads, rows, guards and expectations.
  local must_sleep, find_unknown = false, nil
  for place = 1, #parts do
    local part = parts[place]
    local shard, first, last = part.shard, at, at + 2 * part.rows - 1
    local prefix = shard.prefix
    -- log/append.lua describes the three fields of the log. `turns` is when the last reservation of a row ends.
    local meta = read('HMGET', prefix .. META, 'version', 'log', 'log_reviewed', 'log_credit', 'turns')
    if (meta[1] or '') ~= shard.version then
      return { 'outdated', prefix, '' }
    end
    part.meta, part.first, at = meta, first, last + 1
    if KEYS[3] then -- the client has looked at the eviction policy, and may want lost keys to be looked for
      rare().open_shard(shard, part.changed == 0 and not part.guards) -- check() may still repair an index
    end

    if meta[5] and part.changed > 0 then -- some rows are reserved, or were
      local keys = {}
      for i = 1, part.changed do
        keys[i] = ARGV[first + 2 * i - 2]
      end
      if rare().turns().must_wait(prefix, keys, #keys, turn and turn.ticket, clock) then
        must_sleep, findings[#findings + 1] = true, { place, 'waits', { 1 } }
      end
    end

    if part.rechecks then
      rare().open_shard(shard)
      local moved = rare().lookups().failed_rechecks(shard, part.rechecks, clock)
      findings[#findings + 1] = moved[1] and { place, 'moved', moved }
    end

    -- One command shows a table's own script that a lone row is as believed. Other rows are fetched, as a read would.
    local is_as_believed = part.rows == 0
    --#generated is_as_believed
    if not is_as_believed then
      local wrong, bytes = rare().wrong_beliefs(shard, first, last, most_bytes - bytes_read)
      bytes_read, findings[#findings + 1] = bytes_read + bytes, wrong[1] and { place, 'wrong', wrong }
    end

    if part.guards then
      if not find_unknown then
        --#include write/guards
        find_unknown = unknown_rows
      end
      local unknown, bytes = find_unknown(part, first, last, request.most_rows or 1, most_bytes - bytes_read)
      bytes_read, findings[#findings + 1] = bytes_read + bytes, unknown[1] and { place, 'unknown', unknown }
    end

    local lengths, unmet = part.expected, nil
    for i = 1, #lengths do
      local wanted, command, after = ARGV[at], ARGV[at + 1], at + lengths:byte(i) - 48 -- 48 is the code of "0"
      local key = command ~= 'TYPE' and command ~= 'PTTL' and ARGV[at + 2]
      -- Many rows look for their parents among the parents' deadlines, of which there are often none.
      local is_met = after > at + 5 and command == 'ZSCORE' and wanted == '' and try('ZCARD', key) == 0
      for subject = is_met and after or at + (key and 3 or 2), after - 1 do
        local reply
        if key then
          reply = read(command, key, ARGV[subject])
        else
          reply = read(command, ARGV[subject])
        end
        if not reply_matches(wanted, reply) then
          unmet = unmet or {}
          unmet[#unmet + 1] = subject - last - 1
        end
      end
      at = after
    end
    findings[#findings + 1] = unmet and { place, 'unmet', unmet }
  end

  if findings[1] then
    -- Reserve the rows, so that the next attempt can succeed. But while the write sleeps, others can use them.
    if turn and not turn.borrowed and not must_sleep then
      for _, part in ipairs(parts) do
        if part.turns then
          rare().turns().reserve(part.shard.prefix, part.turns, turn, part.meta[5], clock)
        end
      end
    end
    return Outcome({ status = 'stale', clock = clock, results = findings })
  elseif own and own.changed == 0 then -- it had only to confirm
    return clock
  end

  -- See that no command can fail.
  local can_write, run_commands = true, nil
  --#generated check_rows
  if not own or at <= #ARGV then
    --#include write/apply
    local status, key, detail = each_command(at, #ARGV, reason_to_fail)
    for place = own and 2 or 1, #parts do -- a table's own log needs no check, since its failure can be undone
      if parts[place].budget and not status then
        status, key, detail = reason_to_fail('XADD', parts[place].shard.prefix .. LOG, '*', 'rows', '')
      end
      if parts[place].budget and not status then
        status, key, detail = reason_to_fail('PEXPIREAT', parts[place].shard.prefix .. LOG, '0')
      end
    end
    if status then
      return { status, key, detail }
    end
    run_commands = each_command
  end
  if writer ~= '' and not is_allowed('HSET', writers, writer, '') then
    return { 'refused', writers, 'NOPERM this user may not run HSET' }
  end

  -- A table's own script now changes its plain sorted sets. Asking first whether each of those commands could fail
  -- would cost half as much as running it, and they are easily undone if the write cannot go on.
  -- The log comes before the rows, since an entry with no change after it does no harm.
  --#generated move_entries
  for place = 1, #parts do
    local part = parts[place]
    if can_write and part.budget then
      local was_logged, was_reviewed = pcall(append_to_log, part, clock, request.full)
      can_write = was_logged or not own and error(was_reviewed, 0)
      if was_logged and was_reviewed then -- which is seldom enough to look for expired rows too
        local deadlines = part.shard.prefix .. (part.shard.row_prefix and EXPIRING or EXPIRY)
        local due = try('ZRANGEBYSCORE', deadlines, '-inf', clock, 'LIMIT', 0, 1)
        findings[#findings + 1] = due[1] and { place, 'due', due }
      end
      bytes_read = bytes_read + part.written
    end
  end
  if not can_write then
    --#generated restore_entries
    return Outcome({ status = 'stale', clock = clock, results = findings })
  end

  --#generated write_rows
  if run_commands then
    run_commands(at, #ARGV, redis.call)
  end
  local is_new_writer = writer ~= '' and redis.call('HSET', writers, writer, ('%s %d'):format(number, clock)) == 1
  if is_new_writer then -- it clears away a few that have been silent for ten minutes, and so have stopped resending
    local others = try('HRANDFIELD', writers, 8, 'WITHVALUES')
    for i = 1, #others, 2 do
      if math.abs(clock - others[i + 1]:match(' (%d+)')) > 600000 then
        try('HDEL', writers, others[i])
      end
    end
  end
  for place = 1, #parts do
    local part = parts[place]
    if part.meta[5] and (turn and not turn.borrowed or not turn and part.changed > 0) then
      rare().turns().release(part.shard.prefix, turn and turn.ticket, clock)
    end
  end
  return own and not findings[1] and clock or Outcome({ status = 'ok', clock = clock, results = findings })
end

local has_ended, reply = pcall(write)
if not has_ended then
  reply = rare().run_script(function()
    error(reply, 0)
  end)
end
-- Redis counts Lua's garbage as used memory until a later script collects it.
if bytes_read > 2 ^ 20 or is_server_full then
  for i = 1, #ARGV do
    ARGV[i] = false
  end
  collectgarbage('collect')
end
return reply
