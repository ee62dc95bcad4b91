-- Script: looks at the time to live of a batch of rows, on `search`. It writes nothing.
-- The client repeats it until every row has been seen. The finished "survey" shows readers that no row has expired by a
-- deadline from another library, so that indexes can answer by themselves; see search/deadlines.lua.
--
-- Arguments (SurveyArguments): `wire`, the shard as JSON; `by_key`, the name of its sorted set of keys; `step`, how
--   many rows to look at; `so_far`, the survey from the last call, or empty to begin.
-- Result (SurveyReply): the survey as JSON, with `more` if rows are left. It has no survey if the proof has failed.
-- Errors: outdated, wrongtype, refused, evicted, and those of search/search_index.lua.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/common.lua: call, integer_text, run_script
--   lib/shard.lua: open_shard
--   lookups/members.lua: primary_keys_of
--   lookups/rows.lua: fetch_rows, redis_keys_of
--   search/deadlines.lua: deadline_statistics, survey_holds
--   search/search_index.lua: lists_every_row
-- lib/shard.lua describes the fields of a `shard`.
--#include lookups/rows
--#include lookups/members
--#include search/search_index
--#include search/deadlines
--#arguments SurveyArguments
--#record SurveyReply
--#constants EXPIRES_MARK HASH_WAS

-- Returns a new survey, or nil unless the sorted set `key` names every row and the server's statistics are known.
local function begin_survey(shard, key)
  local survey = lists_every_row(shard, key) and deadline_statistics(shard)
  if survey then
    survey.began, survey.from = now(), '-'
  end
  return survey
end

-- Tells whether this library set a row's deadline. Ours is also in the row, and in a sorted set that readers check.
local function is_our_deadline(shard, name, deadline)
  local doc = fetch_rows(shard, { name }, 1, 1, true)[1]
  return doc and doc:find(EXPIRES_MARK .. integer_text(deadline) .. '[,}]')
end

-- Brings the survey's end forward to the first deadline of a hash's indexed fields, which is never ours.
-- Returns false if such a field has already expired. HPEXPIRETIME gives -2 for a field that is absent.
local function note_field_deadlines(survey, name, watched)
  local asked = { unpack(watched) }
  for i = 1, #watched do
    asked[#watched + i] = HASH_WAS .. watched[i]
  end
  local times = redis.pcall('HPEXPIRETIME', name, 'FIELDS', #asked, unpack(asked))
  for i = 1, #times / 2 do
    if times[i] == -2 and times[#watched + i] ~= -2 then
      return false
    elseif times[i] >= 0 then
      survey.ends = math.min(survey.ends or math.huge, times[i])
    end
  end
  return true
end

return run_script(function()
  local shard, batch_size = cjson.decode(wire), tonumber(step)
  open_shard(shard)
  local key, survey = shard.prefix .. by_key, nil
  if so_far == '' then
    survey = begin_survey(shard, key)
  else
    local earlier = cjson.decode(so_far)
    survey = survey_holds(shard, earlier) and earlier
  end
  if not survey then
    return SurveyReply({ status = 'ok' })
  end
  local members = call('ZRANGEBYLEX', key, survey.from, '+', 'LIMIT', 0, batch_size)
  local watched = shard.hash_layout and shard.hash_layout.watched or {}
  for i, name in ipairs(redis_keys_of(shard, primary_keys_of(members))) do
    local deadline = redis.pcall('PEXPIRETIME', name)
    local alive = type(deadline) == 'number' and deadline ~= -2
    if not (alive and (#watched == 0 or note_field_deadlines(survey, name, watched))) then
      return SurveyReply({ status = 'ok' })
    elseif deadline >= 0 and deadline < (survey.ends or math.huge) then
      if not is_our_deadline(shard, name, deadline) then
        survey.ends = deadline
      end
      -- That fetched the row, which costs as much as four deadlines, or more if rows are wide.
      local max_rows = shard.cache.max_rows_per_fetch
      batch_size = batch_size - 4 * (max_rows and batch_size / max_rows or 1)
    end
    if i >= batch_size then
      survey.from = '(' .. members[i]
      return SurveyReply({ status = 'ok', survey = cjson.encode(survey), more = true })
    end
  end
  survey.from = nil
  return SurveyReply({ status = 'ok', survey = cjson.encode(survey) })
end)
