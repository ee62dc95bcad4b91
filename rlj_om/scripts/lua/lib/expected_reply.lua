-- Compares a command's reply with the one that the client expects, which arrives as text.

-- Tells whether a reply is `wanted`: a whole number, a text or a status, or '' for no reply.
local function reply_matches(wanted, reply)
  if not reply or reply == wanted then
    return (reply or '') == wanted
  end
  return type(reply) == 'number' and reply == tonumber(wanted) or type(reply) == 'table' and reply.ok == wanted
end
