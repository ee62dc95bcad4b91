-- Finds the row with the least or the greatest value of a field in each group of a sorted index, with a seek for each.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`. A
-- member of a sorted-set index is a token for each field (its value, spelt so that it sorts), NUL and a primary key. A
-- span is the members from a low bound up to, but without, a high one. A group is the members that agree in the
-- `depth` fields before the one that is compared.
--
-- A request is {index, spans, depth, at_high_end, null, has_groups_within_spans, most, reverse}:
--   spans                     The low and the high bound of each span in turn.
--   at_high_end               The wanted row is the last of its group, and not the first.
--   null                      The token of NULL, if the rows that have it sort at that end.
--   has_groups_within_spans   A span holds several groups. Otherwise each span is taken as one.
--   most, reverse             Only so many groups are wanted, from the start of the span or in `reverse` from its end.
--
-- `changed` is {count, has_key}: the rows that have changed since the read began, of which the client has its own
-- versions. `unchanged_end` gives the member nearest to one end of a span, passing over those. `tie_prefix` gives the
-- beginning that a member shares with its group, and `after_prefix` the least text after all that begin so.
--
-- Expects in scope, or includes:
--   lib/common.lua: call
--   read/exact_counts.lua: is_index_exact
--   read/summary.lua: members_at_end, unchanged_end
--   read/windows.lua: after_prefix, fetch_member_rows, tie_prefix
-- lib/shard.lua describes the fields of a `shard`.

-- Returns the wanted member of the group between two bounds. It has a NULL only if all do, to show that there is a group.
local function end_of_group(key, low, high, asked, changed)
  local member = unchanged_end(key, low, high, asked.at_high_end, changed)
  -- How the group's members with a NULL begin. `min` and `max` ignore those, so if this is one, seek again past them.
  local nulls = member and asked.null and (asked.depth > 0 and tie_prefix(member, asked.depth) or '') .. asked.null
  if not nulls or member:sub(1, #nulls) ~= nulls then
    return member
  elseif asked.at_high_end then
    high = nulls
  else
    low = after_prefix(nulls)
  end
  return unchanged_end(key, low, high, asked.at_high_end, changed) or member
end

-- Returns the wanted member of each group, or nil if there are more than `most_groups`.
local function end_members(key, asked, changed, most_groups)
  local members, groups = {}, 0
  for i = 1, #asked.spans, 2 do
    local low, high = asked.spans[i], asked.spans[i + 1]
    if not asked.has_groups_within_spans then
      members[#members + 1] = end_of_group(key, low, high, asked, changed)
    end
    while asked.has_groups_within_spans and groups ~= asked.most do
      local next_member = members_at_end(key, low, high, asked.reverse, 1)[1]
      if not next_member then
        break
      elseif groups == most_groups then
        return nil
      end
      local prefix = tie_prefix(next_member, asked.depth)
      local after = after_prefix(prefix)
      members[#members + 1], groups = end_of_group(key, prefix, after, asked, changed), groups + 1
      if asked.reverse then
        high = prefix
      else
        low = after
      end
    end
  end
  return members
end

-- Returns the end rows for a list of requests, or nil if an index cannot be trusted or has over `most_groups` groups.
-- It passes over the `changed` rows. Fetching a row confirms that it exists, and no other row matters.
local function group_end_rows(shard, requests, changed, most_groups)
  local rows = {}
  -- An index may lack a few rows that other libraries have added. `is_index_exact` fetches those into `foreign_rows`.
  -- If the totals have left them out too (`uncounted_rows`), the client gets them in that field, and adds them to both.
  -- Otherwise they go with the end rows, since any of them may be its group's least or greatest.
  local uncounted_rows, unindexed_rows = shard.reply.foreign_rows, {}
  for _, asked in ipairs(requests) do
    shard.reply.foreign_rows = nil
    local is_exact = is_index_exact(shard, asked.index, {})
    local members = is_exact and end_members(shard.prefix .. asked.index, asked, changed, most_groups)
    local docs = members and fetch_member_rows(shard, members)
    if not docs then
      return nil
    end
    for _, doc in ipairs(docs) do
      rows[#rows + 1] = doc
    end
    unindexed_rows = shard.reply.foreign_rows or unindexed_rows
  end
  for _, doc in ipairs(uncounted_rows and {} or unindexed_rows) do
    rows[#rows + 1] = doc
  end
  shard.reply.foreign_rows = uncounted_rows
  return rows
end
