-- A lookup that fits in one page, and perhaps one of its row's children. They need no change log to be of one instant.
--
-- ARGV[1], JSON: a LookupRequest. Returns a LookupReply, or {status, key, detail}.
--#include read/reading
--#record LookupReply

return answer(function()
  local request = cjson.decode(ARGV[1])
  local shard = request.shard
  if request.check_eviction then
    check_eviction_policy()
  end
  open(shard)
  budget, work = request.budget, request.budget
  local due, docs, rest = has_expired_rows(shard), look(shard, request.parts, request.most)
  local other, children, more = request.children, nil, nil
  if other and #docs > 0 then
    open(other.shard)
    has_expired_rows(other.shard)
    children, more = look(other.shard, other.parts, other.most)
  end
  return LookupReply({
    status = 'ok',
    docs = #rest == 0 and #(more or rest) == 0 and table.concat(docs, ',\n'),
    skipped = shard.skipped or 0,
    sorted = shard.sorted,
    clock = clock,
    due = due,
    health = health_of(shard),
    children = children,
    children_due = other and other.shard.due,
    children_health = other and health_of(other.shard),
  })
end)
