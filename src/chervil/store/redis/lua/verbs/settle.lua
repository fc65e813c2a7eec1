-- What the holder of a lease does: settle, renew and report.

local STATE_AFTER = { [0] = COMPLETED, [1] = FAILED, [2] = CANCELLED }
local LOST = 3

local function leased_job(id, token)
  local job = job_with(id)
  return job and job.state == ACTIVE and job.token == token and job
end

local function ids_among(args, step)
  local ids = {}
  for position = 1, #args / step do ids[position] = args[(position - 1) * step + 1] end
  return ids
end

-- Marks the dependants that a job stops, just before it ends.
local function stop(job, ids)
  preload(ids)
  for _, id in ipairs(ids) do
    local other = job_with(id)
    if other == job then edit(job).is_unneeded = true end
    if other == job or (other and other.extra.pending) then edit(other).stopped_by = job.id end
  end
end

-- `packed` has the ids that the job stops and the kind of its last entry, if any; and then that entry's data.
local function before_ending(job, packed)
  local fields, data_at = struct.unpack('>I4c0', packed)
  local ids, kind = unpack(cmsgpack.unpack(fields))
  stop(job, ids)
  if kind then log_entry(job, kind, packed:sub(data_at), attempts_of(job) + 1) end
end

-- The arguments are three for each outcome. Returns the ids whose token was stale.
function verbs.settle(args)
  local ids = ids_among(args, 3)
  if fastpath.complete(ids, args) then return NONE end
  preload_with_relations(ids)
  local stale = {}
  for at = 1, #args, 3 do
    local id, terms, result = args[at], args[at + 1], args[at + 2]
    local token, outcome_kind, delay, rest_at = struct.unpack(TERMS, terms)
    local job = leased_job(id, token)
    if not job then
      stale[#stale + 1] = id
    elseif STATE_AFTER[outcome_kind] then
      if rest_at <= #terms then before_ending(job, terms:sub(rest_at)) end
      end_job(job, STATE_AFTER[outcome_kind], result)
    else
      requeue(job, outcome_kind, result, delay, terms:sub(rest_at))
    end
  end
  return stale
end

-- The arguments are ids and tokens, and last the lease. Returns ids, each followed by its notice.
function verbs.renew(args)
  local deadline = digits(later(tonumber(table.remove(args))))
  preload(ids_among(args, 2))
  local notices = {}
  for at = 1, #args, 2 do
    local job = leased_job(args[at], tonumber(args[at + 1]))
    if job then
      run('ZADD', index_key(job.spec.queue.name, ACTIVE), deadline, job.id)
      remind(job.spec.queue, tonumber(deadline))
    end
    local notice = not job and LOST or job.extra.notice
    if notice then
      table.insert(notices, args[at])
      table.insert(notices, notice)
    end
  end
  return notices
end

-- The report's meta is at `first`, followed by the number of its entries and three arguments for each.
local function apply_report(job, args, first)
  local meta, queue = args[first], job.spec.queue
  if meta ~= ABSENT then
    run('HSET', 'meta', job.id, meta:sub(2))
    job.extra.has_meta = true
  end
  for at = first + 2, first + 1 + 3 * args[first + 1], 3 do
    local kind, data, attempt = args[at], args[at + 1], tonumber(args[at + 2])
    if attempt == 0 then attempt = attempts_of(job) + 1 end
    log_entry(job, kind, data, attempt)
    if kind == 'progress' and queue.limits.has_events then logs.add_event(queue, kind, data, job.id, attempt) end
  end
  watchers.tell(job)
end

-- The arguments are an id, a token and a report for each job, and last a stamp. Returns the stale ids.
function verbs.report(args)
  local stamp, ids, starts, at = tonumber(table.remove(args)), {}, {}, 1
  while args[at] do
    ids[#ids + 1], starts[#starts + 1] = args[at], at
    at = at + 4 + 3 * args[at + 3]
  end
  preload(ids)
  local stale = {}
  for _, start in ipairs(starts) do
    local job = leased_job(args[start], tonumber(args[start + 1]))
    if not job then
      stale[#stale + 1] = args[start]
    elseif job.extra.last_report ~= stamp then
      edit(job).last_report = stamp
      apply_report(job, args, start + 2)
    end
  end
  return stale
end
