-- Script: runs a lookup that fits in one page, and perhaps a second for the children of the row that it finds.
-- One script sees one instant, so the change log is not needed. It writes nothing.
--
-- Argument: a LookupRequest as JSON, {shard, parts, most, budget, check_eviction, children}.
-- Result (LookupReply): the rows and the children. It has no `docs` if either lookup did not finish within `most` rows
--   and the budget of work, and the client then makes a general read.
-- Errors: outdated, wrongtype, refused, evicts, evicted, policy hidden, and those of search/search_index.lua.
--
-- A `shard` is one partition of a table, or all of an unpartitioned one, and its keys start with `shard.prefix`.
-- `open_shard` stops as 'outdated' if the table's schema is not the one that the client knows. It adds `shard.cache`,
-- for this script's own notes, and `shard.reply`, for what the client is to be told. In the reply, `due` says that
-- there are expired rows for the client to clear away, and `health` is what has newly been learnt of the RediSearch
-- index.
--
-- A lookup is a list of `parts`, each a way to find some rows. `run_lookup` returns the documents that it finds and the
-- parts that it could not finish within `work_left`. `children` is {shard, parts, most} for the second lookup.
-- `skipped` counts the rows before an offset that were passed over, and `sorted` says that the rows are in the query's
-- order. The page stands only once the client has seen to the rows that are `unread`; see read/unread_rows.py.
--
-- Expects in scope, or includes:
--   lib/common.lua: check_eviction_policy, run_script
--   lib/shard.lua: open_shard
--   read/page.lua: run_lookup, work_left
--   read/replies.lua: clock, has_expired_rows, new_index_health
--   read/shared.lua: unread_rows, work_budget
-- lib/shard.lua describes the fields of a `shard`.
--#include read/shared
--#record LookupReply

return run_script(function()
  local request = cjson.decode(ARGV[1])
  local shard = request.shard
  if request.check_eviction then
    check_eviction_policy()
  end
  open_shard(shard)
  shard.cache.may_confirm_later = true -- the rows before an offset
  shard.cache.takes_foreign_rows = true -- they join the page
  work_budget, work_left = request.budget, request.budget
  local due = has_expired_rows(shard)
  local docs, parts_left = run_lookup(shard, request.parts, request.most)
  local is_finished = #parts_left == 0
  local children, child_shard
  if request.children and #docs > 0 then
    child_shard = request.children.shard
    open_shard(child_shard)
    -- This notes its answer in `child_shard.reply`.
    has_expired_rows(child_shard)
    children, parts_left = run_lookup(child_shard, request.children.parts, request.children.most)
    is_finished = is_finished and #parts_left == 0
  end
  return LookupReply({
    status = 'ok',
    docs = is_finished and docs,
    skipped = shard.reply.skipped_rows or 0,
    sorted = shard.reply.is_sorted,
    clock = clock,
    due = due,
    health = new_index_health(shard),
    unread = unread_rows(shard),
    children = children,
    children_due = child_shard and child_shard.reply.has_expired_rows,
    children_health = child_shard and new_index_health(child_shard),
  })
end)
