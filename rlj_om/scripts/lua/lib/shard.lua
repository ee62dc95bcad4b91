-- Opens a shard: one partition of a table, or all of an unpartitioned one. It is part of lib/common.lua.
-- This is the one description of the `shard` that most functions take. Its fields are of three kinds.
--
-- The request, in `shard` itself. The client sends these (Shard.wire in backends/store.py), and no script sets them.
--   prefix                  How the shard's keys start.
--   version, layout         The numbers of the table's record that the client goes by.
--   inventory               JSON that names the keys whose sizes must agree; see lib/evicted_keys.lua.
--   since, changes          After a read's first page: its place in the change log, and how many rows have changed.
--   fields_expire           On `buckets`: single fields can have deadlines.
-- Only on `search`:
--   row_prefix, row_suffix  What stands round a primary key in its row's Redis key.
--   search_index            The name of the RediSearch index. For hashes it has only other libraries' rows.
--   all_rows_index          For hashes: the name of a second index, which has every row.
--   hash_layout             For hashes: how to read one; see search/hashes.lua.
--   key_field               The primary key's member, for rows that lack it. With key_is_integer it is a number.
--   key_is_text             The primary key is one field of text.
--   nested_prefixes         The prefixes of other tables that lie inside this one's.
--   failures                The index's failures that the client has already looked into.
--   feed_has_expiry         The table has a feed, which is to get a delete for each row that Redis removes.
--   key_set                 The name of the sorted set of primary keys, if that is complete.
--   exclusive               The model promises that no other library writes the rows.
--   health                  Only for a reader: what earlier scripts have found; see `shard.reply`.
--   index_is_whole          The client checks the index beside the script, and that it has as many rows as `key_set`.
--   search_always_answers   It also checks that RediSearch is too old to give no rows on a full server.
--   known_deadlines         Only for a reader: it knows when our rows expire; see read/deadline_watch.py.
--
-- `shard.cache`: what the script has worked out. It ends with the script.
--   deadlines_key           The sorted set of rows by the time at which they expire.
--   max_rows_per_fetch      A limit for one command, if some rows are wide.
--   row_cost                The work that a row took in the last fetch.
--   table_rows              The number of rows, once it has been asked of a hash or a sorted set.
--   changed_rows            At most how many rows have changed since the read began.
--   must_finish_in_script   The lookup is for a write or a transaction, so it cannot go on in another page.
--   nested_prefixes         As in the request, or else from the stored record.
--   search_out_of_memory    RediSearch gives no rows, so keys must be scanned.
--   search_is_answering     RediSearch has been seen to work, so an empty answer can be believed.
--   has_only_our_rows       The table is known to have no rows from other libraries.
--   is_trusted              The table is exclusive, and has just been seen to be so. The checks are skipped.
--   rows_confirmed          How many rows the script has shown to exist; see search/unread_rows.lua.
--   may_confirm_later       The caller deals with `unread`, so an answer may rest on more rows than that.
--   takes_foreign_rows      The caller deals with `foreign_rows`, so an index may answer although it lacks them.
--   defer_index_check       The check of the index may wait. index_check_pending says that it has been skipped.
--
-- `shard.reply`: what a reader is told. read_protocol.py has the client's names for these.
--   log_position            The id of the change log's last entry.
--   log_reached, old_rows   How far this script has read the log, and the keys and old documents that it found.
--   has_expired_rows        There are expired rows to clear away.
--   indexed_rows            The number of rows in the RediSearch index, once that has been checked.
--   health, health_changed  {is_answering, trusted_at, other_writer_at, has_wide_rows}: whether RediSearch had the
--                           memory to answer, when an exclusive table was found clean or not, and whether the size of
--                           rows limits a fetch; and whether any of that is new.
--   skipped_rows            Rows that sort before the page, and were not read.
--   is_sorted               The page is in the query's order.
--   wasted_work             What looking up scattered keys has cost, in rows.
--   foreign_rows            The documents of the few rows that other libraries have added, which the answer leaves out.
--   unread                  {rows, selections}: how many rows the answer rests on, and those that may have expired.
--
-- Expects in scope, or includes:
--   lib/clock.lua: now
--   lib/common.lua: call, may_have_evicted, stop, stop_if_evicted
--#constants META LARGE EXPIRY EXPIRING TRUST_MS

local MAX_FETCH_BYTES = 2 ^ 22

-- Gives the shard its `cache` and `reply`. Stops as 'outdated' unless the client's idea of the table is current.
-- Where keys may have been evicted it also looks for that, unless `skip_eviction_check` is given.
local function open_shard(shard, skip_eviction_check)
  -- The hash META has the schema's numbers, the id of the change log's last entry, the bytes of the widest ordinary
  -- row, and whether there are larger ones. Those are in the sorted set LARGE, scored by their bytes.
  local meta = call('HMGET', shard.prefix .. META, 'version', 'layout', 'log', 'widest', 'large')
  local version, layout, log_position, widest_row, has_large_rows = meta[1], meta[2], meta[3], meta[4], meta[5]
  local is_current = (version or '') == shard.version
  if shard.since then -- a read that is under way only needs the structures that it began with
    is_current = (layout or '') == shard.layout
  end
  if not is_current then
    stop('outdated', shard.prefix)
  end

  local max_rows = widest_row and math.ceil(MAX_FETCH_BYTES / widest_row)
  -- One fetch may meet all of the largest rows, so it may take only as many as would fit even then. The very largest
  -- (rank 0) is left out of the sum, since one row has to be fetched whatever its size.
  if has_large_rows then
    local sizes, bytes = call('ZRANGE', shard.prefix .. LARGE, 1, 32, 'REV', 'WITHSCORES'), 0
    for i = 2, #sizes, 2 do
      bytes = bytes + sizes[i]
      if bytes > MAX_FETCH_BYTES then
        max_rows = i / 2 -- the very largest, and those before this one
        break
      end
    end
  end
  shard.cache = {
    deadlines_key = shard.prefix .. (shard.row_prefix and EXPIRING or EXPIRY),
    max_rows_per_fetch = max_rows,
    changed_rows = shard.changes,
  }
  shard.reply = { log_position = log_position or '0-0', health = shard.health }
  local has_wide_rows = (widest_row or has_large_rows) and true or nil
  if shard.health and shard.health.has_wide_rows ~= has_wide_rows then
    shard.health.has_wide_rows, shard.reply.health_changed = has_wide_rows, true
  end
  -- For TRUST_MS after an audit has found no other writer, reads skip their checks for one.
  if shard.exclusive and shard.health and shard.health.trusted_at then
    local age = now() - shard.health.trusted_at
    shard.cache.is_trusted = age >= 0 and age < TRUST_MS
  end
  if may_have_evicted and not skip_eviction_check then
    stop_if_evicted(shard)
  end
end
