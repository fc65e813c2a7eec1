-- Changes to jobs and to limits. A job's changes are named as in records.py, and return whether they applied.

local CANCEL, TERMINATE = 1, 2
local CHANGES = {}

function CHANGES.Cancel(job, change)
  if has_ended(job) then return false end
  if job.state == ACTIVE then
    local extra = edit(job)
    extra.notice = math.max(extra.notice or CANCEL, change.terminate and TERMINATE or CANCEL)
    extra.cancel_result = change.bytes
    call.has_notices = true
  else
    end_job(job, CANCELLED, change.bytes)
  end
  return true
end

local function has_live_reader(job)
  for from_end = 1, job.extra.has_readers and MAX_BATCH_JOBS or 0 do
    local id = run('LINDEX', 'job-readers:' .. job.id, digits(-from_end))
    if not id then return false end
    local reader = job_with(id)
    if reader and not has_ended(reader) then return true end
  end
  return job.extra.has_readers -- too many to look at, so it is left to expire
end

function CHANGES.Delete(job, change)
  if change.spares_parents and has_live_reader(job) then return false end
  if change.states and not change.states[STATE_NAMES[job.state]] then return false end
  if job.state == ACTIVE then call.has_notices = true end
  if not has_ended(job) then end_job(job, CANCELLED, NO_RESULT) end
  remove(job)
  return true
end

function CHANGES.Revive(job, change)
  if job.state < FAILED or is_firing(job.id) then return false end
  if job.extra.unique and (key_holder(job) or job.id) ~= job.id then return false end
  if job.state == FAILED and job.result ~= NO_RESULT then
    log_entry(job, 'retry', job.result, attempts_of(job) + 1, job.at)
  end
  workflows.count(job, -1)
  clear_cause(job)
  clear_meta(job)
  unfile(job)
  local extra = edit(job)
  job.state, job.result, job.at, extra.retries, extra.losses = UNBORN, NO_RESULT, 0, nil, nil
  if change.bytes ~= ABSENT then payloads.replace(job, change.bytes:sub(2)) end
  workflows.count(job, 1)
  if extra.unique then take_key(job) end
  local edges = {}
  for position, member in ipairs(parents_of(job) or NONE) do
    edges[position] = { member:sub(2), tonumber(member:sub(1, 1)) }
  end
  if wait_for_all(job, edges) then admit(job) end
  return true
end

function CHANGES.Reschedule(job, change)
  if job.state > DELAYED or (job.state == DELAYED and job.extra.awaits) then return false end
  reschedule(job, change.delay)
  return true
end

function CHANGES.Amend(job, change)
  if has_ended(job) or (job.state == ACTIVE and change.priority) then return false end
  if change.bytes ~= ABSENT then payloads.replace(job, change.bytes:sub(2)) end
  if change.priority then
    job.spec = altered_spec(job.spec, nil, nil, change.priority)
    save(job)
    if job.state == WAITING then make_ready(job, job.place) end
  end
  return true
end

function CHANGES.AddParent(job, change)
  if not job.extra.pending then return false end
  local parent_id, when = unpack(change.edge)
  for any_when = ON_SUCCESS, ALWAYS do
    if run('ZSCORE', 'parents:' .. job.id, any_when .. parent_id) then return true end
  end
  require_parent(parent_id, job_with(parent_id)) -- the same for every job, so it fails before any write
  if parent_id == job.id then return false end
  record_parents(job, { change.edge })
  wait_for(job, parent_id, when)
  return true
end

function CHANGES.Append(job, change)
  if change.is_used then return false end
  if change.number > 0 and change.number <= (job.extra.passed_on or 0) then
    change.is_used = change.is_exclusive
    return true
  end
  if change.is_for_dead and job.state < FAILED or not change.is_for_dead and has_ended(job) then return false end
  local is_signal, signals = change.kind:sub(1, 7) == 'signal:', job.extra.signals or 0
  if is_signal and signals >= (change.is_exclusive and 1 or MAX_SIGNALS) then return false end
  change.is_used = change.is_exclusive
  log_entry(job, change.kind, change.bytes, change.attempt > 0 and change.attempt or attempts_of(job) + 1)
  if is_signal then job.extra.signals, job.extra.last_signal = signals + 1, call.sequence end
  if is_signal and change.number > 0 then job.extra.passed_on = change.number end
  for _, kind in ipairs(job.state == DELAYED and job.extra.awaits or NONE) do
    if kind == change.kind and job.extra.awaits then reschedule(job, 0) end
  end
  watchers.tell(job)
  return true
end

-- The arguments are ids, and last the change and its bytes. Returns the ids that it fitted.
function verbs.change(args)
  local bytes, change = table.remove(args), cmsgpack.unpack(table.remove(args))
  change.bytes = bytes
  preload(args)
  local changed = {}
  for _, id in ipairs(args) do
    local job = job_with(id)
    if job and CHANGES[change.type](job, change) then changed[#changed + 1] = id end
  end
  return changed
end

-- Stores limits. `widen` follows, since their lines may be too many for one call.
function verbs.set_limits(args)
  local kind, name, key = unpack(cmsgpack.unpack(args[1]))
  if args[2] == ABSENT then
    run('HDEL', 'limits:' .. kind, scope_of(name, key))
  else
    run('HSET', 'limits:' .. kind, scope_of(name, key), args[2])
    call.has_limits = run('HSET', 'store', 'has_limits', '1')
  end
  if kind == 'named' then named.note_change(name) end
  if kind == 'queue' then
    local queue = queue_named(name)
    queue.has_work = true
    if not queue.limits.has_events then run('UNLINK', 'events:' .. name) end
  end
end

-- Lets jobs out of some of a scope's lines. Returns the cursor to go on from, or nothing when done.
function verbs.widen(args)
  local kind, name, key = unpack(cmsgpack.unpack(args[1]))
  local cursor, next_cursor, fields = args[2], '0', { key }
  if kind == 'task' then
    check_later(task_line(name))
  else
    local queue = queue_named(name)
    if not key then
      next_cursor, fields = unpack(run('HSCAN', groups_of(queue).counts.key, cursor, 'COUNT', '200'))
    end
    for position = 1, #fields, 2 do check_later(group_line(queue, fields[position])) end
  end
  if move_lines_up() then return cursor end
  return next_cursor ~= '0' and next_cursor
end
