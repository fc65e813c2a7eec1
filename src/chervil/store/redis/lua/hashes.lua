-- Hashes in which a batch needs a field for each job. The first field that is missed is read together with
-- all that are expected, and changes are written when the call ends.

local hash_named = once_per_call(function(key)
  return note('hashes', { key = key, values = {}, expected = {}, changed = {} })
end)

local function expect_field(hash, field)
  hash.expected[#hash.expected + 1] = field
end

local function read_field(hash, field)
  local values = hash.values
  if values[field] == nil then
    expect_field(hash, field)
    read_unknown(hash.key, hash.expected, values)
    hash.expected = {}
  end
  return values[field]
end

-- The value false removes the field.
local function write_field(hash, field, value)
  hash.values[field], hash.changed[field] = value, value
end

local function close_hashes()
  for _, hash in ipairs(call.hashes) do
    local kept, gone, count = {}, {}, 0
    for field, value in pairs(hash.changed) do
      if value then
        kept[count + 1], kept[count + 2], count = field, value, count + 2
      else
        gone[#gone + 1] = field
      end
    end
    run_on_all('HDEL', hash.key, gone)
    run_on_all('HSET', hash.key, kept)
  end
end
