-- Limits, the rates that they set, and what a call knows about a queue.

local function scope_of(name, key)
  return cmsgpack.pack({ name, key })
end

local has_limits = once_per_call(function(kind)
  return call.has_limits and run('EXISTS', 'limits:' .. kind) == 1
end)

local function read_limits(kind, name, key)
  local packed = call.has_limits and run('HGET', 'limits:' .. kind, scope_of(name, key))
  if not packed then return false end
  local fields = cmsgpack.unpack(packed)
  return { concurrency = fields[1], rate = fields[2], is_paused = fields[3], has_events = fields[4] }
end

local task_limits = once_per_call(function(name)
  return read_limits('task', name)
end)

local queue_named = once_per_call(function(name)
  local limits = read_limits('queue', name) or NONE
  local queue = { name = name, limits = limits, has_work = false, reminder = false }
  call.queues[#call.queues + 1] = queue
  return queue
end)

-- A pace runs up a debt of one interval for each start, and allows starts while that is within its burst.
local function open_pace(name, rate)
  local interval = SECOND / rate
  local credit = math.max(1, rate / 10) * interval
  local debt = (tonumber(run('ZSCORE', 'paces', name)) or 0) - now
  -- The upper bound forgives what was run up under a slower rate.
  return { name = name, interval = interval, credit = credit, debt = math.max(0, math.min(debt, credit)) }
end

-- When a pace allows its next start, or nil if it does now.
local function paced_until(pace)
  local wait = pace and math.floor(pace.debt + pace.interval - pace.credit) or 0
  return wait > 0 and math.min(now + wait, NEVER) or nil
end

local function charge(pace)
  if not pace then return end
  pace.debt = pace.debt + pace.interval
  run('ZADD', 'paces', digits(math.min(now + pace.debt, NEVER)), pace.name)
end
