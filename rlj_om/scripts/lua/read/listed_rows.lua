-- Script: reads the few rows in a range of a sorted-set index, on `buckets`. It writes nothing, and checks nothing: it
-- stands for a command that Redis lacks, and read/without_script.py sends its source among the commands that do.
--
-- Keys: the hash of rows, and the index. Arguments: those of ZRANGEBYLEX after its key, with a limit.
-- Result: the document of each member's row, or nil for one that is absent.
--
-- Expects in scope, or includes:
--   lookups/members.lua: primary_keys_of
--#include lookups/members

local members = redis.call('ZRANGEBYLEX', KEYS[2], unpack(ARGV))
return members[1] and redis.call('HMGET', KEYS[1], unpack(primary_keys_of(members))) or members
