-- Whether a reply is `wanted`: a whole number, a text or status, or '' for nothing.
local function holds(wanted, reply)
  if not reply or reply == wanted then
    return (reply or '') == wanted
  end
  return type(reply) == 'number' and reply == tonumber(wanted) or type(reply) == 'table' and reply.ok == wanted
end
