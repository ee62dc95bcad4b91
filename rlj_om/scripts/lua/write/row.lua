-- A write of one row that goes through as the client expects. write.lua deals with all else, and says why.
-- What few writes need is included where it is used, since a script defines its functions anew at every call.
-- Returns a RowOutcome.
--#include lib/clock
--#include write/apply
--#include write/append
--#arguments RowArguments
--#record RowOutcome
--#constants LARGE_ROW WHOLE_TABLE META OURS_MARK FIELD_EXPIRES_MARK WRITERS TURNS

local clock, writers = now(), prefix .. WRITERS
local noted = redis.pcall('HGET', writers, writer)
if type(noted) == 'string' and is_repeated(noted, number) then
  return RowOutcome({ status = 'ok', clock = clock })
end
local meta = meta_for_writing(redis.pcall, prefix)
local text
if read == 'ROW' and believed == '' and redis.pcall('EXISTS', read_key) == 0 then
  text = ''
elseif read == 'ROW' then -- no one command gives it
  --#include lookups/rows
  local found, docs = pcall(fetch, cjson.decode(read_field), { key }, 1, 1)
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
if meta[1] ~= version or type(text) ~= 'string' or type(noted) == 'table' then
  return RowOutcome({ status = 'stale', clock = clock })
end

local turn = meta[5] and redis.call('HMGET', prefix .. TURNS, key, WHOLE_TABLE)
if turn and (turn[1] or turn[2]) then
  return RowOutcome({ status = 'stale', clock = clock, text = text, waits = true })
end

local sound, given = text == believed, #ARGV
if not sound and recipe ~= '' and text ~= '' and #text < LARGE_ROW then
  --#include write/entries
  sound = pcall(add_removals, prefix, cjson.decode(recipe), key, text, clock)
end

local at = REST
while ARGV[at] ~= '0' do
  local last = at + ARGV[at]
  sound = sound and holds(ARGV[at + 1], redis.pcall(unpack(ARGV, at + 2, last)))
  at = last + 1
end

local guard, unknown
if sound and extra_checks ~= '' then
  local request = cjson.decode(extra_checks)
  sound = is_timely(request, clock)
  if sound and (request.check_eviction or #request.parts > 0) then
    --#include write/guards
    sound = pcall(function()
      if request.check_eviction then
        check_eviction_policy()
      end
      for place, part in ipairs(request.parts) do
        open(part.shard)
        local own = { [part.shard.prefix == prefix and text or ''] = true }
        guard, unknown = place, unknown_rows(part.shard, part.guards, own, 1)
        assert(#unknown == 0, 'another row has a say')
      end
    end)
  end
end

local reviewed
typed = read == 'HGET' and read_key
if sound and not each_command(at + 1, #ARGV, obstacle) and redis.acl_check_cmd('HSET', writers, writer, '') then
  sound, reviewed = pcall(log, prefix, meta, budget, { key, text }, written + 0, clock)
else
  sound = false
end
if not sound then
  return RowOutcome({ status = 'stale', clock = clock, text = text, guard = guard, unknown = unknown })
end
each_command(given + 1, #ARGV, run)
each_command(at + 1, given, run)
note_writer(writers, writer, number, clock)
if meta[5] and meta[5] + 0 < clock then -- every turn is over
  redis.call('DEL', prefix .. TURNS)
  redis.call('HDEL', prefix .. META, 'turns')
end
local due = reviewed and redis.pcall('ZCOUNT', prefix .. expiry, '-inf', clock)
return RowOutcome({ status = 'ok', clock = clock, due = type(due) == 'number' and due })
