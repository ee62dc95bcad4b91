-- One atomic write: confirm everything that the client assumed, then run its commands.
-- Redis does not roll a script back, so nothing is written until nothing can fail.
--
-- ARGV[1]: a WriteRequest, as JSON; write_protocol.py describes its fields. Then the believed text of each
--   shard's keys ('' for no row), and commands, each after its length.
-- Returns an Outcome, 'ok' or 'stale', or {status, key, detail}. A finding is a shard's number,
--   the name of a field of Finding, and its value.
--#include lookups/rows
--#include write/apply
--#include write/append
--#record Outcome
--#constants LOG WRITERS

local LARGE = 2 ^ 20 -- bytes of rows after which the script collects its own garbage

local request = cjson.decode(ARGV[1])
local cursor, bytes_read, findings = 2, 0, {}

local function report(number, name, values)
  if #values > 0 then
    findings[#findings + 1] = { number, name, values }
  end
end

local function count_bytes(part, bytes)
  if bytes > 0 and bytes_read > request.most_bytes then -- the last row may pass it, so one of any size can be deleted
    stop('large', part.shard.prefix)
  end
  bytes_read = bytes_read + bytes
end

local function wrong_beliefs(part, known)
  local wrong, keys, most = {}, part.keys, math.min(CHUNK, part.shard.at_once or CHUNK)
  part.old = {}
  for first = 1, #keys, most do
    for i, doc in ipairs(fetch(part.shard, keys, first, math.min(first + most - 1, #keys))) do
      local key, text = keys[first + i - 1], doc or ''
      count_bytes(part, #text)
      if text ~= ARGV[cursor] then
        wrong[#wrong + 1] = key
        wrong[#wrong + 1] = text
      end
      if first + i - 1 <= part.changed then
        part.old[#part.old + 1] = key
        part.old[#part.old + 1] = text
      end
      known[text], cursor = true, cursor + 1
    end
  end
  return wrong
end

local turning

local function turns()
  if not turning then
    --#include write/turns
    turning = { must_wait = must_wait, reserve = reserve, release = release }
  end
  return turning
end

local function find_unknown(...) -- defined at first use, and then kept for the other shards
  --#include write/guards
  find_unknown = unknown_rows
  return unknown_rows(...)
end

local function confirm(number, part, clock)
  local shard, known = part.shard, {}
  open(shard, part.changed == 0 and not part.guards[1]) -- as when check() repairs an index
  if part.changed > 0 or request.turn then
    part.meta = meta_for_writing(call, shard.prefix)
    part.busy = part.meta[5]
  end
  if part.busy and turns().must_wait(shard.prefix, part.keys, part.changed, (request.turn or {}).ticket, clock) then
    report(number, 'waits', { 1 })
  end
  if part.rechecks then
    --#include transactions/recheck
    report(number, 'moved', moved(shard, part.rechecks, clock))
  end
  report(number, 'wrong', wrong_beliefs(part, known))
  if part.guards[1] then
    local unknown, bytes = find_unknown(shard, part.guards, known, request.most_rows, request.most_bytes - bytes_read)
    count_bytes(part, bytes)
    report(number, 'unknown', unknown)
  end
  local unmet = {}
  for place, expected in ipairs(part.expected) do
    unmet[#unmet + 1] = not holds(expected[1], call(unpack(expected, 2))) and place or nil
  end
  report(number, 'unmet', unmet)
end

local function take_turns(clock)
  for _, finding in ipairs(findings) do
    if finding[2] == 'waits' then -- it will sleep, and others can use the rows meanwhile
      return
    end
  end
  for _, part in ipairs(request.parts) do
    if #part.turns > 0 then
      turns().reserve(part.shard.prefix, part.turns, request.turn, part.busy, clock)
    end
  end
end

local function refuse(status, ...)
  if status then
    stop(status, ...)
  end
end

local function check_commands(writers)
  refuse(each_command(cursor, #ARGV, obstacle))
  for _, part in ipairs(request.parts) do
    if part.budget then
      local key = part.shard.prefix .. LOG
      refuse(obstacle('XADD', key, '*', 'rows', ''))
      refuse(obstacle('PEXPIREAT', key, '0'))
    end
  end
  if request.number then
    refuse(obstacle('HSET', writers, request.writer, ''))
  end
end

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
    if part.budget and log(shard.prefix, part.meta, part.budget, part.old, part.written, clock, request.full) then
      report(number, 'due', call('ZRANGEBYSCORE', shard.expiry, '-inf', clock, 'LIMIT', 0, 1))
    end
    bytes_read = bytes_read + part.written
    if part.busy and not (request.turn or {}).borrowed then
      turns().release(shard.prefix, (request.turn or {}).ticket, clock)
    end
  end
  each_command(cursor, #ARGV, run)
  if request.number then
    note_writer(writers, request.writer, request.number, clock)
  end
  return Outcome({ status = 'ok', clock = clock, results = findings })
end

local reply = answer(write)
if bytes_read > LARGE or request.full then -- Redis counts Lua's garbage as used memory until a later script collects it
  request = nil
  for i = 1, #ARGV do
    ARGV[i] = false
  end
  collectgarbage('collect')
end
return reply
