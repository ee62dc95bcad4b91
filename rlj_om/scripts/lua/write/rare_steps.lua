-- Gathers what few writes need in the table `steps`, so that the write script holds each file once and defines it only
-- at first use. The larger parts wait again, until they are called.
--
-- Expects in scope, or includes:
--   lib/common.lua: call, check_eviction_policy, run_script, stop
--   lib/shard.lua: open_shard
--   lookups/unpaged.lua: run_lookup_unpaged
--   transactions/recheck.lua: failed_rechecks
--   write/beliefs.lua: wrong_beliefs
--   write/expired_rows.lua: add_delete, add_overdue_deletes
--   write/turns.lua: must_wait, release, reserve
--#include lib/common

local steps = {
  call = call,
  check_eviction_policy = check_eviction_policy,
  open_shard = open_shard,
  run_script = run_script,
  stop = stop,
}

-- Calls `wrong_beliefs`.
function steps.wrong_beliefs(...)
  --#include write/beliefs
  steps.wrong_beliefs = wrong_beliefs
  return wrong_beliefs(...)
end

local expired_rows, turns, lookups

-- Returns the functions that add the deletes of expired rows to a feed.
function steps.expired_rows()
  if not expired_rows then
    --#include write/expired_rows
    expired_rows = { add_delete = add_delete, add_overdue_deletes = add_overdue_deletes }
  end
  return expired_rows
end

-- Returns the functions that reserve rows.
function steps.turns()
  if not turns then
    --#include write/turns
    turns = { must_wait = must_wait, release = release, reserve = reserve }
  end
  return turns
end

-- Returns the functions that run lookups, for guards and for a transaction's rechecks.
function steps.lookups()
  if not lookups then
    --#include lookups/unpaged
    lookups = { run_lookup_unpaged = run_lookup_unpaged }
    function lookups.failed_rechecks(...)
      local failed_rechecks -- a table's own script is assembled without it
      --#include transactions/recheck
      lookups.failed_rechecks = failed_rechecks
      return failed_rechecks(...)
    end
  end
  return lookups
end
