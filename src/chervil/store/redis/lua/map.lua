-- The shared map. A swap is a table of space, key, value, checked, expected, ttl and notifies.

local map = {}

function map.read(space, key)
  local entry = run('HGET', 'map:' .. space, key)
  if not entry then return ABSENT end
  local deadline = struct.unpack('>d', entry, 9)
  return deadline > now and entry:sub(17) or ABSENT
end

function map.do_checks_hold(swaps)
  for _, swap in ipairs(swaps) do
    if swap.checked and map.read(swap.space, swap.key) ~= swap.expected then return false end
  end
  return true
end

function map.apply_swap(swap, stamp)
  local scope, deadline = scope_of(swap.space, swap.key), swap.ttl and later(swap.ttl) or NEVER
  if swap.notifies then publish('work', 'q' .. swap.space) end
  run('ZREM', 'map-expiry', scope)
  if swap.value == ABSENT then return run('HDEL', 'map:' .. swap.space, swap.key) end
  run('HSET', 'map:' .. swap.space, swap.key, struct.pack('>dd', stamp, deadline) .. swap.value)
  if swap.ttl then run('ZADD', 'map-expiry', digits(deadline), scope) end
end

function map.expire(limit)
  local scopes = due_members('map-expiry', limit)
  for _, scope in ipairs(scopes) do
    local space, key = unpack(cmsgpack.unpack(scope))
    run('HDEL', 'map:' .. space, key)
  end
  run_on_all('ZREM', 'map-expiry', scopes)
  return #scopes
end
