-- Answers counts and sums of a table's rows by group from its indexes alone, for read/read.lua.
-- Each way gives nil if the index cannot be trusted or is too large, and the client then reads the rows.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`. A
-- member of a sorted-set index is a token (a value, spelt so that it sorts), NUL and a primary key. A span is the
-- members from a low bound up to, but without, a high one.
--
-- `is_index_exact` tells whether a sorted set has one entry for each row and no other. Where another library may have
-- let rows expire (`may_have_lost_rows`), it also confirms that the rows in the given spans still exist. `asked.spans`
-- lists the low and the high bound of each span in turn. `is_countable` tells whether the table's size is known, and
-- includes no row that has passed a deadline of ours.
--
-- A request's `rival` is a lookup by which the client could read the rows instead. Each of its `ends` asks for the row
-- with a MIN or a MAX in each group. An end `has_groups_within_spans` if the script must seek its groups one by one,
-- and otherwise each span is one group.
--
-- Expects in scope, or includes:
--   lib/common.lua: call
--   lookups/members.lua: primary_keys_of
--   read/circles.lua: rows_in_circle
--   read/exact_counts.lua: count_rows, is_countable, is_index_exact, may_have_lost_rows, span_size, spans_size
--   read/group_ends.lua: group_end_rows
--   read/replies.lua: fetch_page, without_absent
--   read/shared.lua: lookup_size, table_size, unread_rows
--   read/windows.lua: after_prefix, fetch_member_rows, tie_prefix
-- lib/shard.lua describes the fields of a `shard`.
--#include read/windows
--#record SummaryReply
--#constants TOTALS MAX_CHANGED_ROWS

local MOST_TOTALS = 50000 -- groups of a rollup that one script may read
local MOST_GROUPS = 2000 -- that one script may count in an index
local FEW_GROUPS = 20 -- which are sought however small they are
local ROWS_PER_SEEK = 2 -- finding a group's size, or one of its ends, costs as much as reading so many rows
local CONFIRMED_PER_READ = 5 -- reading a row costs as much as confirming that so many are there

-- Returns the names of a rollup's groups that begin with any of the prefixes, or nil if they are too many.
-- `key` is the rollup's sorted set. In each of its members, a byte below 2 ends the group's name.
local function groups_beginning(key, prefixes)
  local names = {}
  for _, prefix in ipairs(prefixes) do
    local high = '(' .. after_prefix(prefix)
    local member = call('ZRANGEBYLEX', key, '[' .. prefix, high, 'LIMIT', 0, 1)[1]
    while member and #names <= MOST_GROUPS do
      names[#names + 1] = member:match('^[^%z\1]*')
      member = call('ZRANGEBYLEX', key, '[' .. names[#names] .. '\2', high, 'LIMIT', 0, 1)[1]
    end
  end
  return #names <= MOST_GROUPS and names or nil
end

-- Tells whether all of a rollup's `groups` may be read. They may not if reading the lookup `rival` is far cheaper.
local function may_read_all_totals(shard, groups, rival, must_confirm)
  -- A client that has `known_deadlines` can tell by itself which rows have expired.
  local rows_to_confirm = must_confirm and not shard.known_deadlines and table_size(shard) or 0
  local is_costly = groups > 100 or rows_to_confirm > 1000
  local rival_rows = rival and is_costly and lookup_size(shard, rival) or math.huge
  local is_rival_cheaper = groups > 10 * rival_rows or rows_to_confirm > CONFIRMED_PER_READ * rival_rows
  return groups <= MOST_TOTALS and not is_rival_cheaper
end

-- Returns {docs}, the stored totals of a rollup, for a request {rollup, groups, prefixes, all_will_do, rival}.
-- It gives the `groups` that are named, or those whose names have one of the `prefixes`. With neither, or if those
-- are too many, it gives every group if `all_will_do`.
-- A rollup is a sorted set with a member for each row, and a hash (TOTALS) from each group to its count and sums.
local function rollup_totals(shard, asked)
  local key = shard.prefix .. asked.rollup .. TOTALS
  local groups = call('HLEN', key)
  local must_confirm = is_countable(shard) and may_have_lost_rows(shard)
  local named = asked.groups or asked.prefixes and groups_beginning(shard.prefix .. asked.rollup, asked.prefixes)
  if not (named or asked.all_will_do and may_read_all_totals(shard, groups, asked.rival, must_confirm)) then
    return nil
  end
  local unread = named and {} or { '', '\255' } -- the spans of the rows that the totals count
  for i, group in ipairs(must_confirm and named or {}) do
    unread[2 * i - 1], unread[2 * i] = group .. '\0', group .. '\2' -- after a group's name comes a key or a sum
  end
  if not is_index_exact(shard, asked.rollup, unread) then
    return nil
  end
  local totals_are_damaged = (groups == 0) ~= (table_size(shard) == 0)
  if totals_are_damaged then
    return nil
  elseif not named then
    return { docs = call('HVALS', key) }
  end
  return { docs = named[1] and without_absent(call('HMGET', key, unpack(named))) or {} }
end

-- Returns up to `count` members from one end of a span.
local function members_at_end(key, low, high, at_high_end, count)
  if at_high_end then
    return call('ZREVRANGEBYLEX', key, '(' .. high, '[' .. low, 'LIMIT', 0, count)
  end
  return call('ZRANGEBYLEX', key, '[' .. low, '(' .. high, 'LIMIT', 0, count)
end

-- Returns the member nearest to one end of a span, of those whose rows have not changed.
-- `changed` is {count, has_key}. The client has its own versions of those rows.
local function unchanged_end(key, low, high, at_high_end, changed)
  local nearest = members_at_end(key, low, high, at_high_end, 1)
  if not (nearest[1] and changed.has_key[primary_keys_of(nearest)[1]]) then
    return nearest[1]
  end
  nearest = members_at_end(key, low, high, at_high_end, changed.count + 1)
  for i, primary_key in ipairs(primary_keys_of(nearest)) do
    if not changed.has_key[primary_key] then
      return nearest[i]
    end
  end
  return nil
end

-- Adds a member of each group in a span to `firsts`, and the group's size to `counts`, as `distinct_groups` is asked.
-- Returns the two ends of the part of the span that those groups cover.
local function add_groups(key, low, high, asked, changed, most_groups, firsts, counts)
  local unread_low, unread_high = low, high
  local last_group = math.min(asked.most or math.huge, most_groups + 1) -- one more shows that there are too many
  for _ = #counts + 1, last_group do
    local member = members_at_end(key, unread_low, unread_high, asked.reverse, 1)[1]
    if not member then
      return low, high
    end
    -- The group is the members that begin with `prefix`. Its size leaves out any that lie beyond the span's end.
    local prefix, size = tie_prefix(member, asked.depth), nil
    -- Equal values can be spelt differently, as 1.0 and 1.00 are, so a row that has changed should not speak for them.
    local unchanged = changed.count > 0 and unchanged_end(key, unread_low, unread_high, asked.reverse, changed)
    local sample = unchanged and unchanged:sub(1, #prefix) == prefix and unchanged or member
    if asked.reverse then
      size = math.min(span_size(key, prefix, unread_high), span_size(key, low, unread_high))
      unread_high = prefix
    else
      unread_low = after_prefix(prefix)
      size = math.min(span_size(key, member, unread_low), span_size(key, member, high))
    end
    firsts[#firsts + 1], counts[#counts + 1] = sample, size
  end
  if asked.reverse then
    return unread_high, high
  end
  return low, unread_low
end

-- Returns {docs, counts} for a request {index, spans, depth, any, most, reverse}: one row of each group, and its size.
-- A group is the members that agree in the first `depth` fields of the index. With `most` it gives only so many,
-- from the start of the spans or in `reverse` from their end.
-- With `any` the sizes do not matter. A group then rests only on its first row, which is fetched, and so confirmed.
-- It returns nil if there are more than `most_groups`.
local function distinct_groups(shard, asked, changed, most_groups)
  local key, firsts, counts, covered = shard.prefix .. asked.index, {}, {}, {}
  if not (asked.most or is_index_exact(shard, asked.index, asked.any and {} or asked.spans)) then
    return nil
  end
  for i = 1, #asked.spans, 2 do
    local low, high = asked.spans[i], asked.spans[i + 1]
    covered[i], covered[i + 1] = add_groups(key, low, high, asked, changed, most_groups, firsts, counts)
  end
  if asked.most and not is_index_exact(shard, asked.index, asked.any and {} or covered) then
    return nil
  end
  local docs = #counts <= most_groups and fetch_member_rows(shard, firsts)
  return docs and { docs = docs, counts = counts } or nil
end

-- Returns a member of the group that begins with `prefix`, and how many there are, among those whose later fields are
-- in the spans `asked.within`. It adds the ends of the spans that have any to `counted`.
local function count_within_group(key, prefix, asked, changed, counted)
  local sample, unchanged, size = nil, nil, 0
  for i = 1, #asked.within, 2 do
    local low, high = prefix .. asked.within[i], prefix .. asked.within[i + 1]
    local rows = span_size(key, low, high)
    if rows > 0 then
      size = size + rows
      counted[#counted + 1] = low
      counted[#counted + 1] = high
      unchanged = unchanged or unchanged_end(key, low, high, false, changed)
      sample = unchanged or sample or members_at_end(key, low, high, false, 1)[1]
    end
  end
  return sample, size
end

-- Returns what `distinct_groups` does, for a request that also has `within`: spans of the fields after the first
-- `depth`, to which each group is narrowed. It skips from group to group, and leaves out those with no such member.
local function narrowed_groups(shard, asked, changed, most_groups)
  local key, firsts, counts, counted, groups = shard.prefix .. asked.index, {}, {}, {}, 0
  for i = 1, #asked.spans, 2 do
    local low, high = asked.spans[i], asked.spans[i + 1]
    while #counts ~= asked.most do
      local member = members_at_end(key, low, high, asked.reverse, 1)[1]
      if not member then
        break
      elseif groups == most_groups then
        return nil
      end
      local prefix = tie_prefix(member, asked.depth)
      local sample, size = count_within_group(key, prefix, asked, changed, counted)
      if sample then
        firsts[#firsts + 1], counts[#counts + 1] = sample, size
      end
      if asked.reverse then
        high = prefix
      else
        low = after_prefix(prefix)
      end
      groups = groups + 1
    end
  end
  local docs = is_index_exact(shard, asked.index, asked.any and {} or counted) and fetch_member_rows(shard, firsts)
  return docs and { docs = docs, counts = counts } or nil
end

-- Returns the rows that have changed since the read began, as they are now, joined as one text.
-- The client needs them to turn their groups' figures back to that instant. `keys` are the changes that it knew of,
-- and `is_listed` has each of them.
-- `old_rows` has the later ones: keys and old documents in turn, joined by NUL.
-- A row that has changed several times is given once, since the client takes each out of the figures.
local function fetch_changed_rows(shard, keys, is_listed)
  for key in (shard.reply.old_rows or ''):gmatch('([^%z]*)%z[^%z]*%z?') do
    if not is_listed[key] then
      keys[#keys + 1], is_listed[key] = key, true
    end
  end
  return fetch_page(shard, keys)
end

-- Returns how many groups of an index a request may seek. If it has `ends` and there are more, reading costs less.
local function most_groups_to_seek(shard, asked)
  local first_end = asked.ends and asked.ends[1]
  if not (first_end and first_end.has_groups_within_spans) then
    return MOST_GROUPS
  end
  local rows = spans_size(shard.prefix .. first_end.index, first_end.spans)
  local seeks_per_group = #asked.ends + (asked.depth and 1 or 0) -- with `depth`, its size is sought too
  return math.min(math.max(math.floor(rows / (ROWS_PER_SEEK * seeks_per_group)), FEW_GROUPS), MOST_GROUPS)
end

-- Returns how many groups a request with `within` may go through, before reading their rows, or those of the lookup
-- `rival`, costs less. The request may set a lower limit, `most_groups`.
local function most_groups_to_narrow(shard, asked)
  local rows = spans_size(shard.prefix .. asked.index, asked.spans)
  rows = math.min(rows, asked.rival and lookup_size(shard, asked.rival) or rows)
  local seeks_per_group = 1 + #asked.within / 2
  local affordable = math.max(math.floor(rows / (ROWS_PER_SEEK * seeks_per_group)), FEW_GROUPS)
  return math.min(affordable, asked.most_groups or MOST_GROUPS, math.floor(2 * MOST_GROUPS / seeks_per_group))
end

-- Returns a SummaryReply for one of the requests above or one for `count_rows`, or false if indexes cannot answer.
-- The reply also has `unsettled`, the changed rows, and `unconfirmed`, the rows whose existence may still be in doubt.
-- If the request `takes_foreign_rows`, the figures may leave out `foreign_rows`, which other libraries have added.
-- Any request may also list `ends` for read/group_ends.lua, and with `only_ends` it asks for nothing else.
local function summarize(shard, asked)
  local summary, changed = nil, { count = #(asked.changed or {}), has_key = {} }
  for _, primary_key in ipairs(asked.changed or {}) do
    changed.has_key[primary_key] = true
  end
  local most_groups = most_groups_to_seek(shard, asked)
  shard.cache.may_confirm_later = true -- rows too many to confirm here go to the client, as `unconfirmed`
  shard.cache.takes_foreign_rows = asked.takes_foreign_rows and (shard.cache.changed_rows or 0) == 0
  if (shard.cache.changed_rows or 0) > MAX_CHANGED_ROWS then
    return false
  elseif asked.only_ends then
    summary = {}
  elseif asked.rollup then
    summary = rollup_totals(shard, asked)
  elseif asked.circle then
    --#include read/circles
    summary = rows_in_circle(shard, asked)
  elseif asked.within then
    summary = narrowed_groups(shard, asked, changed, math.min(most_groups, most_groups_to_narrow(shard, asked)))
  elseif asked.depth then
    summary = distinct_groups(shard, asked, changed, math.min(most_groups, asked.most_groups or most_groups))
  else
    local counts = count_rows(shard, asked, asked.any)
    summary = counts and { counts = counts }
  end
  if summary and asked.ends then
    --#include read/group_ends
    summary.end_rows = group_end_rows(shard, asked.ends, changed, most_groups)
  end
  if not summary or asked.ends and not summary.end_rows then
    return false
  end
  summary.unsettled = fetch_changed_rows(shard, asked.changed or {}, changed.has_key)
  summary.foreign_rows = shard.reply.foreign_rows
  summary.unconfirmed = unread_rows(shard)
  return SummaryReply(summary)
end
