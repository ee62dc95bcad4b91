-- Spells a number as a token: text that sorts as the number does. It matches number_token in schema/values/kinds.py.

-- Returns the token for a JSON number whose exponent is at most 40 either way. It is 'o' for zero; or 'p', a character
-- for the exponent, and the digits; or for a negative number 'n', the same with each character inverted, and '~'.
-- The exponent is that of the first digit, and its character has the code 80 + exponent. Trailing zeros are dropped.
local function number_token(text)
  local significant = text:match('^([1-9]%d*[1-9])0*$')
  if significant then -- a shortcut for most keys: a positive whole number, whose exponent is #text - 1
    return 'p' .. string.char(79 + #text) .. significant
  end
  local sign, integer, fraction, power = text:match('^(-?)(%d+)%.?(%d*)[eE]?(.*)')
  local zeros, digits = (integer .. fraction):match('^(0*)(.-)0*$')
  local exponent = #integer - #zeros - 1 + (tonumber(power) or 0)
  if digits == '' then
    return 'o'
  elseif sign == '' then
    return 'p' .. string.char(80 + exponent) .. digits
  end
  return 'n' .. string.char(80 - exponent) .. digits:gsub('.', function(digit)
    return 9 - digit
  end) .. '~'
end
