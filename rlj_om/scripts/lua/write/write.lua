-- Script: makes one atomic write. It confirms everything that the client assumed, and then runs the client's commands.
-- Redis does not roll a script back, so no row is changed until nothing can fail.
--
-- This file is also the template of each table's own script. scripts/generated.py fills in the `--#generated` lines
-- with code for that table's rows and indexes. In the general script those lines do nothing. Filled in, they do this:
--   own_part         Makes the first part from plain arguments, calls it `own`, and moves `at` to its rows.
--   is_as_believed   Sets the local of that name, if the part has one row and one command shows it to be as believed.
--   check_rows       Clears `can_write` if the user may not write the rows, and moves `at` past the table's commands.
--   move_entries     Changes the table's sorted sets, and clears `can_write` if that fails.
--   restore_entries  Undoes those changes.
--   write_rows       Stores and deletes the rows.
-- What few writes need is included where it is used, since a script defines its functions anew at every call.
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
--     due       The shard has expired rows to clear away. Only this one can come with 'ok'.
--   A 'stale' with no findings says that a table's own commands could fail. The general script then tells why.
-- Errors: outdated, large, wrongtype, refused, evicts, evicted, policy hidden, and those of search/search_index.lua.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
--
-- The request has one of its `parts` for each shard, with the `shard` and these:
--   rows, changed   How many rows the client has read, and how many of those, from the first, are to change. In ARGV a
--                   row is its key and the text that the client believes it to have ('' for no row).
--   expected        A character for each expectation, which counts its arguments. An expectation is a reply, a command,
--                   and the keys or members ("subjects") for each of which the command must give that reply.
--   guards          Lookups that may find only those rows.
--   rechecks        A transaction's reads, which must give the same answers again.
--   turns           The keys to reserve if the write fails.
--   budget          Present if the old rows are to go into the change log. `written` is the bytes of the new rows.
-- The request may also have these:
--   turn            {ticket, lasts, borrowed}: its place in the queue for contended rows. A `borrowed` ticket lets it
--                   past another's reservation, which it neither ends nor extends.
--   after, before   The server's times between which its assumptions hold.
--   most_rows       About how many unknown rows to return, and `most_bytes`, how much to read before it is 'large'.
--   full            The server is out of memory.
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

local bytes_read, is_server_full, defined_rare_steps = 0, false, nil

-- Returns the functions that few writes need, which it defines at first use.
local function rare_steps()
  if not defined_rare_steps then
    --#include write/rare_steps
    defined_rare_steps = steps
  end
  return defined_rare_steps
end

