-- Reading jobs out whole, and putting them back. Terms are named as in records.py.

local function terms_of(job)
  local spec, extra = job.spec, job.extra
  local terms = {
    keep = spec.keep, keep_dead = spec.keep_dead, delay = extra.delay, lifo = extra.lifo or nil,
    key_name = extra.first_name, is_averted = extra.is_unneeded, has_log = extra.has_log,
    is_cancelling = extra.notice and true, signals = extra.signals, passed_on = extra.passed_on,
  }
  terms.held_by, terms.paused_until = named.holding(job)
  if extra.pending and job.at > 0 then terms.eta = job.at / SECOND end
  if extra.group_seat == IN_LINE then
    local score = run('ZSCORE', groups_of(spec.queue).stem .. extra.group_key, job.id)
    terms.line_place = score and -tonumber(score) or job.place - MIDDLE
  elseif extra.group_seat and not has_ended(job) then
    terms.is_let_out = true
  end
  if extra.unique and key_holder(job) == job.id then
    local _, deadline = read_lock(unique_field(job))
    terms.holds_key, terms.key_until = true, deadline < NEVER and deadline / SECOND or nil
  elseif extra.unique then
    terms.key_taken_by = key_holder(job) or nil
  end
  return cmsgpack.pack(terms)
end

function verbs.terms(ids)
  preload(ids)
  local found = {}
  for position, id in ipairs(ids) do found[position] = job_with(id) and terms_of(job_with(id)) end
  return found
end

local function moment(seconds)
  return seconds and math.min(math.floor(seconds * SECOND + 0.5), NEVER) or 0
end

local function restore_contents(job, past, meta, log)
  local extra = edit(job)
  extra.retries, extra.losses, extra.first_name = past.retries, past.losses, past.key_name
  extra.signals, extra.passed_on, extra.awaits = past.signals, past.passed_on, past.awaits
  if meta ~= ABSENT then
    run('HSET', 'meta', job.id, meta:sub(2))
    extra.has_meta = true
  end
  local at = 1
  while at <= #log do
    local time, attempt, kind, data
    time, attempt, kind, data, at = struct.unpack('>dI4I4c0I4c0', log, at)
    log_entry(job, kind, data, attempt, moment(time))
  end
  index_relations(job)
end

-- If the key is held, a live job takes it over. It waits out a throttle's window, and any other holder is returned.
local function restore_key(job, past)
  local unique = job.extra.unique
  -- Under RERUN, a job that was running has passed its key to the one that follows it.
  if not (unique and (past.holds_key or (not past.ended_at and unique[2] == RERUN))) then return end
  local holder, deadline = key_holder(job), past.key_until and moment(past.key_until) or NEVER
  if holder and (past.ended_at or deadline <= now) then return end
  if holder and unique[2] == THROTTLE then
    job.at = math.max(job.at, (select(2, read_lock(unique_field(job)))))
    holder, deadline = nil, math.min(job.at + moment(unique[3] or 0), NEVER)
  end
  take_key(job, deadline)
  return holder ~= job.id and holder
end

local function restore_ended(job, past)
  restore_key(job, past)
  local extra = job.extra
  extra.cause, extra.is_unneeded, extra.delay, extra.lifo = past.cause, past.is_averted, nil, nil
  if past.cause then run('ZADD', 'cause:' .. past.cause, digits(next_in_sequence()), job.id) end
  if past.has_no_payload then job.outside = MAX_KEPT_PAYLOAD + 1 end
  job.at = moment(past.ended_at)
  move(job, past.state, moment(past.ended_at + (past.state == FAILED and job.spec.keep_dead or job.spec.keep)))
  workflows.count(job, 1)
end

local function restore_live(job, past, edges)
  workflows.count(job, 1)
  job.at = past.is_let_out and 0 or moment(past.due_at or past.eta)
  for _, edge in ipairs(past.pending and NONE or edges) do
    if job_with(edge[1]) then note_reader(job, job_with(edge[1])) end
  end
  local holder, awaited = restore_key(job, past), past.pending and edges or NONE
  for _, edge in ipairs(awaited) do holder = holder ~= edge[1] and holder end
  if holder then wait_for(job, holder, ALWAYS) end
  if not wait_for_all(job, awaited) then return end
  admit(job)
  if past.is_let_out and past.due_at and job.state == WAITING then -- it has its place in its group again
    job.at = moment(past.due_at)
    make_ready(job)
  end
end

-- The arguments are the stamp, and for each job its head, id, payload, past, result, report and log.
-- Returns the ids of those that were not there yet.
function verbs.restore(args)
  local stamp, jobs, ids, staged = tonumber(args[1]), {}, {}, {}
  for at = 2, #args, 7 do
    local job = new_job(stamp, unpack(args, at, at + 2))
    jobs[#jobs + 1], ids[#ids + 1] = job, job.id
    if job.outside > 0 then staged[#staged + 1] = job.payload end
  end
  preload(ids)
  payloads.require_staged(staged)
  local restored = {}
  for position, job in ipairs(jobs) do
    if not (job_with(job.id) or is_firing(job.id)) then
      local past, result, meta, log = unpack(args, 7 * position - 2, 7 * position + 1)
      past = cmsgpack.unpack(past)
      call.jobs[job.id], job.filing = job, UNFILED
      job.created, job.started, job.result = moment(past.created_at), moment(past.started_at), result
      if job.outside > 0 then payloads.keep_staged(job.payload) end
      restore_contents(job, past, meta, log)
      local edges = job.extra.parents or NONE
      job.extra.parents = nil
      record_parents(job, edges)
      if past.ended_at then restore_ended(job, past) else restore_live(job, past, edges) end
      restored[#restored + 1] = job.id
    end
  end
  payloads.drop_staged(staged)
  return restored
end
