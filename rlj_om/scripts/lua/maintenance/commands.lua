-- Script: runs a list of commands at one instant, for set-up and maintenance. Going through a script gives them the
-- same routing, retries and reply shapes as everything else.
--
-- Arguments: the commands, each after its length. Besides those of Redis there are these, where `shard` is JSON:
--   EXPECT text command...   Stops as 'outdated' unless the command gives that text ('' for none). It has no reply,
--                            and must come before any write.
--   HOLDS text command...    Tells whether the command gives that text.
--   PROCESS                  Gives a name for this run of the server.
--   TALLY, UNTALLY           Add members to a rollup, or remove them; see write/rollup_totals.lua.
--   POST, UNPOST, REPOST     Add, remove or replace members of a full-text index; see text/postings.lua.
--   UNPOSTED set member...   Gives the members that lack postings; see text/verify.lua.
--   ROWS shard name...       Gives the rows' documents.
--   ROW name shard           Gives one row's document.
--   DEADLINES name...        Gives each key's PEXPIRETIME.
--   SCANROWS shard most timed SCAN...   Gives the cursor, the names, the documents of the first `most`, and their
--                            deadlines if `timed` is 1.
-- Result: {'ok', replies}.
-- Errors: outdated, wrongtype, refused.
--
-- `call` runs a Redis command. `stop` ends the script with an error status, which `run_script` makes its reply.
--
-- A rollup is an index of counts and sums by group, and postings are a full-text index's lists of the rows that have
-- each term. `shard` says how a table's rows are stored, and a `name` is a row's Redis key.
--
-- Expects in scope, or includes:
--   lib/common.lua: call, run_script, stop
--   lib/expected_reply.lua: reply_matches
--   lib/run_id.lua: server_run_id
--   lookups/rows.lua: fetch_rows
--   text/postings.lua: apply_postings_command
--   text/verify.lua: unposted_members
--   write/rollup_totals.lua: apply_rollup_command
--#include lookups/rows
--#include lib/run_id
--#include lib/expected_reply

-- Replaces each key's name in the list with the time at which it expires, and returns the list.
local function deadlines(names)
  for i = 1, #names do
    names[i] = call('PEXPIRETIME', names[i])
  end
  return names
end

-- Runs the command in ARGV[first..last] and returns its reply.
local function reply_to(first, last)
  if ARGV[first] == 'ROWS' then
    return fetch_rows(cjson.decode(ARGV[first + 1]), ARGV, first + 2, last, true)
  elseif ARGV[first] == 'ROW' then
    return fetch_rows(cjson.decode(ARGV[last]), ARGV, first + 1, first + 1, true)[1]
  elseif ARGV[first] == 'DEADLINES' then
    return deadlines({ unpack(ARGV, first + 1, last) })
  elseif ARGV[first] == 'SCANROWS' then
    local shard, most, timed = unpack(ARGV, first + 1, first + 3)
    local cursor, names = unpack(call(unpack(ARGV, first + 4, last)))
    local read = { unpack(names, 1, math.min(#names, most)) }
    local docs = read[1] and fetch_rows(cjson.decode(shard), read, 1, #read, true) or {}
    return { cursor, names, docs, timed == '1' and deadlines(read) or {} }
  end
  local has_no_key = first == last -- as TIME has none, and `call` needs one
  return has_no_key and redis.call(ARGV[last]) or call(unpack(ARGV, first, last))
end

return run_script(function()
  local replies, at = {}, 1
  while at <= #ARGV do
    -- ARGV[at] is the number of words in the command, which runs from ARGV[at + 1] to ARGV[last].
    local last = at + ARGV[at]
    if ARGV[at + 1] == 'PROCESS' then
      replies[#replies + 1] = server_run_id()
    elseif ARGV[at + 1] == 'TALLY' or ARGV[at + 1] == 'UNTALLY' then
      --#include write/rollup_totals
      replies[#replies + 1] = apply_rollup_command(at, last) or 0
    elseif ARGV[at + 1] == 'POST' or ARGV[at + 1] == 'UNPOST' or ARGV[at + 1] == 'REPOST' then
      --#include text/postings
      replies[#replies + 1] = apply_postings_command(at, last) or 0
    elseif ARGV[at + 1] == 'UNPOSTED' then
      --#include text/verify
      replies[#replies + 1] = unposted_members(at, last)
    elseif ARGV[at + 1] == 'HOLDS' then
      replies[#replies + 1] = reply_matches(ARGV[at + 2], reply_to(at + 3, last))
    elseif ARGV[at + 1] ~= 'EXPECT' then
      replies[#replies + 1] = reply_to(at + 1, last)
    elseif not reply_matches(ARGV[at + 2], reply_to(at + 3, last)) then
      stop('outdated', ARGV[at + 4])
    end
    at = last + 1
  end
  return { 'ok', replies }
end)
