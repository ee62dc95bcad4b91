-- Runs commands at one instant, for set-up and maintenance. Going through a script gives them the
-- same routing, retries and reply shapes as everything else.
--
-- ARGV: commands, each after its length. `EXPECT text command key ...` runs the command, and stops as
-- outdated unless it gives that text ('' for none). It has no reply, and must come before any write.
-- `HOLDS` is the same, but only says whether it does.
-- `PROCESS` gives a name for this run of the server. `TALLY` and `UNTALLY` change a rollup.
-- `ROWS shard name...` and `ROW name shard` give documents as rows.lua reads them; `shard` is JSON.
-- `DEADLINES name...` gives each key's PEXPIRETIME. `SCANROWS shard most timed SCAN ...` gives the cursor and the
-- names, then the documents of the first `most`, and their deadlines if `timed` is 1.
-- Returns {'ok', replies}, or {status, key, detail}.
--#include lookups/rows
--#include maintenance/process
--#include write/holds

local function deadlines(names)
  for i = 1, #names do
    names[i] = call('PEXPIRETIME', names[i])
  end
  return names
end

local function reply_to(first, last)
  if ARGV[first] == 'ROWS' then
    return fetch(cjson.decode(ARGV[first + 1]), ARGV, first + 2, last, true)
  elseif ARGV[first] == 'ROW' then
    return fetch(cjson.decode(ARGV[last]), ARGV, first + 1, first + 1, true)[1]
  elseif ARGV[first] == 'DEADLINES' then
    return deadlines({ unpack(ARGV, first + 1, last) })
  elseif ARGV[first] == 'SCANROWS' then
    local shard, most, timed = unpack(ARGV, first + 1, first + 3)
    local cursor, names = unpack(call(unpack(ARGV, first + 4, last)))
    local read = { unpack(names, 1, math.min(#names, most)) }
    local docs = read[1] and fetch(cjson.decode(shard), read, 1, #read, true) or {}
    return { cursor, names, docs, timed == '1' and deadlines(read) or {} }
  end
  return first == last and redis.call(ARGV[last]) or call(unpack(ARGV, first, last))
end

return answer(function()
  local replies, at = {}, 1
  while at <= #ARGV do
    local last = at + ARGV[at]
    if ARGV[at + 1] == 'PROCESS' then
      replies[#replies + 1] = process()
    elseif ARGV[at + 1] == 'TALLY' or ARGV[at + 1] == 'UNTALLY' then
      --#include write/tally
      replies[#replies + 1] = tally(at, last) or 0
    elseif ARGV[at + 1] == 'HOLDS' then
      replies[#replies + 1] = holds(ARGV[at + 2], reply_to(at + 3, last))
    elseif ARGV[at + 1] ~= 'EXPECT' then
      replies[#replies + 1] = reply_to(at + 1, last)
    elseif not holds(ARGV[at + 2], reply_to(at + 3, last)) then
      stop('outdated', ARGV[at + 4])
    end
    at = last + 1
  end
  return { 'ok', replies }
end)
