-- Maintenance. A chore that is given `room`, in jobs, returns how much of it was used.

local TIMED_STATES = { DELAYED, ACTIVE, COMPLETED, FAILED, CANCELLED }
local QUEUE_COST = 5 -- looking at a queue is about as much work as this many jobs

-- Notes this tick, and returns the time before which a lease that has run out gets a grace.
local function note_tick(lease_seconds)
  local times = run('HMGET', 'store', 'ticked_at', 'reap_from')
  local reap_from = tonumber(times[2]) or 0
  if math.abs(now - (tonumber(times[1]) or 0)) > lease_seconds * SECOND / 2 then reap_from = later(lease_seconds) end
  run('HSET', 'store', 'ticked_at', digits(now), 'reap_from', digits(reap_from))
  return reap_from
end

local function for_each_due(queue, state, room, action)
  flush()
  local ids = due_members(index_key(queue.name, state), room)
  for _, id in ipairs(damage.stored_ids(queue, state, ids)) do action(job_with(id)) end
  return #ids
end

-- Takes back the leases that were found to have run out at least `grace` ago. A renewal voids `lapsed_at`.
local function reap_due(queue, room, grace)
  local key, reaped = index_key(queue.name, ACTIVE), 0
  for_each_due(queue, ACTIVE, room, function(job)
    if grace > 0 then
      local lapsed_at = job.extra.lapsed_at or 0
      if lapsed_at < tonumber(run('ZSCORE', key, job.id)) or lapsed_at > now then edit(job).lapsed_at = now end
      if now < job.extra.lapsed_at + grace then return end
    end
    edit(job).lapsed_at = nil
    requeue(job, LOSE, NO_RESULT, 0, ABSENT)
    call.has_notices, reaped = true, reaped + 1
  end)
  return reaped
end

-- When to look again at a record or a workflow whose time is up, if one of its readers may be live. Those
-- that have ended leave the list, and if the call has no room for them all, the next tick goes on.
local function spared_until(readers, keep)
  while true do
    local id = run('LINDEX', readers, '-1')
    if not id then return nil end
    local reader = job_with(id)
    if reader and not has_ended(reader) then return later(math.max(keep, 1)) end
    call.readers_dropped = (call.readers_dropped or 0) + 1
    if call.readers_dropped > MAX_BATCH_JOBS then return now + 1 end
    run('RPOP', readers)
  end
end

local function expire(job)
  if job.extra.workflow then return move(job, job.state, NEVER) end
  local again = job.extra.has_readers and spared_until('job-readers:' .. job.id, job.spec.keep)
  if again then move(job, job.state, again) else remove(job) end
end

-- Says when `tick` must come back to a queue, or forgets the queue if it has no jobs.
local function reschedule_queue(queue)
  flush()
  queue.reminder = nil
  local earliest
  for _, state in ipairs(TIMED_STATES) do
    local score = lowest_score(index_key(queue.name, state))
    if score then earliest = math.min(score, earliest or NEVER) end
  end
  local waiting, blocked = index_key(queue.name, WAITING), index_key(queue.name, BLOCKED)
  if earliest or run('EXISTS', waiting) + run('EXISTS', blocked) > 0 then
    -- One that is still behind goes after the others, so that it cannot starve them.
    run('ZADD', 'queues', digits(math.max(earliest or NEVER, now)), queue.name)
  else
    run('ZREM', 'queues', queue.name)
  end
end

local function maintain_queues(room, grace, saw_outage)
  local used = 0
  for _, name in ipairs(due_members('queues', math.ceil(room / QUEUE_COST))) do
    if used >= room then break end
    local queue = queue_named(name)
    flush()
    used = used + promote_due(queue, room - used)
    if grace == 0 or not saw_outage then used = used + reap_due(queue, room - used, grace) end
    for state = COMPLETED, CANCELLED do used = used + for_each_due(queue, state, room - used, expire) end
    reschedule_queue(queue)
    used = used + (grace == 0 and QUEUE_COST or 0)
  end
  return used
end

function verbs.has_lapsed(names)
  for _, name in ipairs(names) do
    if due_members(index_key(name, ACTIVE), 1)[1] then return 1 end
  end
  return 0
end

-- Says whether some are left.
local function fire_marked()
  if not call.has_marks then return false end
  local marks = run('HRANDFIELD', 'firing', digits(MAX_BATCH_JOBS), 'WITHVALUES')
  for at = 2, #marks, 2 do
    if call.fired == MAX_BATCH_JOBS then break end
    local ending = cmsgpack.unpack(marks[at])
    ending.is_marked = true
    fire_edges(ending)
  end
  if run('EXISTS', 'firing') == 1 then return true end
  run('HDEL', 'store', 'has_marks')
end

local function expire_workflows(room)
  local used = 0
  for _, name in ipairs(due_members('workflow-expiry', room)) do
    if used == room then break end
    local tally = workflows.tally_of(name)
    local again = spared_until('workflow-readers:' .. name, tally.keep)
    if again then
      tally.kept_until, tally.dead_kept_until, used = again, math.max(again, tally.dead_kept_until), used + 1
    else
      local ids = run('ZRANGE', 'workflow:' .. name, '0', digits(room - used - 1))
      preload(ids)
      local is_sound = ids[1] ~= nil
      for _, id in ipairs(ids) do is_sound = is_sound and job_with(id) and has_ended(job_with(id)) end
      if is_sound then
        for _, id in ipairs(ids) do remove(job_with(id)) end
      else
        damage.note('workflow', name)
        damage.recount_workflow(name)
      end
      used = used + #ids
    end
  end
  return used
end

-- The arguments are the lease, and whether the caller has seen an outage. Returns 1 if there is more to do.
function verbs.tick(args)
  local lease = tonumber(args[1])
  local grace = now < note_tick(lease) and lease * SECOND or 0
  local room = MAX_BATCH_JOBS
  -- Workflows go first, so that the queues they empty are forgotten in the same tick.
  room = room - expire_workflows(room / 2)
  local has_more = room == MAX_BATCH_JOBS / 2
  for _, queue in ipairs(call.queues) do run('ZADD', 'queues', digits(now), queue.name) end
  has_more = maintain_queues(room, grace, args[2] == '1') >= room or has_more
  has_more = fire_marked() or has_more
  has_more = receipts.expire() or has_more
  for _, chore in ipairs({ expire_keys, map.expire, rate_limits.expire }) do
    has_more = chore(MAX_BATCH_JOBS) == MAX_BATCH_JOBS or has_more
  end
  return has_more and 1 or 0
end
