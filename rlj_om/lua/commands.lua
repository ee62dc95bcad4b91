-- Runs commands at one instant, for set-up and maintenance. Going through a script gives them the
-- same routing, retries and reply shapes as everything else.
--
-- ARGV: commands, each after its length.
-- Returns {'ok', replies}, or {status, key, detail}.
--#include common

return answer(function()
  local replies, at = {}, 1
  while at <= #ARGV do
    local last = at + ARGV[at]
    replies[#replies + 1] = last == at + 1 and redis.call(ARGV[last]) or call(unpack(ARGV, at + 1, last))
    at = last + 1
  end
  return { 'ok', replies }
end)
