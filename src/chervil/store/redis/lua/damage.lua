-- Missing pieces. Redis may evict any key, and an operator may delete one. A call that meets a gap notes it
-- and goes on. Its reply then says what was lost, and `audit` rebuilds the rest from the records.

local damage = {}

local MOST_NAMED = 20
local POLICY_LIFE = 0.01 * SECOND -- INFO takes about as long as an enqueue, so its answer is kept a while
local policy, policy_read_at = false, 0

-- The server's `maxmemory-policy`, if under that it would evict our keys.
function damage.evicting_policy()
  if math.abs(now - policy_read_at) > POLICY_LIFE then
    local memory = redis.pcall('INFO', 'memory') -- some hosts deny it
    policy_read_at = now
    policy = type(memory) == 'string' and not memory:find('\nmaxmemory:0\r', 1, true)
      and memory:match('\nmaxmemory_policy:(allkeys[%w-]*)') or false
  end
  return policy
end

-- functions.py has the log message for each kind.
function damage.note(kind, name)
  call.damage = call.damage or {}
  local found = call.damage[kind] or { kind, 0 }
  call.damage[kind], found[2] = found, found[2] + 1
  if found[2] <= MOST_NAMED then found[#found + 1] = name end
end

-- Stands in for a reply. No other reply has an error within it.
function damage.report(reply)
  local kinds = {}
  for _, found in pairs(call.damage) do kinds[#kinds + 1] = found end
  return { { err = 'CHERVIL_DAMAGE' }, kinds, reply or false }
end

-- The ids of these members of an index, with their jobs loaded. One that has no record leaves the index.
function damage.stored_ids(queue, state, members)
  local ids, stored, stray = ids_in(members, state), {}, {}
  preload(ids)
  for position = 1, #ids do
    local id = ids[position]
    local job = call.jobs[id]
    -- The record may be that of a later job with the same id. One that this call has changed is in order.
    local is_stored = job and (not job.record or job.state == state
      and (state >= ACTIVE or job.place == struct.unpack('>d', members[position])))
    if is_stored then
      stored[#stored + 1] = id
    else
      stray[#stray + 1] = members[position]
      damage.note(state > ACTIVE and 'result' or 'job', id)
      if not job then note('lost', id) end
    end
  end
  if stray[1] then
    run_on_all('ZREM', index_key(queue.name, state), stray)
    run('ZADD', 'damaged', '0', queue.name) -- `tick` may forget the queue before its lines are counted
    remind(queue, now)
  end
  return stored
end

-- Makes up for a lost `store` hash, if there was one. Returns its format, sequence and two flags.
function damage.restore_header()
  local function count(...)
    local keys = { ... }
    for position, key in ipairs(keys) do keys[position] = prefix .. key end
    return redis.call('EXISTS', unpack(keys))
  end
  local has_limits = count('limits:queue', 'limits:task', 'limits:group') > 0
  if not has_limits and count('jobs', 'queues') == 0 then return end
  -- The sequence rises by less than one a microsecond, so the time is beyond every number that it gave.
  local header = { digits(FORMAT_VERSION), digits(now), has_limits and '1', '1' }
  run('HSET', 'store', 'format', header[1], 'sequence', header[2], 'has_marks', '1')
  if has_limits then run('HSET', 'store', 'has_limits', '1') end
  return header
end