-- Confirms and applies the request, and returns the Outcome. A write that has been applied before is not repeated.
local function write()
  -- Runs a command and returns its reply. If it fails, `call` runs it once more, and stops the script with the reason.
  local function read(...)
    local reply = redis.pcall(...)
    if type(reply) == 'table' and reply.err then
      return rare_steps().call(...)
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
  local parts, turn, findings = request.parts, request.turn, {}
  local has_own_ticket = turn and not turn.borrowed
  local at = REST -- the next place to read in ARGV. REST is the one after the named arguments
  local own -- the first part, but only in a table's own script
  local most_bytes = request.most_bytes or 2 ^ 20
  --#generated own_part
  is_server_full = request.full

  -- The hash WRITERS maps each writer to "<the number of its last write> <the time of that>".
  local clock, writers = now(), parts[1].shard.prefix .. WRITERS
  local last_write = writer ~= '' and read('HGET', writers, writer)
  local is_repeat = last_write and last_write:match('%d+') + 0 >= number + 0
  if is_repeat then
    return Outcome({ status = 'ok', clock = clock, results = findings })
  end
  if request.check_eviction then
    rare_steps().check_eviction_policy()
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
    -- The three fields of the log are for `append_to_log`. `turns` is when the last reservation of a row ends.
    local meta = read('HMGET', prefix .. META, 'version', 'log', 'log_reviewed', 'log_credit', 'turns')
    local stored_version, reserved_until = meta[1] or '', meta[5]
    if stored_version ~= shard.version then
      return { 'outdated', prefix, '' }
    end
    part.meta, part.first, at = meta, first, last + 1
    -- A third key says that scripts may not read the eviction policy. `open_shard` may then look for evicted keys.
    if KEYS[3] then
      local skip_eviction_check = part.changed == 0 and not part.guards -- so that check() can still repair an index
      rare_steps().open_shard(shard, skip_eviction_check)
    end

    if reserved_until and part.changed > 0 then
      local keys = {}
      for i = 1, part.changed do
        keys[i] = ARGV[first + 2 * i - 2]
      end
      if rare_steps().turns().must_wait(prefix, keys, #keys, turn and turn.ticket, clock) then
        must_sleep, findings[#findings + 1] = true, { place, 'waits', { 1 } }
      end
    end

    if part.rechecks then
      rare_steps().open_shard(shard)
      local moved = rare_steps().lookups().failed_rechecks(shard, part.rechecks, clock)
      findings[#findings + 1] = moved[1] and { place, 'moved', moved }
    end

    -- One command shows a table's own script that a lone row is as believed. Other rows are fetched, as a read would.
    local is_as_believed = part.rows == 0
    --#generated is_as_believed
    if not is_as_believed then
      local wrong, bytes = rare_steps().wrong_beliefs(shard, first, last, most_bytes - bytes_read)
      bytes_read, findings[#findings + 1] = bytes_read + bytes, wrong[1] and { place, 'wrong', wrong }
    end

    if part.guards then
      if not find_unknown then
        --#include write/guards
        find_unknown = unknown_rows
      end
      local unknown, bytes = find_unknown(part, first, last, request.most_rows or 1, most_bytes - bytes_read)
      bytes_read, findings[#findings + 1] = bytes_read + bytes, unknown[1] and { place, 'unknown', unknown }
      -- A guard cannot find a row that Redis has removed, but the feed must have its delete before a change that takes
      -- its unique value. If there are too many for one script, the next attempt goes on with them.
      local must_report_expiry = shard.feed_has_expiry and part.changed > 0 and not is_server_full
      if must_report_expiry and not rare_steps().expired_rows().add_overdue_deletes(shard, clock) then
        findings[#findings + 1] = { place, 'due', { 1 } }
      end
    end

    local lengths, unmet = part.expected, nil
    for i = 1, #lengths do
      local wanted, command = ARGV[at], ARGV[at + 1]
      local next_expectation = at + lengths:byte(i) - 48 -- 48 is the code of "0"
      local key = command ~= 'TYPE' and command ~= 'PTTL' and ARGV[at + 2] -- the subjects of those two are keys
      local first_subject = at + (key and 3 or 2)
      -- Many rows expect that their parents are not in the sorted set of deadlines, which is often empty.
      local expects_many_absent = command == 'ZSCORE' and wanted == '' and next_expectation - first_subject > 2
      if expects_many_absent and try('ZCARD', key) == 0 then
        first_subject = next_expectation -- none need be asked about
      end
      for subject = first_subject, next_expectation - 1 do
        local reply
        if command == 'XRANGE' then -- the subject is the id of a stream's entry, and so is the reply if that is there
          local entry = read(command, key, ARGV[subject], ARGV[subject])[1]
          reply = entry and entry[1]
        elseif key then
          reply = read(command, key, ARGV[subject])
        else
          reply = read(command, ARGV[subject])
        end
        if not reply_matches(wanted, reply) then
          unmet = unmet or {}
          unmet[#unmet + 1] = subject - last - 1 -- the expectations begin just after `last`
        end
      end
      at = next_expectation
    end
    findings[#findings + 1] = unmet and { place, 'unmet', unmet }
  end

  if findings[1] then
    -- Reserve the rows, so that the next attempt can succeed. But while the write sleeps, others can use them.
    if has_own_ticket and not must_sleep then
      for _, part in ipairs(parts) do
        if part.turns then
          local reserved_until = part.meta[5]
          rare_steps().turns().reserve(part.shard.prefix, part.turns, turn, reserved_until, clock)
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
  if not own or at <= #ARGV then -- a table's own script often has no further commands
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
      local was_logged, result = pcall(append_to_log, part, clock, request.full)
      local was_trimmed = was_logged and result -- that happens every few seconds or kilobytes
      if not was_logged and own then
        can_write = false
      elseif not was_logged then
        error(result, 0)
      elseif was_trimmed then -- which is seldom enough to look for expired rows too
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
    -- A write ends its own reservations. One that has no ticket only clears away those that are over.
    local reserved_until = part.meta[5]
    if reserved_until and (has_own_ticket or not turn and part.changed > 0) then
      rare_steps().turns().release(part.shard.prefix, turn and turn.ticket, clock)
    end
  end
  if own and not findings[1] then
    return clock
  end
  return Outcome({ status = 'ok', clock = clock, results = findings })
end

local has_returned, reply = pcall(write)
if not has_returned then -- `run_script` turns the error of a `stop` into a reply, and raises any other again
  reply = rare_steps().run_script(function()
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
