-- One step of a look at every row's time to live, on `search`. deadlines.lua says what that proves.
-- Returns a SurveyReply, or {status, key, detail}.
--#include lookups/rows
--#include lookups/members
--#include search/search_index
--#include search/deadlines
--#arguments SurveyArguments
--#record SurveyReply
--#constants EXPIRES_MARK HASH_WAS

-- Nil unless the sorted set names every row.
local function begin(shard, key)
  local survey = lists_all(shard, key) and statistics(shard)
  if survey then
    survey.began, survey.from = now(), '-'
  end
  return survey
end

-- A deadline of ours is in the row, and in the sorted set that readers look at.
local function is_ours(shard, name, deadline)
  local doc = fetch(shard, { name }, 1, 1, true)[1]
  return doc and doc:find(EXPIRES_MARK .. whole(deadline) .. '[,}]')
end

-- Notes the deadlines of a hash's indexed fields, which are never ours. False if such a field has expired.
local function note_fields(survey, name, watched)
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

return answer(function()
  local shard, most = cjson.decode(wire), tonumber(step)
  open(shard)
  local key, survey = shard.prefix .. by_key, so_far ~= '' and cjson.decode(so_far)
  survey = survey and survey_holds(shard, survey) and survey or not survey and begin(shard, key)
  if not survey then
    return SurveyReply({ status = 'ok' })
  end
  local members = call('ZRANGEBYLEX', key, survey.from, '+', 'LIMIT', 0, most)
  local watched = shard.hashes and shard.hashes.watched or {}
  for i, name in ipairs(names_of(shard, keys_of(members))) do
    local deadline = redis.pcall('PEXPIRETIME', name)
    local alive = type(deadline) == 'number' and deadline ~= -2
    if not (alive and (#watched == 0 or note_fields(survey, name, watched))) then
      return SurveyReply({ status = 'ok' })
    elseif deadline >= 0 and deadline < (survey.ends or math.huge) then
      survey.ends = not is_ours(shard, name, deadline) and deadline or survey.ends
      most = most - 4 * (shard.at_once and most / shard.at_once or 1)
    end
    if i >= most then
      survey.from = '(' .. members[i]
      return SurveyReply({ status = 'ok', survey = cjson.encode(survey), more = true })
    end
  end
  survey.from = nil
  return SurveyReply({ status = 'ok', survey = cjson.encode(survey) })
end)
