-- Script: writes one row, if everything is as the client expects. Otherwise write/write.lua takes over, and says why.
-- It confirms the record's version, the old row, the expected replies and the guards. Then it logs the old row and runs
-- the commands. What few writes need is included where it is used, since a script defines its functions at every call.
--
-- Arguments (RowArguments): the shard's `prefix` and `version`; the command that reads the row (`read`, `read_key`,
--   `read_field`); its `key` and its `believed` text; a `recipe` for finding the index entries of a row that the client
--   has not read; `extra_checks`, a WriteRequest or empty; and the `writer` and `number` that tell a repeated write.
--   From ARGV[REST] on come expected replies with their commands, each after its length, then 0, then the commands.
-- Result (RowOutcome): 'ok', or 'stale' if nothing was changed, with the row's true text where that could be read.
-- Errors: none of its own. Whatever goes wrong is 'stale'.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/common.lua: check_eviction_policy
--   lib/expected_reply.lua: reply_matches
--   lib/shard.lua: open_shard
--   log/append.lua: append_to_log, meta_for_writing
--   lookups/expired_fields.lua: without_expired_fields
--   lookups/rows.lua: fetch_rows
--   write/apply.lua: each_command, is_repeated, is_timely, key_with_checked_type, note_writer, reason_to_fail, run
--   write/entries.lua: add_removals
--   write/guards.lua: unknown_rows
-- lib/shard.lua describes the fields of a `shard`.
--#include lib/clock
--#include write/apply
--#include log/append
--#arguments RowArguments
--#record RowOutcome
--#constants LARGE_ROW WHOLE_TABLE META OURS_MARK FIELD_EXPIRES_MARK WRITERS TURNS

local clock, writers = now(), prefix .. WRITERS
local last_write = redis.pcall('HGET', writers, writer)
if type(last_write) == 'string' and is_repeated(last_write, number) then
  return RowOutcome({ status = 'ok', clock = clock })
end
local meta = meta_for_writing(redis.pcall, prefix)
local text
if read == 'ROW' and believed == '' and redis.pcall('EXISTS', read_key) == 0 then
  text = ''
elseif read == 'ROW' then -- no one command gives it
  --#include lookups/rows
  local found, docs = pcall(fetch_rows, cjson.decode(read_field), { key }, 1, 1)
  text = found and (docs[1] or '')
else
  text = redis.pcall(read, read_key, read_field) or ''
  if read == 'JSON.GET' and text ~= believed and type(text) == 'string' and text ~= '' then
    text = text:find(OURS_MARK, 1, true) and text -- another writer's may lack its key, which rows.lua adds
  elseif read == 'HGET' and type(text) == 'string' and text:find(FIELD_EXPIRES_MARK, 1, true) then
    --#include lookups/expired_fields
    text = without_expired_fields(text, clock)
  end
end
if meta[1] ~= version or type(text) ~= 'string' or type(last_write) == 'table' then
  return RowOutcome({ status = 'stale', clock = clock })
end

local turn = meta[5] and redis.call('HMGET', prefix .. TURNS, key, WHOLE_TABLE)
if turn and (turn[1] or turn[2]) then
  return RowOutcome({ status = 'stale', clock = clock, text = text, waits = true })
end

local can_write, last_client_argument = text == believed, #ARGV
if not can_write and recipe ~= '' and text ~= '' and #text < LARGE_ROW then
  --#include write/entries
  can_write = pcall(add_removals, prefix, cjson.decode(recipe), key, text, clock)
end

local at = REST
while ARGV[at] ~= '0' do
  local last = at + ARGV[at]
  can_write = can_write and reply_matches(ARGV[at + 1], redis.pcall(unpack(ARGV, at + 2, last)))
  at = last + 1
end

local guard, unknown
if can_write and extra_checks ~= '' then
  local request = cjson.decode(extra_checks)
  can_write = is_timely(request, clock)
  if can_write and (request.check_eviction or #request.parts > 0) then
    --#include write/guards
    can_write = pcall(function()
      if request.check_eviction then
        check_eviction_policy()
      end
      for place, part in ipairs(request.parts) do
        open_shard(part.shard)
        local own = { [part.shard.prefix == prefix and text or ''] = true }
        guard, unknown = place, unknown_rows(part.shard, part.guards, own, 1)
        assert(#unknown == 0, 'another row has a say')
      end
    end)
  end
end

local reviewed
key_with_checked_type = read == 'HGET' and read_key
if
  can_write
  and not each_command(at + 1, #ARGV, reason_to_fail)
  and redis.acl_check_cmd('HSET', writers, writer, '')
then
  can_write, reviewed = pcall(append_to_log, prefix, meta, budget, { key, text }, written + 0, clock)
else
  can_write = false
end
if not can_write then
  return RowOutcome({ status = 'stale', clock = clock, text = text, guard = guard, unknown = unknown })
end
each_command(last_client_argument + 1, #ARGV, run)
each_command(at + 1, last_client_argument, run)
note_writer(writers, writer, number, clock)
if meta[5] and meta[5] + 0 < clock then -- every turn is over
  redis.call('DEL', prefix .. TURNS)
  redis.call('HDEL', prefix .. META, 'turns')
end
local due = reviewed and redis.pcall('ZCOUNT', prefix .. expiry, '-inf', clock)
return RowOutcome({ status = 'ok', clock = clock, due = type(due) == 'number' and due })
