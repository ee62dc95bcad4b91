"""What Python and the scripts must agree on. A Lua file names those that it uses after `--#constants`."""

# After a shard's prefix; docs/how-it-works/format.md describes these keys.
META = "rlj:meta"
ROWS = "rlj:rows"
LARGE = "rlj:large"
LOG = "rlj:log"
EXPIRY, EXPIRING = "rlj:expiry", "rlj:expiring"  # on buckets, and on search
TURNS, WRITERS = "rlj:turns", "rlj:writers"
FEED, CONSUMERS = "rlj:feed", "rlj:consumers"
REPORTED_SCORE = 0  # in EXPIRING, in place of the deadline, once a write has added the row's delete to the feed
FEED_EXPIRING = "rlj:feed:expiring"  # on search: copies of the rows that Redis will remove, for the feed to report
FEED_FIELDS = "rlj:feed:fields"  # copies of the rows that have a field that will expire, for the feed to report that
FEED_TRIMMED = "feed_trimmed"  # in `rlj:meta`: the id of the last entry whose time has come
POSITION_OF, LEASE_OF = "position:", "lease:"  # in CONSUMERS, before a consumer's name
TOTALS = ":totals"  # after the name of a rollup's sorted set
POSTINGS, TERMS = ":postings", ":terms"  # after the name of a full-text index's sorted set

LOGS, LOGGED = "rlj:logs", "rlj:logged"  # after the place of the change logs' budget
JSON_TYPE, HASH_TYPE = "ReJSON-RL", "hash"  # of a row's key on search, as TYPE gives it
# Before a field's name in a hash; see backends/search/hash_rows.py.
HASH_WAS, HASH_VALUE, HASH_COPY = "_rlj_was_", "_rlj=", "_rlj~"

WHOLE_TABLE = "rlj:*"  # in `turns`. No row has this key
FIRST_PATIENT_TICKET = 9 * 10**15  # tickets from here on take no turn away from each other
WIDE_ROW = 2**12  # the bytes from which rows limit how many are fetched at once
LARGE_ROW = 2**17  # larger ones are listed, and limit that only while they are stored
ESCAPED = ("rlj:", "index:hash", "index:schema")  # keys among the rows: how ours start, and those of redis-om
FOREIGN_QUERY = "ismissing(@ours)"  # for the rows that other libraries wrote
NO_INDEX = "no such index|unknown index|index not found"  # as the versions of RediSearch say it, in lower case
SEARCH_OPTIONS = ("TIMEOUT", "0", "DIALECT", "2")  # the options of every RediSearch query
FEW_CHILDREN = 100  # the most that equal.lua takes from RediSearch
FEW_UNREAD_ROWS = 200  # a script confirms so many in less time than the client takes to vouch for them
ROW_IS_GONE = -3  # in place of a deadline: the row is listed in the sorted set of keys, and is not there
TRUST_MS = 500  # how long reads of an exclusive table go without looking for other writers
DISTRUST_MS = 60_000  # how long they keep every check once they have found one
MAX_CHANGED_ROWS = 200  # rows since a reader's instant, past which it gets no summary
PASSES, FAILS, UNSURE = "+", "-", "?"  # a sieve's verdicts on a key, as a transaction is told them
