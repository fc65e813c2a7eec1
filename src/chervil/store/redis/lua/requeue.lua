-- Active jobs that come back without having ended: retried, released or lost.

local TERMS = '>dBd' -- of an outcome: token, outcome_kind and delay
local RETRY, LOSE = 3, 5

local function attempts_of(job)
  return (job.extra.retries or 0) + (job.extra.losses or 0)
end

local function log_entry(job, kind, data, attempt, at)
  logs.append('log:' .. job.id, kind, data, job.id, attempt, at)
  edit(job).has_log = true
end

local function count_attempt(job, counter, kind, data)
  local extra = edit(job)
  extra[counter] = (extra[counter] or 0) + 1
  if attempts_of(job) > MAX_HISTORY then return end
  log_entry(job, kind, data, attempts_of(job))
  watchers.tell(job)
end

-- Returns whether the job is still live.
local function rewrite_job(job, packed)
  local fields, payload, options = struct.unpack('>I4c0I4c0I4c0', packed)
  local rewrite = cmsgpack.unpack(fields)
  local is_renamed = rewrite.name and rewrite.name ~= job.spec.name
  if is_renamed and job.extra.unique then edit(job).first_name = job.extra.first_name or job.spec.name end
  unfile(job)
  remind(job.spec.queue, now)
  job.spec = altered_spec(job.spec, rewrite.queue, rewrite.name, rewrite.priority)
  if payload ~= ABSENT then payloads.replace(job, payload:sub(2)) end
  if options ~= ABSENT then job.options = options:sub(2) end
  if rewrite.uses then named.set_uses(job, rewrite.uses) end
  if rewrite.leaves_group then leave_group_line(job) end
  if rewrite.awaits then
    leave_group_line(job)
    local extra = edit(job)
    extra.first_name = extra.first_name or extra.unique and job.spec.name
    if rewrite.deadline and extra.delay then
      extra.delay = math.min(extra.delay, math.max(rewrite.deadline - now / SECOND, 0) + MAX_OVERSLEEP)
    end
    if rewrite.seen and (extra.last_signal or 0) > rewrite.seen then extra.delay = nil end
    extra.awaits, job.place = rewrite.awaits, last_place()
  end
  if not rewrite.parents then return true end
  run('UNLINK', 'parents:' .. job.id)
  edit(job).parent_count = nil
  record_parents(job, rewrite.parents)
  return wait_for_all(job, rewrite.parents)
end

-- Takes back an active job that has not ended.
local function requeue(job, outcome_kind, result, delay, rewrite)
  local pauses = rewrite ~= ABSENT and cmsgpack.unpack((struct.unpack('>I4c0', rewrite))).pauses
  for _, name in ipairs(pauses or NONE) do named.pause(name, delay) end
  if outcome_kind == RETRY then
    count_attempt(job, 'retries', 'retry', result)
    job.result = result
    clear_meta(job)
  elseif outcome_kind == LOSE then
    count_attempt(job, 'losses', 'lost', result)
  end
  if job.extra.notice then return end_job(job, CANCELLED, job.extra.cancel_result) end
  if job.spec.queue.limits.concurrency then job.spec.queue.has_work = true end
  leave_task_line(job)
  named.release(job)
  if delay > 0 then yield_place(job) end
  if job.extra.awaits then edit(job).awaits = nil end -- 0.1.0 wakes a job without clearing this
  if delay > 0 then edit(job).delay = delay end
  if rewrite ~= ABSENT and not rewrite_job(job, rewrite) then return end
  job.at = 0
  admit(job, outcome_kind ~= RETRY and job.place or nil)
end
